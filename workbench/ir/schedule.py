"""How a kernel's loops run. A schedule changes speed and the order of a sum, nothing else."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Loop:
    """An outer loop over one axis, or over several collapsed into one. A task runs one tile of every outer loop."""

    axes: tuple[str, ...]
    tile: int = 1

    @property
    def name(self) -> str:
        return "_".join(self.axes)


@dataclass(frozen=True)
class Nest:
    """The loops of one stage within a task: the tiled outer loops and the stage's own axes.

    `order` names them from outermost to innermost; those left out go outside. `vector` names the loop or the
    reduction axis that SIMD lanes run along. A reduction keeps `rows` x `vectors` accumulators in registers,
    the rows along the loop `row`.
    """

    order: tuple[str, ...] = ()
    vector: str | None = None
    vectors: int = 1
    row: str | None = None
    rows: int = 1


@dataclass(frozen=True)
class Schedule:
    """Outer loops from slowest to fastest, and a nest for each stage.

    With a `band`, that many tiles of the last loop but one run before the last loop moves on, so that they share
    what it reads. `prefetch` names an input that the last loop cuts into panels: while one is in use, the next is
    fetched into cache.
    """

    loops: tuple[Loop, ...]
    nests: tuple[Nest, ...]
    threaded: bool = True
    band: int = 1
    prefetch: str | None = None
