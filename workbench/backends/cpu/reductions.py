"""Printing reductions: one at a time, along the lanes, or a register block of them at once.

The register block is the whole of the matrix-product and convolution micro-kernel. Its loops are unrolled, the C
compiler merges the loads that several accumulators share, and what remains is one multiply-add for each.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from workbench.analysis.addressing import stride
from workbench.analysis.work import CHUNK_STEPS, is_long_sum
from workbench.backends.cpu.vectors import VectorPrinter
from workbench.backends.printer import c_type
from workbench.ir import Axis, Int, Scalar
from workbench.ir.integers import Call, axes_of, ceil_div, is_nonnegative, minimum, product
from workbench.ir.kernel import loop_over
from workbench.ir.primitives import DOTS, identity_of
from workbench.ir.scalar import (
    TRUE,
    apply,
    as_scalar,
    const,
    index_calls,
    invariants,
    loads,
    rewrite,
    select,
    walk,
)
from workbench.ir.simplify import simplify_node, substitute
from workbench.ir.types import BOOL, FLOAT64, INT32

_LONG_BURST = 256  # steps whose prefetches are too many to issue at once
_LONG_DIGIT = 16
_MOST_ZEROS = 1 << 14


@dataclass(frozen=True)
class Block:
    """Accumulators: `rows` along the axis `row`, starting at the C value `first_row`, by `vectors` along `vector`."""

    row: Axis | None = None
    first_row: str = "0"
    rows: int | str = 1
    vector: Int = 0
    vectors: int | str = 1

    @property
    def shape(self) -> str:
        return f"[{self.rows}]" * (self.row is not None) + f"[{self.vectors}]" * isinstance(self.vector, Axis)


_ROW = Axis("(r)", 1 << 10)


def _by_digits(node: Scalar) -> Scalar:
    """Two loops in place of an innermost one whose index is divided, as when it runs over merged heads."""
    (combiner, (*others, inner)), (body,) = node.data, node.args
    for call in index_calls(walk([body])):
        width, divides = call.right, call.kind in ("div", "mod") and call.left is inner
        if divides and isinstance(width, int) and width >= _LONG_DIGIT and inner.extent % width == 0:
            high, low = Axis(f"({inner.name} high)", inner.extent // width), Axis(inner.name, width)
            return Scalar(
                "reduce", node.dtype, (substitute(body, {inner: width * high + low}),), (combiner, (*others, high, low))
            )
    return node


class ReductionPrinter(VectorPrinter):
    lane_reduction: str | None = None  # the reduction axis that the lanes run along, if any
    accumulators = 1  # how many vectors such a reduction keeps
    prefetch: tuple[str, str] | None = None  # a pointer, and how far each step of a register block moves it

    @contextmanager
    def points(self, block: Block, *, unroll: bool = True, indexed: bool = True) -> Iterator[str]:
        """Loops over a block's accumulators; gives the subscript of the current one."""
        with self.loop(_ROW if block.row else 0, block.rows, unroll=unroll):
            if block.row and indexed:
                self.define(block.row, f"{block.first_row} + {self.names[_ROW]}")
            with self.loop(block.vector, block.vectors, unroll=unroll):
                indices = [_ROW] * (block.row is not None) + [block.vector] * isinstance(block.vector, Axis)
                yield "".join(f"[{self.names[axis]}]" for axis in indices)

    def value_for(self, variable: Scalar, value: Scalar) -> str:
        return self.vector(value) if self.is_vector(variable) else self.value(value)

    def assign(self, target: Scalar, value: Scalar) -> None:
        # What was computed from the old value must be forgotten.
        self.names = self.names.new_child()
        text = self.value_for(target, value)
        self.names = self.names.parents
        self.code.line(f"{target.data} = {text};")

    def declare_block(self, wish: str, node: Scalar, block: Block, *, vector: bool) -> Callable[[str], Scalar]:
        """Declare a block of values of `node`'s type; gives the one at a subscript."""
        name = self.code.name(wish)
        self.code.line(f"{self.vector_type(node.dtype) if vector else c_type(node.dtype)} {name}{block.shape};")
        return lambda at: self.variable(name + at, node.dtype, vector=vector)

    def start(self, wish: str, node: Scalar, block: Block, *, vector: bool) -> Callable[[str], Scalar]:
        """Declare a block of accumulators for the reduction `node`, with nothing in them yet."""
        accumulator = self.declare_block(wish, node, block, vector=vector)
        with self.points(block, indexed=False) as at:
            self.assign(accumulator(at), const(identity_of(node.data[0], node.dtype), node.dtype))
        return accumulator

    def combined(self, combiner: str, accumulator: Scalar, body: Scalar) -> Scalar:
        if combiner == "add" and body.op in DOTS and self.is_vector(body) and self.lanes >= 4:
            call = f"{self.dot_adder(body)}({accumulator.data}, {', '.join(map(self.vector, body.args))})"
            return self.variable(call, body.dtype, vector=True)
        if combiner == "add" and body.op == "mul" and body.dtype != BOOL:
            return apply("fma", *body.args, accumulator)
        return apply(combiner, accumulator, body)

    def dot_adder(self, dot: Scalar) -> str:
        total, word = self.type_of(dot), self.vector_type(INT32)
        lines = [
            f"INLINE {total} add_{dot.op}_{total}({total} sum, {word} a, {word} b) {{",
            f"#ifdef ADD_{dot.op}\n    ADD_{dot.op}(sum, a, b);\n#else\n    sum += {self.helper(dot)}(a, b);\n#endif",
            "    return sum;\n}",
        ]
        self.helpers["\n".join(lines)] = None
        return f"add_{dot.op}_{total}"

    def start_state(self, loop: Scalar, first: Scalar) -> Scalar:
        state = self.variable(self.code.name("state"), first.dtype, vector=self.is_vector(loop))
        self.code.line(f"{self.type_of(state)} {state.data};")
        self.assign(state, first)
        return state

    def stop_if(self, stop: Scalar, updates: dict[Scalar, Scalar]) -> dict[Scalar, Scalar]:
        """The lanes go on together until all have stopped; those that have keep their state."""
        if not self.is_vector(stop):
            return super().stop_if(stop, updates)
        in_use = self.lanes if self.active is None else self.integer(self.active)
        self.code.line(f"if (all_{self.type_of(stop)}({self.value(stop)}, {in_use})) break;")
        return {old: select(stop, old, new) for old, new in updates.items()}

    def reduction(self, node: Scalar) -> str:
        # The C compiler moves plain operations out of a loop, but not another loop.
        for part in invariants(node):
            if any(each.bound_axes for each in walk([part])):
                self.value(part)
        return self.for_block(node, Block())("").data

    def for_block(self, node: Scalar, block: Block) -> Callable[[str], Scalar]:
        """As `accumulate`, but with the lanes along the reduction's own axis if the nest says so."""
        along = [axis for axis in node.data[1] if axis.name == self.lane_reduction]
        if along and self.lane not in node.axes and self.lane not in self.names:
            return self.along_lanes(node, along[0], block)
        return self.accumulate(node, block)

    def accumulate(self, node: Scalar, block: Block, *, vector: bool | None = None) -> Callable[[str], Scalar]:
        """Print a reduction for every point of `block`; gives the result at a subscript."""
        node = _by_digits(node)
        (combiner, axes), (body,) = node.data, node.args
        vector = self.is_vector(node) if vector is None else vector
        steps = product(axis.extent for axis in axes)
        chunked = combiner == "add" and is_long_sum(node.dtype, steps)
        # A product's totals stay narrow: they are as many as the registers, and two levels already beat BLAS.
        narrow = block.row is not None and self.lane_reduction is None
        wide = Scalar("reduce", FLOAT64, node.args, node.data) if chunked and not narrow else node
        total = self.start("total" if chunked else "acc", wide, block, vector=vector)
        with ExitStack() as loops:
            self.hoist_divisions(node, block)
            for axis in axes[:-1]:
                loops.enter_context(self.loop(axis, axis.extent))
            inner, (length, body) = axes[-1], self.shortened(node)
            pointers = self.hoist_pointers(body, inner, block)
            chunk = loop_over(f"({inner.name} chunk)", ceil_div(inner.extent, CHUNK_STEPS)) if chunked else 0
            loops.enter_context(self.loop(chunk, ceil_div(inner.extent, CHUNK_STEPS)))
            running = self.start("acc", node, block, vector=vector) if chunked else total
            stop = minimum(length, CHUNK_STEPS * chunk + CHUNK_STEPS) if chunked else length
            within = [part for part in walk([body], lambda part: not part.bound_axes) if part.op == "reduce"]
            prefetch = self.prefetch if block.row and not within else None
            if prefetch and body.op in DOTS and self.lanes <= 8 and not is_nonnegative(inner.extent - _LONG_BURST):
                # Without VNNI a step has twice the instructions, and the core can issue no more beside them.
                self.code.line(f"{prefetch[0]} = prefetch_run({prefetch[0]}, {prefetch[1]} * ({self.integer(stop)}));")
                prefetch = None
            with self.loop(inner, stop, CHUNK_STEPS * chunk, hint="ROLLED " if block.row else ""):
                nested = {part: self.accumulate(part, block) for part in within if block.row and part not in self.names}
                if prefetch:
                    self.code.line(f"PREFETCH({prefetch[0]}), {prefetch[0]} += {prefetch[1]};")
                if vector and not within and isinstance(block.rows, int) and isinstance(block.vectors, int):
                    self.read_ahead(self.lanes * block.rows * block.vectors)
                with self.points(block) as at:
                    self.names.update({part: result(at).data for part, result in nested.items()})
                    for load, (pointer, offset) in pointers.items():
                        self.names[load] = f"{pointer}[{self.names[_ROW]}][{self.integer(offset)}]"
                    self.assign(running(at), self.combined(combiner, running(at), body))
            if chunked:
                with self.points(block, indexed=False) as at:
                    self.assign(total(at), total(at) + running(at).cast(wide.dtype))
        if wide is node:
            return total
        result = self.start("sum", node, block, vector=vector)
        with self.points(block, indexed=False) as at:
            self.assign(result(at), total(at).cast(node.dtype))
        return result

    def shortened(self, node: Scalar) -> tuple[Int, Scalar]:
        """Where the innermost loop may stop because all later terms are left out, and the term until then."""
        (combiner, (*_, inner)), (body,) = node.data, node.args
        if body.op == "select" and body.args[2] is const(identity_of(combiner, node.dtype), node.dtype):
            condition, term = body.args[:2]
            left, right = (side.integer for side in condition.args) if condition.op == "lt" else (None, None)
            if left is not None and right is not None and self.names.keys() >= axes_of(stop := right - left + inner):
                term = rewrite(term, lambda part: TRUE if part is condition else simplify_node(part))
                return minimum(stop, inner.extent), term
        return inner.extent, body

    def row_table(self, kind: str, wish: str, block: Block, entry: Callable[[], str]) -> str:
        name = self.code.name(wish)
        self.code.line(f"{kind}{name}[{block.rows}];")
        with self.points(Block(block.row, block.first_row, block.rows)) as at:
            self.code.line(f"{name}{at} = {entry()};")
        return name

    def call(self, call: Call) -> str:
        return f"{self.names[call]}[{self.names[_ROW]}]" if call in self.names else super().call(call)

    def hoist_divisions(self, node: Scalar, block: Block) -> None:
        """Split each collapsed row into its digits once. The C compiler will not move a division out of a loop."""
        for call in index_calls(walk([node])):
            if (
                call not in self.names
                and block.row in call.axes
                and all(axis is block.row or axis in self.names for axis in call.axes)
            ):
                self.names[call] = self.row_table("i64 ", "digit", block, partial(self.call, call))

    def hoist_pointers(self, body: Scalar, inner: Axis, block: Block) -> dict[Scalar, tuple[str, Int]]:
        """Find where each row starts before the innermost loop. A row in the padding reads from a run of zeros."""
        pointers = {}
        for load in loads(body) if block.row else ():
            step = stride(load.index[0], inner)
            known = all(axis in (block.row, inner) or axis in self.names for axis in load.axes)
            if (
                not known
                or step is None
                or block.row not in load.axes
                or inner in load.guard.axes
                or load.dtype == BOOL
            ):
                continue
            kind, zeros, length = c_type(load.dtype), None, step * inner.extent
            if load.guard is not TRUE:
                if not isinstance(length, int) or not 0 < length <= _MOST_ZEROS:
                    continue
                zeros = self.code.name("zeros")
                self.code.line(f"static {kind} {zeros}[{length}];")
            entry = partial(self.row_start, load, inner, zeros)
            pointers[load] = self.row_table(f"const {kind} *", f"{load.data.name}_row", block, entry), step * inner
        return pointers

    def row_start(self, load: Scalar, inner: Axis, zeros: str | None) -> str:
        start = f"{self.names[load.data]} + {self.address(substitute(load.index[0], {inner: 0}))}"
        chosen = f"{self.value(load.guard)} ? {start} : {zeros}" if zeros else start
        return f"settled({chosen})"

    def along_lanes(self, node: Scalar, axis: Axis, rows: Block) -> Callable[[str], Scalar]:
        """For each of the rows: whole groups of vectors, then the rest under a mask, then across the lanes."""
        (combiner, axes), (body,) = node.data, node.args
        others = tuple(each for each in axes if each is not axis)
        identity = const(identity_of(combiner, node.dtype), node.dtype)
        width = self.lanes * self.accumulators
        groups, rest = axis.extent // width, axis.extent % width
        result = self.start("lanes", node, rows, vector=True)

        def take_in(term: Scalar, steps: Axis, vectors: Block) -> None:
            part = Scalar("reduce", node.dtype, (term,), (combiner, (*others, steps)))
            running = self.accumulate(part, replace(rows, vector=vectors.vector, vectors=vectors.vectors), vector=True)
            with self.points(rows, indexed=False) as row, self.points(vectors) as at:
                self.assign(result(row), apply(combiner, result(row), running(row + at)))

        if groups != 0:
            group, vector = Axis(f"({axis.name} group)", groups), loop_over("(v)", self.accumulators)
            whole = substitute(body, {axis: width * group + self.lanes * vector + self.lane})
            take_in(whole, group, Block(vector=vector, vectors=self.accumulators))
        if rest != 0:
            vector = Axis(f"({axis.name} vector)", ceil_div(rest, self.lanes))
            start = width * groups + self.lanes * vector
            self.active = axis.extent - start
            in_use = as_scalar(self.lane).cast(INT32) < as_scalar(minimum(self.active, self.lanes)).cast(INT32)
            take_in(select(in_use, substitute(body, {axis: start + self.lane}), identity), vector, Block())
            self.active = None
        reduced = self.declare_block("reduced", node, rows, vector=False)
        with self.points(rows, indexed=False) as row:
            lanes, half = result(row), self.lanes
            while half := half // 2:
                order = ", ".join(str(lane ^ half) for lane in range(self.lanes))
                swapped = f"__builtin_shufflevector({lanes.data}, {lanes.data}, {order})"
                self.assign(lanes, apply(combiner, lanes, self.variable(swapped, node.dtype, vector=True)))
            self.code.line(f"{reduced(row).data} = {lanes.data}[0]{' != 0' * (node.dtype == BOOL)};")
        return reduced
