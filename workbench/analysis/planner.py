"""Choosing a schedule for a kernel that has none."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from workbench.analysis.addressing import addressed, in_memory_order, lane_stride, loop_axis, repeating_lanes, stride
from workbench.analysis.cycles import StageTimer, by_locals
from workbench.analysis.machine import Setting, lanes_for
from workbench.analysis.products import multiplies_matrices, products
from workbench.analysis.stops import in_full
from workbench.ir import Alternative, Axis, Buffer, Int, Kernel, Layout, Loop, Nest, Scalar, Schedule, Stage
from workbench.ir.integers import calls_of, evaluate, product, symbols_of
from workbench.ir.scalar import index_calls, loads
from workbench.ir.verifier import kernel_faults

type Groups = tuple[tuple[str, ...], ...]

_TASK_CYCLES = 1500  # enough that finding a task's indices costs nothing
_LONGEST_RUN = 4096  # elements of an elementwise loop in one task
_ROW_BLOCKS_A_TASK = 8
_FEW_ROWS = 2  # they wait for memory, so a block spans several panels
_MANY_ROWS = 128
_STREAMS, _LONG_ROW = 4, 1024  # one stream gets a core only two thirds of what memory could give it
_BAND_ROWS = 384  # rows that share a panel before it is dropped


def schedule_for(kernel: Kernel, layouts: tuple[Layout, ...], setting: Setting) -> Schedule:
    return kernel.schedule or plan(kernel, layouts, setting)


@lru_cache(maxsize=1 << 12)
def plan(kernel: Kernel, layouts: tuple[Layout, ...], setting: Setting) -> Schedule:
    if kernel.is_opaque:
        return Schedule((), (), threaded=False)
    planner = Planner(kernel, layouts, setting)
    best = min(planner.candidates(), key=lambda schedule: schedule_cycles(kernel, layouts, schedule, setting))
    if rows := planner.rows_that_may_grow():
        grown = {symbol.name: _MANY_ROWS for symbol in symbols_of(product(axis.extent for axis in rows))}
        other = plan(kernel, layouts, Setting.of({**setting.sizes, **grown}, setting.machine))
        if (other := replace(other, alternative=None)) != best:
            return replace(best, alternative=Alternative(tuple(axis.name for axis in rows), _FEW_ROWS, other))
    return best


def schedule_in_use(kernel: Kernel, layouts: tuple[Layout, ...], setting: Setting) -> Schedule:
    """The one that runs at the setting's sizes."""
    schedule = schedule_for(kernel, layouts, setting)
    other = schedule.alternative
    return other.schedule if other and evaluate(excess_points(kernel, other), setting.sizes) > 0 else schedule


def excess_points(kernel: Kernel, alternative: Alternative) -> Int:
    """Where this is positive, the alternative runs."""
    return loop_axis(kernel, Loop(alternative.axes)).extent - alternative.points


def schedule_cycles(kernel: Kernel, layouts: tuple[Layout, ...], schedule: Schedule, setting: Setting) -> float:
    """Of all cores added up."""
    stages = addressed(in_full(kernel), layouts, tuple(loop.axes for loop in schedule.loops))
    outer = [loop_axis(kernel, loop) for loop in schedule.loops]
    lanes = lanes_for(kernel, setting.machine.vector_bytes)
    return sum(
        StageTimer(stage, outer, kernel.locals, nest, setting.sizes, lanes).cycles()
        for stage, nest in zip(stages, schedule.nests, strict=True)
    )


def _divisions(stages: Sequence[Stage]) -> int:
    calls = {call for call in index_calls(node for stage in stages for node in stage.body) if call.axes}
    return len(calls.union(call for outer in calls for call in calls_of(outer.left) if call.axes))


class Planner:
    def __init__(self, kernel: Kernel, layouts: tuple[Layout, ...], setting: Setting) -> None:
        self.kernel, self.layouts, self.setting = in_full(kernel), layouts, setting
        self.sizes, self.machine = setting.sizes, setting.machine
        self.lanes = lanes_for(kernel, self.machine.vector_bytes)
        self.groups = self.contiguous_groups()

    def extent(self, axis: Axis) -> int:
        return evaluate(axis.extent, self.sizes)

    def axis(self, group: tuple[str, ...]) -> Axis:
        return loop_axis(self.kernel, Loop(group))

    def contiguous_groups(self) -> Groups:
        """The outer axes in the order of the result's memory, joined wherever that complicates no address."""
        kernel = self.kernel
        groups: Groups = tuple((axis.name,) for axis in in_memory_order(kernel, self.layouts))
        unblocked = tuple(replace(layout, block=None) for layout in self.layouts)
        read = (load for stage in addressed(kernel, unblocked, groups) for load in stage.loads)
        positions = [load.index[0] for load in read if load.data not in kernel.locals]
        # In a joined loop, a vector could start anywhere in a row that repeats its elements.
        apart = any(repeating_lanes(each, self.axis(last), self.lanes) for last in groups[-1:] for each in positions)
        for place in reversed(range(len(groups) - 1 - apart)):
            joined = (*groups[:place], groups[place] + groups[place + 1], *groups[place + 2 :])
            if _divisions(addressed(kernel, unblocked, joined)) <= _divisions(addressed(kernel, unblocked, groups)):
                groups = joined
        return groups

    def rows_that_may_grow(self) -> list[Axis]:
        """A product's rows, if they are few only at the typical sizes: a generated token, but not a prompt."""
        for found in products(self.kernel):
            for side in (0, 1):
                rows = [axis for axis in self.kernel.axes if axis in found.own_axes(side)]
                count = product(axis.extent for axis in rows)
                grown = dict.fromkeys(self.sizes, _MANY_ROWS)
                if evaluate(count, self.sizes) <= _FEW_ROWS < evaluate(count, grown):
                    return rows
        return []

    def candidates(self) -> Iterator[Schedule]:
        """Vectors along each outer loop in turn, or along whatever suits each stage within one outer point."""
        if all(stage.takes_lanes for stage in self.kernel.stages):
            for group in reversed(self.groups):
                yield self.across(group)
        yield self.within()

    def varies(self, load: Scalar, axis: Axis, outer: Sequence[Axis]) -> bool:
        return axis in load.axes or by_locals(load, axis, outer, self.kernel.locals)

    def by_group(self, load: Scalar, vector: Axis, vectors: int) -> bool:
        """Whether the load moves along the axis, but not within so many vectors: a grouped convolution's input."""
        moves = load.data not in self.kernel.locals and vector in load.axes and vector not in load.guard.axes
        return moves and lane_stride(load.index[0], vector, self.lanes * vectors) == 0

    def reuse_loops(self, stage: Stage, vector: Axis, outer: Sequence[Axis]) -> list[Axis]:
        """The loops along which a reduction reads the same vectors again: the rows of a matrix product."""
        read = loads(*stage.outermost_reductions)
        wide = [load for load in read if self.varies(load, vector, outer) and not self.by_group(load, vector, 1)]
        loops = [axis for axis in (*outer, *stage.axes) if axis is not vector]
        return [axis for axis in loops if wide and not any(self.varies(load, axis, outer) for load in wide)]

    def crosswise_loop(self, stage: Stage, vector: Axis, outer: Sequence[Axis]) -> Axis | None:
        """The loop along which an operand is contiguous that is not so along `vector`: they call for a transpose."""
        accesses = [(load.data, load.index) for load in stage.loads] + [(s.buffer, s.index) for s in stage.stores]
        addresses = [index[0] for buffer, index in accesses if buffer not in self.kernel.locals]
        strided = [address for address in addresses if lane_stride(address, vector, self.lanes) not in (0, 1)]
        long_enough = (axis for axis in (*outer, *stage.axes) if 2 * self.extent(axis) >= self.lanes)
        return next((axis for axis in long_enough if any(stride(address, axis) == 1 for address in strided)), None)

    def streaming_loop(self, stage: Stage, summed: Axis, outer: Sequence[Axis]) -> Axis | None:
        """The loop over long rows from memory, each of which one reduction reads. Several are then read at once."""
        if len(stage.reductions) != 1 or self.extent(summed) < _LONG_ROW:
            return None
        large = [load for load in loads(*stage.reductions) if self.is_in_memory(load.data) and summed in load.axes]
        loops = reversed(stage.axes if len(self.kernel.stages) > 1 else outer)
        return next(
            (a for a in loops if self.extent(a) >= 2 * _STREAMS and any(a in each.axes for each in large)), None
        )

    def is_in_memory(self, buffer: Buffer) -> bool:
        return not self.machine.keeps_in_cache(evaluate(buffer.type.nbytes, self.sizes))

    def nest(self, stage: Stage, vector: Axis | None, outer: Sequence[Axis]) -> Nest:
        if vector is None:
            return Nest()
        if vector not in (*outer, *stage.axes):
            if row := self.streaming_loop(stage, vector, outer):
                return Nest((row.name,), vector.name, 2, row.name, _STREAMS)
            return Nest(vector=vector.name, vectors=self.vectors(vector, 4))
        if not stage.outermost_reductions:
            row = None if stage.sequential else self.crosswise_loop(stage, vector, outer)
            return (
                Nest((vector.name, row.name), vector.name, 1, row.name, self.lanes)
                if row
                else Nest((vector.name,), vector.name)
            )
        vectors = self.vectors(vector, self.machine.block_vectors)
        reuse = self.reuse_loops(stage, vector, outer)
        if not reuse:
            # A panel, or the tile of a product in another stage, is only a register block wide.
            narrow = any(layout.block for layout in self.layouts) or multiplies_matrices(self.kernel)
            return Nest((vector.name,), vector.name, vectors if narrow else self.vectors(vector, 4))
        row = max(reversed(reuse), key=lambda axis: (axis in stage.axes, self.extent(axis)))
        if self.extent(row) <= _FEW_ROWS and self.large_packed_input(stage):
            vectors = self.vectors(vector, _STREAMS // max(self.extent(row), 1) * vectors)
        grouped = [load for load in loads(*stage.outermost_reductions) if self.by_group(load, vector, 1)]
        vectors = max(n for n in range(1, vectors + 1) if all(self.by_group(load, vector, n) for load in grouped))
        registers = self.machine.vector_registers // len(stage.outermost_reductions)
        rows = max(1, min((registers - vectors - 2) // vectors, 8, row.extent if isinstance(row.extent, int) else 8))
        return Nest((vector.name, row.name), vector.name, vectors, row.name, rows)

    def vectors(self, axis: Axis, most: int) -> int:
        return max(1, min(most, -(-axis.extent // self.lanes))) if isinstance(axis.extent, int) else most

    def across(self, group: tuple[str, ...]) -> Schedule:
        vector = self.axis(group)
        groups = (*(each for each in self.groups if each != group), group)
        stages, outer = addressed(self.kernel, self.layouts, groups), list(map(self.axis, groups))
        if len(stages) == 1 and (reuse := self.reuse_loops(stages[0], vector, outer)):
            # One long row loop leaves one partial register block, where several short ones would leave many.
            rows = [each for each in groups if self.axis(each) in reuse]
            groups = (*(each for each in groups[:-1] if each not in rows), *([sum(rows, ())] if rows else []), group)
            stages, outer = addressed(self.kernel, self.layouts, groups), list(map(self.axis, groups))
        nests = tuple(self.nest(stage, vector, outer) for stage in stages)
        if len(stages) > 1 or stages[0].axes or stages[0].bound_axes:
            width = self.lanes * max(nest.vectors for nest in nests)
        else:
            width = self.lanes * self.vectors(vector, 8 if nests[0].row else _LONGEST_RUN // self.lanes)
        return self.with_panels(self.tiled(groups, nests, {vector.name: width}), stages[0])

    def within(self) -> Schedule:
        outer = list(map(self.axis, self.groups))
        nests = []
        for stage in addressed(self.kernel, self.layouts, self.groups):
            reduced = [axis for node in stage.outermost_reductions for axis in node.data[1]]
            vectors = [] if stage.sequential else [*reversed(stage.axes), *reversed(reduced)]
            timers = (
                StageTimer(stage, outer, self.kernel.locals, self.nest(stage, vector, outer), self.sizes, self.lanes)
                for vector in [*vectors, None]
            )
            nests.append(min(timers, key=StageTimer.cycles).nest)
        schedule = self.tiled(self.groups, tuple(nests), {})
        in_turn = len(nests) > 1 and not any(nest.row for nest in nests)
        if in_turn and any(map(self.is_in_memory, self.kernel.inputs)):
            schedule = replace(schedule, read_ahead=True)
        local_bytes = sum(evaluate(local.type.nbytes, self.sizes) for local in self.kernel.locals)
        in_step = replace(schedule, wavefront=True)
        crowded = local_bytes > self.machine.core_cache_bytes // 2
        return in_step if crowded and not any(kernel_faults(replace(self.kernel, schedule=in_step))) else schedule

    def tiled(self, groups: Groups, nests: tuple[Nest, ...], tiles: dict[str, int]) -> Schedule:
        """Tile the row loops, and then as many more as it takes to make a task worth starting."""
        tiles = {nest.row: nest.rows * _ROW_BLOCKS_A_TASK for nest in nests if nest.row} | tiles
        loops = [Loop(group, tiles.get(Loop(group).name, 1)) for group in groups]
        cycles = schedule_cycles(self.kernel, self.layouts, Schedule(tuple(loops), nests), self.setting)
        for place in reversed(range(len(loops))):
            tasks = math.prod(-(-self.extent(self.axis(loop.axes)) // loop.tile) for loop in loops)
            wanted = int(_TASK_CYCLES * tasks / max(cycles, 1))
            if loops[place].tile == 1 and wanted > 1:
                extent: Int = self.axis(groups[place]).extent
                loops[place] = Loop(groups[place], max(1, min(wanted, 256, extent if isinstance(extent, int) else 256)))
            elif wanted > 1 and [(nest.vector, nest.row) for nest in nests] == [(loops[place].name, None)]:
                # Further along the same rows, since more rows at once would be more streams than a prefetcher follows.
                steps = -(-self.extent(self.axis(groups[place])) // loops[place].tile)
                loops[place] = Loop(groups[place], loops[place].tile * max(min(wanted, steps), 1))
        return Schedule(tuple(loops), nests)

    def with_panels(self, schedule: Schedule, stage: Stage) -> Schedule:
        """Keep a panel of a large packed operand for many rows, and fetch the next one meanwhile."""
        nest = schedule.nests[0]
        if len(schedule.nests) > 1 or len(schedule.loops) < 2 or nest.row != schedule.loops[-2].name:
            return schedule
        if name := self.large_packed_input(stage):
            prefetch = name if nest.vectors <= self.machine.block_vectors else None
            return replace(schedule, band=max(1, _BAND_ROWS // schedule.loops[-2].tile), prefetch=prefetch)
        return schedule

    def large_packed_input(self, stage: Stage) -> str | None:
        read = {load.data.name for load in loads(*stage.outermost_reductions)}
        for buffer, layout in zip(self.kernel.inputs, self.layouts, strict=False):
            large = evaluate(buffer.type.nbytes, self.sizes) > self.machine.core_cache_bytes // 4
            if buffer.name in read and layout.block and large and len(self.kernel.stages) == 1:
                return buffer.name
        return None
