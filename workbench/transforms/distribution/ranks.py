"""A distributed graph, rewritten for one rank: its share of each kernel, each weight and each message."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from workbench.analysis.machine import Setting
from workbench.analysis.sharding import block_placement, splittable_axes, stages_over
from workbench.ir import (
    Axis,
    Buffer,
    Constant,
    Graph,
    GraphBuilder,
    Int,
    Kernel,
    Node,
    Scalar,
    Shape,
    Stage,
    TensorType,
)
from workbench.ir.integers import symbols_of
from workbench.ir.kernel import Operator, loop_over, real_axes
from workbench.ir.placement import PLACE, REPLICATED, Grid, Placement
from workbench.ir.scalar import reduce, rewrite
from workbench.ir.simplify import simplify, substitute
from workbench.ir.types import BOOL, concrete
from workbench.ops.communication import Communication, Lookup, OnRank, Patch, Sharded
from workbench.transforms.base import Draft
from workbench.transforms.distribution.connecting import is_weight, node_sharding, placements
from workbench.transforms.distribution.overlap import ARRIVAL, overlapped
from workbench.transforms.distribution.reordering import halo_orders, reordered
from workbench.transforms.distribution.stencils import Span, Stencil, stencils
from workbench.transforms.recipe import ANY_TARGET, recipe

SIZES = "<sizes>"  # an empty input whose shape tells a rank the sizes, which its own share would not

type Box = tuple[Shape, Shape]  # where a part starts, and its shape
type Ranges = tuple[tuple[Axis, Int, Int], ...]  # for some axes, a start and an extent


class Share(Constant):
    """A box of a weight. It is cut out only when asked for, so estimates read no weights, and only the box is sent."""

    def __init__(self, whole: Constant, box: Box) -> None:
        self.whole, self.box = whole, box

    @property
    def type(self) -> TensorType:
        return TensorType(self.whole.type.dtype, self.box[1])

    def array(self) -> np.ndarray:
        starts, shape = (concrete(each, {}) for each in self.box)
        part = self.whole.array()[tuple(slice(s, s + n) for s, n in zip(starts, shape, strict=True))]
        return np.array(part, order="C")


def own_ranges(node: Node, rank: int, narrowed: Mapping[int, Span] = {}) -> Ranges:
    """A rank's block of each split axis, or else the units that are given for its axis of the grid."""
    op, ranges = node.op, []
    assert isinstance(op, Sharded)
    for along, split in enumerate(op.splits):
        if split:
            axis = splittable_axes(node.kernel)[split.axis]
            (start,), (extent,) = block_placement(op.grid, along, split).box((axis.extent,), rank)
            if along in narrowed:
                first, last = narrowed[along]
                start, extent = first * split.unit, (last - first) * split.unit
            ranges.append((axis, start, extent))
    return tuple(ranges)


@lru_cache(maxsize=1 << 12)
def local_kernel(kernel: Kernel, ranges: Ranges, boxes: tuple[Box, ...]) -> Kernel:
    """One rank's block of the work, on the `boxes` that it holds of the operands. Guards keep their global terms."""
    operands = dict(zip(kernel.inputs + kernel.outputs, boxes, strict=True))
    buffers = {buffer: replace(buffer, shape=shape) for buffer, (_, shape) in operands.items()}
    blocks = {axis: (start, loop_over(axis.name, extent)) for axis, start, extent in ranges}

    def own(axes: tuple[Axis, ...], moved: Mapping[Axis, Int]) -> tuple[Axis, ...]:
        return real_axes(blocks[axis][1] if axis in moved else axis for axis in axes)

    def relative(buffer: Buffer, index: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
        starts = operands[buffer][0] if buffer in operands else (0,) * len(index)
        return tuple(p if start == 0 else simplify(p - start) for p, start in zip(index, starts, strict=True))

    def reads_box(node: Scalar) -> Scalar:
        is_operand = node.op == "load" and node.data in operands
        return buffers[node.data].load(relative(node.data, node.index), node.guard) if is_operand else node

    def local_stage(stage: Stage) -> Stage:
        moved = {axis: start + step for axis, (start, step) in blocks.items() if stage in stages_over(kernel, axis)}

        def in_block(root: Scalar) -> Scalar:
            if root.op == "reduce":  # a reduction that is split has been peeled, so it is the root
                return reduce(root.data[0], own(root.data[1], moved), in_block(root.args[0]))
            return rewrite(substitute(root, moved), reads_box)

        stores = (
            replace(each, buffer=buffers.get(each.buffer, each.buffer), index=relative(each.buffer, each.index))
            for each in stage.map(in_block).stores
        )
        return Stage(own(stage.axes, moved), tuple(stores))

    inputs, outputs = (tuple(buffers[buffer] for buffer in each) for each in (kernel.inputs, kernel.outputs))
    outer = own(kernel.axes, {axis: axis for axis in blocks})
    return Kernel(inputs, outputs, outer, tuple(map(local_stage, kernel.stages)))


def _with_rows(box: Box, dimension: int, start: Int, stop: Int) -> Box:
    starts, shape = map(list, box)
    starts[dimension], shape[dimension] = start, stop - start
    return tuple(starts), tuple(shape)


class _RankBuilder:
    def __init__(
        self, graph: Graph, grid: Grid, rank: int, parameters: Mapping[str, Constant], cut: Mapping[str, Stencil]
    ) -> None:
        self.graph, self.grid, self.rank, self.stencils = graph, grid, rank, cut
        self.held, self.weights = placements(graph, grid), {**graph.constants, **graph.defaults, **parameters}
        self.cuts = {name: stencil.cuts(rank) for name, stencil in cut.items()}
        self.unread = {value: rows for cuts in self.cuts.values() for value, rows in cuts.unread.items()}
        self.early = overlapped(graph)
        self.in_flight: dict[str, Node] = {}  # by the value that it will give
        self.shares: dict[tuple[str, Box], str] = {}
        self.local = GraphBuilder()
        self.local.reserved = set(graph.values)

    def box(self, value: str, placement: Placement) -> Box:
        shape = self.graph.type(value).shape
        for along, cut in placement.cuts.items() if is_weight(self.graph, value) else ():
            # A weight is cut once, so not where the cut depends on the sizes of a call.
            if any(symbols_of(edge) - {PLACE} for edge in cut.span(shape[cut.dimension], self.grid[along])):
                placement = placement.with_state(along, REPLICATED)
        return placement.box(shape, self.rank) if placement.holders[self.rank] else ((0,), (0,))

    def local_type(self, value: str) -> TensorType:
        return TensorType(self.graph.type(value).dtype, self.box(value, self.held[value])[1])

    def operand(self, value: str, part: Box) -> str:
        if not is_weight(self.graph, value):
            return value
        if (value, part) not in self.shares:
            local, weight, whole = self.local, self.weights[value], part[1] == self.graph.type(value).shape
            name = value if whole and value not in local.values else local.fresh_value(f"{value}/share")
            self.shares[value, part] = local.add_constant(name, weight if whole else Share(weight, part))
        return self.shares[value, part]

    def wait_for(self, values: Iterable[str]) -> None:
        for value in filter(self.in_flight.__contains__, values):
            started = self.in_flight.pop(value)
            assert isinstance(started.op, OnRank)
            arrival = replace(started.op, starts=False, finishes=True)
            self.local.add(arrival, started.outputs, [value], name=started.name + ARRIVAL, origins=started.origins)

    def add(self, node: Node) -> None:
        found = node_sharding(node, self.grid)
        operands = zip(node.inputs + node.outputs, found.needs + found.results, strict=True)
        boxes = tuple(self.box(value, self.held.get(value, need)) for value, need in operands)
        inputs = list(map(self.operand, node.inputs, boxes))
        if node.name in self.stencils:
            self.add_in_pieces(node, inputs, boxes)
        else:
            self.add_whole(node, inputs, boxes)

    def add_whole(self, node: Node, inputs: list[str], boxes: tuple[Box, ...]) -> None:
        self.wait_for(node.inputs)
        op: Operator = node.op
        is_early = node.name in self.early or not self.unread.keys().isdisjoint(node.outputs)
        if isinstance(op, Communication | Lookup):
            unread = self.unread.get(node.outputs[0], (0, 0))
            op = OnRank(op, finishes=not is_early, unread=unread, results=tuple(map(self.local_type, node.outputs)))
        elif isinstance(op, Sharded):
            op = local_kernel(node.kernel, own_ranges(node, self.rank), boxes)
        elif not node.kernel.is_opaque:
            op = replace(node.kernel, schedule=None, mapping=None)
        outputs = None if is_early else node.outputs
        added = self.local.add(op, inputs, outputs, name=node.name, label=node.label, origins=node.origins)
        if is_early:
            self.in_flight[node.outputs[0]] = added

    def add_in_pieces(self, node: Node, inputs: list[str], boxes: tuple[Box, ...]) -> None:
        stencil, cuts = self.stencils[node.name], self.cuts[node.name]
        (*reads, written), dimension, scale = boxes, stencil.result.dimension, stencil.result.unit

        def piece(name: str, span: Span, values: Sequence[str], parts: Sequence[Box]) -> str:
            kernel = local_kernel(node.kernel, own_ranges(node, self.rank, {stencil.along: span}), tuple(parts))
            return self.local.add(kernel, values, name=name, label=node.label, origins=node.origins).outputs[0]

        self.wait_for(value for value in node.inputs if value not in stencil.halos)
        blocks = {halo: self.in_flight[halo].inputs[0] for halo in stencil.halos}
        own = [blocks.get(value, value) for value in inputs]
        held = [
            self.box(blocks[v], self.held[blocks[v]]) if v in blocks else b for v, b in zip(inputs, reads, strict=True)
        ]
        pieces = [piece(f"{node.name}/<interior>", cuts.interior, own, [*held, written])]
        self.wait_for(stencil.halos)
        for start, stop in cuts.borders:
            border = _with_rows(written, dimension, scale * start, scale * stop)
            pieces.append(piece(f"{node.name}/<border>", (start, stop), inputs, [*reads, border]))
        starts = tuple(scale * start - written[0][dimension] for start, _ in cuts.borders)
        patch = Patch(dimension, starts, results=(self.local_type(node.outputs[0]),))
        self.local.add(patch, pieces, node.outputs, name=node.name, origins=node.origins)

    def build(self) -> Graph:
        graph, local = self.graph, self.local
        local.add_input(SIZES, TensorType(BOOL, (0, *graph.input_symbols)))
        for name in graph.inputs:
            if not is_weight(graph, name):
                local.add_input(name, self.local_type(name))
        for node in graph.nodes.values():
            self.add(node)
        local.outputs = [name for name in graph.outputs if graph.producer(name)]
        for requirement in graph.requirements:
            local.require(requirement)
        return local.finish()


def rank_graph(graph: Graph, setting: Setting, grid: Grid, rank: int, parameters: Mapping[str, Constant] = {}) -> Graph:
    """Of a `connected` graph. Nodes keep their names and their order. Parameters become constants."""
    cut = stencils(graph, setting.sizes)
    local = _RankBuilder(graph, grid, rank, parameters, cut).build()
    return reordered(local, halo_orders(graph, setting, [graph[name].outputs[0] for name in cut]))


def tuned(graph: Graph, setting: Setting, backend: str = "cpu") -> Graph:
    """A rank's graph after the steps that are particular to its backend, such as packing its share of the weights."""
    for step in recipe(backend):
        if step not in ANY_TARGET and step.applies(Draft(graph, setting)):
            graph = step.apply(graph, setting)
    return graph


def seconds_by_node(graph: Graph, seconds: Mapping[str, float]) -> np.ndarray:
    """Times of a rank's nodes, in the order of the distributed graph. A node that tuning added counts to the next."""
    places = {name: place for place, name in enumerate(graph.nodes)}
    totals, pending = np.zeros(len(places)), list[float]()
    for name, taken in seconds.items():
        pending.append(taken)
        if name.endswith(ARRIVAL) and name.removesuffix(ARRIVAL) in places:
            totals[places[name.removesuffix(ARRIVAL)]] += pending.pop()
        elif name in places:
            # Work that leads up to a communication is still computing.
            totals[max(places[name] - graph[name].kernel.is_opaque, 0)] += math.fsum(pending[:-1])
            totals[places[name]] += pending[-1]
            pending = []
    return totals
