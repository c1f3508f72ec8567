"""The tracing tensor and the library operators, each defined once, by its expansion into a kernel."""

from workbench.ops.attention import Attention
from workbench.ops.broadcasting import with_item
from workbench.ops.creation import Fill, Iota, SizeTable
from workbench.ops.einsum import Einsum
from workbench.ops.elementwise import BatchNorm, Elementwise, Gelu, Pointwise
from workbench.ops.gather import Gather, GatherElements, GatherND
from workbench.ops.random import Random
from workbench.ops.reductions import Norm, Reduce, Scan, Softmax
from workbench.ops.scatter import ScatterElements, ScatterND
from workbench.ops.sorting import ArgReduce, Sort
from workbench.ops.tabulate import tabulate
from workbench.ops.tensor import Tensor, concat, pointwise, primitive, where
from workbench.ops.views import Concat, Copy, Expand, Pad, Reshape, Slice, Transpose
from workbench.ops.windows import Conv, Pool, Slide

__all__ = [
    "ArgReduce", "Attention", "BatchNorm", "Concat", "Conv", "Copy", "Einsum", "Elementwise", "Expand", "Fill",
    "Gather", "GatherElements", "GatherND", "Gelu", "Iota", "Norm", "Pad", "Pointwise", "Pool", "Random", "Reduce",
    "Reshape", "Scan", "ScatterElements", "ScatterND", "SizeTable", "Slice", "Slide", "Softmax", "Sort", "Tensor",
    "Transpose", "concat", "pointwise", "primitive", "tabulate", "where", "with_item",
]  # fmt: skip
