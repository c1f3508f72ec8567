"""Resize and Upsample, one dimension at a time, through small tables of source positions and weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import reduce as fold
from typing import Any

import numpy as np

from workbench.errors import ModelError
from workbench.frontends.onnx.operators.casts import saturated
from workbench.frontends.onnx.operators.checks import distinct_axes, one_of, require, require_shape
from workbench.frontends.onnx.operators.interpolation import clamped, cubic_weight, linear_weight
from workbench.frontends.onnx.operators.precision import as_real
from workbench.frontends.onnx.operators.rearranging import repeated
from workbench.frontends.onnx.registry import array_in, lowers, sizes_in
from workbench.ir import Buffer, DType, Int, Scalar
from workbench.ir.integers import ceil_div, maximum, minimum, product
from workbench.ir.kernel import loop_over
from workbench.ir.scalar import apply, as_scalar, checked, reduce, select
from workbench.ir.types import FLOAT32, FLOAT64, is_float
from workbench.ops import Gather, Tensor, pointwise, primitive, tabulate, with_item

_COORDINATES = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)  # fmt: skip
_ROUNDINGS = {
    "round_prefer_floor": lambda x: apply("ceil", x - 0.5),
    "round_prefer_ceil": lambda x: apply("floor", x + 0.5),
    "floor": lambda x: apply("floor", x),
    "ceil": lambda x: apply("ceil", x),
}
_MOST_UNROLLED_TAPS = 4


@dataclass(frozen=True)
class Stretch:
    """What happens to one dimension. Its scale is `numerator / denominator`, which need not be `new / old`."""

    axis: int
    old: Int
    new: Int
    numerator: Int
    denominator: Int
    region: tuple[int, int] = (0, 0)  # where its start and its end are in `roi`

    def scale(self, dtype: DType) -> Scalar:
        return (as_scalar(self.numerator, FLOAT64) / as_scalar(self.denominator, FLOAT64)).cast(dtype)


@dataclass(frozen=True)
class Method:
    """The attributes that say how to resample."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0
    antialias: int = 0

    def __post_init__(self) -> None:
        one_of("mode", self.mode, ("nearest", "linear", "cubic"))
        one_of("coordinate_transformation_mode", self.coordinate_transformation_mode, _COORDINATES)
        one_of("nearest_mode", self.nearest_mode, _ROUNDINGS)

    @property
    def crops(self) -> bool:
        return self.coordinate_transformation_mode == "tf_crop_and_resize"

    def coordinate(self, stretch: Stretch, position: Int, roi: Buffer | None, dtype: DType) -> Scalar:
        """Where in the input a position of the result lies."""
        y, old, new = (as_scalar(each, dtype) for each in (position, stretch.old, stretch.new))
        scale, kind = stretch.scale(dtype), self.coordinate_transformation_mode
        centred = (y + 0.5) / scale - 0.5
        if roi is not None:
            start, end = (roi[place].cast(dtype) for place in stretch.region)
            spread = start * (old - 1) + y * (end - start) * (old - 1) / (new - 1)
            return select(new > 1, spread, 0.5 * (start + end) * (old - 1))
        return {
            "half_pixel": centred,
            "half_pixel_symmetric": old / 2 * (1 - new / (scale * old)) + centred,
            "pytorch_half_pixel": select(new > 1, centred, 0),
            "asymmetric": y / scale,
            "tf_half_pixel_for_nn": (y + 0.5) / scale,
        }.get(kind) or select(new > 1, y * (old - 1) / (new - 1), 0)

    def repeats(self, stretch: Stretch) -> int | None:
        """How often each element repeats, if that is all that happens."""
        times, rest = stretch.numerator // stretch.denominator, stretch.numerator % stretch.denominator
        if not isinstance(times, int) or rest != 0 or stretch.new != times * stretch.old or self.crops:
            return None
        kind, rounds = self.coordinate_transformation_mode, self.nearest_mode.startswith("round")
        if times == 1:
            return 1
        by_floor = kind in ("asymmetric", "tf_half_pixel_for_nn") and self.nearest_mode == "floor"
        by_centres = kind in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel") and rounds
        return times if self.mode == "nearest" and (by_floor or by_centres) else None

    def nearest(self, x: Tensor, stretch: Stretch, roi: Tensor | None) -> Tensor:
        def source(index: list[Int], region: Buffer | None) -> Scalar:
            # In float32, ties fall where ONNX Runtime and PyTorch put them.
            rounded = _ROUNDINGS[self.nearest_mode](self.coordinate(stretch, index[0], region, FLOAT32))
            return clamped(rounded, stretch.old)

        return x.apply(Gather(stretch.axis), tabulate("resize_sources", [stretch.new], source, roi, graph=x.graph))

    def interpolate(self, x: Tensor, stretch: Stretch, roi: Tensor | None) -> Tensor:
        radius = 1 if self.mode == "linear" else 2
        shrinking = ceil_div(radius * stretch.denominator, maximum(stretch.numerator, 1))
        reach = maximum(shrinking, radius) if self.antialias else radius

        def neighbour(index: list[Int], region: Buffer | None) -> tuple[Scalar, Scalar]:
            centre = self.coordinate(stretch, index[1], region, FLOAT64)
            position = apply("floor", centre) + (index[0] + 1 - reach)
            return position, position - centre

        def source(index: list[Int], region: Buffer | None) -> Scalar:
            return clamped(neighbour(index, region)[0], stretch.old)

        def weight(index: list[Int], region: Buffer | None) -> Scalar:
            position, distance = neighbour(index, region)
            if self.antialias:
                distance = distance * apply("min", stretch.scale(FLOAT64), 1)
            share = linear_weight(distance) if self.mode == "linear" else cubic_weight(distance, self.cubic_coeff_a)
            return select((position >= 0) & (position < stretch.old), share, 0) if self.exclude_outside else share

        def element(index: list[Int], data: Buffer, sources: Buffer, weights: Buffer) -> Scalar:
            def term(tap: Int) -> Scalar:
                place = checked(sources[tap, index[stretch.axis]], stretch.old)
                return data[with_item(index, stretch.axis, place)] * weights[tap, index[stretch.axis]]

            if isinstance(taps, int) and taps <= _MOST_UNROLLED_TAPS:
                return fold(Scalar.__add__, map(term, range(taps)))
            return reduce("add", [tap := loop_over("tap", taps)], term(tap))

        taps = 2 * reach
        sources = tabulate("resize_sources", [taps, stretch.new], source, roi, graph=x.graph)
        weights = tabulate("resize_weights", [taps, stretch.new], weight, roi, graph=x.graph)
        if self.antialias or self.exclude_outside:
            weights = pointwise(
                "normalize", lambda w, total: w / select(total.eq(0), 1, total), weights, weights.sum([0])
            )
        shape = with_item(x.shape, stretch.axis, stretch.new)
        return tabulate("resize", shape, element, x, sources, weights.cast(x.dtype))

    def extrapolate(self, x: Tensor, stretches: Sequence[Stretch], roi: Tensor) -> Tensor:
        def element(index: list[Int], data: Buffer, region: Buffer) -> Scalar:
            value = data[index]
            for stretch in stretches:
                centre = self.coordinate(stretch, index[stretch.axis], region, FLOAT32)
                outside = (centre < 0) | (centre > stretch.old - 1)
                value = select(outside, as_scalar(self.extrapolation_value, x.dtype), value)
            return value

        return tabulate("extrapolate", x.shape, element, x, roi)

    def apply(self, x: Tensor, stretches: Sequence[Stretch], roi: Tensor | None = None) -> Tensor:
        result = x if self.mode == "nearest" else as_real(x)
        # The last dimension's reads are scattered, so it goes first, while an enlarged image is still small.
        for stretch in sorted(stretches, key=lambda each: -each.axis):
            require(x, minimum(stretch.new, 1), "<=", stretch.old, "an empty dimension cannot be enlarged")
            if (times := self.repeats(stretch)) is None:
                result = (self.nearest if self.mode == "nearest" else self.interpolate)(result, stretch, roi)
            elif times != 1:
                result = repeated(result, stretch.axis, times, stretch.new)
        if roi is not None:
            result = self.extrapolate(result, stretches, roi)
        if is_float(x.dtype) or result.dtype == x.dtype:
            return result.cast(x.dtype)
        if x.dtype.itemsize == 8:
            return primitive("round", result).cast(x.dtype)
        return pointwise("cast", lambda v: saturated(v, x.dtype), result)


def _by_scale(x: Tensor, axis: int, scale: float) -> Stretch:
    if not 0 < scale < math.inf:
        raise ModelError(f"a scale must be positive and finite, but one is {scale}")
    # A scale of 0.7 means 7/10, though its float32 is a little less.
    simple = Fraction(scale).limit_denominator(1 << 12)
    ratio = simple if np.float32(float(simple)) == np.float32(scale) else Fraction(scale)
    old = x.shape[axis]
    new = (
        int(np.float32(scale) * np.float32(old)) if isinstance(old, int) else old * ratio.numerator // ratio.denominator
    )
    return Stretch(axis, old, new, ratio.numerator, ratio.denominator)


def _by_sizes(x: Tensor, axes: Sequence[int], sizes: Sequence[Int], policy: str) -> list[Stretch]:
    one_of("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    olds = [x.shape[axis] for axis in axes]
    if policy == "stretch":
        return [Stretch(axis, old, new, new, old) for axis, old, new in zip(axes, olds, sizes, strict=True)]
    # Over a common denominator, the least or the greatest of the scales is still an integer expression.
    numerators = (product(with_item(olds, d, size)) for d, size in enumerate(sizes))
    top, bottom = fold(minimum if policy == "not_larger" else maximum, numerators), product(olds)
    return [
        Stretch(axis, old, (2 * top * old + bottom) // (2 * bottom), top, bottom)
        for axis, old in zip(axes, olds, strict=True)
    ]


def _one_each(values: Sequence[Any], axes: Sequence[int]) -> Sequence[Any]:
    if len(values) != len(axes):
        raise ModelError(f"it needs {len(axes)} scales or sizes, not {len(values)}")
    return values


@lowers("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **attributes: Any,
) -> Tensor:
    method = Method(**attributes)
    dimensions = distinct_axes(axes, x.rank)
    if sizes is not None and sizes.type.size != 0:
        require(x, 0 if scales is None else scales.type.size, "==", 0, "it has both scales and sizes")
        stretches = _by_sizes(x, dimensions, _one_each(sizes_in(sizes), dimensions), keep_aspect_ratio_policy)
    else:
        factors = _one_each([] if scales is None else array_in(scales).ravel().tolist(), dimensions)
        stretches = [_by_scale(x, axis, scale) for axis, scale in zip(dimensions, factors, strict=True)]
    if not method.crops or roi is None or roi.type.size == 0:
        return method.apply(x, stretches)
    require_shape(roi, "roi", [2 * len(dimensions)])
    return method.apply(x, [replace(s, region=(d, d + len(stretches))) for d, s in enumerate(stretches)], roi)


@lowers("Resize", "Upsample")
def upsample(x: Tensor, scales: Tensor | Sequence[float], *, mode: str = "nearest") -> Tensor:
    """Before opset 11, coordinates are asymmetric, and `nearest` rounds down when enlarging and up when shrinking."""
    factors = _one_each(array_in(scales).ravel().tolist() if isinstance(scales, Tensor) else scales, range(x.rank))
    stretches = [_by_scale(x, axis, scale) for axis, scale in enumerate(factors)]
    if mode != "nearest":
        return Method("linear" if mode == "bilinear" else mode, "asymmetric").apply(x, stretches)
    for stretch, scale in zip(stretches, factors, strict=True):
        x = Method(mode, "asymmetric", "floor" if scale >= 1 else "ceil").apply(x, [stretch])
    return x
