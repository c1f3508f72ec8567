"""The tracing tensor and the library operators, each defined once, by its expansion into a kernel."""

from workbench.ops.attention import Attention
from workbench.ops.creation import Fill, Iota, SizeTable
from workbench.ops.einsum import Einsum
from workbench.ops.elementwise import BatchNorm, Elementwise, Gelu, Pointwise
from workbench.ops.gather import Gather, GatherElements, GatherND
from workbench.ops.reductions import Norm, Reduce, Scan, Softmax
from workbench.ops.tensor import Tensor, concat, pointwise, primitive, where
from workbench.ops.views import Concat, Copy, Expand, Pad, Reshape, Slice, Transpose
from workbench.ops.windows import Conv, Pool, Slide

__all__ = [
    "Attention", "BatchNorm", "Concat", "Conv", "Copy", "Einsum", "Elementwise", "Expand", "Fill", "Gather",
    "GatherElements", "GatherND", "Gelu", "Iota", "Norm", "Pad", "Pointwise", "Pool", "Reduce", "Reshape", "Scan",
    "SizeTable", "Slice", "Slide", "Softmax", "Tensor", "Transpose", "concat", "pointwise", "primitive", "where",
]  # fmt: skip
