"""Shapes that arrive as data. Where the rank does not depend on them they bind new sizes, so one program serves all."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx

from workbench.frontends.onnx.operators.checks import distinct_axes
from workbench.frontends.onnx.registry import NeedsValue
from workbench.frontends.onnx.structure import domain_of
from workbench.ir import Int, Scalar
from workbench.ir.integers import product
from workbench.ir.scalar import apply, as_scalar, select
from workbench.ir.types import FLOAT64, INT64, is_float
from workbench.ops import Gather, Iota, Tensor, concat, pointwise, primitive, where
from workbench.ops.control import computed_extents, size_tensor
from workbench.ops.elements import partly_known_integers

type Lower = Callable[..., Any]


def _elements(numbers: Tensor) -> list[Int | None]:
    if (found := partly_known_integers(numbers)) is None:
        raise NeedsValue(numbers)
    return found


def _as_sizes(numbers: Tensor, resolved: Tensor | None = None, *, signed: bool = False) -> Tensor:
    """`numbers`, with a new size for each element that is data. The size takes its value from `resolved`."""
    graph, known = numbers.graph, _elements(numbers)
    places = [place for place, each in enumerate(known) if each is None]
    if not places:
        raise NeedsValue()
    data = (resolved or numbers).cast(INT64).reshape([len(known)])
    if len(places) < len(known):
        data = data.apply(Gather(0), Tensor.constant(graph, places, INT64))
    sizes: Sequence[Int]
    if signed:  # a symbol is never negative, so a signed number is the difference of two
        parts = computed_extents(primitive("max", concat([data, -data], 0), 0))
        sizes = [above - below for above, below in zip(parts, parts[len(places) :], strict=False)]
    else:
        sizes = computed_extents(data)
    bound = iter(sizes)
    return size_tensor(graph, [next(bound) if each is None else each for each in known]).reshape(numbers.shape)


def _sized_input(position: int, *, signed: bool = False) -> Lower:
    def lower_with_sizes(lower: Lower, *inputs: Any, **attributes: Any) -> Any:
        if len(inputs) <= position or inputs[position] is None:
            raise NeedsValue()
        sizes = _as_sizes(inputs[position], signed=signed)
        return lower(*inputs[:position], sizes, *inputs[position + 1 :], **attributes)

    return lower_with_sizes


def _expand(lower: Lower, x: Tensor, shape: Tensor) -> Any:
    count = len(_elements(shape))
    own = size_tensor(x.graph, ((1,) * count + x.shape)[x.rank :])
    return lower(x, _as_sizes(shape, where(primitive("eq", shape, 1), own, shape)))


def _reshape(lower: Lower, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Any:
    count = len(_elements(shape))
    own = size_tensor(x.graph, (x.shape + (0,) * count)[:count])
    copied = shape if allowzero else where(primitive("eq", shape, 0), own, shape)
    left_over = size_tensor(x.graph, product(x.shape)) / -copied.reduce("mul")
    return lower(x, _as_sizes(shape, where(primitive("eq", copied, -1), left_over, copied)), allowzero=allowzero)


def _steps_between(first: Scalar, last: Scalar, step: Scalar) -> Scalar:
    """How many of `first`, `first + step`... come before `last`. For a step of 0 it is -1, which no extent is."""
    if is_float(first.dtype):
        count = apply("ceil", (last.cast(FLOAT64) - first.cast(FLOAT64)) / step.cast(FLOAT64)).cast(INT64)
    else:
        distance, stride = last.cast(INT64) - first.cast(INT64), step.cast(INT64)
        count = select(distance.ne(0) & (distance > 0).eq(stride > 0), (abs(distance) - 1) / abs(stride) + 1, 0)
    return select(step.eq(0), -1, apply("max", count, 0))


def _range(lower: Lower, start: Tensor, limit: Tensor, delta: Tensor, **attributes: Any) -> Tensor:
    start, limit, delta = (each.reshape([]) for each in (start, limit, delta))
    (count,) = computed_extents(pointwise("count", _steps_between, start, limit, delta))

    def element(number: Scalar, first: Scalar, step: Scalar) -> Scalar:
        wide = FLOAT64 if is_float(first.dtype) else INT64
        return (first.cast(wide) + number.cast(wide) * step.cast(wide)).cast(first.dtype)

    return pointwise("range", element, Tensor.of(start.graph, Iota(count)), start, delta)


def _slice(
    lower: Lower, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    graph, count = x.graph, len(_elements(starts))
    bounds = [starts, ends, steps or Tensor.constant(graph, [1] * count, INT64)]
    for place, axis in enumerate(distinct_axes(range(count) if axes is None else axes, x.rank)):
        start, end, step = (each.cast(INT64).slice({0: (place, place + 1, 1)}) for each in bounds)
        if isinstance(_elements(step)[0], int) and None not in _elements(start) + _elements(end):
            x = lower(x, start, end, Tensor.constant(graph, [axis], INT64), step)
            continue
        extent = as_scalar(x.shape[axis])

        def clamped(bound: Scalar, stride: Scalar, lowest: int = 0, extent: Scalar = extent) -> Scalar:
            forwards = stride > 0
            inside = apply("max", select(bound < 0, bound + extent, bound), select(forwards, 0, as_scalar(lowest)))
            return apply("min", inside, select(forwards, extent, extent - 1))

        first = pointwise("first", clamped, start, step)
        last = pointwise("last", lambda bound, stride: clamped(bound, stride, -1), end, step)
        (length,) = computed_extents(pointwise("count", _steps_between, first, last, step))
        x = x.apply(Gather(axis), Tensor.of(graph, Iota(length)) * step + first)
    return x


_RULES: dict[str, Lower] = {
    "ConstantOfShape": _sized_input(0),
    "Expand": _expand,
    "Pad": _sized_input(1, signed=True),
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _sized_input(3),
    "Slice": _slice,
    "Split": _sized_input(1),
    "Tile": _sized_input(1),
    "TopK": _sized_input(1),
}


def with_computed_extents(
    node: onnx.NodeProto, need: NeedsValue, lower: Lower, inputs: Sequence[Any], attributes: dict[str, Any]
) -> Any:
    """Lower a node whose lowering met data. If there is no way to, raise `NeedsValue` again."""
    if node.op_type not in _RULES or domain_of(node):
        raise need
    try:
        return _RULES[node.op_type](lower, *inputs, **attributes)
    except NeedsValue as still:
        # The size tables made here lead back to no input, so what was needed first is what a later try must have.
        raise (still if still.tensor and still.tensor.name in still.tensor.graph.inputs else need) from None
