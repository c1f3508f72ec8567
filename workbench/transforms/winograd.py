"""Winograd's F(2 x 2, 3 x 3): a tile of four results of a 3 x 3 convolution from 16 products in place of 36."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from workbench.analysis.products import products
from workbench.errors import NotApplicable
from workbench.ir import Axis, Buffer, Int, Node, Scalar, Stage
from workbench.ir.integers import ceil_div, evaluate, product
from workbench.ir.kernel import loop_over, real_axes, store, unused_names
from workbench.ir.scalar import TRUE, as_scalar, guarded, reduce
from workbench.ir.simplify import simplify, substitute
from workbench.ir.types import FLOAT32
from workbench.transforms.base import AtNode, Draft, Keeps
from workbench.transforms.cleanup import fold
from workbench.transforms.packing import PackWeights
from workbench.transforms.surgery import Operation, value_number, with_replaced

# With fewer channels the transforms cost what the products save; with fewer tiles, the larger weights do.
_LEAST_CHANNELS, _LEAST_TILES = 64, 16

type Line = Sequence[Scalar]


def _data_line(d: Line) -> Line:
    return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]


def _weight_line(g: Line) -> Line:
    return g[0], (g[0] + g[2] + g[1]) * 0.5, (g[0] + g[2] - g[1]) * 0.5, g[2]


def _result(m: Line, parity: Int) -> Scalar:
    """From the three products that start at `parity`."""
    return m[0] + (m[1] + m[2]) * as_scalar(1 - 2 * parity, m[0].dtype)


def _both_ways(transform: Callable[[Line], Line], square: Sequence[Line]) -> list[Scalar]:
    columns = (transform(column) for column in zip(*map(transform, square), strict=True))
    return list(itertools.chain(*zip(*columns, strict=True)))


@dataclass(frozen=True)
class Convolution:
    """`total` sums `data * weights`. `padded` is `data` in terms of `positions`, each the sum of a place and a tap."""

    total: Scalar
    weights: Scalar
    padded: Scalar
    places: tuple[Axis, ...]
    positions: tuple[Axis, ...]
    batch: tuple[Axis, ...]
    feature: Axis

    @classmethod
    def of(cls, graph: Draft, operation: Operation) -> Self:
        name, axes, stages = operation.node.name, operation.part.axes, operation.part.stages
        refusal = NotApplicable(f"{name} is not a float32 3 x 3 convolution with stride 1, one group and fixed weights")
        if not operation.node.kernel.is_map or len(stages[0].reductions) != 1 or not products(operation.node.kernel):
            raise refusal
        (total,) = stages[0].reductions
        (*taps, channel), (data, weights) = total.bound_axes, total.args[0].args
        if total.dtype != FLOAT32 or [tap.extent for tap in taps] != [3, 3] or {data.op, weights.op} != {"load"}:
            raise refusal
        features = weights.axes - {*taps, channel}
        places = [a for tap in taps for p in data.index if tap in p.axes for a in p.axes - {tap}]
        fixed = operation.values[value_number(weights.data)] in graph.constants and weights.guard is TRUE
        if not fixed or len(features) != 1 or features & data.axes or not len(places) == len({*places} & {*axes}) == 2:
            raise refusal
        positions = [Axis(f"({place.name} padded)", place.extent + 2) for place in places]
        padded = substitute(data, {place: at - tap for place, at, tap in zip(places, positions, taps, strict=True)})
        if not padded.axes.isdisjoint(taps) or any(position.integer is None for position in data.index):
            raise refusal
        batch = tuple(axis for axis in axes if axis in padded.axes)
        return cls(total, weights, padded, tuple(places), tuple(positions), batch, *features)

    def read(self, *at: Int) -> Scalar:
        """The last tile of an odd length reaches past the padding."""
        down, across = (as_scalar(each) < axis.extent for each, axis in zip(at, self.positions, strict=True))
        return guarded(substitute(self.padded, dict(zip(self.positions, at, strict=True))), simplify(down & across))


@dataclass(frozen=True)
class Winograd(AtNode):
    """Run a 3 x 3 convolution as 16 matrix products, with 4/9 of the multiplications and 16/9 of the weights.

    Inputs are subtracted from each other, so an infinite one may give NaN where it would have given an infinity.
    """

    keeps = Keeps.ROUNDING

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        if not any(len(each.summed) == 3 for each in products(node.kernel)) or not cls(node.name).applies(graph):
            return []
        conv = Convolution.of(graph, Operation(graph, node))
        channels = min(evaluate(axis.extent, graph.sizes) for axis in (conv.feature, conv.total.bound_axes[-1]))
        tiles = product([*(axis.extent for axis in conv.batch), *(ceil_div(axis.extent, 2) for axis in conv.places)])
        return [cls(node.name)] if channels >= _LEAST_CHANNELS and evaluate(tiles, graph.sizes) >= _LEAST_TILES else []

    def check(self, graph: Draft) -> None:
        Convolution.of(graph, Operation(graph, graph.computed(self.node)))

    def rewrite(self, graph: Draft) -> None:
        operation = Operation(graph, node := graph[self.node])
        conv = Convolution.of(graph, operation)
        down, across, channel = conv.total.bound_axes
        point = Axis(next(unused_names("point", {axis.name for axis in node.kernel.all_axes})), 16)
        tiles = [loop_over(place.name, ceil_div(place.extent, 2)) for place in conv.places]

        def planes(label: str, index: list[Int], values: list[Scalar]) -> tuple[Node, Scalar]:
            shape = (16, *(each.extent if isinstance(each, Axis) else 1 for each in index))
            buffer = operation.new_buffer(Buffer(label, FLOAT32, shape))
            stores = tuple(store(buffer, [number, *index], value) for number, value in enumerate(values))
            return operation.add(real_axes(index), [Stage((), stores)], [buffer], label), buffer[[point, *index]]

        graph.remove(node)
        taps = [[substitute(conv.weights, {down: i, across: j}) for j in range(3)] for i in range(3)]
        constant, weights = planes("winograd weights", [channel, conv.feature], _both_ways(_weight_line, taps))
        fold(graph, constant)
        window = [[conv.read(2 * tiles[0] + i, 2 * tiles[1] + j) for j in range(4)] for i in range(4)]
        _, data = planes("to_winograd", [*conv.batch, *tiles, channel], _both_ways(_data_line, window))
        index = real_axes([point, *conv.batch, *tiles, conv.feature])
        sums = operation.outline(reduce("add", [channel], data * weights), index, "winograd matmul")

        y, x = conv.places
        tile = [*conv.batch, *(p // 2 for p, t in zip(conv.places, tiles, strict=True) if t != 0), conv.feature]
        rows = [_result([sums[[4 * (y % 2 + i) + x % 2 + j, *tile]] for j in range(3)], x % 2) for i in range(3)]
        last = with_replaced(operation.part.stages[0], {conv.total: _result(rows, y % 2)})
        operation.add(operation.part.axes, [last], operation.part.outputs)
        graph.prune(node.inputs)
        for packing in PackWeights.propose(graph, graph.producer(operation.tensor(sums).name) or node):
            packing.rewrite(graph)
