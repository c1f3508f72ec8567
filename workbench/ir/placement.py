"""Where the elements of a value lie on a grid of ranks, and the ways to run a collective.

Ranks are numbered through the grid in row-major order. A value's type always stays that of the whole array.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.errors import InputError
from workbench.ir.graph import close_match
from workbench.ir.integers import ARRAY_CALLS, Int, Sizes, Symbol, fold, minimum, substitute
from workbench.ir.types import Shape, concrete

type Grid = tuple[int, ...]
MOST_RANKS = 4096
PLACE = Symbol("<place>")  # a rank's coordinate along one axis of the grid
COLLECTIVES = ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE = ("all-gather", "reduce-scatter", "all-reduce")


def as_grid(given: Any) -> Grid:
    grid = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not grid or not all(isinstance(extent, int | np.integer) and extent >= 1 for extent in grid):
        raise InputError(f"ranks must be a whole number from 1, or a tuple of them for a grid, not {given!r}")
    if math.prod(grid) > MOST_RANKS:
        raise InputError(f"a grid may have at most {MOST_RANKS} ranks, not {math.prod(grid)}")
    return tuple(map(int, grid))


def grid_text(grid: Grid) -> str:
    return f"{' x '.join(map(str, grid))} rank{'' if grid == (1,) else 's'}"


def groups(grid: Grid, along: int) -> np.ndarray:
    """One row for each set of ranks that differ only along one axis."""
    return np.moveaxis(np.arange(math.prod(grid)).reshape(grid), along, -1).reshape(-1, grid[along])


def block_start(extent: Int, parts: int, place: Int) -> Int:
    """The first `extent % parts` blocks get one more."""
    return place * (extent // parts) + minimum(place, extent % parts)


@dataclass(frozen=True)
class Replicated:
    def __str__(self) -> str:
        return "replicated"


@dataclass(frozen=True)
class OnFirst:
    """Only the first rank holds the value, as for what a caller gives and gets."""

    def __str__(self) -> str:
        return "on the first"


@dataclass(frozen=True)
class Partial:
    """Each rank holds one term, which has still to be combined with the others."""

    combiner: str

    def __str__(self) -> str:
        return f"partial {self.combiner}"


@dataclass(frozen=True)
class Blocks:
    """One dimension is cut into a block for each rank, only at multiples of `unit`."""

    dimension: int
    unit: Int = 1

    def span(self, extent: Int, parts: int) -> tuple[Int, Int]:
        start, stop = (block_start(extent // self.unit, parts, place) * self.unit for place in (PLACE, PLACE + 1))
        return start, stop

    def __str__(self) -> str:
        return f"blocks of dimension {self.dimension}" + (f" in units of {self.unit}" if self.unit != 1 else "")


@dataclass(frozen=True)
class Window:
    """Each rank holds a range of one dimension, in terms of `PLACE`. Ranges may overlap, as blocks with halos do."""

    dimension: int
    start: Int
    stop: Int

    def span(self, extent: Int, parts: int) -> tuple[Int, Int]:
        return self.start, self.stop

    def __str__(self) -> str:
        return f"windows of dimension {self.dimension}"


type State = Replicated | OnFirst | Partial | Blocks | Window
REPLICATED = Replicated()


@dataclass(frozen=True)
class Placement:
    """A state along each axis of a grid. No two axes cut the same dimension."""

    grid: Grid
    states: tuple[State, ...]

    @classmethod
    def everywhere(cls, grid: Grid, state: State = REPLICATED) -> Placement:
        return cls(grid, (state,) * len(grid))

    def with_state(self, along: int, state: State) -> Placement:
        return Placement(self.grid, (*self.states[:along], state, *self.states[along + 1 :]))

    @property
    def cuts(self) -> dict[int, Blocks | Window]:
        """By grid axis."""
        return {along: state for along, state in enumerate(self.states) if isinstance(state, Blocks | Window)}

    @property
    def coordinates(self) -> np.ndarray:
        """By grid axis and rank."""
        return np.indices(self.grid).reshape(len(self.grid), -1)

    @property
    def holders(self) -> np.ndarray:
        """Whether each rank has any part in the value."""
        return self.coordinates[[isinstance(state, OnFirst) for state in self.states]].sum(axis=0) == 0

    def box(self, shape: Shape, rank: int) -> tuple[Shape, Shape]:
        """Where one rank's part starts, and its shape."""
        starts: list[Int] = [0] * len(shape)
        extents = list(shape)
        for along, cut in self.cuts.items():
            place = {PLACE: int(np.unravel_index(rank, self.grid)[along])}
            start, stop = (substitute(edge, place) for edge in cut.span(shape[cut.dimension], self.grid[along]))
            starts[cut.dimension], extents[cut.dimension] = start, stop - start
        return tuple(starts), tuple(extents)

    def boxes(self, shape: Shape, sizes: Sizes) -> tuple[np.ndarray, np.ndarray]:
        """Where every rank's part starts and stops, by rank and dimension."""
        stops = np.tile(np.array(concrete(shape, sizes), np.int64), (math.prod(self.grid), 1))
        starts = np.zeros_like(stops)
        for along, cut in self.cuts.items():
            known: dict[str, Any] = {**sizes, PLACE.name: self.coordinates[along]}
            for edges, edge in zip((starts, stops), cut.span(shape[cut.dimension], self.grid[along]), strict=True):
                with np.errstate(divide="ignore"):
                    edges[:, cut.dimension] = fold(edge, lambda symbol: known[symbol.name], ARRAY_CALLS)  # noqa: B023
        return starts, stops

    def __repr__(self) -> str:
        return f"[{', '.join(map(str, self.states))}]"


_PATTERNS = {
    "native": "one-way",  # only for estimates; the library chooses its own
    "ring": "one-way",
    "two-way ring": "two-way",
    "line": "line",
    "grid ring": "two-way",
    "mesh": "line",
    "torus": "two-way",
}


@dataclass(frozen=True)
class Algorithm:
    """How a collective runs: "native", "ring", "two-way ring" or "line"; or on a grid, "grid ring", "mesh" or "torus".

    `shape` is (W, H) nodes, or (W, H, c) with c ranks on each; without it the grid is as square as the ranks allow.
    A mesh or a torus is `staged` (two streams, x then y and y then x) or takes one dimension after the other. The ranks
    of a node are `integrated` into the groups of a stage, or have a stage of their own. With `barrier`, all ranks
    meet first.
    """

    kind: str = "native"
    shape: tuple[int, ...] = ()
    staged: bool = True
    integrated: bool = False
    barrier: bool = False

    def __post_init__(self) -> None:
        if self.kind not in _PATTERNS:
            known = ", ".join(_PATTERNS)
            raise InputError(
                f"there is no algorithm {self.kind!r} (there are {known}){close_match(self.kind, _PATTERNS)}"
            )
        object.__setattr__(self, "shape", as_grid(self.shape) if self.shape else ())
        if len(self.shape) not in (0, 2, 3):
            raise InputError(f"an algorithm's shape is (W, H) or (W, H, ranks on a node), not {self.shape}")

    @classmethod
    def of(cls, given: Algorithm | str) -> Algorithm:
        return given if isinstance(given, Algorithm) else cls(given)

    @property
    def pattern(self) -> str:
        """Within one group."""
        return _PATTERNS[self.kind]

    @property
    def title(self) -> str:
        if self.kind not in ("mesh", "torus"):
            return self.kind
        return f"{'staged' if self.staged else 'sequential'} {self.kind}{', integrated' if self.integrated else ''}"

    def shape_for(self, ranks: int) -> tuple[int, ...]:
        """(W, H, c)."""
        if self.shape and math.prod(self.shape) != ranks:
            raise InputError(f"a grid of {' x '.join(map(str, self.shape))} does not hold exactly {ranks} ranks")
        if self.shape:
            return (*self.shape, 1)[:3]
        on_grid = self.kind in ("grid ring", "mesh", "torus")
        height = max(d for d in range(1, math.isqrt(ranks) + 1) if ranks % d == 0) if on_grid else 1
        return ranks // height, height, 1
