"""The optimiser steps of `ai.onnx.preview.training`.

Each takes a rate and a step count, then all weights, all their gradients, and all of each kind of running state.
"""

from collections.abc import Callable, Sequence

from workbench.errors import ModelError
from workbench.frontends.onnx.operators.checks import one_of
from workbench.frontends.onnx.registry import lowers
from workbench.ir import Scalar
from workbench.ir.scalar import apply, select
from workbench.ops import Tensor, pointwise, primitive, where

_DOMAIN = "ai.onnx.preview.training"


def _for_each_weight(step: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor], kinds: int) -> list[Tensor]:
    count, extra = divmod(len(tensors), kinds)
    if extra:
        raise ModelError(f"it needs {kinds} tensors for each weight, but has {len(tensors)} in all")
    results = [step(*tensors[place::count]) for place in range(count)]
    return [result for kind in zip(*results, strict=True) for result in kind]


@lowers("Adagrad", domain=_DOMAIN)
def adagrad(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Tensor]:
    decayed = rate / (1 + count.cast(rate.dtype) * decay_factor)

    def step(x: Tensor, gradient: Tensor, squares: Tensor) -> list[Tensor]:
        gradient = norm_coefficient * x + gradient
        squares = squares + gradient * gradient
        return [x - decayed.cast(x.dtype) * gradient / (primitive("sqrt", squares) + epsilon), squares]

    return _for_each_weight(step, tensors, 3)


@lowers("Adam", domain=_DOMAIN)
def adam(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Tensor]:
    def unbiased(r: Scalar, t: Scalar) -> Scalar:
        return select(t > 0, r * apply("sqrt", 1 - apply("pow", beta, t)) / (1 - apply("pow", alpha, t)), r)

    corrected = pointwise("rate", unbiased, rate, count.cast(rate.dtype))

    def step(x: Tensor, gradient: Tensor, mean: Tensor, squares: Tensor) -> list[Tensor]:
        gradient = norm_coefficient * x + gradient
        mean, squares = alpha * mean + (1 - alpha) * gradient, beta * squares + (1 - beta) * gradient * gradient
        moved = x - corrected.cast(x.dtype) * mean / (primitive("sqrt", squares) + epsilon)
        return [(1 - norm_coefficient_post) * moved, mean, squares]

    return _for_each_weight(step, tensors, 4)


@lowers("Momentum", domain=_DOMAIN)
def momentum(
    rate: Tensor, count: Tensor, *tensors: Tensor, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> list[Tensor]:
    one_of("mode", mode, ("standard", "nesterov"))

    def step(x: Tensor, gradient: Tensor, velocity: Tensor) -> list[Tensor]:
        gradient = norm_coefficient * x + gradient
        velocity = alpha * velocity + where(count > 0, beta * gradient, gradient)
        return [x - rate.cast(x.dtype) * (velocity if mode == "standard" else gradient + alpha * velocity), velocity]

    return _for_each_weight(step, tensors, 3)
