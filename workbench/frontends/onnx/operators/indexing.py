"""Gathers."""

from workbench.frontends.onnx.registry import lowers
from workbench.ops import Gather, GatherElements, GatherND, Tensor
from workbench.ops.broadcasting import normalize_axis


@lowers("Gather")
def gather(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return data.apply(Gather(normalize_axis(axis, data.rank)), indices)


@lowers("GatherElements")
def gather_elements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return data.apply(GatherElements(normalize_axis(axis, data.rank)), indices)


@lowers("GatherND")
def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return data.apply(GatherND(batch_dims), indices)
