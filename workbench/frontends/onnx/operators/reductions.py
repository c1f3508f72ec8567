"""Reductions, scans, softmax and normalisation."""

from collections.abc import Sequence
from functools import partial

from workbench.errors import ModelError
from workbench.frontends.onnx.registry import integers_in, lowers
from workbench.ops import BatchNorm, Norm, Scan, Softmax, Tensor, pointwise, primitive
from workbench.ops.broadcasting import normalize_axis


def reduction(
    kind: str,
    x: Tensor,
    axes: Tensor | Sequence[int] | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    chosen = [] if axes is None else integers_in(axes)
    return x if noop_with_empty_axes and not chosen else x.reduce(kind, chosen or None, bool(keepdims))


for _name, _kind in {"Sum": "add", "Prod": "mul", "Min": "min", "Max": "max", "Mean": "mean"}.items():
    lowers(f"Reduce{_name}")(partial(reduction, _kind))


@lowers("CumSum")
def cumulative_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return x.apply(Scan("add", normalize_axis(integers_in(axis)[0], x.rank), bool(exclusive), bool(reverse)))


def _from_axis_on(x: Tensor, axis: int) -> tuple[int, ...]:
    return tuple(range(normalize_axis(axis, x.rank), x.rank))


def softmax(log: bool, x: Tensor, *, axis: int = -1) -> Tensor:
    return x.apply(Softmax((normalize_axis(axis, x.rank),), log))


def flattening_softmax(log: bool, x: Tensor, *, axis: int = 1) -> Tensor:
    return x.apply(Softmax(_from_axis_on(x, axis), log))


for _name, _log in (("Softmax", False), ("LogSoftmax", True)):
    lowers(_name)(partial(flattening_softmax, _log))
    lowers(_name, since=13)(partial(softmax, _log))


@lowers("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    output_count: int,
) -> list[Tensor]:
    axes = _from_axis_on(x, axis)
    results = [x.apply(Norm(axes, epsilon), scale, bias)]
    if output_count > 1:
        mean = x.mean(axes, keepdims=True)
        variance = pointwise("square", lambda v, m: (v - m) * (v - m), x, mean).mean(axes, keepdims=True)
        results += [mean, 1.0 / primitive("sqrt", variance + epsilon)]
    return results


@lowers("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return x.apply(Norm(_from_axis_on(x, axis), epsilon, centred=False), scale)


@lowers("BatchNormalization")
def batch_norm(
    x: Tensor,
    *statistics: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Tensor:
    if training_mode or len(statistics) != 4:
        raise ModelError("only inference is supported, with a scale, a bias, a mean and a variance")
    along_channels = (each.cast(x.dtype).reshape([*each.shape, *[1] * (x.rank - 1 - each.rank)]) for each in statistics)
    return x.apply(BatchNorm(epsilon), *along_channels)
