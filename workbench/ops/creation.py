"""Operators that make a tensor from sizes alone."""

from collections.abc import Iterable
from dataclasses import dataclass

from workbench.ir import ROW_MAJOR, Buffer, Int, Kernel, Operator, Requirement, Scalar, Shape
from workbench.ir.kernel import grid, loop_over, map_kernel
from workbench.ir.scalar import as_scalar
from workbench.ops.broadcasting import no_negative_extent
from workbench.ops.views import first_that_holds


@dataclass(frozen=True)
class SizeTable(Operator):
    """A small int64 tensor whose elements, in row-major order, are expressions of the sizes."""

    elements: tuple[Int, ...]
    shape: tuple[int, ...]

    @property
    def label(self) -> str:
        return "sizes"

    def define(self, *inputs: Buffer) -> Kernel:
        index = grid(self.shape)
        position = as_scalar(ROW_MAJOR.offset(self.shape, index))
        cases = [(position.eq(place), as_scalar(element)) for place, element in enumerate(self.elements or (0,))]
        return map_kernel((), index, first_that_holds(cases))


@dataclass(frozen=True)
class Iota(Operator):
    """0, 1, ... count - 1, as int64."""

    count: Int

    def define(self, *inputs: Buffer) -> Kernel:
        position = loop_over("i", self.count)
        return map_kernel((), [position], as_scalar(position))


@dataclass(frozen=True)
class Fill(Operator):
    value: Scalar
    shape: Shape

    def define(self, *inputs: Buffer) -> Kernel:
        return map_kernel((), grid(self.shape), self.value)

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        return no_negative_extent(self.shape)
