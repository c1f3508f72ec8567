"""Work that need not be done at all: constant, repeated or unused."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Self
from weakref import WeakKeyDictionary

from workbench.analysis.products import products
from workbench.errors import NotApplicable
from workbench.ir import Derived, Node, Scalar
from workbench.ir.builder import merged_origins
from workbench.ir.integers import evaluate, product
from workbench.ir.kernel import map_kernel
from workbench.ir.scalar import loads
from workbench.ops import Copy, Tensor
from workbench.transforms.base import AtNode, Draft, Transform
from workbench.transforms.gradients.tape import is_recomputed
from workbench.transforms.surgery import Operation, value_number, with_replaced, without_dead_stores
from workbench.units import format_bytes

NEGLIGIBLE_BYTES = 1 << 14


def _bytes(graph: Draft, values: Iterable[str]) -> int:
    return sum(evaluate(graph.type(value).nbytes, {}) for value in values)


def fold(graph: Draft, node: Node) -> None:
    operands = tuple(graph.constants[value] for value in node.inputs)
    graph.remove(node)
    for position, value in enumerate(node.outputs):
        graph.add_constant(value, Derived(node.kernel, operands, position), graph.values[value].layout)


def folded(graph: Draft, tensor: Tensor) -> Tensor:
    """A tensor that was just made from constants, as a constant itself."""
    if producer := graph.producer(tensor.name):
        fold(graph, producer)
    return tensor


@dataclass(frozen=True)
class FoldConstants(AtNode):
    """Compute a node on constants once, at compile time. Unless `grow`, only if the weights get no larger."""

    grow: bool = False

    def reach(self, graph: Draft) -> list[Node]:
        return self.named_nodes(graph)

    def check(self, graph: Draft) -> None:
        node = graph.computed(self.node)
        if variable := [value for value in node.inputs if value not in graph.constants]:
            raise NotApplicable(f"{node.name} reads {variable[0]!r}, which is not a constant")
        if node.kernel.symbols:
            raise NotApplicable(f"{node.name} depends on the size {min(map(str, node.kernel.symbols))}")
        freed = _bytes(graph, {value for value in node.inputs if graph.sole_reader(value)})
        if not self.grow and (growth := _bytes(graph, node.outputs) - freed) > NEGLIGIBLE_BYTES:
            raise NotApplicable(f"folding {node.name} would add {format_bytes(growth)} of weights; pass grow=True")

    def rewrite(self, graph: Draft) -> None:
        fold(graph, graph[self.node])


@dataclass(frozen=True)
class FoldConstantSums(AtNode):
    """Compute once, at compile time, a reduction over constants that has been fused with other work."""

    def sums(self, graph: Draft, operation: Operation) -> list[Scalar]:
        kernel = operation.node.kernel
        return [
            node
            for node in (operation.part.stages[0].outermost_reductions if kernel.is_map else ())
            if loads(node) and all(operation.values[value_number(n.data)] in graph.constants for n in loads(node))
            if not map_kernel((), list(node.axes), node).symbols
            if evaluate(product(a.extent for a in node.axes), {}) * node.dtype.itemsize <= NEGLIGIBLE_BYTES
        ]

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        constant = [value in graph.constants for value in node.inputs]
        return [cls(node.name)] if any(constant) and not all(constant) and not products(node.kernel) else []

    def check(self, graph: Draft) -> None:
        if not self.sums(graph, Operation(graph, graph.computed(self.node))):
            raise NotApplicable(f"{self.node} has no reduction that reads only constants and gives few results")

    def rewrite(self, graph: Draft) -> None:
        operation = Operation(graph, node := graph[self.node])
        part, total = operation.part, self.sums(graph, operation)[0]
        axes = [axis for axis in part.axes if axis in total.axes]
        graph.remove(node)
        known = operation.outline(total, axes, "sums")
        folded(graph, operation.tensor(known))
        operation.add(part.axes, [with_replaced(part.stages[0], {total: known[axes]})], part.outputs)
        graph.prune(node.inputs)


def _identity(graph: Draft, value: str) -> Hashable:
    """The same for values that are known to be equal. Small constants are compared by their elements."""
    if (constant := graph.constants.get(value)) is None:
        return value
    return (constant.type, constant.array().tobytes()) if _bytes(graph, [value]) <= 256 else constant


_constant_twins: WeakKeyDictionary[Draft, dict[str, list[str]]] = WeakKeyDictionary()


def _twins_on_constants(graph: Draft, node: Node) -> list[Node]:
    """Nodes that read only constants need share no value, so they are grouped, once for a whole pass."""
    if node.name not in (twins := _constant_twins.setdefault(graph, {})):
        groups: dict[Hashable, list[str]] = {}
        for each in graph.nodes.values():
            if all(value in graph.constants for value in each.inputs):
                key = each.kernel, *(_identity(graph, value) for value in each.inputs)
                twins[each.name] = groups.setdefault(key, [])
                twins[each.name].append(each.name)
    return [graph[name] for name in twins[node.name] if name in graph.nodes]


@dataclass(frozen=True)
class MergeDuplicates(Transform):
    """Let one node serve for another that computes the same."""

    duplicate: str
    original: str

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        variable = [value for value in node.inputs if value not in graph.constants]
        nearby = graph.readers(variable[0]) if variable else _twins_on_constants(graph, node)
        twins = [other for other in nearby if other.kernel is node.kernel or hash(other.kernel) == hash(node.kernel)]
        # A backward pass may recompute on purpose, to save memory.
        alike = (other for other in twins if other is not node and is_recomputed(other) == is_recomputed(node))
        return [cls(other.name, node.name) for other in alike]

    def check(self, graph: Draft) -> None:
        duplicate, original = graph.computed(self.duplicate), graph.computed(self.original)
        if duplicate is original or duplicate.kernel != original.kernel:
            raise NotApplicable(f"{duplicate.name} and {original.name} are not two nodes that do the same")
        for mine, theirs in zip(duplicate.inputs, original.inputs, strict=True):
            if mine != theirs and _identity(graph, mine) != _identity(graph, theirs):
                raise NotApplicable(f"{duplicate.name} reads {mine!r} where {original.name} reads {theirs!r}")
        for mine, theirs in zip(duplicate.outputs, original.outputs, strict=True):
            if graph.values[mine].layout != graph.values[theirs].layout:
                raise NotApplicable(f"{mine!r} and {theirs!r} have different layouts")
            if mine in graph.outputs and duplicate.kernel.is_view:
                raise NotApplicable(f"{mine!r} is an output, so it needs a copy of its own anyway")

    def reach(self, graph: Draft) -> list[Node]:
        return self.named_nodes(graph)

    def rewrite(self, graph: Draft) -> None:
        duplicate, original = graph[self.duplicate], graph[self.original]
        graph.remove(duplicate)
        graph.update(original, origins=merged_origins([original, duplicate]))
        for mine, theirs in zip(duplicate.outputs, original.outputs, strict=True):
            graph.redirect(mine, theirs)
            if mine in graph.outputs:
                graph.add(Copy(), [theirs], [mine], name=duplicate.name, origins=duplicate.origins)


@dataclass(frozen=True)
class RemoveDeadCode(AtNode):
    """Remove a node that no output needs, and all that only it needed."""

    def check(self, graph: Draft) -> None:
        if used := [value for value in graph[self.node].outputs if graph.is_used(value)]:
            raise NotApplicable(f"{used[0]!r} is still needed")

    def rewrite(self, graph: Draft) -> None:
        graph.prune(graph[self.node].outputs)


@dataclass(frozen=True)
class RemoveUnusedResults(AtNode):
    """Stop computing those of a kernel's several results that nothing reads."""

    def check(self, graph: Draft) -> None:
        node = graph.computed(self.node)
        if len({graph.is_used(value) for value in node.outputs}) < 2:
            raise NotApplicable(f"either all results of {node.name} are needed, or none is")

    def rewrite(self, graph: Draft) -> None:
        operation = Operation(graph, node := graph[self.node])
        used = [operation.buffer(value) for value in node.outputs if graph.is_used(value)]
        graph.remove(node)
        operation.add(operation.part.axes, without_dead_stores(operation.part.stages, used), used)
        graph.prune(node.inputs)


@dataclass(frozen=True)
class KeepOutputs(Transform):
    """Give only these outputs of the graph, and compute only what they need."""

    outputs: tuple[str, ...]

    plain_text = ("outputs",)

    def __post_init__(self) -> None:
        object.__setattr__(self, "outputs", (self.outputs,) if isinstance(self.outputs, str) else tuple(self.outputs))

    def describe(self, graph: Draft) -> str:
        return f"Keep only {', '.join(self.outputs)}"

    def check(self, graph: Draft) -> None:
        for name in self.outputs:
            if name not in graph.outputs:
                raise NotApplicable(f"there is no output {name!r} (there are {', '.join(graph.outputs)})")
        if not 0 < len(set(self.outputs)) < len(set(graph.outputs)):
            raise NotApplicable("at least one output must stay, and one must go")

    def rewrite(self, graph: Draft) -> None:
        dropped = [name for name in graph.outputs if name not in self.outputs]
        graph.outputs[:] = [name for name in graph.outputs if name in self.outputs]
        graph.prune(dropped)
