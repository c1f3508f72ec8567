"""Products, convolutions and attention, at sizes that leave every kind of remainder, against answers in float64."""

import numpy as np
import pytest
from gpu_support import assert_close, on_every_generation, optimized
from random_graphs import softmax

import workbench as wb
from support import build, normal, onnx_model, run_onnxruntime
from workbench.ops import Softmax, primitive, where
from workbench.transforms import HalvePrecision

pytestmark = [on_every_generation, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

# One rounding to TF32 or float16 would give 3e-4, so float32's bound shows that the operands were split.
ERRORS = {np.float32: 2e-6, np.float16: 1e-3, np.float64: 1e-14}
in_each_type = pytest.mark.parametrize("dtype", ERRORS)
in_each_type_of_attention = pytest.mark.parametrize("dtype", [np.float32, np.float16])


def wide(array):
    return array.astype(np.float64)


def on_tensor_cores(ws, **options):
    program = optimized(ws, **options)
    assert "gpu::Tile<" in program.source
    return program


@pytest.mark.sanitize
@in_each_type
@pytest.mark.parametrize(("depth", "columns"), [(37, 151), (384, 64)])
def test_a_layer_serves_every_number_of_rows(gpu, dtype, depth, columns):
    w, bias = normal(depth, columns, dtype=dtype), normal(columns, dtype=dtype)
    inputs = {"x": (dtype, ["rows", depth]), "w": w, "bias": bias}
    ws = build(
        lambda x, w, bias: primitive("max", x @ w + bias, 0.0), **inputs, sizes={"rows": 128}, machine=gpu.machine
    )
    program = on_tensor_cores(ws)
    for rows in (0, 1, 17, 64, 131):
        x = normal(rows, depth, dtype=dtype, seed=1)
        assert_close(program({"x": x})["y"], np.maximum(wide(x) @ wide(w) + bias, 0), ERRORS[dtype])


@in_each_type
def test_a_product_with_every_size_symbolic(gpu, dtype):
    inputs = {"a": (dtype, ["batch", "m", "k"]), "b": (dtype, ["batch", "k", "n"])}
    sizes = {"batch": 2, "m": 128, "k": 128, "n": 128}
    program = on_tensor_cores(build(lambda a, b: a @ b, **inputs, sizes=sizes, machine=gpu.machine))
    for m, k, n in [(1, 1, 1), (7, 0, 5), (13, 9, 33), (0, 3, 4), (64, 64, 64), (70, 301, 131)]:
        a, b = normal(2, m, k, dtype=dtype), normal(2, k, n, dtype=dtype, seed=1)
        assert_close(program({"a": a, "b": b})["y"], wide(a) @ wide(b), ERRORS[dtype])


@pytest.mark.parametrize(("equation", "dtype"), [("km,nk->mn", np.float32), ("km,kn->nm", np.float16)])
def test_operands_in_other_orders(gpu, equation, dtype):
    extents, element = {"m": 72, "k": 104, "n": 40}, {np.float32: "float", np.float16: "float16"}[dtype]
    a, b = (normal(*map(extents.get, axes), dtype=dtype) for axes in equation[:5].split(","))
    inputs = f"{element}{list(a.shape)} a, {element}{list(b.shape)} b"
    model = onnx_model(f'g ({inputs}) => ({element}[] y) {{ y = Einsum<equation="{equation}">(a, b) }}')
    found = on_tensor_cores(wb.load(model, machine=gpu.machine))({"a": a, "b": b})["y"]
    assert_close(found, np.einsum(equation, wide(a), wide(b)), ERRORS[dtype])


@pytest.mark.sanitize
def test_a_long_sum_of_positive_terms_does_not_drift(gpu):
    """Tensor cores round toward zero as they accumulate."""
    x, w = abs(normal(32, 8192)), abs(normal(8192, 32))
    program = on_tensor_cores(build(lambda x, w: x @ w, x=list(x.shape), w=w, machine=gpu.machine))
    assert_close(program({"x": x})["y"], wide(x) @ wide(w), 5e-6)


@pytest.mark.parametrize("constant", [True, False], ids=["weights", "fed"])
def test_each_row_and_column_is_accurate_whatever_its_scale(gpu, constant):
    x, w = normal(64, 96), normal(96, 64)
    x[:8] *= np.float32([1e30, 1e-28, 7e4, 1e-8, 1e15, 1e-15, 1e-5, 0])[:, None]
    w[:, :4] *= np.float32([1e5, 1e-6, 1e3, 0])
    # Large terms meet small ones, so that neither may lose its low bits.
    x[8:], w[:2] = x[8:] * np.float32([1e9, 1e-9, *[1] * 94]), w[:2] * np.float32([[1e-9], [1e9]])
    x[:8, :2] = 0
    ws = build(lambda x, w: x @ w, x=[64, 96], w=w if constant else [96, 64], machine=gpu.machine)
    found = on_tensor_cores(ws)({"x": x} | ({} if constant else {"w": w}))["y"]
    assert (abs(found - wide(x) @ wide(w)) <= 2e-6 * (abs(wide(x)) @ abs(wide(w)))).all()


@in_each_type
@pytest.mark.parametrize("constant", [True, False], ids=["weights", "fed"])
def test_infinities_and_nan_reach_only_their_own_results(gpu, dtype, constant):
    x, w = normal(65, 70, dtype=dtype), normal(70, 41, dtype=dtype)
    x[1, 69], x[2, 3], x[3, 30], x[4, :2], x[5] = np.nan, np.inf, -np.inf, [np.inf, -np.inf], 0
    x[6, 7], w[7] = np.finfo(dtype).max / 2, w[7] / 8
    w[3, :3], w[50, 9], w[51, 40] = [0, 1, 0.5], np.inf, np.nan
    ws = build(lambda x, w: x @ w, x=(dtype, x.shape), w=w if constant else (dtype, w.shape), machine=gpu.machine)
    found = on_tensor_cores(ws)({"x": x} | ({} if constant else {"w": w}))["y"]
    for row, exact in zip(found, np.einsum("mk,kn", wide(x), wide(w)), strict=True):
        assert_close(row, exact, ERRORS[dtype])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_tall_product_runs_in_chunks_though_the_last_is_short(gpu, dtype):
    inputs = {"a": (dtype, ["n", 20]), "b": (dtype, ["n", 30]), "sizes": {"n": 500_000}}
    ws = build(lambda a, b: a.transpose([1, 0]) @ b, **inputs, machine=gpu.machine)
    program, a, b = on_tensor_cores(ws), normal(4201, 20, dtype=dtype), normal(4201, 30, dtype=dtype, seed=1)
    assert len(ws.graph.nodes) == 2
    assert_close(program({"a": a, "b": b})["y"], wide(a).T @ wide(b), ERRORS[dtype])


@pytest.mark.parametrize(
    ("weights", "attributes", "dtype"),
    [
        pytest.param((40, 32, 3, 3), "pads=[1,1,1,1]", np.float32, marks=pytest.mark.sanitize),
        ((64, 16, 3, 3), "pads=[1,1,1,1], strides=[2,2]", np.float16),
        ((70, 24, 1, 1), "strides=[2,2]", np.float32),
        ((33, 3, 5, 2), "pads=[3,0,1,2], strides=[2,1], dilations=[1,3]", np.float32),
        ((48, 10, 3, 3), 'group=3, auto_pad="SAME_LOWER", strides=[2,3]', np.float32),
    ],
)
def test_convolutions(gpu, weights, attributes, dtype):
    channels = weights[1] * (3 if "group" in attributes else 1)
    constants = {"k": normal(*weights, dtype=dtype), "bias": normal(weights[0], dtype=dtype)}

    def model(dtype):
        element = {np.float32: "float", np.float16: "float16"}[dtype]
        body = f"c = Conv<{attributes}>(x, k, bias) y = Relu(c)"
        text = f"g ({element}[n,{channels},h,w] x) => ({element}[] y) {{ {body} }}"
        return onnx_model(text, **{name: array.astype(dtype) for name, array in constants.items()})

    ws = wb.load(model(dtype), sizes={"n": 2, "h": 28, "w": 28}, machine=gpu.machine)
    program = on_tensor_cores(ws)
    for shape in [(2, channels, 11, 19), (1, channels, 1, 2)]:
        x = normal(*shape, dtype=dtype)
        expected = run_onnxruntime(model(np.float32), {"x": x.astype(np.float32)})["y"]
        assert_close(program({"x": x})["y"], wide(expected), ERRORS[dtype])


def attention(gpu, dtype, depth, scores, **more):
    def function(q, k, v, **more):
        return scores(q @ k.transpose([0, 1, 3, 2]) * 0.25, **more).apply(Softmax((3,))) @ v

    inputs = {name: (dtype, ["batch", 2, "queries" if name == "q" else "keys", depth]) for name in "qkv"}
    ws = build(function, **inputs, **more, sizes={"batch": 1, "queries": 128, "keys": 128}, machine=gpu.machine)
    program = on_tensor_cores(ws)
    assert any("attention" in node.label for node in ws.graph.nodes.values())
    return program


def operands(batch, queries, keys, depth, dtype):
    lengths = {"q": queries, "k": keys, "v": keys}
    return {name: normal(batch, 2, length, depth, dtype=dtype, seed=ord(name)) for name, length in lengths.items()}


def exact_attention(feed, mask=0.0):
    return softmax(wide(feed["q"]) @ wide(feed["k"]).swapaxes(2, 3) * 0.25 + mask, -1) @ wide(feed["v"])


@in_each_type_of_attention
@pytest.mark.parametrize("depth", [pytest.param(32, marks=pytest.mark.sanitize), 64, 24])
def test_attention_at_any_length(gpu, dtype, depth):
    program = attention(gpu, dtype, depth, lambda scores: scores)
    for lengths in [(1, 1, 1), (2, 5, 131), (1, 70, 64), (1, 0, 3)]:
        feed = operands(*lengths, depth, dtype)
        assert_close(program(feed)["y"], exact_attention(feed), 2 * ERRORS[dtype])


@in_each_type_of_attention
def test_attention_with_rows_that_are_partly_or_fully_masked(gpu, dtype):
    program = attention(gpu, dtype, 32, lambda scores, mask: scores + mask, mask=(dtype, ["queries", "keys"]))
    feed, mask = operands(1, 19, 150, 32, dtype), np.zeros((19, 150), dtype)
    mask[0], mask[1, :140], mask[2, 3:], mask[3, ::2], mask[4, 77] = -np.inf, -np.inf, -np.inf, -6e4, np.nan
    mask[5, 1:] = np.finfo(dtype).min
    assert_close(program(feed | {"mask": mask})["y"], exact_attention(feed, mask), 2 * ERRORS[dtype])


def test_attention_where_the_lowest_number_masks_a_whole_row(gpu):
    """As in BERT's exports. Such a row is the mean of the values."""
    lowest = float(np.finfo(np.float32).min)
    program = attention(gpu, np.float32, 32, lambda s, keep: where(keep, s, lowest), keep=(bool, ["queries", "keys"]))
    feed, keep = operands(1, 70, 70, 32, np.float32), np.tri(70, k=-1, dtype=bool)
    assert_close(program(feed | {"keep": keep})["y"], exact_attention(feed, np.where(keep, 0, lowest)), 4e-6)


@pytest.mark.parametrize("scales", [(1e12, 1e-12, 1e30), (1e-9, 1e9, 1e-25), (30, 1, 1)])
def test_attention_with_badly_scaled_operands(gpu, scales):
    program, feed = attention(gpu, np.float32, 32, lambda scores: scores), operands(1, 33, 70, 32, np.float32)
    feed = {name: array * np.float32(scale) for (name, array), scale in zip(feed.items(), scales, strict=True)}
    assert_close(program(feed)["y"], exact_attention(feed), 2e-5)


def test_attention_keeps_nan_and_infinities_to_their_own_results(gpu):
    program, feed = attention(gpu, np.float32, 32, lambda scores: scores), operands(2, 9, 70, 32, np.float32)
    feed["q"][0, 0, 3, 1], feed["v"][0, 1, 69, 5], feed["k"][1, 0, 2, 0] = np.nan, np.inf, np.inf
    assert_close(program(feed)["y"], exact_attention(feed), 4e-6)


def test_halved_attention_keeps_its_scores_in_float32(gpu):
    """These are beyond float16, though queries and keys are well within it."""

    def function(q, k, v):
        return (q @ k.transpose([0, 1, 3, 2]) * 0.25).apply(Softmax((3,))) @ v

    feed = {name: np.rint(200 * array) for name, array in operands(1, 16, 16, 32, np.float32).items()}
    ws = build(function, **{name: list(array.shape) for name, array in feed.items()}, machine=gpu.machine)
    ws.optimize("gpu")
    ws.apply(HalvePrecision(*ws.graph.nodes))
    assert_close(ws.compile("gpu")(feed)["y"], exact_attention(feed), ERRORS[np.float16])


def test_a_tolerance_lowers_precision_and_is_kept(gpu):
    w, x = normal(256, 256), normal(256, 256, seed=1)
    ws = build(lambda x, w: x @ w, x=[256, 256], w=w, machine=gpu.machine)
    found = on_tensor_cores(ws, tolerance=2e-3, inputs={"x": x})({"x": x})["y"]
    assert_close(found, wide(x) @ wide(w), 2e-3)
    with pytest.raises(AssertionError):
        assert_close(found, wide(x) @ wide(w), 1e-5)
