"""The messages of a communication node, to the byte."""

import itertools
import math
from functools import lru_cache

import numpy as np

from workbench.analysis.network.collectives import CollectiveSchedule, Messages
from workbench.analysis.network.partition import IndexMap, Partition, uniform_bounds
from workbench.ir import Sizes
from workbench.ir.placement import Algorithm, Replicated, groups
from workbench.ir.types import INT64, concrete
from workbench.ops.communication import Collective, Lookup, Move, checked_rows


def suppliers(op: Move) -> np.ndarray:
    """Whether a source may send to a destination. Of several ranks that hold the same, the one in line with it does."""
    allowed = op.source.holders[:, None] & op.target.holders
    for places, old, new in zip(op.source.coordinates, op.source.states, op.target.states, strict=True):
        if old == new or isinstance(old, Replicated):
            allowed &= places[:, None] == places
    return allowed


def move_steps(op: Move, sizes: Sizes) -> list[Messages]:
    (whole,) = op.results
    (held_from, held_to), (from_, to) = (each.boxes(whole.shape, sizes) for each in (op.source, op.target))
    sources, destinations = np.nonzero(suppliers(op))
    overlap = np.minimum(held_to[sources], to[destinations]) - np.maximum(held_from[sources], from_[destinations])
    nbytes = overlap.clip(0).prod(axis=1) * whole.dtype.itemsize
    sent = (nbytes > 0) & (sources != destinations)
    return [Messages(sources[sent], destinations[sent], nbytes[sent])]


@lru_cache(maxsize=64)
def _schedule(kind: str, algorithm: Algorithm, bounds: tuple[int, ...], itemsize: int) -> CollectiveSchedule:
    return CollectiveSchedule(kind, algorithm, bounds, itemsize)


def group_schedule(op: Collective, sizes: Sizes, group: np.ndarray) -> CollectiveSchedule:
    """For one group of ranks. Its buffer is the value with the dimension that is cut, if any, outermost."""
    (whole,) = op.results
    starts, stops = (op.target if op.combiner else op.source).boxes(whole.shape, sizes)
    elements = (stops - starts)[group].prod(axis=1)
    bounds = [0, *elements.cumsum().tolist()] if op.cut else uniform_bounds(int(elements[0]), len(group)).tolist()
    return _schedule(op.label, op.algorithm, tuple(bounds), whole.dtype.itemsize)


def collective_steps(op: Collective, sizes: Sizes) -> list[Messages]:
    """Of all groups at once, in the grid's own rank numbers."""
    by_group = [
        [(group[step.sources], group[step.destinations], step.sizes) for step in group_schedule(op, sizes, group).steps]
        for group in groups(op.grid, op.along)
    ]
    return [Messages(*np.concatenate(parts, axis=1)) for parts in zip(*by_group, strict=True)]


def lookup_steps(op: Lookup, index_rank: int, sizes: Sizes, indices: np.ndarray | None) -> list[Messages]:
    """The counts, the wanted indices and the rows. Without `indices`, as if they were distinct and evenly spread."""
    (result,), parts = op.results, op.grid[op.along]
    shape = concrete(result.shape, sizes)
    table, own = Partition.uniform(op.rows, parts), uniform_bounds(shape[0], parts)
    others = 1 - np.eye(parts, dtype=np.int64)
    if indices is None:
        asked = np.diff(own)[:, None] * math.prod(shape[1:index_rank])
        wanted = np.minimum(asked // parts, table.sizes) * others
    else:
        wanted, rows = np.zeros_like(others), checked_rows(indices, op.rows)
        for place, (start, stop) in enumerate(itertools.pairwise(own)):
            found = IndexMap.of_reads(table, place, rows[start:stop])
            wanted[place, found.targets] = np.diff(found.offsets)
    row_bytes = math.prod(shape[index_rank:]) * result.dtype.itemsize
    members = groups(op.grid, op.along)
    steps = map(Messages.of_matrix, (others * INT64.itemsize, wanted * INT64.itemsize, wanted.T * row_bytes))
    return [
        Messages(members[:, s.sources].ravel(), members[:, s.destinations].ravel(), np.tile(s.sizes, len(members)))
        for s in steps
    ]
