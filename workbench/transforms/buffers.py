"""Where a kernel keeps its operands: in a local copy, or in memory that an input no longer needs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from workbench.analysis.liveness import overwriting_fault
from workbench.analysis.planner import plan, schedule_cycles
from workbench.analysis.products import products, read_count
from workbench.errors import NotApplicable
from workbench.ir import Axis, Buffer, Kernel, Node, Stage
from workbench.ir.integers import evaluate
from workbench.ir.kernel import store, unused_names
from workbench.transforms.base import Draft, Keeps, Transform
from workbench.transforms.scheduling import Loops, Reschedule
from workbench.transforms.surgery import Operation, moved, pushed_down, seal

_MANY_READS = 8
_WORTH_A_COPY = 0.75


def _cycles(graph: Draft, kernel: Kernel, values: Iterable[str]) -> float:
    layouts = tuple(graph.values[value].layout for value in values)
    return schedule_cycles(kernel, layouts, plan(kernel, layouts, graph.setting), graph.setting)


def _require_operand(node: Node, value: str) -> None:
    if value not in node.inputs:
        raise NotApplicable(f"{node.name} does not read {value!r}; it reads {', '.join(node.inputs) or 'nothing'}")


@dataclass(frozen=True)
class LocalBuffer(Transform):
    """Copy the part of an operand that a task reads into a local buffer, laid out to suit the task's loops.

    The outer axes along which that part stays the same move inside, so that they share the copy.
    """

    node: str
    value: str

    keeps = Keeps.ROUNDING
    benefit = "an operand is read again and again across the grain of memory"

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        """Products are left to `PackWeights`."""
        kernel = node.kernel
        if kernel.schedule or not any(stage.reductions for stage in kernel.stages) or products(kernel):
            return []
        cycles = {}
        for value, buffer in zip(node.inputs, kernel.inputs, strict=True):
            reread = read_count(kernel, {buffer}, graph.sizes) > _MANY_READS * evaluate(buffer.type.size, graph.sizes)
            if reread and (step := cls(node.name, value)).outer_dimensions(operation := Operation(graph, node)):
                sealed = seal(*step.buffered(operation), operation.part.outputs)
                values = [operation.values[number] for number in sealed.inputs + sealed.outputs]
                cycles[step] = _cycles(graph, sealed.kernel, values)
        best = min(cycles, key=cycles.__getitem__, default=None)
        return (
            [best] if best and cycles[best] < _WORTH_A_COPY * _cycles(graph, kernel, node.inputs + node.outputs) else []
        )

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls(node.name, value) for value in node.inputs]

    def outer_dimensions(self, operation: Operation) -> dict[int, Axis]:
        """Those of the operand along which every read stands at the same outer axis."""
        part, buffer = operation.part, operation.buffer(self.value)
        reads = [load for stage in part.stages for load in stage.loads if load.data == buffer]
        found: dict[int, Axis] = {}
        for d, extent in enumerate(buffer.shape):
            places = {load.index[d].integer for load in reads}
            place = places.pop() if len(places) == 1 else None
            if isinstance(place, Axis) and place in part.axes and place.extent == extent:
                found[d] = place
        return found

    def describe(self, graph: Draft) -> str:
        return f"{self.title()}: {self.value} in {self.node}"

    def check(self, graph: Draft) -> None:
        _require_operand(node := graph.computed(self.node), self.value)
        if not self.outer_dimensions(Operation(graph, node)):
            raise NotApplicable(f"no dimension of {self.value!r} runs along an outer axis of {node.name}")

    def buffered(self, operation: Operation) -> tuple[list[Axis], list[Stage]]:
        """The new outer axes and stages."""
        part, buffer, outer = operation.part, operation.buffer(self.value), self.outer_dimensions(operation)
        names = unused_names("c", {axis.name for axis in operation.node.kernel.all_axes})
        inner = {d: Axis(next(names), n) for d, n in enumerate(buffer.shape) if d not in outer and n != 1}
        name = next(unused_names("copy", {local.name for local in part.locals}))
        local = Buffer(name, buffer.dtype, tuple(axis.extent for axis in inner.values()))
        element = buffer[[(outer | inner).get(d, 0) for d in range(buffer.rank)]]
        copy = Stage(tuple(inner.values()), (store(local, inner.values(), element),))
        shared = [axis for axis in part.axes if axis in outer.values()]
        return shared, [copy, *moved(pushed_down(part, shared), buffer, local, (), list(inner))]

    def reach(self, graph: Draft) -> list[Node]:
        return [graph[self.node]]

    def rewrite(self, graph: Draft) -> None:
        operation = Operation(graph, graph[self.node])
        graph.remove(operation.node)
        operation.add(*self.buffered(operation), operation.part.outputs)


@dataclass(frozen=True)
class ReuseBuffer(Reschedule):
    """Write a node's result over an operand that nothing needs afterwards."""

    value: str

    keeps = Keeps.EXACT

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls(node.name, value) for value in node.inputs]

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        """Outside the cache, a fresh result is first fetched from memory, only to be overwritten."""
        if (node.kernel.schedule and node.kernel.schedule.in_place) or products(node.kernel):
            return []
        least = graph.machine.shared_cache_bytes // 4
        large = [cls(node.name, v) for v in node.inputs if evaluate(graph.type(v).nbytes, graph.sizes) >= least]
        return [each for each in large if each.applies(graph)][:1]

    def changed(self, graph: Draft, loops: Loops) -> Loops:
        _require_operand(node := graph[self.node], self.value)
        name = node.kernel.inputs[node.inputs.index(self.value)].name
        if fault := overwriting_fault(node.kernel, name):
            raise NotApplicable(f"{node.name} {fault}")
        if graph.producer(self.value) is None or any(map(graph.is_exposed, (self.value, node.outputs[0]))):
            raise NotApplicable(f"{self.value!r} or {node.outputs[0]!r} is an input, an output or a weight")
        if node.inputs.count(self.value) > 1 or graph.values[self.value] != graph.values[node.outputs[0]]:
            raise NotApplicable(f"{self.value!r} is read as two operands, or has another layout than the result")
        for reader in graph.readers(self.value):
            if not graph.first_leading_to([reader], node):
                raise NotApplicable(f"{reader.name} may still need {self.value!r} after {node.name}")
        return replace(loops, schedule=replace(loops.schedule, in_place=name))
