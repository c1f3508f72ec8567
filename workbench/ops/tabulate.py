"""Nodes that are given by a formula of their index, for whatever no library operator says.

>>> from workbench.ir import GraphBuilder
>>> x = Tensor.input(GraphBuilder(), "x", "float32", ["n", "n"])
>>> tabulate("diagonal", x.shape[:1], lambda index, matrix: matrix[index * 2], x).type
f32[n]
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from workbench.ir import GraphBuilder, Int, Requirement, Scalar
from workbench.ir.kernel import grid, input_buffers, map_kernel
from workbench.ops.tensor import Tensor


def tabulate(
    name: str,
    shape: Iterable[Int],
    formula: Callable[..., Scalar],
    *operands: Tensor | None,
    graph: GraphBuilder | None = None,
) -> Tensor:
    """The tensor whose element is `formula(index, *buffers)`. Without operands, `graph` says where it goes.

    The caller answers for every read: it is guarded, `checked`, or within its buffer by a requirement.
    """
    tensors = [operand for operand in operands if operand is not None]
    graph = graph or tensors[0].graph
    extents = tuple(shape)
    for extent in extents:
        graph.require(Requirement(0, "<=", extent, f"{graph.stem or name}: an extent is negative"))
    inputs, index = input_buffers(tensor.type for tensor in tensors), grid(extents)
    buffers = iter(inputs)
    value = formula(index, *(None if operand is None else next(buffers) for operand in operands))
    node = graph.add(map_kernel(inputs, index, value), [tensor.name for tensor in tensors], label=name)
    return Tensor(graph, node.outputs[0])


def with_item(items: Sequence[Any], place: int, item: Any) -> list[Any]:
    """A copy of an index or a shape with one entry replaced."""
    return [*items[:place], item, *items[place + 1 :]]
