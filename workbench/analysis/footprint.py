"""How many distinct elements of a buffer a kernel touches.

A single access with a plain affine index has a closed form in the sizes. Anything else that is affine or
quasi-affine (overlapping accesses, padding, division) is counted by enumerating each group of linked dimensions on
its own, once the sizes are numbers. What is left, such as a gather, gets an upper bound and is marked inexact.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from workbench.errors import InputError
from workbench.ir import ROW_MAJOR, Axis, Buffer, Int, Kernel, Scalar
from workbench.ir.evaluate import evaluate_kernel
from workbench.ir.integers import axes_of, fold, is_nonnegative, minimum, product, recombine, split_linear, total
from workbench.ir.kernel import map_kernel
from workbench.ir.scalar import TRUE, all_of, as_scalar, conjuncts, select, walk
from workbench.ir.types import concrete

_MOST_POINTS = 1 << 22  # to enumerate in one group of dimensions, over all accesses


@dataclass(frozen=True)
class Count:
    value: Int
    exact: bool = True


@dataclass(frozen=True)
class Access:
    index: tuple[Scalar, ...]
    guard: Scalar = TRUE

    @property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(position.axes for position in self.index))


@lru_cache(maxsize=1 << 12)
def footprints(kernel: Kernel) -> tuple[Count, ...]:
    """Elements read of each input, then elements written of each output."""
    if kernel.is_opaque:
        return tuple(Count(buffer.type.size, exact=False) for buffer in kernel.inputs + kernel.outputs)
    accesses: dict[Buffer, dict[Access, None]] = defaultdict(dict)
    for stage in kernel.stages:
        for load in stage.loads:
            accesses[load.data][Access(load.index, load.guard)] = None
        for store in stage.stores:
            accesses[store.buffer][Access(store.index)] = None
    return tuple(footprint(buffer, list(accesses[buffer])) for buffer in kernel.inputs + kernel.outputs)


def footprint(buffer: Buffer, accesses: Sequence[Access]) -> Count:
    closed = [_closed_form(buffer, access) for access in accesses]
    if buffer.type.size in closed:
        return Count(buffer.type.size)
    if len(closed) <= 1 and None not in closed:
        return Count(total(count for count in closed if count is not None))
    if (counted := _enumerate(buffer, accesses)) is not None:
        return Count(counted)
    at_most = (
        product(axis.extent for axis in access.axes) if count is None else count
        for access, count in zip(accesses, closed, strict=True)
    )
    return Count(minimum(total(at_most), buffer.type.size), exact=False)


def _linked_dimensions(rank: int, accesses: Iterable[Access]) -> list[list[int]]:
    """Groups of dimensions such that, in each access, no axis and no condition reaches into two groups."""
    group_of: dict[object, set[object]] = {d: {d} for d in range(rank)}
    for number, access in enumerate(accesses):
        links: list[list[object]] = [[d, *((number, a) for a in each.axes)] for d, each in enumerate(access.index)]
        links += [[(number, axis) for axis in condition.axes] for condition in conjuncts(access.guard)]
        for link in links:
            joined = set[object]().union(*(group_of.get(member, {member}) for member in link))
            group_of.update(dict.fromkeys(joined, joined))
    groups = (tuple(d for d in range(rank) if d in group_of[first]) for first in range(rank))
    return [list(group) for group in dict.fromkeys(groups)]


def _closed_form(buffer: Buffer, access: Access) -> Int | None:
    places = [position.integer for position in access.index]
    if access.guard is not TRUE or None in places:
        return None
    count: Int = 1
    for group in _linked_dimensions(buffer.rank, [access]):
        offset = recombine(ROW_MAJOR.offset(tuple(buffer.shape[d] for d in group), [places[d] for d in group]))
        if (distinct := _distinct_values(offset)) is None:
            return None
        count = count * distinct
    return count


def _distinct_values(offset: Int) -> Int | None:
    """For a sum of axes times strides in which no two points meet, as with the digits of a number."""
    strides: list[tuple[Int, Int]] = []
    for axis in axes_of(offset):
        slope, offset = split_linear(offset, axis)
        if axes_of(slope):
            return None
        strides.append((slope if is_nonnegative(slope) else -slope, axis.extent))
    if axes_of(offset):
        return None
    strides.sort(key=lambda each: fold(each[0], lambda symbol: 1 << 20))
    reach: Int = 1
    for step, extent in strides:
        if not is_nonnegative(step - reach):
            return None
        reach = reach + step * (extent - 1)
    return product(extent for _, extent in strides)


def _enumerate(buffer: Buffer, accesses: Sequence[Access]) -> int | None:
    roots = [root for access in accesses for root in (*access.index, access.guard)]
    axes = frozenset[Axis]().union(*(root.axes for root in roots))
    from_data = any(node.op in ("load", "carried") for node in walk(roots))
    if from_data or not all(isinstance(extent, int) for extent in (*buffer.shape, *(a.extent for a in axes))):
        return None
    # An element is touched if one access reaches it in every group. So count, group by group, how many elements each
    # set of accesses (a bit mask) has in common.
    common = {(1 << len(accesses)) - 1: 1}
    for group in [[], *_linked_dimensions(buffer.rank, accesses)]:
        reached = [_offsets(buffer, access, group, _MOST_POINTS // len(accesses)) for access in accesses]
        if any(offsets is None for offsets in reached):
            return None
        narrowed: dict[int, int] = defaultdict(int)
        for row, elements in _memberships([offsets for offsets in reached if offsets is not None]):
            mask = sum(1 << number for number, member in enumerate(row) if member)
            for earlier, count in common.items():
                narrowed[earlier & mask] += count * elements
        common = narrowed
    return sum(count for mask, count in common.items() if mask)


def _memberships(reached: Sequence[np.ndarray]) -> Iterable[tuple[bytes, int]]:
    """For each combination of these sets, as a byte for each, how many places lie in just those."""
    everything, places = np.unique(np.concatenate(reached), return_inverse=True)
    member = np.zeros((len(everything), len(reached)), bool)
    member[places, np.repeat(np.arange(len(reached)), list(map(len, reached)))] = True
    return Counter(member.view(f"V{len(reached)}").ravel().tolist()).items()


def _offsets(buffer: Buffer, access: Access, group: list[int], most: int) -> np.ndarray | None:
    """The places within a group of dimensions that an access reaches. The empty group takes the loose conditions."""
    conditions = conjuncts(access.guard)
    axes = set[Axis]().union(*(access.index[d].axes for d in (group or range(buffer.rank))))
    for _ in conditions:
        axes.update(*(each.axes for each in conditions if not axes.isdisjoint(each.axes)))
    conditions = [each for each in conditions if axes.isdisjoint(each.axes) != bool(group)]
    points = sorted(axes if group else set[Axis]().union(*(each.axes for each in conditions)), key=lambda a: a.order)
    offset = as_scalar(ROW_MAJOR.offset(tuple(buffer.shape[d] for d in group), [access.index[d] for d in group]))
    kernel = map_kernel((), points, select(all_of(conditions), offset, -1))
    if kernel.symbols or math.prod(concrete(kernel.outputs[0].shape, {})) > most:
        return None
    try:
        (offsets,) = evaluate_kernel(kernel, [], {})
    except InputError:  # a computed index is out of range, which is for a run to report
        return None
    return offsets[offsets >= 0]
