"""Cutting a rank's block of a stencil into an interior, which needs only the rank's own rows, and its borders.

The interior runs while the halo is in flight. It reads the block where it lies and writes straight into the result,
so only the rows near the edges are ever copied.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np

from workbench.analysis.sharding import Reach, linear_reach, splittable_axes
from workbench.ir import Graph, Int, Node, Sizes
from workbench.ir.integers import evaluate, maximum, minimum
from workbench.ir.placement import Blocks, Placement
from workbench.ir.types import is_float
from workbench.ops.communication import Halo, Sharded
from workbench.transforms.distribution.connecting import is_weight, node_sharding

LEAST_BLOCK_BYTES = 1 << 18  # a smaller block is copied sooner than the borders can be run apart

type Span = tuple[Int, Int]  # a start and a stop


@dataclass(frozen=True)
class Cuts:
    """One rank's block of the split axis, in its units, and by halo the rows that none of the `borders` reads."""

    interior: Span
    borders: tuple[Span, ...]
    unread: Mapping[str, Span]


@dataclass(frozen=True)
class Stencil:
    """A node, the halo exchanges `along` one grid axis that only it reads, and how far it reaches into each."""

    along: int
    units: Int  # of the split axis
    result: Blocks
    halos: Mapping[str, tuple[Halo, Reach]]  # by the value that each gives

    def cuts(self, rank: int) -> Cuts:
        grid = next(iter(self.halos.values()))[0].grid
        place = np.unravel_index(rank, grid)[self.along]
        is_first, is_last = place == 0, place == grid[self.along] - 1
        (start,), (count,) = Placement.everywhere(grid).with_state(self.along, Blocks(0)).box((self.units,), rank)
        stop, firsts, stops = start + count, [start], [start + count]
        for halo, reach in self.halos.values():
            starts, extents = halo.source.box(halo.results[0].shape, rank)
            held = starts[dimension := halo.source.cuts[self.along].dimension]
            # What lies beyond the ends of the array is never read.
            firsts += [] if is_first else [-((reach.low - held) // reach.stride)]
            stops += [] if is_last else [(held + extents[dimension] - reach.high) // reach.stride]
        first = start if is_first else minimum(reduce(maximum, firsts), stop)
        last = stop if is_last else maximum(reduce(minimum, stops), first)

        def unread(halo: Halo, reach: Reach) -> Span:
            extent = halo.results[0].shape[halo.source.cuts[self.along].dimension]
            return (
                0 if first == start else reach.stride * first + reach.high,
                extent if last == stop else reach.stride * last + reach.low,
            )

        borders = tuple((begin, end) for begin, end in ((start, first), (last, stop)) if begin != end)
        return Cuts((first, last), borders, {value: unread(*each) for value, each in self.halos.items()})


def _stencil(graph: Graph, node: Node) -> Stencil | None:
    op, kernel = node.op, node.kernel
    sources = {value: graph.producer(value) for value in node.inputs if graph.sole_reader(value)}
    halos = {value: source.op for value, source in sources.items() if source and isinstance(source.op, Halo)}
    if not isinstance(op, Sharded) or not halos or len(node.outputs) > 1:
        return None
    along = next(iter(halos.values())).along
    split, result = op.splits[along], node_sharding(node, op.grid).results[0].states[along]
    if not split or not isinstance(result, Blocks) or op.grid[along] == 1:
        return None
    # Integer products reach the dot-product instructions only in a kernel that writes all of its result.
    is_integer_product = any(not is_float(each.dtype) for stage in kernel.stages for each in stage.reductions)
    if (axis := splittable_axes(kernel)[split.axis]) not in kernel.axes or is_integer_product:
        return None
    reaches = {}
    for value, halo in halos.items():
        buffers = [buffer for buffer, each in zip(kernel.inputs, node.inputs, strict=True) if each == value]
        loads = [load for stage in kernel.stages for load in stage.loads if load.data in buffers]
        positions = [load.index[halo.source.cuts[halo.along].dimension] for load in loads]
        if halo.along == along and (reach := linear_reach(positions, axis, split.unit)):
            reaches[value] = halo, reach
    return Stencil(along, axis.extent // split.unit, result, reaches) if reaches else None


def _is_worth_cutting(graph: Graph, node: Node, stencil: Stencil, sizes: Sizes) -> bool:
    """Each border reads the weights again, so the block must outweigh them."""
    assert isinstance(node.op, Sharded)

    def size(values: list[str]) -> int:
        return sum(evaluate(graph.type(value).nbytes, sizes) for value in values)

    block = size(list(stencil.halos)) // math.prod(node.op.grid)
    return block >= LEAST_BLOCK_BYTES + size([value for value in node.inputs if is_weight(graph, value)])


def stencils(graph: Graph, sizes: Sizes) -> dict[str, Stencil]:
    """Those that are to be cut, by node. All ranks find the same."""
    found = ((node, _stencil(graph, node)) for node in graph.nodes.values())
    return {node.name: each for node, each in found if each and _is_worth_cutting(graph, node, each, sizes)}
