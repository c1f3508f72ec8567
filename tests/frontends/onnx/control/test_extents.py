"""Shapes that are data, and shapes that the data makes."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest

import workbench as wb
from support import MACHINE, assert_same, labels, normal, onnx_model, run_onnxruntime
from workbench.transforms import Transform

HUGE = np.iinfo(np.int64).max

ONE_PROGRAM = {
    "range": (
        "(float a, float b, float c) => (float[k] y) { r = Range(a, b, c) y = Exp(r) }",
        [dict(zip("abc", np.float32(each), strict=True)) for each in [(0, 3, 1), (2, -1, -0.7), (1, 0, 1)]],
    ),
    "integer range": (
        "(int64 a, int64 b, int64 c) => (int64[k] y) { y = Range(a, b, c) }",
        [dict(zip("abc", each, strict=True)) for each in [(-3, 4, 2), (5, -5, -5), (2, 2, -1), (1, 0, 3)]],
    ),
    "expand": (
        "(float[3, 1] x, int64[3] s) => (float[a, b, c] y) { y = Expand(x, s) }",
        [{"x": normal(3, 1), "s": np.array(s)} for s in [(2, 1, 4), (1, 3, 1), (0, 1, 2)]],
    ),
    "reshape": (
        "(float[n, 6] x, int64[3] s) => (float[a, b, c] y) { r = Reshape(x, s) y = Softmax(r) }",
        [{"x": normal(4, 6), "s": np.array(s)} for s in [(2, 3, 4), (0, -1, 2), (-1, 0, 1)]],
    ),
    "pad": (
        '(float[3, 4] x, int64[4] p) => (float[a, b] y) { y = Pad<mode = "edge">(x, p) }',
        [{"x": normal(3, 4), "p": np.array(p)} for p in [(1, 0, 2, 3), (-1, 2, 0, -2)]],
    ),
    "slice": (
        """(float[2, n] x, int64[1] a, int64[1] b, int64[1] c) => (float[2, k] y) {
            axis = Constant<value_ints = [-1]>() y = Slice(x, a, b, axis, c) }""",
        [
            {"x": normal(2, 5), "a": np.array([a]), "b": np.array([b]), "c": np.array([c])}
            for a, b, c in itertools.product([-9, -2, 0, 3, HUGE], [-HUGE - 1, -1, 2, 9], [-2, -1, 1, 3])
        ],
    ),
    "top k": (
        "(float[2, 9] x, int64[1] k) => (float[2, n] y, int64[2, n] i) { y, i = TopK(x, k) }",
        [{"x": normal(2, 9), "k": np.array([k])} for k in (1, 4, 9)],
    ),
    "nonzero": (
        "(float[n, 3] x) => (float[k] y) { i = NonZero(x) t = Transpose(i) y = GatherND(x, t) }",
        [{"x": np.maximum(normal(n, 3), 0) * scale} for n, scale in [(4, 1), (2, 0), (0, 1), (7, 1)]],
    ),
    "compress": (
        "(float[2, n] x, bool[m] c) => (float[2, k] y) { y = Compress<axis = 1>(x, c) }",
        [{"x": normal(2, 4), "c": np.array(c, bool)} for c in [(0, 1, 1), (0, 0, 0, 0), (1, 0, 0, 1, 1)]],
    ),
    **{
        f"unique {attributes}": (
            f"""(int64[n, 2] x) => (int64[{shape}] y, int64[k] i, int64[j] v, int64[k] c) {{
                y, i, v, c = Unique<{attributes}>(x) }}""",
            [{"x": np.random.default_rng(n).integers(-2, 2, (n, 2))} for n in (1, 9, 300)],
        )
        for attributes, shape in [("sorted = 0", "k"), ("axis = 0", "k, 2"), ("axis = 0, sorted = 0", "k, 2")]
    },
    **{
        f"suppression {centred}": (
            f"""(float[2, n, 4] b, float[2, 3, n] s, int64 most, float iou, float least) => (int64[k, 3] y) {{
                y = NonMaxSuppression<center_point_box = {centred}>(b, s, most, iou, least) }}""",
            [
                {"b": abs(normal(2, n, 4)), "s": normal(2, 3, n), "most": most}
                | {"iou": np.float32(0.2), "least": np.float32(least)}
                for n, most, least in [(30, 4, -1), (12, 99, 0), (5, 0, 0), (5, 3, 9)]
            ],
        )
        for centred in (0, 1)
    },
}


@pytest.mark.parametrize("name", ONE_PROGRAM)
def test_one_program_serves_every_length(agrees, name):
    text, feeds = ONE_PROGRAM[name]
    model = onnx_model(f"g {text}")
    program = agrees(model, *feeds)
    ws = wb.load(model, machine=MACHINE)
    ws.optimize("cpu")
    assert program.source == ws.compile("cpu", threads=1).source  # nothing was compiled while it ran


def test_only_the_extent_that_is_data_becomes_a_symbol():
    model = onnx_model("""g (float[n, 1] x, int64[1] width) => (float[n, w] y) {
        rows = Shape<end = 1>(x)
        shape = Concat<axis = 0>(rows, width)
        y = Expand(x, shape)
    }""")
    assert str(wb.load(model, machine=MACHINE).graph.type("y")) == "f32[n, extent]"


def test_equal_computations_share_their_extent():
    model = onnx_model("g (bool[n] x) => (int64[1, k] y) { a = NonZero(x) b = NonZero(x) y = Add(a, b) }")
    ws = wb.load(model, machine=MACHINE)
    assert (labels(ws).count("extents"), ws.graph.requirements) == (1, ())


def test_axes_that_are_data_are_lowered_once_for_each_value(agrees, monkeypatch):
    model = onnx_model("g (float[2, 3] x, int64[1] a) => (float[k] y) { s = ReduceSum<keepdims = 0>(x, a) y = Exp(s) }")
    feeds = [{"x": normal(2, 3, seed=seed), "a": np.array([axis])} for seed in (0, 1) for axis in (0, 1)]
    program = agrees(model, *feeds[:2])
    monkeypatch.setattr("workbench.frontends.onnx.importer.import_for_run", pytest.fail)
    np.testing.assert_allclose(program(feeds[3])["y"], np.exp(feeds[3]["x"].sum(1)), rtol=1e-5)


@pytest.mark.parametrize(
    ("text", "feed", "message"),
    [
        (ONE_PROGRAM["reshape"][0], {"x": normal(4, 6), "s": [5, 5, 1]}, "cannot be reshaped"),
        (ONE_PROGRAM["reshape"][0], {"x": normal(4, 6), "s": [-3, 2, 4]}, "an extent cannot be -3"),
        (ONE_PROGRAM["expand"][0], {"x": normal(3, 1), "s": [1, 2, 1]}, "do not broadcast"),
        (ONE_PROGRAM["expand"][0], {"x": normal(3, 1), "s": [1 << 30, 3, 1 << 30]}, "of memory"),
        (ONE_PROGRAM["top k"][0], {"x": normal(2, 9), "k": [10]}, "cannot be taken"),
        ("(float[2] x, int64[1] a) => (float[1] y) { y = ReduceSum(x, a) }", {"x": [1, 2], "a": [4]}, "axis 4"),
    ],
)
@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_a_shape_that_makes_no_sense_is_refused(text, feed, message, target):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.load(onnx_model(f"g {text}"), machine=MACHINE).compile(target, threads=1)(feed)


def test_a_symbolic_extent_of_one_broadcasts(agrees):
    model = onnx_model(
        """g (float[a, 3] x, float[b, 3] z) => (float[c, 2] y, int64[2] s) {
            t = Add(x, z) y = MatMul(t, w) s = Shape(t) }""",
        w=normal(3, 2),
    )
    program = agrees(model, *({"x": normal(a, 3), "z": normal(b, 3)} for a, b in [(4, 4), (1, 4), (4, 1), (0, 1)]))
    with pytest.raises(wb.WorkbenchError, match="do not broadcast"):
        program({"x": normal(2, 3), "z": normal(4, 3)})


def test_a_computed_extent_of_one_broadcasts(agrees):
    model = onnx_model("g (bool[n] c, int64[3, 3] x) => (int64[3, 3] y) { i = NonZero(c) y = Add(i, x) }")
    agrees(model, *({"c": np.array(c, bool), "x": np.eye(3, dtype=int)} for c in [(1, 1, 0, 1), (0, 0, 1)]))


def test_squeeze_without_axes_follows_the_sizes(agrees):
    model = onnx_model("g (float[a, b] x) => (float[] y) { y = Squeeze(x) }")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    agrees(model, {"x": normal(2, 3)}, {"x": normal(1, 3)}, {"x": normal(1, 1)})


def test_an_input_without_a_declared_shape_takes_any_rank(agrees):
    model = onnx_model("g (float x) => (float y) { r = Relu(x) y = Softmax(r) }")
    for info in (*model.graph.input, *model.graph.output):
        info.type.tensor_type.ClearField("shape")
    program = agrees(model, {"x": normal(4)}, {"x": normal(2, 3, 4)})
    assert program({"x": [0, 0]})["y"].tolist() == [0.5, 0.5]


def test_extents_that_must_agree_are_still_compared_after_fusion(agrees):
    model = onnx_model("""g (int64 a, int64 b) => (int64[k] y) {
        zero = Constant<value_int = 0>()
        one = Constant<value_int = 1>()
        first = Range(zero, a, one)
        second = Range(zero, b, one)
        y = Add(first, second)
    }""")
    program = agrees(model, {"a": 3, "b": 3}, {"a": 3, "b": 1}, {"a": 1, "b": 3})
    with pytest.raises(wb.WorkbenchError, match="do not broadcast"):
        program({"a": 3, "b": 2})


@pytest.mark.parametrize("name", ["range", "reshape", "slice", "nonzero", "unique axis = 0", "suppression 0"])
def test_computed_extents_survive_saving_and_export(name, tmp_path):
    text, feeds = ONE_PROGRAM[name]
    ws = wb.load(model := onnx_model(f"g {text}"), machine=MACHINE)
    ws.optimize("cpu")
    ws.save(tmp_path / "saved.wbench")
    ws.export(tmp_path / "exported.onnx")
    for again in (wb.open(tmp_path / "saved.wbench"), wb.load(tmp_path / "exported.onnx", machine=MACHINE)):
        for feed in feeds[:3]:
            expected = run_onnxruntime(model, {name: np.asarray(each) for name, each in feed.items()})
            assert_same(again.compile("reference")(feed), expected)


def test_after_a_users_own_step_the_source_model_no_longer_stands_in():
    @dataclass(frozen=True)
    class Subtract(Transform, abstract=True):
        def rewrite(self, graph):
            (node,) = graph.nodes.values()
            graph.supersede(node, graph.tensor("x") - graph.tensor("z"))

    ws = wb.load(onnx_model("g (float[a] x, float[b] z) => (float[c] y) { y = Add(x, z) }"), machine="avx512-2core")
    ws.apply(Subtract())
    with pytest.raises(wb.WorkbenchError, match="do not broadcast"):
        ws.compile("reference")({"x": normal(1), "z": normal(4)})
