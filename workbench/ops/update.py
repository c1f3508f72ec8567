"""Assignment to a slice, as a pure map."""

from collections.abc import Iterable
from dataclasses import dataclass

from workbench.ir import Buffer, Int, Kernel, Operator, Requirement, Shape
from workbench.ir.kernel import grid, map_kernel
from workbench.ir.scalar import TRUE, as_scalar, inside
from workbench.ops.broadcasting import broadcast_read, broadcast_requirements
from workbench.ops.views import first_that_holds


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
        within, place, kept = TRUE, [], []
        for position, start, step, extent in zip(index, self.starts, self.steps, self.shape, strict=True):
            distance, stride = (position - start, step) if step > 0 else (start - position, -step)
            hit = inside(distance, (extent - 1) * stride + 1) & as_scalar(distance % stride).eq(0)
            place.append(distance // stride)
            # One read for the border along each dimension: every guard is then a box, which estimates can count.
            kept.append((~hit, base.load(index, within & ~hit)))
            within = within & hit
        new = value.load(broadcast_read(value, place).index, within)
        return map_kernel(inputs, index, first_that_holds([*kept, (within, new)]))

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        return broadcast_requirements(self.shape, inputs[1].shape)
