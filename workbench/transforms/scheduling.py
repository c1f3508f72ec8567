"""Fixing how a kernel's loops run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from workbench.analysis.liveness import overwriting_fault
from workbench.analysis.planner import schedule_for
from workbench.errors import NotApplicable
from workbench.ir import Kernel, Loop, Nest, Node, Schedule, Stage
from workbench.ir.verifier import kernel_faults
from workbench.transforms.base import Draft, Keeps, Transform


def bounded(what: str, number: object, most: int) -> None:
    if not isinstance(number, int) or not 1 <= number <= most:
        raise NotApplicable(f"{what} must be a whole number from 1 to {most}, not {number!r}")


@dataclass(frozen=True)
class Loops:
    """A kernel and its schedule, with edits that keep the nests and the outer loops in agreement."""

    kernel: Kernel
    schedule: Schedule

    @classmethod
    def of(cls, graph: Draft, node: Node) -> Loops:
        schedule = schedule_for(node.kernel, graph.layouts(node), graph.setting)
        return cls(replace(node.kernel, schedule=None) if node.kernel.schedule else node.kernel, schedule)

    def is_outer(self, name: str) -> bool:
        return any(name == loop.name or name in loop.axes for loop in self.schedule.loops)

    def require(self, *names: str) -> None:
        known = dict.fromkeys(
            [*(axis.name for axis in self.kernel.all_axes), *(loop.name for loop in self.schedule.loops)]
        )
        for name in names:
            if name not in known:
                raise NotApplicable(f"there is no axis {name!r}; the kernel has {', '.join(known) or 'none'}")

    def require_outer(self, *names: str) -> None:
        self.require(*names)
        for name in names:
            if not self.is_outer(name):
                raise NotApplicable(
                    f"{name} is not an outer axis; try Fission for a stage's axis, or SplitReduction for a reduction's"
                )

    def loop(self, name: str) -> Loop:
        for loop in self.schedule.loops:
            if loop.name == name:
                return loop
        raise NotApplicable(f"the loop {name} overlaps another that the step names")

    @staticmethod
    def reduced(stage: Stage, name: str) -> bool:
        return any(axis.name == name for node in stage.outermost_reductions for axis in node.data[1])

    def order(self, stage: Stage, nest: Nest) -> list[str]:
        """The loops of a stage within a task, outermost first."""
        names = [loop.name for loop in self.schedule.loops if loop.tile > 1] + [axis.name for axis in stage.axes]
        return sorted(names, key=lambda name: nest.order.index(name) if name in nest.order else -1)

    def with_nests(self, nests: Iterable[Nest]) -> Loops:
        return replace(self, schedule=replace(self.schedule, nests=tuple(nests)))

    def with_loops(self, loops: Iterable[Loop], renamed: Mapping[str, str] | None = None) -> Loops:
        new, names = replace(self.schedule, loops=tuple(loops)), renamed or {}
        if [(s.axes, s.parallel) for s in new.loops] != [(s.axes, s.parallel) for s in self.schedule.loops]:
            new = replace(new, band=1, prefetch=None)
        nests = [
            replace(
                nest,
                order=tuple(dict.fromkeys(names.get(name, name) for name in nest.order)),
                vector=names.get(nest.vector or "", nest.vector),
                row=names.get(nest.row or "", nest.row),
                unroll=tuple((names.get(name, name), factor) for name, factor in nest.unroll),
            )
            for nest in new.nests
        ]
        return Loops(self.kernel, new).with_nests(nests)

    def with_tile(self, name: str, tile: int) -> Loops:
        return self.with_loops(replace(loop, tile=tile) if loop.name == name else loop for loop in self.schedule.loops)

    def with_whole_steps(self, name: str, steps: int) -> Loops:
        """Round an outer loop's tile up to a multiple of `steps`."""
        return self.with_tile(name, -(-self.loop(name).tile // steps) * steps)

    def isolated(self, name: str) -> Loops:
        """Give an outer axis a loop of its own. The fastest part of the loop that held it keeps the tile."""
        for place, loop in enumerate(loops := self.schedule.loops):
            if name in loop.axes and len(loop.axes) > 1:
                at = loop.axes.index(name)
                *slow, fast = filter(None, (loop.axes[:at], (name,), loop.axes[at + 1 :]))
                parts = [*(replace(loop, axes=axes, tile=1) for axes in slow), replace(loop, axes=fast)]
                return self.with_loops([*loops[:place], *parts, *loops[place + 1 :]], {loop.name: parts[-1].name})
        return self

    def tidied(self) -> Loops:
        """Without mentions of loops that no longer exist."""
        nests = []
        for stage, nest in zip(self.kernel.stages, self.schedule.nests, strict=True):
            own = self.order(stage, nest)
            known = {*own, *(axis.name for node in stage.reductions for axis in node.data[1])}
            nest = replace(nest, order=tuple(name for name in nest.order if name in own))
            nest = replace(nest, unroll=tuple(each for each in nest.unroll if each[0] in known))
            nest = nest if nest.vector in known else replace(nest, vector=None, vectors=1)
            keeps_rows = nest.vector in known and nest.row in own and nest.row != nest.vector
            nests.append(nest if keeps_rows else replace(nest, row=None, rows=1))
        return self.with_nests(nests)


@dataclass(frozen=True)
class Reschedule(Transform, abstract=True):
    """A step that puts a kernel with an explicit schedule in the place of `node`."""

    node: str

    keeps = Keeps.ROUNDING
    suggested = False

    def changed(self, graph: Draft, loops: Loops) -> Loops:
        raise NotImplementedError

    def kernel(self, graph: Draft) -> Kernel:
        before = Loops.of(graph, graph.computed(self.node))
        after = self.changed(graph, before).tidied()
        if after == before.tidied():
            raise NotApplicable(f"{self.node} runs that way already")
        return replace(after.kernel, schedule=replace(after.schedule, alternative=None))  # a choice holds at all sizes

    def describe(self, graph: Draft) -> str:
        settings = ", ".join(f"{name} {value}" for name, value in vars(self).items() if name != "node")
        return f"{super().describe(graph)}, {settings}"

    def check(self, graph: Draft) -> None:
        kernel = self.kernel(graph)
        for fault in kernel_faults(kernel):
            raise NotApplicable(f"{self.node}: {fault}")
        if (
            kernel.schedule
            and kernel.schedule.in_place
            and (why := overwriting_fault(kernel, kernel.schedule.in_place))
        ):
            raise NotApplicable(f"{self.node} {why}")

    def rewrite(self, graph: Draft) -> None:
        node = graph[self.node]
        graph.replace(node, self.kernel(graph), node.inputs, label=node.label)


@dataclass(frozen=True)
class SetSchedule(Reschedule):
    """Give a kernel its tiles, loop order, vector axis and register block.

    A kernel without a schedule gets the planner's at compile time. Setting it puts it in the graph, to read and change.
    """

    schedule: Schedule

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [] if node.kernel.schedule or node.kernel.is_opaque else [cls(node.name, Loops.of(graph, node).schedule)]

    def kernel(self, graph: Draft) -> Kernel:
        return replace(graph.computed(self.node).kernel, schedule=self.schedule)

    def describe(self, graph: Draft) -> str:
        return Transform.describe(self, graph)
