"""The loops of one stage within a task."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from workbench.analysis.addressing import stride
from workbench.backends.code import Code
from workbench.backends.cpu.interiors import edges_to_peel, emit_peeled
from workbench.backends.cpu.lookahead import roughly
from workbench.backends.cpu.reductions import Block, ReductionPrinter
from workbench.backends.cpu.transposes import emit_transposed
from workbench.ir import Axis, Int, Nest, Scalar, Stage
from workbench.ir.integers import Call, ceil_div, is_nonnegative, minimum, product
from workbench.ir.kernel import loop_over
from workbench.ir.primitives import PRIMITIVES
from workbench.ir.scalar import apply, loads, walk
from workbench.ir.simplify import substitute

_LIGHT_EPILOGUE_CYCLES = 3.0
_SHORT_SUM = 128


@dataclass(frozen=True)
class Span:
    """A loop of `offset` up to `limit`. `lengths` are the values that the limit takes, if they are known."""

    offset: Axis
    limit: Int
    lengths: frozenset[int] | None

    @classmethod
    def whole(cls, axis: Axis) -> "Span":
        return cls(axis, axis.extent, frozenset({axis.extent}) if isinstance(axis.extent, int) else None)


@dataclass(frozen=True)
class Tiling:
    """An outer loop, as `size * number + offset`."""

    axis: Axis
    size: int

    @property
    def count(self) -> Int:
        return ceil_div(self.axis.extent, self.size)

    @property
    def number(self) -> Int:
        return loop_over(f"({self.axis.name} tile)" if self.size > 1 else self.axis.name, self.count)

    @property
    def offset(self) -> Int:
        return loop_over(self.axis.name, self.size)

    @property
    def span(self) -> Span:
        extent, offset = self.axis.extent, Axis(self.axis.name, self.size)
        if extent % self.size == 0:
            return Span.whole(offset)
        lengths = frozenset({min(extent, self.size), extent % self.size}) if isinstance(extent, int) else None
        return Span(offset, minimum(extent - self.size * self.number, self.size), lengths)


@dataclass(frozen=True)
class Panels:
    """An input that `columns` cuts into panels. Each serves `band` tiles of `rows`, from `band_start` on."""

    buffer: str
    columns: Tiling
    rows: Tiling
    band_start: Int
    band: int


class NestPrinter(ReductionPrinter):
    """Asks the C compiler to unroll the loops that a nest names."""

    def __init__(self, code: Code, lanes: int, *, has_locals: bool) -> None:
        super().__init__(code, {}, lanes)
        self.has_locals = has_locals
        self.unrolled: tuple[tuple[str, int], ...] = ()
        self.corners: dict[Call, str] = {}

    def call(self, call: Call) -> str:
        return self.corners.get(call) or super().call(call)

    @contextmanager
    def loop(
        self, axis: Int, stop: Int | str, start: Int | str = 0, *, unroll: bool = False, hint: str = ""
    ) -> Iterator[None]:
        for name, factor in self.unrolled:
            if isinstance(axis, Axis) and axis.name in (name, f"({name} vector)") and not unroll:
                self.code.line(f"#pragma GCC unroll {int(factor)}")
                hint = ""
                break
        with super().loop(axis, stop, start, unroll=unroll, hint=hint):
            yield


class NestEmitter:
    def __init__(
        self,
        out: NestPrinter,
        stage: Stage,
        nest: Nest,
        tiled: Sequence[Tiling],
        panels: Panels | None,
        stops: Mapping[Axis, Int],
    ) -> None:
        self.out, self.stage, self.nest, self.panels = out, stage, nest, panels
        self.spans = {each.axis.name: each.span for each in tiled}
        self.spans |= {a.name: Span(a, stops[a], None) if a in stops else Span.whole(a) for a in stage.axes}
        self.vector = self.spans.get(nest.vector or "")
        self.blocked = bool(stage.outermost_reductions) and (self.vector is not None or nest.rows > 1)
        self.row = self.spans[nest.row] if (self.vector or self.blocked) and nest.row and nest.rows > 1 else None
        self.block = Block()
        self.widths = [1]  # the numbers of vectors that a block can have
        self.vectors: int | str = 1  # and that this one has
        self.carried: dict[Scalar, Scalar] = {}

    def emit(self) -> None:
        out = self.out
        scanned = [store.running.name for store in self.stage.stores if store.running]
        innermost_first = dict.fromkeys(reversed([*self.spans, *self.nest.order, *scanned]))
        out.lane_reduction, out.accumulators = None if self.vector else self.nest.vector, self.nest.vectors
        out.unrolled = self.nest.unroll
        with ExitStack() as loops:
            for name in reversed(innermost_first):
                span = self.spans[name]
                if name in scanned:
                    self.start_scans()
                if span is self.vector:
                    innermost = name == next(iter(innermost_first)) and not self.row
                    if innermost and (edges := edges_to_peel(self.stage, span.offset, out.lanes)):
                        out.read_ahead(roughly(span.offset.extent))
                        emit_peeled(out, self.stage, edges, span.offset, span.limit)
                        return
                    loops.enter_context(self.vector_loop(span))
                elif span is not self.row:
                    loops.enter_context(out.loop(span.offset, span.limit))
            if self.row and not self.blocked:
                emit_transposed(out, self.stage, self.row.offset, self.row.limit)
            elif self.row:
                self.row_loop(self.row)
            elif self.blocked:
                self.register_blocks([1], 1)
            else:
                if self.vector:
                    out.read_ahead(out.lanes)
                self.stores()

    def start_scans(self) -> None:
        for store in self.stage.stores:
            if store.running:
                scan = Scalar("reduce", store.value.dtype, (store.value,), (store.combine, (store.running,)))
                vector = self.out.is_vector(store.value)
                self.carried[store.value] = self.out.start("running", scan, Block(), vector=vector)("")

    def stores(self) -> None:
        for store in self.stage.stores:
            if store.running and store.combine:
                running = self.carried[store.value]
                self.out.assign(running, apply(store.combine, running, store.value))
                store = replace(store, value=running, combine=None)
            self.out.write(store)

    @contextmanager
    def vector_loop(self, span: Span) -> Iterator[None]:
        out, lanes = self.out, self.out.lanes
        vectors = self.nest.vectors if self.blocked else 1
        width = lanes * vectors
        step = loop_over(
            f"({span.offset.name} {'block' if vectors > 1 else 'vector'})", ceil_div(span.offset.extent, width)
        )
        self.block = Block(vector=loop_over("(v)", vectors), vectors=vectors)
        start = width * step + lanes * self.block.vector
        self.stage = self.stage.map(lambda root: substitute(root, {span.offset: start + out.lane}))
        lengths = range(1, width + 1) if span.lengths is None else span.lengths
        last_blocks = {-(-(length % width) // lanes) for length in lengths}
        self.widths = sorted((last_blocks | {vectors if max(lengths) >= width else 0}) - {0}, reverse=True) or [1]
        with out.loop(step, ceil_div(span.limit, width)):
            self.vectors = self.widths[0]
            if len(self.widths) > 1:
                needed = minimum(ceil_div(span.limit - width * step, lanes), vectors)
                self.vectors = out.declare("vectors", "i64", out.integer(needed))
            out.active = span.limit - start if any(length % lanes for length in lengths) else None
            yield
            out.active = None

    def row_loop(self, span: Span) -> None:
        """Whole blocks of rows, then the tallest that fit. Each height is a copy of the micro-kernel."""
        out, most = self.out, self.nest.rows
        if span.lengths is not None:
            heights = {length % most for length in span.lengths} | {most if max(span.lengths) >= most else 0}
        else:
            heights = {most, most // 3, 1} if len(self.widths) > 2 else set(range(most + 1))
        tallest_first = sorted(heights - {0}, reverse=True) or [1]
        first, rows, limit = out.code.name(f"{span.offset.name}_first"), out.code.name("rows"), out.integer(span.limit)
        self.block = replace(self.block, row=span.offset, first_row=first, rows=most)
        with out.block(f"for (i64 {first} = 0, {rows}; {first} < {limit}; {first} += {rows})"):
            left = out.declare("left", "i64", f"{limit} - {first}") if len(tallest_first) > 1 else ""
            choices = "".join(f"{left} >= {height} ? {height} : " for height in tallest_first[:-1])
            out.code.line(f"{rows} = {choices}{tallest_first[-1]};")
            out.prefetch = self.start_prefetch(rows)
            self.register_blocks(tallest_first, rows)
            out.prefetch = None

    def start_prefetch(self, rows: str) -> tuple[str, str] | None:
        """Each block of rows fetches its share of the next panel, a little with each step of the reduction."""
        panels, out = self.panels, self.out
        if panels is None or self.row is None or self.row.offset is not panels.rows.offset:
            return None
        number = panels.columns.number
        for node in self.stage.outermost_reductions:
            for load in loads(node):
                size = stride(load.index[0], number) if isinstance(number, Axis) else load.data.type.size
                steps = product(axis.extent for part in walk([node]) for axis in part.bound_axes)
                if (
                    load.data.name != panels.buffer
                    or not isinstance(size, int)
                    or not isinstance(steps, int)
                    or not steps
                ):
                    continue
                tile, panel_bytes = panels.rows.size, size * load.dtype.itemsize
                sharing = minimum(panels.rows.axis.extent - tile * panels.band_start, tile * panels.band)
                share = out.declare("bytes_a_row", "i64", f"{panel_bytes} / (f32)({out.integer(sharing)})")
                done = f"{out.integer(tile * (panels.rows.number - panels.band_start))} + {self.block.first_row}"
                ahead = out.code.name("ahead")
                start = substitute(load.index[0], {axis: 0 for axis in load.axes if axis not in out.names})
                next_panel = f"(const char *)({out.names[load.data]} + {out.address(start)} + {size})"
                out.code.line(f"const char *{ahead} = {next_panel} + {share} * ({done});")
                step = out.declare("ahead_step", "i64", f"({share} * {rows} + {steps - 1}) / {steps}")
                return ahead, step
        return None

    def epilogue_is_light(self) -> bool:
        """Whether it is worth a copy for each accumulator, which saves their trip through memory."""
        out, stores = self.out, self.stage.stores
        nodes = walk((root for store in stores for root in store.roots), lambda node: not node.bound_axes)
        positions = [node.index[0] for node in nodes if node.op == "load"] + [store.index[0] for store in stores]
        cycles = sum(PRIMITIVES[node.op].cycles for node in nodes if node.op in PRIMITIVES)
        light = cycles <= _LIGHT_EPILOGUE_CYCLES and not any(node.op == "loop" for node in nodes)
        return light and all(stride(each, out.lane) in (0, 1) for each in positions)

    def prefetch_epilogue(self, block: Block) -> None:
        """After a short sum, waiting for each row of a residual or of the result would take as long again."""
        out, stage = self.out, self.stage
        steps = product(axis.extent for axis in stage.bound_axes)
        if block.row is None or out.has_locals or not is_nonnegative(_SHORT_SUM - steps):
            return
        nodes = walk((root for store in stage.stores for root in store.roots), lambda node: not node.bound_axes)
        accesses = [(node.data, node.index[0]) for node in nodes if node.op == "load"]
        accesses += [(store.buffer, store.index[0]) for store in stage.stores]
        with out.points(block, unroll=False):
            for buffer, position in accesses:
                if position.integer is not None and block.row in position.axes and stride(position, out.lane) == 1:
                    out.code.line(f"PREFETCH({out.names[buffer]} + {out.first_lane(position)});")

    def register_blocks(self, heights: list[int], rows: int | str) -> None:
        out = self.out
        shapes = [replace(self.block, rows=h, vectors=w) for h, w in itertools.product(heights, self.widths)]

        def is_current(shape: Block) -> str:
            tests = [f"{rows} == {shape.rows}"] * (len(heights) > 1)
            return " && ".join(tests + [f"{self.vectors} == {shape.vectors}"] * (len(self.widths) > 1))

        self.prefetch_epilogue(replace(self.block, rows=rows, vectors=self.widths[0]))
        light = self.epilogue_is_light()
        with ExitStack() as others:
            if light or len(shapes) == 1:
                usual, *shapes = shapes
                with out.block(f"if ({is_current(usual)})" if shapes else ""):
                    results = {node: out.for_block(node, usual) for node in self.stage.outermost_reductions}
                    self.epilogue(usual, results, unroll=light)
                if not shapes:
                    return
                others.enter_context(out.block("else"))
            results = {
                node: out.declare_block("result", node, self.block, vector=out.is_vector(node))
                for node in self.stage.outermost_reductions
            }
            for number, shape in enumerate(shapes):
                test = f"if ({is_current(shape)})" if shape is not shapes[-1] else ""
                with out.block(f"{'else ' * bool(number)}{test}".strip()):
                    for node, result in results.items():
                        accumulator = out.for_block(node, shape)
                        with out.points(shape, indexed=False) as at:
                            out.assign(result(at), accumulator(at))
            self.epilogue(replace(self.block, rows=rows, vectors=self.vectors), results, unroll=False)

    def epilogue(self, block: Block, results: dict[Scalar, Callable[[str], Scalar]], *, unroll: bool) -> None:
        with self.out.points(block, unroll=unroll) as at:
            self.out.names.update({node: result(at).data for node, result in results.items()})
            self.stores()
