"""Constants, sizes and ranges."""

import math
from collections.abc import Sequence

import numpy as np

from workbench.errors import ModelError
from workbench.frontends.onnx.registry import integers_in, lowers, number_in, sizes_in
from workbench.ir import GraphBuilder, Int
from workbench.ir.integers import ceil_div, maximum
from workbench.ir.scalar import const
from workbench.ir.types import is_float
from workbench.ops import Fill, Iota, SizeTable, Tensor, pointwise


@lowers("Constant")
def constant(
    *,
    graph: GraphBuilder,
    value: np.ndarray | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Tensor:
    forms = [
        (value, None),
        (value_float, np.float32),
        (value_floats, np.float32),
        (value_int, np.int64),
        (value_ints, np.int64),
    ]
    for given, dtype in forms:
        if given is not None:
            return Tensor.constant(graph, given, dtype)
    raise ModelError("it has no value")


@lowers("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: np.ndarray | None = None) -> Tensor:
    fill = np.float32(0) if value is None else value.reshape(())
    return Tensor.of(shape.graph, Fill(const(fill, fill.dtype), tuple(sizes_in(shape))))


@lowers("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    extents = x.shape[start:end]
    return Tensor.of(x.graph, SizeTable(extents, (len(extents),)))


@lowers("Size")
def size_of(x: Tensor) -> Tensor:
    return Tensor.of(x.graph, SizeTable((x.type.size,), ()))


@lowers("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    if (step := number_in(delta)) == 0:
        raise ModelError("its step is 0")
    count: Int
    if is_float(start.dtype):
        count = math.ceil((number_in(limit) - number_in(start)) / step)
    else:
        (first,), (last,), (step,) = sizes_in(start), sizes_in(limit), integers_in(delta)
        count = ceil_div(last - first, step) if step > 0 else ceil_div(first - last, -step)
    steps = Tensor.of(start.graph, Iota(maximum(count, 0))).cast(start.dtype)
    if start.literal is const(0, start.dtype) and step == 1:
        return steps
    return pointwise("range", lambda i, origin: origin + i * step, steps, start)
