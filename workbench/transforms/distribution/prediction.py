"""Time, traffic and memory of a distributed graph on a described cluster, with no rank running."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from workbench.analysis.cost import Cost
from workbench.analysis.machine import Setting
from workbench.analysis.network.cluster import Cluster
from workbench.analysis.network.collectives import Messages, traffic_matrix
from workbench.analysis.network.records import Report, Timeline, Traffic
from workbench.analysis.network.traffic import collective_steps, lookup_steps, move_steps
from workbench.analysis.sharding import splittable_axes
from workbench.ir import Graph, Node, Sizes
from workbench.ir.placement import Grid, groups
from workbench.ops.communication import Collective, Communication, Lookup, Move, Sharded
from workbench.transforms.distribution.plan import connected
from workbench.transforms.distribution.ranks import block_placement, rank_graph, seconds_by_node, tuned


@dataclass(frozen=True)
class Exchange:
    """One communication: the bytes of each pair of ranks, and the seconds of each rank once its peers are there."""

    pairs: Messages
    seconds: np.ndarray
    exact: bool


def _exchange(steps: list[Messages], ranks: int, cluster: Cluster, start: float = 0, *, exact: bool) -> Exchange:
    return Exchange(
        Messages.of_matrix(traffic_matrix(steps, ranks)), cluster.advance(np.full(ranks, start), steps), exact
    )


@lru_cache(maxsize=256)
def _static_exchange(op: Move | Collective, setting: Setting, cluster: Cluster) -> Exchange:
    ranks = math.prod(op.grid)
    if isinstance(op, Move):
        return _exchange(move_steps(op, setting.sizes), ranks, cluster, exact=True)
    start = cluster.barrier_seconds(op.grid[op.along]) * op.algorithm.barrier
    return _exchange(collective_steps(op, setting.sizes), ranks, cluster, start, exact=op.algorithm.kind != "native")


def lookup_indices(graph: Graph, node: Node) -> str:
    """The value that holds all of a lookup's indices, before they were moved."""
    value = node.inputs[1]
    while (source := graph.producer(value)) and isinstance(source.op, Communication):
        value = source.inputs[0]
    return value


def exchanges(
    graph: Graph, setting: Setting, cluster: Cluster, indices: Mapping[str, np.ndarray] = {}
) -> dict[str, Exchange]:
    """By node. `indices` has the arrays that `lookup_indices` names, where they are known."""
    found = {}
    for name, node in graph.nodes.items():
        if isinstance(op := node.op, Move | Collective):
            found[name] = _static_exchange(op, setting, cluster)
        elif isinstance(op, Lookup):
            known = indices.get(lookup_indices(graph, node))
            steps = lookup_steps(op, graph.type(node.inputs[1]).rank, setting.sizes, known)
            found[name] = _exchange(steps, math.prod(op.grid), cluster, exact=known is not None)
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


def _shares(node: Node, grid: Grid, sizes: Sizes) -> np.ndarray:
    """Each rank's work, relative to that of the first, which has the most."""
    shares = np.ones(math.prod(grid))
    for along, split in enumerate(node.op.splits if isinstance(node.op, Sharded) else ()):
        if split:
            extent = splittable_axes(node.kernel)[split.axis].extent
            starts, stops = block_placement(grid, along, split).boxes((extent,), sizes)
            shares *= (stops - starts)[:, 0] / max(stops[0, 0], 1)
    return shares


def predict(graph: Graph, setting: Setting, cluster: Cluster, indices: Mapping[str, np.ndarray] = {}) -> Report:
    graph, grid = connected(graph, setting)
    ranks = math.prod(grid)
    own = Setting.of(setting.sizes, cluster.rank_machine(ranks, setting.machine))
    cost = Cost(tuned(rank_graph(graph, grid, 0), own), own)
    seconds = seconds_by_node(graph, {name: each.seconds for name, each in cost.nodes.items()})
    sent = exchanges(graph, setting, cluster, indices)

    starts, ready, ends = np.zeros((3, ranks, len(graph.nodes)))
    clocks = np.zeros(ranks)
    for place, (name, node) in enumerate(graph.nodes.items()):
        starts[:, place] = clocks
        ready[:, place] = clocks = peers_ready(node, sent[name].pairs, clocks) if name in sent else clocks
        clocks = clocks + seconds[place] * _shares(node, grid, setting.sizes)
        ends[:, place] = clocks = clocks + sent[name].seconds if name in sent else clocks
    traffic = Traffic(
        traffic_matrix([each.pairs for each in sent.values()], ranks),
        {name: int(each.pairs.sizes.sum()) for name, each in sent.items()},
        all(each.exact for each in sent.values()),
    )
    timeline = Timeline(tuple(graph.nodes), np.array([name in sent for name in graph.nodes], bool), starts, ready, ends)
    return Report(timeline, traffic, cost.peak_bytes, cost.weight_bytes)
