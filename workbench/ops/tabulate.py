"""Nodes that are given by a formula of their index, for whatever no library operator says.

>>> from workbench.ir import GraphBuilder
>>> x = Tensor.input(GraphBuilder(), "x", "float32", ["n", "n"])
>>> tabulate("diagonal", x.shape[:1], lambda index, matrix: matrix[index * 2], x).type
f32[n]
"""

from collections.abc import Callable, Iterable

from workbench.ir import GraphBuilder, Int, Scalar
from workbench.ir.kernel import grid, input_buffers, map_kernel
from workbench.ops.broadcasting import no_negative_extent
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
    for each in no_negative_extent(extents, f"{graph.stem or name}: an extent is negative"):
        graph.require(each)
    inputs, index = input_buffers(tensor.type for tensor in tensors), grid(extents)
    buffers = iter(inputs)
    value = formula(index, *(None if operand is None else next(buffers) for operand in operands))
    node = graph.add(map_kernel(inputs, index, value), [tensor.name for tensor in tensors], label=name)
    return Tensor(graph, node.outputs[0])
