from dataclasses import replace

import numpy as np
import pytest
from steps import assert_refuses, softmax

import workbench as wb
from support import MACHINE, assert_same, labels, normal, onnx_model, relative_error, run_onnxruntime
from workbench.transforms import LowerPrecision, SetSchedule, SkipMasked

ATTENTION = """g (float[b,4,n,8] q, float[b,4,8,m] k, float[b,4,m,8] v, float[b,1,%s,m] mask) => (float[b,4,n,8] y) {
    raw = MatMul(q, k)\n scaled = Mul(raw, scale)\n %s\n p = Softmax(scores)\n y = MatMul(p, v)
}"""
ADDED = "scores = Add(scaled, mask)"
SELECTED = "shown = Equal(mask, zero)\n scores = Where(shown, scaled, mask)"
LEAST = np.finfo(np.float32).min


def attention(scores=ADDED, mask_rows="n", skip=()):
    model = onnx_model(ATTENTION % (mask_rows, scores), scale=np.float32(0.35), zero=np.float32(0))
    ws = wb.load(model, machine=MACHINE, sizes={"b": 2, "n": 200, "m": 200})
    ws.optimize("cpu", skip=skip)
    return model, ws, list(ws.graph.nodes)[labels(ws).index("attention")]


def causal(queries, keys, hidden=-np.inf):
    mask = np.triu(np.full((2, 1, queries, keys), hidden, np.float32), 1)
    return {"q": normal(2, 4, queries, 8), "k": normal(2, 4, 8, keys), "v": normal(2, 4, keys, 8, seed=1), "mask": mask}


def reach(ws, feed):
    (name,) = ws.graph[list(ws.graph.nodes)[labels(ws).index("reach")]].outputs
    return wb.Workspace(replace(ws.graph, outputs=(name,)), machine=MACHINE).compile("cpu")(feed)[name].tolist()


def in_numpy(q, k, v, mask):
    with np.errstate(all="ignore"):
        return {"y": np.einsum("bhij,bhje->bhie", softmax(q @ k * np.float32(0.35) + mask), v)}


@pytest.mark.parametrize("scores", [ADDED, SELECTED])
def test_a_tile_stops_at_its_last_visible_key(scores):
    model, ws, _ = attention(scores)
    assert "i64 stop =" in ws.compile("cpu").source
    for hidden in (-np.inf, LEAST, -1e4):
        feed = causal(150, 170, hidden)
        assert reach(ws, feed) == [[64, 128, 150]] * 2
        for target in ("cpu", "reference"):
            assert_same(ws.compile(target)(feed), run_onnxruntime(model, feed))
    for sizes in [(1, 1), (70, 3), (3, 70)]:
        assert_same(ws.compile("cpu")(feed := causal(*sizes)), run_onnxruntime(model, feed))
    assert ws.compile("cpu")(causal(0, 5))["y"].size == 0
    assert not ws.compile("cpu")(causal(5, 0))["y"].any()


def test_padding_is_looked_at_once_for_each_sequence():
    model, ws, _ = attention(mask_rows="1")
    feed = causal(90, 90) | {"mask": np.zeros((2, 1, 1, 90), np.float32)}
    feed["mask"][0, ..., 5:9] = feed["mask"][1, ..., 31:] = LEAST
    assert reach(ws, feed) == [[90], [31]]
    assert_same(ws.compile("cpu")(feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize(
    ("operand", "place", "value"),
    [
        *[(name, np.s_[1, 2, -1, -1], value) for name in "qkv" for value in (np.nan, np.inf, -np.inf)],
        ("k", np.s_[1, 2, 0, -1], 1e6),  # enough to show through a mask of -10,000
        *[("mask", np.s_[1, 0, 3], value) for value in (-np.inf, LEAST, -1e4)],
        *[("mask", np.s_[1, 0, 3, -1], value) for value in (np.nan, np.inf, -20)],
    ],
)
def test_hidden_keys_count_where_the_model_lets_them(operand, place, value):
    _, ws, _ = attention()
    feed = causal(70, 90, -1e4)
    feed[operand][place] = value
    assert [tiles[0] for tiles in reach(ws, feed)] == [64, 90]
    assert_same(ws.compile("cpu")(feed), in_numpy(**feed), atol=2e-3)


def test_with_tasks_that_span_several_tiles_and_in_int16():
    model, ws, name = attention(skip=[SkipMasked, SetSchedule])
    feed = causal(150, 150)
    ws.apply(SkipMasked(name, 24))
    assert_same(ws.compile("cpu")(feed), expected := run_onnxruntime(model, feed))
    _, ws, name = attention()
    ws.apply(LowerPrecision(name))
    assert "i64 stop =" in ws.compile("cpu").source
    assert 1e-6 < relative_error(ws.compile("cpu")(feed)["y"], expected["y"]) < 3e-4


def test_the_attention_operator_with_shared_keys_and_an_empty_row():
    text = """g (float[2,4,70,8] q, float[2,2,70,8] k, float[2,2,70,8] v, bool[2,1,70,70] mask) => (float[2,4,70,8] y) {
        y = Attention<is_causal=1>(q, k, v, mask) }"""
    ws = wb.load(model := onnx_model(text, opset=23), machine=MACHINE)
    ws.optimize("cpu")
    feed = {"q": normal(2, 4, 70, 8), "k": normal(2, 2, 70, 8, seed=1), "v": normal(2, 2, 70, 8, seed=2)}
    feed["mask"] = np.arange(70) < np.tile(np.reshape([70, 30], (2, 1, 1, 1)), (70, 1))
    assert reach(ws, feed) == [[64, 70], [30, 30]]
    assert_same(ws.compile("cpu")(feed), run_onnxruntime(model, feed))
    feed["mask"][:, :, 9], feed["q"][0, 0, 9], feed["v"][1, 0, 50, 0] = False, np.nan, np.inf
    assert_same(found := ws.compile("cpu")(feed), wb.load(model).compile("reference")(feed))
    assert not found["y"][0, :, 9].any()


def test_refusals():
    for scores, reason in [("scores = Identity(scaled)", "no mask"), ("scores = Max(scaled, mask)", "added or sel")]:
        _, ws, name = attention(scores)
        assert_refuses(ws, SkipMasked(name), reason)
    _, ws, name = attention(skip=SkipMasked)
    assert_refuses(ws, SkipMasked(name), "has a schedule")
    assert_refuses(ws, SkipMasked(name, 0), "whole number")
