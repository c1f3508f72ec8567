"""Elementwise operators that reach the graph as formulas of ours, as the exporter's own are naive.

Its `logsigmoid` and `logaddexp` overflow, its `log1p` is `log(1 + x)`, and its coefficients have 32 bits.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import onnx_ir
import torch

from workbench.errors import ModelError
from workbench.frontends.numpy.formulas import FORMULAS
from workbench.frontends.onnx import lowers
from workbench.frontends.onnx.operators.activations import softplus
from workbench.frontends.onnx.operators.precision import widened
from workbench.frontends.torch.arithmetic import as_tensor, op
from workbench.frontends.torch.resampling import DOMAIN
from workbench.ir import Scalar
from workbench.ir.scalar import apply, const, select
from workbench.ops import Tensor, pointwise

type Translation = Callable[..., Any]

aten = torch.ops.aten

_SELU = 1.6732632423543772848170429916717, 1.0507009873554804934193349852946
_AS_IN_NUMPY = "log1p expm1 log2 log10 logaddexp deg2rad rad2deg signbit remainder floor_divide"


def _elu(x: Scalar, alpha: Scalar | float, scale: Scalar | float, input_scale: Scalar | float) -> Scalar:
    return scale * select(x > 0, x, alpha * apply("expm1", x * input_scale))


def _sign(x: Scalar) -> Scalar:
    return select(x.ne(x), 0, FORMULAS["sign"](x)) if x.dtype != bool else x


def _sinc(x: Scalar) -> Scalar:
    return select(x.eq(0), 1, apply("sin", x * math.pi) / (x * math.pi))


_FORMULAS: dict[str, Callable[..., Scalar]] = {
    **{name: FORMULAS[name] for name in _AS_IN_NUMPY.split()},
    **dict.fromkeys(("sign", "sgn"), _sign),
    "atan2": FORMULAS["arctan2"],
    "div": lambda a, b: FORMULAS["trunc"](a / b),
    "angle": lambda x: select(x.eq(x), select(x < 0, const(math.pi, x.dtype), 0), x),
    "logaddexp2": lambda a, b: FORMULAS["logaddexp"](a * math.log(2), b * math.log(2)) / math.log(2),
    "log_sigmoid": lambda x: -softplus(-x),
    "heaviside": lambda x, at_zero: select(x.eq(0), at_zero, (x > 0).cast(x.dtype)),
    "xlogy": lambda x, y: select(x.eq(0) & y.eq(y), 0, x * apply("log", y)),
    "sinc": _sinc,
    "addcmul": lambda x, a, b, value: x + value * a * b,
    "addcdiv": lambda x, a, b, value: x + value * a / b,
    "leaky_relu": lambda x, slope: select(x > 0, x, x * slope),
    "elu": _elu,
    "selu": lambda x: _elu(x, *_SELU, 1.0),
    "celu": lambda x, alpha: _elu(x, alpha, 1.0, 1.0 / alpha),
    "hardsigmoid": lambda x: apply("min", apply("max", x + 3.0, 0), 6) / 6.0,
}
_OVERLOADS = ("default", "Tensor", "Scalar", "Scalar_Tensor", "Scalar_Self", "Scalar_Other")


@lowers("Formula", domain=DOMAIN)
@widened
def _lowered(*operands: Tensor, name: str) -> Tensor:
    return pointwise(name, _FORMULAS[name], *operands)


def _formula(name: str, *operands: Any) -> Any:
    # Tensors have been promoted to one type. A dynamic size has not, but it has no dimensions.
    values = [each for each in operands if isinstance(each, onnx_ir.Value)]
    dtype = max(values, key=lambda each: len(each.shape or ())).dtype
    # The exporter records only standard operators, so one of them is renamed.
    result = op.Max(*(as_tensor(each, dtype) for each in operands))
    node = result.producer()
    node.domain, node.op_type, node.version = DOMAIN, "Formula", 1
    node.attributes["name"] = onnx_ir.AttrString("name", name)
    return result


def _translation(name: str, overload: Any) -> Translation:
    defaults = {each.name: each.default_value for each in overload._schema.arguments}
    return lambda *given, **named: _formula(name, *given, *list((defaults | named).values())[len(given) :])


def _add_product(self: Any, left: Any, right: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    """With `beta=0`, not even NaN comes through from `self`."""
    plain_alpha, plain_beta = (each if isinstance(each, int | float) else None for each in (alpha, beta))
    if plain_alpha == plain_beta == 1 and len(right.shape) == 2:
        return op.Gemm(left, right, self)
    product = op.Mul(op.MatMul(left, right), as_tensor(alpha, self.dtype))
    return product if plain_beta == 0 else op.Add(product, op.Mul(self, as_tensor(beta, self.dtype)))


def _divide(self: Any, other: Any, rounding_mode: str | None = None) -> Any:
    """The exporter divides even integers in float32."""
    if rounding_mode is None:
        dtype = self.dtype if self.dtype.is_floating_point() else onnx_ir.DataType.FLOAT
        return op.Div(as_tensor(self, dtype), as_tensor(other, dtype))
    return _formula("floor_divide" if rounding_mode == "floor" else "div", self, other)


def _refusal(name: str) -> Translation:
    def refuse(self: Any) -> NoReturn:
        raise ModelError(f"it would give {name} wrongly far from 0; write it with other operators")

    return refuse


def _overloads(name: str) -> list[Any]:
    packets = [getattr(aten, each) for each in (name, f"special_{name}") if hasattr(aten, each)]
    return [getattr(packet, kind) for packet in packets for kind in _OVERLOADS if kind in packet.overloads()]


FORMULA_TRANSLATIONS: dict[Any, Translation] = {
    **{each: _translation(name, each) for name in _FORMULAS if name != "div" for each in _overloads(name)},
    **{each: _refusal(name) for name in ("erfcx", "log_ndtr") for each in _overloads(name)},
    aten.div.Tensor_mode: _divide,
    aten.div.Scalar_mode: _divide,
    aten.addmm.default: _add_product,
    aten.addmv.default: _add_product,
    aten.baddbmm.default: _add_product,
}
