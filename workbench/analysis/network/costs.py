"""What one node of a distributed graph costs."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from workbench.analysis.machine import Setting
from workbench.analysis.network.cluster import Cluster
from workbench.analysis.network.collectives import Messages, traffic_matrix
from workbench.analysis.network.traffic import collective_steps, lookup_steps, move_steps
from workbench.analysis.sharding import block_placement, splittable_axes
from workbench.ir import Node, Sizes
from workbench.ir.placement import Grid
from workbench.ops.communication import Collective, Lookup, Move, Sharded


@dataclass(frozen=True)
class Exchange:
    """One communication: the bytes of each pair of ranks, and the seconds of each rank once its peers are there."""

    pairs: Messages
    seconds: np.ndarray
    exact: bool

    @property
    def bytes(self) -> int:
        return int(self.pairs.sizes.sum())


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


def exchange(node: Node, setting: Setting, cluster: Cluster, indices: np.ndarray | None = None) -> Exchange | None:
    """None for a node that sends nothing. `indices` are those of a lookup."""
    if isinstance(op := node.op, Lookup):
        steps = lookup_steps(op, node.kernel.inputs[1].rank, setting.sizes, indices)
        return _exchange(steps, math.prod(op.grid), cluster, exact=indices is not None)
    return _static_exchange(op, setting, cluster) if isinstance(op, Move | Collective) else None


def shares(node: Node, grid: Grid, sizes: Sizes) -> np.ndarray:
    """Each rank's part of a node's work. The first has the largest."""
    parts = np.ones(math.prod(grid))
    for along, split in enumerate(node.op.splits if isinstance(node.op, Sharded) else ()):
        if split and (axis := splittable_axes(node.kernel).get(split.axis)):
            starts, stops = block_placement(grid, along, split).boxes((axis.extent,), sizes)
            parts *= (stops - starts)[:, 0] / max(stops.max(), 1)
    return parts


def on_ranks(node: Node, setting: Setting, seconds: float) -> dict[str, Any]:
    """The fields of a node's cost that change when ranks on this machine run it, given its time in one process."""
    if isinstance(node.op, Sharded):
        own = Cluster().rank_machine(math.prod(node.op.grid), setting.machine)
        share = float(shares(node, node.op.grid, setting.sizes)[0])
        return {"seconds": seconds * share * setting.machine.cores / own.cores}
    if not node.kernel.is_opaque or (sent := exchange(node, setting, Cluster())) is None:
        return {}
    return {
        "operand_bytes": (*[0] * len(node.inputs), sent.bytes),
        "exact": sent.exact,
        "seconds": seconds + float(sent.seconds.max()),
        "bytes_formula": sent.bytes,
        "formula_exact": False,
    }
