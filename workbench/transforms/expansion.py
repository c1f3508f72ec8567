"""From a library operator down to its kernel."""

from dataclasses import dataclass

from workbench.errors import NotApplicable
from workbench.ir import Kernel
from workbench.transforms.base import AtNode, Draft


@dataclass(frozen=True)
class Expand(AtNode):
    """Replace a library node by the maps that define it."""

    suggested = False

    def check(self, graph: Draft) -> None:
        if isinstance(graph.computed(self.node).op, Kernel):
            raise NotApplicable(f"{self.node} is a kernel already")

    def rewrite(self, graph: Draft) -> None:
        node = graph[self.node]
        graph.update(node, op=node.kernel)
