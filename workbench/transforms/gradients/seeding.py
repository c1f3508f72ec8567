"""Letting the caller choose the random numbers, so that each training step has its own dropout mask."""

from dataclasses import dataclass, replace

import numpy as np

from workbench.ir import Buffer, Graph, GraphBuilder, Scalar, Stored
from workbench.ir.types import INT64
from workbench.ops import Random

SEED = "random_seed"

_OFFSET = Buffer("in0", INT64, ())


@dataclass(frozen=True)
class _Shifted(Random):
    """Further along the same stream of numbers."""

    def uniform(self, counter: Scalar) -> Scalar:
        return super().uniform(counter + _OFFSET[()])


def is_random(graph: Graph) -> bool:
    return any(isinstance(node.op, Random) for node in graph.nodes.values())


def with_seed(graph: Graph) -> Graph:
    """The graph, with the parameter `random_seed` if it draws any random numbers."""
    if not is_random(graph):
        return graph
    builder = GraphBuilder(graph)
    default = Stored(np.zeros((), INT64))
    builder.add_input(SEED, default.type, default)
    for node in graph.nodes.values():
        if isinstance(node.op, Random):
            kernel = replace(_Shifted(**vars(node.op)).define(), inputs=(_OFFSET,))
            builder.replace(node, kernel, [SEED], label=node.label)
    return builder.finish()
