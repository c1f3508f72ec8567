"""Shorter formulas for GELU."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from workbench.analysis.machine import Gpu
from workbench.errors import NotApplicable
from workbench.ir import Kernel, Node, Scalar
from workbench.ir.scalar import apply, const, rewrite
from workbench.ir.types import FLOAT32
from workbench.transforms.base import AtNode, Draft, Keeps

_ONE = const(1, FLOAT32)


def _shortened(node: Scalar) -> Scalar:
    if node.op == "add" and _ONE in node.args:
        for term in node.args:
            if term.op in ("erf", "tanh"):
                return apply(f"one_plus_{term.op}", *term.args)
    return node


@dataclass(frozen=True)
class ShortenGelu(AtNode):
    """Compute `1 + erf(x)` or `1 + tanh(x)` as one function, without the digits near 0 that the sum would round off."""

    keeps = Keeps.ROUNDING
    benefit = "a shorter formula for GELU"

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        # Before fusion, it would hide the library node that other steps look for.
        fused = isinstance(node.op, Kernel) and not isinstance(graph.machine, Gpu)
        return [cls(node.name)] if fused else []

    def check(self, graph: Draft) -> None:
        if all(_shortened(part) is part for part in graph.computed(self.node).kernel.body):
            raise NotApplicable(f"{self.node} does not add 1 to a float32 erf or tanh")

    def rewrite(self, graph: Draft) -> None:
        node = graph[self.node]
        stages = tuple(stage.map(lambda root: rewrite(root, _shortened)) for stage in node.kernel.stages)
        graph.replace(node, replace(node.kernel, stages=stages), node.inputs, label=node.label)
