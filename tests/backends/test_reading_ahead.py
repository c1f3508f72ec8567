import numpy as np
import pytest

import workbench as wb
from programs import atax, softmax
from support import MACHINE, normal


@pytest.mark.parametrize(("rows", "beyond_cache"), [(50, False), (5001, True)])
@pytest.mark.parametrize("function", [softmax, atax])
def test_a_task_fetches_the_next_ones_rows_only_from_memory(function, rows, beyond_cache):
    arrays = [normal(rows, 1031), *[normal(1031)] * (function is atax)]
    ws = wb.trace(function, *arrays, machine=MACHINE)
    ws.optimize("cpu")
    assert ("in0_ahead" in ws.source("cpu")) == beyond_cache
    expected = function(*(array.astype(np.float64) for array in arrays))
    np.testing.assert_allclose(ws.compile("cpu")(*arrays), expected, rtol=1e-4, atol=1e-5 * abs(expected).max())
