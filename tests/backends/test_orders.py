import numpy as np
import pytest

from support import assert_same, build, normal
from workbench.ir.integers import evaluate
from workbench.ops import Scan, Sort, Tensor


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8])
def test_a_long_sort_is_stable_and_needs_a_few_words_for_each_element(dtype):
    ws = build(lambda x: tuple(Tensor.all_of(x.graph, Sort(0), x)), x=(dtype, ["n"]))
    (node,) = ws.graph.nodes.values()
    assert sum(evaluate(local.type.nbytes, {"n": 10**6}) for local in node.kernel.locals) < 64 * 10**6
    program = ws.compile("cpu")
    for length in (0, 1, 15, 16, 1001):
        x = np.round(40 * np.abs(normal(length))).astype(dtype)
        x[::7] = np.nan if dtype is np.float32 else np.iinfo(dtype).max  # the key that the padding has
        assert_same(program({"x": x}), {"y0": np.sort(x), "y1": np.argsort(x, kind="stable")})


@pytest.mark.parametrize(("kind", "reference"), [("add", np.cumsum), ("max", np.maximum.accumulate)])
def test_scans_down_columns_run_side_by_side(kind, reference):
    ws = build(lambda x: x.apply(Scan(kind, 0)), x=["rows", "columns"])
    ws.optimize("cpu")
    assert "vectors along" in str(ws.graph)
    program = ws.compile("cpu")
    for shape in [(1, 1), (5, 16), (40, 37)]:
        x = normal(*shape)
        x[shape[0] // 2, 0] = np.nan
        assert_same(program({"x": x}), {"y": reference(x, 0)}, rtol=0, atol=0)
