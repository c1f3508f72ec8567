"""Sums over all pairs of points, as of the forces between bodies."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from workbench.analysis.machine import Gpu
from workbench.analysis.work import is_long_sum
from workbench.errors import NotApplicable
from workbench.ir import Axis, Kernel, Node, Scalar, Stage, Store
from workbench.ir.integers import evaluate, product
from workbench.ir.primitives import PRIMITIVES, identity_of
from workbench.ir.scalar import TRUE, apply, const, iterate, loads, rewrite, walk
from workbench.ir.simplify import substitute
from workbench.transforms.base import AtNode, Draft, Keeps
from workbench.transforms.surgery import with_replaced, without_dead_stores

_MOST_SUMS = 4
_LEAST_POINTS = 256


def _summing(kernel: Kernel) -> Stage:
    return next((stage for stage in reversed(kernel.stages) if stage.reductions), kernel.stages[-1])


@dataclass(frozen=True)
class SumTogether(AtNode):
    """Take a kernel's last few sums, one for each coordinate, in one loop that computes what they share as it goes."""

    keeps = Keeps.ROUNDING
    differentiable = False
    benefit = "a row of pairs is stored, and read once for each coordinate"

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        kernel = node.kernel
        if isinstance(graph.machine, Gpu) or not kernel.locals or not cls(node.name).applies(graph):
            return []
        (total,), together = _summing(kernel).reductions, cls(node.name).kernel(graph)
        (summed,), loop = total.bound_axes, next(part for part in together.body if part.op == "loop")
        # The lanes will run along the outer axes, so what is read at each step must be the same for all.
        shared = all(load.axes.isdisjoint(kernel.axes) for load in loads(loop) if loop.data in load.axes)
        accurate = not is_long_sum(total.dtype, summed.extent)
        points = (evaluate(product(axis.extent for axis in axes), graph.sizes) for axes in (kernel.axes, [summed]))
        # The long chain of an exp or a logarithm overlaps better in a loop of its own.
        short = all(
            PRIMITIVES[part.op].cycles <= PRIMITIVES["sqrt"].cycles for part in walk([loop]) if part.op in PRIMITIVES
        )
        gains = len(together.locals) < len(kernel.locals) and shared and short and min(points) >= _LEAST_POINTS
        return [cls(node.name)] if gains and accurate else []

    def check(self, graph: Draft) -> None:
        kernel = graph.computed(self.node).kernel
        last = _summing(kernel)
        few = len(last.axes) == 1 and last.axes[0].extent in range(2, _MOST_SUMS + 1)
        if not few or len(last.reductions) != 1 or len(last.bound_axes) != 1:
            raise NotApplicable(f"{self.node} does not end in 2 to {_MOST_SUMS} reductions over one axis")
        written = [store.buffer for stage in kernel.stages for store in stage.stores]
        in_order = any(part.op == "loop" for part in kernel.body) or any(stage.sequential for stage in kernel.stages)
        if in_order or len(set(written)) < len(written):
            raise NotApplicable(f"{self.node} holds a loop, a scan or a scatter, or writes a buffer twice")

    def kernel(self, graph: Draft) -> Kernel:
        kernel = graph[self.node].kernel
        last = _summing(kernel)
        (coordinate,), (total,) = last.axes, last.reductions
        combiner, (summed,) = total.data
        places = range(evaluate(coordinate.extent, {}))

        rows = {s.buffer: s for stage in kernel.stages for s in stage.stores if s.dense_axes == stage.axes}

        def inlined(load: Scalar) -> Scalar:
            if (
                load.op != "load"
                or load.guard is not TRUE
                or load.data not in rows
                or load.data.rank != 1
                or not load.index[0].axes
            ):
                return load
            return substitute(rows[load.data].value, {rows[load.data].index[0].integer: load.index[0]})

        def step(at: Axis, *sums: Scalar) -> list[Scalar]:
            terms = (rewrite(substitute(total.args[0], {coordinate: place, summed: at}), inlined) for place in places)
            return [apply(combiner, old, term) for old, term in zip(sums, terms, strict=True)]

        sums = iterate(summed.extent, [const(identity_of(combiner, total.dtype), total.dtype)] * len(places), step)
        stores: list[Store] = []
        for place, result in zip(places, sums, strict=True):
            alone = Stage((), last.stores).substitute({coordinate: place})
            stores += with_replaced(alone, {substitute(total, {coordinate: place}): result}).stores
        stages = [Stage((), tuple(stores)) if stage is last else stage for stage in kernel.stages]
        return replace(kernel, stages=tuple(without_dead_stores(stages, kernel.outputs)), schedule=None, mapping=None)

    def rewrite(self, graph: Draft) -> None:
        node = graph[self.node]
        graph.replace(node, self.kernel(graph), node.inputs, label=node.label)
