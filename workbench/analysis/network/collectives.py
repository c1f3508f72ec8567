"""Collectives as schedules: steps of messages, which the pictures, the simulator and the executor all read.

Each rank owns one block of a flat buffer, and every block is cut into the same few *lanes*, so that opposite rings
and concurrent streams each carry their own share of it. Only all-gather is written out here. Reduce-scatter is the
all-gather run backwards: where a block was copied outwards, its terms are combined inwards.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workbench.analysis.network.partition import is_count, uniform_bounds
from workbench.analysis.network.records import Drawn
from workbench.errors import InputError
from workbench.ir.placement import ALL_GATHER, COLLECTIVES, REDUCE_SCATTER, Algorithm
from workbench.units import counted, format_bytes

_DIMENSIONS = "yxk"  # of the array of ranks, since rank = k + c * (x + W * y)


@dataclass(frozen=True, eq=False)
class Messages:
    """Messages that travel at once. Sizes are in bytes, and none is empty."""

    sources: np.ndarray
    destinations: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of_matrix(cls, traffic: np.ndarray) -> Messages:
        sources, destinations = np.nonzero(traffic)
        return cls(sources, destinations, traffic[sources, destinations])


def traffic_matrix(steps: Sequence[Messages], ranks: int) -> np.ndarray:
    """Bytes by source and destination."""
    traffic = np.zeros((ranks, ranks), np.int64)
    for step in steps:
        np.add.at(traffic, (step.sources, step.destinations), step.sizes)
    return traffic


@dataclass(frozen=True)
class Message:
    """These slices of the source's buffer are copied to, or combined into, the same of the destination's."""

    source: int
    destination: int
    slices: tuple[slice, ...]
    combine: bool


@dataclass(frozen=True, eq=False)
class Step(Messages):
    """`bundles` says, for each message, which of the schedule's lists of slices it carries."""

    bundles: np.ndarray
    combine: bool
    stage: int


@dataclass(frozen=True)
class Phase:
    """An all-gather within each group of ranks that differ only `along` some dimensions, such as "yk".

    Each rank begins with the blocks of all ranks that differ from it only in the `gathered` dimensions.
    """

    along: str
    gathered: str
    lanes: range

    @property
    def name(self) -> str:
        return {"k": "local", "yxk": "all"}.get(self.along, "+".join(self.along))


def _stages(algorithm: Algorithm) -> list[list[Phase]]:
    """The phases of one stage run at once."""
    if algorithm.kind not in ("mesh", "torus"):
        return [[Phase("yxk", "", range(2 if algorithm.pattern == "two-way" else 1))]]
    width = 2 if algorithm.kind == "torus" else 1
    streams = [("x", "y", range(width)), ("y", "x", range(width, 2 * width))][: 1 + algorithm.staged]
    local = "k" if algorithm.integrated else ""
    stages = [
        [Phase(first, "", lanes) for first, _, lanes in streams],
        [Phase(second + local, first, lanes) for first, second, lanes in streams],
    ]
    return stages if algorithm.integrated else [*stages, [Phase("k", "yx", range(width * len(streams)))]]


class CollectiveSchedule(Drawn):
    """The steps of an "all-gather", "reduce-scatter" or "all-reduce" on a buffer of elements of `itemsize` bytes.

    Rank `r` owns the elements from `bounds[r]` to `bounds[r + 1]`.

    >>> ring = collective("all-gather", "ring", ranks=4, nbytes=400)
    >>> ring.messages(1)[0]
    Message(source=0, destination=1, slices=(slice(300, 400, None),), combine=False)
    """

    def __init__(self, kind: str, algorithm: Algorithm, bounds: Sequence[int] | np.ndarray, itemsize: int = 1) -> None:
        if kind not in COLLECTIVES:
            raise InputError(f"there is no collective {kind!r} (there are {', '.join(COLLECTIVES)})")
        self.kind, self.algorithm, self.itemsize = kind, algorithm, itemsize
        self.bounds = np.asarray(bounds, np.int64)
        self.ranks = len(self.bounds) - 1
        self.shape = algorithm.shape_for(self.ranks)
        width, height, concentration = self.shape
        self._grid = np.arange(self.ranks).reshape(height, width, concentration)
        if algorithm.kind == "grid ring":
            self._grid[1::2] = self._grid[1::2, ::-1].copy()

        gathering = [stage for stage in _stages(algorithm) if any(self._members(phase).shape[1] > 1 for phase in stage)]
        lanes = max(phase.lanes.stop for phase in _stages(algorithm)[0])
        self._cuts = self.bounds[:-1, None] + uniform_bounds(np.diff(self.bounds)[:, None], lanes)
        self._bundles: list[tuple[np.ndarray, range]] = []  # the owners of some blocks, and the lanes taken of each
        self._stages = [(stage, True) for stage in reversed(gathering) if kind != ALL_GATHER]
        self._stages += [(stage, False) for stage in gathering if kind != REDUCE_SCATTER]
        self.steps = [step for number in range(len(self._stages)) for step in self._stage_steps(number)]

    def _arranged(self, *dimensions: str) -> np.ndarray:
        """The ranks, with one array dimension for all the grid's others and then one for each of these."""
        named = "".join(dimensions)
        order = [_DIMENSIONS.index(name) for name in [*(name for name in _DIMENSIONS if name not in named), *named]]
        extents = [math.prod(self._grid.shape[_DIMENSIONS.index(name)] for name in each) for each in dimensions]
        return self._grid.transpose(order).reshape(-1, *extents)

    def _members(self, phase: Phase) -> np.ndarray:
        return self._arranged(phase.gathered, phase.along).reshape(-1, self._arranged(phase.along).shape[1])

    def _elements(self, owners: np.ndarray, lanes: range) -> np.ndarray:
        return (self._cuts[owners, lanes.stop] - self._cuts[owners, lanes.start]).sum(axis=-1)

    def _directions(self, phase: Phase, combine: bool) -> list[tuple[int, range]]:
        lanes, half = phase.lanes, len(phase.lanes) // 2
        onward = -1 if combine else 1  # so that running backwards sends onward too
        return {
            "one-way": [(onward, lanes)],
            "two-way": [(onward, lanes[:half]), (-onward, lanes[half:])],
            "line": [(1, lanes), (-1, lanes)],
        }[self.algorithm.pattern]

    def _flow(self, phase: Phase, direction: int, lanes: range) -> Iterator[np.ndarray]:
        """For each step of an all-gather in one direction: the sources, destinations, sizes and bundles."""
        members, held = self._members(phase), self._arranged(phase.along, phase.gathered)
        count, copies = held.shape[1:]
        bundles = (len(self._bundles) + np.arange(len(held) * count).reshape(-1, count)).repeat(copies, axis=0)
        sizes = (self._elements(held, lanes) * self.itemsize).repeat(copies, axis=0)
        self._bundles += [(owners, lanes) for owners in held.reshape(-1, copies)]
        for step in range(count - 1):
            places = np.arange(count)
            nexts, blocks = places + direction, places - direction * step
            if self.algorithm.pattern == "line":
                exist = (nexts >= 0) & (nexts < count) & (blocks >= 0) & (blocks < count)
                places, nexts, blocks = places[exist], nexts[exist], blocks[exist]
            columns = members[:, places], members[:, nexts % count], sizes[:, blocks % count]
            yield np.stack([*columns, bundles[:, blocks % count]]).reshape(4, -1)

    def _stage_steps(self, number: int) -> list[Step]:
        phases, combine = self._stages[number]
        flows = [list(self._flow(phase, *way)) for phase in phases for way in self._directions(phase, combine)]
        steps = []
        for parts in itertools.zip_longest(*flows):
            joined = np.concatenate([part for part in parts if part is not None], axis=1)
            sources, destinations, sizes, bundles = joined[:, joined[2] > 0]
            if combine:
                sources, destinations = destinations, sources
            steps.append(Step(sources, destinations, sizes, bundles, combine, number))
        return steps[::-1] if combine else steps

    def _slices(self, bundle: int) -> tuple[slice, ...]:
        owners, lanes = self._bundles[bundle]
        slices: list[slice] = []
        for start, stop in sorted(self._cuts[owners][:, [lanes.start, lanes.stop]].tolist()):
            if slices and slices[-1].stop == start:
                slices[-1] = slice(slices[-1].start, stop)
            elif start < stop:
                slices.append(slice(start, stop))
        return tuple(slices)

    def messages(self, step: int, rank: int | None = None) -> list[Message]:
        """Those of one step, or only those that `rank` sends or receives."""
        found = self.steps[step]
        rows = np.stack([found.sources, found.destinations, found.bundles], axis=1)
        if rank is not None:
            rows = rows[(found.sources == rank) | (found.destinations == rank)]
        return [Message(source, to, self._slices(bundle), found.combine) for source, to, bundle in rows.tolist()]

    @cached_property
    def stages(self) -> list[list[tuple[str, int]]]:
        """For each stage, its concurrent phases: where each runs, and the bytes of the whole buffer of one group."""

        def whole(phase: Phase) -> int:
            owners = self._arranged(phase.along + phase.gathered)[0]
            return int(self._elements(owners, phase.lanes)) * self.itemsize

        return [[(phase.name, whole(phase)) for phase in phases] for phases, _ in self._stages]

    @cached_property
    def traffic(self) -> np.ndarray:
        """Bytes by source and destination."""
        return traffic_matrix(self.steps, self.ranks)

    def __repr__(self) -> str:
        size = format_bytes(int(self.bounds[-1]) * self.itemsize)
        ranks, steps = counted(self.ranks, "rank"), counted(len(self.steps), "step")
        return f"<{self.kind} of {size} on {ranks}, {self.algorithm.title}: {steps}>"


def collective(
    kind: str, algorithm: Algorithm | str, *, nbytes: int, ranks: int | None = None, itemsize: int = 1
) -> CollectiveSchedule:
    """The schedule for a buffer of `nbytes` in all, in even blocks. An algorithm on a grid knows its `ranks`."""
    algorithm = Algorithm.of(algorithm)
    ranks = math.prod(algorithm.shape) if ranks is None and algorithm.shape else ranks
    nbytes = int(nbytes) if isinstance(nbytes, float) and nbytes.is_integer() else nbytes  # such as 1e6
    if ranks is None or not (is_count(ranks, 1) and is_count(itemsize, 1) and is_count(nbytes)) or nbytes % itemsize:
        raise InputError(f"cannot share {nbytes!r} bytes, in elements of {itemsize!r}, among {ranks!r} ranks")
    return CollectiveSchedule(kind, algorithm, uniform_bounds(nbytes // itemsize, ranks), itemsize)
