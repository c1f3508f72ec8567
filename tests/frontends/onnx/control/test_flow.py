import numpy as np
import pytest
from onnx import helper

import workbench as wb
from support import MACHINE, normal, onnx_model, run_onnxruntime

TRUE, FALSE = np.array(True), np.array(False)


def test_branches_of_different_rank(agrees):
    model = onnx_model("""g (float[n, m] x) => (float[] y) {
        shape = Shape<start = 1>(x)
        one = Constant<value_ints = [1]>()
        single = Equal(shape, one)
        chosen = If(single) <
            then_branch = a () => (float[] r) { r = Squeeze(x, one) },
            else_branch = b () => (float[] r) { r = Identity(x) }>
        y = Softmax(chosen)
    }""")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    agrees(model, {"x": normal(3, 1)}, {"x": normal(2, 4)})


def test_a_branch_that_is_invalid_does_no_harm_until_it_is_taken():
    model = onnx_model("""g (bool c, float[6] x) => (float[6] y) {
        y = If(c) <then_branch = a () => (float[6] r) { r = Neg(x) },
                   else_branch = b () => (float[6] r) { s = Constant<value_ints = [4]>() r = Reshape(x, s) }>
    }""")
    program = wb.load(model, machine=MACHINE).compile("reference")
    assert program({"c": True, "x": [1] * 6})["y"].tolist() == [-1] * 6
    with pytest.raises(wb.WorkbenchError, match="cannot be reshaped"):
        program({"c": False, "x": [1] * 6})


def test_a_condition_that_follows_from_shapes_leaves_no_branch():
    model = onnx_model("""g (float[n, 3] x) => (float[n, 3] y) {
        width = Shape<start = 1>(x)
        three = Constant<value_ints = [3]>()
        c = Equal(width, three)
        y = If(c) <then_branch = a () => (float[n, 3] r) { r = Neg(x) },
                   else_branch = b () => (float[n, 3] r) { r = Abs(x) }>
    }""")
    assert [node.label for node in wb.load(model, machine=MACHINE).graph.nodes.values()] == ["neg"]


def test_nested_loops_with_a_growing_value_and_an_early_exit(agrees):
    model = onnx_model("""g (int64 trips, bool go, float[n] x, float limit) => (float[k] grown, float[t] sums) {
        two = Constant<value_int = 2>()
        grown, sums = Loop(trips, go, x) <body = outer (int64 i, bool c, float[k] v) => (bool d, float[j] w, float s) {
            scaled = Loop(two, c, x) <body = inner (int64 i2, bool c2, float[n] u) => (bool d2, float[n] u2) {
                d2 = Identity(c2)
                u2 = Add(u, x)
            }>
            w = Concat<axis = 0>(v, scaled)
            s = ReduceSum<keepdims = 0>(w)
            d = Less(s, limit)
        }>
    }""")
    x, limit = np.float32([1, 2]), np.float32(25)
    feeds = [{"trips": trips, "go": go, "x": x, "limit": limit} for trips, go in [(2, TRUE), (9, TRUE), (0, TRUE)]]
    program = agrees(model, *feeds, feeds[0] | {"go": FALSE})
    source = program.source
    program(feeds[1] | {"limit": 500})
    assert program.source == source


def test_a_loop_that_slices_by_its_counter(agrees):
    model = onnx_model("""g (float[n, 3] x) => (float[t, 2, 3] y) {
        trips = Constant<value_int = 3>()
        zero = Constant<value_ints = [0]>()
        one = Constant<value_ints = [1]>()
        rows = Constant<value = float[2, 1] {1, 2}>()
        y = Loop(trips, "") <body = b (int64 i, bool c) => (bool d, float[2, 3] r) {
            d = Identity(c)
            start = Unsqueeze(i, zero)
            end = Add(start, one)
            row = Slice(x, start, end, zero)
            r = Mul(row, rows)
        }>
    }""")
    agrees(model, {"x": normal(4, 3)})


def test_a_stack_of_no_trips_has_its_declared_type(agrees):
    model = onnx_model("""g (int64 trips, int64[2, 2] x, int64[1] axis) => (int64[t, 2] y) {
        y = Loop(trips, "") <body = b (int64 i, bool c) => (bool d, int64[2] r) {
            d = Identity(c)
            r = ReduceSum<keepdims = 0>(x, axis)
        }>
    }""")
    agrees(model, *({"trips": trips, "x": np.array([[1, 2], [3, 4]]), "axis": np.array([1])} for trips in (0, 2)))


def test_scan_axes_and_directions(agrees):
    model = onnx_model("""g (float[2] first, float[2, t] x, float[t, 2] z) => (float[2] last, float[2, t] y) {
        last, y = Scan(first, x, z) <num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[2] s, float[2] a, float[2] c) => (float[2] next, float[2] out) {
                product = Mul(s, a)
                next = Add(product, c)
                out = Neg(next)
            }>
    }""")
    agrees(model, {"first": normal(2), "x": normal(2, 5), "z": normal(5, 2)})


@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        (
            "RNN",
            1,
            {"activations": ["ScaledTanh", "Elu"], "activation_alpha": [0.2, 2.0], "activation_beta": [0.5, 0.0]},
        ),
        ("GRU", 3, {"clip": 0.5}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("LSTM", 4, {"clip": 0.7}),
        ("LSTM", 4, {"input_forget": 1}),
    ],
)
def test_recurrent_layers_in_both_directions_with_lengths(agrees, op, gates, attributes):
    weights = {"w": normal(2, gates * 5, 3), "r": normal(2, gates * 5, 5) / 2, "b": normal(2, gates * 10)}
    extra, results = (", h, p", ", c") if op == "LSTM" else ("", "")
    model = onnx_model(
        f"""g (float[t, n, 3] x, int32[n] lengths, float[2, n, 5] h) => (float[t, 2, n, 5] y, float[2, n, 5] last
            {results and ", float[2, n, 5] c"}) {{
            y, last{results} = {op}<hidden_size = 5, direction = "bidirectional">(x, w, r, b, lengths, h{extra})
        }}""",
        **weights,
        **({"p": normal(2, 15)} if extra else {}),
    )
    model.graph.node[0].attribute.extend(helper.make_attribute(*each) for each in attributes.items())
    agrees(model, {"x": normal(4, 3, 3), "lengths": np.int32([4, 1, 3]), "h": normal(2, 3, 5)})


@pytest.mark.parametrize("declared", ["out", "int64[] out"])
def test_a_loop_of_no_trips_keeps_the_type_of_a_stack_whose_rank_is_open(declared):
    model = onnx_model(f"""g (int64 trips, int64[6] x, int64[r] shape) => (int64[] y) {{
        y = Loop(trips, "") <body = step (int64 i, bool going) => (bool again, {declared}) {{
            again = Identity(going)
            out = Reshape(x, shape)
        }}>
    }}""")
    program = wb.load(model, machine=MACHINE).compile("reference")
    for trips in (0, 2):
        feed = {"trips": np.array(trips), "x": np.arange(6), "shape": np.array([2, 3])}
        found, expected = program(feed)["y"], run_onnxruntime(model, feed)["y"]
        assert found.dtype == expected.dtype and found.tolist() == expected.tolist()


@pytest.mark.parametrize(
    "node",
    [
        "If(c) <then_branch = a () => (float r) { r = Neg(x) }, else_branch = b () => (float r) { r = Abs(x) }>",
        'Loop("", c, x) <body = b (int64 i, bool on, float v) => (bool go, float r) { go = Not(on) r = Neg(v) }>',
    ],
)
def test_a_condition_of_open_rank_must_be_one_value(node):
    model = onnx_model(f"g (bool[] c, float x) => (float y) {{ y = {node} }}")
    model.graph.input[0].type.tensor_type.ClearField("shape")
    program = wb.load(model, machine=MACHINE).compile("reference")
    assert program({"c": [True], "x": 2})["y"] == -2
    with pytest.raises(wb.WorkbenchError, match="condition must be one boolean"):
        program({"c": [True, False], "x": 2})
