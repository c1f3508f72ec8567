"""Printing bodies whose value differs from lane to lane, with the compiler's vector types."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from workbench.analysis.addressing import repeating_lanes, stride
from workbench.backends.code import Code
from workbench.backends.cpu.shortcuts import shortcut_for
from workbench.backends.printer import ScalarPrinter, c_type, infix
from workbench.ir import Axis, DType, Int, Scalar, Store, integers
from workbench.ir.integers import is_within
from workbench.ir.scalar import TRUE, apply, as_scalar, select
from workbench.ir.simplify import substitute
from workbench.ir.types import BOOL, INT32, INT64, is_float

_BYTE: DType = np.dtype(np.uint8)


class VectorPrinter(ScalarPrinter):
    """A node is a vector if it depends on `lane`. `active` counts the lanes in use, if that may be fewer than all."""

    def __init__(self, code: Code, helpers: dict[str, None], lanes: int) -> None:
        super().__init__(code, helpers)
        self.lanes, self.lane = lanes, Axis("(lane)", lanes)
        self.active: Int | None = None
        self.streams: str | None = None  # the buffer whose whole vectors are written past the cache
        self.ahead: dict[str, float] = {}  # pointers to what is fetched early, and their bytes for each point computed

    def read_ahead(self, points: int) -> None:
        for pointer, rate in self.ahead.items():
            self.code.line(f"{pointer} = prefetch_run({pointer}, {math.ceil(rate * points)});")

    def is_vector(self, node: Scalar) -> bool:
        return self.lane in node.axes and self.lane not in self.names

    def vector_type(self, dtype: DType) -> str:
        self.helpers[f"DEFINE_FLAGS({self.lanes}, {', '.join(map(str, range(self.lanes)))})"] = None
        if dtype != BOOL:
            self.helpers[f"DEFINE_VECTOR({c_type(dtype)}, {self.lanes}, i{8 * dtype.itemsize})"] = None
        return f"{c_type(dtype)}x{self.lanes}"

    def type_of(self, node: Scalar) -> str:
        return self.vector_type(node.dtype) if self.is_vector(node) else c_type(node.dtype)

    def variable(self, text: str, dtype: DType, *, vector: bool) -> Scalar:
        """A node that stands for a C variable."""
        return Scalar("variable", dtype, (as_scalar(self.lane),) if vector else (), text)

    def vector(self, node: Scalar) -> str:
        text = self.value(node)
        return text if self.is_vector(node) else f"splat_{self.vector_type(node.dtype)}({text})"

    def descends(self, node: Scalar) -> bool:
        by_lane = node.op == "checked" and self.is_vector(node)
        return super().descends(node) and node.op != "variable" and not by_lane

    @contextmanager
    def each_lane(self, *, active_only: bool = True) -> Iterator[str]:
        """A scalar loop over the lanes, in which the vectors computed so far stand for their elements."""
        elements = {
            node: f"({text}[%s] != 0)" if node.dtype == BOOL else f"{text}[%s]"
            for node, text in self.names.items()
            if isinstance(node, Scalar) and self.is_vector(node) and node.op != "loop"
        }
        count = (
            self.lanes
            if self.active is None or not active_only
            else f"index_min({self.integer(self.active)}, {self.lanes})"
        )
        with self.loop(self.lane, count):
            self.names.update({node: text.replace("%s", self.names[self.lane]) for node, text in elements.items()})
            yield self.names[self.lane]

    def by_lane(self, node: Scalar, *, active_only: bool = True) -> str:
        name = self.code.name(f"{node.data.name}_lanes" if node.op == "load" else f"{node.op}_lanes")
        self.code.line(f"{self.type_of(node)} {name} = {{0}};")
        with self.each_lane(active_only=active_only) as lane:
            self.code.line(f"{name}[{lane}] = {'-' * (node.dtype == BOOL)}{self.value(node)};")
        return name

    def compute(self, node: Scalar) -> str:
        if node.op == "variable":
            by_lane = node.args and not self.is_vector(node)
            element = f"({node.data}[{self.names.get(self.lane)}]{' != 0' * (node.dtype == BOOL)})"
            return element if by_lane else node.data
        if node.op == "shortcut":
            return self.shortcut(node)
        if not self.is_vector(node) or node.op in ("reduce", "loop"):
            return super().compute(node)
        text = self.vector_load(node) if node.op == "load" else self.vector_operation(node)
        if text is None:
            return self.by_lane(node, active_only=node.op in ("load", "checked"))
        return self.declare(self.wish(node), self.type_of(node), text)

    def definition(self, node: Scalar) -> Callable[..., Scalar] | None:
        if (formula := shortcut_for(node)) is None:
            return super().definition(node)
        return lambda *operands: Scalar("shortcut", node.dtype, (*formula(*operands), *operands), node.op)

    def shortcut(self, node: Scalar) -> str:
        """The end of a helper. A lane's result never depends on what the other lanes hold."""
        holds, quick, *operands = node.args
        everywhere = self.value(holds)
        if self.is_vector(holds):
            everywhere = f"all_{self.type_of(holds)}({everywhere}, {self.lanes})"
        with self.block(f"if (__builtin_expect(!{everywhere}, 0))"):
            from_library = Scalar(f"raw_{node.data}", node.dtype, tuple(operands))
            self.code.line(f"return {self.value(select(holds, quick, from_library))};")
        return self.value(quick)

    def first_lane(self, position: Scalar) -> str:
        return self.address(substitute(position, {self.lane: 0}))

    def vector_load(self, load: Scalar) -> str | None:
        (position,) = load.index
        if stride(position, self.lane) != 1:
            return self.repeating_load(load) or self.strided_load(load)
        kind = self.vector_type(_BYTE if load.dtype == BOOL else load.dtype)
        start = f"{self.names[load.data]} + {self.first_lane(position)}"
        # Idle lanes may read whatever lies within the buffer, such as the padding of a packed panel.
        whole = self.active is None or (
            position.integer is not None and is_within(position.integer, load.data.shape[0])
        )
        active = "" if whole or self.active is None else self.integer(self.active)
        if self.is_vector(load.guard):
            mask = self.value(load.guard) + (f" & first_{self.vector_type(BOOL)}({active})" if active else "")
            text = f"load_where_{kind}({start}, {mask})"
        else:
            text = f"load_first_{kind}({start}, {active})" if active else f"load_{kind}({start})"
            if load.guard is not TRUE:
                text = f"({self.value(load.guard)} ? {text} : splat_{kind}(0))"
        return self.convert(f"{text} != 0", BOOL) if load.dtype == BOOL else text

    def repeating_load(self, load: Scalar) -> str | None:
        """One short load and a shuffle, if that will do."""
        position, order = load.index[0].integer, repeating_lanes(load.index[0], self.lane, self.lanes)
        if position is None or order is None or load.guard is not TRUE or load.dtype == BOOL:
            return None
        in_use = self.lanes if self.active is None else integers.minimum(self.active, self.lanes)
        first, last = (integers.substitute(position, {self.lane: lane}) for lane in (0, in_use - 1))
        start, kind = f"{self.names[load.data]} + {self.integer(first)}", self.vector_type(load.dtype)
        run = self.declare("run", kind, f"load_first_{kind}({start}, {self.integer(last - first + 1)})")
        return f"__builtin_shufflevector({run}, {run}, {', '.join(map(str, order))})"

    def strided_load(self, load: Scalar) -> str | None:
        """Idle lanes repeat the last in use. With no branches, the C compiler can share it or move it out of a loop."""
        (position,) = load.index
        step = None if position.integer is None else stride(position, self.lane)
        if step is None or load.guard is not TRUE or load.dtype == BOOL:
            return None
        start = self.declare(
            "first", f"{c_type(load.dtype)} *", f"{self.names[load.data]} + {self.first_lane(position)}"
        )
        last = None if self.active is None else self.declare("last", "i64", self.integer(self.active - 1))
        lanes = (f"index_min({lane}, {last})" if last and lane else lane for lane in range(self.lanes))
        elements = ", ".join(f"{start}[({self.integer(step)}) * {lane}]" for lane in lanes)
        return f"({self.vector_type(load.dtype)}){{{elements}}}"

    def convert(self, text: str, dtype: DType) -> str:
        return f"__builtin_convertvector({text}, {self.vector_type(dtype)})"

    def vector_operation(self, node: Scalar) -> str | None:
        if node.op == "index":
            if (step := stride(node, self.lane)) is None:
                return None
            ramp = self.convert(f"lanes_{self.vector_type(BOOL)}()", INT64)
            return f"{ramp} * (i64)({self.integer(step)}) + (i64)({self.first_lane(node)})"
        if node.op == "checked":
            return None
        operands = [self.vector(arg) for arg in node.args]
        source = node.args[-1].dtype
        if helper := self.helper(node):
            return f"{helper}({', '.join(operands)})"
        if node.op == "select":
            return f"select_{self.type_of(node)}({', '.join(operands)})"
        if node.op == "bitcast":
            return f"({self.type_of(node)}){operands[0]}"
        if node.op == "not":
            return f"~{operands[0]}"
        if node.op == "cast":
            if is_float(source) and node.dtype.kind in "iu" and node.dtype != INT32 and node.dtype.itemsize < 8:
                return self.convert(self.convert(operands[0], INT64), node.dtype)
            return self.convert(
                f"{operands[0]} != 0" if node.dtype == BOOL else "-" * (source == BOOL) + operands[0], node.dtype
            )
        text = infix(node, operands)
        return (
            self.convert(text, BOOL)
            if text and node.dtype == BOOL and source.itemsize != 4 and source != BOOL
            else text
        )

    def for_helper(self, node: Scalar) -> tuple[ScalarPrinter, list[Scalar]]:
        vector = self.is_vector(node)
        parameters = [
            self.variable(name, arg.dtype, vector=vector) for arg, name in zip(node.args, "xyz", strict=False)
        ]
        return VectorPrinter(Code(), self.helpers, self.lanes), parameters

    def write(self, store: Store) -> None:
        (position,) = store.index
        target = self.names[store.buffer]
        if not self.is_vector(position):
            value = store.value
            if store.combine:
                value = apply(store.combine, store.buffer.load(store.index), value)
            text = self.value(value)
            self.code.line(f"{target}[{self.address(position)}] = {text};")
        elif stride(position, self.lane) == 1:
            value = store.value.cast(_BYTE) if store.value.dtype == BOOL else store.value
            arguments = f"{target} + {self.first_lane(position)}, {self.vector(value)}"
            first, count = ("", "") if self.active is None else ("first_", f", {self.integer(self.active)}")
            verb = "stream" if self.streams == store.buffer.name and self.active is None else "store"
            self.code.line(f"{verb}_{first}{self.vector_type(value.dtype)}({arguments}{count});")
        else:
            if store.value.op != "load":
                self.value(store.value)
            with self.each_lane():
                self.write(store)
