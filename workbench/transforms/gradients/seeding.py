"""Letting the caller choose the random numbers, so that each training step has its own dropout mask."""

import numpy as np

from workbench.errors import NotApplicable
from workbench.ir import Graph, GraphBuilder, Node, Stored
from workbench.ir.regions import DriverOperator
from workbench.ir.types import INT64
from workbench.ops import Random

SEED = "random_seed"


def _draws(node: Node) -> bool:
    bodies = node.op.subgraphs.values() if isinstance(node.op, DriverOperator) else ()
    return isinstance(node.op, Random) or any(map(repeats_its_numbers, bodies))


def repeats_its_numbers(graph: Graph) -> bool:
    """Whether it draws the same random numbers on every run."""
    return SEED not in graph.defaults and any(map(_draws, graph.nodes.values()))


def with_seed(graph: Graph) -> Graph:
    """The graph, with the parameter `random_seed` if it draws any random numbers."""
    if not repeats_its_numbers(graph):
        return graph
    builder, default = GraphBuilder(graph), Stored(np.zeros((), INT64))
    if SEED in graph.values:
        raise NotApplicable(f"the name {SEED!r} is needed for the seed of the graph's random numbers")
    builder.add_input(SEED, default.type, default)
    for node in filter(_draws, graph.nodes.values()):
        if not isinstance(node.op, Random):
            raise NotApplicable(f"{node.name} draws random numbers in its body, which would be the same in every step")
        builder.replace(node, node.op, [SEED], label=node.label)
    return builder.finish()
