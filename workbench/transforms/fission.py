"""Splitting one kernel into two."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from workbench.errors import NotApplicable
from workbench.ir import Buffer, Node, Scalar, Stage
from workbench.ir.scalar import loads, walk
from workbench.transforms.base import Draft, Transform
from workbench.transforms.surgery import Operation, moved, with_replaced, without_dead_stores


def _written(stages: Iterable[Stage]) -> list[Buffer]:
    return list(dict.fromkeys(store.buffer for stage in stages for store in stage.stores))


def _inner_expression(stage: Stage) -> Scalar | None:
    """What a map's one result is best cut at: a reduction, or else the largest operand of the last operation."""
    (root,) = (store.value for store in stage.stores)
    outside = walk([root], lambda node: node.op != "load" and not node.bound_axes)
    inner = [node for node in outside if node is not root and node.op not in ("load", "checked") and loads(node)]
    return max(inner, key=lambda node: (node.op == "reduce", len(walk([node]))), default=None)


@dataclass(frozen=True)
class Fission(Transform):
    """Split a kernel in two, passing through memory what stayed in registers or in a local buffer.

    A kernel of several stages is cut before the stage numbered `at`, and a map of several results before that result.
    Any other map is cut between its reduction and the epilogue, or else before its last operation.
    """

    node: str
    at: int = 1

    suggested = False

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls(node.name, at) for at in range(1, max(len(node.kernel.stages), len(node.outputs), 2))]

    def check(self, graph: Draft) -> None:
        kernel = graph.computed(self.node).kernel
        stages = kernel.stages
        pieces = len(stages) if len(stages) > 1 else max(len(kernel.outputs), 2)
        if not isinstance(self.at, int) or not 0 < self.at < pieces:
            raise NotApplicable(
                f"{self.node} can be cut at {', '.join(map(str, range(1, pieces)))}, not at {self.at!r}"
            )
        if len(stages) > 1:
            head, tail = stages[: self.at], stages[self.at :]
            crossing = {*_written(tail), *(load.data for stage in tail for load in stage.loads)}
            for buffer in filter(crossing.__contains__, _written(head)):
                if sum(buffer in _written([stage]) for stage in stages) > 1:
                    raise NotApplicable(
                        f"{buffer.name} would cross the cut, and several stages of {self.node} write it"
                    )
        elif len(kernel.outputs) == 1 and (not kernel.is_map or _inner_expression(stages[0]) is None):
            raise NotApplicable(f"{self.node} is a single operation")

    def rewrite(self, graph: Draft) -> None:
        node = graph[self.node]
        operation = Operation(graph, node)
        part = operation.part
        graph.remove(node)
        if len(part.stages) > 1:
            self.between_stages(operation)
        elif len(part.outputs) > 1:
            for outputs, label in ((part.outputs[: self.at], "head"), (part.outputs[self.at :], "")):
                operation.add(part.axes, without_dead_stores(part.stages, outputs), outputs, label)
        else:
            inner = _inner_expression(part.stages[0])
            assert inner is not None
            axes = [axis for axis in part.axes if axis in inner.axes]
            buffer = operation.outline(inner, axes, "head")
            operation.add(part.axes, [with_replaced(part.stages[0], {inner: buffer[axes]})], part.outputs)

    def between_stages(self, operation: Operation) -> None:
        part = operation.part
        head, tail = list(part.stages[: self.at]), list(part.stages[self.at :])
        results = [buffer for buffer in _written(head) if buffer in part.outputs]
        read_later = {load.data for stage in tail for load in stage.loads}
        for local in [buffer for buffer in _written(head) if buffer in read_later]:
            whole = operation.new_buffer(replace(local, shape=(*(axis.extent for axis in part.axes), *local.shape)))
            tail = moved(tail, local, whole, part.axes, range(local.rank))
            # A kernel cannot read its own output, so the head's later stages go on reading the local.
            twins = moved(head, local, whole, part.axes, range(local.rank))
            head = [
                Stage(stage.axes, stage.stores + tuple(each for each in twin.stores if each.buffer == whole))
                for stage, twin in zip(head, twins, strict=True)
            ]
            results.append(whole)
        later = [buffer for buffer in part.outputs if buffer not in results]
        for stages, outputs, label in ((head, results, "head"), (tail, later, "")):
            if outputs:
                operation.add(part.axes, without_dead_stores(stages, outputs), outputs, label)
