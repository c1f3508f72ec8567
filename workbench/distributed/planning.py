"""Questions about a distributed version that need no ranks."""

from collections.abc import Callable, Iterable
from typing import Protocol

from workbench.analysis.machine import Setting
from workbench.analysis.network.cluster import Cluster
from workbench.analysis.network.collectives import CollectiveSchedule
from workbench.analysis.network.records import Holdings, Report, Scaling
from workbench.analysis.network.traffic import group_schedule
from workbench.backends.program import Arrays, Feed, find_sizes, take_inputs
from workbench.backends.reference import ReferenceProgram
from workbench.errors import InputError
from workbench.ir import Graph, GraphBuilder
from workbench.ir.graph import close_match
from workbench.ir.placement import groups
from workbench.ops.communication import Collective, Lookup
from workbench.transforms import Transform
from workbench.transforms.distribution import ChooseDistribution, prediction
from workbench.transforms.distribution.connecting import node_sharding, placements, unmoved
from workbench.transforms.distribution.plan import connected, undistributed


class Workspace(Protocol):
    @property
    def graph(self) -> Graph: ...

    @property
    def setting(self) -> Setting: ...


def looked_up(graph: Graph, inputs: Arrays) -> Arrays:
    """The indices of every sharded lookup, computed from the inputs by as little of the graph as they need."""
    names = [unmoved(graph, node.inputs[1]) for node in graph.nodes.values() if isinstance(node.op, Lookup)]
    if not names:
        return {}
    builder = GraphBuilder(graph)
    builder.outputs = list(dict.fromkeys(names))
    builder.prune(graph.outputs)
    return ReferenceProgram(builder.finish()).run(inputs)


def predict(ws: Workspace, cluster: Cluster | None = None, feed: Feed | None = None) -> Report:
    """Time, traffic and memory at the typical sizes, or on a `feed`, which also makes a lookup's bytes exact."""
    graph, setting, indices = ws.graph, ws.setting, {}
    if feed is not None:
        inputs = take_inputs(graph, feed)
        setting = Setting.of({**setting.sizes, **find_sizes(graph, inputs)}, setting.machine)
        indices = looked_up(graph, inputs)
    return prediction.predict(graph, setting, Cluster.of(cluster), indices)


def scaling(
    ws: Workspace, ranks: Iterable[int], cluster: Cluster | None = None, how: Callable[[int], Transform] | None = None
) -> Scaling:
    """Predictions for several numbers of ranks. `how`, such as `ByBatch`, distributes; by default the best way does."""
    if not isinstance(ranks, Iterable):
        raise InputError(f"ranks must be the numbers of ranks to compare, such as [2, 4, 8], not {ranks!r}")
    whole, titles, reports = undistributed(ws.graph, ws.setting), {}, {}
    for count in ranks:
        graph, titles[count] = (how(count) if how else ChooseDistribution(count, cluster)).attempt(whole, ws.setting)
        reports[count] = prediction.predict(graph, ws.setting, Cluster.of(cluster))
    return Scaling(titles, reports)


def schedule_of(ws: Workspace, node: str) -> CollectiveSchedule:
    """What a lowered collective node runs at the typical sizes, in the first of its groups of ranks."""
    if not isinstance(op := ws.graph[node].op, Collective) or op.algorithm.kind == "native":
        raise InputError(f"{node} is not a collective that LowerCollective has given a schedule")
    return group_schedule(op, ws.setting.sizes, groups(op.grid, op.along)[0])


def holdings(ws: Workspace, value: str) -> Holdings:
    """Who holds which block of a value, of a weight as its first reader needs it, or of a node's first result."""
    graph, grid = connected(ws.graph, ws.setting)
    if value not in graph.values and value in graph.nodes:
        value = graph[value].outputs[0]
    held = placements(graph, grid)
    for node in graph.nodes.values():
        held = dict(zip(node.inputs, node_sharding(node, grid).needs, strict=True)) | held
    if value not in held:
        raise InputError(f"there is no value or node {value!r}{close_match(value, [*held, *graph.nodes])}")
    found = graph.type(value)
    return Holdings(value, found, held[value], *held[value].boxes(found.shape, ws.setting.sizes))
