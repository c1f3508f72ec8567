"""Scalar bodies as CUDA, for one thread: its arithmetic, its vectors in memory, its loops and its reductions."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

from workbench.analysis.gpu.access import collapsed, is_pack, lanes_of
from workbench.analysis.work import CHUNK_STEPS, is_long_sum
from workbench.backends.code import Code
from workbench.backends.printer import ScalarPrinter, c_type
from workbench.ir import Axis, Int, Scalar, Store
from workbench.ir.integers import ceil_div, minimum
from workbench.ir.kernel import loop_over
from workbench.ir.primitives import identity_of
from workbench.ir.scalar import TRUE, apply, const, invariants, loads, walk
from workbench.ir.simplify import substitute
from workbench.ir.types import BOOL, FLOAT32, FLOAT64, DType, is_float, is_half

# CUDA's are within 2 ulp, and faster than polynomials, since the hardware helps.
_FROM_THE_LIBRARY = frozenset(("exp", "erf", "tanh", "expm1", "log", "log1p"))
_WRAPPING = frozenset(("add", "sub", "mul", "neg", "fma", "shl", "raw_shl"))
_UNROLLED_TURNS, _LARGEST_BLOCK = 8, 1024

type Place = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True)
class Crew:
    """The threads that share a loop. `member` is 0 for a thread alone; `live` is false for one that has no point."""

    member: Int = 0
    live: str = ""

    @property
    def size(self) -> int:
        return self.member.extent if isinstance(self.member, Axis) else 1  # type: ignore[return-value]


ALONE = Crew()


class CudaPrinter(ScalarPrinter):
    """Indices have the type `idx`, of 32 bits wherever all of `indices` fit. `vector` bounds the length of a pack."""

    index_type = "idx"

    def __init__(self, code: Code, helpers: dict[str, None], vector: int = 1) -> None:
        super().__init__(code, helpers)
        self.vector, self.indices = vector, dict[Int, None]()

    # Arithmetic

    def integer(self, value: Int) -> str:
        self.indices[value] = None
        return super().integer(value)

    def compute(self, node: Scalar) -> str:
        if node.op == "const" and node.dtype in (FLOAT32, FLOAT64) and not math.isfinite(node.constant):
            bits = int.from_bytes(node.data, "little")  # NVRTC has no name for these
            return f"BITCAST({c_type(node.dtype)}, u{8 * node.dtype.itemsize}, {bits:#x}u /* {node.constant} */)"
        return f"(i64){super().compute(node)}" if node.op == "index" else super().compute(node)

    def library(self, name: str) -> str:
        return f"::{name}"

    def for_helper(self, node: Scalar) -> tuple[ScalarPrinter, list[Scalar]]:
        return CudaPrinter(Code(), self.helpers), super().for_helper(node)[1]

    def definition(self, node: Scalar) -> Callable[..., Scalar] | None:
        types = {node.dtype, node.args[-1].dtype}
        if node.op in ("select", "bitcast") or (node.op in _FROM_THE_LIBRARY and types == {FLOAT32}):
            return None
        if node.op == "cast" and FLOAT32 in types and any(map(is_half, types)):
            return None
        if node.op != "cast" and is_half(node.args[-1].dtype):
            return lambda *operands: apply(node.op, *(each.cast(FLOAT32) for each in operands)).cast(node.dtype)
        return super().definition(node)

    def operation(self, node: Scalar, operands: list[str]) -> str:
        op, dtype, first = node.op, node.dtype, operands[0]
        if op == "cast" and is_half(dtype):
            return f"(u16)gpu::pair<gpu::{dtype.name}>({first}, 0.0f)"
        if op == "cast" and is_half(half := node.args[0].dtype):
            return f"gpu::from_float16({first})" if half.name == "float16" else f"BITCAST(f32, u32, (u32){first} << 16)"
        if op == "fma" and is_float(dtype):
            return f"::fma{'f' * (dtype == FLOAT32)}({', '.join(operands)})"
        if op in _WRAPPING and dtype.kind in "iu":  # signed overflow is undefined, and NVRTC has no -fwrapv
            operands = [f"({'u64' if dtype.itemsize == 8 else 'u32'}){each}" for each in operands]
        return super().operation(node, operands)

    def checked(self, node: Scalar) -> str:
        """A thread that fails goes on with index 0, since others may wait for it."""
        name, outside, failure = self.check(node)
        return self.declare("safe", "i64", f"{outside} ? {failure} : {name}")

    def variable(self, wish: str, dtype: DType, first: str, shape: str = "") -> Scalar:
        name = self.code.name(wish)
        self.code.line(f"{c_type(dtype)} {name}{shape} = {first};")
        return self.named(name, dtype)

    def named(self, text: str, dtype: DType) -> Scalar:
        self.names[node := Scalar("variable", dtype, data=text)] = text
        return node

    def start_state(self, loop: Scalar, first: Scalar) -> Scalar:
        return self.variable("state", first.dtype, self.value(first))

    # Loops and packs

    def all_below(self, limits: Iterable[tuple[Int, Int]]) -> str:
        return " && ".join(f"{self.integer(each)} < {self.integer(limit)}" for each, limit in limits)

    def when(self, condition: str) -> AbstractContextManager[object]:
        return self.block(f"if ({condition})") if condition else nullcontext()

    @contextmanager
    def shared_loop(self, item: Int, count: Int, crew: Crew, start: Int = 0) -> Iterator[None]:
        """Each member takes every `crew.size`th item from `start` up to `count`."""
        turns = count // crew.size
        if not isinstance(item, Axis):
            with self.when(f"{self.integer(crew.member)} == 0" if crew.size > 1 else ""):
                yield
        elif start == 0 and count % crew.size == 0 and isinstance(turns, int) and turns <= _UNROLLED_TURNS:
            turn = loop_over("(turn)", turns) if crew.size > 1 else item
            with self.loop(turn, turns, unroll=True) if isinstance(turn, Axis) else self.block():
                if turn is not item:
                    self.define(item, crew.size * turn + crew.member)
                yield
        else:
            name, first, stop = self.code.name(item.name), self.integer(start + crew.member), self.integer(count)
            hint = "ROLLED" if crew.size > _LARGEST_BLOCK else "UNROLL_A_LITTLE"  # a grid has enough loads in flight
            with self.block(f"{hint} for (idx {name} = {first}; {name} < {stop}; {name} += {crew.size})"):
                self.names[item] = name
                yield
            self.code.release(name)

    def _outermost(self, roots: Iterable[Scalar]) -> list[Scalar]:
        """The loads, reductions and loops that are not within another, and are still to be printed."""
        nodes = walk(roots, self.descends)
        return [node for node in nodes if node not in self.names and (node.op == "load" or node.bound_axes)]

    def pack(self, load: Scalar, lane: Int) -> str:
        count = lanes_of(lane) if lane in load.axes else 1
        start = f"{self.names[load.data]} + ({self.address(substitute(load.index[0], {lane: 0}))})"
        return f"gpu::load<{count}>({start}{'' if load.guard is TRUE else f', {self.value(load.guard)}'})"

    def pack_type(self, dtype: DType, lane: Int) -> str:
        return f"gpu::Pack<{c_type(dtype)}, {lanes_of(lane)}>"

    @contextmanager
    def lanes(self, lane: Int, roots: Sequence[Scalar], packs: dict[Scalar, str] | None = None) -> Iterator[str]:
        """An unrolled loop over `lane`, before which `roots` load their packs. Gives the lane's text."""
        packs = dict(packs or {})
        for node in self._outermost(roots) if isinstance(lane, Axis) else ():
            if node in packs:
                continue
            if lane not in node.axes:
                self.value(node)
            elif node.op == "reduce":
                packs[node] = self.accumulate(node, lane)
            elif is_pack(node, lane):
                packs[node] = self.declare(f"{node.data.name}_pack", "auto", self.pack(node, lane))
        with self.loop(lane, lane.extent, unroll=True) if isinstance(lane, Axis) else nullcontext():
            for node, name in packs.items():
                element = f"{name}.at[{self.integer(lane) if lane in node.axes else 0}]"
                self.names[node] = f"({element} != 0)" if node.dtype == BOOL else element
            yield self.integer(lane)

    def write(self, stores: Sequence[Store], lane: Int = 0, packs: dict[Scalar, str] | None = None) -> None:
        whole = {
            store: self.code.name(f"{store.buffer.name}_pack")
            for store in stores
            if not store.combine and is_pack(store.buffer.load(store.index), lane)
        }
        for store, name in whole.items():
            self.code.line(f"{self.pack_type(store.buffer.dtype, lane)} {name};")
        with self.lanes(lane, [root for store in stores for root in store.roots], packs) as at:
            # All are computed first, since an output may have taken over the memory of an input.
            values = [
                self.value(
                    apply(store.combine, store.buffer.load(store.index), store.value) if store.combine else store.value
                )
                for store in stores
            ]
            for store, value in zip(stores, values, strict=True):
                if store in whole:
                    self.code.line(f"{whole[store]}.at[{at}] = {value};")
                else:
                    self.code.line(f"{self.names[store.buffer]}[{self.address(store.index[0])}] = {value};")
        for store, name in whole.items():
            start = self.address(substitute(store.index[0], {lane: 0}))
            self.code.line(f"gpu::store({self.names[store.buffer]} + ({start}), {name});")

    def pack_into(self, value: Scalar, lane: Int, pointer: str) -> None:
        name = self.code.name("pack")
        self.code.line(f"{self.pack_type(value.dtype, lane)} {name};")
        with self.lanes(lane, [value]) as at:
            self.code.line(f"{name}.at[{at}] = {self.value(value)};")
        self.code.line(f"gpu::store({pointer}, {name});")

    def write_in_turns(self, stores: Sequence[Store], lane: Int, turn: Int, place: Place) -> None:
        """`place` defines a turn's axes. All turns load before any stores, so that the loads overlap."""
        turns = turn.extent if isinstance(turn, Axis) else 1
        early = {
            node: self.code.name(f"{node.data.name}_packs")
            for node in self._outermost(root for store in stores for root in store.roots)
            if turns != 1 and node.op == "load" and len(loads(node)) == 1 and node.index[0].integer is not None
            if lane not in node.axes or is_pack(node, lane)
        }
        for load, name in early.items():
            self.code.line(f"{self.pack_type(load.dtype, lane if lane in load.axes else 0)} {name}[{turns}];")
        if early:
            with self.loop(turn, turns, unroll=True), place():
                for load, name in early.items():
                    self.code.line(f"{name}[{self.integer(turn)}] = {self.pack(load, lane)};")
        with self.loop(turn, turns, unroll=True), place():
            self.write(stores, lane, {load: f"{name}[{self.integer(turn)}]" for load, name in early.items()})

    # Reductions

    def reduction(self, node: Scalar) -> str:
        return f"{self.accumulate(node)}.at[0]"

    def _accumulators(self, wish: str, combiner: str, dtype: DType, lane: Int) -> str:
        name = self.code.name(wish)
        first = [self.value(const(identity_of(combiner, dtype), dtype))] * lanes_of(lane)
        self.code.line(f"{self.pack_type(dtype, lane)} {name} = {{{{{', '.join(first)}}}}};")
        return name

    def _combine(self, combiner: str, place: str, value: Scalar) -> None:
        self.names = self.names.new_child()  # what is computed from the old value must be forgotten
        old, fuses = self.named(place, value.dtype), combiner == "add" and value.op == "mul" and value.dtype != BOOL
        self.code.line(
            f"{place} = {self.value(apply('fma', *value.args, old) if fuses else apply(combiner, old, value))};"
        )
        self.names = self.names.parents

    def _copy(self, target: str, source: str, lane: Int, assignment: str) -> None:
        with self.lanes(lane, ()) as at:
            self.code.line(f"{target}.at[{at}] {assignment} {source}.at[{at}];")

    def accumulate(self, node: Scalar, lane: Int = 0, crew: Crew = ALONE) -> str:
        """Print a reduction for each `lane`, and give the name of the pack of results, which all of the crew get."""
        (combiner, axes), (body,) = node.data, node.args
        result = self._accumulators("acc", combiner, node.dtype, lane)
        # A thread alone nests its loops, which spares it the divisions.
        nested = axes[:-1] if crew is ALONE and isinstance(axes[-1].extent, int) else ()
        inner = collapsed(axes[len(nested) :], [body], 1 if isinstance(lane, Axis) else self.vector)
        body, steps = substitute(body, inner.digits), ceil_div(inner.count, crew.size)
        for axis in nested:
            steps = steps * axis.extent
        chunked = combiner == "add" and is_long_sum(node.dtype, steps)
        with self.when(crew.live):
            for part in invariants(node):
                if lane not in part.axes and any(each.bound_axes for each in walk([part])):
                    self.value(part)
            total = self._accumulators("total", combiner, FLOAT64, lane) if chunked else result
            with ExitStack() as loops:
                for axis in nested:
                    loops.enter_context(self.shared_loop(axis, axis.extent, ALONE))
                length = CHUNK_STEPS * crew.size
                chunk = loop_over(f"(chunk of {axes[-1].name})", ceil_div(inner.count, length)) if chunked else 0
                loops.enter_context(self.loop(chunk, ceil_div(inner.count, length)))
                running = self._accumulators("acc", combiner, node.dtype, lane) if chunked else result
                stop = minimum(inner.count, length * chunk + length) if chunked else inner.count
                with (
                    self.shared_loop(inner.item, stop, crew, length * chunk),
                    self.lanes(lane if isinstance(lane, Axis) else inner.lane, [body]),
                ):
                    self._combine(combiner, f"{running}.at[{self.integer(lane)}]", body)
                if chunked:
                    self._copy(total, running, lane, "+=")
            if chunked:
                self._copy(result, total, lane, "=")
        if crew.size > 1:
            with self.lanes(lane, ()) as at:
                self.call_with_combiner(f"{result}.at[{at}] = Team::combine({result}.at[{at}]", combiner, node.dtype)
        return result

    def call_with_combiner(self, call: str, combiner: str, dtype: DType) -> None:
        """Finish a call whose last argument is a function of two values."""
        with self.block(f"{call}, []({c_type(dtype)} left_, {c_type(dtype)} right_) INLINED", ");"):
            operands = (self.named(name, dtype) for name in ("left_", "right_"))
            self.code.line(f"return {self.value(apply(combiner, *operands))};")

    def combine_atomically(self, store: Store) -> None:
        dtype, value = store.buffer.dtype, self.value(store.value)
        place = f"{self.names[store.buffer]} + ({self.address(store.index[0])})"
        if store.combine == "add":
            kind = c_type(dtype) if is_float(dtype) else f"u{8 * dtype.itemsize}"
            self.code.line(f"gpu::add_atomically(({kind} *)({place}), ({kind}){value});")
        else:
            self.call_with_combiner(f"gpu::update({place}, ({c_type(dtype)}){value}", store.combine or "", dtype)
