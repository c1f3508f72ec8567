"""Fixing how a kernel's loops run."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from workbench.analysis.planner import plan
from workbench.errors import NotApplicable
from workbench.ir import Node, Schedule
from workbench.ir.verifier import kernel_faults
from workbench.transforms.base import Draft, Keeps, Transform


@dataclass(frozen=True)
class SetSchedule(Transform):
    """Give a kernel its tiles, loop order, vector axis and register block.

    A kernel without a schedule gets the planner's at compile time. Setting it puts it in the graph, to read and change.
    """

    node: str
    schedule: Schedule

    keeps = Keeps.ROUNDING
    suggested = False

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        if node.kernel.schedule or node.kernel.is_opaque:
            return []
        return [cls(node.name, plan(node.kernel, graph.layouts(node), graph.setting))]

    def check(self, graph: Draft) -> None:
        for fault in kernel_faults(replace(graph.computed(self.node).kernel, schedule=self.schedule)):
            raise NotApplicable(f"{self.node}: {fault}")

    def rewrite(self, graph: Draft) -> None:
        node = graph[self.node]
        graph.replace(node, replace(node.kernel, schedule=self.schedule), node.inputs, label=node.label)
