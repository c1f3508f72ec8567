"""Quantiles, histograms and covariances, written in NumPy itself."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from workbench.frontends.numpy.array import as_array, cast
from workbench.frontends.numpy.axes import along, axes_of
from workbench.frontends.numpy.dispatch import implements
from workbench.frontends.numpy.elementwise import record
from workbench.frontends.numpy.source import TraceError
from workbench.ir.scalar import checked_count
from workbench.ir.types import INT64


def _sorted_rows(a: Any, axis: Any) -> tuple[Any, tuple[int, ...]]:
    """The elements along `axis`, in order along the last dimension."""
    axes = axes_of(a, axis)
    rows = np.moveaxis(a, axes, range(-len(axes), 0))
    return np.sort(rows.reshape(*rows.shape[: a.ndim - len(axes)], math.prod(a.shape[d] for d in axes))), axes


def _nan_if_any(ordered: Any, result: Any) -> Any:
    return np.where(np.isnan(ordered[..., -1]), np.nan, result)[()] if ordered.dtype.kind == "f" else result


@implements(np.median)
def median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    ordered, axes = _sorted_rows(a, axis)
    count = ordered.shape[-1]
    middle = _nan_if_any(ordered, np.mean(ordered[..., (count - 1) // 2 : count // 2 + 1], -1))
    return np.expand_dims(middle, axes) if keepdims else middle


def _interpolated(function: Any, whole: float, a: Any, q: Any, axis: Any, keepdims: bool) -> Any:
    levels = np.asarray(q)
    q = levels.item() if isinstance(q, int | float) and not isinstance(q, np.generic) else levels
    dtype = function(np.zeros(1, a.dtype), q).dtype
    ordered, axes = _sorted_rows(cast(a, dtype), axis)
    last = ordered.shape[-1] - 1

    def at(level: float) -> Any:
        place, fraction = divmod(level / whole * last, 1)
        low, high = ordered[..., int(place)], ordered[..., min(int(place) + 1, last)]
        result = _nan_if_any(ordered, low + (high - low) * fraction if dtype.kind == "f" else low)
        return np.expand_dims(result, axes) if keepdims else result

    results = list(map(at, levels.ravel().tolist()))
    return np.stack(results).reshape(levels.shape + results[0].shape) if levels.ndim else results[0]


implements(np.quantile)(lambda a, q, axis=None, *, keepdims=False: _interpolated(np.quantile, 1, a, q, axis, keepdims))
implements(np.percentile)(
    lambda a, q, axis=None, *, keepdims=False: _interpolated(np.percentile, 100, a, q, axis, keepdims)
)


def _totals(places: Any, weights: Any, length: int, dtype: Any) -> Any:
    totals = as_array(np.zeros(length, dtype)).snapshot()
    np.add.at(totals, places, weights)
    return totals


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    """A value that does not fit `minlength` is an error at run time."""
    if not minlength:
        raise TraceError("the length of np.bincount depends on the data; give minlength=, above every value")
    places = record("bincount", lambda place: checked_count(place, minlength - 1), [as_array(x)], [INT64])
    return _totals(places, 1, minlength, np.intp) if weights is None else _totals(places, weights, minlength, float)


@implements(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, *, weights: Any = None) -> Any:
    values = as_array(a).ravel()
    if isinstance(bins, str) or (not np.ndim(bins) and range is None):
        raise TraceError("np.histogram can be traced only with a number of bins and range=, or with their edges")
    edges = as_array(bins if np.ndim(bins) else np.histogram_bin_edges(np.zeros(0, values.dtype), bins, range))
    count = len(edges) - 1
    # What lies outside goes to a spare bin at either end.
    places = np.where(values == edges[-1], count, np.searchsorted(edges, values, "right"))
    weights = np.intp(1) if weights is None else as_array(weights).ravel()
    return _totals(places, weights, count + 2, weights.dtype)[1:-1].copy(), edges.copy()


@implements(np.cov)
def cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Any:
    def variables(x: Any, *, second: bool) -> Any:
        rows = np.atleast_2d(cast(as_array(x), np.float64))
        return rows if rowvar or (len(rows) == 1 if second else np.ndim(x) == 1) else rows.T

    rows = variables(m, second=False)
    rows = rows if y is None else np.concatenate([rows, variables(y, second=True)])
    centred = rows - rows.mean(1, keepdims=True)
    return np.squeeze(centred @ centred.T / max(rows.shape[1] - (int(not bias) if ddof is None else ddof), 0))


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    covariance = cov(x, y, rowvar)
    if not covariance.ndim:
        return covariance / covariance
    deviations = np.sqrt(np.diag(covariance))
    return np.clip(covariance / deviations[:, None] / deviations, -1, 1)


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = as_array(y)
    own = normalize_axis_index(axis, y.ndim)
    if x is not None:
        dx = np.diff(x).reshape(-1, *[1] * (y.ndim - 1 - own)) if np.ndim(x) == 1 else np.diff(x, axis=axis)
    return np.sum(dx * (y[along(own, slice(1, None))] + y[along(own, slice(-1))]) / 2.0, axis)
