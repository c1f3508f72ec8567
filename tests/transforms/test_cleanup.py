import numpy as np
from steps import assert_computes, assert_refuses, only_node

import workbench as wb
from support import MACHINE, build, labels, normal, onnx_model
from workbench.ops import primitive
from workbench.transforms import (
    Everywhere,
    FoldConstants,
    FuseSiblings,
    KeepOutputs,
    MergeDuplicates,
    RemoveDeadCode,
    RemoveUnusedResults,
    ShrinkBroadcast,
)


def test_constants_fold_along_a_chain():
    w = normal(3, 5)
    ws = build(lambda x, w: x @ (w * 2.0).T, x=["n", 5], w=w)
    assert_refuses(ws, FoldConstants("matmul"), "'x', which is not a constant")
    ws.apply(Everywhere(FoldConstants))
    assert labels(ws) == ["matmul"]
    assert_computes(ws, lambda x: x @ (w * 2).T)


def test_folding_inflates_the_model_only_when_asked():
    row = normal(100)
    ws = build(lambda x, row: x * row.expand([200, 100]), x=[200, 100], row=row)
    assert_refuses(ws, FoldConstants("expand"), "would add 79.6 kB of weights")
    ws.apply(FoldConstants("expand", grow=True))
    assert ws.cost().weight_bytes == 80_000
    assert_computes(ws, lambda x: x * row)


def test_tied_weights_are_not_duplicated_by_folding():
    ws = build(lambda x, w: (x @ w) @ w.T, x=[4, 100], w=normal(100, 90))
    assert_refuses(ws, FoldConstants("transpose"), "would add 36 kB")


def test_duplicates_merge_and_near_duplicates_stay():
    ws = build(lambda a, b: ((a - b) * (a - b)) + (b - a), a=[7], b=[7])
    assert_refuses(ws, MergeDuplicates("sub_2", "sub"), "reads 'b' where sub reads 'a'")
    ws.apply(Everywhere(MergeDuplicates))
    assert labels(ws).count("sub") == 2
    assert_computes(ws, lambda a, b: (a - b) ** 2 + (b - a))


def test_duplicates_that_are_both_outputs_keep_both_names():
    ws = build(lambda x: (primitive("exp", x), primitive("exp", x)), x=[7])
    ws.apply(Everywhere(MergeDuplicates))
    assert labels(ws) == ["exp", "copy"]
    assert_computes(ws, lambda x: (np.exp(x), np.exp(x)))


def test_dead_code_goes_with_all_that_only_it_needed():
    ws = build(lambda x: [(x * 2.0).sum(), -x][1], x=[7])
    assert_refuses(ws, RemoveDeadCode("mul"), "still needed")
    ws.apply(RemoveDeadCode("sum"))
    assert labels(ws) == ["neg"]
    assert_computes(ws, lambda x: -x)


def test_only_the_outputs_that_are_kept_are_computed():
    ws = build(lambda x: (primitive("exp", x), primitive("tanh", x)), x=["n", 7])
    ws.apply(FuseSiblings("exp", "tanh"))
    assert_refuses(ws, RemoveUnusedResults("exp"), "all results")
    assert_refuses(ws, KeepOutputs("z"), "no output 'z'")
    assert_refuses(ws, KeepOutputs([]), "at least one output must stay")
    ws.apply(KeepOutputs("y1"))
    ws.apply(RemoveUnusedResults("exp"))
    assert "exp" not in {part.op for part in only_node(ws).kernel.body}
    assert_computes(ws, lambda x: np.tanh(x))


def test_a_repetition_is_computed_once():
    model = onnx_model("g (float[n] x) => (float[50, n] y) { e = Expand(x, rows) y = Exp(e) }", rows=np.array([50, 1]))
    ws = wb.load(model, machine=MACHINE)
    assert_refuses(ws, ShrinkBroadcast("y"), "differs along every one")
    ws.optimize(skip=["FuseElementwise", "FuseStages"])
    exponential = next(node for node in ws.graph.nodes.values() if node.label == "exp")
    assert ws.graph.type(exponential.outputs[0]).shape[0] == 1
    assert_computes(ws, lambda x: np.tile(np.exp(x), (50, 1)), n=9)
