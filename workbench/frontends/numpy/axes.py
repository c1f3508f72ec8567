"""What NumPy's functions mean by their argument `axis`."""

from typing import Any

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from workbench.frontends.numpy.array import as_array, computed


def along(axis: int, key: Any) -> tuple[Any, ...]:
    """The index that applies `key` to one axis."""
    return (*[slice(None)] * axis, key)


def axes_of(a: Any, axis: Any) -> tuple[int, ...]:
    """None stands for all."""
    return normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)


def flat_or_along(a: Any, axis: int | None) -> tuple[Any, int]:
    """The array and one of its axes. For None, a flat copy."""
    a = as_array(a)
    if axis is None or not a.ndim:
        return computed(a.tensor.reshape([a.size])), 0
    return a, normalize_axis_index(axis, a.ndim)
