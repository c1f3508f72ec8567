import numpy as np
import pytest
from steps import assert_computes, assert_refuses, only_node, random_feed

import workbench as wb
from support import MACHINE, assert_same, build, labels, normal, onnx_model, run_onnxruntime
from workbench.ops import Gather, Tensor
from workbench.transforms import Everywhere, FoldBatchNorm, FoldPadding, Simplify, Specialize


@pytest.mark.parametrize(
    ("function", "meaning", "left"),
    [
        (lambda x: x * 1.0, lambda x: x, []),
        (lambda x: -(-x), lambda x: x, []),  # noqa: B002
        (lambda x: x.T.T, lambda x: x, []),
        (lambda x: x.cast("float64").cast("float32"), lambda x: x, []),
        (lambda x: x.reshape([24]).reshape([6, 4]), lambda x: x.reshape(6, 4), ["reshape"]),
        (lambda x: x.transpose([1, 2, 0]).transpose([0, 2, 1]), lambda x: x.transpose(1, 0, 2), ["transpose"]),
        (lambda x: x.slice({2: (3, None, -1)}).slice({2: (1, None, 2)}), lambda x: x[..., 3::-1][..., 1::2], ["slice"]),
    ],
)
def test_simplify(function, meaning, left):
    ws = build(lambda x: function(x) + 2.0, x=[2, 3, 4])
    ws.apply(Everywhere(Simplify))
    assert labels(ws) == [*left, "add"]
    assert_computes(ws, lambda x: meaning(x) + 2)


@pytest.mark.parametrize(
    "function",
    [lambda x: x + 0.0, lambda x: x * 0.0, lambda x: x - x, lambda x: x.cast("int32").cast("float32"),
     lambda x: x.cast("float16").cast("float32")],
)  # fmt: skip
def test_simplify_leaves_what_could_change_a_bit(function):
    assert_refuses(build(lambda x: function(x) * 2.0, x=[5]), Everywhere(Simplify), "nothing to do")


def test_a_fixed_index_becomes_a_slice_and_is_still_checked():
    ws = build(lambda x: x.apply(Gather(0), Tensor.constant(x.graph, -3)), x=["n", 4])
    ws.apply(Simplify("gather"))
    assert labels(ws) == ["slice", "reshape"]
    assert_computes(ws, lambda x: x[-3], n=5)
    with pytest.raises(wb.WorkbenchError, match="index -3 is out of range"):
        ws.compile()({"x": normal(2, 4)})


def padded(consumer, pads=(0, 0, 1, 2, 0, 0, 2, 1), fill=0.0, mode="constant"):
    model = onnx_model(
        f'g (float[n, 3, 9, 8] x) => (float[] y) {{ p = Pad <mode = "{mode}"> (x, pads, fill) y = {consumer} }}',
        pads=np.array(pads),
        fill=np.float32(fill),
        w=normal(4, 3, 3, 3),
    )
    return model, wb.load(model, machine=MACHINE)


@pytest.mark.parametrize(
    ("consumer", "fill"),
    [
        ("Conv <pads = [1, 0, 0, 1], strides = [2, 1]> (p, w)", 0),
        ("AveragePool <kernel_shape = [3, 3]> (p)", 0),
        ("MaxPool <kernel_shape = [3, 3]> (p)", -np.inf),
    ],
)
def test_padding_folds(consumer, fill):
    model, ws = padded(consumer, fill=fill)
    ws.apply(FoldPadding("y"))
    assert only_node(ws).inputs[0] == "x"
    feed = random_feed(ws, n=2)
    assert_same(ws.compile()(feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize(
    ("consumer", "how", "reason"),
    [
        ("MaxPool <kernel_shape = [3, 3]> (p)", {}, "pads with -inf"),
        ("Conv(p, w)", {"fill": 1}, "pads with 0"),
        ("Conv(p, w)", {"mode": "reflect"}, "something else"),
        ("Conv(p, w)", {"pads": (1, 0, 0, 0, 0, 0, 0, 0)}, "the batch or the channels"),
        ("AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (p)", {}, "own padding differently"),
    ],
)
def test_other_padding_does_not_fold(consumer, how, reason):
    assert_refuses(padded(consumer, **how)[1], FoldPadding("y"), reason)


def normalized(layer, outputs="float[] y", shape="n, 3, 6, 5", **weights):
    statistics = {"gain": normal(4), "shift": normal(4, seed=1), "mean": normal(4, seed=2), "var": normal(4) ** 2 + 1}
    text = f"g (float[{shape}] x) => ({outputs}) {{ c = {layer} y = BatchNormalization(c, gain, shift, mean, var) }}"
    model = onnx_model(text, **statistics, **weights)
    return model, wb.load(model, machine=MACHINE)


@pytest.mark.parametrize(
    ("layer", "shape", "weights", "left"),
    [
        ("Conv(x, w)", "n, 3, 6, 5", (4, 3, 3, 3), ["conv"]),
        ("Conv <group = 2> (x, w, b)", "n, 6, 5", (4, 3, 2), ["conv"]),
        ("Gemm <alpha = 0.5, beta = 3.0, transB = 1> (x, w, b)", "n, 7", (4, 7), ["matmul", "add"]),
    ],
)
def test_batch_norm_folds(layer, shape, weights, left):
    model, ws = normalized(layer, shape=shape, w=normal(*weights), b=normal(4, seed=3))
    ws.optimize("reference", skip=["FuseEpilogue", "FuseElementwise", "FuseStages"])
    assert labels(ws) == left
    feed = random_feed(ws, n=2)
    assert_same(ws.compile()(feed), run_onnxruntime(model, feed))


def test_batch_norm_does_not_fold_into_a_result_that_others_need():
    _, ws = normalized("Conv(x, w)", "float[] y, float[] c", w=normal(4, 3, 3, 3))
    ws.optimize("reference", skip=["FoldBatchNorm", "AbsorbView", "FuseEpilogue", "FuseElementwise", "FuseStages"])
    norm = next(node for node in ws.graph.nodes.values() if node.label == "batchnorm")
    assert_refuses(ws, FoldBatchNorm(norm.name), "not the only reader")


@pytest.mark.parametrize("optimized_first", [False, True])
def test_specialize_fixes_one_size_and_leaves_the_other(optimized_first):
    ws = wb.example("encoder", machine=MACHINE)
    feed = {"input_ids": np.arange(21).reshape(3, 7), "attention_mask": np.ones((3, 7), np.int64)}
    expected = ws.compile("reference")(feed)
    if optimized_first:
        ws.optimize()
    ws.apply(Specialize({"batch_size": 3}))
    assert str(ws.graph.type("output")) == "f32[3, sequence_length, 128]"
    assert [symbol.name for symbol in ws.graph.symbols] == ["sequence_length"]
    program = ws.compile("cpu" if optimized_first else "reference")
    assert_same(program(feed), expected, atol=1e-4)
    with pytest.raises(wb.WorkbenchError, match=r"must be i64\[3, sequence_length\]"):
        program({name: array[:2] for name, array in feed.items()})


def test_specialize_refuses():
    ws = build(lambda x: x.reshape([-1, 4]), x=["rows"])
    assert_refuses(ws, Specialize(row=8), "did you mean 'rows'")
    assert_refuses(ws, Specialize(rows=2.5), "whole number")
    assert_refuses(ws, Specialize(rows=7), "cannot be reshaped")
