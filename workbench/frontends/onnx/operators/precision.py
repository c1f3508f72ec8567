"""Element types. A lowering of several nodes computes in at least float32, and rounds to a narrower float once."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from workbench.frontends.onnx import declared
from workbench.ir import DType
from workbench.ir.types import FLOAT32, FLOAT64, is_float
from workbench.ops import Tensor


def dtype_of(code: int | None, default: DType = FLOAT32) -> DType:
    """The element type that an attribute names, or `default` if it is unset."""
    return declared.dtype_of(code) if code else default


def is_narrow_float(dtype: DType) -> bool:
    return is_float(dtype) and dtype.itemsize < 4


def widen(x: Tensor) -> Tensor:
    return x.cast(FLOAT32) if is_narrow_float(x.dtype) else x


def as_real(x: Tensor) -> Tensor:
    return widen(x) if is_float(x.dtype) else x.cast(FLOAT64)


def widened(lowering: Callable[..., Any]) -> Callable[..., Any]:
    """Give a lowering float32 in place of narrower floats, and round its float32 results to its first input's type."""

    @wraps(lowering)
    def wrapper(first: Tensor, *others: Any, **attributes: Any) -> Any:
        def narrow(result: Tensor) -> Tensor:
            return result.cast(first.dtype) if is_narrow_float(first.dtype) and result.dtype == FLOAT32 else result

        returned = lowering(*(widen(x) if isinstance(x, Tensor) else x for x in (first, *others)), **attributes)
        return narrow(returned) if isinstance(returned, Tensor) else list(map(narrow, returned))

    return wrapper
