"""Element types, tensor types and memory layouts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from workbench.ir.integers import Int, Sizes, ceil_div, evaluate, product

type DType = np.dtype[Any]
type Shape = tuple[Int, ...]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)


_NATIVE = frozenset(map(np.dtype, ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"]))


@cache
def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


@cache
def is_integer(dtype: DType) -> bool:
    return "int" in dtype.name


def is_half(dtype: DType) -> bool:
    return dtype.name in ("float16", "bfloat16")


def is_narrow(dtype: DType) -> bool:
    """Whether this is a number type for storage only, such as float16 or int4. Each takes at least a byte."""
    return dtype not in _NATIVE and dtype.itemsize <= 2 and (is_float(dtype) or is_integer(dtype))


def working_type(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` runs in, before its result is rounded back."""
    return dtype if not is_narrow(dtype) else FLOAT32 if is_float(dtype) else INT32


def named_type(name: str) -> DType:
    """NumPy's type of that name, or that of ml_dtypes, which takes longer to import than this whole package."""
    if name not in np.sctypeDict:
        import_module("ml_dtypes")  # it teaches NumPy its names
    return np.dtype(name)


def number_info(dtype: DType) -> Any:
    """The `finfo` or `iinfo` of a type, from the library that defines it."""
    library = import_module(dtype.type.__module__)
    return library.finfo(dtype) if is_float(dtype) else library.iinfo(dtype)


def value_range(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest value, infinities included."""
    if is_integer(dtype):
        return number_info(dtype).min, number_info(dtype).max
    return (False, True) if dtype == BOOL else (-np.inf, np.inf)


def short_name(dtype: DType) -> str:
    return dtype.name.replace("float", "f").replace("uint", "u").replace("int", "i")


def concrete(shape: Shape, sizes: Sizes) -> tuple[int, ...]:
    return tuple(evaluate(extent, sizes) for extent in shape)


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Int:
        return product(self.shape)

    @property
    def nbytes(self) -> Int:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        if self.dtype.itemsize == 0:  # see `regions.DYNAMIC`
            return "dynamic"
        return f"{short_name(self.dtype)}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Layout:
    """Where a tensor's elements lie in memory. Kernels index logically, so a layout never changes a result.

    `order` lists the dimensions from slowest to fastest; empty means row-major. `block` is `(dimension, width)`:
    that dimension is cut into blocks, padded to a whole number of them, and the place within a block varies fastest.

    >>> Layout(order=(1, 0), block=(1, 4)).offset((3, 8), (2, 5))
    21
    """

    order: tuple[int, ...] = ()
    block: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        row_major = tuple(self.order) == tuple(range(len(self.order)))
        object.__setattr__(self, "order", () if row_major else tuple(self.order))

    def dimensions(self, rank: int) -> tuple[int, ...]:
        return self.order or tuple(range(rank))

    def stored_shape(self, shape: Shape) -> Shape:
        blocked, width = self.block or (None, 1)
        outer = [ceil_div(shape[d], width) if d == blocked else shape[d] for d in self.dimensions(len(shape))]
        return (*outer, width) if self.block else tuple(outer)

    def digits(self, index: Sequence[Any]) -> list[Any]:
        """The index into the stored shape, in whatever arithmetic the logical one has."""
        blocked, width = self.block or (None, 1)
        digits = [index[d] // width if d == blocked else index[d] for d in self.dimensions(len(index))]
        return digits if blocked is None else [*digits, index[blocked] % width]

    def offset(self, shape: Shape, index: Sequence[Any]) -> Any:
        position: Any = 0
        stride: Int = 1
        for digit, extent in zip(reversed(self.digits(index)), reversed(self.stored_shape(shape)), strict=True):
            position, stride = position + digit * stride, stride * extent
        return position

    def store(self, array: np.ndarray, destination: np.ndarray) -> None:
        """Write a logical array into memory of the stored shape, with zeros as padding."""
        order = self.dimensions(array.ndim)
        arranged = array.transpose(order)
        if self.block is None:
            destination[...] = arranged
            return
        place, width = order.index(self.block[0]), self.block[1]
        along_last = np.moveaxis(arranged, place, -1)
        for number, block in enumerate(np.moveaxis(destination, place, 0)):
            part = along_last[..., number * width : (number + 1) * width]
            block[..., : part.shape[-1]], block[..., part.shape[-1] :] = part, 0

    def __repr__(self) -> str:
        fields = [f"{name}={value}" for name, value in vars(self).items() if value]
        return f"Layout({', '.join(fields)})"


ROW_MAJOR = Layout()
