import numpy as np
import pytest

import workbench as wb
from support import MACHINE, assert_same, build, labels, normal, onnx_model, relative_error, run_onnxruntime
from workbench.errors import NotApplicable
from workbench.transforms import LowerPrecision, NormaliseLast, SeparateHeads

HEADS = """g (float[n,64] x, float[m,64] z, float[n,m] mask) => (float[2,n,32] y) {
    q = Reshape(x, heads)\n qt = Transpose<perm=[1,0,2]>(q)
    k = MatMul(z, wk)\n kh = Reshape(k, heads)\n kt = Transpose<perm=[1,2,0]>(kh)
    v = MatMul(z, wv)\n vh = Reshape(v, heads)\n vt = Transpose<perm=[1,0,2]>(vh)
    raw = MatMul(qt, kt)\n scaled = Div(raw, root)\n scores = Add(scaled, mask)\n p = Softmax(scores)
    %s
    y = MatMul(shares, vt)
}"""
PLAIN, NO_NAN = "shares = Identity(p)", "bad = IsNaN(p)\n shares = Where(bad, zero, p)"


def attention(shares):
    weights = {"wk": normal(64, 64) / 8, "wv": normal(64, 64, seed=1) / 8, "zero": np.float32(0)}
    model = onnx_model(HEADS % shares, heads=np.int64([-1, 2, 32]), root=np.float32(5.6), **weights)
    ws = wb.load(model, machine=MACHINE, sizes={"n": 500, "m": 500})
    ws.optimize("cpu")
    return model, ws, list(ws.graph.nodes)[labels(ws).index("attention")]


def masked_feed(queries, keys):
    mask = np.triu(np.full((queries, keys), -np.inf, np.float32), 3)
    return {"x": normal(queries, 64), "z": normal(keys, 64, seed=1), "mask": mask}


@pytest.mark.parametrize("shares", [PLAIN, NO_NAN])
def test_masked_rows_and_nan_come_out_as_in_the_model(shares):
    model, ws, name = attention(shares)
    assert "shares" not in {local.name for local in ws.graph[name].kernel.locals}
    assert [layout.block for layout in ws.graph.layouts(ws.graph[name]) if layout.block] == [(1, 32), (1, 16)]
    for sizes in [(70, 45), (5, 1)]:
        feed = masked_feed(*sizes)
        feed["mask"][1], feed["mask"][2], feed["x"][3, 40] = -np.inf, np.finfo(np.float32).min, np.nan
        assert_same(ws.compile("cpu")(feed), run_onnxruntime(model, feed))
    np.testing.assert_array_equal(ws.compile("cpu")(masked_feed(3, 0))["y"], np.zeros((2, 3, 32)))


def test_in_int16_with_whole_blocks_masked():
    model, ws, name = attention(PLAIN)
    ws.apply(LowerPrecision(name))
    feed = masked_feed(150, 300)
    feed["x"][0, 0] = np.nan
    expected = run_onnxruntime(model, feed)["y"]
    for target in ("cpu", "reference"):
        found = ws.compile(target)(feed)["y"]
        np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
        assert 1e-5 < relative_error(found[:, 1:], expected[:, 1:]) < 3e-4


def test_other_weights_are_left_alone():
    model, ws, name = attention("shares = Mul(p, p)")
    assert "shares" in {local.name for local in ws.graph[name].kernel.locals}
    assert_same(ws.compile("cpu")(feed := masked_feed(9, 7)), run_onnxruntime(model, feed))


def test_refusals():
    ws = build(lambda x, w: x @ w, x=[8, 64], w=normal(64, 32))
    for step, reason in [(NormaliseLast("matmul"), "plain softmax"), (SeparateHeads("matmul"), "no keys or values")]:
        with pytest.raises(NotApplicable, match=reason):
            ws.apply(step)
