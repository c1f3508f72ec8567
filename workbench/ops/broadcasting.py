"""Symbolic shapes and their axes, with NumPy's broadcasting.

Only an extent that is the constant 1 stretches. Two extents that merely might be equal are required to be.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from workbench.errors import InvalidGraph
from workbench.ir import Buffer, Int, Requirement, Scalar, Shape


def common_extent(extents: Iterable[Int]) -> Int:
    """The simplest of extents that must agree."""
    return min((e for e in extents if e != 1), key=lambda e: (not isinstance(e, int), len(str(e)), str(e)), default=1)


def agreement(extents: Sequence[Int], reason: str) -> Iterator[Requirement]:
    common = common_extent(extents)
    return (Requirement(extent, "==", common, reason) for extent in extents if extent not in (1, common))


def _columns(shapes: Sequence[Shape]) -> list[list[Int]]:
    rank = max(map(len, shapes), default=0)
    return [[shape[d] for shape in shapes if len(shape) >= -d] for d in range(-rank, 0)]


def broadcast_shape(*shapes: Shape) -> Shape:
    return tuple(map(common_extent, _columns(shapes)))


def broadcast_requirements(*shapes: Shape) -> Iterator[Requirement]:
    reason = f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast"
    return (requirement for column in _columns(shapes) for requirement in agreement(column, reason))


def no_negative_extent(shape: Shape, reason: str = "an extent is negative") -> Iterator[Requirement]:
    return (Requirement(0, "<=", extent, reason) for extent in shape)


def broadcast_read(buffer: Buffer, index: Sequence[Int]) -> Scalar:
    own = index[len(index) - buffer.rank :]
    return buffer[[0 if extent == 1 else position for position, extent in zip(own, buffer.shape, strict=True)]]


def stretches_to(shape: Shape, target: Shape) -> bool:
    """Whether broadcasting `shape` against `target` gives `target`."""
    return len(shape) <= len(target) and broadcast_shape(shape, target) == target


def with_item(items: Sequence[Any], place: int, item: Any) -> list[Any]:
    """A copy of an index or a shape with one entry replaced."""
    return [*items[:place], item, *items[place + 1 :]]


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidGraph(f"axis {axis} does not exist in a tensor of rank {rank}")
    return axis % rank


def normalize_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    return tuple(sorted({normalize_axis(axis, rank) for axis in axes}))
