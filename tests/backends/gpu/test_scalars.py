"""Every primitive and every narrow float, against NumPy on awkward values."""

import math

import ml_dtypes
import numpy as np
import pytest
from primitives import assert_within_units, awkward, check_exact_primitives, one_kernel

from support import assert_same
from workbench.ir.scalar import apply

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def run(formula, *arrays):
    ws, feed = one_kernel(formula, *arrays)
    return list(ws.compile("gpu")(feed).values())


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, np.uint16, np.int32, np.int64, np.uint64, np.bool_])
def test_exact_primitives_and_casts(gpu, dtype):
    check_exact_primitives(dtype, lambda *given: [run(*given)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_are_within_four_units_in_the_last_place(gpu, dtype):
    functions = {"exp": np.exp, "erf": np.vectorize(math.erf), "tanh": np.tanh, "log": np.log, "log1p": np.log1p}
    tiny = np.geomspace(1e-38, 1, 500)
    x = np.concatenate([np.linspace(-110, 95, 3001), np.linspace(-5, 5, 3001), tiny, -tiny, awkward(dtype)]).astype(
        dtype
    )
    results = run(lambda value: [apply(op, value) for op in functions], x)
    for found, function in zip(results, functions.values(), strict=True):
        assert_within_units(found, function(x.astype(np.float64)), 4)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_every_code_decodes_and_every_tie_encodes_as_in_ml_dtypes(gpu, dtype):
    codes = np.arange(1 << 8 * np.dtype(dtype).itemsize).astype(f"u{np.dtype(dtype).itemsize}").view(dtype)
    wide = codes.astype(np.float32)
    ties = wide / 2 + np.roll(wide, 1) / 2
    above = np.nextafter(ties, 2 * ties)
    found = run(
        lambda a, b, c: [a.cast(wide.dtype), b.cast(codes.dtype), c.cast(codes.dtype), a * a], codes, ties, above
    )
    expected = [wide, ties.astype(dtype), above.astype(dtype), (wide * wide).astype(dtype)]
    assert_same(dict(enumerate(found)), dict(enumerate(expected)), 0, 0)
