"""Functions that put pieces of arrays together."""

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from workbench.frontends.numpy.array import as_array, cast, computed, run_now
from workbench.frontends.numpy.axes import along, axes_of, flat_or_along
from workbench.frontends.numpy.dispatch import Traced, dispatch, implements, leaves
from workbench.frontends.numpy.indexing import as_indices, stand_in
from workbench.frontends.numpy.source import TraceError
from workbench.frontends.numpy.strips import joined
from workbench.ops import Pad


@implements(np.concatenate)
def concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Any:
    if axis is None and dtype is None:  # the one case that takes Python's numbers, which adapt to the arrays' type
        samples = [each if type(each) in (int, float) else np.empty(0, as_array(each).dtype) for each in arrays]
        dtype = np.concatenate(samples, axis=None).dtype
    pieces: list[Any] = [as_array(each).ravel() if axis is None else as_array(each) for each in arrays]
    axis = normalize_axis_index(axis or 0, pieces[0].ndim)
    empty = np.concatenate(
        [stand_in(each.shape, each.dtype)[along(axis, slice(0))] for each in pieces], axis, dtype=dtype
    )
    tensors = [cast(each, empty.dtype).tensor for each in [each for each in pieces if each.shape[axis]] or pieces[:1]]
    return computed(joined(tensors, axis))


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Any:
    pieces: list[Any] = list(map(as_array, arrays))
    if len({each.shape for each in pieces}) != 1:
        raise ValueError("all input arrays must have the same shape")
    return concatenate([np.expand_dims(each, axis) for each in pieces], axis, dtype=dtype)


implements(np.vstack)(lambda tup: concatenate([np.atleast_2d(each) for each in tup], 0))
implements(np.dstack)(lambda tup: concatenate([np.atleast_3d(each) for each in tup], 2))
implements(np.hstack)(lambda tup: concatenate([np.atleast_1d(each) for each in tup], int(np.ndim(tup[0]) > 1)))
implements(np.append)(lambda arr, values, axis=None: concatenate([as_array(arr), as_array(values)], axis))


@implements(np.column_stack)
def column_stack(tup: Any) -> Any:
    return concatenate([each if np.ndim(each) > 1 else np.reshape(each, (-1, 1)) for each in tup], 1)


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return roll(a.ravel(), shift, 0).reshape(a.shape)
    result = a.copy()
    for places, dimension in np.broadcast(shift, normalize_axis_tuple(axis, a.ndim, allow_duplicate=True)):
        if a.shape[dimension] and (cut := -int(places) % a.shape[dimension]):
            pieces = [result[along(dimension, part)] for part in (slice(cut, None), slice(cut))]
            result = concatenate(pieces, int(dimension))
    return result


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    array = as_array(array)
    if isinstance(pad_width, dict):
        raise TraceError("np.pad cannot be traced with a dict of widths; give a pair for each axis")
    widths = np.broadcast_to(np.asarray(pad_width), (array.ndim, 2))
    before, after = map(tuple, widths.T.tolist())
    if mode in ("edge", "wrap", "reflect"):
        return computed(array.tensor.apply(Pad(before, after, mode)))
    if mode == "symmetric":
        for axis, extent in enumerate(array.shape):
            array = array[along(axis, np.pad(np.arange(extent), widths[axis], "symmetric"))]
        return array
    if mode != "constant":
        raise TraceError(f"np.pad cannot be traced in mode {mode!r}; constant, edge, wrap, reflect and symmetric can")
    fills: Any = cast(as_array(constant_values), array.dtype)
    if fills.size == 1:
        zero = fills.known is not None and not any(fills.known.tobytes())
        return computed(array.tensor.apply(Pad(before, after), None if zero else fills.tensor))
    for axis, side in np.ndindex(array.ndim, 2):
        one_side = np.zeros_like(widths)
        one_side[axis, side] = widths[axis, side]
        array = pad(array, one_side, constant_values=np.broadcast_to(fills, widths.shape)[axis, side])
    return array


@implements(np.tile)
def tile(A: Any, reps: Any) -> Any:
    counts = np.atleast_1d(np.asarray(reps)).tolist()
    rank = max(A.ndim, len(counts))
    pairs = list(zip([1] * (rank - len(counts)) + counts, (1,) * (rank - A.ndim) + A.shape, strict=True))
    spread = A.tensor.reshape(n for _, extent in pairs for n in (1, extent)).expand(n for pair in pairs for n in pair)
    return computed(spread.reshape(count * extent for count, extent in pairs))


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    a, axis = flat_or_along(a, axis)
    counts = np.asarray(repeats)
    if counts.size != 1 or counts.item() < 0:
        return a[along(axis, np.repeat(np.arange(a.shape[axis]), counts))]
    outer, extent, inner, count = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :], int(counts.item())
    spread = a.tensor.unsqueeze([axis + 1]).expand((*outer, extent, count, *inner))
    return computed(spread.reshape((*outer, extent * count, *inner)))


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    arr, axis = flat_or_along(arr, axis)
    removed = obj if isinstance(obj, slice) else np.asarray(as_indices(obj))
    return arr[along(axis, np.delete(np.arange(arr.shape[axis]), removed))]


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    a = as_array(a)
    axis = normalize_axis_index(axis, a.ndim)
    if n and (prepend is not None or append is not None):
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        pieces: list[Any] = [as_array(each) for each in (prepend, a, append) if each is not None]
        a = concatenate([each if each.ndim else np.broadcast_to(each, edge) for each in pieces], axis)
    for _ in range(n):
        later, earlier = a[along(axis, slice(1, None))], a[along(axis, slice(-1))]
        a = later != earlier if a.dtype == np.bool_ else later - earlier
    return a


@implements(np.gradient)
def gradient(f: Any, *spacings: Any, axis: Any = None) -> Any:
    f = f if f.dtype.kind == "f" else cast(f, np.float64)
    axes = axes_of(f, axis)
    if any(np.ndim(each) for each in spacings):
        raise TraceError("np.gradient can be traced only with even spacing; write the differences with slices")

    def slope(dimension: int, step: Any) -> Any:
        rows = np.moveaxis(f, dimension, 0)
        pieces = [
            (rows[1] - rows[0])[None] / step,
            (rows[2:] - rows[:-2]) / (2.0 * step),
            (rows[-1] - rows[-2])[None] / step,
        ]
        return concatenate([np.moveaxis(each, 0, dimension) for each in pieces], dimension, dtype=f.dtype)

    steps = spacings if len(spacings) > 1 else (spacings or (1.0,)) * len(axes)
    results = tuple(slope(dimension, step) for dimension, step in zip(axes, steps, strict=True))
    return results[0] if len(results) == 1 else results


@implements(np.meshgrid)
def meshgrid(*xi: Any, indexing: str = "xy", sparse: bool = False) -> tuple[Any, ...]:
    order = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [
        as_array(x).reshape([-1 if d == own else 1 for d in range(len(xi))]) for x, own in zip(xi, order, strict=True)
    ]
    return tuple(each.copy() for each in (lines if sparse else np.broadcast_arrays(*lines)))


@implements(np.tril)
def tril(m: Any, k: int = 0) -> Any:
    rows, columns = _coordinates(m)
    return np.where(columns - rows <= k, m, m.dtype.type(0))


@implements(np.triu)
def triu(m: Any, k: int = 0) -> Any:
    rows, columns = _coordinates(m)
    return np.where(columns - rows >= k, m, m.dtype.type(0))


def _coordinates(m: Any) -> tuple[Any, Any]:
    """As tensors, so that the mask made from them is computed and not stored."""
    rows, columns = (as_array(np.arange(n)).tensor for n in (m.shape[-min(2, m.ndim)], m.shape[-1]))
    return computed(rows)[:, None], computed(columns)


@implements(np.diag)
def diag(v: Any, k: int = 0) -> Any:
    if v.ndim != 1:
        return np.diagonal(v, k) if v.ndim == 2 else np.diag(stand_in(v.shape))
    line = np.pad(v, (max(k, 0), max(-k, 0)))
    rows, columns = _coordinates(line)
    return np.where(columns - rows == k, line, v.dtype.type(0))


def _like(function: Any, a: Any, dtype: Any = None, order: str = "K", **options: Any) -> Any:
    result = run_now(function, (stand_in(a.shape, a.dtype), dtype, "C"), options)
    result.storage.row_major = order != "F"
    return result


implements(np.zeros_like, np.empty_like)(partial(_like, np.zeros_like))
implements(np.ones_like)(partial(_like, np.ones_like))


@implements(np.full_like)
def full_like(a: Any, fill_value: Any, dtype: Any = None, **options: Any) -> Any:
    result = _like(np.zeros_like, as_array(a), dtype, **options)
    result[...] = fill_value
    return result


@implements(np.linspace)
def linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Any:
    start, stop = (each if isinstance(each, Traced | int | float) else as_array(each) for each in (start, stop))
    dtype, rank = np.result_type(start, stop, 1.0), max(np.ndim(start), np.ndim(stop))
    places = np.arange(num, dtype=dtype).reshape(-1, *[1] * rank)
    points = places * (dispatch(np.subtract, stop, start, dtype=dtype) / max(num - endpoint, 1)) + start
    return np.where(places == num - 1, stop, points) if endpoint and num > 1 else points


@implements(np.block)
def block(arrays: Any) -> Any:
    def depth(part: Any) -> int:
        return 1 + depth(part[0]) if type(part) is list else 0

    rank = max(depth(arrays), *map(np.ndim, leaves(arrays)))

    def assembled(part: Any) -> Any:
        if type(part) is list:
            return concatenate(list(map(assembled, part)), -depth(part))
        return as_array(part).reshape((1,) * (rank - np.ndim(part)) + np.shape(part)).copy()

    return assembled(arrays)
