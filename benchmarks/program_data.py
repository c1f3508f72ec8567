"""The array programs' arguments, and how their results are judged."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.further_programs import FURTHER_PROGRAMS
from benchmarks.measuring import relative_error
from tests.programs import PROGRAMS

LARGEST_ERROR = {"float32": 1e-5, "float64": 1e-13, "int64": 2e-4, "uint8": 0}


def arguments(function: Callable[..., Any], seed: int) -> list[np.ndarray]:
    dtype, shapes = (PROGRAMS | FURTHER_PROGRAMS)[function]
    rng = np.random.default_rng(seed)
    return [rng.random(shape, dtype) for shape in shapes]


def error_of(found: np.ndarray, expected: np.ndarray) -> float:
    """Relative L2 error; for positions, the share that differ (sums in another order may break a near tie)."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return np.inf
    if expected.dtype.kind in "iu":
        return float(np.mean(found != expected))
    return relative_error(found, expected)
