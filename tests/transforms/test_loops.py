"""Each step on loops or memory shows in the generated code, and keeps the numbers."""

import re

import numpy as np
import pytest
from steps import assert_computes, assert_refuses, only_node, softmax

import workbench as wb
from support import MACHINE, build, labels, normal
from workbench.analysis.liveness import lifetimes, overwrites
from workbench.backends.memory import plan_arena
from workbench.ir import Layout, Loop, Nest, Schedule
from workbench.ops import Scan, Softmax, primitive
from workbench.transforms import (
    AbsorbView,
    ChangeLayout,
    Collapse,
    Fission,
    Interchange,
    LocalBuffer,
    PackWeights,
    Parallelize,
    PropagateLayouts,
    ReuseBuffer,
    SetSchedule,
    Tile,
    Unroll,
    Vectorize,
)


def product():
    return build(lambda a, b: a @ b, a=["rows", 45], b=[45, 70], sizes={"rows": 200})


def code(ws):
    """Without the comments."""
    return re.sub(r"/\*.*?\*/", "", ws.compile().source, flags=re.DOTALL)


def schedule(ws):
    return only_node(ws).kernel.schedule


@pytest.mark.parametrize(
    ("step", "holds"),
    [
        (Tile("matmul", "m", 10), lambda ws: Loop(("m",), 10) in schedule(ws).loops),
        (Tile("matmul", "n", 24), lambda ws: Loop(("n",), 24) in schedule(ws).loops),
        (Tile("matmul", "k", 8), lambda ws: "k_block < 5" in code(ws)),
        (Interchange("matmul", "m", "n"), lambda ws: [loop.name for loop in schedule(ws).loops] == ["n", "m"]),
        (Collapse("matmul", "m", "n"), lambda ws: [loop.name for loop in schedule(ws).loops] == ["m_n"]),
        (Unroll("matmul", "m", 3), lambda ws: schedule(ws).nests[0].rows == 3),
        (Unroll("matmul", "n", 2), lambda ws: schedule(ws).nests[0].vectors == 2),
        (Unroll("matmul", "k", 5), lambda ws: re.search(r"#pragma GCC unroll 5\s+for \(i64 k ", code(ws))),
        (Vectorize("matmul", "m"), lambda ws: schedule(ws).nests[0].vector == "m"),
        (Vectorize("matmul", "k"), lambda ws: "__builtin_shufflevector" in code(ws)),
        (Vectorize("matmul", None), lambda ws: "f32x" not in code(ws)),
        (Parallelize("matmul", "n"), lambda ws: "for (i64 m_tile = 0" in code(ws)),
        (Parallelize("matmul", ()), lambda ws: not schedule(ws).threaded and "for (i64 m_tile = 0" in code(ws)),
        (LocalBuffer("matmul", "b"), lambda ws: [str(b.type) for b in only_node(ws).kernel.locals] == ["f32[45]"]),
        (ChangeLayout("a", (1, 0)), lambda ws: labels(ws) == ["reorder", "matmul"]),
        (PackWeights("matmul", 32), lambda ws: ws.graph.values["b/packed"].layout == Layout((1, 0), (1, 32))),
    ],
    ids=lambda each: repr(each) if isinstance(each, wb.transforms.Transform) else "",
)
def test_a_step_changes_the_code_of_a_product(step, holds):
    ws = product()
    before = code(ws)
    ws.apply(step)
    assert holds(ws)
    assert code(ws) != before
    for rows in (1, 53):
        assert_computes(ws, lambda a, b: a @ b, rows=rows)
    ws.undo()
    assert code(ws) == before


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (Tile("matmul", "q", 8), "no axis 'q'; the kernel has m, n, k"),
        (Tile("matmull", "m", 8), "did you mean 'matmul'"),
        (Tile("matmul", "m", 0), "whole number from 1"),
        (Tile("matmul", "k", 32), "fewer than two blocks"),
        (Interchange("matmul", "n", "k"), "a reduction is always innermost"),
        (Collapse("matmul", "n", "k"), "k is not an outer axis"),
        (Unroll("matmul", "k", 1000), "from 1 to 32"),
        (Vectorize("matmul", "n"), "runs that way already"),
        (Parallelize("matmul", "k"), "k is not an outer axis"),
        (LocalBuffer("matmul", "c"), "it reads a, b"),
        (ChangeLayout("y", (1, 0)), "stays row-major"),
        (ChangeLayout("a", (0, 0)), "not an order"),
        (ChangeLayout("a", (0, 1), (2, 8)), "not a dimension"),
        (PackWeights("matmul", 0), "width must be"),
        (ReuseBuffer("matmul", "a"), "another type"),
        (SetSchedule("matmul", Schedule((Loop(("m",)),), (Nest(),))), "each outer axis in exactly one loop"),
        (PropagateLayouts(), "already finds its operands"),
    ],
)
def test_refusals(step, reason):
    assert_refuses(product(), step, reason)


def test_steps_compose():
    ws = product()
    for step in (
        Tile("matmul", "m", 32),
        Tile("matmul", "k", 16),
        Unroll("matmul", "k", 4),
        Parallelize("matmul", "m"),
    ):
        ws.apply(step)
    assert Loop(("m",), 32) in schedule(ws).loops
    assert_computes(ws, lambda a, b: a @ b, rows=67)


def test_an_axis_leaves_the_loop_that_the_planner_collapsed_it_into():
    ws = build(lambda x: -x, x=[6, "n", 40])
    ws.apply(Tile("neg", "i1", 4))
    assert [loop.name for loop in schedule(ws).loops] == ["i0", "i1", "i2"]
    assert_computes(ws, lambda x: -x, n=7)


def test_the_axes_of_a_reduction_change_places():
    ws = build(lambda x: x.sum([0, 2]), x=[6, 40, 5])
    ws.apply(Interchange("sum", "i0", "i2"))
    assert code(ws).index("for (i64 i2 ") < code(ws).index("for (i64 i0 ")
    assert_computes(ws, lambda x: x.sum((0, 2)))


def test_a_whole_sum_is_shared_among_threads_by_tiling_and_fission():
    ws = build(lambda x: x.sum(), x=["n"])
    ws.apply(Tile("sum", "i0", 256))
    ws.apply(Fission("sum"))
    assert [axis.name for axis in ws.graph["sum/head"].kernel.axes] == ["i0_block"]
    for n in (0, 100, 256, 1500):
        assert_computes(ws, lambda x: x.sum(), n=n, atol=1e-3)


def test_stages_and_scans_limit_what_can_move():
    ws = build(lambda x: x.apply(Softmax((1,))), x=["n", 37])
    ws.apply(Vectorize("softmax", None))
    ws.apply(Vectorize("softmax", "i0"))
    assert_computes(ws, softmax, n=21)
    assert_refuses(build(lambda x: x.apply(Scan("add", 1)), x=[9, 9]), Vectorize("scan", "step"), "one after another")


def test_constants_are_packed_without_a_copy_and_tied_ones_keep_their_other_use():
    w = normal(45, 45)
    ws = build(lambda a, w: (a @ w, a + w), a=[45, 45], w=w)
    ws.apply(PackWeights("matmul", 16))
    assert labels(ws) == ["matmul", "add"]
    assert_refuses(ws, PackWeights("matmul"), "packed already")
    assert_computes(ws, lambda a: (a @ w, a + w))


def test_layouts_go_channels_last_between_convolutions():
    ws = wb.example("convnet", machine=MACHINE, sizes={"height": 32, "width": 32})
    image = {"image": normal(2, 3, 21, 18)}
    expected = ws.compile("reference")(image)["output"]
    ws.optimize()
    results = [node.outputs[0] for node in ws.graph.nodes.values() if node.label.startswith(("conv", "maxpool"))]
    assert {ws.graph.values[value].layout.order for value in results} == {(0, 2, 3, 1)}
    np.testing.assert_allclose(ws.compile()(image)["output"], expected, atol=1e-4)


def arena(ws):
    needed = lifetimes(ws.graph)
    return plan_arena({v: 6400 for v in needed if v not in ws.graph.outputs}, needed, overwrites(ws.graph, needed))


def test_a_result_takes_over_its_operand():
    ws = build(lambda x: -primitive("exp", x).apply(Softmax((1,))), x=["n", 37])
    assert arena(ws)[1] == 12800
    ws.apply(ReuseBuffer("softmax", "exp"))
    assert arena(ws) == ({"exp": 0, "softmax": 0}, 6400)
    assert "f32 *out0" in code(ws)
    assert_computes(ws, lambda x: -softmax(np.exp(x)), n=53)
    # The buffers no longer fit each other, so the kernel goes back to a fresh one.
    ws.apply(ChangeLayout("exp", (1, 0)))
    assert arena(ws)[1] == 12800
    assert_computes(ws, lambda x: -softmax(np.exp(x)), n=53)


def test_nothing_that_is_still_needed_is_overwritten():
    ws = build(lambda x: (e := primitive("exp", x), -e * e.T)[1].sum(), x=[9, 9])
    assert_refuses(ws, ReuseBuffer("exp", "x"), "an input, an output or a weight")
    assert_refuses(ws, ReuseBuffer("neg", "exp"), "transpose may still need 'exp'")
    assert_refuses(ws, ReuseBuffer("transpose", "exp"), "would have overwritten")
    ws.apply(AbsorbView("transpose"))
    assert_refuses(ws, ReuseBuffer("mul", "exp"), "would have overwritten")


def test_a_loop_over_nothing_takes_any_schedule():
    ws = build(lambda x: primitive("exp", x), x=[2, 0, 4])
    ws.apply(Vectorize("exp", "i0"))
    assert_computes(ws, lambda x: np.exp(x))
