"""How a kernel's loops run. A schedule changes speed and the order of a sum, nothing else."""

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
class Schedule:
    """Outer loops from slowest to fastest, and a nest for each stage.

    With a `band`, that many tiles of the last loop but one run before the last loop moves on, so that they share
    what it reads. `prefetch` names an input that the last loop cuts into panels: while one is in use, the next is
    fetched into cache. `in_place` names an input whose memory the first output may take over.
    """

    loops: tuple[Loop, ...]
    nests: tuple[Nest, ...]
    threaded: bool = True
    band: int = 1
    prefetch: str | None = None
    in_place: str | None = None
