"""Linear quantisation, and products of quantised tensors. Those are exact, in int32."""

from typing import Any

import numpy as np

from workbench.frontends.onnx.operators.casts import UINT8, convert, saturated
from workbench.frontends.onnx.operators.checks import require, require_shape
from workbench.frontends.onnx.operators.convolution import conv
from workbench.frontends.onnx.operators.precision import dtype_of, widen
from workbench.frontends.onnx.operators.rearranging import repeated
from workbench.frontends.onnx.registry import lowers
from workbench.ir import DType
from workbench.ir.integers import ceil_div
from workbench.ir.scalar import apply, select
from workbench.ir.types import FLOAT32, INT32, is_float
from workbench.ops import Tensor, pointwise, primitive, with_item
from workbench.ops.broadcasting import normalize_axis
from workbench.ops.elements import known_array


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point (one, one a slice along `axis`, or one a block) in a shape that broadcasts to `x`."""
    if parameter.type.size == 1:
        return parameter.reshape([])
    axis = normalize_axis(axis, x.rank)
    if block_size <= 0:
        require_shape(parameter, "scale or zero point", [x.shape[axis]])
        return parameter.reshape([x.shape[axis], *[1] * (x.rank - 1 - axis)])
    require_shape(parameter, "scale or zero point", with_item(x.shape, axis, ceil_div(x.shape[axis], block_size)))
    return repeated(parameter, axis, block_size, x.shape[axis])


def _quantized(steps: Tensor, zero_point: Tensor | None, dtype: DType, saturate: int = 1) -> Tensor:
    steps = widen(steps)
    zero = 0 if zero_point is None else zero_point.cast(steps.dtype)
    if is_float(dtype):
        return convert(steps if zero_point is None else steps + zero, dtype, saturate=saturate)
    return pointwise("quantize", lambda v, offset: saturated(apply("round", v) + offset, dtype), steps, zero)


@lowers("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Tensor:
    # The division is in the scale's type, unless that cannot hold the input.
    working = dtype_of(precision, x.dtype if x.dtype == scale.dtype and is_float(x.dtype) else FLOAT32)
    steps = x.cast(working) / _spread(scale, x, axis, block_size).cast(working)
    dtype = dtype_of(output_dtype, UINT8) if zero_point is None else zero_point.dtype
    return _quantized(steps, zero_point and _spread(zero_point, x, axis, block_size), dtype, saturate)


def _centred(x: Tensor, zero_point: Tensor | None) -> Tensor:
    wide = FLOAT32 if is_float(x.dtype) else INT32
    return x.cast(wide) if zero_point is None else x.cast(wide) - zero_point.cast(wide)


@lowers("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    steps = _centred(x, zero_point and _spread(zero_point, x, axis, block_size)).cast(FLOAT32)
    return (steps * _spread(scale, x, axis, block_size).cast(FLOAT32)).cast(dtype_of(output_dtype, scale.dtype))


@lowers("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> list[Tensor]:
    least, greatest = primitive("min", x.reduce("min"), 0), primitive("max", x.reduce("max"), 0)
    scale = pointwise("scale", lambda low, high: select(high.eq(low), 1, (high - low) / 255), least, greatest)
    zero_point = pointwise("zero_point", lambda low, step: saturated(-low / step, UINT8), least, scale)
    return [_quantized(x / scale, zero_point, UINT8), scale, zero_point]


def _by_row(parameter: Tensor) -> Tensor:
    """The left operand of a product has one parameter, or one a row."""
    parameter = _by_column(parameter)
    return parameter.unsqueeze([1]) if parameter.rank == 1 else parameter


def _by_column(parameter: Tensor) -> Tensor:
    return parameter.reshape([]) if parameter.type.size == 1 else parameter


def _shifted(x: Tensor, shift: int) -> Tensor:
    return pointwise("cast", lambda v: v.cast(INT32) + shift if shift else v.cast(INT32), x)


def _shifted_zero_point(zero_point: Tensor | None, x: Tensor, shift: int) -> Tensor | None:
    """None if it comes to zero."""
    zero_point = zero_point or Tensor.constant(x.graph, 0, x.dtype)
    known = known_array(zero_point)
    return None if known is not None and (known.astype(INT32) == -shift).all() else _shifted(zero_point, shift)


@lowers("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    """Dot-product instructions take unsigned bytes times signed ones, so the zero points are multiplied out.

    With both operands moved into those ranges, (a - p)(b - q) sums to ab - p sum(b) - q (sum(a) - depth p).
    """
    vectors = [-2] * (a.rank == 1) + [-1] * (b.rank == 1)
    a, b = a.unsqueeze([0]) if a.rank == 1 else a, b.unsqueeze([1]) if b.rank == 1 else b
    a_shift, b_shift = 128 * (a.dtype == np.int8), -128 * (b.dtype == UINT8)
    p = _shifted_zero_point(a_zero and _by_row(a_zero), a, a_shift)
    q = _shifted_zero_point(b_zero and _by_column(b_zero), b, b_shift)
    # The sums read conversions of their own, so that the product's can stay bytes.
    result = _shifted(a, a_shift) @ _shifted(b, b_shift)
    if p is not None:
        result = result - p * _shifted(b, b_shift).sum([-2], keepdims=True)
    if q is not None:
        rows = _shifted(a, a_shift).sum([-1], keepdims=True)
        result = result - q * (rows if p is None else rows - p * a.shape[-1])
    return result.squeeze(vectors)


@lowers("QLinearMatMul")
def quantized_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    factor = widen(_by_row(a_scale)) * widen(_by_column(b_scale)) / widen(_by_row(scale))
    if is_float(a.dtype) or is_float(b.dtype):
        sums = _centred(a, _by_row(a_zero)).cast(FLOAT32) @ _centred(b, _by_column(b_zero)).cast(FLOAT32)
    else:
        sums = matmul_integer(a, b, a_zero, b_zero).cast(FLOAT32)
    return _quantized(sums * factor, _by_row(zero), zero.dtype)


def _integer_conv(
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None,
    w_zero: Tensor | None,
    bias: Tensor | None,
    window: dict[str, Any],
) -> Tensor:
    """Centring comes before padding, so the padding stands for the zero point."""
    require(x, 1 if x_zero is None else x_zero.type.size, "==", 1, "its input has a single zero point")
    centred = _centred(x, x_zero and x_zero.reshape([])), _centred(weights, w_zero and _spread(w_zero, weights, 0))
    return conv(*centred, bias, **window)


@lowers("ConvInteger")
def conv_integer(
    x: Tensor, weights: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **window: Any
) -> Tensor:
    return _integer_conv(x, weights, x_zero, w_zero, None, window)


@lowers("QLinearConv")
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weights: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **window: Any,
) -> Tensor:
    sums = _integer_conv(x, weights, x_zero, w_zero, bias, window)
    factor = x_scale.reshape([]) * _spread(w_scale, sums, 1) / scale.reshape([])
    return _quantized(sums.cast(FLOAT32) * factor, zero.reshape([]), zero.dtype)
