"""Fixing symbolic sizes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from numbers import Integral
from typing import Any, Self

from workbench.errors import InvalidGraph, NotApplicable
from workbench.ir import Constant, Graph, GraphBuilder, Kernel, Node, Scalar, Symbol, TensorType, integers
from workbench.ir.graph import close_match
from workbench.ir.simplify import substitute
from workbench.transforms.base import Draft, Keeps, Transform


def _without_unit_axes(kernel: Kernel) -> Kernel:
    """Like a library operator's, so that later steps see the same kernel either way."""
    units = {axis: 0 for axis in kernel.axes if axis.extent == 1}
    if not units or kernel.schedule:
        return kernel
    axes = tuple(axis for axis in kernel.axes if axis not in units)
    return replace(kernel, axes=axes, stages=tuple(stage.substitute(units) for stage in kernel.stages))


def specialized(data: Any, sizes: Mapping[Symbol, int]) -> Any:
    """An operator, a type or any of their parts, with numbers in place of symbols."""
    if isinstance(data, integers.Expr):
        return integers.substitute(data, sizes)
    if isinstance(data, Scalar):
        return substitute(data, sizes)
    if isinstance(data, Kernel):
        return data if data.symbols.isdisjoint(sizes) else _without_unit_axes(data.specialize(sizes))
    if isinstance(data, Graph):
        _specialize(builder := GraphBuilder(data), sizes)
        return builder.finish()
    if type(data) is tuple:
        return tuple(specialized(each, sizes) for each in data)
    if is_dataclass(data) and not isinstance(data, type | Constant):
        parts = {each.name: getattr(data, each.name) for each in fields(data) if each.init}
        changed = {name: new for name, old in parts.items() if (new := specialized(old, sizes)) is not old}
        return replace(data, **changed) if changed else data
    return data


def _specialize(graph: GraphBuilder, sizes: Mapping[Symbol, int]) -> None:
    nodes, requirements = graph.ordered(), list(graph.requirements.values())
    graph.given = [symbol for symbol in graph.given if symbol not in sizes]
    graph.requirements.clear()
    for requirement in requirements:
        graph.require(specialized(requirement, sizes))
    values = {value: specialized(value, sizes) for value in set(graph.values.values())}
    graph.values.update({name: values[value] for name, value in graph.values.items()})
    operators = {op: specialized(op, sizes) for op in {node.op for node in nodes}}
    for node in nodes:
        graph.remove(node)
        graph.add(operators[node.op], node.inputs, node.outputs, name=node.name, label=node.label, origins=node.origins)


@dataclass(frozen=True, init=False)
class Specialize(Transform):
    """Fix symbolic sizes, as in `Specialize({"batch_size": 1})`. The program then takes only inputs of those sizes."""

    sizes: tuple[tuple[str, int], ...]

    keeps = Keeps.ROUNDING
    suggested = False

    def __init__(self, sizes: Mapping[str, int] | Iterable[tuple[str, int]] = (), **named: int) -> None:
        object.__setattr__(self, "sizes", tuple(sorted((dict(sizes) | named).items())))

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        names = sorted(symbol.name for symbol in node.kernel.symbols)
        return [cls({name: graph.sizes[name]}) for name in names if name in graph.sizes]

    @property
    def numbers(self) -> dict[Symbol, int]:
        return {Symbol(name): int(size) for name, size in self.sizes}

    def describe(self, graph: Draft) -> str:
        return f"Specialize {', '.join(f'{name} = {size}' for name, size in self.sizes)}"

    def output_type(self, before: TensorType) -> TensorType:
        return specialized(before, self.numbers)

    def check(self, graph: Draft) -> None:
        known = sorted(
            {s.name for name in graph.inputs for n in graph.type(name).shape for s in integers.symbols_of(n)}
        )
        if not self.sizes:
            raise NotApplicable(f"name at least one size to fix; the inputs have {', '.join(known) or 'none'}")
        for name, size in self.sizes:
            if name not in known:
                raise NotApplicable(f"no input has the size {name!r}{close_match(name, known)}")
            if not isinstance(size, Integral) or size < 0:
                raise NotApplicable(f"{name} must be a whole number, 0 or more, not {size!r}")
        for each in graph.requirements.values():
            fixed = specialized(each, self.numbers)
            if not fixed.symbols and not fixed.proved:
                raise NotApplicable(f"{each.reason}: it needs {each.left} {each.relation} {each.right}")

    def rewrite(self, graph: Draft) -> None:
        try:
            _specialize(graph, self.numbers)
        except InvalidGraph as error:
            raise NotApplicable(f"{self.describe(graph)}: {error}") from None
