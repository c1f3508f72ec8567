import numpy as np
import pytest
from single_node import Fed, fed, node_model

import workbench as wb
from support import MACHINE, normal


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ba,Ab", [(2, 3), (4, 2)]),
        ("...ij, ...jk -> ...ki", [(5, 1, 2, 3), (4, 3, 6)]),
        ("i...i", [(3, 4, 3)]),
        ("ij,jk,kl,l->i", [(2, 3), (3, 4), (4, 5), (5,)]),
        ("a,b,,c->cab", [(2,), (3,), (), (4,)]),
    ],
)
def test_einsum(check, equation, shapes):
    operands = [fed(*shape) for shape in shapes]
    check("Einsum", *operands, equation=equation, expected=[np.einsum(equation, *(each.array for each in operands))])


def test_a_chain_of_products_is_taken_in_the_cheap_order():
    model, _ = node_model("Einsum", fed(100, 100), fed(100, 100), fed(100), equation="ij,jk,k->i")
    assert wb.load(model, machine=MACHINE).cost().flops <= 2 * 2 * 100 * 100


def test_determinant_pivots_and_survives_a_singular_matrix(check):
    matrices = normal(4, 5, 5)
    matrices[0], matrices[1, :, 2], matrices[2, 0, 0] = np.eye(5)[[1, 0, 2, 4, 3]], 0, 0
    check("Det", Fed(matrices), expected=[np.linalg.det(matrices)], deferred=True)


def test_gemm_of_integers(check):
    a, b, c = (fed(*shape, dtype=np.int64, scale=9) for shape in ((3, 4), (4, 5), (5,)))
    check("Gemm", a, b, c, alpha=0.5, beta=2.0, expected=[(0.5 * (a.array @ b.array) + 2 * c.array).astype(np.int64)])


@pytest.mark.parametrize("causal", [0, 1])
def test_attention_with_shared_heads_and_a_cache(check, causal):
    past, mask = (fed(2, 2, 5, 8, seed=1), fed(2, 2, 5, 8, seed=2)), fed(3, 8)
    q, k, v = fed(2, 4, 3, 8), fed(2, 2, 3, 8), fed(2, 2, 3, 8, seed=1)
    check("Attention", q, k, v, mask, *past, is_causal=causal, outputs=3, opset=23)


def test_attention_becomes_one_kernel():
    model, _ = node_model("Attention", *(fed(2, 4, 32, 16, seed=seed) for seed in range(3)), is_causal=1, opset=23)
    ws = wb.load(model, machine=MACHINE)
    ws.optimize("cpu")
    assert not any(ws.graph.type(name).shape == (2, 4, 32, 32) for name in ws.graph.values)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(check, interleaved):
    positions = Fed(np.int64([[0, 4, 2], [8, 1, 1]]))
    how = {"interleaved": interleaved, "rotary_embedding_dim": 4, "num_heads": 2}
    check("RotaryEmbedding", fed(2, 3, 12), normal(9, 2), normal(9, 2, seed=1), positions, opset=23, **how)
