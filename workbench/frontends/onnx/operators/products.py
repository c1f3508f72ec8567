"""Matrix products."""

import operator

from workbench.errors import ModelError
from workbench.frontends.onnx.registry import lowers
from workbench.ops import Tensor

lowers("MatMul")(operator.matmul)


@lowers("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if a.rank != 2 or b.rank != 2:
        raise ModelError(f"it takes matrices, not {a.type} and {b.type}")
    product = (a.T if transA else a) @ (b.T if transB else b)
    scaled = product if alpha == 1 else alpha * product
    return scaled if c is None or beta == 0 else scaled + (c if beta == 1 else beta * c)
