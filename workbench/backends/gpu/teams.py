"""Any kernel as CUDA: a team of threads for each point of its outer axes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

from workbench.analysis.addressing import address, addressed, in_memory_order, relocate
from workbench.analysis.gpu.access import collapsed, in_patches, independent_axes, is_one_scan
from workbench.analysis.gpu.resources import (
    TEAM_THREADS,
    block_local_bytes,
    combining_bytes,
    padded_size,
    private_locals,
)
from workbench.backends.gpu.function import Function, KernelCode
from workbench.backends.gpu.printer import ALONE, Crew, CudaPrinter
from workbench.backends.printer import c_type
from workbench.ir import ROW_MAJOR, Axis, Buffer, Int, Kernel, Layout, Scalar, Stage, Store, Teams, integers
from workbench.ir.integers import ceil_div, minimum
from workbench.ir.kernel import loop_over
from workbench.ir.primitives import identity_of
from workbench.ir.scalar import apply, as_scalar, const
from workbench.ir.simplify import simplify, substitute

_SPILLING_BLOCKS = 256


def spread(out: CudaPrinter, stage: Stage, free: list[Axis], crew: Crew, *, sequential: bool) -> None:
    """The members share the `free` axes, and each runs the others in order."""
    for node in stage.reductions:
        if all(axis in out.names for axis in node.axes):
            out.value(node)
    roots = [root for store in stage.stores for root in (store.buffer.load(store.index), store.value)]
    items = collapsed(free, roots, 1 if sequential else out.vector)
    stores = Stage((), stage.stores).map(lambda root: substitute(root, items.digits)).stores
    scanned = {store.running for store in stores}
    ordered = sorted((axis for axis in stage.axes if axis not in free), key=scanned.__contains__)
    with out.shared_loop(items.item, items.count, crew), ExitStack() as loops:
        running = {}
        for axis in ordered:
            for store in (each for each in stores if each.running is axis and each.combine):
                first = const(identity_of(store.combine or "", store.value.dtype), store.value.dtype)
                running[store] = out.variable("running", first.dtype, out.value(first))
            loops.enter_context(out.shared_loop(axis, axis.extent, ALONE))
        for store, so_far in running.items():
            out.code.line(f"{so_far.data} = {out.value(apply(store.combine or '', so_far, store.value))};")
        plain = [replace(s, value=running[s], combine=None) if s in running else s for s in stores]
        # One may combine with what the one before it wrote.
        for together in [[store] for store in plain] if sequential else [plain]:
            with out.block() if len(together) < len(plain) else nullcontext():
                out.write(together, items.lane)


class TeamFunction(Function):
    """If `spilled`, the locals are too large for shared memory, and a few blocks reuse global memory for them."""

    def __init__(
        self, kernel: Kernel, layouts: tuple[Layout, ...], constants: Sequence[bool], teams: Teams, *, spilled: bool
    ) -> None:
        super().__init__(kernel, constants, teams.vector)
        self.teams, self.private = teams, private_locals(kernel, teams)
        self.in_memory = [local for local in kernel.locals if local not in self.private]
        self.spilled = spilled and bool(self.in_memory)
        self.extras += ["scratch"] * self.spilled
        self.slot, self.crew = loop_over("(slot)", teams.points), Crew(loop_over("(member)", teams.size))

        stages = addressed(kernel, layouts, ())
        self.is_map = len(stages) == 1 and not stages[0].axes
        order, cuts = in_memory_order(kernel, layouts), dict[Axis, Int]()
        if self.is_map and teams.across and teams.size == 1:
            order, cuts = in_patches(order, stages[0])
        roots = [root for store in stages[0].stores for root in (store.buffer.load(store.index), store.value)]
        vector = teams.vector if teams.across and self.is_map else 1
        vector = math.gcd(vector, *(axis.extent if isinstance(axis.extent, int) else 1 for axis in cuts))
        self.points = collapsed(order, (substitute(root, cuts) for root in roots), vector, "point")
        self.digits = self.points.digits | {a: integers.substitute(cut, self.points.digits) for a, cut in cuts.items()}
        self.limits = [(integers.substitute(self.digits[axis], {self.points.lane: 0}), axis.extent) for axis in cuts]
        self.stages = [relocate(stage.map(self.at_point), self.place_local) for stage in stages]
        self.use(self.stages)

    def at_point(self, root: Scalar) -> Scalar:
        return substitute(root, self.digits)

    def place_local(self, buffer: Buffer, index: tuple[Scalar, ...]) -> tuple[Buffer, Scalar] | None:
        """Neighbouring threads use neighbouring banks, whether they are one team or `across` several."""
        if buffer not in self.kernel.locals:
            return None
        place = address(buffer, ROW_MAJOR, index)
        if buffer in self.in_memory:
            across = place * self.teams.points + as_scalar(self.slot)
            place = simplify(across if self.teams.across else place + as_scalar(self.slot * padded_size(buffer)))
        return replace(buffer, shape=(buffer.type.size,)), place

    def function(self) -> KernelCode:
        teams, out, code, count = self.teams, self.out, self.code, self.points.count
        turns = teams.turns if self.is_map and teams.size == 1 else 1
        blocks = ceil_div(count, teams.points * turns)
        block, turn = loop_over("(block)", blocks), loop_over("(turn)", turns)
        local_bytes = block_local_bytes(self.kernel, teams)

        @contextmanager
        def place() -> Iterator[None]:
            item = teams.points * (turns * block + turn) + self.slot
            out.define(self.points.item, item)
            limits = [(item, count)] * bool(count % (teams.points * turns))
            limits += [(each, limit) for each, limit in self.limits if not integers.is_within(each, limit)]
            live = out.declare("live", "bool", out.all_below(limits)) if limits else ""
            self.crew = replace(self.crew, live=live if teams.size > 1 else "")
            with out.when(live if teams.size == 1 else ""):
                yield

        with self.body(teams.threads, min(TEAM_THREADS // teams.threads, 16)), ExitStack() as loops:
            code.line(f"typedef gpu::Team<{teams.size}, {teams.points}, {str(teams.across).lower()}> Team;")
            out.define(self.slot, "Team::slot()")
            out.define(self.crew.member, "Team::member()")
            self.declare_locals(local_bytes)
            code.line("gpu::follow_previous_kernel();")
            if self.spilled and isinstance(block, Axis):
                name = out.names[block] = code.name("block")
                head = f"for (idx {name} = gpu::block(); {name} < {out.integer(blocks)}; {name} += gpu::blocks())"
                loops.enter_context(out.block(head))
            else:
                out.define(block, "gpu::block()")
            if self.is_map and teams.size == 1:
                out.write_in_turns(self.stages[0].stores, self.points.lane, turn, place)
            else:
                with place():
                    self.all_stages()
        if self.spilled:
            blocks = minimum(blocks, _SPILLING_BLOCKS)
            return self.finished(blocks, combining_bytes(teams), blocks * local_bytes)
        return self.finished(blocks, combining_bytes(teams) + local_bytes)

    def declare_locals(self, local_bytes: Int) -> None:
        out = self.out
        offset: Int = 0 if self.spilled else combining_bytes(self.teams)
        own = f"scratch + gpu::block() * (i64)({out.integer(local_bytes)})" if self.spilled else "gpu::shared()"
        for local in self.kernel.locals:
            kind, name = c_type(local.dtype), self.names[local.name]
            if local in self.private:
                self.code.line(f"alignas(16) {kind} {name}[{local.type.size or 1}];")
            else:
                self.code.line(f"{kind} *const {name} = ({kind} *)({own} + ({out.integer(offset)}));")
                offset += self.teams.points * padded_size(local) * local.dtype.itemsize

    def all_stages(self) -> None:
        """A barrier stands wherever a member may touch what another has written, or write what another has read."""
        private = {local.name for local in self.private}
        read, written = set[str](), set[str]()
        for stage, original in zip(self.stages, self.kernel.stages, strict=True):
            reads = {load.data.name for load in stage.loads}
            writes = {store.buffer.name for store in stage.stores} - private
            if self.teams.size > 1 and (written & (reads | writes) or read & writes):
                self.code.line("Team::sync();")
                read, written = set(), set()
            read, written = read | reads, written | writes
            if not any(axis.extent == 0 for axis in stage.axes):
                heading = f"/* {', '.join(self.names[store.buffer.name] for store in stage.stores)} */"
                with self.out.block(heading) if len(self.stages) > 1 else nullcontext():
                    self.stage(stage, original, private)
        if self.spilled and self.teams.size > 1:
            self.code.line("Team::sync();")

    def stage(self, stage: Stage, original: Stage, private: set[str]) -> None:
        out, crew, lane = self.out, self.crew, self.points.lane
        packs: dict[Scalar, str] = {}
        for node in stage.reductions if crew.size > 1 else ():
            if all(axis in out.names or axis is lane for axis in node.axes):
                if lane not in node.axes:
                    out.names[node] = f"{out.accumulate(node, 0, crew)}.at[0]"
                elif node in stage.outermost_reductions:
                    packs[node] = out.accumulate(node, lane, crew)
        if crew.size > 1 and is_one_scan(stage):
            return self.shared_scan(stage.stores[0], *stage.axes)
        with out.when(crew.live):
            if stage.axes:
                return spread(out, stage, independent_axes(original), crew, sequential=original.sequential)
            if own := [store for store in stage.stores if store.buffer.name in private]:
                out.write(own)
            if others := [store for store in stage.stores if store not in own]:
                with out.shared_loop(0, 1, crew):
                    out.write(others, lane, packs)
        return None

    def shared_scan(self, store: Store, axis: Axis) -> None:
        """Each member combines a stretch, learns what comes before it, and goes over it again."""
        out, crew, combiner, dtype = self.out, self.crew, store.combine or "", store.value.dtype
        length, nothing = ceil_div(axis.extent, crew.size), out.value(const(identity_of(combiner, dtype), dtype))
        running = out.variable("running", dtype, nothing)

        @contextmanager
        def stretch() -> Iterator[None]:
            start = length * crew.member
            with out.when(crew.live), out.shared_loop(axis, minimum(start + length, axis.extent), ALONE, start):
                self.code.line(f"{running.data} = {out.value(apply(combiner, running, store.value))};")
                yield

        with stretch():
            pass
        out.call_with_combiner(
            f"{running.data} = Team::before<{c_type(dtype)}>({nothing}, {running.data}", combiner, dtype
        )
        with stretch():
            out.write([replace(store, value=running, combine=None)])
