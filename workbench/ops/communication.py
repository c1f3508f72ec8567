"""The operators of a distributed graph.

Such a graph still describes whole arrays, so it runs in one process too, where moving a value changes nothing.
`transforms.distribution.rank_graph` rewrites it for one rank.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.errors import CompileError
from workbench.ir import Buffer, Int, Kernel, Operator, Requirement
from workbench.ir.evaluate import checked_positions
from workbench.ir.placement import (
    ALL_GATHER,
    ALL_REDUCE,
    REDUCE_SCATTER,
    Algorithm,
    Blocks,
    Grid,
    OnFirst,
    Partial,
    Placement,
    grid_text,
)
from workbench.ir.regions import Driver, DriverOperator
from workbench.ir.types import concrete
from workbench.units import counted


@dataclass(frozen=True)
class Split:
    """One axis of a kernel, cut into a block for each rank along an axis of the grid, only at multiples of `unit`."""

    axis: str
    unit: Int = 1

    def __repr__(self) -> str:
        return repr(self.axis) if self.unit == 1 else f"Split({self.axis!r}, {self.unit})"


@dataclass(frozen=True)
class Sharded(Operator):
    """An operator whose work is shared out. Along a grid axis with no split, every rank does the same."""

    op: Operator = field(repr=False)
    grid: Grid
    splits: tuple[Split | None, ...]

    @property
    def label(self) -> str:
        return self.op.label

    def attribute_texts(self) -> list[str]:
        return self.op.attribute_texts()

    def sharing_text(self) -> str:
        def along(split: Split | None, parts: int) -> str:
            if split is None:
                return counted(parts, "replica")
            unit = f" at multiples of {split.unit}" if split.unit != 1 else ""
            return f"{split.axis} in {counted(parts, 'block')}{unit}"

        return f"on {grid_text(self.grid)} ({'; '.join(map(along, self.splits, self.grid))})"

    def define(self, *inputs: Buffer) -> Kernel:
        return self.op.define(*inputs)

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        return self.op.requirements(*inputs)


@dataclass(frozen=True)
class Communication(DriverOperator):
    """The same value, in another placement."""

    source: Placement
    target: Placement

    @property
    def grid(self) -> Grid:
        return self.source.grid

    @property
    def along(self) -> int:
        """The first grid axis whose state changes."""
        return [old == new for old, new in zip(self.source.states, self.target.states, strict=True)].index(False)

    def run(self, driver: Driver, operands: Sequence[Any]) -> Sequence[Any]:
        return operands


@dataclass(frozen=True)
class Move(Communication):
    """Each rank is sent the parts of its new box by the ranks that hold them."""

    @property
    def label(self) -> str:
        if OnFirst() in self.source.states:
            return "scatter to ranks"
        return "gather from ranks" if OnFirst() in self.target.states else "redistribute"


@dataclass(frozen=True)
class Halo(Move):
    """A move within one dimension and one grid axis: each rank keeps what it can, and fetches the missing rows."""

    @property
    def label(self) -> str:
        return "halo exchange"


@dataclass(frozen=True)
class Collective(Communication):
    """An all-gather, a reduce-scatter or an all-reduce along one grid axis."""

    algorithm: Algorithm = field(default_factory=Algorithm)

    def attribute_texts(self) -> list[str]:
        how = self.algorithm
        details = [f" of {' x '.join(map(str, how.shape))}"] * bool(how.shape) + [" after a barrier"] * how.barrier
        return [f"source={self.source}", f"target={self.target}", f"algorithm=[{how.title}{''.join(details)}]"]

    @property
    def combiner(self) -> str | None:
        return state.combiner if isinstance(state := self.source.states[self.along], Partial) else None

    @property
    def cut(self) -> Blocks | None:
        """The blocks that are gathered or scattered."""
        states = (self.source.states[self.along], self.target.states[self.along])
        return next((state for state in states if isinstance(state, Blocks)), None)

    @property
    def label(self) -> str:
        return ALL_REDUCE if self.cut is None else REDUCE_SCATTER if self.combiner else ALL_GATHER


def checked_rows(indices: np.ndarray, rows: int) -> np.ndarray:
    """As `Gather` reads them: a negative one counts from the end."""
    return checked_positions(indices.astype(np.int64), rows)


@dataclass(frozen=True)
class Lookup(DriverOperator):
    """`table[indices]`, where the table's `rows`, the indices and the result are in blocks `along` one grid axis."""

    grid: Grid
    along: int
    rows: int

    @property
    def label(self) -> str:
        return "sharded lookup"

    @property
    def placement(self) -> Placement:
        return Placement.everywhere(self.grid).with_state(self.along, Blocks(0))

    def run(self, driver: Driver, operands: Sequence[Any]) -> Sequence[Any]:
        table, indices = operands
        return [table[checked_rows(indices, self.rows)]]


@dataclass(frozen=True)
class OnRank(DriverOperator):
    """One rank's part in a communication. The MPI backend runs it.

    One that only `starts` gives an array that is still being filled, for a later one that only `finishes`.
    A halo exchange leaves the rank's own rows out of its result where they lie in the range `unread`.
    """

    op: Communication | Lookup
    starts: bool = True
    finishes: bool = True
    unread: tuple[Int, Int] = (0, 0)

    @property
    def label(self) -> str:
        return self.op.label

    def attribute_texts(self) -> list[str]:
        return self.op.attribute_texts() + ["only starts"] * (not self.finishes) + ["only waits"] * (not self.starts)

    def run(self, driver: Driver, operands: Sequence[Any]) -> Sequence[Any]:
        raise CompileError("this graph is one rank's part of a program, and cannot run without the others")


@dataclass(frozen=True)
class Patch(DriverOperator):
    """A stencil's borders, put in at `starts` of one dimension, around its interior. That is the first operand.

    It is written in place, so nothing else may read the interior.
    """

    dimension: int
    starts: tuple[Int, ...]

    def run(self, driver: Driver, operands: Sequence[Any]) -> Sequence[Any]:
        interior, *borders = operands
        rows = interior.swapaxes(0, self.dimension)
        for start, border in zip(concrete(self.starts, driver.sizes), borders, strict=True):
            rows[start : start + border.shape[self.dimension]] = border.swapaxes(0, self.dimension)
        return [interior]
