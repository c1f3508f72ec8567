"""How a kernel's reads and writes move through memory as a GPU's threads move along its axes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from workbench.analysis.addressing import digits_of, stride
from workbench.ir import Axis, Int, Scalar, Stage
from workbench.ir.integers import ceil_div, product
from workbench.ir.integers import substitute as substitute_integer
from workbench.ir.kernel import loop_over, real_axes
from workbench.ir.scalar import loads
from workbench.ir.simplify import substitute

_PATCH = 16


def lanes_of(lane: Int) -> int:
    return lane.extent if isinstance(lane, Axis) and isinstance(lane.extent, int) else 1


def _is_multiple(position: Scalar, count: int) -> bool:
    if position.integer is not None:
        return position.integer % count == 0
    parts = (_is_multiple(arg, count) for arg in position.args)
    return all(parts) if position.op == "add" else position.op == "mul" and any(parts)


def is_pack(load: Scalar, lane: Int) -> bool:
    """Whether all lanes of a load from flat memory are one aligned vector, which is all there or all outside."""
    if not isinstance(lane, Axis) or load.op != "load" or len(load.index) != 1 or lane in load.guard.axes:
        return False
    return stride(load.index[0], lane) == 1 and _is_multiple(substitute(load.index[0], {lane: 0}), lanes_of(lane))


def first_step(load: Scalar, axis: Axis) -> Int | None:
    """How far a load from flat memory moves with the first step along `axis`, unless that depends on data."""
    start = dict.fromkeys(load.index[-1].axes, 0) if load.index else {}
    if axis not in start:
        return 0
    if (steady := stride(load.index[-1], axis)) is not None:
        return steady
    before, after = (substitute(load.index[-1], start | {axis: place}).integer for place in (0, 1))
    return None if before is None or after is None else after - before


def reads_along(value: Scalar, axis: Axis) -> bool:
    return any(first_step(load, axis) == 1 for load in loads(value))


@dataclass(frozen=True)
class Collapsed:
    """Axes as one loop over `count` items, each a pack of lanes. `item` or `lane` is 0 where there is only one."""

    item: Int
    lane: Int
    count: Int
    digits: dict[Axis, Int]


def collapsed(axes: Sequence[Axis], roots: Iterable[Scalar] = (), vector: int = 1, name: str = "") -> Collapsed:
    """With the longest packs, up to `vector`, that any load in `roots` can use."""
    extents, read = tuple(axis.extent for axis in axes), loads(*roots) if vector > 1 else []
    name, whole = name or "_".join(axis.name for axis in axes), Axis("(whole)", product(extents))
    digits = dict(zip(axes, digits_of(whole, extents), strict=True))
    while True:
        if whole.extent % vector == 0:
            item, lane = loop_over(f"({name})", whole.extent // vector), loop_over(f"({name} lane)", vector)
            packed = {axis: substitute_integer(digit, {whole: vector * item + lane}) for axis, digit in digits.items()}
            if vector == 1 or any(is_pack(substitute(load, packed), lane) for load in read):
                return Collapsed(item, lane, whole.extent // vector, packed)
        vector //= 2


def is_atomic(stage: Stage) -> bool:
    """Whether a stage only combines into memory, in types that have atomic instructions."""
    return all(s.combine and not s.running and s.buffer.dtype.itemsize >= 4 for s in stage.stores)


def is_one_scan(stage: Stage) -> bool:
    """Whether a stage is a single scan along its only axis, of which each member of a team can take a stretch."""
    return len(stage.stores) == 1 and stage.axes == (stage.stores[0].running,)


def independent_axes(stage: Stage, *, atomics: bool = False) -> list[Axis]:
    """Those of a stage's own axes along which no two points touch the same element, so that threads can share them."""
    if not stage.sequential or (atomics and is_atomic(stage)):
        return list(stage.axes)
    scanned = {store.running for store in stage.stores}
    buffers = [store.buffer for store in stage.stores]

    def separates(axis: Axis) -> bool:
        return all(store.running or any(p.integer is axis for p in store.index) for store in stage.stores)

    apart = len(set(buffers)) == len(buffers)
    return [axis for axis in stage.axes if apart and axis not in scanned and separates(axis)]


def in_patches(order: Sequence[Axis], stage: Stage) -> tuple[list[Axis], dict[Axis, Int]]:
    """The axes of a map, cut so that a warp covers a patch if it transposes: it then uses all that it fetches."""
    long = [axis for axis in order if not isinstance(axis.extent, int) or axis.extent >= _PATCH]
    if not long or long[-1] is not order[-1] or stage.bound_axes:
        return list(order), {}
    strided = [load for load in stage.loads if first_step(load, order[-1]) not in (0, 1, -1, 2, None)]
    other = next((axis for axis in reversed(long) if any(first_step(load, axis) == 1 for load in strided)), None)
    if other is None:
        return list(order), {}
    lengths = {other: _PATCH // 2, order[-1]: _PATCH}
    patches = {axis: loop_over(f"({axis.name} patch)", ceil_div(axis.extent, n)) for axis, n in lengths.items()}
    within = {axis: Axis(f"({axis.name} in patch)", n) for axis, n in lengths.items()}
    axes = real_axes([*(patches.get(axis, axis) for axis in order), *within.values()])
    return list(axes), {axis: n * patches[axis] + within[axis] for axis, n in lengths.items()}
