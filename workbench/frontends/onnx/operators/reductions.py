"""Reductions, scans, softmax and order statistics."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from workbench.frontends.onnx.operators.checks import only
from workbench.frontends.onnx.operators.precision import as_real, widened
from workbench.frontends.onnx.registry import integers_in, lowers, sizes_in
from workbench.ir import Buffer, Int, Scalar
from workbench.ir.integers import product
from workbench.ir.scalar import as_scalar, select
from workbench.ir.types import INT64, is_float
from workbench.ops import ArgReduce, Scan, Softmax, Sort, Tensor, pointwise, primitive, tabulate, with_item
from workbench.ops.broadcasting import normalize_axes, normalize_axis


def _log_sum_exp(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    peak = pointwise("finite", lambda v: select(abs(v) < np.inf, v, 0), x.reduce("max", axes, keepdims=True))
    result = primitive("log", primitive("exp", x - peak).sum(axes, keepdims=True)) + peak
    return result if keepdims else result.squeeze(axes)


def _whole_mean(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    """Rounded toward zero. The sum might overflow, so quotients and remainders by the count are summed apart."""
    wide = x if x.dtype.itemsize == 8 else x.cast(INT64)
    count = as_scalar(product(x.shape[axis] for axis in axes), wide.dtype)
    quotients = pointwise("quotient", lambda v: v // count, wide).sum(axes, keepdims)
    remainders = pointwise("remainder", lambda v: v % count, wide).sum(axes, keepdims)

    def joined(whole: Scalar, rest: Scalar) -> Scalar:
        floor = whole + rest // count
        return floor + ((floor < 0) & (rest % count).ne(0)).cast(floor.dtype)

    return pointwise("mean", joined, quotients, remainders)


# Each takes a tensor, the axes and keepdims.
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "Sum": Tensor.sum,
    "Mean": lambda x, *over: x.mean(*over) if is_float(x.dtype) else _whole_mean(x, *over),
    "Prod": lambda x, *over: x.reduce("mul", *over),
    "Min": lambda x, *over: x.reduce("min", *over),
    "Max": lambda x, *over: x.reduce("max", *over),
    "L1": lambda x, *over: primitive("abs", x).sum(*over),
    "SumSquare": lambda x, *over: (x * x).sum(*over),
    "L2": lambda x, *over: primitive("sqrt", ((real := as_real(x)) * real).sum(*over)),
    "LogSum": lambda x, *over: primitive("log", as_real(x).sum(*over)),
    "LogSumExp": lambda x, *over: _log_sum_exp(as_real(x), *over),
}


def reduction(
    name: str,
    x: Tensor,
    axes: Tensor | Sequence[int] | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    # With no axes to reduce, what comes before and after the reduction, such as a square, still applies.
    chosen = ([] if axes is None else integers_in(axes)) or ([] if noop_with_empty_axes else range(x.rank))
    return _REDUCTIONS[name](x, normalize_axes(chosen, x.rank), bool(keepdims)).cast(x.dtype)


for _name in _REDUCTIONS:
    lowers(f"Reduce{_name}")(widened(partial(reduction, _name)))


def cumulative(kind: str, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    along = normalize_axis(only(integers_in(axis), "axis"), x.rank)
    return x.apply(Scan(kind, along, bool(exclusive), bool(reverse)))


lowers("CumSum")(widened(partial(cumulative, "add")))
lowers("CumProd")(widened(partial(cumulative, "mul")))


def from_axis_on(x: Tensor, axis: int) -> tuple[int, ...]:
    return tuple(range(normalize_axis(axis, x.rank), x.rank))


def softmax(log: bool, x: Tensor, *, axis: int = -1) -> Tensor:
    return x.apply(Softmax((normalize_axis(axis, x.rank),), log))


def flattening_softmax(log: bool, x: Tensor, *, axis: int = 1) -> Tensor:
    return x.apply(Softmax(from_axis_on(x, axis), log))


for _name, _log in (("Softmax", False), ("LogSoftmax", True)):
    lowers(_name)(partial(flattening_softmax, _log))
    lowers(_name, since=13)(partial(softmax, _log))


def arg_extreme(kind: str, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return x.apply(ArgReduce(kind, normalize_axis(axis, x.rank), bool(keepdims), bool(select_last_index)))


lowers("ArgMax")(partial(arg_extreme, "max"))
lowers("ArgMin")(partial(arg_extreme, "min"))


@lowers("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    axis = normalize_axis(axis, x.rank)

    def element(index: list[Int], winner: Buffer) -> Scalar:
        return winner[with_item(index, axis, 0)].eq(index[axis]).cast(x.dtype)

    return tabulate("hardmax", x.shape, element, arg_extreme("max", x, axis=axis))


@lowers("Hardmax")
def flattening_hardmax(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    return hardmax(x.reshape([*x.shape[:axis], product(x.shape[axis:])])).reshape(x.shape)


@lowers("TopK")
def top_k(x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    count = k if isinstance(k, int) else only(sizes_in(k), "k")
    return Tensor.all_of(x.graph, Sort(normalize_axis(axis, x.rank), bool(largest), count), x)
