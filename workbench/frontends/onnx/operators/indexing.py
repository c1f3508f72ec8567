"""Gathers and scatters."""

from collections.abc import Callable

from workbench.frontends.onnx.operators.checks import one_of, require, require_rank, require_shape
from workbench.frontends.onnx.operators.precision import widen
from workbench.frontends.onnx.registry import lowers
from workbench.ir import Buffer, Int, Operator, Scalar
from workbench.ir.scalar import as_scalar, checked_count, const, select
from workbench.ir.types import INT64, is_float
from workbench.ops import (
    Fill,
    Gather,
    GatherElements,
    GatherND,
    ScatterElements,
    ScatterND,
    Tensor,
    pointwise,
    tabulate,
    with_item,
)
from workbench.ops.broadcasting import normalize_axis


@lowers("Gather")
def gather(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return data.apply(Gather(normalize_axis(axis, data.rank)), indices)


@lowers("GatherElements")
def gather_elements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return data.apply(GatherElements(normalize_axis(axis, data.rank)), indices)


@lowers("GatherND")
def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    require(data, 0, "<=", batch_dims, "its batch_dims is negative")
    require_rank(indices, "indices", batch_dims + 1)
    require_rank(data, "data", batch_dims)
    return data.apply(GatherND(batch_dims), indices)


def _scatter(
    op: Callable[[str | None], Operator], reduction: str, data: Tensor, indices: Tensor, updates: Tensor
) -> Tensor:
    one_of("reduction", reduction, ("none", "add", "mul", "min", "max", "mean"))
    if reduction != "mean":
        return data.apply(op(None if reduction == "none" else reduction), indices, updates)
    # The mean takes in the element that was there, and integers round down.
    wide, additions = (widen(x) if is_float(x.dtype) else x.cast(INT64) for x in (data, updates))
    ones, tally = (Tensor.of(data.graph, Fill(const(1, INT64), x.shape)) for x in (data, updates))
    sums, counts = wide.apply(op("add"), indices, additions), ones.apply(op("add"), indices, tally)
    mean = pointwise("mean", lambda s, n: s / n.cast(s.dtype) if is_float(s.dtype) else s // n, sums, counts)
    return mean.cast(data.dtype)


@lowers("Scatter", "ScatterElements")
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    axis = normalize_axis(axis, data.rank)
    return _scatter(lambda combine: ScatterElements(axis, combine), reduction, data, indices, updates)


@lowers("ScatterND")
def scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scatter(ScatterND, reduction, data, indices, updates)


@lowers("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    """Each element of the cache looks up whether it is overwritten, so this is a map and not a scatter."""
    one_of("mode", mode, ("linear", "circular"))
    axis = normalize_axis(axis, cache.rank)
    require(cache, 1, "<=", axis, "its axis cannot be the batch")
    require_shape(update, "update", with_item(cache.shape, axis, None))
    require_shape(starts, "write_indices", cache.shape[:1])
    room, length = cache.shape[axis], update.shape[axis]
    require(cache, length, "<=", room, "its update is longer than the cache")

    def element(index: list[Int], old: Buffer, new: Buffer, first: Buffer | None) -> Scalar:
        start = as_scalar(0) if first is None else first[index[0]]
        if mode == "linear":
            start = checked_count(start, room - length)
        offset = (index[axis] - start) % room if mode == "circular" else index[axis] - start
        written = (offset >= 0) & (offset < length)
        return select(written, new.load(with_item(index, axis, offset), written), old[index])

    return tabulate("tensor_scatter", cache.shape, element, cache, update, starts)
