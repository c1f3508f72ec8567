from dataclasses import dataclass

import numpy as np
import pytest
from steps import assert_computes, assert_refuses, only_node, random_feed, softmax

import workbench as wb
from support import MACHINE, assert_same, build, labels, normal, onnx_model, run_onnxruntime
from workbench.errors import NotApplicable
from workbench.ir import Kernel
from workbench.ops import Elementwise, Norm, Softmax
from workbench.transforms import Everywhere, Expand, ExpandAll, RecognizeAttention, expander, expansion


@pytest.mark.parametrize(
    ("name", "stages"), [("definition", [4]), ("three-pass", [4]), ("online", [2]), ("operators", [1] * 5)]
)
def test_softmax_expansions(name, stages):
    ws = build(lambda x: x.apply(Softmax((1,))), x=["n", "m"])
    ws.apply(Expand("softmax", name))
    assert [len(node.kernel.stages) for node in ws.graph.nodes.values()] == stages
    x = normal(6, 37) * 50
    x[0, :20], x[1], x[2, 5], x[3, 7] = -np.inf, -np.inf, np.nan, np.inf
    with np.errstate(invalid="ignore"):
        assert_same(ws.compile()({"x": x}), {"y": softmax(x)})


@pytest.mark.parametrize("name", ["online", "operators"])
def test_log_softmax_over_two_axes(name):
    ws = build(lambda x: x.apply(Softmax((0, 2), log=True)), x=[3, "n", 5])
    ws.apply(Expand("log_softmax", name))
    assert_computes(ws, lambda x: np.log(softmax(x, (0, 2))), n=19)


@pytest.mark.parametrize("name", ["direct", "im2col"])
@pytest.mark.parametrize("groups", [1, 2])
def test_convolution_expansions(name, groups):
    attributes = f"group = {groups}, pads = [1, 0, 2, 1], strides = [2, 1], dilations = [1, 2]"
    text = f"g (float[n, 4, h, 9] x) => (float[] y) {{ y = Conv <{attributes}> (x, w, b) }}"
    model = onnx_model(text, w=normal(6, 4 // groups, 3, 2), b=normal(6))
    ws = wb.load(model, machine=MACHINE)
    ws.apply(Expand("y", name))
    assert ("im2col" in labels(ws)) == ("matmul" in labels(ws)) == (name == "im2col")
    feed = random_feed(ws, n=2, h=11)
    assert_same(ws.compile()(feed), run_onnxruntime(model, feed))


def test_a_norm_as_operators_keeps_its_accuracy_at_a_large_mean():
    ws = build(lambda x: x.apply(Norm((1,))), x=[4, 64])
    ws.apply(Expand("layer_norm", "operators"))
    x = normal(4, 64) / 10 + 3000
    wide = x.astype(np.float64)
    expected = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    assert_same(ws.compile()({"x": x}), {"y": expected.astype(np.float32)}, atol=1e-4)


def test_expand_refuses():
    ws = build(lambda x: x.apply(Softmax((0,))), x=[5])
    assert_refuses(ws, Expand("softmax", "onlin"), "did you mean 'online'")
    assert_refuses(ws, ExpandAll({"softmax": "fast"}), "no expansion 'fast'")
    ws.apply(Expand("softmax"))
    assert_refuses(ws, Expand("softmax"), "a kernel already")


def test_the_pass_recurses_and_reports_on_each_node():
    ws = build(lambda q, k, v: (q @ k).apply(Softmax((1,))) @ v, q=["n", 5], k=[5, 7], v=[7, 3])
    ws.apply(Everywhere(RecognizeAttention))
    step = ExpandAll({"attention": "operators", "softmax": "online", "matmul": "pairwise"})
    report = step.report(ws)
    assert [(each.label, each.depth, each.expansion) for each in report] == [
        ("attention", 0, "operators"),
        ("matmul", 1, "definition"),
        ("softmax", 1, "online"),
        ("matmul", 1, "definition"),
    ]
    assert "not as pairwise: it has no more than two operands" in repr(report[1])
    ws.apply(step)
    assert all(isinstance(node.op, Kernel) for node in ws.graph.nodes.values())
    assert_computes(ws, lambda q, k, v: softmax(q @ k) @ v, n=19)


@dataclass(frozen=True)
class Cube(Elementwise):
    def element(self, x):
        return x * x * x


@pytest.fixture
def own_expanders(monkeypatch):
    monkeypatch.setattr(expansion, "EXPANDERS", dict(expansion.EXPANDERS))


@pytest.mark.usefixtures("own_expanders")
def test_a_target_registers_its_own_expander():
    @expander(Cube, "two products", target="toy")
    def two_products(op, x):
        if x.rank > 1:
            raise NotApplicable("the toy takes vectors only")
        return x * x * x

    ws = build(lambda a, b: (a.apply(Cube()), b.apply(Cube())), a=[5], b=[2, 3])
    assert [each.expansion for each in ExpandAll().report(ws)] == ["definition"] * 2
    assert "the toy takes vectors only" in repr(ExpandAll(target="toy").report(ws)[-1])
    ws.apply(ExpandAll(target="toy"))
    assert sorted(labels(ws)) == ["cube", "mul", "mul"]
    assert_computes(ws, lambda a, b: (a**3, b**3))


@pytest.mark.usefixtures("own_expanders")
def test_faulty_expanders_are_refused_or_cut_short():
    expander(Cube, "summed")(lambda op, x: x.sum())
    expander(Cube, "itself")(lambda op, x: x.apply(op))
    ws = build(lambda x: x.apply(Cube()), x=[5])
    assert_refuses(ws, Expand("cube", "summed"), r"gives \[f32\[5\]\], but its expansion")
    ws.apply(ExpandAll({"cube": "itself"}))
    assert isinstance(only_node(ws).op, Kernel)
