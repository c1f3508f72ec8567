import numpy as np

import workbench as wb
from support import MACHINE, build
from workbench.analysis.layers import MOST_MEMBERS, layers_of, scope_of
from workbench.ops import primitive
from workbench.transforms import FuseEpilogue


def repeats_in(ws):
    return [(layer.title, len(layer.members)) for layer in layers_of(ws.graph).walk() if layer.repeats]


def assert_is_a_drawable_partition(ws):
    root = layers_of(ws.graph)
    assert sorted(node.name for node in root.nodes) == sorted(ws.graph.nodes)
    assert all(layer.repeats or len(layer.members) <= MOST_MEMBERS for layer in root.walk())
    paths = [layer.path for layer in root.walk()]
    assert len(set(paths)) == len(paths)


def test_numbered_layers_are_repeats_before_and_after_optimising():
    ws = wb.example("encoder", machine=MACHINE)
    for _ in range(2):
        assert repeats_in(ws) == [("layer", 2)]
        assert_is_a_drawable_partition(ws)
        ws.optimize()


def test_a_layer_that_was_changed_much_is_no_longer_a_repeat():
    ws = wb.example("convnet", machine=MACHINE)
    assert repeats_in(ws) == [("block", 2)]
    ws.apply(FuseEpilogue("block.1/second/Conv", "block.1/second/BatchNorm"))
    assert repeats_in(ws) == []


def test_a_fused_node_stays_in_the_layer_that_it_is_named_after():
    ws = wb.example("encoder", machine=MACHINE)
    ws.optimize()
    node = ws.graph["layer.1/attention/output/MatMul"]
    assert len({origin.scope for origin in node.origins}) > 1
    assert scope_of(node) == ("layer.1", "attention", "output")


def test_repeats_are_found_without_scopes():
    def chain(x):
        x = primitive("sqrt", x)
        for _ in range(40):
            x = primitive("tanh", x * x + x)
        return x.mean([0])

    ws = build(chain, x=[4, 8])
    assert repeats_in(ws) == [("block", 40)]
    assert_is_a_drawable_partition(ws)


def test_a_graph_without_scopes_or_repeats_is_cut_where_little_crosses():
    def tangle(x):
        rng = np.random.default_rng(0)
        for _ in range(150):
            left, right = (primitive(str(rng.choice(["exp", "tanh", "sqrt", "erf"])), x) for _ in range(2))
            x = left * right if rng.random() < 0.5 else left + right
        return x

    ws = build(tangle, x=[8])
    assert_is_a_drawable_partition(ws)
    for part in layers_of(ws.graph).layers:
        made = {value for node in part.nodes for value in node.outputs}
        assert len({value for node in part.nodes for value in node.inputs} - made) == 1
