import numpy as np
import pytest
from steps import assert_computes, assert_refuses, only_node, softmax

import workbench as wb
from support import MACHINE, build, labels, normal
from workbench.ops import Gather, Pad, Scan, Softmax, primitive
from workbench.transforms import (
    AbsorbView,
    Everywhere,
    Fission,
    FuseElementwise,
    FuseEpilogue,
    FuseShared,
    FuseSiblings,
    FuseStages,
    Recompute,
)


def exp(x):
    return primitive("exp", x)


def test_three_unary_operations_move_a_third_of_the_bytes():
    ws = build(lambda x: -primitive("tanh", exp(x)), x=[1_000_000])
    diff = ws.apply(Everywhere(FuseElementwise))
    assert (diff.before.bytes, diff.after.bytes) == (24_000_000, 8_000_000)
    assert_computes(ws, lambda x: -np.tanh(np.exp(x)))


def test_a_view_becomes_index_arithmetic_in_every_reader():
    def function(x):
        view = x.T.apply(Pad((1, 0), (0, 2)))
        return exp(view), view.sum([0])

    ws = build(function, x=["n", 5])
    assert_refuses(ws, AbsorbView("exp"), "computes its elements")
    ws.apply(Everywhere(AbsorbView))
    assert labels(ws) == ["exp", "sum"]
    assert_computes(ws, lambda x: (np.exp(view := np.pad(x.T, [(1, 0), (0, 2)])), view.sum(0)), n=19)


def test_padding_of_a_fused_map_stays_zero():
    ws = build(lambda x: exp(x).apply(Pad((2,), (1,))), x=["n"])
    ws.apply(FuseElementwise("exp", "pad"))
    assert_computes(ws, lambda x: np.pad(np.exp(x), (2, 1)), n=19)


def test_a_map_fuses_into_a_reduction():
    ws = build(lambda x: exp(x).sum([1]), x=["n", 37])
    assert_refuses(ws, FuseElementwise("sum", "exp"), "does not read anything from")
    ws.apply(FuseElementwise("exp", "sum"))
    assert only_node(ws).kernel.is_map
    assert_computes(ws, lambda x: np.exp(x).sum(1), n=5)


@pytest.mark.parametrize("step", [FuseElementwise("exp", "neg"), Everywhere(FuseShared)])
def test_a_result_that_others_need_becomes_a_second_output(step):
    ws = build(lambda x: (e := exp(x), -e), x=["n", 19])
    diff = ws.apply(step)
    assert set(only_node(ws).outputs) == {"y0", "y1"}
    assert 4 * diff.after.bytes == 3 * diff.before.bytes
    assert_computes(ws, lambda x: (np.exp(x), -np.exp(x)), n=5)


@pytest.mark.parametrize("kind", [FuseElementwise, FuseStages])
def test_fusion_never_makes_a_cycle(kind):
    ws = build(lambda x: (e := exp(x)) / e.sum([1], keepdims=True), x=[9, 19])
    assert_refuses(ws, kind("exp", "div"), "sum must run after exp and before div")


def test_an_epilogue_joins_its_product():
    w, b = normal(19, 37), normal(37)
    ws = build(lambda x, w, b: primitive("max", x @ w + b, 0.0), x=["n", 19], w=w, b=b)
    assert_refuses(ws, FuseEpilogue("add", "max"), "reduces nothing")
    assert_refuses(ws, FuseElementwise("matmul", "add"), "try FuseEpilogue")
    ws.apply(Everywhere(FuseEpilogue))
    assert labels(ws) == ["matmul+add+max"]
    assert_computes(ws, lambda x: np.maximum(x @ w + b, 0), n=13)


def test_an_add_that_enlarges_a_product_is_no_epilogue():
    ws = build(lambda x, w, b: x @ w + b, x=[5, 19], w=[19, 7], b=[3, 5, 7])
    assert_refuses(ws, Everywhere(FuseEpilogue), "nothing to do")


def test_a_spelled_out_softmax_becomes_stages_under_its_rows():
    def spelled(x):
        weights = exp(x - x.reduce("max", [1], keepdims=True))
        return weights / weights.sum([1], keepdims=True)

    ws = build(spelled, x=["n", 37], sizes={"n": 500})
    ws.optimize()
    kernel = only_node(ws).kernel
    assert [str(axis.extent) for axis in kernel.axes] == ["n"]
    assert len(kernel.stages) > 2
    assert_computes(ws, softmax, n=21)


def test_a_small_table_does_not_turn_a_large_map_by_columns():
    ws = build(lambda x, w: x * exp(exp(w)), x=["n", 300], w=[300], sizes={"n": 5000})
    ws.optimize("cpu")
    assert labels(ws) == ["exp+exp", "mul"]
    assert_computes(ws, lambda x, w: x * np.exp(np.exp(w)), n=5)


def test_stages_need_a_shared_axis_and_a_finished_result():
    assert_refuses(build(lambda x: x.apply(Softmax((1,))).sum([0]), x=[9, 9]), FuseStages("softmax", "sum"), "no outer")
    assert_refuses(build(lambda x: exp(x.apply(Scan("add", 1))), x=[9, 9]), FuseStages("scan", "exp"), "scans")


def test_siblings_read_their_operand_once():
    ws = build(lambda x: (x.sum([1]), x.reduce("max", [1])), x=["n", 300])
    diff = ws.apply(FuseSiblings("sum", "reduce_max"))
    assert diff.after.bytes < 0.51 * diff.before.bytes
    assert len(only_node(ws).outputs) == 2
    assert_computes(ws, lambda x: (x.sum(1), x.max(1)), n=5)


def test_siblings_must_be_independent_and_share_an_axis():
    assert_refuses(build(lambda x: exp(x) + x, x=[9]), FuseSiblings("add", "exp"), "add needs the result of exp")
    ws = build(lambda x: (x.sum([1]), x.reduce("max", [0])), x=[9, 7])
    assert_refuses(ws, FuseSiblings("sum", "reduce_max"), "share no outer axis")


def smoothed(x):
    def sweep(a):
        return a.slice({0: (None, -1, 1)}) + a.slice({0: (1, None, 1)})

    return sweep(sweep(x))


@pytest.mark.parametrize(("columns", "kernels"), [(10, 2), (4000, 1)])
def test_a_stencil_is_recomputed_only_when_its_intermediate_leaves_the_cache(columns, kernels):
    ws = build(smoothed, x=[100, columns])
    ws.optimize(skip="FuseStages")
    assert len(ws.graph.nodes) == kernels
    assert_computes(ws, lambda x: x[:-2] + 2 * x[1:-1] + x[2:])


def test_only_a_map_can_be_recomputed():
    assert_refuses(build(lambda x: -x.apply(Softmax((0,))), x=[9]), Recompute("softmax"), "has stages")


@pytest.mark.parametrize("at", [1, 2, 3])
def test_fission_between_stages(at):
    ws = build(lambda x: x.apply(Softmax((1,))), x=["n", 19])
    assert_refuses(ws, Fission("softmax", 4), "can be cut at 1, 2, 3")
    assert ws.apply(Fission("softmax", at)).bytes_saved < 0
    assert [len(node.kernel.stages) for node in ws.graph.nodes.values()] == [at, 4 - at]
    assert_computes(ws, softmax, n=5)


def test_fission_undoes_fusion():
    ws = build(lambda x, w: -exp(x @ w), x=["n", 5], w=[5, 7])
    unfused = ws.cost().bytes
    ws.apply(Everywhere(FuseEpilogue))
    ws.apply(Fission("matmul"))
    ws.apply(Fission("matmul"))
    assert (len(ws.graph.nodes), ws.cost().bytes) == (3, unfused)
    assert_refuses(ws, Fission("matmul"), "a single operation")
    assert_computes(ws, lambda x, w: -np.exp(x @ w), n=3)


def test_a_fused_gather_still_checks_its_indices():
    ws = build(lambda x, places: (x * 2.0).expand([5]).apply(Gather(), places), x=[1], places=(np.int64, [2]))
    ws.optimize("cpu")
    assert ws.compile("cpu")({"x": [3], "places": [4, -5]})["y"].tolist() == [6, 6]
    with pytest.raises(wb.WorkbenchError, match="index 9 is out of range"):
        ws.compile("cpu")({"x": [3], "places": [1, 9]})


def test_a_large_matrix_of_pairs_is_summed_row_by_row_without_being_stored():
    def pull(places):
        offset = places[None] - places[:, None]
        return np.sum(offset / (np.sum(offset * offset, axis=2) + 0.1)[:, :, None], axis=1)

    def weighted(places):
        offset = places[None] - places[:, None]
        return np.sum(offset * (1 / (np.sum(offset * offset, axis=2) + 0.1))[:, :, None], axis=1)

    places = normal(701, 3, dtype=np.float64)
    for function in (pull, weighted):
        ws = wb.trace(function, places, machine=MACHINE)
        assert ws.optimize("cpu").after.bytes < 701 * 701
        np.testing.assert_allclose(ws.compile("cpu")(places), function(places), atol=1e-11)
