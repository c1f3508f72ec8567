"""Operators that only move elements. Absorbed into a reader, they become its index arithmetic."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from workbench.errors import InvalidGraph
from workbench.ir import ROW_MAJOR, Buffer, Int, Kernel, Operator, Requirement, Scalar, Shape
from workbench.ir.integers import maximum, minimum, product, total
from workbench.ir.kernel import grid, map_kernel
from workbench.ir.scalar import TRUE, all_of, as_scalar, inside, select
from workbench.ops.broadcasting import (
    broadcast_read,
    broadcast_requirements,
    broadcast_shape,
    no_negative_extent,
    with_item,
)


def unflatten(position: Int, shape: Shape) -> list[Int]:
    """The index of the element at a row-major position."""
    if 0 in shape:
        return [0] * len(shape)
    digits: list[Int] = []
    for extent in reversed(shape[1:]):
        digits.append(position % extent)
        position = position // extent
    return [position, *reversed(digits)] if shape else []


def _matching_runs(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """Cut both shapes into the shortest runs of dimensions that hold equally many elements."""
    old_start = new_start = 0
    for old_stop in range(1, len(old)):
        size = product(old[old_start:old_stop])
        for new_stop in range(new_start, len(new) + 1):
            if size != 0 and product(new[new_start:new_stop]) == size:
                yield slice(old_start, old_stop), slice(new_start, new_stop)
                old_start, new_start = old_stop, new_stop
                break
    yield slice(old_start, None), slice(new_start, None)


@dataclass(frozen=True)
class Copy(Operator):
    """The same elements, under another name or in another layout."""

    def define(self, *inputs: Buffer) -> Kernel:
        index = grid(inputs[0].shape)
        return map_kernel(inputs, index, inputs[0][index])


@dataclass(frozen=True)
class Reshape(Operator):
    shape: Shape

    def define(self, *inputs: Buffer) -> Kernel:
        (x,) = inputs
        index = grid(self.shape)
        source: list[Int] = []
        for old, new in _matching_runs(x.shape, self.shape):
            digits = unflatten(ROW_MAJOR.offset(self.shape[new], index[new]), x.shape[old])
            source += [0 if extent == 1 else digit for digit, extent in zip(digits, x.shape[old], strict=True)]
        return map_kernel(inputs, index, x[source])

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        reason = f"{list(inputs[0].shape)} cannot be reshaped to {list(self.shape)}"
        yield Requirement(inputs[0].type.size, "==", product(self.shape), reason)
        yield from no_negative_extent(self.shape, reason)


@dataclass(frozen=True)
class Transpose(Operator):
    order: tuple[int, ...]

    def define(self, *inputs: Buffer) -> Kernel:
        (x,) = inputs
        if sorted(self.order) != list(range(x.rank)):
            raise InvalidGraph(f"{list(self.order)} is not an order of {x.rank} dimensions")
        index = grid(tuple(x.shape[d] for d in self.order))
        return map_kernel(inputs, index, x[[index[self.order.index(d)] for d in range(x.rank)]])


@dataclass(frozen=True)
class Slice(Operator):
    """Along each dimension, `shape[d]` elements from `starts[d]`, `steps[d]` apart."""

    starts: tuple[Int, ...]
    steps: tuple[int, ...]
    shape: Shape

    def define(self, *inputs: Buffer) -> Kernel:
        index = grid(self.shape)
        source = [start + step * i for start, step, i in zip(self.starts, self.steps, index, strict=True)]
        return map_kernel(inputs, index, inputs[0][source])


@dataclass(frozen=True)
class Expand(Operator):
    """Broadcast against a shape."""

    shape: Shape

    def define(self, *inputs: Buffer) -> Kernel:
        index = grid(broadcast_shape(inputs[0].shape, self.shape))
        return map_kernel(inputs, index, broadcast_read(inputs[0], index))

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        yield from broadcast_requirements(inputs[0].shape, self.shape)
        yield from no_negative_extent(self.shape)


def first_that_holds(cases: Sequence[tuple[Scalar, Scalar]]) -> Scalar:
    """The value of the first `(condition, value)` whose condition holds, or else the last value."""
    result = cases[-1][1]
    for condition, value in reversed(cases[:-1]):
        result = select(condition, value, result)
    return result


@dataclass(frozen=True)
class Concat(Operator):
    axis: int

    def define(self, *inputs: Buffer) -> Kernel:
        shape = list(inputs[0].shape)
        shape[self.axis] = total(buffer.shape[self.axis] for buffer in inputs)
        index = grid(tuple(shape))
        cases = []
        start: Int = 0
        for buffer in inputs:
            position, extent = index[self.axis] - start, buffer.shape[self.axis]
            source = with_item(index, self.axis, 0 if extent == 1 else position)
            cases.append((as_scalar(position) < extent, buffer.load(source, inside(position, extent))))
            start = start + extent
        return map_kernel(inputs, index, first_that_holds(cases))

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        first = inputs[0]
        for other in inputs[1:]:
            reason = f"{first.type} and {other.type} cannot be joined along axis {self.axis}"
            yield Requirement(other.rank, "==", first.rank, reason)
            for d, (mine, theirs) in enumerate(zip(first.shape, other.shape, strict=False)):
                if d != self.axis:
                    yield Requirement(theirs, "==", mine, reason)


@dataclass(frozen=True)
class Pad(Operator):
    """Grow (or, by a negative amount, crop) each dimension. In `constant` mode a second operand is the fill."""

    before: tuple[Int, ...]
    after: tuple[Int, ...]
    mode: str = "constant"

    def shape(self, x: Buffer) -> Shape:
        return tuple(map(total, zip(self.before, x.shape, self.after, strict=True)))

    def define(self, *inputs: Buffer) -> Kernel:
        x = inputs[0]
        index = grid(self.shape(x))
        shifted = [position - before for position, before in zip(index, self.before, strict=True)]
        if self.mode == "constant":
            guard = all_of(map(inside, shifted, x.shape))
            fill = inputs[1].load([0] * inputs[1].rank, TRUE) if len(inputs) > 1 else 0
            return map_kernel(inputs, index, select(guard, x.load(shifted, guard), fill))
        sides = zip(shifted, x.shape, self.before, self.after, strict=True)
        return map_kernel(inputs, index, x[[self.fold_back(*side) for side in sides]])

    def fold_back(self, position: Int, extent: Int, before: Int, after: Int) -> Int:
        # Cropping comes first, so a mirror or a wrap sees only what is left.
        start = maximum(0, -before)
        position, extent = position - start, extent - start - maximum(0, -after)
        if self.mode == "edge":
            return start + minimum(maximum(position, 0), extent - 1)
        if self.mode == "wrap":
            return start + position % extent
        if self.mode != "reflect":
            raise InvalidGraph(f"there is no padding mode {self.mode!r}")
        period = maximum(2 * extent - 2, 1)
        phase = position % period
        return start + (position if before == after == 0 else minimum(phase, period - phase))

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        x = inputs[0]
        yield from (Requirement(fill.type.size, "==", 1, "the fill must be one value") for fill in inputs[1:])
        for extent, before, after, padded in zip(x.shape, self.before, self.after, self.shape(x), strict=True):
            yield Requirement(0, "<=", padded, "padding crops more than there is")
            if self.mode != "constant":
                left = extent + minimum(before, 0) + minimum(after, 0)
                yield Requirement(
                    minimum(padded, 1), "<=", maximum(left, 0), f"{self.mode} padding has nothing to repeat"
                )
