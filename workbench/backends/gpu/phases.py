"""A kernel with few points and long stages as CUDA: the whole grid runs one stage, and the next launch the next."""

from collections.abc import Sequence
from dataclasses import replace

from workbench.analysis.addressing import address, addressed, in_memory_order, relocate
from workbench.analysis.gpu.access import collapsed, independent_axes, is_atomic
from workbench.analysis.gpu.resources import TEAM_THREADS, padded_size
from workbench.backends.gpu.function import Function, KernelCode
from workbench.backends.gpu.printer import Crew
from workbench.backends.gpu.teams import spread
from workbench.backends.printer import c_type
from workbench.ir import ROW_MAJOR, Axis, Buffer, Int, Kernel, Layout, Scalar, Stage, Teams
from workbench.ir.scalar import as_scalar
from workbench.ir.simplify import substitute


class PhasedFunction(Function):
    def __init__(self, kernel: Kernel, layouts: tuple[Layout, ...], constants: Sequence[bool], teams: Teams) -> None:
        super().__init__(kernel, constants, teams.vector)
        self.teams, self.outer = teams, in_memory_order(kernel, layouts)
        self.extras += ["scratch", "phase"]
        self.stages = [relocate(stage, self.place_local) for stage in addressed(kernel, layouts, ())]
        self.use(self.stages)

    def for_all_points(self, local: Buffer) -> Buffer:
        return replace(local, shape=(*(axis.extent for axis in self.outer), *local.shape))

    def place_local(self, buffer: Buffer, index: tuple[Scalar, ...]) -> tuple[Buffer, Scalar] | None:
        if buffer not in self.kernel.locals:
            return None
        whole = self.for_all_points(buffer)
        return replace(whole, shape=(whole.type.size,)), address(
            whole, ROW_MAJOR, [*map(as_scalar, self.outer), *index]
        )

    def function(self) -> KernelCode:
        out, teams = self.out, self.teams
        member = Axis("(member)", teams.size * teams.blocks)
        end: Int = 0
        with self.body(teams.size, TEAM_THREADS // teams.size):
            out.define(member, f"gpu::thread() + {teams.size} * gpu::block()")
            for local in self.kernel.locals:
                kind = c_type(local.dtype)
                self.code.line(f"{kind} *const {self.names[local.name]} = ({kind} *)(scratch + ({out.integer(end)}));")
                end += padded_size(self.for_all_points(local)) * local.dtype.itemsize
            self.code.line("gpu::follow_previous_kernel();")
            for phase, (stage, original) in enumerate(zip(self.stages, self.kernel.stages, strict=True)):
                if not any(axis.extent == 0 for axis in (*self.outer, *stage.axes)):
                    with out.when(f"phase == {phase}"):
                        self.stage(stage, original, Crew(member))
                        self.code.line("return;")  # or compiling takes time quadratic in the phases
        return self.finished(teams.blocks, 0, end, len(self.stages))

    def stage(self, stage: Stage, original: Stage, crew: Crew) -> None:
        free = [*self.outer, *independent_axes(original, atomics=True)]
        if not is_atomic(original):
            return spread(self.out, stage, free, crew, sequential=original.sequential)
        items = collapsed(free)
        with self.out.shared_loop(items.item, items.count, crew):
            for store in stage.map(lambda root: substitute(root, items.digits)).stores:
                self.out.combine_atomically(store)
        return None
