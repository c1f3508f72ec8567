"""Changing one thing about how a kernel's loops run. Each starts from the kernel's schedule, or from the planner's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

from workbench.analysis.addressing import addressed, loop_axis
from workbench.analysis.machine import lanes_for
from workbench.analysis.planner import Planner
from workbench.errors import NotApplicable
from workbench.ir import Axis, Buffer, Int, Loop, Nest, Node, Scalar, Stage
from workbench.ir.kernel import store, unused_names
from workbench.ir.scalar import apply, reduce, rewrite
from workbench.ir.simplify import substitute
from workbench.transforms.base import Draft
from workbench.transforms.scheduling import Loops, Reschedule, bounded
from workbench.transforms.surgery import with_replaced

_LARGEST_TILE = 1 << 20
_LARGEST_FACTOR = 32


def _in_blocks(node: Scalar, axis: Axis, size: int, block: Axis, partial: Scalar) -> tuple[Scalar, Scalar]:
    """The reduction over one block of `axis`, and the whole of it in terms of the `partial` results."""
    (combiner, axes), (body,) = node.data, node.args

    def over(start: Int, extent: Int) -> Scalar:
        inner = Axis(axis.name, extent)
        return reduce(
            combiner, [inner if each is axis else each for each in axes], substitute(body, {axis: start + inner})
        )

    whole, rest = reduce(combiner, [block], partial), axis.extent % size
    return over(size * block, size), whole if rest == 0 else apply(combiner, whole, over(size * block.extent, rest))


@dataclass(frozen=True)
class Tile(Reschedule):
    """Split an axis into blocks, so that what a block touches stays in cache.

    A task runs one block of every outer axis. A reduction's axis is split into blocks that give partial results.
    """

    axis: str
    size: int = 64

    plain_text = ("axis",)

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls(node.name, axis.name) for axis in node.kernel.all_axes]

    def changed(self, graph: Draft, loops: Loops) -> Loops:
        bounded("a tile's size", self.size, _LARGEST_TILE)
        loops.require(self.axis)
        if loops.is_outer(self.axis):
            return loops.isolated(self.axis).with_tile(self.axis, self.size)
        if not any(loops.reduced(stage, self.axis) for stage in loops.kernel.stages):
            raise NotApplicable(f"{self.axis} runs within a stage of {self.node}; after Fission it is an outer axis")
        return self.in_partial_results(loops)

    def in_partial_results(self, loops: Loops) -> Loops:
        kernel, stages, nests = loops.kernel, list[Stage](), list[Nest]()
        taken = {each.name for each in kernel.locals}
        name = next(unused_names(f"{self.axis}_block", {axis.name for axis in kernel.all_axes}))
        for stage, nest in zip(kernel.stages, loops.schedule.nests, strict=True):
            replacements = {}
            for node in stage.outermost_reductions:
                for axis in (axis for axis in node.data[1] if axis.name == self.axis):
                    if isinstance(axis.extent, int) and axis.extent < 2 * self.size:
                        raise NotApplicable(
                            f"{axis.name} has {axis.extent} steps: fewer than two blocks of {self.size}"
                        )
                    axes = (Axis(name, axis.extent // self.size), *stage.axes)
                    taken.add(local_name := next(unused_names("partial", taken)))
                    local = Buffer(local_name, node.dtype, tuple(each.extent for each in axes))
                    part, replacements[node] = _in_blocks(node, axis, self.size, axes[0], local[axes])
                    stages.append(Stage(axes, (store(local, axes, part),)))
                    nests.append(replace(nest, order=(name, *loops.order(stage, nest))))
            stages.append(with_replaced(stage, replacements))
            nests.append(nest)
        return Loops(replace(kernel, stages=tuple(stages)), replace(loops.schedule, nests=tuple(nests), prefetch=None))


@dataclass(frozen=True)
class Interchange(Reschedule):
    """Let two loops change places: two outer ones, two within a task, or two of one reduction."""

    first: str
    second: str

    plain_text = ("first", "second")

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls(node.name, first.name, second.name) for first, second in pairwise(node.kernel.all_axes)]

    def swapped(self, names: Sequence[str]) -> list[str]:
        other = {self.first: self.second, self.second: self.first}
        return [other.get(name, name) for name in names] if set(other) <= set(names) else list(names)

    def changed(self, graph: Draft, loops: Loops) -> Loops:
        loops.require(self.first, self.second)
        start = loops = loops.isolated(self.first).isolated(self.second)
        nests = []
        for stage, nest in zip(loops.kernel.stages, loops.schedule.nests, strict=True):
            order = loops.order(stage, nest)
            # The rows of a register block are always innermost.
            stays = stage.sequential or nest.row in (self.first, self.second) or self.swapped(order) == order
            nests.append(nest if stays else replace(nest, order=tuple(self.swapped(order))))

        def rule(node: Scalar) -> Scalar:
            if node.op != "reduce":
                return node
            axes = {axis.name: axis for axis in node.data[1]}
            return reduce(node.data[0], [axes[name] for name in self.swapped(list(axes))], node.args[0])

        stages = tuple(stage.map(lambda root: rewrite(root, rule)) for stage in loops.kernel.stages)
        by_name = {loop.name: loop for loop in loops.schedule.loops}
        loops = Loops(replace(loops.kernel, stages=stages), replace(loops.schedule, nests=tuple(nests)))
        loops = loops.with_loops(by_name[name] for name in self.swapped(list(by_name)))
        if loops == start:
            raise NotApplicable(
                f"{self.first} and {self.second} are not loops of one nest of {self.node}: "
                "an outer axis must be tiled to run inside a stage's own, and a reduction is always innermost"
            )
        return loops


@dataclass(frozen=True)
class Collapse(Reschedule):
    """Make one loop, named `first_second`, of two outer loops. That leaves fewer partial tiles and vectors."""

    first: str
    second: str

    plain_text = ("first", "second")

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        outer = Loops.of(graph, node).schedule.loops
        return [cls(node.name, first.name, second.name) for first, second in pairwise(outer)]

    def changed(self, graph: Draft, loops: Loops) -> Loops:
        loops.require_outer(self.first, self.second)
        loops = loops.isolated(self.first).isolated(self.second)
        if self.first == self.second:
            raise NotApplicable(f"{self.first} is one loop already")
        first, second = loops.loop(self.first), loops.loop(self.second)
        both = Loop(first.axes + second.axes, max(first.tile, second.tile), first.parallel or second.parallel)
        outer = (both if loop is second else loop for loop in loops.schedule.loops if loop is not first)
        return loops.with_loops(outer, {first.name: both.name, second.name: both.name})


@dataclass(frozen=True)
class Unroll(Reschedule):
    """Run `factor` steps of a loop at once. Around a reduction, that is so many rows or vectors of accumulators."""

    axis: str
    factor: int = 4

    plain_text = ("axis",)

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls(node.name, axis.name) for axis in node.kernel.all_axes]

    def nest(self, loops: Loops, stage: Stage, nest: Nest) -> Nest:
        own = loops.order(stage, nest)
        if self.axis not in own and not loops.reduced(stage, self.axis):
            return nest
        if stage.outermost_reductions and nest.vector == self.axis:
            return replace(nest, vectors=self.factor)
        if stage.outermost_reductions and nest.vector in own and self.axis in own:
            return replace(nest, row=self.axis, rows=self.factor)
        if nest.row == self.axis:
            nest = replace(nest, row=None, rows=1)
        factors = dict(nest.unroll) | {self.axis: self.factor}
        return replace(nest, unroll=tuple(each for each in factors.items() if each[1] > 1))

    def changed(self, graph: Draft, loops: Loops) -> Loops:
        bounded("an unrolling factor", self.factor, _LARGEST_FACTOR)
        loops.require(self.axis)
        if loops.is_outer(self.axis):
            loops = loops.isolated(self.axis)
            vectorized = any(nest.vector == self.axis for nest in loops.schedule.nests)
            lanes = lanes_for(loops.kernel, graph.machine.vector_bytes) if vectorized else 1
            loops = loops.with_whole_steps(self.axis, self.factor * lanes)
        pairs = zip(loops.kernel.stages, loops.schedule.nests, strict=True)
        return loops.with_nests(self.nest(loops, stage, nest) for stage, nest in pairs)


@dataclass(frozen=True)
class Vectorize(Reschedule):
    """Run the SIMD lanes along an axis, with a register block to suit. With no axis, generate scalar code."""

    axis: str | None

    plain_text = ("axis",)

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls(node.name, name) for name in (*(axis.name for axis in node.kernel.all_axes), None)]

    def changed(self, graph: Draft, loops: Loops) -> Loops:
        if self.axis is None:
            return loops.with_nests(Nest(unroll=nest.unroll) for nest in loops.schedule.nests)
        loops.require(self.axis)
        loops = loops.isolated(self.axis)
        kernel, layouts = loops.kernel, graph.layouts(graph[self.node])
        planner, outer = Planner(kernel, layouts, graph.setting), [loop_axis(kernel, s) for s in loops.schedule.loops]
        nests, reached = list(loops.schedule.nests), False
        for number, stage in enumerate(addressed(kernel, layouts, tuple(loop.axes for loop in loops.schedule.loops))):
            axes = [*outer, *stage.axes, *(axis for node in stage.outermost_reductions for axis in node.data[1])]
            if not stage.sequential and (vector := next((a for a in axes if a.name == self.axis), None)):
                nests[number], reached = planner.nest(stage, vector, outer), True
        if not reached:
            raise NotApplicable(f"the steps of {self.axis} in {self.node} must run one after another")
        for nest in nests:
            for name, steps in ((nest.vector, nest.vectors * planner.lanes), (nest.row, nest.rows)):
                if name and loops.is_outer(name):
                    loops = loops.with_whole_steps(name, steps)
        return loops.with_nests(nests)


@dataclass(frozen=True)
class Parallelize(Reschedule):
    """Share the tiles of these outer axes among the threads; the others become loops within a task. `()` is serial."""

    axes: tuple[str, ...]

    plain_text = ("axes",)

    def __post_init__(self) -> None:
        object.__setattr__(self, "axes", (self.axes,) if isinstance(self.axes, str) else tuple(self.axes))

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        names = tuple(axis.name for axis in node.kernel.axes)
        return [cls(node.name, axes) for axes in (*((name,) for name in names), names, ())]

    def changed(self, graph: Draft, loops: Loops) -> Loops:
        loops.require_outer(*self.axes)
        for axis in self.axes:
            loops = loops.isolated(axis)
        outer = [replace(loop, parallel=loop.name in self.axes) for loop in loops.schedule.loops]
        loops = loops.with_loops(sorted(outer, key=lambda loop: not loop.parallel))
        return replace(loops, schedule=replace(loops.schedule, threaded=bool(self.axes)))
