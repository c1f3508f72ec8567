import platform

import numpy as np
import pytest

import workbench as wb
from support import MACHINE, build, labels, normal, onnx_model, relative_error, run_onnxruntime
from workbench.errors import NotApplicable
from workbench.ops import Softmax
from workbench.transforms.precision import LowerPrecision

# Each format's error lies in its own range, which also shows that the format was really used.
ERRORS = {"int16": (1e-5, 2e-4), "bfloat16": (1e-3, 4e-3), "int8": (4e-3, 2e-2)}


def lowered(ws, format, block=128):
    ws.optimize("cpu")
    (name,) = (name for name, node in ws.graph.nodes.items() if node.label.startswith(("matmul", "conv", "attention")))
    ws.apply(LowerPrecision(name, format, block))
    return ws


def assert_error_suits(format, ws, feed, expected):
    least, most = ERRORS[format]
    for target in ("cpu", "reference"):
        assert least < relative_error(ws.compile(target)(feed)["y"], expected) < most * 1.5


@pytest.mark.parametrize("format", ERRORS)
@pytest.mark.parametrize("depth", [37, 300])
def test_a_product_keeps_its_epilogue_and_its_symbolic_rows(format, depth):
    w, bias = normal(depth, 70), normal(70)
    ws = lowered(build(lambda x, w, bias: x @ w + bias, x=["rows", depth], w=w, bias=bias), format)
    assert labels(ws) == [f"to_{format}", f"{format} matmul+add"]
    assert ws.cost().weight_bytes < 0.6 * ws.cost(-2).weight_bytes
    for rows in (1, 53):
        x = normal(rows, depth, seed=1)
        assert_error_suits(format, ws, {"x": x}, x @ w + bias)


@pytest.mark.parametrize("format", ERRORS)
def test_a_padded_strided_convolution(format):
    text = "g (float[n,20,h,w] x) => (float[n,24,a,b] y) { y = Conv<pads=[1,2,0,1], strides=[2,1]>(x, k) }"
    model, feed = onnx_model(text, k=normal(24, 20, 3, 3)), {"x": normal(2, 20, 9, 7)}
    ws = lowered(wb.load(model, machine=MACHINE), format)
    assert_error_suits(format, ws, feed, run_onnxruntime(model, feed)["y"])


def test_attention_at_any_length():
    def attention(q, k, v):
        return (q @ k.transpose([0, 2, 1]) * 0.2).apply(Softmax((2,))) @ v

    ws = lowered(build(attention, **{name: [2, "length", 24] for name in "qkv"}), "int16")
    for length in (5, 131):
        q, k, v = (normal(2, length, 24, seed=seed) for seed in range(3))
        weights = np.exp(q @ k.transpose(0, 2, 1) * 0.2)
        assert_error_suits("int16", ws, {"q": q, "k": k, "v": v}, weights / weights.sum(2, keepdims=True) @ v)


@pytest.mark.parametrize("format", ERRORS)
def test_nan_infinity_zeros_and_extreme_scales(format):
    x, w = normal(7, 256), normal(256, 40)
    w[3, 0] = 1e-9  # would round to 0, and make NaN of the infinity
    x[0], x[1, 200], x[2, 3], x[3, 130] = 0, np.nan, np.inf, -np.inf
    x[4] *= 1e30
    x[5] *= 1e-28
    found = lowered(build(lambda x, w: x @ w, x=[7, 256], w=w), format).compile("cpu")({"x": x})["y"]
    expected = x.astype(np.float64) @ w
    np.testing.assert_array_equal(found[:4], expected[:4])
    assert all(relative_error(found[row], expected[row]) < 2 * ERRORS[format][1] for row in (4, 5, 6))


@pytest.mark.parametrize("block", [128, 16384])
def test_the_largest_sums_fit_int32(block):
    """Parallel operands reach the Cauchy-Schwarz bound."""
    x = np.ones((3, 16384), np.float32) * np.float32([[1], [-1], [1]])
    x[2, 2:] = 0
    ws = lowered(build(lambda x, w: x @ w, x=list(x.shape), w=np.tile(x.T, 6)), "int16", block)
    np.testing.assert_allclose(ws.compile("cpu")({"x": x})["y"], x @ np.tile(x.T, 6), rtol=5e-3)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="an x86 instruction set")
@pytest.mark.parametrize("format", ERRORS)
def test_a_cpu_without_the_instructions_gives_the_same(monkeypatch, format):
    monkeypatch.setenv("WORKBENCH_ARCH", "haswell")
    x, w = normal(9, 300), normal(300, 20)
    ws = lowered(build(lambda x, w: x @ w, x=[9, 300], w=w, machine="avx2-8core"), format)
    assert_error_suits(format, ws, {"x": x}, x @ w)


def test_products_of_one_operand_share_its_encoding():
    ws = build(lambda x, a, b: (x @ a, x @ b), x=[8, 64], a=normal(64, 32), b=normal(64, 32, seed=1))
    for name in list(ws.graph.nodes):
        ws.apply(LowerPrecision(name))
    assert labels(ws).count("to_int16") == 1


def test_refusals():
    ws = build(lambda x, w: -(x @ w), x=(np.float64, [8, 64]), w=normal(64, 32, dtype=np.float64))
    for step, reason in [
        (LowerPrecision("matmul"), "two float32 operands"),
        (LowerPrecision("neg"), "has no product"),
        (LowerPrecision("matmul", "int3"), "no format 'int3'"),
        (LowerPrecision("matmul", block=1 << 20), "from 4 to"),
    ]:
        with pytest.raises(NotApplicable, match=reason):
            ws.apply(step)
