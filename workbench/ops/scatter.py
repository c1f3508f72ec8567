"""Writes whose indices are data, into a copy. Indices are checked, and count from the end if negative.

Operands are data, indices and updates. `combine` is `add`, `mul`, `min` or `max`; without it the last write wins.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from workbench.errors import InvalidGraph
from workbench.ir import Buffer, Int, Kernel, Operator, Requirement, Stage
from workbench.ir.kernel import grid, real_axes, stage, store
from workbench.ir.scalar import checked
from workbench.ops.broadcasting import with_item
from workbench.ops.gather import GatherElements


def _copy(data: Buffer, outer: Sequence[Int]) -> tuple[Buffer, Stage]:
    result = Buffer("out0", data.dtype, data.shape)
    inner = grid(data.shape)[len(outer) :]
    return result, stage(inner, store(result, [*outer, *inner], data[[*outer, *inner]]))


def _same_shape(updates: Buffer, wanted: Sequence[Int]) -> Iterable[Requirement]:
    reason = f"the updates {updates.type} must have the shape {list(wanted)}"
    yield Requirement(updates.rank, "==", len(wanted), reason)
    yield from (Requirement(mine, "==", theirs, reason) for mine, theirs in zip(updates.shape, wanted, strict=False))


@dataclass(frozen=True)
class ScatterElements(Operator):
    """`numpy.put_along_axis(data, indices, updates, axis)`, without broadcasting."""

    axis: int = 0
    combine: str | None = None

    def define(self, *inputs: Buffer) -> Kernel:
        data, indices, updates = inputs
        if not data.rank == indices.rank == updates.rank:
            raise InvalidGraph(f"the data {data.type}, indices {indices.type} and updates differ in rank")
        # Leading dimensions that the indices cover in full are independent, so threads can share them out.
        shared = next(d for d in range(data.rank) if d == self.axis or indices.shape[d] != data.shape[d])
        outer, inner = grid(data.shape)[:shared], grid(indices.shape, "u")[shared:]
        result, copy = _copy(data, outer)
        source = [*outer, *inner]
        position = checked(indices[source], data.shape[self.axis])
        target = with_item(source, self.axis, position)
        write = stage(inner, store(result, target, updates[source], combine=self.combine))
        return Kernel(inputs, (result,), real_axes(outer), (copy, write))

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        data, indices, updates = inputs
        yield from GatherElements(self.axis).requirements(data, indices)
        yield from _same_shape(updates, indices.shape)


@dataclass(frozen=True)
class ScatterND(Operator):
    """The last dimension of the indices holds an index into the data's first dimensions; updates are whole slices."""

    combine: str | None = None

    @staticmethod
    def _depth(data: Buffer, indices: Buffer, updates: Buffer) -> int:
        depth = indices.shape[-1] if indices.rank else None
        if not isinstance(depth, int) or depth > data.rank or updates.rank != indices.rank - 1 + data.rank - depth:
            raise InvalidGraph(f"the indices {indices.type} and updates {updates.type} do not fit the data {data.type}")
        return depth

    def define(self, *inputs: Buffer) -> Kernel:
        data, indices, updates = inputs
        result, copy = _copy(data, ())
        source = grid(updates.shape, "u")
        lookup, rest = source[: indices.rank - 1], source[indices.rank - 1 :]
        positions = [checked(indices[[*lookup, d]], data.shape[d]) for d in range(self._depth(*inputs))]
        write = stage(source, store(result, [*positions, *rest], updates[source], combine=self.combine))
        return Kernel(inputs, (result,), (), (copy, write))

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        data, indices, updates = inputs
        return _same_shape(updates, indices.shape[:-1] + data.shape[self._depth(*inputs) :])
