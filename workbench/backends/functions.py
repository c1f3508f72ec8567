"""Primitives that targets get in terms of simpler ones, so that vector and scalar code agree and none needs a library.

The float32 polynomials are minimax fits; `tests/backends/test_functions.py` holds each function to its error.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from workbench.backends.narrow import decoded, encoded
from workbench.ir import DType, Scalar
from workbench.ir.primitives import DOTS, Dot
from workbench.ir.scalar import apply, const, select
from workbench.ir.types import BOOL, FLOAT32, FLOAT64, INT32, is_float, is_narrow


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """Lowest power first."""
    result = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = apply("fma", result, x, coefficient)
    return result


def bits_of(x: Scalar) -> Scalar:
    return x.bitcast(np.dtype(f"i{x.dtype.itemsize}"))


def _sign_bit(x: Scalar) -> Scalar:
    return bits_of(const(-0.0, x.dtype))


def with_sign_of(x: Scalar, magnitude: Scalar) -> Scalar:
    return (bits_of(magnitude) | (bits_of(x) & _sign_bit(x))).bitcast(x.dtype)


def _at_most(x: Scalar, limit: float) -> Scalar:
    """NaN passes through, and it is one instruction."""
    return select(x > limit, limit, x)


# Adding this rounds to an integer, which is left in the low bits of the sum.
_ROUNDER = 1.5 * 2**23
_EXP = (1.0, 1.0, 0.49999228, 0.166671167, 0.0418906723, 0.00831247432)
_ERF_SMALL = (1.12837917, -0.376126258, 0.112835851, -0.0268538112, 0.00518832623, -0.000801017947, 7.85381014e-05)
_ERF_LARGE = (-0.00267157027, -1.11743892, -0.654488379, -0.0886345339, 0.0147782312, -0.00115043553)
_ROOT_OF_ERFC_ABOVE = (0.25, 0.070988424, -0.13118084, 0.03838754, -0.0034183727)
_ROOT_OF_ERFC_BELOW = (1.0, 0.5981426, -0.099091716, 0.22584678, -0.042599183, 0.017938023)
_TANH_SMALL = (1.0, -0.333332819, 0.13331442, -0.0537397019, 0.0206390419, -0.00570493396)


def _power_of_two(exponent: Scalar) -> Scalar:
    return ((exponent + 127) << 23).bitcast(FLOAT32)


def _exp_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """`(m, n)` with exp(x) = m 2^n."""
    shifted = apply("fma", x, 1.4426950408889634, _ROUNDER)
    whole = shifted - _ROUNDER
    rest = apply("fma", whole, 2.12194440e-4, apply("fma", whole, -0.693359375, x))
    return polynomial(rest, _EXP), bits_of(shifted) - int(np.float32(_ROUNDER).view(INT32))


def _exp(x: Scalar) -> Scalar:
    mantissa, exponent = _exp_parts(_at_most(select(x < -104.0, -104.0, x), 89.0))
    # In two steps, so that overflow and subnormal results round as they should.
    half = exponent >> 1
    return mantissa * _power_of_two(half) * _power_of_two(exponent - half)


def _moderate_exp(x: Scalar) -> Scalar:
    mantissa, exponent = _exp_parts(x)
    return mantissa * _power_of_two(exponent)


def _erf(x: Scalar) -> Scalar:
    size = _at_most(abs(x), 4.0)
    large = 1.0 - _moderate_exp(polynomial(size, _ERF_LARGE))
    return with_sign_of(x, select(size < 1.0, size * polynomial(size * size, _ERF_SMALL), large))


def _one_plus_erf(x: Scalar) -> Scalar:
    """A quotient is a shorter chain than erf's exp of a polynomial. It is exactly 0 or 2 from 4 outwards."""
    size = _at_most(abs(x), 4.0)
    root = (4.0 - size) * polynomial(size, _ROOT_OF_ERFC_ABOVE) / polynomial(size, _ROOT_OF_ERFC_BELOW)
    return select(x < 0, root * root, 2.0 - root * root)


def _tanh(x: Scalar) -> Scalar:
    size = _at_most(abs(x), 10.0)
    large = 1.0 - 2.0 / (_moderate_exp(size + size) + 1.0)
    return with_sign_of(x, select(size < 0.625, size * polynomial(size * size, _TANH_SMALL), large))


def _expm1(x: Scalar) -> Scalar:
    return select(abs(x) < 0.5, x * polynomial(x, [1 / math.factorial(n) for n in range(1, 9)]), _exp(x) - 1.0)


def _log(x: Scalar) -> Scalar:
    """With x = m 2^n and m within a factor of sqrt(2) of 1, log m is a short series in (m - 1) / (m + 1)."""
    info = np.finfo(x.dtype)
    digits, terms = int(info.nmant), 4 if x.dtype == FLOAT32 else 10
    tiny = x < float(info.smallest_normal)
    bits = bits_of(select(tiny, x * 2.0 ** (digits + 1), x))
    exponent = (bits - bits_of(const(math.sqrt(0.5), x.dtype))) >> digits
    offset = (bits - (exponent << digits)).bitcast(x.dtype) - 1.0
    ratio = offset / (offset + 2.0)
    tail = ratio * ratio * polynomial(ratio * ratio, [2 / (2 * n + 3) for n in range(terms)])
    whole = select(tiny, exponent - (digits + 1), exponent).cast(INT32).cast(x.dtype)
    finite = apply("fma", whole, math.log(2), offset - ratio * (offset - tail))
    return select(x > 0, select(x < np.inf, finite, x), select(x.eq(0), const(-np.inf, x.dtype), np.nan))


def _log1p(x: Scalar) -> Scalar:
    """The quotient makes up for the rounding of 1 + x."""
    rounded = x + 1.0
    return select(rounded.eq(1) | rounded.eq(np.inf), x, _log(rounded) * (x / (rounded - 1.0)))


def _exp_to_one(x: Scalar) -> Scalar:
    """Without the care for overflow and subnormal results, exp takes half the operations."""
    shifted = apply("fma", select(x < -88.0, -88.0, x), 1.4426950408889634, _ROUNDER + 127)
    whole = shifted - (_ROUNDER + 127)
    rest = apply("fma", whole, -math.log(2), select(x < -88.0, -88.0, x))
    return polynomial(rest, _EXP) * (bits_of(shifted) << 23).bitcast(FLOAT32)


_WIDE_ROUNDER = 1.5 * 2**52
# The first part ends in 21 zero bits, so that its product with an exponent is exact.
_LOG_2_HIGH, _LOG_2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10


def _wide_exp_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """`(m, n)` with exp(x) = (1 + m) 2^n. `n` is a float."""
    whole = apply("fma", x, 1 / math.log(2), _WIDE_ROUNDER) - _WIDE_ROUNDER
    rest = apply("fma", whole, -_LOG_2_LOW, apply("fma", whole, -_LOG_2_HIGH, x))
    return apply("fma", rest * rest, polynomial(rest, [1 / math.factorial(n) for n in range(2, 14)]), rest), whole


def _wide_power_of_two(whole: Scalar) -> Scalar:
    return (bits_of(whole + (_WIDE_ROUNDER + 1023)) << 52).bitcast(FLOAT64)


def _wide_exp(x: Scalar) -> Scalar:
    excess, whole = _wide_exp_parts(_at_most(select(x < -746.0, -746.0, x), 710.0))
    half = apply("fma", whole, 0.5, _WIDE_ROUNDER) - _WIDE_ROUNDER
    return (excess + 1.0) * _wide_power_of_two(half) * _wide_power_of_two(whole - half)


def _wide_expm1(x: Scalar) -> Scalar:
    excess, whole = _wide_exp_parts(_at_most(select(x < -40.0, -40.0, x), 710.0))
    half_power = _wide_power_of_two(whole - 1.0)  # the whole power may overflow where the result does not
    return select(abs(x) < 1e-17, x, 2.0 * apply("fma", half_power, excess, half_power - 0.5))


def _wide_tanh(x: Scalar) -> Scalar:
    excess = _wide_expm1(2.0 * _at_most(abs(x), 20.0))
    return with_sign_of(x, excess / (excess + 2.0))


def _extreme(wins: Scalar, left: Scalar, right: Scalar) -> Scalar:
    chosen = select(wins, left, right)
    return select(left.ne(left), left, chosen) if is_float(left.dtype) else chosen


def _abs(x: Scalar) -> Scalar:
    return (bits_of(x) & ~_sign_bit(x)).bitcast(x.dtype) if is_float(x.dtype) else select(x < 0, -x, x)


def _floor_mod(left: Scalar, right: Scalar) -> Scalar:
    rest = apply("rem", left, right)
    adjusted = select(rest.ne(0) & ((rest < 0) ^ (right < 0)), rest + right, rest)
    return select(rest.eq(0), with_sign_of(right, abs(rest)), adjusted) if is_float(left.dtype) else adjusted


def _floor_div(left: Scalar, right: Scalar) -> Scalar:
    rest = apply("rem", left, right)
    quotient = (left - rest) / right - (rest.ne(0) & ((rest < 0) ^ (right < 0))).cast(left.dtype)
    if not is_float(left.dtype):
        return quotient
    return select(right.eq(0), left / right, with_sign_of(left / right, abs(apply("round", quotient))))


def _shift(op: str) -> Callable[[Scalar, Scalar], Scalar]:
    """C leaves a shift by the width or more undefined."""

    def shift(x: Scalar, count: Scalar) -> Scalar:
        width = 8 * x.dtype.itemsize
        emptied = (x >> (width - 1)) >> 1 if op == "shr" else const(0, x.dtype)
        return select((count >= 0) & (count < width), Scalar(f"raw_{op}", x.dtype, (x, count & (width - 1))), emptied)

    return shift


def _through_working_type(node: Scalar, *operands: Scalar) -> Scalar:
    wide = [decoded(operand) if is_narrow(operand.dtype) else operand for operand in operands]
    result = wide[0] if node.op == "cast" else apply(node.op, *wide)
    return encoded(result, node.dtype) if is_narrow(node.dtype) else result.cast(node.dtype)


def _dot(dot: Dot, left: Scalar, right: Scalar) -> Scalar:
    bits = 32 // dot.length

    def element(word: Scalar, part: int, dtype: DType) -> Scalar:
        at_top = word << (32 - bits * (part + 1))
        if is_float(dtype):
            return (at_top & -(1 << bits)).bitcast(FLOAT32)
        return at_top >> (32 - bits) & (-1 if dtype.kind == "i" else (1 << bits) - 1)

    first, *rest = (element(left, part, dot.left) * element(right, part, dot.right) for part in range(dot.length))
    return sum(rest, start=first)


_ANY_TYPE: dict[str, Callable[..., Scalar]] = {
    **{name: partial(_dot, dot) for name, dot in DOTS.items()},
    "max": lambda left, right: _extreme(left > right, left, right),
    "min": lambda left, right: _extreme(left < right, left, right),
    "abs": _abs,
    "mod": _floor_mod,
    "floordiv": _floor_div,
}
_FLOAT32: dict[str, Callable[..., Scalar]] = {
    "exp": _exp,
    "exp_to_one": _exp_to_one,
    "erf": _erf,
    "tanh": _tanh,
    "one_plus_erf": _one_plus_erf,
    "one_plus_tanh": lambda x: 2.0 / (1.0 + _exp_to_one(_at_most(x * -2.0, 89.0))),  # at 89, it gives infinity
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
}
_FLOAT64: dict[str, Callable[..., Scalar]] = {
    "exp": _wide_exp,
    "exp_to_one": _wide_exp,
    "tanh": _wide_tanh,
    "expm1": _wide_expm1,
    "log": _log,
    "log1p": _log1p,
}
_BOOLEAN: dict[str, Callable[..., Scalar]] = {
    **dict.fromkeys(("max", "add"), lambda left, right: left | right),
    **dict.fromkeys(("min", "mul"), lambda left, right: left & right),
    "abs": lambda x: x,
    "lt": lambda left, right: ~left & right,
    "le": lambda left, right: ~left | right,
}


def definition_of(node: Scalar) -> Callable[..., Scalar] | None:
    """The formula for a node's primitive, unless targets have it natively."""
    dtype: DType = node.args[-1].dtype
    if node.op not in ("select", "bitcast") and (is_narrow(dtype) or is_narrow(node.dtype)):
        return partial(_through_working_type, node)
    if dtype == BOOL:
        return _BOOLEAN.get(node.op)
    if node.op in ("shl", "shr"):
        count = node.args[1]
        return None if count.op == "const" and 0 <= count.constant < 8 * dtype.itemsize else _shift(node.op)
    if node.op in ("floor", "ceil", "round") and not is_float(dtype):
        return lambda x: x
    return _ANY_TYPE.get(node.op) or {FLOAT32: _FLOAT32, FLOAT64: _FLOAT64}.get(dtype, {}).get(node.op)
