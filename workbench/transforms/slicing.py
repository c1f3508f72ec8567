"""Computing only the part of a result that is read."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from workbench.errors import NotApplicable
from workbench.ir import Axis, Int, Node, Scalar, Stage
from workbench.ir.integers import bounds, evaluate, is_nonnegative, maximum, minimum, terms_of
from workbench.ir.kernel import loop_over, real_axes, store
from workbench.ir.scalar import as_scalar
from workbench.ir.simplify import substitute
from workbench.transforms.base import AtNode, Draft, Keeps
from workbench.transforms.surgery import Operation, reindexed

_WORTH_NARROWING = 0.8


@dataclass(frozen=True)
class Window:
    """`count` elements along one dimension, from `start`, `step` apart."""

    start: Int
    step: int
    count: Int


def _holds(graph: Draft, margin: Int) -> bool:
    """Whether `margin >= 0` for all sizes that the graph accepts."""
    slack = (each.right - each.left for each in graph.requirements.values())
    return is_nonnegative(margin) or any(is_nonnegative(margin - each) for each in slack)


def _window(graph: Draft, positions: list[Int], extent: Int) -> Window | None:
    start = last = extent
    for number, (low, high) in enumerate(map(bounds, positions)):
        if low is None or high is None:
            return None
        start, last = (minimum(start, low), maximum(last, high)) if number else (low, high)
    step = math.gcd(*(c for position in positions for c in terms_of(position - start).values())) or 1
    count = (last - start) // step + 1
    inside = all(_holds(graph, margin) for margin in (start, count, extent - 1 - last))
    return Window(start, step, count) if inside and count != extent else None


def _windows(graph: Draft, node: Node) -> dict[int, Window]:
    """For the dimensions of a node's one result that nothing reads in full, the part that is read."""
    kernel = node.kernel
    if len(node.outputs) != 1 or kernel.is_opaque or graph.is_exposed(value := node.outputs[0]):
        return {}
    stores = [(s, stage) for stage in kernel.stages for s in stage.stores if s.buffer == kernel.outputs[0]]
    if len(stores) > 1 or (dense := stores[0][0].dense_axes) is None or len(stores[0][1].stores) > 1:
        return {}
    reads = [
        load
        for reader in graph.readers(value)
        for load in reader.kernel.body
        if load.op == "load" and load.data in reader.kernel.inputs
        if reader.inputs[reader.kernel.inputs.index(load.data)] == value
    ]
    windows = {}
    for d, axis in enumerate(dense if reads else ()):
        positions = [place for load in reads if (place := load.index[d].integer) is not None]
        whole = axis is None or len(positions) < len(reads) or any(_spans(place, axis) for place in positions)
        if axis and not whole and (window := _window(graph, positions, axis.extent)):
            windows[d] = window
    return windows


def _spans(position: Int, axis: Axis) -> bool:
    return isinstance(position, Axis) and position.extent == axis.extent


def _is_worthwhile(graph: Draft, node: Node) -> bool:
    if not (windows := _windows(graph, node)):
        return False
    shape = graph.type(node.outputs[0]).shape
    used = math.prod(evaluate(window.count, graph.sizes) for window in windows.values())
    return used < _WORTH_NARROWING * math.prod(evaluate(shape[d], graph.sizes) for d in windows)


def _narrow(graph: Draft, node: Node) -> None:
    windows, operation, (value,) = _windows(graph, node), Operation(graph, node), node.outputs
    part, (old,) = operation.part, operation.part.outputs
    shape = tuple(windows[d].count if d in windows else extent for d, extent in enumerate(old.shape))
    new = operation.new_buffer(replace(old, name="used", shape=shape))
    (result,) = (each for stage in part.stages for each in stage.stores if each.buffer == old)
    along = result.dense_axes or ()
    dense = {axis: windows[d] for d, axis in enumerate(along) if axis and d in windows}
    shorter = {axis: loop_over(axis.name, window.count) for axis, window in dense.items()}
    places = {axis: window.start + window.step * shorter[axis] for axis, window in dense.items()}

    def narrowed(stage: Stage) -> Stage:
        # An axis of the last stage alone, such as a softmax's row, stays whole in the stages before it.
        own = {axis: place for axis, place in places.items() if axis in part.axes or result in stage.stores}
        stores = stage.map(lambda root: substitute(root, own)).stores
        if result in stage.stores:
            stores = (store(new, [shorter.get(axis, axis) if axis else 0 for axis in along], stores[0].value),)
        return Stage(real_axes(shorter[axis] if axis in own else axis for axis in stage.axes), stores)

    def within(index: tuple[Scalar, ...]) -> Iterable[Scalar]:
        for d, position in enumerate(index):
            if (window := windows.get(d)) and position.integer is not None:
                distance = position.integer - window.start
                position = as_scalar(distance if window.step == 1 else distance // window.step)
            yield position

    graph.remove(node)
    outer = real_axes(shorter.get(axis, axis) for axis in part.axes)
    (name,) = operation.add(outer, list(map(narrowed, part.stages)), [new]).outputs
    for reader in graph.readers(value):
        reading = Operation(graph, reader)
        stages = reindexed(reading.part.stages, reading.buffer(value), reading.buffer(name), within)
        graph.remove(reader)
        reading.add(reading.part.axes, stages, reading.part.outputs)
    graph.prune(node.inputs)


@dataclass(frozen=True)
class ComputeUsedSlices(AtNode):
    """Compute only the slice of a result that is read, and so on upstream for as long as that saves work."""

    keeps = Keeps.ROUNDING

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls(node.name)] if _is_worthwhile(graph, node) else []

    def check(self, graph: Draft) -> None:
        if not _windows(graph, graph.computed(self.node)):
            raise NotApplicable(f"as far as can be proved, all of the result of {self.node} is needed")

    def rewrite(self, graph: Draft) -> None:
        _narrow(graph, node := graph[self.node])
        pending = list(node.inputs)
        while pending:
            if (producer := graph.producer(pending.pop())) and _is_worthwhile(graph, producer):
                _narrow(graph, producer)
                pending += producer.inputs
