"""Reductions, running totals, means and variances, and sorting."""

import math
from functools import partial
from typing import Any

import numpy as np

from workbench.frontends.numpy.array import as_array, cast, computed
from workbench.frontends.numpy.axes import axes_of, flat_or_along
from workbench.frontends.numpy.dispatch import implements
from workbench.frontends.numpy.formulas import COMBINER_OF
from workbench.frontends.numpy.source import TraceError
from workbench.ir.primitives import identity_of
from workbench.ops import ArgReduce, Scan, Sort, Tensor


def _combining(ufunc: np.ufunc, a: Any, dtype: Any) -> tuple[str, Any]:
    """The combiner, and the array in the type that NumPy combines it in."""
    if ufunc not in COMBINER_OF:
        known = ", ".join(each.__name__ for each in COMBINER_OF)
        raise TraceError(f"np.{ufunc.__name__} cannot be traced as a reduction; these can: {known}")
    a = as_array(a)
    return COMBINER_OF[ufunc], cast(a, ufunc.reduce(np.zeros(1, a.dtype), dtype=dtype).dtype)


@implements(np.ufunc.reduce)
def reduce(
    ufunc: np.ufunc,
    a: Any,
    axis: Any = 0,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    combiner, a = _combining(ufunc, a, dtype)
    axes = axes_of(a, axis if a.ndim else None)
    if where is not True:
        a = np.where(np.broadcast_to(where, a.shape), a, a.dtype.type(identity_of(combiner, a.dtype)))
    # As in NumPy, a sum of halves is rounded once, at the end.
    wide = cast(a, np.float32) if a.dtype == np.float16 else a
    result = computed(wide.tensor.reduce(combiner, axes, keepdims).cast(a.dtype))
    return result if initial is None else ufunc(result, cast(as_array(initial, a.dtype), a.dtype))


def _reduction(ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
    return reduce(ufunc, a, axis, dtype, **options)


for _function, _ufunc in {
    np.sum: np.add, np.prod: np.multiply, np.max: np.maximum, np.amax: np.maximum, np.min: np.minimum,
    np.amin: np.minimum, np.all: np.logical_and, np.any: np.logical_or,
}.items():  # fmt: skip
    implements(_function)(partial(_reduction, _ufunc))


@implements(np.ufunc.accumulate)
def accumulate(ufunc: np.ufunc, a: Any, axis: int | None = 0, dtype: Any = None) -> Any:
    combiner, a = _combining(ufunc, a, dtype)
    a, axis = flat_or_along(a, axis)
    return computed(a.tensor.apply(Scan(combiner, axis)))


implements(np.cumsum)(lambda a, axis=None, dtype=None: accumulate(np.add, a, axis, dtype))
implements(np.cumprod)(lambda a, axis=None, dtype=None: accumulate(np.multiply, a, axis, dtype))


def _as_floats(a: Any, dtype: Any) -> tuple[Any, Any]:
    """The array in the type that a statistic is computed in, and the type of the statistic."""
    a = as_array(a)
    result = np.dtype(dtype or (a.dtype if a.dtype.kind == "f" else np.float64))
    if result.kind != "f":
        raise TraceError(f"a mean or a variance cannot be traced in {result}; convert the result instead")
    return cast(a, np.promote_types(result, np.float32)), result


def _count(a: Any, axis: Any, keepdims: Any, where: Any) -> Any:
    if where is True:
        return math.prod(a.shape[d] for d in axes_of(a, axis))
    return np.sum(np.broadcast_to(where, a.shape), axis, keepdims=keepdims).astype(a.dtype)


def _in_type(result: Any, dtype: Any) -> Any:
    return result if result.dtype == dtype else result.astype(dtype)


@implements(np.mean)
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False, where: Any = True) -> Any:
    a, dtype = _as_floats(a, dtype)
    if where is True:
        return computed(a.tensor.mean(axes_of(a, axis), keepdims).cast(dtype))
    return _in_type(np.sum(a, axis, keepdims=keepdims, where=where) / _count(a, axis, keepdims, where), dtype)


@implements(np.var)
def var(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False, where: Any = True) -> Any:
    a, dtype = _as_floats(a, dtype)
    squares = np.square(a - mean(a, axis, keepdims=True, where=where))
    if type(ddof) is int and ddof == 0:
        return _in_type(mean(squares, axis, keepdims=keepdims, where=where), dtype)
    freedom = np.maximum(_count(a, axis, keepdims, where) - ddof, 0).astype(a.dtype)
    return _in_type(np.sum(squares, axis, keepdims=keepdims, where=where) / freedom, dtype)


implements(np.std)(lambda *args, **options: np.sqrt(var(*args, **options)))


def _without_nan(function: Any, a: Any, *args: Any, where: Any = True, **options: Any) -> Any:
    return function(a, *args, where=a == a if where is True else (a == a) & where, **options)


for _function, _plain in {np.nansum: np.sum, np.nanprod: np.prod, np.nanmean: np.mean}.items():
    implements(_function)(partial(_without_nan, _plain))


@implements(np.nanvar)
def nanvar(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False) -> Any:
    """Of floats, too few elements give NaN, where `var` gives an infinity."""
    result = var(a, axis, dtype, ddof=ddof, keepdims=keepdims, where=a == a)
    enough = np.sum(a == a, axis, keepdims=keepdims) > ddof
    return np.where(enough, result, np.nan)[()] if a.dtype.kind == "f" else result


implements(np.nanstd)(lambda *args, **options: np.sqrt(np.nanvar(*args, **options)))


def _extreme_without_nan(function: Any, loser: float, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    if a.dtype.kind != "f":
        return function(a, axis, keepdims=keepdims)
    extreme = function(a, axis, keepdims=keepdims, where=a == a, initial=loser)
    return np.where(np.any(a == a, axis, keepdims=keepdims), extreme, np.nan)[()]


implements(np.nanmin)(partial(_extreme_without_nan, np.min, np.inf))
implements(np.nanmax)(partial(_extreme_without_nan, np.max, -np.inf))


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False) -> Any:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    a, weights = as_array(a), as_array(weights)
    dtype = np.result_type(a.dtype, weights.dtype, *([] if a.dtype.kind == "f" else [np.float64]))
    if weights.shape != a.shape:
        axes = axes_of(a, axis)
        if axis is None or weights.shape != tuple(a.shape[d] for d in axes):
            raise ValueError("the weights must have the shape of the array, or of its dimensions along `axis`")
        weights = np.expand_dims(weights.transpose(np.argsort(axes)), tuple(set(range(a.ndim)) - set(axes)))
    weights = cast(weights, dtype)
    return np.sum(a * weights, axis, keepdims=keepdims) / np.sum(weights, axis, keepdims=keepdims)


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.sum(cast(a, np.bool_), axis, keepdims=keepdims)


implements(np.allclose)(lambda *args, **options: np.all(np.isclose(*args, **options)))
implements(np.array_equal)(lambda a1, a2: np.shape(a1) == np.shape(a2) and np.all(np.equal(a1, a2)))


def _position_of(kind: str, a: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    flat, along = flat_or_along(a, axis)
    position = flat.tensor.apply(ArgReduce(kind, along, keepdims))
    return computed(position.reshape([1] * a.ndim) if keepdims and flat is not a else position)


implements(np.argmin)(partial(_position_of, "min"))
implements(np.argmax)(partial(_position_of, "max"))


def _sorted(part: int, a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    """Positions are always stable, which every `kind` allows. Values alone may not be, as -0.0 equals 0.0."""
    a, along = flat_or_along(a, axis)
    if part == 0 and a.dtype.kind == "f" and (stable or kind in ("stable", "mergesort")):
        return np.take_along_axis(a, _sorted(1, a, along), along)
    tensor = a.tensor
    return computed(Tensor.all_of(tensor.graph, Sort(along), tensor)[part])


implements(np.sort)(partial(_sorted, 0))
implements(np.argsort)(partial(_sorted, 1))


# Sorting is one of the orders that a partition allows.
implements(np.partition)(lambda a, kth, axis=-1: _sorted(0, a, axis))
implements(np.argpartition)(lambda a, kth, axis=-1: _sorted(1, a, axis))


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    x = x if x.dtype.kind == "f" else cast(x, np.float64)
    axes = axes_of(x, axis)
    total = partial(np.sum, axis=axes, keepdims=keepdims)
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return np.sqrt(total(x * x))
    if len(axes) == 1 and not isinstance(ord, str):
        if abs(ord) == np.inf:
            return (np.max if ord > 0 else np.min)(abs(x), axes, keepdims=keepdims)
        return total((x != 0).astype(x.dtype)) if ord == 0 else total(abs(x) ** ord) ** (1 / ord)
    if len(axes) == 2 and ord in (1, -1, np.inf, -np.inf):
        sums = np.sum(abs(x), axes[abs(ord) != 1], keepdims=True)
        return (np.max if ord > 0 else np.min)(sums, axes, keepdims=keepdims)
    raise TraceError(f"the norm of order {ord!r} over {len(axes)} axes cannot be traced; compute it outside")
