"""A longer innermost loop for a convolution of few channels, such as the first one on an image."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from workbench.analysis.products import Product, products
from workbench.errors import NotApplicable
from workbench.ir import Axis, Buffer, Int, Node, Scalar, Stage
from workbench.ir.integers import bounds, is_nonnegative, product
from workbench.ir.kernel import grid, real_axes, store
from workbench.ir.scalar import TRUE, all_of, conjuncts, inside, reduce
from workbench.ir.simplify import simplify, substitute
from workbench.transforms.base import AtNode, Draft, Keeps
from workbench.transforms.surgery import Operation, with_replaced

_FEW_CHANNELS, _MANY_FEATURES = 8, 16


def _reach(position: Scalar) -> tuple[Int, Int, Int]:
    """An index, its least value, and how many there are from there."""
    low, high = (None, None) if position.integer is None else bounds(position.integer)
    if position.integer is None or low is None or high is None:
        raise NotApplicable("the convolution's input is gathered")
    return position.integer, low, high - low + 1


def _within(buffer: Buffer, index: Iterable[Int]) -> Scalar:
    return simplify(all_of(map(inside, index, buffer.shape)))


@dataclass(frozen=True)
class JoinTaps(AtNode):
    """Pad a convolution's input in a copy, so that a row of its window is one run over taps and channels."""

    keeps = Keeps.ROUNDING
    benefit = "the innermost loop runs over a few channels only"

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        for found in products(node.kernel):
            channels, features = found.summed[-1].extent, product(axis.extent for axis in found.own_axes(1))
            if is_nonnegative(_FEW_CHANNELS - channels) and is_nonnegative(features - _MANY_FEATURES):
                return [cls(node.name)]
        return []

    def convolution(self, graph: Draft) -> Product:
        kernel = graph.computed(self.node).kernel
        found = products(kernel)
        if not kernel.is_map or len(found) != 1 or len(kernel.stages[0].reductions) != 1 or len(found[0].summed) < 2:
            raise NotApplicable(f"{self.node} is not one convolution")
        data = found[0].factors[0]
        if data.op != "load" or data.guard is TRUE:
            raise NotApplicable(f"{self.node} does not pad its input")
        padding = _within(data.data, [_reach(position)[0] for position in data.index])
        if {*conjuncts(data.guard)} != {*conjuncts(padding)}:
            raise NotApplicable(f"{self.node} does not read its input with plain padding")
        return found[0]

    def check(self, graph: Draft) -> None:
        self.convolution(graph)

    def rewrite(self, graph: Draft) -> None:
        operation = Operation(graph, node := graph[self.node])
        (total,) = operation.part.stages[0].reductions
        (*others, tap, channel), (data, weights) = total.bound_axes, total.args[0].args
        _, starts, extents = zip(*map(_reach, data.index), strict=True)
        places = grid(extents)
        source = [place + start for place, start in zip(places, starts, strict=True)]
        padded = operation.new_buffer(Buffer("padded", data.dtype, extents))
        copy = store(padded, places, data.data.load(source, _within(data.data, source)))
        graph.remove(node)
        operation.add(real_axes(places), [Stage((), (copy,))], [padded], "pad")

        run = Axis(tap.name, tap.extent * channel.extent)
        term = padded[[position - start for position, start in zip(data.index, starts, strict=True)]] * weights
        term = substitute(term, {tap: run // channel.extent, channel: run % channel.extent})
        joined = with_replaced(operation.part.stages[0], {total: reduce("add", [*others, run], term)})
        operation.add(operation.part.axes, [joined], operation.part.outputs)
