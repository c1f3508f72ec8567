"""Sequences, optionals and strings."""

import numpy as np
import pytest

import workbench as wb
from support import MACHINE, normal, onnx_model

WORDS = np.array(["pear", "", "fig", "éclair", "fig"], object)


def test_a_sequence_of_known_members_leaves_a_static_graph(agrees):
    model = onnx_model("""g (float[n, 6] x) => (float[n, 8] y, int64 count) {
        two = Constant<value_int = 2>()
        last = Constant<value_int = -1>()
        parts = SplitToSequence<axis = 1>(x, two)
        part = SequenceAt(parts, last)
        more = SequenceInsert(parts, part, two)
        y = ConcatFromSequence<axis = 1>(more)
        count = SequenceLength(more)
    }""")
    program = agrees(model, {"x": normal(3, 6)})
    assert not any(node.kernel.is_opaque for node in program.graph.nodes.values())


def test_a_map_over_known_members_leaves_a_static_graph(agrees):
    model = onnx_model("""g (float[n, 2] x, float[n, 3] z, float[n, 1] scale) => (float[n, 5] y, float[n, 2] w) {
        first = Constant<value_int = 0>()
        parts = SequenceConstruct(x, z)
        sums, roots = SequenceMap(parts, scale, parts) <body = b (float[] p, float[] s, float[] q)
            => (float[] total, float[] root) {
            product = Mul(p, s)
            total = Add(product, q)
            root = Exp(p)
        }>
        y = ConcatFromSequence<axis = 1>(sums)
        w = SequenceAt(roots, first)
    }""")
    program = agrees(model, {"x": normal(4, 2), "z": normal(4, 3), "scale": normal(4, 1)})
    assert not any(node.kernel.is_opaque for node in program.graph.nodes.values())


def test_a_loop_fills_a_sequence(agrees):
    model = onnx_model("""g (int64 trips, float[2] x) => (seq(float[k]) all, float[m] joined) {
        none = SequenceEmpty()
        all, last = Loop(trips, "", none, x) <body = b (int64 i, bool c, seq(float[k]) s, float[k] v)
            => (bool d, seq(float[k]) t, float[j] w) {
            d = Identity(c)
            t = SequenceInsert(s, v)
            w = Concat<axis = 0>(v, x)
        }>
        whole = ConcatFromSequence<axis = 0>(all)
        joined = Exp(whole)
    }""")
    agrees(model, {"trips": 3, "x": normal(2)}, {"trips": 1, "x": normal(2)})


def test_a_sequence_input_is_converted_and_never_aliased(agrees):
    model = onnx_model("g (seq(float[n]) s, int64 i) => (seq(float[n]) rest) { rest = SequenceErase(s, i) }")
    program = agrees(model, {"s": [normal(2), normal(3), normal(1)], "i": -2})
    kept = normal(3)
    (converted, same) = program({"s": ([1, 2], [3], kept), "i": 1})["rest"]
    assert converted.dtype == np.float32 and not np.shares_memory(same, kept)
    with pytest.raises(wb.WorkbenchError, match="position 5 is out of range for a sequence of 1"):
        program({"s": [kept], "i": 5})
    with pytest.raises(wb.WorkbenchError, match="'s' must be a list of arrays"):
        program({"s": kept, "i": 0})


def test_an_optional_may_be_empty_or_left_out(agrees):
    model = onnx_model("""g (optional(float[2]) bias, float[2] x) => (float[2] y) {
        there = OptionalHasElement(bias)
        y = If(there) <then_branch = a () => (float[2] r) { b = OptionalGetElement(bias) r = Add(x, b) },
                       else_branch = c () => (float[2] r) { r = Identity(x) }>
    }""")
    program = agrees(model, {"bias": normal(2, seed=1), "x": normal(2)}, {"bias": None, "x": normal(2)})
    assert program({"x": [1, 2]})["y"].tolist() == [1, 2]


def test_operators_that_only_move_elements_take_strings(agrees):
    model = onnx_model(
        """g (string[n] x, int64[2] i) => (string[m] joined, string[k] kinds, bool[n] figs, string[n] chosen) {
            picked = Gather(x, i)
            joined = Concat<axis = 0>(picked, x)
            kinds = Unique(x)
            figs = Equal(x, fig)
            longer = StringConcat(x, fig)
            chosen = Where(figs, longer, x)
        }""",
        fig=np.array(["fig"], object),
    )
    program = agrees(model, {"x": WORDS, "i": np.array([-2, 0])})
    assert program({"x": ["b", b"a"], "i": [0, 0]})["kinds"].tolist() == ["a", "b"]
    with pytest.raises(wb.WorkbenchError, match="'x' is not an array of strings"):
        program({"x": [1, 2], "i": [0, 0]})


def test_casts_between_numbers_and_strings(agrees):
    model = onnx_model("""g (float[n] x, string[m] t) => (string[n] text, float[m] numbers) {
        text = Cast<to = 8>(x)
        numbers = Cast<to = 1>(t)
    }""")
    texts = np.array(["1e-5", "-INF", "NaN", "3"], object)
    program = agrees(model, {"x": np.float32([0.1, -np.inf, np.nan, 3, 1e20]), "t": texts})
    with pytest.raises(wb.WorkbenchError, match="hello"):
        program({"x": [], "t": ["hello"]})


def test_inputs_cannot_be_made_up_for_a_sequence():
    ws = wb.load(onnx_model("g (seq(float[n]) s) => (int64 n) { n = SequenceLength(s) }"), machine=MACHINE)
    with pytest.raises(wb.WorkbenchError, match="give inputs of your own"):
        ws.example_inputs()


@pytest.mark.parametrize("pattern", ["[[:alpha:]]+", r"\pL+"])
def test_a_pattern_that_python_would_read_differently_is_refused(pattern):
    model = onnx_model('g (string[n] x) => (bool[n] y) { y = RegexFullMatch<pattern = "">(x) }')
    model.graph.node[0].attribute[0].s = pattern.encode()
    with pytest.raises(wb.WorkbenchError, match="the pattern"):
        wb.load(model, machine=MACHINE).compile("reference")({"x": WORDS})
