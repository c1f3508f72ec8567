import numpy as np
import pytest

import workbench as wb
from support import MACHINE, assert_runs_to, assert_same, build, normal, relative_error
from workbench.errors import NotApplicable
from workbench.transforms import AbsorbView, Everywhere
from workbench.transforms.summation import ShareChunks, SplitReduction


@pytest.mark.parametrize("kind", ["add", "max"])
@pytest.mark.parametrize("axes", [(0,), (0, 1)])
def test_chunks_of_a_symbolic_axis(kind, axes):
    ws = build(lambda x: x.reduce(kind, axes), x=["rows", 19])
    ws.apply(SplitReduction(next(iter(ws.graph.nodes)), 8))
    assert len(ws.graph.nodes) == 2
    for rows in (1, 8, 29):
        x = normal(rows, 19) - 5
        assert_same(ws.compile("cpu")({"x": x}), {"y": np.asarray(x.sum(axes) if kind == "add" else x.max(axes))})


def test_a_whole_array_sum_gets_tasks_for_the_threads():
    ws = build(lambda x: x.sum(), x=[1_000_003])
    assert ws.apply(Everywhere(SplitReduction)).seconds_saved > 0
    x = np.abs(normal(1_000_003))
    assert relative_error(ws.compile("cpu")({"x": x})["y"], x.sum(dtype=np.float64)) < 1e-6


@pytest.mark.parametrize("rows", [1200, 1201])
def test_two_products_read_their_matrix_once(rows):
    a, x = normal(rows, 1100), normal(1100)
    ws = build(lambda a, x: a.T @ (a @ x), a=list(a.shape), x=[1100])
    for kind in (AbsorbView, SplitReduction, ShareChunks):
        ws.apply(Everywhere(kind))
    assert ws.cost().bytes < 1.15 * a.nbytes
    assert_runs_to(ws, {"a": a, "x": x}, {"y": a.T @ (a @ x)}, atol=0.02)


def test_refusals():
    ws = build(lambda a, x: -(a @ (a @ x)), a=[8, 8], x=[8])
    with pytest.raises(NotApplicable, match="one reduction"):
        ws.apply(SplitReduction("neg"))
    with pytest.raises(NotApplicable, match="a short chunk at a time"):
        ws.apply(ShareChunks("matmul", "matmul_1"))


def test_a_very_long_sum_down_columns_is_split_again_and_again():
    ws = build(lambda x: x.sum([0]), x=[2_000_000, 20_000])
    ws.optimize("cpu")
    assert len(ws.graph.nodes) > 4


def test_tall_operands_are_read_once_in_chunks_that_stay_in_cache():
    def descend(x, y, w):
        return w - x.T @ (np.tanh(x @ w) - y) / len(y), x[:, :7].T @ x

    x, y, w = normal(100_003, 45), normal(100_003, seed=1), normal(45, seed=2)
    ws = wb.trace(descend, x, y, w, machine=MACHINE)
    assert ws.optimize("cpu").after.bytes < 2.3 * x.nbytes
    wide = descend(*(each.astype(np.float64) for each in (x, y, w)))
    assert max(map(relative_error, ws.compile("cpu")(x, y, w), wide)) < 1e-6
