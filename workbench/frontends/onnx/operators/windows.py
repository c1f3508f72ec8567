"""Convolution and pooling."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from workbench.errors import ModelError
from workbench.frontends.onnx.registry import lowers
from workbench.ir.integers import ceil_div, maximum
from workbench.ops import Conv, Pool, Slide, Tensor


def slides(
    x: Tensor,
    *,
    kernel_shape: Sequence[Any],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> tuple[Slide, ...]:
    """The window attributes that these operators share."""
    count = x.rank - 2
    strides, dilations, pads = strides or [1] * count, dilations or [1] * count, pads or [0] * 2 * count
    if not count == len(kernel_shape) == len(strides) == len(dilations) == len(pads) / 2:
        raise ModelError(f"its window attributes do not have the {count} dimensions of {x.type}")
    if not all(isinstance(size, int) for size in kernel_shape):
        raise ModelError(f"its window, {list(kernel_shape)}, must have a fixed size")
    result = []
    for d, extent in enumerate(x.shape[2:]):
        slide = Slide(kernel_shape[d], strides[d], dilations[d])
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            needed = maximum((ceil_div(extent, slide.stride) - 1) * slide.stride + slide.span - extent, 0)
            before = needed // 2 if auto_pad == "SAME_UPPER" else needed - needed // 2
            slide = replace(slide, before=before, after=needed - before)
        elif auto_pad in ("NOTSET", ""):
            slide = replace(slide, before=pads[d], after=pads[count + d], ceil=bool(ceil_mode))
        elif auto_pad != "VALID":
            raise ModelError(f"there is no auto_pad mode {auto_pad!r}")
        result.append(slide)
    return tuple(result)


@lowers("Conv")
def conv(x: Tensor, weights: Tensor, bias: Tensor | None = None, *, group: int = 1, **window: Any) -> Tensor:
    return x.apply(Conv(slides(x, **{"kernel_shape": weights.shape[2:], **window}), group), weights, bias)


@lowers("MaxPool")
def max_pool(x: Tensor, *, storage_order: int = 0, **window: Any) -> Tensor:
    return x.apply(Pool("max", slides(x, **window)))


@lowers("AveragePool")
def average_pool(x: Tensor, *, count_include_pad: int = 0, **window: Any) -> Tensor:
    return x.apply(Pool("mean", slides(x, **window), bool(count_include_pad)))


@lowers("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(range(2, x.rank), keepdims=True)


@lowers("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.reduce("max", range(2, x.rank), keepdims=True)
