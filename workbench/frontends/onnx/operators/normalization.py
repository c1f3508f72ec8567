"""Normalisation."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from workbench.frontends.onnx.operators.checks import one_of, require, require_rank, require_shape
from workbench.frontends.onnx.operators.elementwise import power
from workbench.frontends.onnx.operators.precision import dtype_of, widen, widened
from workbench.frontends.onnx.operators.reductions import from_axis_on
from workbench.frontends.onnx.registry import lowers
from workbench.ir import Buffer, Int, Scalar
from workbench.ir.kernel import loop_over
from workbench.ir.scalar import apply, inside, reduce, select
from workbench.ops import BatchNorm, Norm, Tensor, pointwise, primitive, tabulate, with_item


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance, with the reduced dimensions kept."""
    mean = x.mean(axes, keepdims=True)
    return mean, pointwise("square", lambda v, m: (v - m) * (v - m), x, mean).mean(axes, keepdims=True)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Values that start at the channel dimension, shaped to broadcast against `x`."""
    return values.cast(x.dtype).reshape([*values.shape, *[1] * (x.rank - 1 - values.rank)])


@lowers("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    wants_more: bool,
) -> list[Tensor]:
    axes = from_axis_on(x, axis)
    results = [x.apply(Norm(axes, epsilon), scale, bias)]
    if wants_more:
        mean, variance = moments(widen(x), axes)
        results += [each.cast(dtype_of(stash_type)) for each in (mean, 1.0 / primitive("sqrt", variance + epsilon))]
    return results


@lowers("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    norm = Norm(from_axis_on(x, axis), epsilon, centred=False)
    return x.apply(norm, scale) if x.dtype == scale.dtype else x.apply(norm).cast(scale.dtype) * scale


@lowers("BatchNormalization", since=14)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[Tensor]:
    wide = widen(x)
    operands = [per_channel(each, wide) for each in (scale, bias, mean, variance)]
    if not training_mode:
        return [wide.apply(BatchNorm(epsilon), *operands).cast(x.dtype)]
    measured = moments(wide, [0, *range(2, x.rank)] if spatial else [0])
    running = [old * momentum + new * (1 - momentum) for old, new in zip(operands[2:], measured, strict=True)]
    statistics = [each.reshape(mean.shape).cast(mean.dtype) for each in (*running, *measured)]
    return [wide.apply(BatchNorm(epsilon), *operands[:2], *measured).cast(x.dtype), *statistics]


@lowers("BatchNormalization")
def batch_norm_by_outputs(*inputs: Tensor, wants_more: bool, **attributes: Any) -> list[Tensor]:
    """Before opset 14, asking for the statistics is what selects training."""
    return batch_norm(*inputs, training_mode=wants_more, **attributes)


@lowers("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    require_rank(x, "input", 2)
    require_shape(scale, "scale", x.shape[1:2])
    require_shape(bias, "bias", x.shape[1:2])
    return x.apply(Norm(tuple(range(2, x.rank)), epsilon), per_channel(scale, x), per_channel(bias, x))


def group_norm(
    by_channel: bool,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    """The scale and the bias have a value for each group in opset 18, and for each channel since 21."""
    require_rank(x, "input", 2)
    require(x, 1, "<=", num_groups, "it needs at least one group")
    members = x.shape[1] // num_groups
    grouped = x.reshape([x.shape[0], num_groups, members, *x.shape[2:]])
    affine = (per_channel(each.reshape([num_groups, members if by_channel else 1]), grouped) for each in (scale, bias))
    return grouped.apply(Norm(tuple(range(2, grouped.rank)), epsilon), *affine).reshape(x.shape)


lowers("GroupNormalization")(partial(group_norm, False))
lowers("GroupNormalization", since=21)(partial(group_norm, True))


@lowers("MeanVarianceNormalization")
@widened
def mean_variance_norm(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    mean, variance = moments(x, axes or range(x.rank))
    return (x - mean) / (primitive("sqrt", variance) + epsilon)


@lowers("LpNormalization")
@widened
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    one_of("p", p, (1, 2))
    # Relative to the largest element, no square overflows or vanishes.
    peak = primitive("abs", x).reduce("max", [axis], keepdims=True)
    scaled = pointwise("scale", lambda v, top: v / select((top > 0) & (top < np.inf), top, 1), x, peak)
    total = (primitive("abs", scaled) if p == 1 else scaled * scaled).sum([axis], keepdims=True)
    norm = pointwise("norm", lambda v: select(v.eq(0), 1, v if p == 1 else apply("sqrt", v)), total)
    return scaled / norm


@lowers("LRN")
@widened
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    require_rank(x, "input", 2)
    require(x, 1, "<=", size, "its size must be positive")

    def energy(index: list[Int], source: Buffer) -> Scalar:
        tap = loop_over("tap", size)
        channel = index[1] + tap - (size - 1) // 2
        neighbour = source.load(with_item(index, 1, channel), inside(channel, x.shape[1]))
        return bias + alpha / size * reduce("add", [tap], neighbour * neighbour)

    return x / power(tabulate("neighbours", x.shape, energy, x), beta)
