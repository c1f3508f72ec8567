"""Reshaping, slicing, joining and padding."""

import itertools
from collections.abc import Sequence
from functools import partial

from workbench.errors import ModelError
from workbench.frontends.onnx.operators.checks import distinct_axes, require
from workbench.frontends.onnx.operators.spelling import one_if_long_enough, spelled_like
from workbench.frontends.onnx.registry import integers_in, lowers, sizes_in
from workbench.ir import Int
from workbench.ir.integers import ceil_div, maximum, minimum, product, total
from workbench.ops import Pad, Slice, Tensor, concat, with_item
from workbench.ops.broadcasting import normalize_axis

type Integers = Tensor | Sequence[Int]

_FAR = (1 << 31) - 1  # exporters that think in int32 end a slice here


@lowers("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    extents = spelled_like(x, sizes_in(shape))
    if not allowzero and 0 in extents[x.rank :]:
        raise ModelError(f"the shape {extents} copies an extent that {x.type} does not have")
    return x.reshape(x.shape[d] if extent == 0 and not allowzero else extent for d, extent in enumerate(extents))


@lowers("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if not -x.rank <= axis <= x.rank:
        raise ModelError(f"{x.type} cannot be flattened at axis {axis}")
    return x.reshape([product(x.shape[:axis]), product(x.shape[axis:])])


@lowers("Unsqueeze")
def unsqueeze(x: Tensor, axes: Integers) -> Tensor:
    chosen = integers_in(axes)
    return x.unsqueeze(distinct_axes(chosen, x.rank + len(chosen)))


@lowers("Squeeze")
def squeeze(x: Tensor, axes: Integers | None = None) -> Tensor:
    if axes is not None and (chosen := integers_in(axes)):
        for axis in chosen:
            require(x, x.shape[normalize_axis(axis, x.rank)], "==", 1, f"axis {axis} of {x.type} cannot be squeezed")
        return x.squeeze(chosen)
    # The rank depends on which extents are 1, so symbolic ones must wait for their values.
    return x.reshape(extent for extent in integers_in(x.shape) if extent != 1)


@lowers("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return x.T if perm is None else x.transpose(perm)


@lowers("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return x.expand(spelled_like(x, sizes_in(shape)))


@lowers("Concat")
def concatenate(*tensors: Tensor, axis: int) -> Tensor:
    return concat(tensors, axis)


@lowers("Slice")
def slice_of(
    x: Tensor, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Integers | None = None
) -> Tensor:
    firsts, lasts = sizes_in(starts), sizes_in(ends)
    dimensions = distinct_axes(range(len(firsts)) if axes is None else axes, x.rank)
    strides = [1] * len(firsts) if steps is None else integers_in(steps)
    if not len(firsts) == len(lasts) == len(dimensions) == len(strides):
        raise ModelError("its starts, ends, axes and steps differ in length")
    cuts: dict[int, tuple[Int | None, Int | None, int]] = {}
    for axis, first, last, step in zip(dimensions, firsts, lasts, strides, strict=True):
        extent = x.shape[axis]
        if step < 0 and isinstance(first, int) and first < -1:
            # Going backwards from before the beginning, ONNX starts at element 0 where Python takes nothing.
            first = maximum(max(first, -(1 << 40)), -extent)
        if isinstance(last, int) and not isinstance(extent, int) and _FAR <= abs(last) < 1 << 32:
            # Taking this to mean "the end" keeps the result's extent the same symbol as the input's.
            require(x, extent, "<=", abs(last) - 1, f"its slice is taken to reach the end of {x.type}")
            last <<= 33
        cuts[axis] = first, last, step
    return x.slice(cuts, partial(one_if_long_enough, x))


@lowers("Split")
def split_into_parts(
    x: Tensor, split: Integers | None = None, *, axis: int = 0, num_outputs: int | None = None, output_count: int
) -> list[Tensor]:
    axis = normalize_axis(axis, x.rank)
    extent = x.shape[axis]
    if split is None:
        share = ceil_div(extent, output_count)
        lengths = [minimum(share, maximum(extent - part * share, 0)) for part in range(output_count)]
    else:
        lengths = sizes_in(split)
        reason = f"the parts {lengths} do not make up {x.type}"
        require(x, total(lengths), "==", extent, reason)
        for length in lengths:
            require(x, 0, "<=", length, reason)
    if (parts := len(lengths) if num_outputs is None else num_outputs) != output_count:
        raise ModelError(f"it makes {parts} parts, but has {output_count} outputs")

    def part(start: Int, length: Int) -> Tensor:
        starts = tuple(start if d == axis else 0 for d in range(x.rank))
        return x.apply(Slice(starts, (1,) * x.rank, tuple(with_item(x.shape, axis, length))))

    return list(map(part, itertools.accumulate([0, *lengths]), lengths))


@lowers("Pad", since=11)
def pad(
    x: Tensor, pads: Integers, fill: Tensor | None = None, axes: Tensor | None = None, *, mode: str = "constant"
) -> Tensor:
    amounts = sizes_in(pads)
    dimensions = distinct_axes(axes, x.rank)
    if len(amounts) != 2 * len(dimensions):
        raise ModelError(f"it needs {2 * len(dimensions)} amounts of padding, not {len(amounts)}")
    before, after = (dict(zip(dimensions, amounts[start:], strict=False)) for start in (0, len(dimensions)))
    op = Pad(tuple(before.get(d, 0) for d in range(x.rank)), tuple(after.get(d, 0) for d in range(x.rank)), mode)
    return x.apply(op, fill if mode == "constant" and fill and fill.type.size != 0 else None)


@lowers("Pad")
def pad_by_attributes(x: Tensor, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0) -> Tensor:
    return pad(x, pads, Tensor.constant(x.graph, value, x.dtype), mode=mode)


@lowers("CenterCropPad")
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    dimensions = distinct_axes(axes, x.rank)
    if len(extents := sizes_in(shape)) != len(dimensions):
        raise ModelError(f"it needs {len(dimensions)} extents, not {len(extents)}")
    wanted = dict(zip(dimensions, extents, strict=True))
    growth = [wanted.get(d, extent) - extent for d, extent in enumerate(x.shape)]
    before = tuple(maximum(change, 0) // 2 - maximum(-change, 0) // 2 for change in growth)
    return x.apply(Pad(before, tuple(change - first for change, first in zip(growth, before, strict=True))))
