import numpy as np
import pytest

import workbench as wb
from programs import atax, softmax
from support import MACHINE, build, normal
from workbench.ir import Loop, Nest, Schedule
from workbench.transforms import SetSchedule


def product(a, x):
    return a @ x


@pytest.mark.parametrize(("rows", "beyond_cache"), [(50, False), (5001, True)])
@pytest.mark.parametrize(("function", "sign"), [(softmax, "reads ahead"), (product, "4 x 2"), (atax, "4 x 2")])
def test_rows_from_memory_are_fetched_early_or_several_at_once(function, sign, rows, beyond_cache):
    arrays = [normal(rows, 1031), *[normal(1031)] * (function is not softmax)]
    ws = wb.trace(function, *arrays, machine=MACHINE)
    ws.optimize("cpu")
    assert (sign in str(ws.graph)) == beyond_cache
    assert ("in0_ahead" in ws.source("cpu")) == (beyond_cache and function is softmax)
    expected = function(*(array.astype(np.float64) for array in arrays))
    np.testing.assert_allclose(ws.compile("cpu")(*arrays), expected, rtol=1e-4, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize(("kind", "reference"), [("add", np.sum), ("max", np.max)])
def test_a_block_of_rows_with_lanes_along_the_reduction_takes_any_size(kind, reference):
    ws = build(lambda x: x.reduce(kind, [1]), x=["rows", "length"])
    nest = Nest(("i0",), "i1", 2, "i0", 3)
    ws.apply(SetSchedule(*ws.graph.nodes, Schedule((Loop(("i0",), 7),), (nest,))))
    program = ws.compile("cpu")
    for shape in [(1, 1), (2, 16), (9, 37), (20, 9000)]:
        x = normal(*shape)
        np.testing.assert_allclose(program({"x": x})["y"], reference(x.astype(np.float64), 1), rtol=1e-4, atol=1e-4)
