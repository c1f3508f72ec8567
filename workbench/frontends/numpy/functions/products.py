"""Sums of products. Each is an einsum."""

import functools
import string
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from workbench.frontends.numpy.array import as_array, cast, computed
from workbench.frontends.numpy.dispatch import implements
from workbench.frontends.numpy.indexing import stand_in
from workbench.frontends.numpy.source import TraceError
from workbench.ops import Einsum, Tensor


def _contract(operator: Einsum, operands: list[Any], dtype: Any = None) -> Any:
    dtype = np.dtype(dtype or np.result_type(*(each.dtype for each in operands)))
    wide = np.float32 if dtype == np.float16 else dtype
    tensors = [cast(cast(each, dtype), wide).tensor for each in operands]
    return computed(Tensor.of(tensors[0].graph, operator, *tensors).cast(dtype))


@implements(np.matmul, np.linalg.matmul)
def matmul(a: Any, b: Any, *, dtype: Any = None) -> Any:
    a, b = as_array(a), as_array(b)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise ValueError(f"matmul: shapes {a.shape} and {b.shape} are not aligned")
    return _contract(Einsum.matmul(a.ndim, b.ndim), [a, b], dtype)


@implements(np.einsum)
def einsum(*operands: Any, dtype: Any = None, optimize: Any = False) -> Any:
    import opt_einsum  # on first use, to keep `import workbench` quick

    if isinstance(operands[0], str):
        subscripts, arrays = operands[0], list(map(as_array, operands[1:]))
    else:
        subscripts, given = opt_einsum.parser.convert_interleaved_input(operands)
        arrays = list(map(as_array, given))
    shapes = [stand_in(array.shape) for array in arrays]
    inputs, output, _ = opt_einsum.parser.parse_einsum_input([subscripts, *shapes])
    result = _contract(Einsum(f"{inputs}->{output}"), arrays, dtype)
    result.storage.row_major = result.ndim < 2
    if len(arrays) == 1 and set(inputs) == set(output) and not arrays[0].storage.read_only:
        result.storage.may_alias(arrays[0].storage)  # with nothing to sum, NumPy gives a view
    return result


def _summed_in_pairs(a: Any, b: Any, axes: Any) -> Any:
    a, b = as_array(a), as_array(b)
    pairs = (range(a.ndim - axes, a.ndim), range(axes)) if isinstance(axes, int | np.integer) else axes
    left, right = normalize_axis_tuple(pairs[0], a.ndim), normalize_axis_tuple(pairs[1], b.ndim)
    if [a.shape[d] for d in left] != [b.shape[d] for d in right]:
        raise ValueError(f"shapes {a.shape} and {b.shape} are not aligned along axes {left} and {right}")
    first = string.ascii_letters[: a.ndim]
    second = "".join(
        first[left[right.index(d)]] if d in right else string.ascii_letters[a.ndim + d] for d in range(b.ndim)
    )
    kept = "".join(letter for letter in first + second if (letter in first) != (letter in second))
    return _contract(Einsum(f"{first},{second}->{kept}"), [a, b])


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    result = _summed_in_pairs(a, b, axes)
    result.form = "array"  # even with no dimensions, unlike that of `dot`
    return result


@implements(np.dot)
def dot(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    if not a.ndim or not b.ndim:
        return _summed_in_pairs(a, b, 0)
    return matmul(a, b) if b.ndim <= 2 else _summed_in_pairs(a, b, (-1, -2))


@implements(np.inner)
def inner(a: Any, b: Any) -> Any:
    return _summed_in_pairs(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0)


@implements(np.vdot)
def vdot(a: Any, b: Any) -> Any:
    return matmul(np.ravel(a), np.ravel(b))


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(a: Any, b: Any, *, axis: int = -1) -> Any:
    a, b = (np.moveaxis(as_array(each), axis, -1) for each in (a, b))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"vecdot: shapes {a.shape} and {b.shape} are not aligned")
    return einsum("...k,...k->...", a, b)


@implements(np.outer, np.linalg.outer)
def outer(a: Any, b: Any) -> Any:
    return np.ravel(a)[:, None] * np.ravel(b)[None, :]


@implements(np.kron)
def kron(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    rank = max(a.ndim, b.ndim)
    a, b = (each.reshape((1,) * (rank - each.ndim) + each.shape) for each in (a, b))
    blocks = np.expand_dims(a, tuple(range(1, 2 * rank, 2))) * np.expand_dims(b, tuple(range(0, 2 * rank, 2)))
    return blocks.reshape([m * n for m, n in zip(a.shape, b.shape, strict=True)])


@implements(np.trace)
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype)


@implements(np.cross, np.linalg.cross)
def cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    a, b = (np.moveaxis(as_array(each), axis, 0) for each in (a, b))
    if len(a) != 3 or len(b) != 3:
        raise TraceError("np.cross can be traced only for vectors of three elements")
    return np.stack([a[j] * b[k] - a[k] * b[j] for j, k in ((1, 2), (2, 0), (0, 1))], axis)


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    short, long = sorted((np.atleast_1d(as_array(a)), np.atleast_1d(as_array(v))), key=len)
    reach = len(short) - 1
    margins = {"full": (reach, reach), "same": (reach - reach // 2, reach // 2), "valid": (0, 0)}
    if mode not in margins:
        raise ValueError(f"mode must be 'full', 'same' or 'valid', not {mode!r}")
    return matmul(sliding_window_view(np.pad(long, margins[mode]), len(short)), short[::-1])


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = as_array(a), as_array(v)
    return convolve(a, v[::-1], mode) if len(a) >= len(v) else convolve(v, a[::-1], mode)[::-1]


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    x = as_array(x)
    result = np.zeros_like(x)
    for coefficient in as_array(p):
        result = result * x + coefficient
    return result


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Any:
    return functools.reduce(dot, arrays)


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: int) -> Any:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2] or n < 0:
        raise TraceError("np.linalg.matrix_power can be traced for square matrices and powers that are not negative")
    if n < 2:
        return a if n else np.zeros_like(a) + np.eye(a.shape[-1], dtype=a.dtype)
    half = matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half
