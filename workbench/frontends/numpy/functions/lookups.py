"""Functions that read or write at positions which are data."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from workbench.frontends.numpy.array import as_array, cast, computed
from workbench.frontends.numpy.axes import along, flat_or_along
from workbench.frontends.numpy.dispatch import implements
from workbench.frontends.numpy.elementwise import record
from workbench.frontends.numpy.indexing import as_indices
from workbench.frontends.numpy.selection import Positions
from workbench.ir import Buffer, Int, Scalar
from workbench.ir.scalar import as_scalar, checked, checked_count, iterate, select
from workbench.ir.types import INT64
from workbench.ops import tabulate


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Any:
    a, axis = flat_or_along(a, axis)
    places = as_indices(indices)
    places = cast(places, np.intp) if places.dtype.kind in "biu" else places
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    if mode != "raise":
        places = places % a.shape[axis] if mode == "wrap" else np.clip(places, 0, a.shape[axis] - 1)
    return a[along(axis, places)].copy()


def _along_axis(arr: Any, indices: Any, axis: int | None) -> tuple[Any, tuple[Any, ...]]:
    arr, indices = as_array(arr), as_array(indices)
    arr, axis = (arr.reshape(-1), 0) if axis is None else (arr, normalize_axis_index(axis, arr.ndim))
    if indices.ndim != arr.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    grid = np.indices(arr.shape, sparse=True)
    return arr, (*grid[:axis], indices, *grid[axis + 1 :])


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    arr, key = _along_axis(arr, indices, axis)
    return arr[key]


@implements(np.put_along_axis, view=True)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    arr, key = _along_axis(arr, indices, axis)
    arr[key] = values


@implements(np.copyto, view=True)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    dst = as_array(dst)
    source = as_array(src, np.result_type(dst, src) if type(src) in (int, float) else None)
    if not np.can_cast(source.dtype, dst.dtype, casting):
        raise TypeError(f"cannot cast from {source.dtype} to {dst.dtype} with casting rule {casting!r}")
    dst[...] = source if where is True else np.where(where, cast(source, dst.dtype), dst)


@implements(np.fill_diagonal, view=True)
def fill_diagonal(a: Any, val: Any) -> None:
    a = as_array(a)
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError("the array must be a matrix, or have equal dimensions")
    places, values = np.arange(min(a.shape)), as_array(val, a.dtype).ravel()
    a[(places,) * a.ndim] = values if values.size == 1 else values[places % values.size]


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    table, values = as_array(a), as_array(v)
    dtype, (length,) = np.result_type(table.dtype, values.dtype), table.shape

    def below(x: Scalar, y: Scalar) -> Scalar:
        return (x < y) | (y.ne(y) & x.eq(x))  # NaN sorts last

    def position(index: list[Int], entries: Buffer, wanted: Buffer) -> Scalar:
        def halve(_: Any, low: Scalar, high: Scalar) -> list[Scalar]:
            middle = (low + high) >> 1
            entry = entries[checked(middle, length)]
            after = ~below(wanted[index], entry) if side == "right" else below(entry, wanted[index])
            return [select(after, middle + 1, low), select(after, high, middle)]

        return iterate(length.bit_length(), [as_scalar(0), as_scalar(length)], halve, lambda low, high: low >= high)[0]

    return computed(tabulate("searchsorted", values.shape, position, *(cast(x, dtype).tensor for x in (table, values))))


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = (cast(as_array(each), np.float64) for each in (x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape:
        raise ValueError("fp and xp are not of the same length")
    start = np.clip(searchsorted(xp, x, "right") - 1, 0, len(xp) - 1)
    stop = np.minimum(start + 1, len(xp) - 1)
    line = (fp[stop] - fp[start]) / (xp[stop] - xp[start]) * (x - xp[start]) + fp[start]
    ends = [fp[0] if left is None else left, fp[-1] if right is None else right]
    return np.select([x < xp[0], x > xp[-1], x == xp[start]], [*ends, fp[start]], line)[()]


@implements(np.putmask, view=True)
def putmask(a: Any, mask: Any, values: Any) -> None:
    a, values = as_array(a), as_array(values, a.dtype).ravel()
    repeated = values if values.size in (1, a.size) else values[np.arange(a.size) % values.size]
    copyto(a, repeated.reshape(a.shape if values.size > 1 else ()), "unsafe", as_array(mask).reshape(a.shape))


@implements(np.nonzero)
def nonzero(a: Any) -> tuple[Positions, ...]:
    mask = cast(a, np.bool_).snapshot()
    return tuple(Positions(mask, dimension) for dimension in range(a.ndim))


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> Positions:
    return nonzero(a.ravel())[0]


@implements(np.isin)
def isin(element: Any, test_elements: Any, *, invert: bool = False) -> Any:
    found = np.any(as_array(element)[..., None] == as_array(test_elements).ravel(), -1)
    return ~found if invert else found


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any) -> tuple[Any, ...]:
    extents = np.broadcast_shapes(shape)
    indices = record("unravel_index", lambda i: checked_count(i, math.prod(extents) - 1), [indices], [INT64])
    return tuple(indices // math.prod(extents[d + 1 :]) % extent for d, extent in enumerate(extents))


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    bins, side = as_array(bins), "left" if right else "right"
    rising, falling = searchsorted(bins, x, side), len(bins) - searchsorted(bins[::-1], x, side)
    return np.where(bins[0] <= bins[-1], rising, falling)[()]
