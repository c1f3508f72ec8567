"""Python's arithmetic on dynamic sizes. The exporter's own `//` rounds towards zero, and its floats have 32 bits.

So it would take `-(-n // 8)` for `n // 8`, and `math.floor(90 * 0.7)` for 63 where Python gives 62.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir
import torch
from onnxscript import opset18

type Number = Any  # a Python number, or the exporter's value that holds one

op: Any = opset18  # its annotations are for scripts, not for tracing
_EXACT = "workbench_float64"


def _is_float(number: Number) -> bool:
    return isinstance(number, float) or (isinstance(number, onnx_ir.Value) and number.dtype == onnx_ir.DataType.FLOAT)


def as_tensor(number: Number, dtype: Any = -1, **placement: object) -> Number:
    """The exporter passes -1 where no type is given."""
    dtype = onnx_ir.DataType(onnx_ir.DataType.FLOAT if dtype == -1 else dtype)
    if isinstance(number, onnx_ir.Value):
        return op.Cast(number.meta.get(_EXACT, number), to=dtype)
    return op.Constant(value=onnx_ir.tensor(np.array(number).astype(dtype.numpy())))


def _exact(number: Number) -> Number:
    return as_tensor(number, onnx_ir.DataType.DOUBLE)


def _rounded(exact: Number) -> Number:
    """Operators on tensors expect 32 bits. More arithmetic on numbers goes on from all 64."""
    rounded: Number = op.Cast(exact, to=onnx_ir.DataType.FLOAT)
    rounded.meta[_EXACT] = exact
    return rounded


def _keeping_type(formula: Callable[..., Number], result: Callable[[Number], Number] = _rounded) -> Callable[..., Any]:
    def translation(first: Number, second: Number = None) -> Number:
        operands = [first] if second is None else [first, second]
        return result(formula(*map(_exact, operands))) if any(map(_is_float, operands)) else formula(*operands)

    return translation


def _to_integer(rounding: Callable[[Number], Number]) -> Callable[..., Any]:
    return lambda number: op.Cast(rounding(_exact(number)), to=onnx_ir.DataType.INT64)


def _floor_divide(dividend: Number, divisor: Number) -> Number:
    return op.Div(op.Sub(dividend, op.Mod(dividend, divisor)), divisor)


_ARITHMETIC: dict[Callable[..., Any], Callable[..., Any]] = {
    operator.add: op.Add,
    operator.sub: op.Sub,
    operator.mul: op.Mul,
    operator.mod: op.Mod,
    operator.pow: op.Pow,
    operator.neg: op.Neg,
    operator.abs: op.Abs,
    torch.sym_min: op.Min,
    torch.sym_max: op.Max,
}
_COMPARISONS = {
    operator.lt: op.Less,
    operator.le: op.LessOrEqual,
    operator.gt: op.Greater,
    operator.ge: op.GreaterOrEqual,
    operator.eq: op.Equal,
    operator.ne: lambda a, b: op.Not(op.Equal(a, b)),
}
SIZE_TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    **{function: _keeping_type(formula) for function, formula in _ARITHMETIC.items()},
    **{function: _keeping_type(formula, lambda truth: truth) for function, formula in _COMPARISONS.items()},
    operator.floordiv: _keeping_type(_floor_divide, lambda quotient: _rounded(op.Round(quotient))),
    operator.truediv: lambda dividend, divisor: _rounded(op.Div(_exact(dividend), _exact(divisor))),
    torch.sym_float: lambda number: _rounded(_exact(number)),
    math.floor: _to_integer(op.Floor),
    math.ceil: _to_integer(op.Ceil),
    math.trunc: _to_integer(op.Identity),
    torch.ops.aten.scalar_tensor.default: as_tensor,
}
