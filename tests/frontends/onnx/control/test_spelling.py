"""A model's own arithmetic on sizes gives the formulas of our operators, and the right answer where it cannot."""

import numpy as np
import pytest

import workbench as wb
from support import MACHINE, normal, onnx_model

# As PyTorch exports `convolutions(x).transpose(1, 2).view(1, frames, -1, 4)`.
HEADS = """g (float[1, 1, n] x) => (float[1, k, h, 4] y) {
    a = Conv<strides = [5]>(x, first) b = Conv<strides = [2]>(a, second) c = Transpose<perm = [0, 2, 1]>(b)
    one = Constant<value_ints = [1]>() two = Constant<value_ints = [2]>() four = Constant<value_ints = [4]>()
    five = Constant<value_ints = [5]>() rest = Constant<value_ints = [-1]>()
    length = Shape<start = 2>(x) fifths = Div(length, five) room = Sub(fifths, four) steps = Div(room, two)
    frames = Add(steps, one) shape = Concat<axis = 0>(one, frames, rest, four) y = Reshape(c, shape)
}"""


def test_heads_are_known_after_convolutions(agrees):
    model = onnx_model(HEADS, first=normal(8, 1, 10), second=normal(8, 8, 3))
    assert str(wb.load(model, machine=MACHINE).graph.type("y")) == "f32[1, max((n // 10) - 1, 0), 2, 4]"
    agrees(model, *({"x": normal(1, 1, n)} for n in (20, 29, 30, 333)))


@pytest.mark.parametrize("less", [1, 40])
def test_a_negative_size_is_still_divided_towards_zero(agrees, less):
    model = onnx_model(f"""g (float[n] x) => (int64[1] y) {{
        less = Constant<value_ints = [{less}]>() eight = Constant<value_ints = [8]>()
        length = Shape(x) room = Sub(length, less) y = Div(room, eight)
    }}""")
    agrees(model, *({"x": normal(n)} for n in (0, 1, 7, 33, 50)))
    assert all(each.holds({"n": 1}) for each in wb.load(model, machine=MACHINE).graph.requirements)


@pytest.mark.parametrize(("start", "stop"), [(0, 1), (2, 3), (-1, np.iinfo(np.int64).max)])
def test_a_slice_of_one_element_broadcasts(agrees, start, stop):
    model = onnx_model(f"""g (float[n, 3] x) => (float[n, 3] y, float[k, 3] row) {{
        start = Constant<value_ints = [{start}]>() stop = Constant<value_ints = [{stop}]>()
        row = Slice(x, start, stop) y = Sub(x, row)
    }}""")
    graph = wb.load(model, machine=MACHINE).graph
    assert all(each.holds({"n": 64}) for each in graph.requirements)
    agrees(model, *({"x": normal(n, 3)} for n in (0, 1, 3, 64)))


def test_an_empty_slice_within_a_branch(agrees):
    model = onnx_model("""g (float[n] x, bool first) => (float[k] y) {
        zero = Constant<value_ints = [0]>() one = Constant<value_ints = [1]>()
        y = If(first) <then_branch = t () => (float[k] a) { a = Slice(x, zero, one) },
                       else_branch = e () => (float[k] b) { b = Neg(x) }>
    }""")
    agrees(model, *({"x": normal(n), "first": first} for n in (0, 4) for first in (True, False)))
