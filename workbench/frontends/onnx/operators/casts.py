"""Conversions between element types."""

import numpy as np

from workbench.errors import ModelError
from workbench.frontends.onnx.operators.checks import one_of
from workbench.frontends.onnx.operators.precision import dtype_of
from workbench.frontends.onnx.registry import lowers
from workbench.ir import DType, Scalar
from workbench.ir.scalar import apply, select
from workbench.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, is_float, is_integer, number_info, value_range
from workbench.ops import Tensor, pointwise

UINT8: DType = np.dtype(np.uint8)
_USER_DEFINED = 2  # of `numpy.dtype.isbuiltin`


def _real(value: Scalar) -> Scalar:
    """As a float that holds it, exactly but for the largest 64-bit integers."""
    return value if value.dtype == FLOAT32 else value.cast(FLOAT32 if value.dtype.itemsize < 4 else FLOAT64)


def saturated(value: Scalar, dtype: DType) -> Scalar:
    """The nearest finite value of a type of at most 32 bits. NaN stays NaN in a float."""
    if is_float(dtype):
        limit = float(number_info(dtype).max)
        return apply("min", apply("max", _real(value), -limit), limit).cast(dtype)
    least, greatest = map(int, value_range(dtype))
    real = _real(value) if dtype.itemsize < 4 else value.cast(FLOAT64)
    rounded = apply("round", real)
    # Written so that NaN gives the least value, as it does in ONNX Runtime, and never reaches the conversion.
    clipped = select(rounded > greatest, greatest, select(rounded >= least, rounded, least))
    return clipped.cast(INT32 if dtype.itemsize < 4 else INT64).cast(dtype)


def _power_of_two(value: Scalar, dtype: DType, saturate: bool, round_mode: str) -> Scalar:
    """float8e8m0 is a bare exponent, with 255 for NaN. In float64, all that it can hold is a normal number."""
    one_of("round_mode", round_mode, ("up", "down", "nearest"))
    size = abs(value.cast(FLOAT64))
    carry = {"up": (1 << 52) - 1, "nearest": 1 << 51, "down": 0}[round_mode]
    exponent = apply("max", ((size.bitcast(INT64) + carry) >> 52) - (1023 - 127), 0)
    code = select(size < np.inf, apply("min", exponent, 254 if saturate else 255), 255)
    return code.cast(UINT8).bitcast(dtype)


def convert(x: Tensor, dtype: DType, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if x.dtype == dtype:
        return x
    if "e8m0" in dtype.name:
        return pointwise("cast", lambda v: _power_of_two(v, dtype, bool(saturate), round_mode), x)
    if saturate and dtype.name.startswith("float8"):
        return pointwise("cast", lambda v: saturated(v, dtype), x)
    # ml_dtypes has no direct conversion between some of its own types.
    if x.dtype.isbuiltin == dtype.isbuiltin == _USER_DEFINED:
        x = x.cast(INT32 if is_integer(x.dtype) else FLOAT32)
    return x.cast(dtype)


@lowers("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, dtype_of(to), saturate=saturate, round_mode=round_mode)


@lowers("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, like.dtype, saturate=saturate, round_mode=round_mode)


@lowers("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    if _width(dtype) != _width(x.dtype):
        raise ModelError(f"{x.dtype} and {dtype} differ in width")

    def formula(v: Scalar) -> Scalar:
        byte = v.cast(UINT8) if v.dtype == BOOL else v
        return byte.bitcast(UINT8).ne(0) if dtype == BOOL else byte.bitcast(dtype)

    return pointwise("bitcast", formula, x)


def _width(dtype: DType) -> int:
    return 8 if dtype == BOOL else number_info(dtype).bits
