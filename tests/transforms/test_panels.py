import pytest

import workbench as wb
from support import assert_same, build, labels, normal
from workbench.ops import Gelu
from workbench.transforms import Draft, PackWeights
from workbench.transforms.panels import PackInKernel


def linear(x, w, bias):
    return (x @ w.T + bias).apply(Gelu())


def proposals(ws):
    return list(PackInKernel.matches(Draft(ws.graph, ws.setting)))


def test_the_packing_step_goes_and_the_numbers_stay():
    ws = build(linear, x=["batch", "rows", 24], w=[530, 24], bias=[530], sizes={"batch": 4, "rows": 40})
    ws.optimize("reference")
    (name,) = ws.graph.nodes
    ws.apply(PackWeights(name))
    diff = ws.apply(*proposals(ws))
    assert "pack" not in labels(ws) and diff.bytes_saved == 2 * 530 * 24 * 4
    program = ws.compile("cpu", threads=1)
    for batch, rows in [(4, 40), (1, 1), (3, 7)]:
        feed = {"x": normal(batch, rows, 24), "w": normal(530, 24), "bias": normal(530)}
        expected = build(linear, x=[batch, rows, 24], w=[530, 24], bias=[530]).compile("reference")(feed)
        assert_same(program(feed), expected)


@pytest.mark.parametrize(
    "operands",
    [{"x": [160, 24], "w": normal(530, 24)}, {"x": [40, 24], "w": [530, 24]}, {"x": [160, 24], "w": [64, 24]}],
    ids=["a constant", "few rows", "few panels"],
)
def test_is_not_proposed_for(operands):
    ws = build(lambda x, w: x @ w.T, **operands)
    ws.optimize("reference")
    ws.apply(PackWeights(*ws.graph.nodes))
    assert not proposals(ws)


def test_refuses_what_is_no_product():
    with pytest.raises(wb.WorkbenchError, match="not one product"):
        build(lambda x: x + x, x=[4]).apply(PackInKernel("add"))
