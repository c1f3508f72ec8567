"""Counter-based random numbers: an element is a hash of the seed and its position.

So the values do not depend on the schedule, the number of threads or the target. The hash is SplitMix64's.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from workbench.ir import ROW_MAJOR, Buffer, DType, Kernel, Operator, Requirement, Scalar, Shape
from workbench.ir.kernel import grid, map_kernel
from workbench.ir.scalar import apply, as_scalar, const
from workbench.ir.types import FLOAT32, INT64

_UINT64: DType = np.dtype(np.uint64)


def _mixed(bits: Scalar) -> Scalar:
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@dataclass(frozen=True)
class Random(Operator):
    """float32 or float64 values, uniform in [0, 1) or standard `normal`.

    An optional int64 scalar operand, such as a loop's counter, chooses among independent streams of the same seed.
    """

    shape: Shape
    seed: int
    normal: bool = False
    dtype: DType = FLOAT32

    def uniform(self, start: Scalar, counter: Scalar) -> Scalar:
        bits = _mixed(start + (counter + 1).cast(_UINT64) * 0x9E3779B97F4A7C15)
        digits = np.finfo(self.dtype).nmant + 1
        return (bits >> (64 - digits)).cast(INT64).cast(self.dtype) * 2.0**-digits

    def define(self, *inputs: Buffer) -> Kernel:
        index = grid(self.shape)
        position = as_scalar(ROW_MAJOR.offset(self.shape, index))
        start = _mixed(const(self.seed % (1 << 64), _UINT64))
        if inputs:
            start = _mixed(start ^ inputs[0][()].cast(_UINT64))
        if not self.normal:
            return map_kernel(inputs, index, self.uniform(start, position))
        # Box and Muller's transform.
        radius = apply("sqrt", -2.0 * apply("log", 1.0 - self.uniform(start, 2 * position)))
        return map_kernel(inputs, index, radius * apply("cos", math.tau * self.uniform(start, 2 * position + 1)))

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        return (Requirement(0, "<=", extent, "an extent is negative") for extent in self.shape)
