"""Operators that compute each element from the same element of their broadcast operands."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from workbench.ir import Buffer, DType, Kernel, Operator, Requirement, Scalar
from workbench.ir.kernel import grid, map_kernel
from workbench.ir.scalar import apply, rewrite
from workbench.ops.broadcasting import broadcast_read, broadcast_requirements, broadcast_shape


def placeholder(position: int, dtype: DType) -> Scalar:
    """Stands for an element of operand `position` in a formula."""
    return Buffer(f"x{position}", dtype, ())[()]


def fill_in(formula: Scalar, operands: Sequence[Scalar]) -> Scalar:
    given = {placeholder(position, operand.dtype): operand for position, operand in enumerate(operands)}
    return rewrite(formula, lambda node: given.get(node, node))


class Elementwise(Operator):
    def element(self, *operands: Scalar) -> Scalar:
        raise NotImplementedError

    def define(self, *inputs: Buffer) -> Kernel:
        index = grid(broadcast_shape(*(buffer.shape for buffer in inputs)))
        return map_kernel(inputs, index, self.element(*(broadcast_read(buffer, index) for buffer in inputs)))

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        return broadcast_requirements(*(buffer.shape for buffer in inputs))


@dataclass(frozen=True)
class Pointwise(Elementwise):
    """Any formula over placeholders."""

    formula: Scalar
    name: str = field(default="pointwise", repr=False, compare=False)

    @property
    def label(self) -> str:
        return self.name

    def element(self, *operands: Scalar) -> Scalar:
        return fill_in(self.formula, operands)


@dataclass(frozen=True)
class Gelu(Elementwise):
    """x P(X <= x) for a standard normal X, or its tanh approximation."""

    approximate: bool = False

    def element(self, *operands: Scalar) -> Scalar:
        (x,) = operands
        if self.approximate:
            return 0.5 * x * (1.0 + apply("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
        return 0.5 * x * (1.0 + apply("erf", x * math.sqrt(0.5)))


@dataclass(frozen=True)
class BatchNorm(Elementwise):
    """Batch normalisation with fixed statistics: operands x, scale, bias, mean and variance, all broadcast."""

    epsilon: float = 1e-5

    def element(self, *operands: Scalar) -> Scalar:
        x, scale, bias, mean, variance = operands
        return (x - mean) * (scale / apply("sqrt", variance + self.epsilon)) + bias
