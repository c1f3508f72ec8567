"""Making constants into parameters, so that they can be differentiated for and trained."""

from collections.abc import Mapping, Sequence

from workbench.errors import InputError
from workbench.ir import Constant, Derived, Graph, GraphBuilder
from workbench.ops import Copy

_MERGED_UP_TO_BYTES = 256


def _check_distinct(name: str, known: Mapping[str, Constant], transformed: bool) -> None:
    """Some small constants lose their identity, and a gradient for one would miss some uses or take in others."""
    weight = known[name]
    if weight.type.size == 1:
        raise InputError(
            f"{name!r} is a constant of one element, which is written into the formulas that use it; "
            "to train it, list it among the model's inputs"
        )
    if transformed and isinstance(size := weight.type.nbytes, int) and size <= _MERGED_UP_TO_BYTES:
        for other, constant in known.items():
            alike = constant is not weight and constant.type == weight.type
            if alike and constant.array().tobytes() == weight.array().tobytes():
                raise InputError(
                    f"the constants {name!r} and {other!r} are equal, so a step may have merged them; "
                    "take the gradient at the first version, after checkout(0)"
                )


def as_parameters(graph: Graph, names: Sequence[str], first: Graph) -> Graph:
    """`graph`, with those of `names` that are constants, here or in its `first` version, as parameters.

    Whatever was folded or packed from them is computed by nodes again.
    """
    known = {**graph.constants, **first.constants}
    chosen = {name: known[name] for name in names if name in known and name not in graph.inputs}
    if not chosen:
        return graph
    builder = GraphBuilder(graph)
    values: dict[Constant, str | None] = {}  # where a constant now comes from, if it depends on a parameter
    for name, weight in chosen.items():
        _check_distinct(name, first.constants if name in first.constants else known, graph is not first)
        builder.constants.pop(name, None)
        if producer := builder.producer(name):
            builder.remove(producer)
        values[weight] = builder.add_input(name, weight.type, weight)

    def unfolded(constant: Constant) -> str | None:
        if constant not in values:
            values[constant] = None
            if isinstance(constant, Derived) and any(map(unfolded, constant.operands)):
                operands = [
                    unfolded(each) or builder.add_constant(builder.fresh_value("constant"), each)
                    for each in constant.operands
                ]
                values[constant] = builder.add(constant.kernel, operands, label="unfolded").outputs[constant.output]
        return values[constant]

    for name, constant in graph.constants.items():
        if name not in chosen and (source := unfolded(constant)):
            del builder.constants[name]
            builder.add(Copy(), [source], [name], name=name)
    return builder.finish()
