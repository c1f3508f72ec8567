"""Operators that read an image at coordinates which are data."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.errors import ModelError
from workbench.frontends.onnx.operators.checks import one_of, require, require_rank, require_shape
from workbench.frontends.onnx.operators.interpolation import Tap, clamped, sample, taps_around, zero_outside
from workbench.frontends.onnx.operators.normalization import per_channel
from workbench.frontends.onnx.operators.precision import as_real, widened
from workbench.frontends.onnx.operators.windows import slides
from workbench.frontends.onnx.registry import lowers, sizes_in
from workbench.ir import Buffer, Int, Scalar
from workbench.ir.integers import product
from workbench.ir.scalar import apply, as_scalar, checked, const, iterate, select
from workbench.ops import Tensor, tabulate
from workbench.ops.views import unflatten


def _reflected(x: Scalar, extent: Int, align_corners: int) -> Scalar:
    """Folded back at the centres of the outer elements, or at their outer edges."""
    low, span = (0.0, as_scalar(extent - 1, x.dtype)) if align_corners else (-0.5, as_scalar(extent, x.dtype))
    phase = apply("rem", abs(x - low), 2 * span)
    return select(span > 0, low + apply("min", phase, 2 * span - phase), 0)


@lowers("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Tensor:
    one_of("mode", mode, ("linear", "bilinear", "nearest", "cubic", "bicubic"))
    one_of("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    require_rank(x, "input", 3)
    extents, image = x.shape[2:], as_real(x)
    require_shape(grid, "grid", [x.shape[0], *[None] * len(extents), len(extents)])

    def taps(unit: Scalar, extent: Int) -> list[Tap]:
        centre = (unit + 1) / 2 * (extent - 1) if align_corners else ((unit + 1) * extent - 1) / 2
        if mode == "nearest":
            found = [Tap(apply("round", centre), const(1, unit.dtype))]
        else:
            found = taps_around(centre, cubic=mode.endswith("cubic"))
        if padding_mode == "reflection":
            return [Tap(_reflected(tap.position, extent, align_corners), tap.weight) for tap in found]
        return zero_outside(found, extent) if padding_mode == "zeros" else found

    def element(index: list[Int], source: Buffer, points: Buffer) -> Scalar:
        # A point lists its coordinates from the last dimension to the first.
        units = [points[[index[0], *index[2:], d]].cast(image.dtype) for d in reversed(range(len(extents)))]
        return sample(source, index[:2], list(map(taps, units, extents)))

    return tabulate("grid_sample", (*x.shape[:2], *grid.shape[1:-1]), element, image, grid).cast(x.dtype)


@lowers("AffineGrid")
@widened
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    extents = (shape := sizes_in(size))[2:]
    if len(extents) not in (2, 3):
        raise ModelError(f"its size must have 4 or 5 extents, not {len(shape)}")
    require_shape(theta, "theta", [shape[0], len(extents), len(extents) + 1])

    def unit(position: Int, extent: Int) -> Scalar:
        i, n = as_scalar(position, theta.dtype), as_scalar(extent, theta.dtype)
        return select(n > 1, 2 * i / (n - 1) - 1, -1) if align_corners else (2 * i + 1) / n - 1

    def element(index: list[Int], matrices: Buffer) -> Scalar:
        batch, *point, row = index
        total = matrices[batch, row, len(extents)]
        for column, coordinate in enumerate(map(unit, reversed(point), reversed(extents))):
            total = total + matrices[batch, row, column] * coordinate
        return total

    return tabulate("affine_grid", (shape[0], *extents, len(extents)), element, theta)


@lowers("DeformConv")
@widened
def deformable_conv(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **attributes: Any,
) -> Tensor:
    """The samples are gathered once, and then multiplied with every filter."""
    window = slides(x.shape[2:], **{"kernel_shape": weights.shape[2:], **attributes})
    batch, channels, *extents = x.shape
    kernel, places = tuple(s.size for s in window), [s.count(n) for s, n in zip(window, extents, strict=True)]
    taps = product(kernel)
    for count in (group, offset_group):
        require(x, 1, "<=", count, "it needs at least one group")
        require(x, channels % count, "==", 0, f"the channels of {x.type} do not make {count} groups")
    require_shape(weights, "weights", [None, channels // group, *kernel])
    require_shape(offsets, "offset", [batch, offset_group * taps * len(window), *places])
    require_shape(mask, "mask", [batch, offset_group * taps, *places])

    def element(index: list[Int], source: Buffer, shifts: Buffer, gains: Buffer | None) -> Scalar:
        n, channel, tap, *place = index
        slot = channel // (channels // offset_group) * taps + tap
        around = []
        for d, (slide, step) in enumerate(zip(window, unflatten(tap, kernel), strict=True)):
            centre = shifts[[n, slot * len(window) + d, *place]] + slide.position(place[d], step)
            around.append(zero_outside(taps_around(centre), extents[d]))
        value = sample(source, [n, channel], around)
        return value if gains is None else value * gains[[n, slot, *place]]

    depth, filters = channels // group * taps, weights.shape[0]
    columns = tabulate("deformed_samples", (batch, channels, taps, *places), element, x, offsets, mask)
    sums = weights.reshape([group, filters // group, depth]) @ columns.reshape([batch, group, depth, product(places)])
    result = sums.reshape([batch, filters, *places])
    return result if bias is None else result + per_channel(bias, result)


def _over_cells(rows: Scalar, columns: Scalar, bound: Int, start: Scalar, step: Callable[..., Scalar]) -> Scalar:
    """Fold `step(so_far, row, column)` over a grid whose size is data, and at most `bound`."""

    def advance(_: Int, cell: Scalar, so_far: Scalar) -> list[Scalar]:
        return [cell + 1, step(so_far, cell // columns, cell % columns)]

    return iterate(bound, [as_scalar(0), start], advance, until=lambda cell, _: cell >= rows * columns)[1]


def _samples_inside(start: Scalar, spacing: Scalar, count: Scalar, extent: Int) -> tuple[Scalar, Scalar]:
    """The first of a bin's adaptive samples that may lie on the image, and how many may: a box can be of any size."""
    first = apply("max", apply("floor", (-1 - start) / spacing - 1), 0)
    return first, clamped(apply("min", count - first, apply("ceil", (extent + 1) / spacing) + 3), 2 * extent + 8)


@lowers("RoiAlign", since=16)
@widened
def roi_align(
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    one_of("mode", mode, ("avg", "max"))
    one_of("coordinate_transformation_mode", coordinate_transformation_mode, ("half_pixel", "output_half_pixel"))
    require_rank(x, "input", 4, 4)
    require_shape(rois, "rois", [None, 4])
    require_shape(images, "batch_indices", rois.shape[:1])
    half_pixel, bins, extents = (
        coordinate_transformation_mode == "half_pixel",
        (output_height, output_width),
        x.shape[2:],
    )
    combine = "add" if mode == "avg" else "max"

    def along(d: int, index: list[Int], boxes: Buffer) -> tuple[Callable[[Scalar], list[Tap]], Scalar, Scalar]:
        """The taps of each sample that is visited, how many are, and how many the bin has."""
        low, high = (boxes[index[0], corner + 1 - d] * spatial_scale - 0.5 * half_pixel for corner in (0, 2))
        size = (high - low if half_pixel else apply("max", high - low, 1)) / bins[d]
        count = const(sampling_ratio, x.dtype) if sampling_ratio > 0 else apply("max", apply("ceil", size), 0)
        start = low + size * index[2 + d]
        first, visited = const(0, x.dtype), as_scalar(sampling_ratio)
        if sampling_ratio <= 0:
            first, visited = _samples_inside(start, size / count, count, extents[d])

        def taps(number: Scalar) -> list[Tap]:
            centre = start + (first + number.cast(x.dtype) + 0.5) * size / count
            there = (centre >= -1) & (centre <= extents[d])
            around = taps_around(apply("min", apply("max", centre, 0), extents[d] - 1))
            return [Tap(tap.position, tap.weight, there) for tap in around]

        return taps, visited, count

    def element(index: list[Int], source: Buffer, boxes: Buffer, owners: Buffer) -> Scalar:
        (row_taps, rows, row_count), (column_taps, columns, column_count) = (along(d, index, boxes) for d in (0, 1))
        leading: list[Int | Scalar] = [checked(owners[index[0]], x.shape[0]), index[1]]

        def step(so_far: Scalar, row: Scalar, column: Scalar) -> Scalar:
            return apply(combine, so_far, sample(source, leading, [row_taps(row), column_taps(column)], combine))

        count = row_count * column_count
        bound = sampling_ratio**2 if sampling_ratio > 0 else product(2 * extent + 8 for extent in extents)
        if mode == "avg":
            return _over_cells(rows, columns, bound, const(0, x.dtype), step) / apply("max", count, 1)
        # Samples that were skipped lie off the image, where it is zero.
        visits_all = (count > 0) & (rows * columns).cast(x.dtype).eq(count)
        return _over_cells(rows, columns, bound, select(visits_all, const(-np.inf, x.dtype), 0), step)

    return tabulate("roi_align", (rois.shape[0], x.shape[1], *bins), element, x, rois, images)


@lowers("RoiAlign")
def unshifted_roi_align(x: Tensor, rois: Tensor, images: Tensor, **attributes: Any) -> Tensor:
    return roi_align(x, rois, images, **{"coordinate_transformation_mode": "output_half_pixel", **attributes})


@lowers("MaxRoiPool")
@widened
def max_roi_pool(x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Tensor:
    require_rank(x, "input", 4, 4)
    require_shape(rois, "rois", [None, 5])
    require(x, len(pooled_shape), "==", 2, "its pooled_shape must be a height and a width")

    def rounded(value: Scalar) -> Scalar:
        return select(value < 0, apply("ceil", value - 0.5), apply("floor", value + 0.5))

    def along(d: int, index: list[Int], boxes: Buffer) -> tuple[Scalar, Scalar]:
        low, high = (rounded(boxes[index[0], corner + 2 - d] * spatial_scale) for corner in (0, 2))
        size, room = apply("max", high - low + 1, 1) / pooled_shape[d], x.shape[2 + d] + 1
        start = clamped(low + apply("floor", size * index[2 + d]), room)
        return start, apply("max", clamped(low + apply("ceil", size * (index[2 + d] + 1)), room) - start, 0)

    def element(index: list[Int], source: Buffer, boxes: Buffer) -> Scalar:
        (top, rows), (left, columns) = (along(d, index, boxes) for d in (0, 1))
        image = checked(boxes[index[0], 0], x.shape[0])

        def step(so_far: Scalar, row: Scalar, column: Scalar) -> Scalar:
            place = checked(top + row, x.shape[2]), checked(left + column, x.shape[3])
            return apply("max", so_far, source[[image, index[1], *place]])

        start = select((rows * columns) > 0, const(-np.inf, x.dtype), 0)
        return _over_cells(rows, columns, product(x.shape[2:]), start, step)

    return tabulate("max_roi_pool", (rois.shape[0], x.shape[1], *pooled_shape), element, x, rois)
