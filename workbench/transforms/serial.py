"""Turning the long scans, reductions and scatters within a kernel into stages that a whole GPU can share."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

from workbench.analysis.addressing import digits_of
from workbench.analysis.gpu.planner import mapping_for, mapping_seconds
from workbench.analysis.machine import Gpu, Setting
from workbench.errors import NotApplicable
from workbench.ir import Axis, Buffer, Kernel, Node, Scalar, Sizes, Stage, Store, Teams, Tiles
from workbench.ir.integers import ceil_div, evaluate, product, total
from workbench.ir.kernel import stage, store, unused_names
from workbench.ir.primitives import identity_of
from workbench.ir.scalar import apply, as_scalar, checked, const, guarded, guarded_or, inside, loads, reduce, select
from workbench.ir.simplify import simplify, substitute
from workbench.ir.types import INT64
from workbench.transforms.base import Draft, Keeps, Transform
from workbench.transforms.surgery import with_replaced

_ENOUGH_POINTS = 1 << 17  # to keep a GPU's memory busy
_LEAST_GAIN = 1.5


def _or_identity(value: Scalar, there: Scalar, combiner: str) -> Scalar:
    return guarded_or(value, simplify(there), const(identity_of(combiner, value.dtype), value.dtype))


class _Splitter:
    def __init__(self, kernel: Kernel, steps: int, sizes: Sizes) -> None:
        self.kernel, self.steps, self.sizes = kernel, steps, sizes
        self.taken = {axis.name for axis in kernel.all_axes} | {local.name for local in kernel.locals}
        self.stages: list[Stage] = []
        for each in kernel.stages:
            self.add(each)

    def name(self, stem: str) -> str:
        self.taken.add(name := next(unused_names(stem, self.taken)))
        return name

    def count(self, axes: Iterable[Axis]) -> int:
        return evaluate(product(axis.extent for axis in axes), self.sizes)

    def room(self, parallel: Iterable[Axis], ordered: Iterable[Axis]) -> int:
        """Into how many parts it is worth cutting what each point does in order."""
        points = max(self.count([*self.kernel.axes, *parallel]), 1)
        return min(self.count(ordered) // self.steps, _ENOUGH_POINTS // points)

    def keep(self, stem: str, axes: list[Axis], value: Scalar, scan: str | None = None) -> Buffer:
        """With `scan`, combined along the last axis."""
        local = Buffer(self.name(stem), value.dtype, tuple(axis.extent for axis in axes))
        self.add(stage(axes, store(local, axes, value, combine=scan, running=axes[-1] if scan else None)))
        return local

    def add(self, whole: Stage) -> None:
        first, *others = whole.stores
        is_scatter = all(not each.combine and each.index == first.index for each in whole.stores) and whole.sequential
        if first.running and not others and all(position.integer is not None for position in first.index):
            self.add_scan(whole, first.running)
        elif is_scatter:
            self.add_scatter(whole)
        else:
            shorter = {node: self.shortened(node, whole) for node in whole.outermost_reductions}
            self.stages.append(with_replaced(whole, shorter))

    def shortened(self, reduction: Scalar, whole: Stage) -> Scalar:
        """A reduction of partial results. Each part takes every so many elements, so neighbours read neighbours."""
        (combiner, axes), used = reduction.data, [axis for axis in whole.axes if axis in reduction.axes]
        if (parts := self.room(used, axes)) < 2:
            return reduction
        extents = tuple(axis.extent for axis in axes)
        part, step = Axis(self.name("part"), parts), Axis(self.name("step"), ceil_div(product(extents), parts))
        position = parts * step + part
        body = substitute(reduction.args[0], dict(zip(axes, digits_of(position, extents), strict=True)))
        body = _or_identity(body, inside(position, product(extents)), combiner)
        partial = self.keep("partial", [*used, part], reduce(combiner, [step], body))
        return self.shortened(reduce(combiner, [part], partial[[*used, part]]), whole)

    def add_scan(self, whole: Stage, along: Axis) -> None:
        """Scan each chunk, then the chunks' totals, and combine the two."""
        (scan,), others = whole.stores, [axis for axis in whole.axes if axis is not along]
        if self.room(others, [along]) < 2:
            return self.stages.append(whole)
        combiner, steps = scan.combine or "", self.steps
        chunk, step = Axis(self.name("chunk"), ceil_div(along.extent, steps)), Axis(self.name("step"), steps)
        position = steps * chunk + step
        value = _or_identity(substitute(scan.value, {along: position}), inside(position, along.extent), combiner)
        within = self.keep("within", [*others, chunk, step], value, combiner)
        totals = self.keep("totals", [*others, chunk], within[[*others, chunk, steps - 1]], combiner)
        own, follows = within[[*others, along // steps, along % steps]], as_scalar(along) >= steps
        before = totals.load([*others, along // steps - 1], follows)
        value = select(follows, apply(combiner, before, own), own)
        return self.stages.append(stage(whole.axes, store(scan.buffer, scan.index, value)))

    def add_scatter(self, whole: Stage) -> None:
        """Find the last point that writes to each element, and let the element fetch that point's value."""
        index, shape = whole.stores[0].index, whole.stores[0].buffer.shape
        plain = {
            d: p.integer for d, p in enumerate(index) if isinstance(p.integer, Axis) and p.integer.extent == shape[d]
        }
        ordered = [axis for axis in whole.axes if axis not in plain.values()]
        free = [axis for axis in whole.axes if axis not in ordered]
        found = {d: Axis(self.name("at"), extent) for d, extent in enumerate(shape) if d not in plain}
        target = [(plain | found)[d] for d in range(len(shape))]
        earlier = [self.earlier_value(each, target) for each in whole.stores]
        written = {each.buffer for each in whole.stores}
        is_simple = len(written) == len(whole.stores) and all(each.shape == shape for each in written)
        is_simple &= written.isdisjoint(load.data for load in whole.loads)
        is_simple &= written.isdisjoint(self.kernel.outputs) or set(plain.values()).issuperset(self.kernel.axes)
        if None in earlier or not is_simple or self.room(free, ordered) < 2:
            return self.stages.append(whole)

        used = [axis for axis in free if any(axis in index[d].axes for d in found)]
        winners = self.keep("winners", [*used, *found.values()], const(-1, INT64))
        extents = tuple(axis.extent for axis in ordered)
        number = total(axis * product(extents[place + 1 :]) for place, axis in enumerate(ordered))
        claim = store(winners, [*used, *(index[d] for d in found)], as_scalar(number), combine="max")
        self.stages.append(stage([*ordered, *used], claim))

        winner = winners[[*used, *found.values()]]
        point, won = Axis("(winner)", product(extents)), winner >= 0
        digits = dict(zip(ordered, digits_of(point, extents), strict=True))
        values = (
            substitute(substitute(each.value, digits), {point: checked(winner, point.extent)}) for each in whole.stores
        )
        stores = (
            store(each.buffer, target, select(won, guarded(value, won, lambda read: read is not winner), before))
            for each, value, before in zip(whole.stores, values, filter(None, earlier), strict=True)
        )
        return self.stages.append(stage([*found.values(), *free], *stores))

    def earlier_value(self, write: Store, target: list[Axis]) -> Scalar | None:
        """What an element holds if no point writes to it. No stage can read an output, so that needs its formula."""
        earlier = [each for part in self.stages for each in part.stores if each.buffer == write.buffer]
        if not earlier:
            return const(0, write.buffer.dtype)
        if write.buffer in self.kernel.locals:
            return write.buffer[target]
        last = earlier[-1]
        if last.dense_axes is None or any(load.data not in self.kernel.inputs for load in loads(last.value)):
            return None
        return substitute(last.value, {axis: at for axis, at in zip(last.dense_axes, target, strict=True) if axis})


@lru_cache(maxsize=1 << 8)
def _split(kernel: Kernel, steps: int, setting: Setting) -> Kernel:
    return replace(kernel, stages=tuple(_Splitter(kernel, steps, setting.sizes).stages), schedule=None, mapping=None)


@dataclass(frozen=True)
class SplitSerialStages(Transform):
    """Cut a kernel's long scans, reductions and overwriting scatters into stages whose points are independent.

    A point then takes about so many `steps` in order. It is for a GPU, where `Teams(blocks=...)` shares each stage.
    """

    node: str
    steps: int = 32

    keeps = Keeps.ROUNDING
    benefit = "all threads share what a few did in order"

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls(node.name)] if isinstance(graph.machine, Gpu) else []

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        def seconds(kernel: Kernel, mapping: Teams | Tiles) -> float:
            return mapping_seconds(kernel, layouts, mapping, setting)

        layouts, setting = graph.layouts(node), graph.setting
        for step in cls.options(graph, node):
            mapping = mapping_for(split := step.split(graph), layouts, setting)
            before = seconds(node.kernel, mapping_for(node.kernel, layouts, setting))
            if isinstance(mapping, Teams) and mapping.blocks > 1 and _LEAST_GAIN * seconds(split, mapping) < before:
                yield step

    def split(self, graph: Draft) -> Kernel:
        return _split(graph[self.node].kernel, self.steps, graph.setting)

    def check(self, graph: Draft) -> None:
        kernel = graph.computed(self.node).kernel
        if not isinstance(self.steps, int) or self.steps < 2:
            raise NotApplicable(f"the steps must be a whole number of at least 2, not {self.steps!r}")
        if kernel.is_map:
            raise NotApplicable(f"{self.node} is a map; SplitReduction cuts the reduction of one")
        if len(self.split(graph).stages) == len(kernel.stages):
            raise NotApplicable(f"{self.node} has no stage in which a few points each take many steps in order")

    def rewrite(self, graph: Draft) -> None:
        node = graph[self.node]
        graph.replace(node, self.split(graph), node.inputs, label=node.label)
