"""One kernel and its schedule as one C function, which runs a range of tasks."""

import itertools
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

from workbench.analysis.addressing import address, addressed, digits_of, loop_axis, relocate
from workbench.analysis.cost import count_flops
from workbench.analysis.machine import lanes_for
from workbench.analysis.planner import excess_points
from workbench.analysis.stops import stop_of
from workbench.backends.code import Code
from workbench.backends.cpu.lookahead import start_reading_ahead
from workbench.backends.cpu.nests import NestEmitter, NestPrinter, Panels, Tiling
from workbench.backends.memory import ALIGNMENT
from workbench.backends.printer import c_type
from workbench.ir import ROW_MAJOR, Axis, Buffer, Int, Kernel, Layout, Scalar, Schedule, Sizes, Stage, Symbol
from workbench.ir.integers import ceil_div, evaluate, maximum, minimum, product, total
from workbench.ir.kernel import loop_over, real_axes
from workbench.ir.primitives import LIBRARY_CALL_CYCLES, PRIMITIVES
from workbench.ir.scalar import TRUE, apply, as_scalar, index_calls
from workbench.ir.wavefronts import wavefront_of
from workbench.transforms.surgery import with_replaced

NAME = "KERNEL_NAME"
_LONG_CHAIN_CYCLES = 20
_ENTRY_PARAMETERS = "void *const *buffers, const i64 *sizes, char *scratch, i64 first_task, i64 last_task, i64 *fault"


@dataclass(frozen=True)
class KernelCode:
    """The function `NAME` takes pointers to the inputs and outputs, and the values of `symbols`."""

    helpers: tuple[str, ...]
    text: str
    symbols: tuple[Symbol, ...]
    tasks: Int
    threaded: bool
    work: Int  # roughly, the operations of all tasks
    scratch_bytes: Int
    alternative: tuple[Int, "KernelCode"] | None = None  # runs instead where the number is positive

    @property
    def variants(self) -> list["KernelCode"]:
        return [self, self.alternative[1]] if self.alternative else [self]

    def for_sizes(self, sizes: Sizes) -> "KernelCode":
        return self.alternative[1] if self.alternative and evaluate(self.alternative[0], sizes) > 0 else self


@lru_cache(maxsize=1 << 10)
def emit(
    kernel: Kernel, layouts: tuple[Layout, ...], schedule: Schedule, vector_bytes: int, beyond_cache: bool = False
) -> KernelCode:
    """`beyond_cache` says that the result is too large to be still in cache when it is read."""
    lanes = lanes_for(kernel, vector_bytes)
    emitter = Emitter(kernel, layouts, schedule, lanes * (2 if _is_one_long_chain(kernel, layouts, schedule) else 1))
    if beyond_cache and _writes_in_order(kernel, layouts, schedule):
        emitter.out.streams = kernel.outputs[0].name
    if other := schedule.alternative:
        code = emit(kernel, layouts, other.schedule, vector_bytes, beyond_cache)
        return replace(emitter.function(), alternative=(excess_points(kernel, other), code))
    return emitter.function()


def _is_one_long_chain(kernel: Kernel, layouts: tuple[Layout, ...], schedule: Schedule) -> bool:
    """The core cannot look far enough ahead to overlap two such vectors, so they are written as one of double width."""
    if not kernel.is_map or kernel.stages[0].bound_axes or schedule.nests[0].row or any(each.block for each in layouts):
        return False
    cycles = sum(PRIMITIVES[node.op].cycles for node in kernel.body if node.op in PRIMITIVES)
    return _LONG_CHAIN_CYCLES <= cycles < LIBRARY_CALL_CYCLES and max([0, *(s.tile for s in schedule.loops)]) >= 64


def _writes_in_order(kernel: Kernel, layouts: tuple[Layout, ...], schedule: Schedule) -> bool:
    """Whether the result fills one cache line after another with vectors, none of which the kernel has just read."""
    last, nest = kernel.stages[-1], schedule.nests[-1]
    stores = [store for stage in kernel.stages for store in stage.stores if store.buffer in kernel.outputs]
    if schedule.in_place or nest.row or last.bound_axes or last.sequential or stores != list(last.stores[:1]):
        return False
    along_a_row = len(kernel.stages) == 1 or nest.vector in {axis.name for axis in last.axes}
    return along_a_row and all(load.guard is TRUE for load in last.loads) and not layouts[-1].block


class Emitter:
    def __init__(self, kernel: Kernel, layouts: tuple[Layout, ...], schedule: Schedule, lanes: int) -> None:
        self.kernel, self.layouts, self.schedule, self.lanes = kernel, layouts, schedule, lanes
        self.code = Code()
        self.out = NestPrinter(self.code, lanes, has_locals=bool(kernel.locals))
        self.tilings = [Tiling(loop_axis(kernel, loop), loop.tile) for loop in schedule.loops]
        self.shared = [tiling for tiling, loop in zip(self.tilings, schedule.loops, strict=True) if loop.parallel]
        self.tiled = [tiling for tiling in self.tilings if tiling.size > 1]
        self.wavefront = wavefront_of(kernel) if schedule.wavefront else None

    def flat_local(self, local: Buffer) -> Buffer:
        local = self.wavefront.folded(local) if self.wavefront else local
        return replace(local, shape=(local.type.size * product(tiling.size for tiling in self.tiled),))

    def place_local(self, buffer: Buffer, index: tuple[Scalar, ...]) -> tuple[Buffer, Scalar] | None:
        """A local holds a whole tile. Where the lanes run along an outer loop, that loop varies fastest."""
        if buffer not in self.kernel.locals:
            return None
        flat, vectors = self.flat_local(buffer), {nest.vector for nest in self.schedule.nests}
        if self.wavefront and (place := index[0].integer) is not None:
            buffer = self.wavefront.folded(buffer)
            index = (as_scalar(place % buffer.shape[0]), *index[1:])
        before, after = ([t for t in self.tiled if (t.axis.name in vectors) == last] for last in (False, True))
        shape = (*(t.size for t in before), *buffer.shape, *(t.size for t in after))
        whole = [*(as_scalar(t.offset) for t in before), *index, *(as_scalar(t.offset) for t in after)]
        return flat, address(replace(buffer, shape=shape), ROW_MAJOR, whole)

    def stages(self) -> list[Stage]:
        split = {tiling.axis: tiling.size * tiling.number + tiling.offset for tiling in self.tilings}
        stages = addressed(self.kernel, self.layouts, tuple(loop.axes for loop in self.schedule.loops))
        return [relocate(stage.substitute(split), self.place_local) for stage in stages]

    def function(self) -> KernelCode:
        kernel, code, out = self.kernel, self.code, self.out
        stages = self.stages()
        symbols = tuple(sorted(kernel.symbols, key=lambda symbol: symbol.name))
        buffers = kernel.inputs + kernel.outputs + kernel.locals
        names = {buffer.name: code.name(buffer.name) for buffer in buffers}
        used = [
            each for stage in stages for each in (*(n.data for n in stage.loads), *(s.buffer for s in stage.stores))
        ]
        out.names.update({buffer: names[buffer.name] for buffer in used})
        out.names.update({symbol: code.name(symbol.name) for symbol in symbols})

        # C honours `restrict` only on parameters, so the work is a function of its own.
        overlapping = (self.schedule.in_place, kernel.outputs[0].name) if self.schedule.in_place else ()
        parameters = [
            f"{'const ' * (b in kernel.inputs)}{c_type(b.dtype)} *"
            f"{'restrict ' * (b.name not in overlapping)}{names[b.name]}"
            for b in buffers
        ]
        parameters += [f"const i64 {out.names[symbol]}" for symbol in symbols]
        code.line(f"INLINE int {NAME}_tasks(")
        for parameter in parameters:
            code.line(f"        {parameter},")
        code.line("        const i64 first_task, const i64 last_task, i64 *fault)")
        with out.block():
            task = Axis("(task)", product(tiling.count for tiling in self.shared))
            with out.block("for (i64 task = first_task; task < last_task; task++)"), ExitStack() as serial:
                out.names[task] = "task"
                panels = self.find_tiles(task)
                for tiling in self.tilings:
                    if tiling not in self.shared:
                        serial.enter_context(out.loop(tiling.number, tiling.count))
                self.run_stages(stages, panels)
            if out.streams:
                code.line("FENCE_STREAMS();")
            code.line("return 0;")

        sizes = (ceil_div(self.flat_local(local).type.nbytes, ALIGNMENT) * ALIGNMENT for local in kernel.locals)
        *offsets, scratch_bytes = itertools.accumulate([0, *sizes])
        out.names.update({symbol: f"sizes[{place}]" for place, symbol in enumerate(symbols)})
        arguments = [f"buffers[{place}]" for place in range(len(kernel.inputs + kernel.outputs))]
        arguments += [f"(void *)(scratch + {out.integer(offset)})" for offset in offsets]
        arguments += [out.names[symbol] for symbol in symbols]
        with code.block(f"int {NAME}({_ENTRY_PARAMETERS})"):
            code.line(f"return {NAME}_tasks({', '.join(arguments)}, first_task, last_task, fault);")
        work = count_flops(kernel) + total(buffer.type.size for buffer in kernel.outputs)
        return KernelCode(
            tuple(out.helpers), str(code), symbols, task.extent, self.schedule.threaded, work, scratch_bytes
        )

    def run_stages(self, stages: list[Stage], panels: Panels | None) -> None:
        out, lags = self.out, self.wavefront.lags if self.wavefront else ()
        ends: list[Int] = [1, *(stage.axes[0].extent + lag for stage, lag in zip(stages, lags, strict=False))]
        step = loop_over("(step)", steps := reduce(maximum, ends))
        self.name_corners(stages)
        stages, stops = self.stopping_early(stages)
        with out.loop(step, steps):
            if self.schedule.read_ahead:
                self.read_ahead(stages, step)
            for place, (stage, nest) in enumerate(zip(stages, self.schedule.nests, strict=True)):
                if any(axis.extent == 0 for axis in self.kernel.axes + stage.axes):
                    continue
                opening = f"/* {', '.join(out.names[store.buffer] for store in stage.stores)} */"
                if lags:
                    first, point = stage.axes[0], step - lags[place]
                    opening += f" if ((u64)({out.integer(point)}) < (u64)({out.integer(first.extent)}))"
                with out.block(opening) if len(stages) > 1 or lags else nullcontext():
                    if lags:
                        out.define(first, point)
                        stage = Stage(stage.axes[1:], stage.stores)
                        nest = replace(nest, order=tuple(name for name in nest.order if name != first.name))
                    NestEmitter(out, stage, nest, self.tiled, panels, stops).emit()

    def stopping_early(self, stages: list[Stage]) -> tuple[list[Stage], dict[Axis, Int]]:
        """Read the kernel's stop once, if it is the same all over the task, and let it bound the loops."""
        if self.wavefront or (stop := stop_of(self.kernel)) is None:
            return stages, {}
        limit, *others = {
            load: None for stage in stages for load in stage.loads if load.data.name == stop.limit.data.name
        }
        if others or not self.out.names.keys() >= limit.axes:
            return stages, {}
        end = Axis("(stop)", stop.axis.extent + 1)
        self.out.define(end, self.out.value(apply("min", apply("max", limit, 0), stop.axis.extent)))
        return [with_replaced(stage, {limit: as_scalar(end)}) for stage in stages], {stop.axis: end}

    def name_corners(self, stages: list[Stage]) -> None:
        """Where a tile starts is in every address, so it gets a name."""
        numbers = set(real_axes(tiling.number for tiling in self.tilings))
        for call in index_calls(node for stage in stages for node in stage.body):
            if call.kind in ("min", "max") and call.axes and numbers.issuperset(call.axes):
                self.out.corners[call] = self.out.declare("corner", "i64", self.out.call(call))

    def read_ahead(self, stages: list[Stage], step: Int) -> None:
        """What follows is a wavefront's next step, or else the next tile of the last loop."""
        following = [{axis: axis + 1 for axis in real_axes(each.number for each in self.tilings)[-1:]}] * len(stages)
        if self.wavefront:
            following = [{s.axes[0]: step + 1 - lag} for s, lag in zip(stages, self.wavefront.lags, strict=True)]
        cached = {buffer.name for buffer in self.kernel.inputs + self.kernel.outputs} - {self.out.streams}
        tile = set(real_axes(each.offset for each in self.tiled))
        start_reading_ahead(self.out, zip(stages, following, strict=True), cached, tile)

    def find_tiles(self, task: Axis) -> Panels | None:
        """Define which tile of each parallel loop the task is."""
        all_shared = self.shared == self.tilings
        out, band = self.out, self.schedule.band if all_shared else 1
        counts = tuple(tiling.count for tiling in self.shared)
        if band == 1 or counts[-2] == 1:
            numbers = digits_of(task, counts)
            band_start = self.tilings[-2].number if len(counts) > 1 else 0
        else:
            *numbers, within = digits_of(task, (*counts[:-2], counts[-2] * counts[-1]))
            band_start, height, place = (
                Axis(f"(band {name})", task.extent + band) for name in ("start", "height", "task")
            )
            out.define(band_start, within // (band * counts[-1]) * band)
            out.define(height, minimum(counts[-2] - band_start, band))
            out.define(place, within - band_start * counts[-1])
            numbers += [band_start + place % height, place // height]
        for tiling, number in zip(self.shared, numbers, strict=True):
            out.define(tiling.number, number)
        if self.schedule.prefetch is None or len(counts) < 2 or not all_shared:
            return None
        return Panels(self.schedule.prefetch, self.tilings[-1], self.tilings[-2], band_start, band)
