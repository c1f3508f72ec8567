"""Adding a backward pass to a graph."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from workbench.errors import InputError, NotApplicable
from workbench.ir import Buffer, Graph, GraphBuilder, Node, Origin, Stored, TensorType
from workbench.ir.graph import close_match
from workbench.ir.regions import DYNAMIC, If, Loop
from workbench.ir.scalar import const
from workbench.ir.types import is_float
from workbench.ops import Copy, Fill, Pointwise
from workbench.transforms.base import Keeps, Transform, kinds_in
from workbench.transforms.gradients.derived import derive
from workbench.transforms.gradients.maps import value_of
from workbench.transforms.gradients.regions import through_branch, through_loop
from workbench.transforms.gradients.rules import RULES
from workbench.transforms.gradients.scalars import is_detached
from workbench.transforms.gradients.tape import BACKWARD, Reversed, Tape
from workbench.transforms.gradients.weights import as_parameters

type Names = str | Sequence[str] | None


def _may_hold_floats(found: TensorType) -> bool:
    """A sequence does, and must lead to a refusal, not to a gradient of zero."""
    return is_float(found.dtype) or found == DYNAMIC


def dependents(graph: Graph, sources: Iterable[str]) -> set[str]:
    """The sources, and the floating-point values that are computed from them without passing through an integer."""
    found = set(sources)
    for node in graph.nodes.values():
        if not found.isdisjoint(node.inputs) and not (isinstance(node.op, Pointwise) and is_detached(node.op.formula)):
            found.update(value for value in node.outputs if _may_hold_floats(graph.type(value)))
    return found


def check_steps(steps: Iterable[Transform | None]) -> None:
    for step in steps:
        for kind in kinds_in(step):
            if not kind.differentiable:
                raise NotApplicable(
                    f"{kind.__name__} left no slope to follow; differentiate a version before it, and optimise then"
                )
        if step is not None and step.keeps == Keeps.LOWER_PRECISION:
            raise NotApplicable(
                f"the step {step} lowered the precision, and rounding has no slope; differentiate a version before it"
            )


def _pass_back(tape: Tape, node: Node, incoming: Buffer | None) -> None:
    op, in_a_body = node.op, partial(reverse, scalars_too=True)
    if isinstance(op, If):
        through_branch(tape, node, op, in_a_body)
    elif isinstance(op, Loop):
        through_loop(tape, node, op, in_a_body)
    elif node.kernel.is_opaque:
        raise NotApplicable("it runs between the compiled kernels, and has no maps to derive a gradient from")
    elif type(op) in RULES and incoming and (shares := RULES[type(op)](tape, node, op, incoming)) is not None:
        tape.add(shares)
    else:
        derive(tape, node)


def _pass_all_back(tape: Tape, graph: Graph) -> None:
    for node in reversed(list(graph.nodes.values())):
        incoming = [tape.cotangent(value) for value in node.outputs]
        if any(incoming) and not tape.active.isdisjoint(node.inputs):
            tape.turn_to(node)
            try:
                _pass_back(tape, node, incoming[0])
            except NotApplicable as error:
                raise NotApplicable(f"the node {node.name} ({node.label}) cannot be differentiated: {error}") from None


def _without_overwriting(graph: Graph) -> Graph:
    """The backward pass may read an operand long after its node has run."""
    builder = GraphBuilder(graph)
    for node in graph.nodes.values():
        if (schedule := node.kernel.schedule) and schedule.in_place:
            kernel = replace(node.kernel, schedule=replace(schedule, in_place=None))
            builder.update(node, op=kernel, kernel=kernel)
    return builder.finish()


def reverse(graph: Graph, of: Sequence[str], wrt: Sequence[str], *, scalars_too: bool = False) -> Reversed:
    """The graph, with a cotangent input for each of `of` and a gradient output for each of `wrt`.

    A scalar's cotangent is 1, unless it is asked for with `scalars_too`.
    """
    graph = _without_overwriting(graph)
    builder = GraphBuilder(graph)
    tape, cotangents, gradients = Tape(builder, dependents(graph, wrt)), {}, {}
    names = {name: builder.fresh_value(f"{name}_grad") for name in wrt}
    builder.reserved.update(names.values())
    for name in of:
        found, seed = graph.type(name), builder.fresh_value(f"{name}_grad")
        if found.rank or scalars_too:
            ones = Stored(np.ones([1] * found.rank, found.dtype)) if found.size == 1 and not scalars_too else None
            cotangents[name] = builder.add_input(seed, found, ones)
        else:
            origins = (Origin(name, "seed", (BACKWARD,)),)
            builder.add(Fill(const(1, found.dtype), ()), [], [seed], name=f"{BACKWARD}/{name}/seed", origins=origins)
        tape.add([(tape.maps.buffer(name), tape.maps.buffer(seed))])
    _pass_all_back(tape, graph)

    renamed: dict[str, str] = {}
    for name in wrt:
        if (total := tape.cotangent(name)) is None:
            continue
        value, gradients[name] = value_of(total), names[name]
        if builder.producer(value):
            builder.rename(value, renamed.setdefault(value, names[name]))
        else:
            origins = (Origin(name, "gradient", (BACKWARD,)),)
            builder.add(Copy(), [renamed.get(value, value)], [names[name]], name=f"{BACKWARD}/{name}", origins=origins)
        builder.outputs.append(names[name])
    builder.prune(list(builder.values))
    return Reversed(builder.finish(), cotangents, gradients)


def _floats(given: Names, what: str, default: Sequence[str], known: dict[str, Graph]) -> list[str]:
    if given is None:
        given = [name for name in default if is_float(known[name].type(name).dtype)]
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not names:
        raise InputError(f"a gradient needs at least one floating-point {what}")
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise InputError(f"there is no {what} {name!r}{close_match(name, known)}")
        if not is_float((found := known[name].type(name)).dtype):
            raise InputError(f"{name!r} cannot be differentiated: it is {found}, not floating point")
    return list(dict.fromkeys(names))


def differentiate(
    graph: Graph, of: Names, wrt: Names, first: Graph | None = None, steps: Iterable[Transform | None] = ()
) -> Graph:
    """The graph behind `Workspace.gradient`. `steps` led from the `first` version to this one."""
    check_steps(steps)
    first = first or graph
    of = _floats(of, "output", graph.outputs, dict.fromkeys(graph.outputs, graph))
    known = dict.fromkeys(first.constants, first) | dict.fromkeys(graph.values, graph)
    wrt = _floats(wrt, "input or weight", graph.inputs, known)
    found = reverse(as_parameters(graph, wrt, first), of, wrt)
    builder = GraphBuilder(found.graph)
    builder.outputs = list(of)
    for name in wrt:
        if (gradient := found.gradients.get(name)) is None:
            gradient, wanted = builder.fresh_value(f"{name}_grad"), known[name].type(name)
            builder.add(Fill(const(0, wanted.dtype), wanted.shape), [], [gradient], name=f"{BACKWARD}/{name}")
        builder.outputs.append(gradient)
    builder.prune(graph.outputs)
    return builder.finish()
