"""Fusion where a value has several readers."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from workbench.analysis.products import multiplies_matrices, products, read_count
from workbench.errors import NotApplicable
from workbench.ir import Node
from workbench.ir.builder import merged_origins
from workbench.ir.integers import evaluate
from workbench.ir.primitives import PRIMITIVES
from workbench.transforms.base import AtNode, Draft, Transform
from workbench.transforms.fusion import (
    LARGEST_BODY,
    FuseElementwise,
    join,
    joined_label,
    paired,
    passed_buffers,
    reduces,
)
from workbench.transforms.gradients.tape import is_recomputed
from workbench.transforms.joining import inline, side_by_side

_MOST_SIBLINGS = 8
# Recomputing pays while an element costs less than its trip through memory, even when it is read several times.
_CHEAP_CYCLES = 12.0
_MOST_LOADS = 20
_SPREADING = 4


@dataclass(frozen=True)
class FuseSiblings(Transform):
    """Run two nodes that read the same value in one kernel, so that it is read from memory once."""

    first: str
    second: str

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        near = [reader for value in node.inputs for reader in graph.readers(value)[:_MOST_SIBLINGS]]
        return [cls(node.name, other.name) for other in dict.fromkeys(near) if other is not node]

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        def suits(each: Node) -> bool:
            small = len(each.kernel.body) <= LARGEST_BODY // 2 and is_recomputed(each) == is_recomputed(node)
            return small and not each.kernel.is_view and not products(each.kernel)

        shared = [value for value in node.inputs if value not in graph.constants] if suits(node) else []
        near = (reader for value in shared for reader in graph.readers(value)[:_MOST_SIBLINGS])
        return [cls(node.name, other.name) for other in dict.fromkeys(near) if other.name > node.name and suits(other)]

    def reach(self, graph: Draft) -> list[Node]:
        return self.named_nodes(graph)

    def describe(self, graph: Draft) -> str:
        first, second = self.named_nodes(graph)
        return f"{self.title()}: {first.label} at {first.name} with {second.label} at {second.name}"

    def check(self, graph: Draft) -> None:
        first, second = graph.computed(self.first), graph.computed(self.second)
        if first is second or set(first.inputs).isdisjoint(second.inputs):
            raise NotApplicable(f"{first.name} and {second.name} are not two nodes that read the same value")
        for earlier, later in ((first, second), (second, first)):
            if graph.first_leading_to([earlier], later):
                raise NotApplicable(f"{later.name} needs the result of {earlier.name}")
        if not side_by_side(paired(graph, first, second)[0]).kernel.axes:
            raise NotApplicable(f"{first.name} and {second.name} share no outer axis, so nothing would stay in cache")

    def rewrite(self, graph: Draft) -> None:
        first, second = graph[self.first], graph[self.second]
        pair, values = paired(graph, first, second)
        sealed = side_by_side(pair)
        graph.remove(first)
        graph.remove(second)
        graph.add(
            sealed.kernel,
            [values[number] for number in sealed.inputs],
            [values[number] for number in sealed.outputs],
            name=first.name,
            label=joined_label(first, second),
            origins=merged_origins([first, second]),
        )


@dataclass(frozen=True)
class FuseShared(FuseElementwise):
    """Fuse a map that several nodes read into one of them, which then writes both results."""

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        if not node.kernel.is_map or node.kernel.is_view or all(map(graph.sole_reader, node.outputs)):
            return []
        readers = (reader for value in node.outputs for reader in graph.readers(value)[:_MOST_SIBLINGS])
        return [
            cls(node.name, reader.name)
            for reader in dict.fromkeys(readers)
            if not reader.kernel.is_view and reader.kernel.is_map and not reduces(reader.kernel)
            if len(node.kernel.body) + len(reader.kernel.body) <= LARGEST_BODY
            if is_recomputed(node) == is_recomputed(reader)
        ]


def _repays_recomputing(graph: Draft, node: Node) -> bool:
    def size(values: Iterable[str]) -> int:
        return sum(evaluate(graph.type(value).nbytes, graph.sizes) for value in set(values))

    kernel = node.kernel
    if not kernel.is_map or kernel.is_view or len(node.outputs) > 1 or reduces(kernel):
        return False
    (value,), stored, operands = node.outputs, size(node.outputs), size(node.inputs)
    if stored <= graph.machine.core_cache_bytes or graph.is_exposed(value) or not (readers := graph.readers(value)):
        return False
    # Before a reduction, a local buffer does better, unless the map spreads small operands over a large result.
    if any(reduces(reader.kernel) for reader in readers) and stored < _SPREADING * operands:
        return False
    if any(multiplies_matrices(reader.kernel) for reader in readers):
        return False
    reads = sum(read_count(reader.kernel, passed_buffers(node, reader), graph.sizes) for reader in readers)
    repeats = reads / evaluate(graph.type(value).size, graph.sizes) - 1
    cycles = sum(PRIMITIVES[part.op].cycles for part in kernel.body if part.op in PRIMITIVES)
    fetched_again = sum(size(set(node.inputs) - set(reader.inputs)) for reader in readers)
    if cycles * repeats > _CHEAP_CYCLES or fetched_again >= operands + (1 + len(readers)) * stored:
        return False
    bodies = [inline(paired(graph, node, reader)[0]).kernel.body for reader in readers]
    return all(len(body) <= LARGEST_BODY and sum(part.op == "load" for part in body) <= _MOST_LOADS for body in bodies)


@dataclass(frozen=True)
class Recompute(AtNode):
    """Compute a map's elements again wherever they are read, as in a stencil, and never store them."""

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls(node.name)] if _repays_recomputing(graph, node) else []

    def check(self, graph: Draft) -> None:
        node = graph.computed(self.node)
        if not node.kernel.is_map:
            raise NotApplicable(
                f"{node.name} has stages, so its elements cannot be computed one by one; try FuseStages"
            )
        if not self.readers(graph):
            raise NotApplicable(f"no kernel reads the result of {node.name}")

    def reach(self, graph: Draft) -> list[Node]:
        return graph.with_readers(graph[self.node])

    def readers(self, graph: Draft) -> list[str]:
        readers = (reader for value in graph[self.node].outputs for reader in graph.readers(value))
        return list(dict.fromkeys(reader.name for reader in readers if not reader.kernel.is_opaque))

    def rewrite(self, graph: Draft) -> None:
        for reader in self.readers(graph):
            if reader in graph.nodes and self.node in graph.nodes:
                join(graph, graph[self.node], graph[reader], by_stages=False)
