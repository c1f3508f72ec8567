"""Generated loops at sizes that leave every kind of remainder, against NumPy and ONNX Runtime."""

import platform
import shutil

import numpy as np
import pytest

import workbench as wb
from support import MACHINE, assert_runs_to, assert_same, build, normal, onnx_model, relative_error, run_onnxruntime
from workbench.backends.cpu.toolchain import toolchain
from workbench.ops import Norm, Softmax, primitive


@pytest.mark.parametrize("columns", [1, 17, 64, 150])
def test_one_product_serves_every_number_of_rows(columns):
    w, bias = normal(37, columns), normal(columns)
    ws = build(lambda x, w, bias: primitive("max", x @ w + bias, 0.0), x=["rows", 37], w=w, bias=bias)
    ws.optimize("cpu")
    program = ws.compile("cpu")
    for rows in [*range(14), 47, 48, 49, 401]:
        x = normal(rows, 37)
        assert_same(program({"x": x}), {"y": np.maximum(x @ w + bias, 0)})


def test_a_product_with_every_size_symbolic():
    ws = build(lambda a, b: a @ b, a=["batch", "m", "k"], b=["batch", "k", "n"])
    for optimized in (False, True):
        if optimized:
            ws.optimize("cpu")
        for m, k, n in [(1, 1, 1), (7, 0, 5), (13, 9, 33), (50, 2100, 81), (0, 3, 4), (6, 5, 64)]:
            a, b = normal(2, m, k), normal(2, k, n)
            assert_same(ws.compile("cpu")({"a": a, "b": b}), {"y": a @ b}, atol=2e-4)


def test_bands_and_prefetching_leave_no_tile_out():
    w = normal(300, 330)
    ws = build(lambda x, w: x @ w, x=["rows", 300], w=w)
    ws.optimize("cpu")
    assert "PREFETCH(ahead)" in ws.compile("cpu").source
    for rows in (1, 383, 385, 1000):
        x = normal(rows, 300)
        assert relative_error(ws.compile("cpu", threads=3)({"x": x})["y"], x @ w) < 1e-6


@pytest.mark.parametrize(
    ("weights", "attributes"),
    [
        ((20, 6, 3, 3), "pads=[1,1,1,1]"),
        ((70, 6, 1, 1), "strides=[2,2]"),
        ((8, 6, 5, 2), "pads=[3,0,1,2], strides=[2,1], dilations=[1,3]"),
        ((6, 1, 3, 3), "group=6, pads=[1,1,1,1]"),
        ((48, 2, 3, 3), 'group=3, auto_pad="SAME_LOWER", strides=[2,3]'),
    ],
)
def test_convolutions(weights, attributes):
    text = f"g (float[n,6,h,w] x) => (float[n,o,a,b] y) {{ c = Conv<{attributes}>(x, k, bias)\n y = Relu(c) }}"
    model = onnx_model(text, k=normal(*weights), bias=normal(weights[0]))
    feed = {"x": normal(2, 6, 11, 19)}
    assert_runs_to(wb.load(model, machine=MACHINE), feed, run_onnxruntime(model, feed), atol=1e-4)


@pytest.mark.parametrize("axes", [(0,), (2,), (0, 2), (0, 1, 2)])
def test_reductions_along_any_axes_keep_nan(axes):
    ws = build(lambda x: tuple(x.reduce(kind, axes) for kind in ("add", "max", "mean")), x=["a", 3, "c"])
    for length in (1, 15, 64, 83):
        x = normal(5, 3, length)
        x[4, 1, -1] = np.nan if length != 64 else 0
        assert_same(ws.compile("cpu")({"x": x}), {"y0": x.sum(axes), "y1": x.max(axes), "y2": x.mean(axes)}, atol=1e-4)


@pytest.mark.parametrize(("shape", "axes"), [((6_000_000,), (0,)), ((1_000_000, 3), (0, 1)), ((500_000, 16), (0,))])
def test_long_sums_do_not_drift(shape, axes):
    x = np.full(shape, 0.1, np.float32)
    found = build(lambda x: x.sum(axes), x=["n", *shape[1:]]).compile("cpu")({"x": x})["y"]
    assert relative_error(found, x.sum(axes, np.float64)) < 2e-5


def test_softmax_and_norm_at_the_extremes():
    x = normal(6, 37)
    x[0] += 30_000
    x[1], x[2, :30], x[3] = 7.0, -np.inf, x[3] * 1e4
    ws = build(lambda x: (x.apply(Softmax((1,))), x.apply(Norm((1,), 1e-5))), x=["rows", "columns"])
    wide = x.astype(np.float64)
    with np.errstate(invalid="ignore"):
        weights = np.exp(wide - wide.max(1, keepdims=True))
        normed = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    expected = {"y0": weights / weights.sum(1, keepdims=True), "y1": normed}
    assert_runs_to(ws, {"x": x}, {name: array.astype(np.float32) for name, array in expected.items()})


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8, np.bool_])
def test_transposes(dtype):
    ws = build(lambda x: x.transpose([0, 2, 1]), x=(dtype, [2, "m", "n"]))
    for shape in [(2, 1, 1), (2, 16, 32), (2, 37, 130), (2, 3, 0)]:
        x = (np.abs(normal(*shape)) * 3 // 1).astype(dtype)
        assert_same(ws.compile("cpu")({"x": x}), {"y": x.transpose(0, 2, 1)})


def example_feed(name):
    if name == "convnet":
        return {"image": normal(2, 3, 37, 22)}
    mask = np.arange(41) < np.array([[41], [17], [1]])
    return {"input_ids": np.arange(123).reshape(3, 41) * 7, "attention_mask": mask.astype(np.int64)}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 instruction sets")
@pytest.mark.parametrize("name", ["encoder", "convnet"])
@pytest.mark.parametrize(
    ("variable", "value", "machine"),
    [("WORKBENCH_ARCH", "haswell", "avx2-8core"), ("WORKBENCH_ARCH", "nehalem", MACHINE), ("CC", "gcc", MACHINE)],
)
def test_other_instruction_sets_and_compilers(monkeypatch, name, variable, value, machine):
    if variable == "CC" and not shutil.which(value):
        pytest.skip(f"there is no {value}")
    monkeypatch.setenv(variable, value)
    ws, feed = wb.example(name, machine=machine), example_feed(name)
    expected = ws.compile("reference")(feed)["output"]
    ws.optimize("cpu")
    program = ws.compile("cpu")
    assert f"f32x{toolchain().vector_bytes // 4}" in program.source
    assert relative_error(program(feed)["output"], expected) < 1e-5


def test_names_from_a_model_stay_text_in_generated_code():
    model = onnx_model("g (float[n,4] x) => (float[n,4] y) { y = Relu(x) }")
    model.graph.node[0].name = "*/ #error injected /* \\\n??/ é"
    for dimension, name in zip(model.graph.input[0].type.tensor_type.shape.dim, ["int", "in0; /*"], strict=True):
        dimension.dim_param = name
    program, x = wb.load(model, machine=MACHINE).compile("cpu"), normal(3, 5)
    assert_same(program({"x": x}), {"y": np.maximum(x, 0)})
    toolchain().library(program.source)  # the commented source compiles too


@pytest.mark.parametrize("machine", [MACHINE, "avx2-8core"])
def test_groups_of_whole_vectors(machine):
    model = onnx_model(
        "g (float[n,15,t] x) => (float[n,144,u] y) { y = Conv<group=3, pads=[2,1]>(x, k) }", k=normal(144, 5, 4)
    )
    ws, feed = wb.load(model, machine=machine, sizes={"n": 1, "t": 100}), {"x": normal(2, 15, 29)}
    assert_runs_to(ws, feed, run_onnxruntime(model, feed))


@pytest.mark.parametrize("machine", [MACHINE, "avx2-8core"])
def test_a_product_planned_for_one_row_spans_four_panels_and_serves_many(machine):
    w = normal(300, 330)
    ws = build(lambda x, w: x @ w, x=["rows", 300], w=w, sizes={"rows": 1}, machine=machine)
    ws.optimize("cpu")
    assert ws.graph["matmul"].kernel.schedule.nests[0].vectors == 4 * ws.setting.machine.block_vectors
    for rows in (1, 2, 53):
        assert relative_error(ws.compile("cpu")({"x": (x := normal(rows, 300))})["y"], x @ w) < 1e-6


@pytest.mark.parametrize("attributes", ["pads=[3,2,3,1], strides=[2,2]", "pads=[0,1,1,0], dilations=[1,2]"])
def test_a_convolution_of_few_channels_joins_its_taps(attributes):
    text = f"g (float[n,3,h,w] x) => (float[n,20,a,b] y) {{ y = Conv<{attributes}>(x, k) }}"
    ws = wb.load(model := onnx_model(text, k=normal(20, 3, 4, 5)), machine=MACHINE)
    for shape in [(2, 3, 11, 70), (1, 3, 4, 9)]:
        assert_runs_to(ws, feed := {"x": normal(*shape)}, run_onnxruntime(model, feed), atol=1e-4)
    assert [axis.extent for axis in ws.graph["y"].kernel.stages[0].bound_axes] == [4, 15]
