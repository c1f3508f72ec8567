"""The bytes that a kernel brings into a cache under its schedule.

Going outward through the loops, each level touches more cache lines. While one pass of a loop's body fits the cache,
the next pass finds its data there. So at the first level that does not fit, every line is fetched once for each run
of that level, and nothing survives from one run to the next.

Caches start cold, evict what was used longest ago, and fetch a line before writing to it. All is for one core.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from workbench.analysis.addressing import loop_axis
from workbench.analysis.machine import LINE_BYTES, Cache
from workbench.ir import Axis, Buffer, Int, Kernel, Layout, Nest, Scalar, Schedule, Sizes, Stage
from workbench.ir.integers import bounds, ceil_div, evaluate, product, substitute, total
from workbench.ir.wavefronts import wavefront_of

_PARTS = 16

type Spans = dict[str, Int]  # how much of each loop a level covers; 1 where there is no entry


@dataclass(frozen=True)
class Lines:
    """`crowding` is above 1 where lines lie a power of two apart, and so compete for a few of the cache's sets."""

    bytes: Int
    crowding: float = 1.0


@dataclass(frozen=True)
class Range:
    """`count` different indices from `low` to `high`."""

    low: Int
    high: Int
    count: Int


class TrafficModel:
    """Gives formulas in the kernel's symbols. Which loops fit the cache is decided at `sizes`."""

    def __init__(self, kernel: Kernel, layouts: Sequence[Layout], schedule: Schedule, sizes: Sizes, lanes: int) -> None:
        self.kernel, self.schedule, self.sizes, self.lanes = kernel, schedule, sizes, lanes
        self.layouts = dict(zip(kernel.inputs + kernel.outputs, layouts, strict=True))
        self.outer = {loop.name: loop_axis(kernel, loop).extent for loop in schedule.loops}
        self.task: Spans = {loop.name: self.cut(self.outer[loop.name], loop.tile) for loop in schedule.loops}
        self.wavefront = wavefront_of(kernel) if schedule.wavefront else None

    def number(self, value: Int) -> int:
        return evaluate(value, self.sizes)

    def rank(self, value: Int) -> tuple[int, int]:
        """Of two formulas that agree at the typical sizes, such as 1 and a batch of 1, the growing one is larger."""
        return self.number(value), evaluate(value, {name: 2 * size + 1 for name, size in self.sizes.items()})

    @staticmethod
    def cut(extent: Int, tile: int) -> Int:
        """The length of a tile: on average, if the last one is known to be short."""
        return -(-extent // max(-(-extent // tile), 1)) if isinstance(extent, int) else tile

    def bytes_into(self, cache: Cache) -> Int:
        stages, levels = self.kernel.stages, list(self.outer_levels())
        if self.overflow(stages, levels[0], cache) < 1:
            # Every task uses the same memory for its locals, so they stay.
            return self.fetched(stages, levels, self.outer, cache, staying=self.kernel.locals)
        return total(
            self.fetched([stage], list(self.stage_levels(stage, nest)), self.outer | _extents(stage), cache)
            for stage, nest in zip(stages, self.schedule.nests, strict=True)
        )

    def fetched(
        self, stages: Sequence[Stage], levels: list[Spans], extents: Spans, cache: Cache, staying: Sequence[Buffer] = ()
    ) -> Int:
        result: Int = 0
        reaching = _PARTS  # of the cache's sets, those that still hold what earlier passes left
        for level in levels:
            parts = round(reaching * self.overflow(stages, level, cache)) if level is not levels[-1] else reaching
            if parts:
                runs = product(ceil_div(extent, level.get(name, 1)) for name, extent in extents.items())
                touched = (lines.bytes for buffer, lines in self.touched(stages, level, cache) if buffer not in staying)
                result, reaching = result + parts * runs * total(touched), reaching - parts
            if not reaching:
                break
        return result // _PARTS

    def outer_levels(self) -> Iterator[Spans]:
        """From one task, or one step of its wavefront, to all of them."""
        loops = self.schedule.loops
        spans = self.task | {name: n for stage in self.kernel.stages for name, n in _extents(stage).items()}
        if self.wavefront:
            yield spans | {stage.axes[0].name: 1 for stage in self.kernel.stages}
        yield spans
        if self.schedule.band > 1:
            rows = loops[-2]
            yield (spans := spans | {rows.name: self.cut(self.outer[rows.name], rows.tile * self.schedule.band)})
        for loop in reversed(loops):
            yield (spans := spans | {loop.name: self.outer[loop.name]})

    def stage_levels(self, stage: Stage, nest: Nest) -> Iterator[Spans]:
        """From one step of a register block to the whole stage, within one task."""
        lengths = self.task | _extents(stage)
        block = {nest.vector: self.lanes * nest.vectors, nest.row: nest.rows}
        spans: Spans = {name: self.cut(lengths[name], n) for name, n in block.items() if name in lengths and name}
        reduced = sorted(stage.bound_axes, key=lambda axis: axis.name == nest.vector)[::-1]
        loops = [*self.task, *(axis.name for axis in stage.axes), *nest.order, *([nest.row] if nest.row else [])]
        yield spans
        for name in dict.fromkeys([*(axis.name for axis in reduced), *reversed(loops)]):
            yield (spans := spans | {name: lengths[name]})

    def overflow(self, stages: Sequence[Stage], spans: Spans, cache: Cache) -> float:
        """The share of the sets that get more lines than they hold. One more line for each set fills them all."""
        occupied = sum(self.number(lines.bytes) * lines.crowding for _, lines in self.touched(stages, spans, cache))
        return min(max((occupied - cache.bytes) / (cache.sets * LINE_BYTES), 0.0), 1.0)

    def axis_spans(self, spans: Spans) -> dict[Axis, Int]:
        """A stretch of a collapsed loop covers its last axis first."""
        result = {axis: spans.get(axis.name, 1) for axis in self.kernel.all_axes}
        by_name = {axis.name: axis for axis in self.kernel.axes}
        for loop in self.schedule.loops:
            left = spans.get(loop.name, 1)
            for axis in (by_name[name] for name in reversed(loop.axes)):
                result[axis], left = min(axis.extent, left, key=self.rank), ceil_div(left, axis.extent)
        return result

    def touched(self, stages: Sequence[Stage], spans: Spans, cache: Cache) -> Iterator[tuple[Buffer, Lines]]:
        lengths = self.axis_spans(spans)
        accesses: dict[Buffer, dict[tuple[Scalar, ...], None]] = {}
        for stage in stages:
            for buffer, index in [
                *((n.data, n.index) for n in stage.loads),
                *((s.buffer, s.index) for s in stage.stores),
            ]:
                accesses.setdefault(buffer, {})[index] = None
        for buffer, indices in accesses.items():
            if buffer in self.kernel.locals:
                own = frozenset[Axis]().union(*(position.axes for index in indices for position in index))
                elements = min(buffer.type.size, product(lengths[axis] for axis in own), key=self.rank)
                elements = self.wavefront.folded(buffer).type.size if self.wavefront else elements
                points = product(min(tile, spans.get(name, 1), key=self.rank) for name, tile in self.task.items())
                yield buffer, Lines(elements * points * buffer.dtype.itemsize)
                continue
            boxes = [self.box(buffer, index, lengths) for index in indices]
            apart = [self.lines(buffer, box, cache) for box in boxes]
            together = self.lines(buffer, [self.hull(ranges) for ranges in zip(*boxes, strict=True)], cache)
            added = Lines(total(each.bytes for each in apart), apart[0].crowding)
            yield buffer, min(together, added, key=lambda lines: self.number(lines.bytes))

    def box(self, buffer: Buffer, index: tuple[Scalar, ...], lengths: dict[Axis, Int]) -> list[Range]:
        """What an access reaches along each stored dimension."""
        layout, ranges = self.layouts[buffer], []
        digits = layout.digits([position if position.integer is None else position.integer for position in index])
        for digit, extent in zip(digits, layout.stored_shape(buffer.shape), strict=True):
            axes = getattr(digit, "axes", ())
            points = product(lengths[axis] for axis in axes)
            shortened = {axis: Axis(axis.name, lengths[axis]) for axis in axes}
            low, high = (None, None) if isinstance(digit, Scalar) else bounds(substitute(digit, shortened))
            if low is None or high is None or self.number(high - low) >= self.number(extent):
                low, high = 0, extent - 1
            ranges.append(Range(low, high, min(points, high - low + 1, key=self.rank)))
        return ranges

    def hull(self, ranges: Sequence[Range]) -> Range:
        low, high = min((r.low for r in ranges), key=self.rank), max((r.high for r in ranges), key=self.rank)
        return Range(low, high, min(total(r.count for r in set(ranges)), high - low + 1, key=self.rank))

    def lines(self, buffer: Buffer, box: Sequence[Range], cache: Cache) -> Lines:
        """The box as `pieces` runs of `run` contiguous bytes, `pitch` apart."""
        item = buffer.dtype.itemsize
        run: Int = item
        pieces: Int = 1
        step: Int = item
        pitch = 0
        for reached, extent in zip(box[::-1], self.layouts[buffer].stored_shape(buffer.shape)[::-1], strict=True):
            if reached.count != 1:
                gaps = self.number(reached.count) - 1
                apart = self.number(step * (reached.high - reached.low)) // gaps if gaps > 0 else self.number(step)
                if not pitch and apart - self.number(run) < LINE_BYTES:
                    run = run + step * (reached.high - reached.low)
                else:
                    pieces, pitch = pieces * reached.count, pitch or apart
            step = step * extent
        if pitch % LINE_BYTES:
            return Lines(pieces * (run + LINE_BYTES - item))
        lines_a_run = ceil_div(run, LINE_BYTES)
        sets_skipped = math.gcd(pitch // LINE_BYTES, cache.sets) if pitch else 1
        return Lines(pieces * lines_a_run * LINE_BYTES, max(1.0, sets_skipped / max(self.number(lines_a_run), 1)))


def _extents(stage: Stage) -> Spans:
    return {axis.name: axis.extent for axis in stage.axes + stage.bound_axes}
