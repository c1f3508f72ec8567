"""Comparing a traced function with NumPy's own run of it."""

import copy

import numpy as np

import workbench as wb
from support import MACHINE

TOLERANCES = {2: 4e-3, 4: 2e-5, 8: 1e-12}


def trace(function, *args, **kwargs):
    return wb.trace(function, *args, machine=MACHINE, **kwargs)


def sample(*shape, dtype=np.float64, seed=0):
    """Values of both signs, where the type has them."""
    rng, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    return rng.integers(-9 * (dtype.kind == "i"), 2 if dtype.kind == "b" else 10, shape).astype(dtype)


def assert_alike(found, expected):
    """The same nesting, Python types, shapes and dtypes; and values within rounding."""
    assert type(found).__name__ == type(expected).__name__
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, tuple | list):
        for mine, theirs in zip(found, expected, strict=True):
            assert_alike(mine, theirs)
    elif isinstance(expected, np.ndarray | np.generic | float) and np.asarray(expected).dtype.kind == "f":
        tolerance = TOLERANCES[np.asarray(expected).itemsize]
        np.testing.assert_allclose(found, expected, tolerance, tolerance, strict=True)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


def assert_like_numpy(function, *args, compiled=False, **kwargs):
    """Results and arguments end up as NumPy leaves them: on the reference; if `compiled`, also on the CPU."""
    expected_args = copy.deepcopy(args)
    with np.errstate(all="ignore"):
        expected = function(*expected_args, **kwargs)
    ws = trace(function, *args, **kwargs)

    def check(program):
        given = copy.deepcopy(args)
        assert_alike(program(*given, **kwargs), expected)
        assert_alike(given, expected_args)

    check(ws.compile("reference"))
    if compiled:
        ws.optimize("cpu")
        check(ws.compile("cpu", threads=2))
    return ws
