"""Time, traffic and memory of a distributed graph on a described cluster, with no rank running."""

import itertools
import math
from collections.abc import Mapping

import numpy as np

from workbench.analysis.cost import Cost
from workbench.analysis.machine import Gpu, Setting
from workbench.analysis.network.cluster import Cluster
from workbench.analysis.network.collectives import Messages, traffic_matrix
from workbench.analysis.network.costs import Exchange, exchange, shares
from workbench.analysis.network.records import Report, Timeline, Traffic
from workbench.ir import Graph, Node
from workbench.ir.placement import groups
from workbench.ops.communication import Collective, Lookup, OnRank, Patch
from workbench.transforms.distribution.connecting import unmoved
from workbench.transforms.distribution.overlap import ARRIVAL
from workbench.transforms.distribution.plan import connected
from workbench.transforms.distribution.ranks import rank_graph, seconds_by_node, tuned

_SMALL_STEP_SECONDS = 1e-5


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


def _copies_little(node: Node) -> bool:
    """The cost model takes what the driver runs to copy all of its operands."""
    op = node.op
    return isinstance(op, Patch) or (isinstance(op, OnRank) and (not op.starts or op.unread != (0, 0)))


def _seconds_in_flight(local: Graph, seconds: Mapping[str, float]) -> dict[str, float]:
    """For each exchange of a rank's graph, how long the rank computes between its start and its arrival."""
    work = (0 if node.kernel.is_opaque else seconds[name] for name, node in local.nodes.items())
    done = dict(zip(local.nodes, itertools.accumulate(work), strict=True))
    return {name: done[name + ARRIVAL] - done[name] for name in done if name + ARRIVAL in done}


def predict(graph: Graph, setting: Setting, cluster: Cluster, indices: Mapping[str, np.ndarray] = {}) -> Report:
    graph, grid = connected(graph, setting)
    ranks = math.prod(grid)
    own = Setting.of(setting.sizes, cluster.rank_machine(ranks, setting.machine))
    backend = "gpu" if isinstance(own.machine, Gpu) else "cpu"
    cost = Cost(tuned(rank_graph(graph, setting, grid, 0), own, backend), own)
    on_rank = {
        name: _SMALL_STEP_SECONDS if _copies_little(cost.graph[name]) else each.seconds
        for name, each in cost.nodes.items()
    }
    seconds, hidden = seconds_by_node(graph, on_rank), _seconds_in_flight(cost.graph, on_rank)
    sent = exchanges(graph, setting, cluster, indices)

    starts, ready, ends = np.zeros((3, ranks, len(graph.nodes)))
    clocks = np.zeros(ranks)
    for place, (name, node) in enumerate(graph.nodes.items()):
        starts[:, place] = clocks
        if name in sent:
            # Only what outlasts the work that a rank does meanwhile holds it up.
            met = peers_ready(node, sent[name].pairs, clocks) - hidden.get(name, 0)
            ready[:, place], clocks = np.maximum(clocks, met), np.maximum(clocks, met + sent[name].seconds)
        else:
            ready[:, place] = clocks
        parts = shares(node, grid, setting.sizes)
        ends[:, place] = clocks = clocks + seconds[place] * (parts / parts[0] if parts[0] else 1)
    traffic = Traffic(
        traffic_matrix([each.pairs for each in sent.values()], ranks),
        {name: each.bytes for name, each in sent.items()},
        all(each.exact for each in sent.values()),
    )
    timeline = Timeline(tuple(graph.nodes), np.array([name in sent for name in graph.nodes], bool), starts, ready, ends)
    return Report(timeline, traffic, cost.peak_bytes, cost.weight_bytes)
