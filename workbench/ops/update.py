"""Assignment to a slice, as a pure map."""

from collections.abc import Iterable
from dataclasses import dataclass

from workbench.ir import Buffer, Int, Kernel, Operator, Requirement, Shape
from workbench.ir.kernel import grid, map_kernel
from workbench.ir.scalar import all_of, as_scalar, inside, select
from workbench.ir.simplify import simplify
from workbench.ops.broadcasting import broadcast_read, broadcast_requirements


@dataclass(frozen=True)
class UpdateSlice(Operator):
    """The first operand, with the elements that `Slice(starts, steps, shape)` reads replaced by the second, broadcast.

    Each element is read from one operand only. So once the new elements are fused in, a sweep of a stencil is one
    pass, which touches the old array along its border alone.
    """

    starts: tuple[Int, ...]
    steps: tuple[int, ...]
    shape: Shape

    @property
    def label(self) -> str:
        return "assign"

    def define(self, *inputs: Buffer) -> Kernel:
        base, value = inputs
        index = grid(base.shape)
        conditions, place = [], []
        for position, start, step, extent in zip(index, self.starts, self.steps, self.shape, strict=True):
            distance, stride = (position - start, step) if step > 0 else (start - position, -step)
            conditions += [inside(distance, (extent - 1) * stride + 1), as_scalar(distance % stride).eq(0)]
            place.append(distance // stride)
        within = simplify(all_of(conditions))
        new = value.load(broadcast_read(value, place).index, within)
        return map_kernel(inputs, index, select(within, new, base.load(index, ~within)))

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        return broadcast_requirements(self.shape, inputs[1].shape)
