"""NumPy's ufuncs as formulas of one element. Operands arrive in the types that NumPy's own loop would take."""

import math
from functools import partial

import numpy as np

from workbench.frontends.numpy.dispatch import Formula
from workbench.ir import Scalar
from workbench.ir.scalar import FALSE, TRUE, apply, const, select
from workbench.ir.types import BOOL, is_float

_MOST_FACTORS = 8  # a higher power, multiplied out, would lose more than a few units in the last place

_PRIMITIVE_OF = {
    "add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "floor_divide": "floordiv",
    "remainder": "mod", "fmod": "rem", "minimum": "min", "maximum": "max", "negative": "neg", "absolute": "abs",
    "fabs": "abs", "rint": "round", "less": "lt", "less_equal": "le", "equal": "eq", "not_equal": "ne",
    "bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "invert": "not", "left_shift": "shl",
    "right_shift": "shr", "arcsin": "asin", "arccos": "acos", "arctan": "atan", "arcsinh": "asinh",
    "arccosh": "acosh", "arctanh": "atanh", "arctan2": "atan2",
}  # fmt: skip
_SAME_NAME = "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh cbrt hypot erf"


def _truth(x: Scalar) -> Scalar:
    return x.cast(BOOL)


def _whole(op: str, x: Scalar) -> Scalar:
    return apply(op, x) if is_float(x.dtype) else x


def _is_negative(x: Scalar) -> Scalar:
    return x.bitcast(np.dtype(f"i{x.dtype.itemsize}")) < 0


def _sign(x: Scalar) -> Scalar:
    signs = (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)
    return select(x.ne(x), x, signs) if is_float(x.dtype) else signs


def _multiplied(x: Scalar, count: int) -> Scalar:
    if count < 2:
        return x if count else const(1, x.dtype)
    half = _multiplied(x, count // 2)
    return half * half * x if count % 2 else half * half


def _power(x: Scalar, exponent: Scalar) -> Scalar:
    if exponent.op == "const":
        number = float(exponent.constant)
        if number < 0 and not is_float(x.dtype):
            raise ValueError("Integers to negative integer powers are not allowed.")
        if number == 0.5:
            return apply("sqrt", x)
        if number == -1:
            return 1.0 / x
        if number.is_integer() and 0 <= number <= (_MOST_FACTORS if x.dtype.itemsize > 2 else 2):
            return _multiplied(x, int(number))
    return apply("pow", x, exponent)


def _ignoring_nan(op: str, a: Scalar, b: Scalar) -> Scalar:
    return select(a.ne(a), b, select(b.ne(b), a, apply(op, a, b))) if is_float(a.dtype) else apply(op, a, b)


def _log_add_exp(a: Scalar, b: Scalar) -> Scalar:
    """Equal infinities would give NaN as their difference."""
    return select(a.eq(b) & abs(a).eq(math.inf), a, apply("max", a, b) + apply("log1p", apply("exp", -abs(a - b))))


FORMULAS: dict[str, Formula] = {
    **{name: partial(apply, op) for name, op in _PRIMITIVE_OF.items()},
    **{name: partial(apply, name) for name in _SAME_NAME.split()},
    **dict.fromkeys(("positive", "conjugate"), lambda x: x),
    **dict.fromkeys(("power", "float_power"), _power),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    "greater": lambda a, b: b < a,
    "greater_equal": lambda a, b: b <= a,
    "logical_and": lambda a, b: _truth(a) & _truth(b),
    "logical_or": lambda a, b: _truth(a) | _truth(b),
    "logical_xor": lambda a, b: _truth(a) ^ _truth(b),
    "logical_not": lambda x: ~_truth(x),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "floor": partial(_whole, "floor"),
    "ceil": partial(_whole, "ceil"),
    "trunc": lambda x: select(x < 0, apply("ceil", x), apply("floor", x)) if is_float(x.dtype) else x,
    "sign": _sign,
    "signbit": _is_negative,
    "copysign": lambda x, sign: select(_is_negative(sign), -abs(x), abs(x)),
    "heaviside": lambda x, at_zero: select(x.eq(0), at_zero, select(x.ne(x), x, (x > 0).cast(x.dtype))),
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: abs(x).eq(math.inf) if is_float(x.dtype) else FALSE,
    "isfinite": lambda x: abs(x) < math.inf if is_float(x.dtype) else TRUE,
    "fmin": partial(_ignoring_nan, "min"),
    "fmax": partial(_ignoring_nan, "max"),
    "logaddexp": _log_add_exp,
    "expit": lambda x: 1.0 / (1.0 + apply("exp", -x)),  # with erf, from scipy.special
}

COMPARISONS = frozenset({"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"})

# What `reduce`, `accumulate` and `at` combine with.
COMBINER_OF = {
    np.add: "add",
    np.multiply: "mul",
    np.minimum: "min",
    np.maximum: "max",
    np.logical_and: "min",
    np.logical_or: "max",
}
