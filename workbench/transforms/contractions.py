"""Regrouping products: several that share an operand, or a chain of them."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from workbench.errors import NotApplicable
from workbench.ir import Int, Node, Sizes
from workbench.ir.integers import evaluate
from workbench.ir.types import BOOL, is_narrow
from workbench.ops import Conv, Einsum, Tensor, Transpose, concat
from workbench.transforms.base import AtNode, Draft, Keeps, OfSiblings
from workbench.transforms.cleanup import folded
from workbench.transforms.recognize import combined_with

_MOST_OPERANDS = 8
_WORTH_REORDERING = 0.7
_FIRST_SPARE_LETTER = 0x100


type Path = list[tuple[int, ...]]
type Shapes = tuple[tuple[int, ...], ...]


@lru_cache(maxsize=1 << 10)
def _best_path(einsum: Einsum, shapes: Shapes) -> Path:
    """Which operands to multiply at each step. Each result goes to the end of the list."""
    import opt_einsum

    return list(opt_einsum.contract_path(einsum.subscripts, *shapes, shapes=True, optimize="auto")[0])


def _multiplications(einsum: Einsum, shapes: Shapes, path: Path) -> int:
    count = 0
    terms = [dict(zip(letters, shape, strict=True)) for letters, shape in zip(einsum.operands, shapes, strict=True)]
    for places in path:
        taken = [terms.pop(place) for place in sorted(places, reverse=True)]
        extents = {letter: max(term.get(letter, 1) for term in taken) for term in taken for letter in term}
        count += math.prod(extents.values()) * max(len(taken) - 1, 1)
        terms.append({k: n for k, n in extents.items() if k in einsum.result or any(k in term for term in terms)})
    return count


def _shapes(tensors: Iterable[Tensor], sizes: Sizes) -> Shapes:
    return tuple(tuple(max(evaluate(extent, sizes), 1) for extent in tensor.shape) for tensor in tensors)


def contract_pairwise(graph: Draft, einsum: Einsum, operands: Sequence[Tensor]) -> Tensor:
    """An einsum as products of two operands each, in the order that is cheapest at the typical sizes."""
    terms = list(zip(einsum.operands, operands, strict=True))
    for places in _best_path(einsum, _shapes(operands, graph.sizes)):
        taken = [terms.pop(place) for place in sorted(places, reverse=True)][::-1]
        needed = einsum.result + "".join(letters for letters, _ in terms)
        present = dict.fromkeys("".join(letters for letters, _ in taken))
        result = "".join(sorted(filter(needed.count, present), key=needed.index))
        step = Einsum.lettered([letters for letters, _ in taken], result)
        terms.append((result, Tensor.of(graph, step, *(tensor for _, tensor in taken))))
    return terms[0][1]


@dataclass(frozen=True)
class ReorderEinsum(AtNode):
    """Multiply the factors of a chain of products, which ends at `node`, in the order that takes the fewest flops."""

    keeps = Keeps.ROUNDING

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        # In a narrow type, a different intermediate result may overflow.
        if not isinstance(node.op, Einsum) or is_narrow(graph.type(node.outputs[0]).dtype):
            return []
        step = cls(node.name)
        before, after = step.multiplications(graph, graph.sizes)
        if after >= _WORTH_REORDERING * before:
            return []
        # One program serves all sizes, so the new order must not be much dearer at small or large ones.
        extremes = (step.multiplications(graph, dict.fromkeys(graph.sizes, size)) for size in (1, 1 << 14))
        return [step] if all(new <= max(old, before // 16) for old, new in extremes) else []

    def chain(self, graph: Draft) -> tuple[list[Node], Einsum, list[Tensor]]:
        """The nodes, and the one einsum that they amount to."""
        last = graph[self.node]
        if not isinstance(last.op, Einsum) or graph.type(last.outputs[0]).dtype == BOOL:
            raise NotApplicable(f"{last.name} is not an einsum or a matrix product of numbers")
        nodes, terms = [last], list[tuple[str, Tensor]]()
        pending = list(zip(last.op.operands, last.inputs, strict=True))[::-1]
        spare = map(chr, itertools.count(_FIRST_SPARE_LETTER))
        while pending:
            letters, value = pending.pop()
            node = graph.producer(value) if graph.sole_reader(value) else None
            if node and graph.readers(value)[0].inputs.count(value) == 1 and len(terms + pending) < _MOST_OPERANDS:
                if isinstance(op := node.op, Transpose):
                    own = "".join(map(chr, range(ord("a"), ord("a") + len(op.order))))
                    op = Einsum(f"{own}->{''.join(own[d] for d in op.order)}")
                if isinstance(op, Einsum):
                    renamed = dict(zip(op.result, letters, strict=True)) | dict(zip(op.summed, spare, strict=False))
                    inner = ["".join(map(renamed.__getitem__, each)) for each in op.operands]
                    pending += list(zip(inner, node.inputs, strict=True))[::-1]
                    nodes.append(node)
                    continue
            terms.append((letters, graph.tensor(value)))
        return nodes, Einsum.lettered([letters for letters, _ in terms], last.op.result), [each for _, each in terms]

    def multiplications(self, graph: Draft, sizes: Sizes) -> tuple[int, int]:
        """At `sizes`: as the chain stands, and in the order that is best at the typical sizes."""
        nodes, einsum, operands = self.chain(graph)
        before = sum(
            math.prod(evaluate(axis.extent, sizes) for axis in node.kernel.all_axes) * (len(node.inputs) - 1)
            for node in nodes
        )
        if len(operands) < 3:
            return before, before
        path = _best_path(einsum, _shapes(operands, graph.sizes))
        return before, _multiplications(einsum, _shapes(operands, sizes), path)

    def check(self, graph: Draft) -> None:
        before, after = self.multiplications(graph, graph.sizes)
        if after >= before:
            raise NotApplicable(f"no other order of the factors of {self.node} takes fewer flops at the typical sizes")

    def describe(self, graph: Draft) -> str:
        before, after = self.multiplications(graph, graph.sizes)
        return (
            f"{self.title()}: {len(self.chain(graph)[2])} factors up to {self.node}, {before / after:.3g}x fewer flops"
        )

    def rewrite(self, graph: Draft) -> None:
        nodes, einsum, operands = self.chain(graph)
        with graph.standing_for(nodes[::-1]):
            graph.supersede(nodes[0], contract_pairwise(graph, einsum, operands))


def _column_dimensions(graph: Draft, node: Node) -> tuple[int, int] | None:
    """The dimension along the output channels, of the constant weights and of the result."""
    if len(node.inputs) < 2 or not all(value in graph.constants for value in node.inputs[1:]):
        return None
    if isinstance(node.op, Conv):
        return (0, 1) if node.op.groups == 1 else None
    if not isinstance(node.op, Einsum) or len(node.inputs) > 2:
        return None
    rows, weights = node.op.operands
    own = [letter for letter in node.op.result if weights.count(letter) == 1 and letter not in rows]
    return (weights.index(own[-1]), node.op.result.index(own[-1])) if own else None


def _other_extents(graph: Draft, node: Node, dimension: int) -> list[Int]:
    return [extent for d, extent in enumerate(graph.type(node.inputs[1]).shape) if d != dimension]


def _bias_after(graph: Draft, node: Node) -> tuple[Node, str] | None:
    """The node that adds a constant vector along the last dimension of a product's result, and that vector."""
    found, last = combined_with(graph, node.outputs[0], "add"), graph.type(node.outputs[0]).shape[-1:]
    return found if found and found[1] in graph.constants and graph.type(found[1]).shape == last else None


@dataclass(frozen=True)
class MergeProducts(OfSiblings):
    """Make one wide product of several that multiply the same value by their own weights, as for Q, K and V.

    If each then adds a bias, so does the merged one. The old results become slices of the new.
    """

    keeps = Keeps.ROUNDING

    @classmethod
    def siblings(cls, graph: Draft, node: Node) -> Iterable[Node]:
        return graph.readers(node.inputs[0]) if _column_dimensions(graph, node) else []

    def check(self, graph: Draft) -> None:
        if len(set(self.nodes)) < max(len(self.nodes), 2):
            raise NotApplicable("merging takes two or more different products")
        first = graph[self.nodes[0]]
        for node in map(graph.__getitem__, self.nodes):
            if (dimensions := _column_dimensions(graph, node)) is None:
                raise NotApplicable(f"{node.name} is not a product or a convolution with constant weights")
            if (node.op, node.inputs[0], len(node.inputs)) != (first.op, first.inputs[0], len(first.inputs)):
                raise NotApplicable(f"{node.name} and {first.name} do not do the same to the same operand")
            if _other_extents(graph, node, dimensions[0]) != _other_extents(graph, first, dimensions[0]):
                raise NotApplicable(f"the weights of {node.name} and {first.name} differ in more than their width")
            if graph.sole_reader(node.inputs[1]) is None:
                raise NotApplicable(f"other nodes share the weights of {node.name}, which merging would duplicate")

    def rewrite(self, graph: Draft) -> None:
        nodes = [graph[name] for name in self.nodes]
        in_weights, in_result = _column_dimensions(graph, nodes[0]) or (0, 0)
        along_last = in_result == graph.type(nodes[0].outputs[0]).rank - 1
        biases = [found for node in nodes if along_last and (found := _bias_after(graph, node))]

        def side_by_side(values: Iterable[str], dimension: int) -> Tensor:
            return folded(graph, concat([graph.tensor(value) for value in values], dimension))

        with graph.standing_for(nodes, f"{nodes[0].name}/merged"):
            columns = zip(*(node.inputs[1:] for node in nodes), strict=True)
            operands = [side_by_side(each, d) for each, d in zip(columns, (in_weights, 0), strict=False)]
            merged = graph.tensor(nodes[0].inputs[0]).apply(nodes[0].op, *operands)
        if len(biases) == len(nodes):
            nodes = [adder for adder, _ in biases]
            with graph.standing_for(nodes, f"{nodes[0].name}/merged"):
                merged = merged + side_by_side((bias for _, bias in biases), 0)
        start: Int = 0
        for node in nodes:
            stop = start + graph.type(node.outputs[0]).shape[in_result]
            with graph.standing_for([node], f"{node.name}/part"):
                graph.supersede(node, merged.slice({in_result: (start, stop, 1)}))
            start = stop
