from xml.etree import ElementTree

import networkx
import numpy as np
import pygraphviz

import workbench as wb
from support import MACHINE, build, normal
from workbench.ir import GraphBuilder, Origin
from workbench.ir.networks import to_dot, to_networkx
from workbench.ops import Copy, Iota, Tensor
from workbench.ops.control import computed_extents


def test_networkx_has_an_edge_for_each_operand():
    network = to_networkx(build(lambda x, w: x @ x @ w, x=["n", "n"], w=normal(4, 2), sizes={"n": 4}).graph)
    assert sorted(network.edges(keys=True, data="value")) == [
        ("constant:w", "matmul_1", 1, "w"),
        ("input:x", "matmul", 0, "x"),
        ("input:x", "matmul", 1, "x"),
        ("matmul", "matmul_1", 0, "matmul"),
        ("matmul_1", "output:y", 0, "y"),
    ]
    assert str(network.edges["matmul_1", "output:y", 0]["type"]) == "f32[n, 2]"


def test_a_computed_size_is_a_dependency():
    graph = build(lambda count: Tensor.of(count.graph, Iota(*computed_extents(count))), count=(np.int64, [1])).graph
    assert networkx.has_path(to_networkx(graph), "input:count", "output:y")
    assert "dashed" in to_dot(graph)


def test_graphviz_reads_the_layers():
    graph = wb.example("encoder", machine=MACHINE).graph
    parsed, network = pygraphviz.AGraph(to_dot(graph)), to_networkx(graph)
    assert (parsed.number_of_nodes(), parsed.number_of_edges()) == (len(network), network.number_of_edges())
    assert sorted(each.graph_attr["label"] for each in parsed.subgraphs()) == ["embeddings", "layer.0", "layer.1"]


def test_odd_names_stay_text():
    odd, builder = 'a"];x -> y \\N &lt; <b>\\', GraphBuilder()
    Tensor.input(builder, odd, np.float32, [2])
    builder.outputs += builder.add(Copy(), [odd], ["y"], name=f"input:{odd}", origins=(Origin("", "", (odd,)),)).outputs
    graph = builder.finish()
    assert len(to_networkx(graph)) == 3
    picture = ElementTree.fromstring(pygraphviz.AGraph(to_dot(graph)).draw(format="svg", prog="dot"))
    assert [text.text for text in picture.findall(".//{*}text")].count(odd) == 2
