"""Time, traffic and memory of a distributed graph on a described cluster, with no rank running."""

import math
from collections.abc import Mapping

import numpy as np

from workbench.analysis.cost import Cost
from workbench.analysis.machine import Setting
from workbench.analysis.network.cluster import Cluster
from workbench.analysis.network.collectives import Messages, traffic_matrix
from workbench.analysis.network.costs import Exchange, exchange, shares
from workbench.analysis.network.records import Report, Timeline, Traffic
from workbench.ir import Graph, Node
from workbench.ir.placement import groups
from workbench.ops.communication import Collective, Lookup
from workbench.transforms.distribution.connecting import unmoved
from workbench.transforms.distribution.plan import connected
from workbench.transforms.distribution.ranks import rank_graph, seconds_by_node, tuned


def exchanges(
    graph: Graph, setting: Setting, cluster: Cluster, indices: Mapping[str, np.ndarray] = {}
) -> dict[str, Exchange]:
    """By node. `indices` has the lookups' indices where they are known, by their names before any move."""
    found = {}
    for name, node in graph.nodes.items():
        known = indices.get(unmoved(graph, node.inputs[1])) if isinstance(node.op, Lookup) else None
        if sent := exchange(node, setting, cluster, known):
            found[name] = sent
    return found


def peers_ready(node: Node, pairs: Messages, clocks: np.ndarray) -> np.ndarray:
    """When each rank, and all that it depends on here, have reached the node."""
    ready = clocks.copy()
    if isinstance(node.op, Collective | Lookup):
        members = groups(node.op.grid, node.op.along)
        ready[members] = clocks[members].max(axis=1, keepdims=True)
    else:
        np.maximum.at(ready, pairs.destinations, clocks[pairs.sources])
    return ready


def predict(graph: Graph, setting: Setting, cluster: Cluster, indices: Mapping[str, np.ndarray] = {}) -> Report:
    graph, grid = connected(graph, setting)
    ranks = math.prod(grid)
    own = Setting.of(setting.sizes, cluster.rank_machine(ranks, setting.machine))
    cost = Cost(tuned(rank_graph(graph, setting, grid, 0), own), own)
    seconds = seconds_by_node(graph, {name: each.seconds for name, each in cost.nodes.items()})
    sent = exchanges(graph, setting, cluster, indices)

    starts, ready, ends = np.zeros((3, ranks, len(graph.nodes)))
    clocks = np.zeros(ranks)
    for place, (name, node) in enumerate(graph.nodes.items()):
        starts[:, place] = clocks
        ready[:, place] = clocks = peers_ready(node, sent[name].pairs, clocks) if name in sent else clocks
        parts = shares(node, grid, setting.sizes)
        clocks = clocks + seconds[place] * (parts / parts[0] if parts[0] else 1)
        ends[:, place] = clocks = clocks + sent[name].seconds if name in sent else clocks
    traffic = Traffic(
        traffic_matrix([each.pairs for each in sent.values()], ranks),
        {name: each.bytes for name, each in sent.items()},
        all(each.exact for each in sent.values()),
    )
    timeline = Timeline(tuple(graph.nodes), np.array([name in sent for name in graph.nodes], bool), starts, ready, ends)
    return Report(timeline, traffic, cost.peak_bytes, cost.weight_bytes)
