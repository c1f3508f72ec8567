"""The builder, the verifier and the text form."""

from dataclasses import replace

import numpy as np
import pytest

from support import build, normal
from workbench.errors import InvalidGraph
from workbench.ir import Axis, Buffer, GraphBuilder, Kernel, Layout, Symbol, TensorType, verify
from workbench.ir.kernel import map_kernel, stage, store
from workbench.ir.scalar import as_scalar
from workbench.ir.types import FLOAT32, FLOAT64, INT64
from workbench.ops import Copy, Softmax
from workbench.transforms import Expand

i, j = Axis("i", 8), Axis("j", 8)
x, places, out = Buffer("in0", FLOAT32, (8,)), Buffer("in1", INT64, (8,)), Buffer("out0", FLOAT32, (8,))
local = Buffer("local", FLOAT32, ())


def kernel(*stages, axes=(i,)):
    return Kernel((x, places), (out,), axes, stages)


@pytest.mark.parametrize(
    ("broken", "complaint"),
    [
        (map_kernel((x, places), [i], x[i + 1]), "leaves in0"),
        (map_kernel((x, places), [i], x[i - 1]), "leaves in0"),
        (map_kernel((x, places), [i], x[j]), "outside its loop"),
        (map_kernel((x, places), [i], x[i, i]), "needs 1 int64 indices"),
        (map_kernel((x, places), [i], x[places[i]]), "not checked"),
        (map_kernel((x, places), [i], x[i] + as_scalar(Symbol("unknown"), FLOAT32)), "the size unknown"),
        (kernel(stage((), store(out, [i], x[i].cast(FLOAT64)))), "stores float64"),
        (kernel(stage((), store(out, [i], local[()])), stage((), store(local, [], x[i]))), "earlier stage"),
        (kernel(stage((), store(local, [], x[i]))), "never writes out0"),
        (kernel(stage([j], store(out, [j], x[i]))), "same element"),
        (kernel(stage([i], store(out, [i], x[i], combine="add")), axes=()), "before any stage has filled it"),
    ],
)
def test_the_verifier_names_what_is_wrong_with_a_kernel(broken, complaint):
    graph = GraphBuilder()
    graph.outputs += graph.add(broken, [graph.add_input(b.name, b.type) for b in (x, places)]).outputs
    with pytest.raises(InvalidGraph, match=complaint):
        verify(graph.finish())


def test_the_verifier_names_what_is_wrong_with_a_graph():
    graph = build(lambda x: -(x + 1.0), x=[2, 3]).graph
    with pytest.raises(InvalidGraph, match="nothing before it produces"):
        verify(replace(graph, nodes=dict(reversed(graph.nodes.items()))))
    edited = GraphBuilder(graph)
    edited.set_layout("y", Layout((1, 0)))
    with pytest.raises(InvalidGraph, match="must be row-major"):
        verify(edited.finish())


def test_an_edit_shares_what_it_leaves_alone_and_may_not_close_a_cycle():
    graph = build(lambda x: -(x + 1.0), x=[4]).graph
    edited = GraphBuilder(graph)
    edited.replace(graph["neg"], Copy(), ["add"])
    assert edited.finish()["add"] is graph["add"]
    assert graph["neg"].label == "neg"
    edited.replace(graph["add"], Copy(), ["y"])
    with pytest.raises(InvalidGraph, match="its own result"):
        edited.finish()


def test_the_text_form_shows_operators_and_kernels():
    ws = build(lambda x, w: (x @ w).apply(Softmax((1,))), x=["rows", 4], w=normal(4, 3))
    ws.apply(Expand("matmul"))
    assert str(ws.graph).splitlines() == [
        "input x: f32[rows, 4]",
        "constant w: f32[4, 3]",
        "matmul: f32[rows, 3] = matmul(x, w)  # matmul",
        "  parallel m < rows, n < 3:",
        "    out0[m, n] = sum(in0[m, k] * in1[k, n] for k < 4)",
        "y: f32[rows, 3] = softmax(matmul, axes=(1,), log=False)  # softmax",
        "return y",
    ]


@pytest.mark.parametrize("layout", [Layout(), Layout((2, 0, 1)), Layout((1, 2, 0), (1, 4)), Layout(block=(2, 2))])
def test_a_layout_stores_each_element_at_its_offset(layout):
    array = np.arange(1, 61).reshape(2, 6, 5)
    stored = np.full(layout.stored_shape(array.shape), -1)
    layout.store(array, stored)
    assert all(stored.flat[layout.offset(array.shape, index)] == array[index] for index in np.ndindex(array.shape))
    assert stored.sum() == array.sum()
    assert repr(TensorType(array.dtype, array.shape)) == "i64[2, 6, 5]"
