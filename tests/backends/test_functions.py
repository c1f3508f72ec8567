"""Every primitive, in vector and in scalar code, against NumPy on awkward values."""

import math
from functools import partial

import numpy as np
import pytest
from primitives import assert_within_units, awkward, check_exact_primitives, one_kernel

from workbench.ir import Loop, Nest, Schedule
from workbench.ir.scalar import apply
from workbench.transforms import SetSchedule

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def run(formula, *arrays, vector=True):
    ws, feed = one_kernel(formula, *arrays)
    ws.apply(SetSchedule("all", Schedule((Loop(("i0",), 64),), (Nest(vector="i0" if vector else None),))))
    return [list(ws.compile(target)(feed).values()) for target in ("cpu", "reference")]


@pytest.mark.parametrize("vector", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, np.uint8, np.int32, np.int64, np.uint64, np.bool_])
def test_exact_primitives_and_casts(dtype, vector):
    check_exact_primitives(dtype, partial(run, vector=vector))


@pytest.mark.parametrize("vector", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp_erf_and_tanh_are_within_three_units_in_the_last_place(dtype, vector):
    tiny = np.geomspace(1e-38, 1, 2000)
    x = np.concatenate([np.linspace(-110, 95, 30_001), np.linspace(-5, 5, 30_001), tiny, -tiny, awkward(dtype)]).astype(
        dtype
    )
    wide = x.astype(np.float64)
    expected = [np.exp(wide), np.array([math.erf(value) for value in wide]), np.tanh(wide)]
    found, _ = run(lambda v: [apply(op, v) for op in ("exp", "erf", "tanh")], x, vector=vector)
    for ours, exact in zip(found, expected, strict=True):
        assert_within_units(ours, exact, 3)


def test_log_log1p_and_expm1_over_all_magnitudes():
    patterns = np.random.default_rng(0).integers(0, 1 << 32, 50_000, np.uint32).view(np.float32)
    x = np.concatenate([patterns, np.linspace(-1, 3, 20_001, dtype=np.float32), awkward(np.float32)])
    functions = {"log": (np.log, 1), "log1p": (np.log1p, 3), "expm1": (np.expm1, 5)}
    found, _ = run(lambda v: [apply(op, v) for op in functions], x)
    for ours, (function, units) in zip(found, functions.values(), strict=True):
        assert_within_units(ours, function(x.astype(np.float64)), units)


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="the exact answers need a wider type")
def test_float64_over_all_magnitudes():
    patterns = np.random.default_rng(0).integers(0, 1 << 64, 50_000, np.uint64).view(np.float64)
    x = np.concatenate([patterns, np.linspace(-750, 712, 50_001), np.linspace(-1, 3, 20_001), awkward(np.float64)])
    units = {"exp": 2, "log": 2, "log1p": 3, "expm1": 3, "tanh": 3}
    found, _ = run(lambda v: [apply(op, v) for op in units], x)
    for ours, op in zip(found, units, strict=True):
        assert_within_units(ours, getattr(np, op)(x.astype(np.longdouble)), units[op])


def everywhere(dtype, seed):
    """Random bits, everyday sizes, the neighbours of quarter turns, and the special values."""
    random, bits = np.random.default_rng(seed), np.dtype(f"u{np.dtype(dtype).itemsize}")
    turns = (random.integers(-170_000, 170_000, 20_000) * np.longdouble("1.57079632679489661923")).astype(dtype)
    special = awkward(dtype)
    pairs = np.tile(special, special.size) if seed else np.repeat(special, special.size)
    everyday = [random.uniform(-size, size, 20_000).astype(dtype) for size in (1, 10, 100)]
    return np.concatenate([random.integers(0, np.iinfo(bits).max, 20_000, bits).view(dtype), turns, pairs, *everyday])


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="the exact answers need a wider type")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_shortcuts_past_the_c_library(dtype):
    units = {"sin": 2.5, "cos": 2.5, "tan": 4.5, "atan": 3, "asin": 4, "acos": 4, "atan2": 3}
    if dtype == np.float32:
        units |= dict.fromkeys(("pow", "log2", "log10", "exp2", "cbrt", "sinh", "cosh", "asinh", "atanh"), 1)
    operands = everywhere(dtype, 0), everywhere(dtype, 1)

    def formula(*values):
        return [apply(op, *values[: getattr(np, op).nin]) for op in units]

    (found, _), (one_by_one, _) = (run(formula, *operands, vector=vector) for vector in (True, False))
    for op, ours, scalar in zip(units, found, one_by_one, strict=True):
        exact = getattr(np, op)(*(each.astype(np.longdouble) for each in operands[: getattr(np, op).nin]))
        assert_within_units(ours, exact, units[op])
        np.testing.assert_array_equal(np.signbit(ours[exact == 0]), np.signbit(exact[exact == 0]), op)
        np.testing.assert_array_equal(ours, scalar, op)


def test_results_that_must_be_exact():
    def ours(op, *operands):
        return run(lambda *values: [apply(op, *values)], *map(np.float32, operands))[0][0].tolist()

    assert ours("log10", 10.0 ** np.arange(11)) == list(range(11))
    assert ours("log2", 2.0 ** np.arange(-140, 120)) == list(range(-140, 120))
    assert ours("pow", [3, 7, 10, 0.25, 0, 1], [2, 5, 9, -1.5, 2.2, 1e30]) == [9, 16807, 1e9, 8, 0, 1]
    assert ours("cos", [0, np.pi, 2 * np.pi]) == [1, -1, 1]
    assert ours("atan2", [0, 1, 0], [0, 0, -1]) == np.float32([0, np.pi / 2, np.pi]).tolist()


def test_the_sums_in_gelu_are_exact_at_the_ends():
    x = np.concatenate([np.linspace(-50, 50, 200_001), awkward(np.float32)]).astype(np.float32)
    exact = [np.array([math.erfc(-value) for value in x]), 1 + np.tanh(x.astype(np.float64))]
    found, _ = run(lambda v: [apply("one_plus_erf", v), apply("one_plus_tanh", v)], x)
    for ours, expected in zip(found, exact, strict=True):
        np.testing.assert_allclose(ours, expected, rtol=4e-7, atol=7e-8)
        np.testing.assert_array_equal(ours[abs(x) > 45], 2 * (x[abs(x) > 45] > 0))


def test_the_exp_of_a_softmax():
    x = np.concatenate([np.linspace(-110, 0, 50_001), [-np.inf, np.finfo(np.float32).min, np.nan]]).astype(np.float32)
    (found,), _ = run(lambda v: [apply("exp_to_one", v)], x)
    np.testing.assert_allclose(found, np.exp(x.astype(np.float64)), rtol=5e-7, atol=2.0**-126)
    assert found[-4:-1].tolist() == [1, 0, 0]
