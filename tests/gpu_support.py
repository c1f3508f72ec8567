"""What the tests of the GPU backend share. Each takes the fixture `gpu`, which is the current device."""

import numpy as np
import pytest

from support import assert_same, relative_error

# Tensor-core code differs between generations, so its tests run on these, and the others on the default two.
on_every_generation = pytest.mark.parametrize("gpu", ["h100", "a100", "real", "real-as-sm80"], indirect=True)
on_a_real_gpu = pytest.mark.parametrize("gpu", ["real"], indirect=True)


def optimized(ws, **options):
    ws.optimize("gpu", **options)
    return ws.compile("gpu")


def assert_close(found, exact, error):
    """Within a relative error of a float64 answer, with NaN and the infinities in the same places."""
    with np.errstate(over="ignore"):
        finite = np.isfinite(rounded := exact.astype(found.dtype))
    assert found.shape == exact.shape
    np.testing.assert_array_equal(np.where(finite, 0, found), np.where(finite, 0, rounded))
    assert relative_error(found[finite], exact[finite]) <= error


def assert_gpu_runs_to(ws, *pairs, **tolerances):
    """Each feed gives its expected outputs, as the graph stands and after `optimize`."""
    for program in (ws.compile("gpu"), optimized(ws)):
        for feed, expected in pairs:
            assert_same(program(feed), expected, **tolerances)
