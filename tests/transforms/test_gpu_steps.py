"""The steps that `optimize("gpu")` adds. They keep the graph's meaning, so the CPU and ONNX Runtime can judge them."""

import numpy as np
import pytest
from steps import assert_refuses

import workbench as wb
from support import assert_same, labels, normal, onnx_model, relative_error, run_onnxruntime
from workbench.transforms import Everywhere, HalvePrecision, MapThreads, StackProducts, Teams, Tiles

# As PyTorch's exporter spells it: queries and keys are each scaled by a number that the graph works out.
ATTENTION = """g (float[n, 32] x) => (float[n, 32] y) {
    q0 = MatMul(x, wq)  k0 = MatMul(x, wk)  v = MatMul(x, wv)  scale = Sqrt(eighth)
    q = Mul(q0, scale)  across = Transpose(k0)  k = Mul(across, scale)
    s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }"""
FEED = {"x": normal(21, 32)}


@pytest.fixture
def model():
    weights = {name: normal(32, 32, seed=seed) / 6 for seed, name in enumerate(("wq", "wk", "wv"))}
    return onnx_model(ATTENTION, eighth=np.float32([0.125]), **weights)


@pytest.fixture
def ws(model):
    ws = wb.load(model, machine="h100")
    ws.optimize("gpu")
    return ws


def test_queries_keys_and_values_are_one_product(model, ws):
    assert labels(ws) == ["stacked matmul", "attention"]
    assert all(isinstance(node.kernel.mapping, Tiles) for node in ws.graph.nodes.values())
    assert_same(ws.compile("cpu")(FEED), run_onnxruntime(model, FEED))


def test_only_equal_products_with_weights_of_their_own_stack():
    text = (
        "g (float[n, 8] x) => (float[] y) { a = MatMul(x, v)  b = MatMul(x, w)  c = Relu(a)  y = Concat<axis=1>(c, b) }"
    )
    ws = wb.load(onnx_model(text, v=normal(8, 8), w=normal(8, 12)), machine="h100")
    assert_refuses(ws, StackProducts(("a", "b")), "do not all do the same")
    assert_refuses(ws, StackProducts(("a", "a")), "two or more different")
    assert_refuses(ws, StackProducts(("c", "a")), "not a product")


@pytest.mark.parametrize(("format", "least", "most"), [("float16", 1e-4, 3e-3), ("bfloat16", 1e-3, 3e-2)])
def test_halving_halves_the_weights_and_keeps_the_interface(model, ws, format, least, most):
    before = ws.cost()
    for name in list(ws.graph.nodes):
        ws.apply(HalvePrecision(name, format))
    assert 2 * ws.cost().weight_bytes == before.weight_bytes
    found = ws.compile("cpu")(FEED)["y"]
    assert found.dtype == np.float32
    assert least < relative_error(found, run_onnxruntime(model, FEED)["y"]) < most
    assert_refuses(ws, HalvePrecision(name, format), "already")
    assert_refuses(ws, HalvePrecision(name, "int8"), "no format")


def test_work_for_a_gpu_is_exported_at_full_precision_and_saved_whole(model, ws, tmp_path):
    ws.apply(HalvePrecision(next(iter(ws.graph.nodes))))
    ws.apply(Everywhere(MapThreads))
    exported = ws.export(tmp_path / "model.onnx")
    assert not any("index arithmetic" in note for note in exported.notes)
    assert_same(run_onnxruntime(exported.path, FEED), run_onnxruntime(model, FEED))
    ws.save(tmp_path / "work.wbench")
    assert wb.open(tmp_path / "work.wbench").source("gpu") == ws.source("gpu")


def test_a_gradient_is_the_same_after_the_steps(model, ws):
    feed = FEED | {"y_grad": normal(21, 32, seed=1)}
    first = wb.load(model, machine="h100")
    assert_same(*(each.gradient("y", ["x", "wq"]).compile("cpu")(feed) for each in (ws, first)))


def test_a_mapping_needs_a_gpu_to_be_judged_on(model):
    ws = wb.load(model, machine="avx512-2core")
    assert_refuses(ws, MapThreads("q0", Teams()), "estimates are for a CPU")
