"""Scalar operations as ONNX's elementwise operators."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from workbench.frontends.onnx.export.writer import NoForm, Wire, Writer, element_type
from workbench.ir import DType, Scalar
from workbench.ir.primitives import PRIMITIVES
from workbench.ir.scalar import apply, const, rewrite, select, walk
from workbench.ir.types import BOOL, FLOAT32, INT32, is_float, is_integer
from workbench.ops.elementwise import fill_in, placeholder

_SAME_NAME = "add sub mul div pow min max neg abs floor ceil round sqrt exp erf tanh log"
_TRIGONOMETRY = "sin cos tan asin acos atan sinh cosh asinh acosh atanh"
_LOGIC = ("and", "or", "xor", "not")
_OPERATORS = {
    **{name: name.capitalize() for name in [*_SAME_NAME.split(), *_TRIGONOMETRY.split(), *_LOGIC]},
    "lt": "Less",
    "le": "LessOrEqual",
    "eq": "Equal",
    "select": "Where",
    "mod": "Mod",
    "rem": "Mod",
    "shl": "BitShift",
    "shr": "BitShift",
}
_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "rem": {"fmod": 1},
    "shl": {"direction": "LEFT"},
    "shr": {"direction": "RIGHT"},
}


def _log1p(x: Scalar) -> Scalar:
    """Dividing by what was really added cancels the rounding of 1 + x."""
    whole = 1.0 + x
    return select(whole.eq(1.0) | x.eq(math.inf), x, apply("log", whole) * (x / (whole - 1.0)))


def _expm1(x: Scalar) -> Scalar:
    grown = apply("exp", x)
    return select(abs(x) < 0.5, apply("tanh", 0.5 * x) * (grown + 1.0), grown - 1.0)


def _is_negative(x: Scalar) -> Scalar:
    return (x < 0.0) | (1.0 / x < 0.0)  # the second is for -0.0


def _atan2(y: Scalar, x: Scalar) -> Scalar:
    slope = select(y.eq(0.0) & x.eq(0.0), 0.0, select(abs(y).eq(abs(x)), 1.0, abs(y / x)))
    angle = select(_is_negative(x), math.pi - apply("atan", slope), apply("atan", slope))
    return select(_is_negative(y), -angle, angle)


def _hypot(x: Scalar, y: Scalar) -> Scalar:
    large, small = apply("max", abs(x), abs(y)), apply("min", abs(x), abs(y))
    ratio = select(large.eq(small), 1.0, small / large)
    return select(abs(x).eq(math.inf) | abs(y).eq(math.inf), math.inf, large * apply("sqrt", 1.0 + ratio * ratio))


def _float_mod(a: Scalar, b: Scalar) -> Scalar:
    rest = apply("rem", a, b)
    return select(rest.ne(0.0) & ((rest < 0.0) ^ (b < 0.0)), rest + b, rest)


def _floor_divide(a: Scalar, b: Scalar) -> Scalar:
    if not is_float(a.dtype):
        return (a - a % b) / b
    rest = apply("rem", a, b)
    whole = apply("round", (a - rest) / b)
    return select(b.eq(0.0), a / b, select(rest.ne(0.0) & ((rest < 0.0) ^ (b < 0.0)), whole - 1.0, whole))


def _signed_shift(op: str, x: Scalar, count: Scalar) -> Scalar:
    """BitShift takes only unsigned integers. To the right, a negative one is the complement of its complement's."""
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    sign = select(x < 0, const(-1, x.dtype), 0) if op == "shr" else const(0, x.dtype)
    shifted = apply(op, (x ^ sign).cast(unsigned), count.cast(unsigned)).cast(x.dtype)
    return select((count >= 0) & (count < 8 * x.dtype.itemsize), shifted, 0) ^ sign


_FORMULAS: dict[str, Callable[..., Scalar]] = {
    "fma": lambda a, b, c: a * b + c,
    "ne": lambda a, b: ~a.eq(b),
    "log2": lambda x: apply("log", x) / math.log(2),
    "log10": lambda x: apply("log", x) / math.log(10),
    "exp_to_one": lambda x: apply("exp", x),
    "one_plus_erf": lambda x: 1 + apply("erf", x),
    "one_plus_tanh": lambda x: 1 + apply("tanh", x),
    "exp2": lambda x: apply("pow", 2.0, x),
    "cbrt": lambda x: select(x < 0.0, -apply("pow", -x, 1 / 3), apply("pow", abs(x), 1 / 3)),
    "log1p": _log1p,
    "expm1": _expm1,
    "atan2": _atan2,
    "hypot": _hypot,
    "floordiv": _floor_divide,
}


def arithmetic_type(dtype: DType) -> DType:
    """Runtimes compute on few of the types narrower than 32 bits, and on float16 only among the floats."""
    if dtype.itemsize >= 4 or dtype == np.float16:
        return dtype
    return FLOAT32 if is_float(dtype) else INT32


def _formula(op: str, operands: list[Scalar]) -> Scalar | None:
    """An operation in terms of others, if ONNX lacks it for these types."""
    dtype, last = operands[-1].dtype, operands[-1]
    if dtype == BOOL and op == "select":
        return (operands[0] & operands[1]) | (~operands[0] & last)
    if (wide := arithmetic_type(dtype)) != dtype and not (dtype == BOOL and op in (*_LOGIC, "eq", "ne")):
        kept = int(op == "select")
        result = apply(op, *operands[:kept], *(each.cast(wide) for each in operands[kept:]))
        return result if PRIMITIVES[op].compares else result.cast(dtype)
    if op in _FORMULAS:
        return _FORMULAS[op](*operands)
    if op == "mod" and is_float(dtype):
        return _float_mod(*operands)
    if op in ("shl", "shr") and dtype.kind == "i":
        return _signed_shift(op, *operands)
    if op in ("floor", "ceil", "round") and is_integer(dtype):
        return last
    return 0 - last if op == "neg" and dtype.kind == "u" else None


@cache
def _spelling(op: str, dtypes: tuple[DType, ...]) -> Scalar | None:
    formula = _formula(op, [placeholder(position, dtype) for position, dtype in enumerate(dtypes)])
    return None if formula is None else in_onnx_terms(formula)


def in_onnx_terms(root: Scalar) -> Scalar:
    """The same value, with only primitives that `elementwise` can write."""

    def rule(node: Scalar) -> Scalar:
        spelling = _spelling(node.op, tuple(arg.dtype for arg in node.args)) if node.op in PRIMITIVES else None
        return node if spelling is None else fill_in(spelling, node.args)

    return rewrite(root, rule)


def _is_nonzero(node: Scalar) -> bool:
    return node.op == "const" and bool(node.constant)


def _guarded_division(writer: Writer, op: str, value: Wire, divisor: Wire) -> Wire:
    """A zero divisor gives 0 here, and an error or a crash in other runtimes. So they divide by 1 instead."""
    is_zero = writer.cast(writer.op("Equal", divisor, writer.literal(0, divisor.dtype), dtype=BOOL), divisor.dtype)
    result = writer.op(_OPERATORS[op], value, writer.op("Add", divisor, is_zero), **_ATTRIBUTES.get(op, {}))
    return writer.op("Sub", result, writer.op("Mul", result, is_zero)) if op == "div" else result


def elementwise(writer: Writer, node: Scalar, operands: Sequence[Wire]) -> Wire:
    """One node of a body, on operands that broadcast."""
    if node.op == "const":
        return writer.literal(node.constant, node.dtype)
    if node.op == "cast" or (node.op == "bitcast" and is_integer(node.dtype) and is_integer(node.args[0].dtype)):
        return writer.cast(operands[0], node.dtype)
    if node.op == "bitcast":
        writer.needs_opset(26)
        return writer.op("BitCast", operands[0], dtype=node.dtype, to=element_type(node.dtype))
    if node.op not in _OPERATORS:
        raise NoForm(f"it uses {node.op}")
    if node.op == "max" and is_float(node.dtype) and node.args[1] is const(0, node.dtype):
        return writer.op("Relu", operands[0])
    if node.op in ("div", "mod", "rem") and is_integer(node.dtype) and not _is_nonzero(node.args[1]):
        return _guarded_division(writer, node.op, *operands)
    bitwise = "Bitwise" * (node.op in _LOGIC and node.dtype != BOOL)
    return writer.op(bitwise + _OPERATORS[node.op], *operands, dtype=node.dtype, **_ATTRIBUTES.get(node.op, {}))


def _sigmoid_operand(node: Scalar) -> Scalar | None:
    if node.op != "div" or node.args[1].op != "add" or (power := node.args[1].args[1]).op != "exp":
        return None
    negated = power.args[0]
    return negated.args[0] if negated.op == "neg" and node is 1.0 / (1.0 + power) else None


def formula(writer: Writer, root: Scalar, operands: Sequence[Wire]) -> Wire:
    """A formula over placeholders. The result has the shape that the operands it really uses broadcast to."""
    wires = {placeholder(position, wire.dtype): wire for position, wire in enumerate(operands)}
    root = in_onnx_terms(root)
    for node in walk([root], lambda node: node not in wires):
        if node.op == "index" and not node.axes:
            wires[node] = writer.size(node.data)
        elif (x := _sigmoid_operand(node)) is not None:
            wires[node] = writer.op("Sigmoid", wires[x])
        elif node not in wires:
            wires[node] = elementwise(writer, node, [wires[arg] for arg in node.args])
    return wires[root]
