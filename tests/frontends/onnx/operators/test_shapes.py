import numpy as np
import pytest
from single_node import fed

import workbench as wb
from support import MACHINE, assert_same, normal, onnx_model, run_onnxruntime


def agrees(model, shapes):
    ws = wb.load(model, machine=MACHINE)
    for shape in shapes:
        feed = {"x": normal(*shape)}
        assert_same(ws.compile("reference")(feed), run_onnxruntime(model, feed))
    return ws


@pytest.mark.parametrize("step", [1.0, 2.0, 0.75])
def test_a_float_range_up_to_a_size(step):
    text = "g (float[n] x) => (float[m] y) { n = Size(x) limit = Cast<to = 1>(n) y = Range(start, limit, step) }"
    ws = agrees(onnx_model(text, start=np.float32(3), step=np.float32(step)), [(1,), (8,), (11,)])
    assert any(node.kernel.is_opaque for node in ws.graph.nodes.values()) != step.is_integer()


def test_a_slice_to_the_greatest_int32_keeps_the_symbol():
    model = onnx_model("g (float[n] x) => (float[n] y) { y = Slice(x, start, end) }", start=[0], end=[2**31 - 1])
    graph = agrees(model, [(4,)]).graph
    assert graph.type("y") == graph.type("x")


def test_squeezing_everything_follows_the_sizes_of_each_run():
    agrees(onnx_model("g (float[n, 1, m] x) => (float[] y) { y = Squeeze(x) }"), [(1, 1, 3), (2, 1, 3), (1, 1, 1)])


def test_an_empty_fill_is_no_fill(check):
    x = fed(2, 3)
    check("Pad", x, [1, 1, 1, 1], np.float32([]), expected=[np.pad(x.array, 1)])
