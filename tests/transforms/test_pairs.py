import numpy as np
import pytest
from steps import assert_refuses

import workbench as wb
from support import MACHINE, build, normal
from workbench.transforms import SumTogether


def forces(places, masses):
    offset = places[None, :, :] - places[:, None, :]
    squares = np.sum(offset * offset, axis=2) + 0.01
    return np.sum(offset * (masses / (squares * np.sqrt(squares)))[:, :, None], axis=1)


def moved(places, masses):
    return places + 0.1 * forces(places, masses)


@pytest.mark.parametrize(("function", "dtype", "coordinates"), [(forces, np.float64, 3), (moved, np.float32, 2)])
def test_no_row_of_pairs_is_stored(function, dtype, coordinates):
    arrays = normal(603, coordinates, dtype=dtype), abs(normal(603, seed=1, dtype=dtype))
    ws = wb.trace(function, *arrays, machine=MACHINE)
    ws.optimize("cpu")
    assert "Sum together" in str(ws.history)
    assert all(603 not in local.shape for node in ws.graph.nodes.values() for local in node.kernel.locals)
    for target in ("cpu", "reference"):
        digits = 1e4 * np.finfo(dtype).eps
        np.testing.assert_allclose(ws.compile(target)(*arrays), function(*arrays), rtol=digits, atol=digits)


def test_other_sums_are_refused():
    assert_refuses(build(lambda x: x.sum([1]), x=[8, 9]), SumTogether("sum"), "2 to 4 reductions")
