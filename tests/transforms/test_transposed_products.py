import numpy as np
import pytest

import workbench as wb
from support import MACHINE, assert_same, build, labels, normal
from workbench.transforms import MirrorProduct, PackRows


def covariance(x):
    return x.swapaxes(-1, -2) @ x / 3


def gram(x):
    return np.tanh(x @ x.T / 300) + np.arange(len(x), dtype=np.float32)


@pytest.mark.parametrize(
    ("function", "shape"), [(covariance, (260, 301)), (covariance, (2, 256, 384)), (gram, (499, 257))]
)
def test_half_of_a_symmetric_product_is_mirrored(function, shape):
    x = normal(*shape)
    x[..., 5, 70], x[..., 9, 200] = np.inf, np.nan
    ws = wb.trace(function, x, machine=MACHINE)
    change = ws.optimize("cpu")
    assert "mirror" in labels(ws) and change.after.flops < 0.76 * change.before.flops
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(ws.compile("cpu")(x), function(x), rtol=1e-4, atol=1e-4)


def test_a_mirrored_product_takes_any_depth():
    ws = build(lambda x: x.T @ x, x=["rows", 130])
    ws.optimize("reference")
    ws.apply(MirrorProduct(*ws.graph.nodes))
    for target, rows in [("reference", 3), ("cpu", 1), ("cpu", 50)]:
        x = normal(rows, 130)
        assert_same(ws.compile(target)({"x": x}), {"y": x.T @ x})


@pytest.mark.parametrize(
    ("function", "size", "reason"),
    [(lambda x: x @ x, 200, "own transpose"), (lambda x: x.T @ x[::-1], 200, "own transpose"), (gram, 90, "too few")],
)
def test_mirroring_refuses(function, size, reason):
    ws = wb.trace(function, normal(size, size), machine=MACHINE)
    ws.optimize("reference")
    with pytest.raises(wb.WorkbenchError, match=reason):
        ws.apply(MirrorProduct(list(ws.graph.nodes)[-1]))


def test_a_narrow_operand_that_runs_down_columns_is_transposed():
    ws = build(lambda a, b: a.T @ b, a=["rows", 70], b=["rows", 301], sizes={"rows": 200})
    ws.optimize("cpu")
    assert ws.graph.values["a/reordered"].layout.order == (1, 0)
    for rows in (1, 37):
        a, b = normal(rows, 70), normal(rows, 301, seed=1)
        assert_same(ws.compile("cpu")({"a": a, "b": b}), {"y": a.T @ b})


def test_rows_that_lie_front_to_back_are_refused():
    with pytest.raises(wb.WorkbenchError, match="front to back already"):
        build(lambda a, b: a @ b, a=[8, 8], b=[8, 8]).apply(PackRows("matmul"))
