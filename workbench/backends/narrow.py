"""Element types that C lacks: float16, bfloat16, the 8-, 6- and 4-bit floats, and the 4- and 2-bit integers.

Generated code holds such a value as its bits. To compute, it decodes to float32 or int32 and encodes the result.
"""

from functools import cache

import numpy as np

from workbench.ir import DType, Scalar
from workbench.ir.scalar import const, select
from workbench.ir.types import FLOAT32, FLOAT64, INT32, is_float, number_info

_MANTISSA_BITS, _BIAS = 23, 127  # of float32


def storage_type(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


class FloatFormat:
    """Formats differ in what they give up: infinities, negative zero, NaN. ml_dtypes is asked, not a table."""

    def __init__(self, dtype: DType) -> None:
        info = number_info(dtype)
        self.dtype, self.dropped_bits = dtype, _MANTISSA_BITS - info.nmant
        self.bias, self.sign_place = 1 - info.minexp, info.nexp + info.nmant
        self.least_normal, self.least = float(info.smallest_normal), float(info.smallest_subnormal)
        self.largest, self.overflow, self.nan = (self.code(value) for value in (info.max, np.inf, np.nan))
        self.has_infinity = bool(np.isinf(const(np.inf, dtype).constant))
        self.has_negative_zero = self.code(-0.0) != 0

    def code(self, value: float | np.floating) -> int:
        return int.from_bytes(const(value, self.dtype).data, "little")

    def decode(self, code: Scalar) -> Scalar:
        magnitude = code & ((1 << self.sign_place) - 1)
        # Multiplying moves the exponent, and takes subnormal codes to their values too.
        value = (magnitude << self.dropped_bits).bitcast(FLOAT32) * 2.0 ** (_BIAS - self.bias)
        special = select(magnitude.eq(self.overflow), const(np.inf, FLOAT32), np.nan) if self.has_infinity else np.nan
        value = select(magnitude > self.largest, special, value)
        value = (value.bitcast(INT32) | (code >> self.sign_place << 31)).bitcast(FLOAT32)
        return value if self.has_negative_zero else select(code.eq(self.nan), np.nan, value)

    def encode(self, value: Scalar) -> Scalar:
        size, shift = abs(value), self.dropped_bits
        bits = size.bitcast(INT32)
        nearest_even = (bits + ((1 << (shift - 1)) - 1) + ((bits >> shift) & 1)) >> shift
        magnitude = nearest_even - ((_BIAS - self.bias) << (_MANTISSA_BITS - shift))
        if self.bias != _BIAS:
            # In a sum with this, the last place is worth the format's least step.
            rounder = const(self.least * 2.0**_MANTISSA_BITS, FLOAT32)
            magnitude = select(
                size < self.least_normal, (size + rounder).bitcast(INT32) - rounder.bitcast(INT32), magnitude
            )
        magnitude = select(magnitude > self.largest, self.overflow, magnitude)
        signed = magnitude | ((value.bitcast(INT32) >> 31) & (1 << self.sign_place))
        return select(
            value.ne(value), self.nan, signed if self.has_negative_zero else select(magnitude.eq(0), 0, signed)
        )


_format = cache(FloatFormat)
_POWERS_OF_TWO = "float8_e8m0fnu"  # no sign, no mantissa and no zero


def decoded(x: Scalar) -> Scalar:
    code = x.bitcast(storage_type(x.dtype)).cast(INT32)
    if x.dtype.name == _POWERS_OF_TWO:
        return select(code.eq(255), np.nan, select(code.eq(0), 2.0**-_BIAS, (code << _MANTISSA_BITS).bitcast(FLOAT32)))
    if is_float(x.dtype):
        return _format(x.dtype).decode(code)
    info = number_info(x.dtype)
    return code << (32 - info.bits) >> (32 - info.bits) if info.min else code & int(info.max)


def encoded(x: Scalar, dtype: DType) -> Scalar:
    if not is_float(dtype):
        info = number_info(dtype)
        if is_float(x.dtype):  # integers wrap, but ml_dtypes makes 0 of a float that does not fit
            x = select((x > int(info.min) - 1) & (x < int(info.max) + 1), x, 0)
        code = x.cast(INT32) & ((1 << info.bits) - 1)
    elif dtype.name == _POWERS_OF_TWO:
        value = _to_float32(x)
        exponent = (value.bitcast(INT32) + (1 << (_MANTISSA_BITS - 1))) >> _MANTISSA_BITS
        code = select((value > 0) & (value < np.inf), select(value < 1.5 * 2.0**-_BIAS, 0, exponent), 255)
    else:
        code = _format(dtype).encode(_to_float32(x))
    return code.cast(storage_type(dtype)).bitcast(dtype)


def _to_float32(x: Scalar) -> Scalar:
    """Rounding to odd, so that the second rounding gives what a single one would."""
    nearest = x.cast(FLOAT32)
    if x.dtype != FLOAT64:
        return nearest
    back = nearest.cast(FLOAT64)
    toward_zero = nearest.bitcast(INT32) - (abs(back) > abs(x)).cast(INT32)
    return (toward_zero | back.ne(x).cast(INT32)).bitcast(FLOAT32)
