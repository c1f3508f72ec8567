"""Arithmetic, comparison and logic."""

import operator
from functools import partial, reduce

import numpy as np

from workbench.frontends.onnx.operators.checks import one_of
from workbench.frontends.onnx.operators.precision import as_real, widened
from workbench.frontends.onnx.registry import lowers
from workbench.ir import Scalar
from workbench.ir.scalar import FALSE, apply, select
from workbench.ir.types import FLOAT32, FLOAT64, is_float
from workbench.ops import Tensor, pointwise, primitive, where

_PRIMITIVES = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Neg", "Abs", "Floor", "Ceil", "Round", "Sqrt")},
    **{name: name.lower() for name in ("Exp", "Expm1", "Log", "Log1p", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan")},
    **{name: name.lower() for name in ("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh", "And", "Or", "Xor", "Not")},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor", "Not")},
    "Less": "lt",
    "LessOrEqual": "le",
    "Equal": "eq",
}
for _name, _op in _PRIMITIVES.items():
    lowers(_name)(partial(primitive, _op))


def _fold(op: str, *operands: Tensor) -> Tensor:
    return pointwise(op, lambda *elements: reduce(partial(apply, op), elements), *operands)


for _name, _op in {"Min": "min", "Max": "max", "Sum": "add"}.items():
    lowers(_name)(partial(_fold, _op))

lowers("Greater")(operator.gt)
lowers("GreaterOrEqual")(operator.ge)
lowers("Where")(where)


@lowers("Identity")
def identity(x: Tensor, *, site: object) -> Tensor:
    """Asking for the site lets sequences and strings through too."""
    return x


@lowers("Mean")
@widened
def mean(*operands: Tensor) -> Tensor:
    return _fold("add", *operands) / len(operands)


@lowers("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return primitive("rem" if fmod else "mod", a, b)


@lowers("Pow")
@widened
def power(base: Tensor, exponent: Tensor | float) -> Tensor:
    def formula(x: Scalar, y: Scalar | float) -> Scalar:
        known = y if not isinstance(y, Scalar) else y.constant if y.op == "const" else None
        if known in (1, 2, 3, 4):
            return reduce(operator.mul, [x] * int(known))
        if not isinstance(y, Scalar):
            return apply("pow", x, y)
        common = x.dtype if x.dtype == y.dtype or not (is_float(x.dtype) or is_float(y.dtype)) else FLOAT64
        return apply("pow", x.cast(common), y.cast(common)).cast(x.dtype)

    return pointwise("pow", formula, base, exponent)


@lowers("Erf")
def erf(x: Tensor) -> Tensor:
    return primitive("erf", as_real(x)).cast(x.dtype)


@lowers("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1.0 / x


@lowers("Sign")
def sign(x: Tensor) -> Tensor:
    def formula(v: Scalar) -> Scalar:
        return select(v.ne(v), v, (v > 0).cast(v.dtype) - (v < 0).cast(v.dtype))

    return pointwise("sign", formula, x)


@lowers("BitShift")
def bit_shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    one_of("direction", direction, ("LEFT", "RIGHT"))
    return primitive("shl" if direction == "LEFT" else "shr", x, count)


@lowers("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return pointwise("isnan", lambda v: v.ne(v), x)


@lowers("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    def formula(v: Scalar) -> Scalar:
        wide = v if v.dtype == FLOAT64 else v.cast(FLOAT32)  # most 8-bit floats cannot hold the constant
        return (wide.eq(-np.inf) if detect_negative else FALSE) | (wide.eq(np.inf) if detect_positive else FALSE)

    return pointwise("isinf", formula, x)


@lowers("Clip", since=11)
def clip(x: Tensor, low: Tensor | float | None = None, high: Tensor | float | None = None) -> Tensor:
    limits = {op: limit for op, limit in (("max", low), ("min", high)) if limit is not None}

    def formula(value: Scalar, *given: Scalar) -> Scalar:
        for op, limit in zip(limits, given, strict=True):
            value = apply(op, value, limit)
        return value

    return pointwise("clip", formula, x, *limits.values())


_LARGEST = float(np.finfo(np.float32).max)


@lowers("Clip")
def clip_by_attributes(x: Tensor, *, min: float = -_LARGEST, max: float = _LARGEST) -> Tensor:
    return clip(x, min, max)
