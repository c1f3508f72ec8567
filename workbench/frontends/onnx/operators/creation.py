"""Constants, sizes and ranges."""

import math
from collections.abc import Sequence

import numpy as np

from workbench.errors import ModelError
from workbench.frontends.onnx.operators.checks import only, require_rank, require_shape
from workbench.frontends.onnx.operators.precision import dtype_of, widened
from workbench.frontends.onnx.registry import lowers, number_in, sizes_in
from workbench.ir import Buffer, GraphBuilder, Int, Scalar
from workbench.ir.integers import ceil_div, maximum
from workbench.ir.scalar import as_scalar, const, select
from workbench.ir.types import INT64, is_float
from workbench.ops import Fill, Iota, Tensor, pointwise, tabulate
from workbench.ops.broadcasting import normalize_axis
from workbench.ops.control import size_tensor
from workbench.ops.elements import known_array, known_integers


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
    if value is not None and value.size != 1:
        raise ModelError(f"its value must have one element, not {value.size}")
    fill = np.float32(0) if value is None else value.reshape(())
    return Tensor.of(shape.graph, Fill(const(fill, fill.dtype), tuple(sizes_in(shape))))


@lowers("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return size_tensor(x.graph, x.shape[start:end])


@lowers("Size")
def size_of(x: Tensor) -> Tensor:
    return size_tensor(x.graph, x.type.size)


def _whole(tensor: Tensor) -> Int | None:
    """A float's value, if it is a whole constant or was cast from a size."""
    if (array := known_array(tensor)) is not None:
        return int(array.item()) if float(array.item()).is_integer() else None
    node = tensor.graph.producer(tensor.name)
    if node is None or node.label != "cast" or tensor.dtype.itemsize < 4:
        return None
    sizes = known_integers(Tensor(tensor.graph, node.inputs[0]))
    return sizes[0] if sizes else None


@lowers("Range")
@widened
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    if (step := number_in(delta)) == 0:
        raise ModelError("its step is 0")
    count: Int
    first, last = (_whole(each) if is_float(each.dtype) else only(sizes_in(each), "bound") for each in (start, limit))
    if first is None or last is None or not float(step).is_integer():
        steps = (number_in(limit) - number_in(start)) / step
        if not math.isfinite(steps):
            raise ModelError("its start, limit and step must be finite")
        count = math.ceil(steps)
    else:
        count = ceil_div(last - first, int(step)) if step > 0 else ceil_div(first - last, -int(step))
    counter = Tensor.of(start.graph, Iota(maximum(count, 0))).cast(start.dtype)
    if start.literal is const(0, start.dtype) and step == 1:
        return counter
    return pointwise("range", lambda i, origin: origin + i * step, counter, start)


@lowers("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    require_rank(x, "input", 2, 2)
    element = dtype_of(dtype, x.dtype)
    return tabulate("eye", x.shape, lambda index: as_scalar(index[1] - index[0]).eq(k).cast(element), graph=x.graph)


@lowers("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    axis = normalize_axis(axis, indices.rank + 1)
    classes = int(number_in(depth)) if is_float(depth.dtype) else only(sizes_in(depth), "depth")
    require_shape(values, "values", [2])

    def element(index: list[Int], labels: Buffer, off_and_on: Buffer) -> Scalar:
        label = labels[index[:axis] + index[axis + 1 :]].cast(INT64)
        return select(label.eq(index[axis]) | label.eq(index[axis] - classes), off_and_on[1], off_and_on[0])

    return tabulate("one_hot", (*indices.shape[:axis], classes, *indices.shape[axis:]), element, indices, values)
