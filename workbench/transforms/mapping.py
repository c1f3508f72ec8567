"""Fixing how a kernel maps to a GPU's blocks and threads."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from workbench.analysis.gpu.planner import candidates
from workbench.analysis.gpu.resources import mapping_fault
from workbench.analysis.machine import Gpu
from workbench.errors import NotApplicable
from workbench.ir import Node, Teams, Tiles
from workbench.transforms.base import Draft, Keeps, Transform

_OFFERED = 4


@dataclass(frozen=True)
class MapThreads(Transform):
    """Give a kernel its blocks and threads on a GPU: `Teams` for any kernel, or `Tiles` for the tensor cores.

    A kernel without a mapping gets the planner's at compile time. Setting it puts it in the graph, to read and change.
    """

    node: str
    mapping: Teams | Tiles

    keeps = Keeps.ROUNDING
    suggested = False

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        if node.kernel.is_opaque or not isinstance(graph.machine, Gpu):
            return []
        return [cls(node.name, each) for each in candidates(node.kernel, graph.layouts(node), graph.setting)[:_OFFERED]]

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [] if node.kernel.mapping else list(cls.candidates(graph, node))[:1]

    def describe(self, graph: Draft) -> str:
        return f"{super().describe(graph)}, {self.mapping.summary}"

    def check(self, graph: Draft) -> None:
        node = graph.computed(self.node)
        if not isinstance(graph.machine, Gpu):
            raise NotApplicable('the estimates are for a CPU; call optimize("gpu") first, or load with machine="h100"')
        if not isinstance(self.mapping, Teams | Tiles):
            raise NotApplicable(f"a mapping is Teams(...) or Tiles(...), not {self.mapping!r}")
        if why := self.mapping.fault or mapping_fault(node.kernel, graph.layouts(node), self.mapping, graph.machine):
            raise NotApplicable(f"{self.node}: {why}")
        if node.kernel.mapping == self.mapping:
            raise NotApplicable(f"{self.node} runs that way already")

    def rewrite(self, graph: Draft) -> None:
        node = graph[self.node]
        graph.replace(node, replace(node.kernel, mapping=self.mapping), node.inputs, label=node.label)
