"""The network simulator.

Links are directed, so full duplex. The messages of one step that cross a link share its bandwidth. A message pays the
latency of every link on its route and waits for the busiest of them. It starts once both its ranks are free.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from types import UnionType
from typing import Self

import numpy as np

from workbench.analysis.machine import Machine
from workbench.analysis.network.collectives import CollectiveSchedule, Messages
from workbench.errors import InputError

_TOPOLOGIES = ("torus", "mesh", "switch")


@dataclass(frozen=True)
class Link:
    """`latency` in seconds, `bandwidth` in bytes a second each way."""

    latency: float
    bandwidth: float

    def __post_init__(self) -> None:
        are_numbers = isinstance(self.latency, Real) and isinstance(self.bandwidth, Real)
        if not (are_numbers and 0 <= self.latency < math.inf and self.bandwidth > 0):
            raise InputError(f"a link needs a latency of at least 0 and a bandwidth above 0, not {self}")


_PARTS: dict[str, tuple[type | UnionType, str]] = {
    "inside": (Link, "a Link(latency, bandwidth)"),
    "between": (Link, "a Link(latency, bandwidth)"),
    "machine": (Machine | None, "a Machine, such as ws.machine"),
    "memory_bytes": (Real | None, "a number"),
}


@dataclass(frozen=True)
class Cluster:
    """`nodes` = (W, H) in a "torus" or a "mesh", or all on one "switch". Rank `k + c * (x + W * y)` is on node (x, y).

    Without `ranks_per_node` (c), all ranks share one node. Any two ranks of a node have an `inside` link of their own.
    `machine` describes one node, by default as the workspace's machine, and `memory_bytes` is what a rank may use.

    >>> from workbench.analysis.network.collectives import collective
    >>> Cluster(inside=Link(0, 100)).simulate(collective("all-gather", "ring", ranks=4, nbytes=400))
    3.0
    """

    nodes: tuple[int, int] = (1, 1)
    ranks_per_node: int | None = None
    topology: str = "torus"
    inside: Link = Link(1e-5, 8e9)
    between: Link = Link(1.5e-5, 12.5e9)
    machine: Machine | None = None
    memory_bytes: int | None = None

    def __post_init__(self) -> None:
        nodes = tuple(self.nodes) if isinstance(self.nodes, tuple | list) else (self.nodes, 1)
        object.__setattr__(self, "nodes", nodes)
        counts = (*nodes, 1 if self.ranks_per_node is None else self.ranks_per_node)
        if len(nodes) != 2 or not all(isinstance(count, int) and count >= 1 for count in counts):
            raise InputError(f"a cluster needs W x H nodes and at least one rank on each, not {counts}")
        if self.topology not in _TOPOLOGIES:
            raise InputError(f"there is no topology {self.topology!r} (there are {', '.join(_TOPOLOGIES)})")
        for name, (kind, wanted) in _PARTS.items():
            if not isinstance(getattr(self, name), kind):
                raise InputError(f"a cluster's {name} must be {wanted}, not {getattr(self, name)!r}")
        if self.ranks_per_node is None and nodes != (1, 1):
            object.__setattr__(self, "ranks_per_node", 1)

    @classmethod
    def of(cls, given: object) -> Self:
        """The given cluster; for None, ranks on one machine."""
        if not (given is None or isinstance(given, cls)):
            raise InputError(f"cluster must be a workbench.distributed.Cluster, not {given!r}")
        return given or cls()

    def concentration(self, ranks: int) -> int:
        """How many of `ranks` share the first node."""
        if self.ranks_per_node and ranks > (room := self.ranks_per_node * math.prod(self.nodes)):
            raise InputError(f"the cluster has room for {room} ranks, not {ranks}")
        return min(self.ranks_per_node or ranks, ranks)

    def rank_machine(self, ranks: int, machine: Machine) -> Machine:
        """One rank's share of a node. Each rank is taken to have at least one core to itself."""
        node = self.machine or machine
        return node.on_cores(max(1, node.cores // self.concentration(ranks)))

    def _hops(self, start: np.ndarray, end: np.ndarray, extent: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Along one dimension, the shorter way. For each hop: its message, where it starts, and if it goes down."""
        distance = end - start
        if self.topology == "torus":
            distance = (distance + (extent - 1) // 2) % extent - (extent - 1) // 2
        counts = np.abs(distance)
        message = np.repeat(np.arange(len(start)), counts)
        taken = np.arange(len(message)) - np.repeat(np.cumsum(counts) - counts, counts)
        return message, (start[message] + np.sign(distance[message]) * taken) % extent, distance[message] < 0

    def _routes(self, sources: np.ndarray, destinations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Between nodes, along x and then y. For each hop: its message and its link."""
        if self.topology == "switch":
            crossing = np.flatnonzero(sources != destinations)
            return np.tile(crossing, 2), np.concatenate([2 * sources[crossing], 2 * destinations[crossing] + 1])
        width, height = self.nodes
        (from_y, from_x), (to_y, to_x) = np.divmod(sources, width), np.divmod(destinations, width)
        across, x, left = self._hops(from_x, to_x, width)
        along, y, down = self._hops(from_y, to_y, height)
        links = [4 * (x + width * from_y[across]) + left, 4 * (to_x[along] + width * y) + 2 + down]
        return np.concatenate([across, along]), np.concatenate(links)

    def _durations(self, step: Messages, ranks: int) -> np.ndarray:
        sources, destinations = (each // self.concentration(ranks) for each in (step.sources, step.destinations))
        message, link = self._routes(sources, destinations)
        seconds = np.zeros(len(step.sizes))
        np.maximum.at(seconds, message, np.bincount(link, step.sizes[message])[link] / self.between.bandwidth)
        seconds += np.bincount(message, minlength=len(seconds)) * self.between.latency
        inside = sources == destinations
        _, pair = np.unique(step.sources[inside] * ranks + step.destinations[inside], return_inverse=True)
        seconds[inside] = self.inside.latency + np.bincount(pair, step.sizes[inside])[pair] / self.inside.bandwidth
        return seconds

    def advance(self, clocks: np.ndarray, steps: Sequence[Messages]) -> np.ndarray:
        """When each rank has finished these steps, given when each is free to begin."""
        clocks = clocks.astype(float)
        for step in steps:
            ends = np.maximum(clocks[step.sources], clocks[step.destinations]) + self._durations(step, len(clocks))
            np.maximum.at(clocks, step.sources, ends)
            np.maximum.at(clocks, step.destinations, ends)
        return clocks

    def barrier_seconds(self, ranks: int) -> float:
        """As a dissemination barrier takes, once all have arrived."""
        link = self.inside if self.concentration(ranks) == ranks else self.between
        return math.ceil(math.log2(ranks)) * link.latency

    def simulate(self, schedule: CollectiveSchedule) -> float:
        """The seconds until the last rank is done."""
        start = self.barrier_seconds(schedule.ranks) if schedule.algorithm.barrier else 0.0
        return float(self.advance(np.full(schedule.ranks, start), schedule.steps).max())
