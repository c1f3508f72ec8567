"""A distributed graph, rewritten for one rank: its share of each kernel, each weight and each message."""

import math
from collections.abc import Mapping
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
from workbench.ops.communication import Communication, Lookup, OnRank, Sharded, Split
from workbench.transforms.base import Draft
from workbench.transforms.distribution.connecting import is_weight, node_sharding, placements
from workbench.transforms.distribution.overlap import ARRIVAL, overlapped
from workbench.transforms.distribution.reordering import halo_orders, reordered
from workbench.transforms.recipe import ANY_TARGET, recipe

SIZES = "<sizes>"  # an empty input whose shape tells a rank the sizes, which its own share would not

type Box = tuple[Shape, Shape]  # where a part starts, and its shape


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


@lru_cache(maxsize=1 << 12)
def local_kernel(
    kernel: Kernel, grid: Grid, splits: tuple[Split | None, ...], rank: int, boxes: tuple[Box, ...]
) -> Kernel:
    """One rank's block of the work, on the `boxes` that it holds of the operands. Guards keep their global terms."""
    operands = dict(zip(kernel.inputs + kernel.outputs, boxes, strict=True))
    buffers = {buffer: replace(buffer, shape=shape) for buffer, (_, shape) in operands.items()}
    blocks: dict[Axis, tuple[Int, Int]] = {}
    for along, split in enumerate(splits):
        if split:
            axis = splittable_axes(kernel)[split.axis]
            (start,), (extent,) = block_placement(grid, along, split).box((axis.extent,), rank)
            blocks[axis] = start, loop_over(axis.name, extent)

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


def rank_graph(graph: Graph, setting: Setting, grid: Grid, rank: int, parameters: Mapping[str, Constant] = {}) -> Graph:
    """Of a `connected` graph. Nodes keep their names and their order. Parameters become constants."""
    held, weights = placements(graph, grid), {**graph.constants, **graph.defaults, **parameters}
    local = GraphBuilder()
    local.reserved = set(graph.values)
    shares: dict[tuple[str, Box], str] = {}

    def box(value: str, placement: Placement) -> Box:
        shape = graph.type(value).shape
        for along, cut in placement.cuts.items() if is_weight(graph, value) else ():
            # A weight is cut once, so not where the cut depends on the sizes of a call.
            if any(symbols_of(edge) - {PLACE} for edge in cut.span(shape[cut.dimension], grid[along])):
                placement = placement.with_state(along, REPLICATED)
        return placement.box(shape, rank) if placement.holders[rank] else ((0,), (0,))

    def local_type(value: str) -> TensorType:
        return TensorType(graph.type(value).dtype, box(value, held[value])[1])

    def share(value: str, part: Box) -> str:
        if (value, part) not in shares:
            whole = part[1] == graph.type(value).shape
            name = value if whole and value not in local.values else local.fresh_value(f"{value}/share")
            shares[value, part] = local.add_constant(name, weights[value] if whole else Share(weights[value], part))
        return shares[value, part]

    local.add_input(SIZES, TensorType(BOOL, (0, *graph.input_symbols)))
    for name in graph.inputs:
        if not is_weight(graph, name):
            local.add_input(name, local_type(name))
    early, in_flight = overlapped(graph), dict[str, Node]()
    for node in graph.nodes.values():
        for value in filter(in_flight.__contains__, node.inputs):
            started = in_flight.pop(value)
            assert isinstance(started.op, OnRank)
            arrival = replace(started.op, starts=False, finishes=True)
            local.add(arrival, started.outputs, [value], name=started.name + ARRIVAL, origins=started.origins)
        found = node_sharding(node, grid)
        operands = zip(node.inputs + node.outputs, found.needs + found.results, strict=True)
        boxes = tuple(box(value, held.get(value, need)) for value, need in operands)
        op: Operator = node.op
        if isinstance(op, Communication | Lookup):
            op = OnRank(op, finishes=node.name not in early, results=tuple(map(local_type, node.outputs)))
        elif isinstance(op, Sharded):
            op = local_kernel(node.kernel, grid, op.splits, rank, boxes)
        elif not node.kernel.is_opaque:
            op = replace(node.kernel, schedule=None)
        inputs = [share(v, part) if is_weight(graph, v) else v for v, part in zip(node.inputs, boxes, strict=False)]
        outputs = None if node.name in early else node.outputs
        added = local.add(op, inputs, outputs, name=node.name, label=node.label, origins=node.origins)
        if node.name in early:
            in_flight[node.outputs[0]] = added
    local.outputs = [name for name in graph.outputs if graph.producer(name)]
    for requirement in graph.requirements:
        local.require(requirement)
    return reordered(local.finish(), halo_orders(graph, setting))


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
