"""How a kernel's loops run: a schedule for a CPU, a mapping for a GPU. They change speed and a sum's rounding only."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Loop:
    """An outer loop over one axis, or over several collapsed into one.

    A task runs one tile of every `parallel` loop, and all tiles of the others.
    """

    axes: tuple[str, ...]
    tile: int = 1
    parallel: bool = True

    @property
    def name(self) -> str:
        return "_".join(self.axes)


@dataclass(frozen=True)
class Nest:
    """The loops of one stage within a task: the tiled outer loops and the stage's own axes.

    `order` names them from outermost to innermost; those left out go outside. `vector` names the loop or the
    reduction axis that SIMD lanes run along. A reduction keeps `rows` x `vectors` accumulators in registers,
    the rows along the loop `row`. In a stage without one, operands that are contiguous along `row` are transposed
    in registers, a square tile at a time. `unroll` pairs other loops with the number of steps that run at once.
    """

    order: tuple[str, ...] = ()
    vector: str | None = None
    vectors: int = 1
    row: str | None = None
    rows: int = 1
    unroll: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class Alternative:
    """Another schedule, for runs in which the outer `axes` together have more than so many `points`."""

    axes: tuple[str, ...]
    points: int
    schedule: "Schedule"


@dataclass(frozen=True)
class Schedule:
    """Outer loops from slowest to fastest, and a nest for each stage.

    With a `band`, that many tiles of the last loop but one run before the last loop moves on, so that they share
    what it reads. `prefetch` names an input that the last loop cuts into panels: while one is in use, the next is
    fetched into cache. `in_place` names an input whose memory the first output may take over. In a `wavefront`, the
    stages advance together along their first axes, and each local keeps only the slices that are still needed. With
    `read_ahead`, a task, or a step of its wavefront, fetches the next one's operands bit by bit as it computes.
    """

    loops: tuple[Loop, ...]
    nests: tuple[Nest, ...]
    threaded: bool = True
    band: int = 1
    prefetch: str | None = None
    in_place: str | None = None
    wavefront: bool = False
    read_ahead: bool = False
    alternative: Alternative | None = None


def _one_of(mapping: object, **allowed: Sequence[int]) -> str | None:
    for name, values in allowed.items():
        if type(value := getattr(mapping, name)) is not int or value not in values:
            return f"{name} must be one of {', '.join(map(str, values))}, not {value!r}"
    return None


_POWERS_OF_TWO = tuple(1 << power for power in range(11))


@dataclass(frozen=True)
class Teams:
    """A team of `size` threads for each point of the outer axes, and so many `points` in a block.

    A team shares each stage's own axes and its reductions, and moves up to `vector` elements with one instruction.
    If `across`, neighbouring threads and a map's vectors run along the points instead. Alone, a thread of a map
    takes so many `turns`, whose loads are in flight together.

    With several `blocks`, they are all one team for all points, and each stage is a launch of its own. That is for
    few points with long stages, as in a scatter or a sort. Updates that combine are then atomic, in any order.
    """

    size: int = 1
    points: int = 256
    vector: int = 4
    across: bool = False
    turns: int = 1
    blocks: int = 1

    @property
    def threads(self) -> int:
        return self.size * self.points

    @property
    def fault(self) -> str | None:
        sizes = _POWERS_OF_TWO if self.across else sorted({*_POWERS_OF_TWO, *range(32, 1025, 32)})
        wrong = _one_of(self, size=sizes, points=_POWERS_OF_TWO, vector=(1, 2, 4, 8, 16), turns=(1, 2, 4, 8))
        if type(self.blocks) is not int or not 1 <= self.blocks <= 4096 or (self.blocks > 1 and self.points != 1):
            return f"a team spans 1 to 4096 blocks, and if several, points must be 1; not {self.blocks!r}"
        return wrong or (None if 32 <= self.threads <= 1024 else f"a block has 32 to 1024 threads, not {self.threads}")

    @property
    def summary(self) -> str:
        if self.blocks > 1:
            return f"a launch of {self.blocks} blocks of {self.size} threads for each stage, vectors of {self.vector}"
        teams = f"teams of {self.size} threads" if self.size > 1 else "single threads"
        vectors = f"vectors of {self.vector} {'across' if self.across else 'within'} points"
        return f"blocks of {self.points} {teams}, {vectors}" + f", {self.turns} turns" * (self.turns > 1)


@dataclass(frozen=True)
class Tiles:
    """A block for each `rows` x `columns` of a product, on the tensor cores. In attention, the columns are keys.

    Shared memory holds so many `stages` of the operands. A cluster of `split` blocks shares one tile's sums.
    """

    rows: int = 128
    columns: int = 128
    stages: int = 3
    split: int = 1

    @property
    def threads(self) -> int:
        return 2 * self.rows

    @property
    def fault(self) -> str | None:
        return _one_of(self, rows=(64, 128), columns=range(32, 257, 32), stages=range(2, 13), split=(1, 2, 4, 8))

    @property
    def summary(self) -> str:
        tiles = f"tensor-core tiles of {self.rows} x {self.columns}, {self.stages} stages"
        return tiles + f", each split over {self.split} blocks" * (self.split > 1)
