"""Functions whose result shares its operand's memory, and those that only look at shapes."""

import itertools
import operator
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from workbench.frontends.numpy.array import TracedArray, as_array, computed
from workbench.frontends.numpy.dispatch import implements
from workbench.frontends.numpy.indexing import stand_in
from workbench.frontends.numpy.source import TraceError
from workbench.frontends.numpy.storage import Extents, Permuted, ReadOnly, Reshaped
from workbench.ir import Buffer, Int, Scalar
from workbench.ops import Tensor, tabulate

_function: Any

# NumPy writes these in terms of indexing, `transpose` and `swapaxes`, so its own code serves.
for _function in (
    np.flip,
    np.moveaxis,
    np.rollaxis,
    np.split,
    np.array_split,
    np.hsplit,
    np.vsplit,
    np.dsplit,
    np.unstack,
):
    implements(_function, view=True)(_function.__wrapped__)


def _of_stand_in(function: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
    a = as_array(a)
    return function(stand_in(a.shape, a.dtype), *args, **kwargs)


for _function in (np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj, np.can_cast):
    implements(_function, view=True)(partial(_of_stand_in, _function))


def _with_unit_dimensions(function: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
    return reshape(a, _of_stand_in(function, a, *args, **kwargs).shape)


def _each_with_unit_dimensions(function: Any, *arrays: Any) -> Any:
    results = tuple(_with_unit_dimensions(function, array) for array in arrays)
    return results[0] if len(results) == 1 else results


for _function in (np.squeeze, np.expand_dims):
    implements(_function, view=True)(partial(_with_unit_dimensions, _function))
for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    implements(_function, view=True)(partial(_each_with_unit_dimensions, _function))


def _viewable(a: Any) -> TracedArray:
    """A scalar never changes, so what is made from one must not share its storage."""
    array = as_array(a)
    return array if array.form == "array" else array.snapshot()


@implements(np.transpose, view=True)
def transpose(a: Any, axes: Any = None) -> TracedArray:
    order = normalize_axis_tuple(range(a.ndim)[::-1] if axes is None else axes, a.ndim)
    return a.through(Permuted(order), stand_in(a.shape).transpose(order).shape) if a.ndim else a


@implements(np.swapaxes, view=True)
def swapaxes(a: Any, axis1: int, axis2: int) -> TracedArray:
    order = list(range(a.ndim))
    first, second = (normalize_axis_index(axis, a.ndim) for axis in (axis1, axis2))
    order[first], order[second] = second, first
    return transpose(a, order)


implements(np.matrix_transpose, np.linalg.matrix_transpose, view=True)(lambda x: swapaxes(x, -1, -2))
implements(np.fliplr, view=True)(lambda m: m[:, ::-1])
implements(np.flipud, view=True)(lambda m: m[::-1])


@implements(np.real, view=True)
def real(val: Any) -> Any:
    return as_array(val.known.real.copy()) if val.dtype.kind == "c" else val


@implements(np.rot90, view=True)
def rot90(m: Any, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Any:
    result, (first, second) = m[...], normalize_axis_tuple(axes, m.ndim)
    for _ in range(k % 4):
        result = swapaxes(np.flip(result, second), first, second)
    return result


def _strided_like(a: TracedArray) -> np.ndarray:
    """A real array with the strides that NumPy's would have. Its pages are never touched."""
    return a.view_of(np.empty(a.storage.shape, np.bool_))


def _reshaped_copy(a: TracedArray, shape: Extents) -> TracedArray:
    return a.snapshot().through(Reshaped(shape), shape)


def _depending_on_layout(a: TracedArray, shape: Extents, is_view: bool) -> TracedArray:
    """`is_view` says what NumPy gives if the storage is row-major."""
    result = a.through(Reshaped(shape), shape) if is_view and a.storage.row_major else _reshaped_copy(a, shape)
    if not a.storage.row_major:
        if a.storage.read_only:
            result.storage.read_only = a.storage.read_only
        else:
            a.storage.may_alias(result.storage)
    a.storage.reshaped = result.storage.reshaped = True
    return result


def _in_order(order: str, function: Any, a: TracedArray, *shape: Extents) -> Any:
    if order != "F":
        raise TraceError(f"order={order!r} depends on how an array lies in memory; use 'C' or 'F'")
    return transpose(function(transpose(a), *(each[::-1] for each in shape)))


@implements(np.reshape, view=True)
def reshape(a: Any, shape: Any, order: str = "C") -> TracedArray:
    array = _viewable(a)
    shape = stand_in(array.shape).reshape(shape).shape
    if order != "C":
        return _in_order(order, reshape, array, shape)
    if not shape and as_array(a).form != "array":
        return a
    # Splitting dimensions gives a view whatever the strides. Joining them may need a copy.
    old, new = ({1, *itertools.accumulate(each, operator.mul)} for each in (array.shape, shape))
    if old <= new or not array.size:
        return array.through(Reshaped(shape), shape)
    try:
        _strided_like(array).reshape(shape, copy=False)
    except ValueError:
        return _depending_on_layout(array, shape, is_view=False)
    return _depending_on_layout(array, shape, is_view=True)


@implements(np.ravel, view=True)
def ravel(a: Any, order: str = "C") -> TracedArray:
    a = _viewable(a)
    if order != "C":
        return _in_order(order, ravel, a)
    return _depending_on_layout(a, (a.size,), is_view=_strided_like(a).flags.c_contiguous)


def contiguous(a: TracedArray) -> TracedArray:
    """The array itself if NumPy's would be row-major without gaps, and otherwise a copy."""
    return _depending_on_layout(a, a.shape, is_view=_strided_like(a).flags.c_contiguous)


@implements(np.broadcast_to, view=True)
def broadcast_to(array: Any, shape: Any) -> TracedArray:
    array = _viewable(array)
    shape = np.broadcast_to(stand_in(array.shape), shape).shape
    return array.through(ReadOnly(lambda base: base.expand(shape), lambda base: np.broadcast_to(base, shape)), shape)


@implements(np.broadcast_arrays, view=True)
def broadcast_arrays(*args: Any) -> tuple[TracedArray, ...]:
    arrays = list(map(as_array, args))
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    return tuple(array if array.shape == shape else broadcast_to(array, shape) for array in arrays)


def _read_only_view(a: TracedArray, name: str, on_array: Any, source: Any) -> TracedArray:
    """`source` turns an index of the view into one of `a`."""
    shape = on_array(stand_in(a.shape)).shape

    def element(index: list[Int], base: Buffer) -> Scalar:
        return base[source(index)]

    def on_tensor(base: Tensor) -> Tensor:
        return tabulate(name, shape, element, base)

    return a.through(ReadOnly(on_tensor, on_array), shape)


@implements(np.diagonal, view=True)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> TracedArray:
    def source(index: list[Int]) -> list[Int]:
        return [*index[:-1], index[-1] + max(-offset, 0), index[-1] + max(offset, 0)]

    last: Any = np.moveaxis(a, (axis1, axis2), (-2, -1))
    return _read_only_view(last, "diagonal", lambda base: base.diagonal(offset, -2, -1), source)


@implements(sliding_window_view, view=True)
def windows(x: Any, window_shape: Any, axis: Any = None) -> TracedArray:
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim, allow_duplicate=True)

    def source(index: list[Int]) -> list[Int]:
        places = index[: x.ndim]
        for dimension, offset in zip(axes, index[x.ndim :], strict=True):
            places[dimension] += offset
        return places

    return _read_only_view(x, "windows", lambda base: sliding_window_view(base, window_shape, axes), source)


@implements(np.copy)
def copy(a: Any, order: str = "K") -> Any:
    result = a.snapshot() if a.form == "array" else computed(a.tensor)
    result.storage.row_major = order != "F"
    return result
