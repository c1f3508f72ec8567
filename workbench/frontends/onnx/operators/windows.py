"""Pooling, and the window attributes that it shares with convolution."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from workbench.errors import ModelError
from workbench.frontends.onnx.operators.checks import require, require_shape
from workbench.frontends.onnx.operators.elementwise import power
from workbench.frontends.onnx.operators.precision import widened
from workbench.frontends.onnx.registry import integers_in, lowers, sizes_in
from workbench.ir import ROW_MAJOR, Buffer, Int, Layout, Scalar, Shape
from workbench.ir.integers import ceil_div, maximum, product
from workbench.ir.kernel import grid
from workbench.ir.scalar import all_of, as_scalar, const, inside, reduce, select
from workbench.ops import Fill, Pool, ScatterElements, Slide, Tensor, primitive, tabulate
from workbench.ops.views import unflatten


def slides(
    extents: Shape,
    *,
    kernel_shape: Sequence[Int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> tuple[Slide, ...]:
    """The window attributes that these operators share."""
    if not (count := len(extents)):
        raise ModelError("its input has no dimension after the batch and the channels")
    strides, dilations, pads = strides or [1] * count, dilations or [1] * count, pads or [0] * 2 * count
    if not count == len(kernel_shape) == len(strides) == len(dilations) == len(pads) / 2:
        raise ModelError(f"its window attributes do not have the {count} dimensions of {list(extents)}")
    sizes, result = integers_in(kernel_shape), []
    for d, extent in enumerate(extents):
        slide = Slide(sizes[d], strides[d], dilations[d])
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


def extent_before(slide: Slide, count: Int) -> Int:
    """The least extent over which a window takes `count` places."""
    return (count - 1) * slide.stride + slide.span - slide.before - slide.after


def _peak_positions(x: Tensor, peaks: Tensor, window: Sequence[Slide], column_major: bool) -> Tensor:
    """Where in the flattened input each window's first maximum lies."""
    extents = x.shape[2:]

    def element(index: list[Int], source: Buffer, best: Buffer) -> Scalar:
        taps = grid(tuple(slide.size for slide in window), "k")
        positions = [slide.position(place, tap) for slide, place, tap in zip(window, index[2:], taps, strict=True)]
        there = all_of(map(inside, positions, extents))
        value = source.load([*index[:2], *positions], there)
        wins = there & (value.eq(best[index]) | value.ne(value))
        first = reduce("min", taps, select(wins, ROW_MAJOR.offset(extents, positions), product(extents)))
        if column_major:
            digits: Any = unflatten(first, extents)  # type: ignore[arg-type]
            first = Layout(tuple(reversed(range(len(extents))))).offset(extents, digits)
        return first + as_scalar((index[0] * x.shape[1] + index[1]) * product(extents))

    return tabulate("maxpool_indices", peaks.shape, element, x, peaks)


@lowers("MaxPool")
def max_pool(x: Tensor, *, storage_order: int = 0, wants_more: bool, **attributes: Any) -> list[Tensor]:
    window = slides(x.shape[2:], **attributes)
    peaks = x.apply(Pool("max", window))
    return [peaks, _peak_positions(x, peaks, window, bool(storage_order))] if wants_more else [peaks]


@lowers("MaxUnpool")
def max_unpool(x: Tensor, indices: Tensor, output_shape: Tensor | None = None, **window: Any) -> Tensor:
    require_shape(indices, "indices", x.shape)
    inferred = [*x.shape[:2], *map(extent_before, slides(x.shape[2:], **window), x.shape[2:])]
    shape = inferred if output_shape is None else sizes_in(output_shape)
    zeros = Tensor.of(x.graph, Fill(const(0, x.dtype), (product(shape),)))
    return zeros.apply(ScatterElements(), indices.reshape([x.type.size]), x.reshape([x.type.size])).reshape(shape)


@lowers("AveragePool")
def average_pool(x: Tensor, *, count_include_pad: int = 0, **window: Any) -> Tensor:
    return x.apply(Pool("mean", slides(x.shape[2:], **window), bool(count_include_pad)))


def _powers(x: Tensor, p: int) -> Tensor:
    require(x, 1, "<=", p, "its p must be positive")
    return power(primitive("abs", x), p)


@lowers("LpPool")
@widened
def lp_pool(x: Tensor, *, p: int = 2, **window: Any) -> Tensor:
    return power(_powers(x, p).apply(Pool("sum", slides(x.shape[2:], **window))), 1 / p)


@lowers("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(range(2, x.rank), keepdims=True)


@lowers("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.reduce("max", range(2, x.rank), keepdims=True)


@lowers("GlobalLpPool")
@widened
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return power(_powers(x, p).sum(range(2, x.rank), keepdims=True), 1 / p)
