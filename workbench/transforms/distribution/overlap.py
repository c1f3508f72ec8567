"""Letting a rank compute while its halos and looked-up rows are in flight."""

import itertools
from dataclasses import replace

from workbench.ir import Graph, Node
from workbench.ops.communication import Halo, Lookup, Move

ARRIVAL = "/<arrival>"  # ends the name of the node at which a rank waits for what an earlier one asked for


def _can_overlap(node: Node | None) -> bool:
    return node is not None and isinstance(node.op, Halo | Lookup)


def ordered_for_overlap(graph: Graph) -> Graph:
    """Each exchange starts as early as it can, and its readers wait until nothing else is left to do."""
    if not any(map(_can_overlap, graph.nodes.values())):
        return graph
    import networkx  # slow to import

    places = {name: place for place, name in enumerate(graph.nodes)}

    def urgency(name: str) -> tuple[int, int]:
        node = graph[name]
        waits = any(_can_overlap(graph.producer(value)) for value in node.inputs)
        return 2 if waits else 0 if isinstance(node.op, Move | Lookup) else 1, places[name]

    sources = networkx.DiGraph({name: graph.sources(node) for name, node in graph.nodes.items()})
    order = networkx.lexicographical_topological_sort(sources.reverse(), urgency)
    return replace(graph, nodes={name: graph[name] for name in order})


def overlapped(graph: Graph) -> set[str]:
    """The exchanges whose results the next node does not need yet."""
    pairs = itertools.pairwise(graph.nodes.values())
    waiting = (node for node, after in pairs if _can_overlap(node) and node.outputs[0] not in after.inputs)
    return {node.name for node in waiting if graph.readers(node.outputs[0])}
