"""Formulas that spare a call to the C library for each lane. It still gets the arguments that they leave out."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial

import numpy as np

from workbench.backends.functions import bits_of, polynomial, with_sign_of
from workbench.ir import Scalar
from workbench.ir.scalar import apply, const, select
from workbench.ir.types import FLOAT32, FLOAT64

type Shortcut = tuple[Scalar, Scalar]  # where it holds, and its value there

_HALF_PI = Fraction("3.14159265358979323846264338327950288419716939937510") / 2
_MOST_ANGLE = 2.0**18


def _parts_of_half_pi(count: int) -> list[float]:
    """All but the last have 33 bits, so that their products with a number of quarter turns are exact."""
    ends = [Fraction(math.floor(_HALF_PI * 2 ** (32 + 33 * n)), 2 ** (32 + 33 * n)) for n in range(count - 1)]
    return [float(end - start) for start, end in zip([Fraction(0), *ends], [*ends, _HALF_PI], strict=True)]


def _quarter_turns(x: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """`(n, sin r, cos r)` with x = n pi/2 + r, where only the low bits of `n` count."""
    rounder, is_wide = 1.5 * 2.0 ** np.finfo(x.dtype).nmant, x.dtype == FLOAT64
    shifted = apply("fma", x, 2 / math.pi, rounder)
    turns, rest = (shifted - rounder).cast(FLOAT64), x.cast(FLOAT64)
    for part in _parts_of_half_pi(3 if is_wide else 2):
        rest = rest - turns * part
    rest = rest.cast(x.dtype)
    square, terms = rest * rest, range(1, 9 if is_wide else 5)
    sine = rest * apply("fma", square, polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in terms]), 1.0)
    return bits_of(shifted), sine, polynomial(square, [1.0, *((-1) ** n / math.factorial(2 * n) for n in terms)])


def _sine(x: Scalar, *, ahead: int) -> Shortcut:
    turns, sine, cosine = _quarter_turns(x)
    turns = turns + ahead
    size = select((turns & 1).eq(0), sine, cosine)
    return abs(x) <= _MOST_ANGLE, (bits_of(size) ^ ((turns >> 1) << (8 * x.dtype.itemsize - 1))).bitcast(x.dtype)


def _tangent(x: Scalar) -> Shortcut:
    turns, sine, cosine = _quarter_turns(x)
    even = (turns & 1).eq(0)
    return abs(x) <= _MOST_ANGLE, select(even, sine, -cosine) / select(even, cosine, sine)


def _angle(y: Scalar, x: Scalar) -> Shortcut:
    """Mirrored into the first eighth of a turn, and measured from its nearer side."""
    steep = abs(y) > abs(x)
    short, long = select(steep, abs(x), abs(y)), select(steep, abs(y), abs(x))
    far = short > long * math.tan(math.pi / 8)
    slope = select(far, short - long, short) / select(far, short + long, long)
    terms = [(-1) ** n / (2 * n + 1) for n in range(1, 20 if x.dtype == FLOAT64 else 9)]
    angle = apply("fma", slope * slope * slope, polynomial(slope * slope, terms), slope)
    angle = select(far, angle + math.pi / 4, angle)
    angle = select(steep, math.pi / 2 - angle, select(long.eq(0), 0, angle))
    return short + long < np.inf, with_sign_of(y, select(bits_of(x) < 0, math.pi - angle, angle))


def _other_leg(x: Scalar) -> Scalar:
    return apply("sqrt", (1.0 - x) * (1.0 + x))


def _in_float64(formula: Callable[..., Scalar]) -> Callable[..., Shortcut]:
    """The spare digits make results such as `log10(1000)` exact."""

    def shortcut(x: Scalar) -> Shortcut:
        return abs(x) < np.inf, formula(x.cast(FLOAT64)).cast(FLOAT32)

    return shortcut


def _power(x: Scalar, y: Scalar) -> Shortcut:
    holds = (bits_of(x) >= 0) & (x < np.inf) & y.ne(0) & (abs(y) < np.inf)
    return holds, apply("exp", apply("log", x.cast(FLOAT64)) * y.cast(FLOAT64)).cast(FLOAT32)


def _sinh(x: Scalar) -> Scalar:
    excess = apply("expm1", apply("min", abs(x), 100.0))
    return with_sign_of(x, 0.5 * (excess + excess / (excess + 1.0)))


def _asinh(x: Scalar) -> Scalar:
    return with_sign_of(x, apply("log1p", abs(x) + x * x / (1.0 + apply("sqrt", 1.0 + x * x))))


_ANY_FLOAT: dict[str, Callable[..., Shortcut]] = {
    "sin": partial(_sine, ahead=0),
    "cos": partial(_sine, ahead=1),
    "tan": _tangent,
    "atan2": _angle,
    "atan": lambda x: _angle(x, const(1, x.dtype)),
    "asin": lambda x: _angle(x, _other_leg(x)),
    "acos": lambda x: _angle(_other_leg(x), x),
}
_FLOAT32: dict[str, Callable[..., Shortcut]] = {
    "pow": _power,
    "log2": _in_float64(lambda x: apply("log", x) * (1 / math.log(2))),
    "log10": _in_float64(lambda x: apply("log", x) * (1 / math.log(10))),
    "exp2": _in_float64(lambda x: apply("exp", x * math.log(2))),
    "cbrt": _in_float64(lambda x: with_sign_of(x, apply("exp", apply("log", abs(x)) * (1 / 3)))),
    "sinh": _in_float64(_sinh),
    "cosh": _in_float64(lambda x: 0.5 * (apply("exp", x) + 1.0 / apply("exp", x))),
    "asinh": _in_float64(_asinh),
    "atanh": _in_float64(lambda x: with_sign_of(x, 0.5 * apply("log1p", 2.0 * abs(x) / (1.0 - abs(x))))),
}


def shortcut_for(node: Scalar) -> Callable[..., Shortcut] | None:
    return {FLOAT32: _ANY_FLOAT | _FLOAT32, FLOAT64: _ANY_FLOAT}.get(node.dtype, {}).get(node.op)
