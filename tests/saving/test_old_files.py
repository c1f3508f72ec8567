"""Files that earlier releases wrote. They are never written again: a change that breaks one needs an upgrade."""

from pathlib import Path

import numpy as np

import workbench as wb
from support import assert_same, normal, onnx_model, run_onnxruntime
from workbench.ops import BatchNorm, Conv, Einsum, Pool, Softmax
from workbench.saving.plain import UndefinedTransform

FOLDER = Path(__file__).parent


def source_model():
    """What `format-1.wbench` was loaded from."""
    return onnx_model(
        """study (float[n, 2, h, 4] x, int64[2] rows, bool flip, string[2] words)
                => (float[n, t, 16] y, float[2] chosen, int64[1, k] places, string[4] twice)
                <int64[3] flat = {0, 16, -1}, int64 trips = {3}, float half = {0.5}> {
            c = Conv<pads = [1, 1, 1, 1]>(x, filters)
            b = BatchNormalization(c, gain, shift, shift, gain)
            r = Relu(b)
            p = MaxPool<kernel_shape = [1, 2], strides = [1, 2]>(r)
            columns = Reshape(p, flat)
            q = Transpose<perm = [0, 2, 1]>(columns)
            s = MatMul(q, columns)
            a = Softmax(s)
            m = MatMul(a, q)
            g = Gelu(m)
            y = LayerNormalization(g, gain, shift)
            picked = Gather(shift, rows)
            grown = Loop<body = trip (int64 i, bool go, float[2] v) => (bool on, float[2] w) {
                on = Identity(go)  w = Mul(v, half) }>(trips, , picked)
            chosen = If<then_branch = yes () => (float[2] minus) { minus = Neg(grown) },
                        else_branch = no () => (float[2] plus) { plus = Abs(grown) }>(flip)
            places = NonZero(rows)
            twice = Concat<axis = 0>(words, words) }""",
        filters=np.sin(np.arange(16 * 2 * 9, dtype=np.float32)).reshape(16, 2, 3, 3),
        gain=np.linspace(1, 2, 16, dtype=np.float32),
        shift=np.linspace(-1, 1, 16, dtype=np.float32),
    )


def smooth(u, steps, weight=0.25):
    """What `format-1-traced.wbench` was traced from."""
    for _ in range(steps):
        u[1:-1] = weight * (u[:-2] + u[2:])
    return {"total": u.sum(), "peak": np.argmax(u)}


def test_format_1_from_onnx(tmp_path):
    ws = wb.open(FOLDER / "format-1.wbench")
    assert (ws.name, ws.machine.name, ws.sizes["h"]) == ("study", "avx2-8core", 5)
    assert ws.history["by hand"].parent is ws.history[0] and ws.history.current is ws.history[-1]
    assert [type(step).__name__ for step in ws.recipe("by hand")] == ["MyOwnStep"]
    assert not any(isinstance(step, UndefinedTransform) for step in ws.recipe())
    assert [type(ws.history[0].graph.producer(name).op) for name in "cbpsa"] == [Conv, BatchNorm, Pool, Einsum, Softmax]
    feed = {
        "x": normal(2, 2, 3, 4),
        "rows": np.array([0, -3]),
        "flip": np.array(True),
        "words": np.array(["a", "b"], object),
    }
    expected = run_onnxruntime(source_model(), feed)
    assert_same(ws.compile(threads=1)(feed), expected, atol=1e-4)
    ws.export(tmp_path / "study.onnx")
    assert_same(run_onnxruntime(tmp_path / "study.onnx", feed), expected, atol=1e-4)
    for version in (0, "by hand"):
        ws.checkout(version)
        ws.optimize("reference")
        assert_same(ws.compile("reference")(feed), expected, atol=1e-4)


def test_format_1_from_numpy():
    ours, numpys = (normal(9, dtype=np.float64) for _ in range(2))
    found, expected = wb.open(FOLDER / "format-1-traced.wbench").compile(threads=1)(ours, 2), smooth(numpys, 2)
    assert_same(found, expected)
    np.testing.assert_allclose(ours, numpys)
