"""Activation functions."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from workbench.frontends.onnx.operators.checks import one_of, require_shape
from workbench.frontends.onnx.operators.precision import widened
from workbench.frontends.onnx.registry import lowers
from workbench.ir import Scalar
from workbench.ir.scalar import apply, select
from workbench.ir.types import FLOAT64, is_float
from workbench.ops import Gelu, Tensor, pointwise

type Formula = Callable[..., Scalar]


def activation(name: str) -> Callable[[Formula], Formula]:
    """Register a formula of one element, whose keywords are the operator's attributes."""

    def register(formula: Formula) -> Formula:
        @lowers(name)
        @widened
        @wraps(formula)
        def lowering(*operands: Tensor, **attributes: Any) -> Tensor:
            return pointwise(formula.__name__, partial(formula, **attributes), *operands)

        return formula

    return register


@lowers("Relu")
def relu(x: Tensor) -> Tensor:
    return pointwise("relu", lambda v: apply("max", v, 0), x)


@activation("LeakyRelu")
def leaky_relu(x: Scalar, *, alpha: float = 0.01) -> Scalar:
    return select(x < 0, alpha * x, x)


@activation("PRelu")
def prelu(x: Scalar, slope: Scalar) -> Scalar:
    return select(x < 0, slope * x, x)


@activation("ThresholdedRelu")
def thresholded_relu(x: Scalar, *, alpha: float = 1.0) -> Scalar:
    return select(x > alpha, x, 0)


@activation("Elu")
def elu(x: Scalar, *, alpha: float = 1.0) -> Scalar:
    return select(x < 0, alpha * apply("expm1", x), x)


@activation("Selu")
def selu(x: Scalar, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Scalar:
    return gamma * elu(x, alpha=alpha)


@activation("Celu")
def celu(x: Scalar, *, alpha: float = 1.0) -> Scalar:
    return select(x < 0, alpha * apply("expm1", x / alpha), x)


@activation("Sigmoid")
def sigmoid(x: Scalar) -> Scalar:
    return 1.0 / (1.0 + apply("exp", -x))


@activation("HardSigmoid")
def hard_sigmoid(x: Scalar, *, alpha: float = 0.2, beta: float = 0.5) -> Scalar:
    return apply("max", apply("min", alpha * x + beta, 1), 0)


@activation("Swish")
def swish(x: Scalar, *, alpha: float = 1.0) -> Scalar:
    return x * sigmoid(alpha * x)


@activation("HardSwish")
def hard_swish(x: Scalar) -> Scalar:
    return x * hard_sigmoid(x, alpha=1 / 6)


@activation("Softplus")
def softplus(x: Scalar) -> Scalar:
    return apply("max", x, 0) + apply("log1p", apply("exp", -abs(x)))


@activation("Softsign")
def softsign(x: Scalar) -> Scalar:
    return x / (1.0 + abs(x))


@activation("Mish")
def mish(x: Scalar) -> Scalar:
    return x * apply("tanh", softplus(x))


@activation("Shrink")
def shrink(x: Scalar, *, bias: float = 0.0, lambd: float = 0.5) -> Scalar:
    real = x if is_float(x.dtype) else x.cast(FLOAT64)
    return select(real < -lambd, real + bias, select(real > lambd, real - bias, 0)).cast(x.dtype)


@lowers("Gelu")
@widened
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    one_of("approximate", approximate, ("none", "tanh"))
    return x.apply(Gelu(approximate == "tanh"))


@lowers("GeGLU")
@widened
def geglu(gate: Tensor, value: Tensor, *, approximate: str = "none") -> Tensor:
    require_shape(value, "second input", gate.shape)
    return gelu(gate, approximate=approximate) * value


@lowers("SwiGLU")
@widened
def swiglu(gate: Tensor, value: Tensor, *, alpha: float = 1.0) -> Tensor:
    require_shape(value, "second input", gate.shape)
    return pointwise("swiglu", lambda a, b: swish(a, alpha=alpha) * b, gate, value)
