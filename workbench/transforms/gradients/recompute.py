"""Trading time for memory: computing an activation again in the backward pass, in place of keeping it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from workbench.analysis.products import products
from workbench.errors import NotApplicable
from workbench.ir import Node
from workbench.ir.integers import evaluate
from workbench.transforms.base import Draft, Transform
from workbench.transforms.gradients.tape import BACKWARD, RECOMPUTED, backward_origins, is_backward
from workbench.units import counted, format_bytes


def _late_readers(graph: Draft, value: str) -> list[Node]:
    return [reader for reader in graph.readers(value) if is_backward(reader)]


def _is_at_hand(graph: Draft, value: str) -> bool:
    """Whether the backward pass can read this without holding it any longer than it does."""
    return graph.producer(value) is None or value in graph.outputs or bool(_late_readers(graph, value))


@dataclass(frozen=True)
class RecomputeActivation(Transform):
    """Drop a value after the forward pass has used it, and compute it again where the backward pass needs it.

    The computation starts from values that are kept anyway, and from those in `keep`.
    """

    value: str
    keep: tuple[str, ...] = ()

    suggested = False  # it always costs time

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls(value) for value in node.outputs]

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        """Those that take no product to get back."""
        legal = [each for each in cls.candidates(graph, node) if each.applies(graph)]
        return [each for each in legal if not any(products(again.kernel) for again in each.repeated(graph))]

    def repeated(self, graph: Draft) -> list[Node]:
        """The nodes that run twice."""
        found: dict[Node, None] = {}
        pending = [self.value]
        while pending:
            if (node := graph.producer(pending.pop())) and node not in found:
                found[node] = None
                pending += [value for value in node.inputs if value not in self.keep and not _is_at_hand(graph, value)]
        return list(found)

    def check(self, graph: Draft) -> None:
        for value in (self.value, *self.keep):
            graph.tensor(value)
        producer = graph.producer(self.value)
        if producer is None or self.value in graph.outputs:
            raise NotApplicable(f"{self.value!r} is an input, an output or a weight, so it stays in memory anyway")
        if is_backward(producer) or not _late_readers(graph, self.value):
            raise NotApplicable(f"{self.value!r} is not passed from a forward pass to a backward pass")
        for node in self.repeated(graph):
            graph.computed(node.name)
            if node.kernel.schedule and node.kernel.schedule.in_place:
                raise NotApplicable(f"{node.name} overwrites its operand; recompute before optimising")

    def describe(self, graph: Draft) -> str:
        size = format_bytes(evaluate(graph.type(self.value).nbytes, graph.sizes))
        return f"{self.title()}: {self.value} ({size}), by running {counted(len(self.repeated(graph)), 'node')} again"

    def rewrite(self, graph: Draft) -> None:
        nodes, readers = self.repeated(graph), _late_readers(graph, self.value)
        twins = {}
        for value in (value for node in nodes for value in node.outputs):
            twins[value] = graph.fresh_value(f"{value}/{RECOMPUTED}")
            graph.values[twins[value]] = graph.values[value]
        # A new node runs just before its first reader, which is what shortens the value's life.
        for node in nodes:
            graph.add(
                node.op,
                [twins.get(value, value) for value in node.inputs],
                [twins[value] for value in node.outputs],
                name=f"{BACKWARD}/{RECOMPUTED}/{node.name}",
                label=node.label,
                origins=backward_origins(node, RECOMPUTED),
            )
        graph.redirect(self.value, twins[self.value], readers)
        graph.prune([self.value])
