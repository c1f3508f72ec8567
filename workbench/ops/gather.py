"""Reads whose indices are data. A negative index counts from the end; one out of range is an error at run time."""

from collections.abc import Iterable
from dataclasses import dataclass

from workbench.errors import InvalidGraph
from workbench.ir import Buffer, Kernel, Operator, Requirement
from workbench.ir.kernel import grid, map_kernel
from workbench.ir.scalar import checked
from workbench.ops.broadcasting import with_item


@dataclass(frozen=True)
class Gather(Operator):
    """`numpy.take(data, indices, axis)`."""

    axis: int = 0

    def define(self, *inputs: Buffer) -> Kernel:
        data, indices = inputs
        start, stop = self.axis, self.axis + indices.rank
        index = grid(data.shape[:start] + indices.shape + data.shape[start + 1 :])
        position = checked(indices[index[start:stop]], data.shape[self.axis])
        return map_kernel(inputs, index, data[[*index[:start], position, *index[stop:]]])


@dataclass(frozen=True)
class GatherElements(Operator):
    """`numpy.take_along_axis(data, indices, axis)`, without broadcasting."""

    axis: int = 0

    def define(self, *inputs: Buffer) -> Kernel:
        data, indices = inputs
        index = grid(indices.shape)
        position = checked(indices[index], data.shape[self.axis])
        return map_kernel(inputs, index, data[with_item(index, self.axis, position)])

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        data, indices = inputs
        reason = f"the indices {indices.type} do not fit the data {data.type}"
        yield Requirement(indices.rank, "==", data.rank, reason)
        for d, (wanted, there) in enumerate(zip(indices.shape, data.shape, strict=False)):
            if d != self.axis:
                yield Requirement(wanted, "<=", there, reason)


@dataclass(frozen=True)
class GatherND(Operator):
    """The last dimension of the indices holds an index into the data's dimensions after the shared batch ones."""

    batch_dims: int = 0

    def define(self, *inputs: Buffer) -> Kernel:
        data, indices = inputs
        batch, depth = self.batch_dims, indices.shape[-1]
        if not isinstance(depth, int) or batch + depth > data.rank:
            raise InvalidGraph(f"the indices {indices.type} do not fit the data {data.type}")
        index = grid(indices.shape[:-1] + data.shape[batch + depth :])
        lookup, rest = index[: indices.rank - 1], index[indices.rank - 1 :]
        positions = [checked(indices[[*lookup, d]], data.shape[batch + d]) for d in range(depth)]
        return map_kernel(inputs, index, data[[*index[:batch], *positions, *rest]])

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        data, indices = inputs
        return (
            Requirement(indices.shape[d], "==", data.shape[d], "batch sizes differ") for d in range(self.batch_dims)
        )
