"""Choosing among the ready distributions by predicted time and memory."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from workbench.analysis.machine import Setting
from workbench.analysis.network.cluster import Cluster
from workbench.analysis.network.records import Report
from workbench.errors import InputError, NotApplicable
from workbench.ir import Graph
from workbench.ir.placement import Algorithm, as_grid
from workbench.transforms.base import Draft, Keeps, Transform
from workbench.transforms.distribution.connecting import grid_of
from workbench.transforms.distribution.distribute import LowerCollective
from workbench.transforms.distribution.plan import check_grid, undistribute
from workbench.transforms.distribution.prediction import predict
from workbench.transforms.distribution.recipes import ByBatch, ShardEmbedding, Spatial, TensorParallel
from workbench.units import format_bytes

_MOST_FACTORINGS = 3
_ABOUT_AS_FAST, _CLEARLY_LESS = 1.02, 0.7


@dataclass(frozen=True)
class Candidate:
    steps: tuple[Transform, ...]
    title: str
    report: Report


def _ways(graph: Graph, ranks: int) -> Iterator[tuple[Transform, ...]]:
    line = (ranks,)
    yield from [(ByBatch(line),), (TensorParallel(line),), (ShardEmbedding(line),)]
    most_dimensions = max((graph.type(name).rank for name in graph.inputs if name not in graph.defaults), default=0)
    yield from [(Spatial(line, 0, dimension),) for dimension in range(1 - most_dimensions, 0)]
    factors = [first for first in range(2, ranks) if ranks % first == 0]
    for first in sorted(factors, key=lambda first: abs(math.log(first * first / ranks)))[:_MOST_FACTORINGS]:
        grid = first, ranks // first
        yield ByBatch(grid), TensorParallel(grid, 1)
        yield Spatial(grid), Spatial(grid, 1, -1)


def candidates(graph: Graph, setting: Setting, ranks: int, cluster: Cluster) -> list[Candidate]:
    """Every way that applies, the fastest first."""

    def attempt(steps: tuple[Transform, ...]) -> list[Candidate]:
        undistribute(draft := Draft(graph, setting))
        titles = []
        with suppress(NotApplicable):
            for step in steps:
                if isinstance(step, LowerCollective):
                    step.check(draft)
                titles.append(step.describe(draft))
                step.rewrite(draft)
            return [Candidate(steps, "; ".join(titles), predict(draft.finish(), setting, cluster))]
        return []

    found = [each for steps in _ways(graph, ranks) for each in attempt(steps)]
    if found and cluster.topology != "switch" and math.prod(cluster.nodes) > 1:
        fastest = min(found, key=lambda each: each.report.seconds)
        shape = (*cluster.nodes, cluster.concentration(ranks))
        for algorithm in (
            Algorithm("two-way ring"),
            *(Algorithm(cluster.topology, shape, integrated=i) for i in (False, True)),
        ):
            found += attempt((*fastest.steps, LowerCollective(algorithm)))
    return sorted(found, key=lambda each: each.report.seconds)


def best(graph: Graph, setting: Setting, ranks: int, cluster: Cluster) -> Candidate:
    """The fastest that fits a rank's memory. Of several that are about as fast, the one that needs clearly less."""
    if not (found := candidates(graph, setting, ranks, cluster)):
        raise NotApplicable("no ready distribution finds anything to split in this graph; try Distribute on a node")
    if not (fitting := [each for each in found if each.report.peak_bytes <= (cluster.memory_bytes or math.inf)]):
        least = min(found, key=lambda each: each.report.peak_bytes)
        raise NotApplicable(
            f"no distribution fits {format_bytes(cluster.memory_bytes or 0)} a rank; "
            f"the least, {least.title}, needs {format_bytes(least.report.peak_bytes)}"
        )
    fastest = fitting[0].report
    close = (each for each in fitting if each.report.seconds <= fastest.seconds * _ABOUT_AS_FAST)
    return next((each for each in close if each.report.peak_bytes < fastest.peak_bytes * _CLEARLY_LESS), fitting[0])


# A step is checked, described and applied on one draft, and should search once.
_searched: WeakKeyDictionary[Draft, dict[Transform, Candidate]] = WeakKeyDictionary()


@dataclass(frozen=True)
class ChooseDistribution(Transform):
    """Distribute the graph afresh, in the ready way that is predicted to be fastest among those that fit in memory."""

    ranks: int
    cluster: Cluster | None = None

    keeps = Keeps.ROUNDING
    suggested = False

    def __post_init__(self) -> None:
        if not isinstance(self.ranks, int) or as_grid(self.ranks) != (self.ranks,):
            raise InputError(f"distributing needs a number of ranks, as in ranks=4, not {self.ranks!r}")
        Cluster.of(self.cluster)

    def _best(self, graph: Draft) -> Candidate:
        found = _searched.setdefault(graph, {})
        if self not in found:
            found[self] = best(graph.finish(), graph.setting, self.ranks, Cluster.of(self.cluster))
        return found[self]

    def describe(self, graph: Draft) -> str:
        return self._best(graph).title

    def check(self, graph: Draft) -> None:
        check_grid(graph, grid_of(graph) or (self.ranks,))
        self._best(graph)

    def rewrite(self, graph: Draft) -> None:
        steps = self._best(graph).steps
        undistribute(graph)
        for step in steps:
            step.rewrite(graph)
