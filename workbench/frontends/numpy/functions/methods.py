"""The methods of arrays, in terms of the functions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.frontends.numpy.array import TracedArray, as_array, computed
from workbench.frontends.numpy.dispatch import METHODS, Traced, dispatch
from workbench.frontends.numpy.elementwise import record
from workbench.frontends.numpy.source import TraceError

_LIKE_THE_FUNCTION = (
    "all any argmax argmin argsort conj conjugate cumprod cumsum diagonal dot max mean min nonzero prod ravel "
    "repeat round searchsorted squeeze std sum swapaxes take trace var"
)


def _forwarded(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: dispatch(function, self, *args, **kwargs)


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    METHODS[function.__name__] = function
    return function


METHODS.update({name: _forwarded(getattr(np, name)) for name in _LIKE_THE_FUNCTION.split()})


@_method
def reshape(self: Traced, *shape: Any, **options: Any) -> Any:
    return dispatch(np.reshape, self, shape[0] if len(shape) == 1 else shape, **options)


@_method
def transpose(self: Traced, *axes: Any) -> Any:
    return dispatch(np.transpose, self, axes[0] if len(axes) == 1 else axes or None)


@_method
def clip(self: Traced, min: Any = None, max: Any = None, *args: Any, **options: Any) -> Any:
    """Unlike the function, it may be given the first limit alone."""
    return dispatch(np.clip, self, min, max, *args, **options)


@_method
def astype(self: Traced, dtype: Any, *, copy: bool = True) -> Any:
    return dispatch(np.astype, self, dtype, copy=copy)


@_method
def copy(self: Traced, order: str = "C") -> Any:
    if not isinstance(self, TracedArray):
        return astype(self, self.dtype)
    if isinstance(result := dispatch(np.copy, self, order), TracedArray):
        result.storage.row_major |= order == "C"
    return result


@_method
def flatten(self: Traced, order: str = "C") -> Any:
    array = as_array(self)
    return dispatch(np.ravel, copy(array.T if order == "F" else array), "C" if order == "F" else order)


@_method
def fill(self: Traced, value: Any) -> None:
    as_array(self)[...] = value


@_method
def sort(self: Traced, axis: int = -1, **options: Any) -> None:
    as_array(self)[...] = dispatch(np.sort, self, axis, **options)


@_method
def item(self: Traced, *index: Any) -> Any:
    array = as_array(self)
    if (known := array.known) is not None:
        return known.item(*index)
    element = array[index] if len(index) > 1 else array.ravel()[index[0]] if index else array.reshape(())
    number = computed(element.tensor.cast(type(array.dtype.type().item())))
    number.form = "number"
    return number


@_method
def view(self: Traced, dtype: Any = None) -> Any:
    array = as_array(self)
    if dtype is None or np.dtype(dtype) == array.dtype:
        return array[...]
    if np.dtype(dtype).itemsize != array.itemsize or np.dtype(dtype) == np.bool_:
        raise TraceError(f"a view of {array.dtype} as {np.dtype(dtype)} cannot be traced; use .astype")
    source = array.astype(np.uint8) if array.dtype == np.bool_ else array
    bits = record("view", lambda x: x.bitcast(np.dtype(dtype)), [source], [source.dtype])
    bits.storage.may_alias(array.storage)
    return bits
