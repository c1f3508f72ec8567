"""Arithmetic, logic, casts and activations."""

import operator
from functools import partial, reduce

import numpy as np
from onnx import helper

from workbench.frontends.onnx.registry import lowers
from workbench.ir import Scalar
from workbench.ir.scalar import apply, select
from workbench.ir.types import FLOAT64, is_float
from workbench.ops import Gelu, Tensor, pointwise, primitive, where

_PRIMITIVES = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Floor", "Ceil", "Round", "Sqrt")},
    **{name: name.lower() for name in ("Exp", "Log", "Erf", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan")},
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
def identity(x: Tensor) -> Tensor:
    return x


@lowers("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return primitive("rem" if fmod else "mod", a, b)


@lowers("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    def formula(x: Scalar, y: Scalar) -> Scalar:
        if y.op == "const" and y.constant in (1, 2, 3, 4):
            return reduce(operator.mul, [x] * int(y.constant))
        common = x.dtype if x.dtype == y.dtype or not (is_float(x.dtype) or is_float(y.dtype)) else FLOAT64
        return apply("pow", x.cast(common), y.cast(common)).cast(x.dtype)

    return pointwise("pow", formula, base, exponent)


@lowers("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1.0 / x


@lowers("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return pointwise("isnan", lambda v: v.ne(v), x)


@lowers("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.cast(helper.tensor_dtype_to_np_dtype(to))


@lowers("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.cast(like.dtype)


@lowers("Relu")
def relu(x: Tensor) -> Tensor:
    return pointwise("relu", lambda v: apply("max", v, 0), x)


@lowers("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return pointwise("leaky_relu", lambda v: select(v < 0, alpha * v, v), x)


@lowers("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return pointwise("sigmoid", lambda v: 1.0 / (1.0 + apply("exp", -v)), x)


@lowers("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return x.apply(Gelu(approximate == "tanh"))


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
