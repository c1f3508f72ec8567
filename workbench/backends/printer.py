"""Printing scalar bodies as C statements, one operation a line. Targets add vectors or threads by subclassing.

Each statement rounds on its own, as NumPy does: only `fma` is written as one expression, for the compiler to fuse.
"""

from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from workbench.backends.code import Code
from workbench.backends.functions import definition_of
from workbench.backends.narrow import storage_type
from workbench.errors import CompileError
from workbench.ir import Axis, DType, Int, Scalar
from workbench.ir.integers import Call, is_nonnegative, render
from workbench.ir.primitives import PRIMITIVES
from workbench.ir.scalar import FALSE, TRUE, invariants, loop_parts, rewrite, walk
from workbench.ir.simplify import simplify
from workbench.ir.types import BOOL, FLOAT32, INT64, is_float, is_narrow, short_name

# `and`, `or`, `xor` and `not` are keywords in C++, and so in CUDA.
_RESULT_NAMES = {"and": "both", "or": "either", "xor": "differ", "not": "inverse", "select": "chosen"}
_LIBRARY_NAMES = {"round": "rint", "rem": "fmod"}


def c_type(dtype: DType) -> str:
    if is_narrow(dtype):
        return c_type(storage_type(dtype))
    if dtype.kind not in "biuf" or (dtype.kind == "f" and dtype.itemsize not in (4, 8)):
        raise CompileError(f"generated code does not support {dtype} values; the reference target does")
    return "flag" if dtype == BOOL else short_name(dtype)


def literal(value: Any, dtype: DType) -> str:
    if is_narrow(dtype):
        return hex(np.asarray(value, dtype).view(storage_type(dtype)).item())
    if not is_float(dtype):
        number = int(value)
        if dtype.itemsize < 8 and abs(number) < 1 << 31:
            return f"({number})" if number < 0 else str(number)
        return (
            f"({c_type(dtype)}){number}"
            if abs(number) < 1 << 63 and number >= 0
            else f"({c_type(dtype)}){number % (1 << 64):#x}u"
        )
    suffix = "f" if dtype == FLOAT32 else ""
    if np.isnan(value):
        return f'__builtin_nan{suffix}("")'
    text = f"__builtin_inf{suffix}()" if np.isinf(value) else f"{abs(value)!s}{suffix}"
    return f"(-{text})" if np.signbit(value) else text


class ScalarPrinter:
    """`names` holds the C text of each axis, symbol, buffer and computed node that is in scope."""

    index_type = "i64"

    def __init__(self, code: Code, helpers: dict[str, None]) -> None:
        self.code = code
        self.helpers = helpers  # definitions that must come before the code, in order
        self.names: ChainMap[object, str] = ChainMap()
        self._derived: dict[str, str] = {}  # functions of the sizes alone, which head the function under these names

    @contextmanager
    def block(self, head: str = "", tail: str = "") -> Iterator[None]:
        outermost = len(self.names.maps) == 1
        with self.code.block(head, tail):
            self.names = self.names.new_child()
            top = len(self.code.lines)
            yield
            self.names = self.names.parents
            if outermost:
                derived = (f"    const {self.index_type} {name} = {text};" for text, name in self._derived.items())
                self.code.lines[top:top] = derived
                self._derived = {}

    @contextmanager
    def loop(
        self, axis: Int, stop: Int | str, start: Int | str = 0, *, unroll: bool = False, hint: str = ""
    ) -> Iterator[None]:
        """A loop over `axis`, unless that is a constant because there is nothing to loop over."""
        if not isinstance(axis, Axis):
            yield
            return
        name = self.code.name(axis.name)
        start, stop = (limit if isinstance(limit, str) else self.integer(limit) for limit in (start, stop))
        head = f"for ({self.index_type} {name} = {start}; {name} < {stop}; {name}++)"
        with self.block(f"{'UNROLL ' if unroll else hint}{head}"):
            self.names[axis] = name
            yield
        self.code.release(name)

    def declare(self, wish: str, type_name: str, text: str) -> str:
        name = self.code.name(wish)
        self.code.line(f"const {type_name} {name} = {text};")
        return name

    def define(self, axis: Int, value: Int | str) -> None:
        if isinstance(axis, Axis):
            text = value if isinstance(value, str) else self.integer(value)
            self.names[axis] = self.declare(axis.name, self.index_type, text)

    def integer(self, value: Int) -> str:
        return render(value, self.names.__getitem__, self.call)

    def call(self, call: Call) -> str:
        kind = f"floor_{call.kind}" if call.kind in ("div", "mod") and not is_nonnegative(call.left) else call.kind
        text = f"index_{kind}({self.integer(call.left)}, {self.integer(call.right)})"
        if call.axes or len(self.names.maps) == 1:
            return text
        stem = "_".join(sorted(self.names[symbol] for symbol in call.symbols))
        return self._derived.setdefault(text, f"{stem}__{len(self._derived) + 1}")

    def type_of(self, node: Scalar) -> str:
        return c_type(node.dtype)

    def descends(self, node: Scalar) -> bool:
        """Whether a node's operands are computed before it, rather than by it."""
        return node not in self.names and node.op not in ("reduce", "loop", "load")

    def value(self, root: Scalar) -> str:
        """Print what `root` needs, and give its name or literal."""
        for node in walk([root], self.descends):
            if node not in self.names:
                self.names[node] = self.compute(node)
        return self.names[root]

    def compute(self, node: Scalar) -> str:
        if node.op == "const":
            return literal(node.constant, node.dtype)
        if node.op == "index":
            return f"({text})" if " " in (text := self.integer(node.data)) or text[0] == "-" else text
        if node.op == "reduce":
            return self.reduction(node)
        if node.op == "checked":
            return self.checked(node)
        if node.op == "loop":
            return self.iteration(node)
        return self.declare(self.wish(node), self.type_of(node), self.expression(node))

    @staticmethod
    def wish(node: Scalar) -> str:
        return f"{node.data.name}_value" if node.op == "load" else _RESULT_NAMES.get(node.op, node.op)

    def reduction(self, node: Scalar) -> str:
        raise NotImplementedError

    def iteration(self, node: Scalar) -> str:
        """Print a loop, and enter the name of each of its items."""
        stop, parts = loop_parts(node)
        for part in invariants(node):
            self.value(part)
        state = {carried: self.start_state(node, first) for carried, first, _ in parts}
        for place, each in enumerate(state.values()):
            self.names[Scalar("item", each.dtype, (node,), place)] = each.data
        stop, *following = (rewrite(root, lambda p: state.get(p, p)) for root in (stop, *(p[2] for p in parts)))
        with self.loop(node.data, node.data.extent):
            updates = self.stop_if(stop, dict(zip(state.values(), following, strict=True)))
            # All are computed before any is assigned, since each may read the others.
            ready = {
                old: self.declare("next", self.type_of(old), self.value_for(old, new)) for old, new in updates.items()
            }
            for old, name in ready.items():
                self.code.line(f"{old.data} = {name};")
        return ""

    def start_state(self, loop: Scalar, first: Scalar) -> Scalar:
        """Declare a variable that `loop` carries; gives the node that stands for it."""
        raise NotImplementedError

    def stop_if(self, stop: Scalar, updates: dict[Scalar, Scalar]) -> dict[Scalar, Scalar]:
        """Print the way out of a loop; gives each variable's next value if it is not taken."""
        if stop is not FALSE:
            self.code.line(f"if ({self.value(stop)}) break;")
        return updates

    def value_for(self, variable: Scalar, value: Scalar) -> str:
        """The text of `value`, fit to be assigned to `variable`."""
        return self.value(value)

    def check(self, node: Scalar) -> tuple[str, str, str]:
        """The name of a checked index, the condition under which it is out of range, and what reports that."""
        guard, position, extent = *map(self.value, node.args), self.integer(node.data)
        name = self.declare("checked", "i64", f"{position} < 0 ? {position} + {extent} : {position}")
        outside = f"{'' if node.guard is TRUE else f'{guard} && '}(u64){name} >= (u64)({extent})"
        return name, outside, f"FAIL({position}, {extent})"

    def checked(self, node: Scalar) -> str:
        name, outside, failure = self.check(node)
        self.code.line(f"if ({outside}) {failure};")
        return name

    def address(self, position: Scalar) -> str:
        return self.value(position) if position.integer is None else self.integer(position.integer)

    def element(self, load: Scalar) -> str:
        text = f"{self.names[load.data]}[{self.address(load.index[0])}]"
        text = f"{text} != 0" if load.dtype == BOOL else text
        return text if load.guard is TRUE else f"{self.value(load.guard)} ? {text} : 0"

    def expression(self, node: Scalar) -> str:
        if node.op == "load":
            return self.element(node)
        operands = [self.value(arg) for arg in node.args]
        return f"{helper}({', '.join(operands)})" if (helper := self.helper(node)) else self.operation(node, operands)

    def operation(self, node: Scalar, operands: list[str]) -> str:
        op, dtype, first = node.op.removeprefix("raw_"), node.dtype, operands[0]
        if op == "cast":
            # Through int64, an out-of-range float wraps as it does in NumPy, where C would leave it undefined.
            wraps = is_float(node.args[0].dtype) and dtype.kind in "iu" and dtype.itemsize < 8 and dtype.name != "int32"
            return f"{first} != 0" if dtype == BOOL else f"({c_type(dtype)}){f'({c_type(INT64)})' * wraps}{first}"
        if op == "bitcast":
            return f"BITCAST({c_type(dtype)}, {c_type(node.args[0].dtype)}, {first})"
        if op == "select":
            return "{} ? {} : {}".format(*operands)
        if op in ("div", "rem", "pow") and not is_float(dtype):
            return f"index_{'signed' if dtype.kind == 'i' else 'unsigned'}_{op}({', '.join(operands)})"
        if (text := infix(node, operands)) is not None:
            return text
        return f"{self.library(_LIBRARY_NAMES.get(op, op) + 'f' * (dtype == FLOAT32))}({', '.join(operands)})"

    def library(self, name: str) -> str:
        return f"__builtin_{name}"

    def definition(self, node: Scalar) -> Callable[..., Scalar] | None:
        return definition_of(node)

    def helper(self, node: Scalar) -> str | None:
        """The name of a function that computes this primitive from simpler ones, if it needs one."""
        if (definition := self.definition(node)) is None:
            return None
        printer, parameters = self.for_helper(node)
        types = dict.fromkeys(
            each for each in (node.args[-1].dtype, node.dtype) if is_narrow(each) or node.op == "cast"
        )
        name = "_".join([node.op, *map(short_name, types), self.type_of(node)])
        declared = [f"{printer.type_of(each)} {printer.code.name(each.data)}" for each in parameters]
        with printer.block(f"INLINE {self.type_of(node)} {name}({', '.join(declared)})"):
            printer.names.update({each: each.data for each in parameters})
            printer.code.line(f"return {printer.value(simplify(definition(*parameters)))};")
        self.helpers[str(printer.code)] = None
        return name

    def for_helper(self, node: Scalar) -> tuple["ScalarPrinter", list[Scalar]]:
        parameters = [Scalar("variable", arg.dtype, data=name) for arg, name in zip(node.args, "xyz", strict=False)]
        return ScalarPrinter(Code(), self.helpers), parameters


def infix(node: Scalar, operands: list[str]) -> str | None:
    """The operations that C spells the same for scalars and vectors."""
    op = node.op.removeprefix("raw_")
    if op == "fma":
        return "{} * {} + {}".format(*operands)
    if op in ("neg", "not"):
        return f"{'-' if op == 'neg' else '!' if node.dtype == BOOL else '~'}{operands[0]}"
    if op in PRIMITIVES and PRIMITIVES[op].infix and (op != "div" or is_float(node.dtype)):
        return f"{operands[0]} {PRIMITIVES[op].infix} {operands[1]}"
    return None
