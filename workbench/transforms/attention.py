"""Recognising attention: a product, a softmax and a product, with anything elementwise in between."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from workbench.errors import NotApplicable
from workbench.ir import Node, Scalar
from workbench.ir.builder import merged_origins
from workbench.ir.types import FLOAT32, FLOAT64
from workbench.ops import Attention, Einsum, Elementwise, Pointwise, Softmax, Tensor
from workbench.ops.elementwise import placeholder
from workbench.transforms.base import AtNode, Draft, Keeps
from workbench.transforms.recognize import name_beside

_MOST_BETWEEN = 16


@dataclass(frozen=True)
class Stretch:
    """The elementwise nodes from the value `start` to the value `end`, which only the node `reader` reads."""

    start: str
    nodes: tuple[Node, ...]
    end: str
    reader: Node

    def formula(self, graph: Draft, first: Scalar, extras: dict[str, Scalar]) -> Scalar:
        """`end` in terms of `start`. Other operands are added to `extras`."""
        known = {self.start: first}
        for node in self.nodes:
            assert isinstance(node.op, Elementwise)
            for value in node.inputs:
                if value not in known and value not in extras:
                    extras[value] = placeholder(len(extras) + 1, graph.type(value).dtype)
            known[node.outputs[0]] = node.op.element(*((extras | known)[value] for value in node.inputs))
        return known[self.end]


def _stretch(graph: Draft, start: str) -> Stretch:
    values, nodes = [start], dict[Node, None]()
    exits: dict[tuple[str, Node], None] = {}
    for value in values:
        if value in graph.outputs or len(nodes) > _MOST_BETWEEN:
            raise NotApplicable(f"{value!r} is needed outside the attention")
        for reader in graph.readers(value):
            if not isinstance(reader.op, Elementwise) or graph.type(reader.outputs[0]).shape != graph.type(start).shape:
                exits[value, reader] = None
            elif reader not in nodes:
                nodes[reader] = None
                values += reader.outputs
    if len(exits) != 1:
        raise NotApplicable(f"{start!r} leads to {len(exits)} nodes that are not elementwise, not to one")
    ((end, reader),) = exits
    ordered: list[Node] = []
    while waiting := [node for node in nodes if node not in ordered]:
        ordered += [node for node in waiting if not any(graph.producer(value) in waiting for value in node.inputs)]
    return Stretch(start, tuple(ordered), end, reader)


def _sides(node: Node, letter: str) -> tuple[int, int]:
    """The operand of a two-operand product that alone has `letter`, then the other."""
    assert isinstance(node.op, Einsum)
    holds = [letter in letters for letters in node.op.operands]
    if holds.count(True) != 1:
        raise NotApplicable(f"{node.name} is not a product of rows with columns")
    return holds.index(True), holds.index(False)


def _matrix_product(node: Node) -> Einsum:
    op = node.op
    if not isinstance(op, Einsum) or len(op.operands) != 2 or len(op.summed) != 1 or len(op.result) < 2:
        raise NotApplicable(f"{node.name} is not a matrix product")
    if not all(len(set(letters)) == len(letters) and op.summed[0] in letters for letters in op.operands):
        raise NotApplicable(f"{node.name} takes a diagonal, or sums one operand alone")
    return op


def _arranged(tensor: Tensor, letters: str, wanted: str) -> Tensor:
    ordered = tensor.transpose(letters.index(letter) for letter in wanted if letter in letters)
    return ordered.unsqueeze([place for place, letter in enumerate(wanted) if letter not in letters])


def _unscaled(graph: Draft, value: str) -> tuple[str, float, list[Node]]:
    """Look through a multiplication by a moderate number, which costs less when applied to the scores."""
    node = graph.producer(value)
    if not node or not isinstance(node.op, Pointwise) or (formula := node.op.formula).op not in ("mul", "div"):
        return value, 1.0, []
    operands = {placeholder(place, graph.type(each).dtype): each for place, each in enumerate(node.inputs)}
    for operand, number in [formula.args, *[formula.args[::-1]] * (formula.op == "mul")]:
        # Exporters work the scale out from the width, which leaves a constant of one element.
        folded = operands.get(number) in graph.constants and graph.type(operands[number]).size == 1
        if (
            operand in operands
            and graph.type(operands[operand]) == graph.type(value)
            and (folded or number.op == "const")
        ):
            factor = float(graph.constants[operands[number]].array().item() if folded else number.constant)
            if formula.dtype in (FLOAT32, FLOAT64) and 1e-3 < abs(factor) < 1e3:
                return operands[operand], factor if formula.op == "mul" else 1 / factor, [node]
    return value, 1.0, []


@dataclass(frozen=True)
class RecognizeAttention(AtNode):
    """Make one node of the attention that starts at the product `node`, so that its scores stay in cache."""

    keeps = Keeps.ROUNDING

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls(node.name)] if isinstance(node.op, Einsum) else []

    def parts(self, graph: Draft) -> tuple[Node, Stretch, Stretch]:
        first = graph[self.node]
        scores = _matrix_product(first)
        before = _stretch(graph, first.outputs[0])
        if before.reader.op != Softmax((len(scores.result) - 1,)):
            raise NotApplicable(f"{self.node} does not lead to a softmax over its last axis")
        after = _stretch(graph, before.reader.outputs[0])
        mixing, shape = _matrix_product(after.reader), graph.type(first.outputs[0]).shape
        side = after.reader.inputs.index(after.end)
        shares, values = mixing.operands[side], mixing.operands[1 - side]
        own = [letter for letter in values if letter not in shares]
        if shares[-1] != mixing.summed[0] or shares[-2] in values or len(own) != 1:
            raise NotApplicable(f"{after.reader.name} does not sum the probabilities against values")
        if _sides(first, scores.result[-2]) != _sides(first, scores.result[-1])[::-1]:
            raise NotApplicable(f"{self.node} is not a product of queries with keys")
        summed = [
            graph.type(v).shape[ls.index(scores.summed[0])] for v, ls in zip(first.inputs, scores.operands, strict=True)
        ]
        mixed = graph.type(after.reader.inputs[1 - side]).shape[values.index(shares[-1])]
        if (summed[0] == 1) != (summed[1] == 1) or (mixed == 1) != (shape[-1] == 1):
            raise NotApplicable(f"{self.node} or {after.reader.name} broadcasts along the axis that it sums")
        return first, before, after

    def check(self, graph: Draft) -> None:
        self.parts(graph)

    def describe(self, graph: Draft) -> str:
        _, before, after = self.parts(graph)
        return f"{self.title()}: {len(before.nodes + after.nodes) + 3} nodes from {self.node}"

    def rewrite(self, graph: Draft) -> None:
        first, before, after = self.parts(graph)
        last, scores, mixing = after.reader, _matrix_product(first), _matrix_product(after.reader)
        batch, i, j, (d,) = scores.result[:-2], scores.result[-2], scores.result[-1], scores.summed
        nodes, operands, scale = [first, *before.nodes, before.reader, *after.nodes, last], [], 1.0
        graph.origins, graph.stem = first.origins, f"{first.name}/arranged"
        for side, wanted in zip(_sides(first, i), (batch + i + d, batch + d + j), strict=True):
            value, factor, passed = _unscaled(graph, first.inputs[side])
            operands.append(_arranged(Tensor(graph, value), scores.operands[side], wanted))
            nodes, scale = passed + nodes, scale * factor
        side = last.inputs.index(after.end)
        shares, values = mixing.operands[side], mixing.operands[1 - side]
        (e,) = (letter for letter in values if letter not in shares)
        operands.append(_arranged(Tensor(graph, last.inputs[1 - side]), values, shares[:-2] + shares[-1] + e))

        extras: dict[str, Scalar] = {}
        raw, share = (placeholder(0, graph.type(stretch.start).dtype) for stretch in (before, after))
        attention = Attention(
            before.formula(graph, raw if scale == 1 else raw * scale, extras), after.formula(graph, share, extras)
        )
        graph.origins, graph.stem = merged_origins(nodes), name_beside(before.reader, attention)
        result = operands[0].apply(attention, *operands[1:], *(Tensor(graph, value) for value in extras))
        result = _arranged(result, shares[:-1] + e, mixing.result)
        graph.remove(last)
        graph.rename(result.name, last.outputs[0])
        graph.prune([*last.inputs, *(value for node in before.nodes + after.nodes for value in node.outputs)])
        graph.origins, graph.stem = (), ""
