"""Counter-based random numbers: an element is a hash of the seed and its position.

So the values do not depend on the schedule, the number of threads or the target. The hash is SplitMix64's.
"""

import math
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.errors import InputError
from workbench.ir import ROW_MAJOR, Buffer, DType, Kernel, Operator, Requirement, Scalar, Shape, TensorType
from workbench.ir.kernel import grid, map_kernel
from workbench.ir.regions import Driver, DriverOperator
from workbench.ir.scalar import apply, as_scalar, const
from workbench.ir.types import FLOAT32, INT64
from workbench.ops.broadcasting import no_negative_extent

_UINT64: DType = np.dtype(np.uint64)
_fixed_seed: ContextVar[int | None] = ContextVar("fixed_seed", default=None)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Within this block, a model's random operators that have no seed of their own repeat their numbers on each run."""
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 1 << 63:
        raise InputError(f"a seed is a whole number from 0 to 2**63 - 1, not {seed!r}")
    token = _fixed_seed.set(int(seed))
    try:
        yield
    finally:
        _fixed_seed.reset(token)


def seed_for_a_run() -> int:
    fixed = _fixed_seed.get()
    return secrets.randbits(63) if fixed is None else fixed


@dataclass(frozen=True)
class RunSeed(DriverOperator):
    """An int64 that differs from run to run, unless they are `seeded`."""

    results: tuple[TensorType, ...] = field(default=(TensorType(INT64, ()),), kw_only=True, repr=False)

    @property
    def label(self) -> str:
        return "seed of the run"

    def run(self, driver: Driver, operands: Sequence[Any]) -> Sequence[Any]:
        return [np.array(driver.seed, np.int64)]


def _mixed(bits: Scalar) -> Scalar:
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@dataclass(frozen=True)
class Random(Operator):
    """float32 or float64 values, uniform in [0, 1) or standard `normal`.

    Optional int64 scalar operands, such as a loop's counter, choose among independent streams of the same seed.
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
        for stream in inputs:
            start = _mixed(start ^ stream[()].cast(_UINT64))
        if not self.normal:
            return map_kernel(inputs, index, self.uniform(start, position))
        # Box and Muller's transform.
        radius = apply("sqrt", -2.0 * apply("log", 1.0 - self.uniform(start, 2 * position)))
        return map_kernel(inputs, index, radius * apply("cos", math.tau * self.uniform(start, 2 * position + 1)))

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        return no_negative_extent(self.shape)
