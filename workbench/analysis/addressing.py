"""From logical indices to memory addresses, and how an address moves along an axis."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

from workbench.ir import Axis, Buffer, Int, Kernel, Layout, Loop, Scalar, Stage, integers
from workbench.ir.integers import axes_of, ceil_div, product, recombine, split_linear
from workbench.ir.kernel import loop_over
from workbench.ir.scalar import as_scalar, rewrite
from workbench.ir.simplify import simplify, substitute
from workbench.ops.views import unflatten

type Relocation = Callable[[Buffer, tuple[Scalar, ...]], tuple[Buffer, Scalar] | None]


def address(buffer: Buffer, layout: Layout, index: Sequence[Scalar]) -> Scalar:
    offset = layout.offset(
        buffer.shape, [position if position.integer is None else position.integer for position in index]
    )
    return simplify(offset) if isinstance(offset, Scalar) else as_scalar(recombine(offset))


def relocate(stage: Stage, relocation: Relocation) -> Stage:
    """Move reads and writes to the flat buffer and address that `relocation` gives, where it gives one."""

    def rule(node: Scalar) -> Scalar:
        moved = relocation(node.data, node.index) if node.op == "load" else None
        return node if moved is None else moved[0].load([moved[1]], node.guard)

    stores = []
    for store in stage.map(lambda root: rewrite(root, rule)).stores:
        moved = relocation(store.buffer, store.index)
        stores.append(store if moved is None else replace(store, buffer=moved[0], index=(moved[1],)))
    return Stage(stage.axes, tuple(stores))


def digits_of(position: Int, extents: tuple[Int, ...]) -> list[Int]:
    """The index of a point of loops that run as one. Loops over nothing have no points, so any answer will do."""
    return unflatten(position, tuple(1 if extent == 0 else extent for extent in extents))


def in_memory_order(kernel: Kernel, layouts: tuple[Layout, ...]) -> list[Axis]:
    """The outer axes, from the slowest in the first output's memory to the fastest."""
    result = next(s for stage in kernel.stages for s in stage.stores if s.buffer == kernel.outputs[0])
    order = layouts[len(kernel.inputs)].dimensions(result.buffer.rank)
    return list(dict.fromkeys(axis for d in order for axis in kernel.axes if axis in result.index[d].axes))


def loop_axis(kernel: Kernel, loop: Loop) -> Axis:
    extents = {axis.name: axis.extent for axis in kernel.axes}
    return Axis(loop.name, product(extents[name] for name in loop.axes))


@lru_cache(maxsize=1 << 12)
def addressed(kernel: Kernel, layouts: tuple[Layout, ...], groups: tuple[tuple[str, ...], ...]) -> tuple[Stage, ...]:
    """The stages with each group of outer axes collapsed into one, and inputs and outputs as flat memory."""
    by_name = {axis.name: axis for axis in kernel.axes}
    digits: dict[Axis, Int] = {}
    for group in groups:
        axes = [by_name[name] for name in group]
        if len(axes) > 1:
            collapsed = loop_axis(kernel, Loop(group))
            digits.update(zip(axes, digits_of(collapsed, tuple(axis.extent for axis in axes)), strict=True))
    placed = dict(zip(kernel.inputs + kernel.outputs, layouts, strict=True))

    def flat(buffer: Buffer, index: tuple[Scalar, ...]) -> tuple[Buffer, Scalar] | None:
        if (layout := placed.get(buffer)) is None:
            return None
        return replace(buffer, shape=(product(layout.stored_shape(buffer.shape)),)), address(buffer, layout, index)

    return tuple(relocate(stage.substitute(digits) if digits else stage, flat) for stage in kernel.stages)


def stride(position: Scalar, axis: Axis) -> Int | None:
    """How far `position` moves for each step along `axis`, if always equally far."""
    if axis not in position.axes:
        return 0
    if position.integer is not None:
        slope, rest = split_linear(position.integer, axis)
        return None if axis in axes_of(slope) | axes_of(rest) else slope
    if position.op == "add":
        left, right = (stride(arg, axis) for arg in position.args)
        return None if left is None or right is None else left + right
    return None


@lru_cache(maxsize=1 << 14)
def lane_stride(position: Scalar, axis: Axis, lanes: int) -> Int | None:
    """The stride within one aligned vector along `axis`. A blocked layout has one, though it has none overall."""
    lane = Axis("(lane)", lanes)
    return stride(substitute(position, {axis: lanes * loop_over(axis.name, ceil_div(axis.extent, lanes)) + lane}), lane)


@lru_cache(maxsize=1 << 14)
def repeating_lanes(position: Scalar, axis: Axis, lanes: int) -> tuple[Int, ...] | None:
    """Each lane's distance from the first, if lanes share neighbouring elements in order, as in upsampling."""
    if position.integer is None or stride(position, axis) is not None:
        return None
    start = lanes * loop_over(axis.name, ceil_div(axis.extent, lanes))
    places = [integers.substitute(position.integer, {axis: start + lane}) for lane in range(lanes)]
    steps = {after - before for before, after in pairwise(places)}
    return tuple(place - places[0] for place in places) if steps == {0, 1} else None
