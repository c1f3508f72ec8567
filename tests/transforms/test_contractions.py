import numpy as np
import pytest
from steps import assert_computes, assert_refuses, only_node

import workbench as wb
from support import MACHINE, assert_same, build, labels, normal
from workbench.analysis.products import products
from workbench.ops import Conv, Einsum, Gather, Slide, Softmax, Tensor, primitive
from workbench.transforms import (
    AbsorbView,
    ComputeUsedSlices,
    Everywhere,
    FuseElementwise,
    FuseEpilogue,
    LiftEinsum,
    MergeProducts,
    ReorderEinsum,
)
from workbench.transforms.base import Draft

QKV = tuple(f"layer.0/attention/{name}/MatMul" for name in ("query", "key", "value"))
TOKENS = {"input_ids": np.arange(21).reshape(3, 7), "attention_mask": np.ones((3, 7), np.int64)}


def test_query_key_and_value_merge_with_their_biases_in_every_layer():
    ws = wb.example("encoder", machine=MACHINE)
    expected, weights = ws.compile("reference")(TOKENS), ws.cost().weight_bytes
    ws.apply(MergeProducts(QKV), repeats=True)
    assert ws.cost().weight_bytes == weights
    ws.optimize()
    wide = [node.label for node in ws.graph.nodes.values() if ws.graph.type(node.outputs[0]).shape[-1] == 3 * 128]
    assert wide == ["matmul+add"] * 2
    assert labels(ws).count("attention") == 2
    assert_same(ws.compile()(TOKENS), expected, atol=1e-4)


def test_convolutions_of_different_widths_merge():
    a, b, conv = normal(3, 2, 1), normal(5, 2, 1), Conv((Slide(1),))
    ws = build(lambda x, a, b: (x.apply(conv, a), x.apply(conv, b)), x=["n", 2, 9], a=a, b=b)
    ws.apply(Everywhere(MergeProducts))
    assert labels(ws) == ["conv", "slice", "slice"]
    assert_computes(ws, lambda x: (a[..., 0] @ x, b[..., 0] @ x), n=2)


def test_merging_refuses():
    ws = build(lambda x, a, b, c: (x @ a, x @ b, -x @ b, x @ c), x=[4, 5], a=normal(5, 3), b=normal(5, 2), c=[5, 3])
    assert_refuses(ws, MergeProducts(["matmul"]), "two or more")
    assert_refuses(ws, MergeProducts(["matmul", "matmul_1"]), "merging would duplicate")
    assert_refuses(ws, MergeProducts(["matmul", "matmul_2"]), "same operand")
    assert_refuses(ws, MergeProducts(["matmul", "matmul_3"]), "constant weights")


def test_a_chain_is_multiplied_from_its_thin_end():
    ws = build(lambda a, b, v: (a @ b).T @ v, a=["n", 50], b=[50, 60], v=["n"], sizes={"n": 40})
    assert ws.suggest()[0].title.startswith("Reorder einsum: 3 factors")
    diff = ws.apply(ReorderEinsum("matmul_1"))
    assert diff.after.flops == 2 * (40 * 50 + 50 * 60)
    assert_refuses(ws, ReorderEinsum(list(ws.graph.nodes)[-1]), "no other order")
    assert_computes(ws, lambda a, b, v: (a @ b).T @ v, n=7, atol=1e-3)


def test_an_einsum_of_many_operands_becomes_products():
    subscripts = "pi,qj,ijk,rk->rpq"
    ws = build(lambda a, b, c, d: a.apply(Einsum(subscripts), b, c, d), a=[5, 6], b=[7, 8], c=[6, 8, 9], d=[4, 9])
    ws.optimize("reference")
    assert labels(ws) == ["matmul"] * 3
    assert_computes(ws, lambda a, b, c, d: np.einsum(subscripts, a, b, c, d), atol=1e-3)


def test_a_product_that_others_need_ends_a_chain():
    ws = build(lambda a, b, v: (ab := a @ b, ab @ v), a=[40, 50], b=[50, 60], v=[60])
    assert_refuses(ws, ReorderEinsum("matmul_1"), "no other order")


def test_a_multiplication_and_a_sum_lift_to_an_einsum():
    ws = build(lambda a, b: (a.unsqueeze([2]) * b).sum([1]), a=["n", 19], b=[19, 37])
    assert_refuses(ws, LiftEinsum("mul"), "not a map that sums products")
    ws.apply(AbsorbView("reshape"))
    ws.apply(LiftEinsum("sum"))
    assert only_node(ws).op == Einsum("ab,bc->ac")
    assert_computes(ws, lambda a, b: a @ b, n=5)


def test_lifting_gives_a_scaled_sum_the_fast_contraction():
    def function(a, b):
        return primitive("tanh", (primitive("abs", a) * b * 0.5).sum([1]))

    ws = build(function, a=[40, 19, 1], b=[19, 37])
    for step in (FuseElementwise("abs", "mul"), Everywhere(FuseElementwise), Everywhere(FuseEpilogue)):
        ws.apply(step)
    assert not products(only_node(ws).kernel)
    ws.apply(Everywhere(LiftEinsum))
    assert labels(ws) == ["factor", "matmul", "epilogue"]
    assert_computes(ws, lambda a, b: np.tanh(np.abs(a[..., 0]) @ b / 2))


@pytest.mark.parametrize("token", [0, -1])
def test_a_classifier_that_reads_one_token_skips_the_rest_of_its_last_layer(token):
    whole = wb.example("encoder", machine=MACHINE)
    expected = whole.compile("reference")(TOKENS)["output"][:, token]
    graph = Draft(whole.graph, whole.setting)
    graph.outputs[:] = [graph.tensor("output").apply(Gather(1), Tensor.constant(graph, token)).name]
    ws = wb.Workspace(graph.finish(), machine=MACHINE)
    ws.optimize()
    # Of the last layer's products, only the keys and the values are left, which are a sixth of them.
    assert ws.cost().flops < 0.6 * whole.cost().flops
    assert_same(ws.compile()(TOKENS), {"gather": expected}, atol=1e-4)


def test_strided_slices_of_a_softmax():
    ws = build(lambda x: (x * 2.0).apply(Softmax((1,))).slice({0: (1, None, 3), 1: (2, 5, 1)}), x=[20, 9])
    ws.apply(ComputeUsedSlices("softmax"))
    assert [ws.graph.type(node.outputs[0]).shape for node in ws.graph.nodes.values()] == [(7, 9), (7, 3), (7, 3)]
    assert_refuses(ws, ComputeUsedSlices("softmax"), "all of the result")
    assert_computes(ws, lambda x: (np.exp(2 * x) / np.exp(2 * x).sum(1, keepdims=True))[1::3, 2:5])


def test_optimize_does_not_reorder_for_the_typical_batch_at_a_small_batchs_expense():
    ws = build(lambda x, a, b: x @ a @ b, x=["n", 200], a=[200, 200], b=[200, 200], sizes={"n": 1200})
    assert_refuses(ws, Everywhere(ReorderEinsum), "nothing to do")
    assert ws.apply(ReorderEinsum("matmul_1")).after.flops == 2 * 200 * 200 * 1400
