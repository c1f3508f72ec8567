import ml_dtypes
import numpy as np
import pytest

from support import assert_runs_to, build, normal

FLOATS = [np.float16] + [
    getattr(ml_dtypes, name)
    for name in ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"]
]


def every_value(dtype):
    bits = ml_dtypes.finfo(dtype).bits
    return np.arange(1 << bits).astype(f"u{np.dtype(dtype).itemsize}").view(dtype)


def assert_same_bits(found, expected):
    found, expected = found.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(found, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(found[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize("dtype", [*FLOATS, ml_dtypes.float8_e8m0fnu], ids=lambda dtype: dtype.__name__)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_code_decodes_and_every_tie_encodes_as_in_ml_dtypes(dtype):
    codes = every_value(dtype)
    finite = np.unique(codes.astype(np.float32))
    ties = finite[:-1] / 2 + finite[1:] / 2
    beyond = np.float32([np.inf, -np.inf, 3.4e38, -1e30, 1e5, 470, 0.0, -0.0, 1e-45, -1e-45])
    wide = np.concatenate([finite, ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, 2 * ties), beyond])
    if dtype is ml_dtypes.float4_e2m1fn:
        wide = wide[~np.isnan(wide)]
    ws = build(lambda a, b: (a.cast(np.float32), b.cast(dtype)), a=(dtype, ["m"]), b=["n"])
    found = ws.compile("cpu")({"a": codes, "b": wide})
    assert_same_bits(found["y0"], codes)
    assert_same_bits(found["y1"], wide.astype(dtype))


def test_float64_rounds_once_to_float16():
    tie = 1 + 2.0**-11
    x = np.array([tie, tie + 2.0**-40, tie - 2.0**-40, -tie - 2.0**-40, 65519.99999999, 1e300, np.nan, 1e-300])
    with np.errstate(over="ignore"):
        expected = x.astype(np.float16)
    assert_same_bits(build(lambda x: x.cast(np.float16), x=(np.float64, [8])).compile("cpu")({"x": x})["y"], expected)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_four_bit_integers_wrap(dtype):
    x = np.arange(-40, 41, dtype=np.int32)
    ws = build(lambda x: (x.cast(dtype), x.cast(dtype).cast(np.float32)), x=(np.int32, [81]))
    assert_runs_to(ws, {"x": x}, {"y0": x.astype(dtype), "y1": x.astype(dtype).astype(np.float32)})


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_float_that_four_bits_cannot_hold():
    x = np.float32([-9, -8.5, 7.9, 8, 20, np.nan])
    assert_runs_to(build(lambda x: x.cast(ml_dtypes.int4), x=[6]), {"x": x}, {"y": x.astype(ml_dtypes.int4)})


def test_float16_arithmetic_rounds_each_step_and_products_accumulate_wide():
    a, b = normal(7, 3000, dtype=np.float16), normal(3000, 19, dtype=np.float16)
    ws = build(lambda a, b: (a * a - a, a @ b), a=(np.float16, a.shape), b=(np.float16, b.shape))
    product = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.float16)
    found = ws.compile("cpu")({"a": a, "b": b})
    np.testing.assert_array_equal(found["y0"], a * a - a)
    np.testing.assert_allclose(found["y1"], product, rtol=1e-3, atol=1e-3)
