import numpy as np
import pytest

import workbench as wb
from support import MACHINE, assert_same, build, normal
from workbench.ops import Iota, Tensor, primitive
from workbench.ops.control import computed_extents
from workbench.transforms import ChangeLayout

W = normal(6, 4)


def chain():
    return build(lambda x, w: primitive("exp", (primitive("tanh", x) @ w).reshape([-1]) * 2.0), x=["n", 6], w=W)


def test_a_cutout_has_the_real_inputs(tmp_path):
    ws, x = chain(), normal(3, 6)
    cutout = ws.cutout("matmul", {"x": x})
    assert (list(cutout.graph.nodes), cutout.sizes, cutout.machine) == (["matmul"], {"n": 3}, ws.machine)
    assert_same(cutout.inputs, {"tanh": np.tanh(x)})
    assert_same(cutout.compile()(cutout.inputs), {"matmul": np.tanh(x) @ W})
    assert cutout.compile()({"tanh": normal(9, 6)})["matmul"].shape == (9, 4)
    cutout.optimize()
    assert cutout.verify() and cutout.profile(runs=1, threads=1).cost.sizes == {"n": 3}
    cutout.save(tmp_path / "bug.wbench")
    assert_same(wb.Workspace.open(tmp_path / "bug.wbench").example_inputs(), cutout.inputs)


def test_nodes_need_not_be_neighbours_nor_their_sizes_whole_extents():
    ws, x = chain(), normal(3, 6)
    alone = ws.cutout(ws.graph["exp"], {"x": x}, "reference")
    assert_same(alone.compile()(alone.inputs), expected := ws.compile("reference")({"x": x}))
    apart = ws.cutout(["exp", "tanh"], {"x": x}, "reference")
    assert_same(apart.compile("reference")(apart.inputs), {"tanh": np.tanh(x), **expected})


def test_layouts_at_the_edge_are_kept():
    ws, x = chain(), normal(3, 6)
    for value in ("tanh", "matmul"):
        ws.apply(ChangeLayout(value, (1, 0)))
    cutout = ws.cutout("matmul", {"x": x})
    assert cutout.graph.layouts(cutout.graph["matmul"]) == ws.graph.layouts(ws.graph["matmul"])
    assert_same(cutout.compile()(cutout.inputs), {"matmul": np.tanh(x) @ W})


def test_a_layer_of_an_optimised_model():
    ws = wb.example("encoder", sizes={"sequence_length": 5}, machine=MACHINE)
    ws.optimize()
    cutout = ws.cutout("layer.1", target="reference")
    assert [name for name in ws.graph.nodes if name.startswith("layer.1/")] == [
        name for name in cutout.graph.nodes if not name.endswith("/reorder")
    ]
    assert_same(cutout.compile("reference")(cutout.inputs), ws.compile("reference")(ws.example_inputs()))


def test_computed_sizes_come_along():
    ws = build(lambda count: Tensor.of(count.graph, Iota(*computed_extents(count))) * 2, count=(np.int64, [1]))
    for nodes in (["iota", "mul"], ["mul"], list(ws.graph.nodes)):
        cutout = ws.cutout(nodes, {"count": [3]}, "reference")
        assert cutout.compile("reference")(cutout.inputs)["y"].tolist() == [0, 2, 4]


def test_wrong_names_are_refused():
    for nodes, message in [("matmull", "did you mean 'matmul'"), ([], "at least one"), (3, "no node or layer '3'")]:
        with pytest.raises(wb.WorkbenchError, match=message):
            chain().cutout(nodes)
