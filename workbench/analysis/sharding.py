"""What one rank reads and writes when a kernel's axes are split, found from its index expressions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce

from workbench.errors import NotApplicable
from workbench.ir import Axis, Buffer, Int, Kernel, Scalar, Stage, Symbol
from workbench.ir.graph import close_match
from workbench.ir.integers import Expr, bounds, maximum, minimum, split_linear, substitute, symbols_of
from workbench.ir.placement import PLACE, REPLICATED, Blocks, Grid, Partial, Placement, State, Window, block_start
from workbench.ops.communication import Split

# A block, in units: bounds come out far simpler in these than in the formulas that they stand for.
_FIRST, _COUNT = Symbol("<first>"), Symbol("<count>")


@dataclass(frozen=True)
class Sharding:
    """The least that each rank needs of each input, and where the outputs then lie."""

    needs: tuple[Placement, ...]
    results: tuple[Placement, ...]


def block_placement(grid: Grid, along: int, split: Split) -> Placement:
    """Of the split axis itself, as if it were an array."""
    return Placement.everywhere(grid).with_state(along, Blocks(0, split.unit))


def stages_over(kernel: Kernel, axis: Axis) -> list[Stage]:
    """Those whose work is shared out with the axis."""
    if axis in kernel.axes:
        return list(kernel.stages)
    return [stage for stage in kernel.stages if axis in stage.axes] or list(kernel.stages)


def reduction_over(kernel: Kernel, axis: Axis) -> Scalar | None:
    """The one reduction that runs along the axis, if it can be computed by a map of its own."""
    if not kernel.is_map:
        return None
    (stage,) = kernel.stages
    binders = [node for node in stage.body if axis in node.bound_axes]
    return binders[0] if len(binders) == 1 and binders[0] in stage.outermost_reductions else None


def _is_parallel(kernel: Kernel, axis: Axis) -> bool:
    writers = [stage for stage in kernel.stages if any(store.buffer in kernel.outputs for store in stage.stores)]
    return axis in kernel.axes or (
        writers == [stage for stage in kernel.stages if axis in stage.axes]
        and not any(stage.sequential or store.buffer in kernel.locals for stage in writers for store in stage.stores)
    )


@lru_cache(maxsize=1 << 12)
def splittable_axes(kernel: Kernel) -> dict[str, Axis]:
    """By name: the parallel ones, then those of reductions."""
    axes = [axis for axis in kernel.all_axes if _is_parallel(kernel, axis)]
    axes += [axis for axis in kernel.all_axes if reduction_over(kernel, axis)]
    return {axis.name: axis for axis in axes}


def _reach(position: Scalar, axis: Axis, unit: Int) -> tuple[Int, Int] | None:
    """The range that an index covers over one block, if it moves with the block."""
    if not isinstance(place := position.integer, Expr) or axis not in place.axes:
        return None
    low, high = bounds(substitute(place, {axis: unit * _FIRST + Axis(axis.name, unit * _COUNT)}))
    return None if low is None or high is None or _FIRST not in symbols_of(low) else (low, high + 1)


@dataclass(frozen=True)
class Reach:
    """An axis's units from `first` up to `last` read from `stride * first + low` up to `stride * last + high`."""

    stride: int
    low: Int
    high: Int


def linear_reach(positions: Sequence[Scalar], axis: Axis, unit: Int) -> Reach | None:
    """Of these indices together, if all move along with the axis at one steady rate."""
    reaches = [reach for position in positions if (reach := _reach(position, axis, unit))]
    if not reaches or len(reaches) < len(positions):
        return None
    stride, _ = split_linear(reaches[0][0], _FIRST)
    low = reduce(minimum, (start - stride * _FIRST for start, _ in reaches))
    high = reduce(maximum, (stop - stride * (_FIRST + _COUNT) for _, stop in reaches))
    is_steady = (symbols_of(low) | symbols_of(high)).isdisjoint({_FIRST, _COUNT})
    return Reach(stride, low, high) if is_steady and isinstance(stride, int) and stride > 0 else None


def _touched(buffer: Buffer, indices: Sequence[Sequence[Scalar]], axis: Axis, unit: Int, parts: int) -> State:
    units = axis.extent // unit
    for dimension, extent in enumerate(buffer.shape if indices else ()):
        reaches = [reach for index in indices if (reach := _reach(index[dimension], axis, unit))]
        if len(reaches) < len(indices):
            continue
        start, stop = reduce(minimum, (low for low, _ in reaches)), reduce(maximum, (high for _, high in reaches))
        scale, _ = split_linear(start, _FIRST)
        tiles = start == scale * _FIRST and stop == scale * (_FIRST + _COUNT) and scale * units == extent
        if tiles and extent // scale == units:
            return Blocks(dimension, scale)
        start = minimum(maximum(start, 0), extent)
        stop = maximum(minimum(stop, extent), start)
        first, following = (block_start(units, parts, place) for place in (PLACE, PLACE + 1))
        block = {_FIRST: first, _COUNT: following - first}
        return Window(dimension, substitute(start, block), substitute(stop, block))
    return REPLICATED


@lru_cache(maxsize=1 << 13)
def states_under(kernel: Kernel, split: Split, parts: int) -> tuple[tuple[State, ...], tuple[State, ...]]:
    """Along one grid axis of `parts` ranks: what is needed of each input, and the state of each output."""
    axes = splittable_axes(kernel)
    if split.axis not in axes:
        if any(axis.name == split.axis for axis in kernel.all_axes):
            raise NotApplicable(f"later work in the kernel needs all of {split.axis}; it can split {list(axes)}")
        raise NotApplicable(f"there is no axis {split.axis!r} (there are {list(axes)}){close_match(split.axis, axes)}")
    axis, unit = axes[split.axis], split.unit
    if not isinstance(unit, int | Expr) or (isinstance(unit, int) and unit < 1) or axis.extent % unit != 0:
        raise NotApplicable(f"the extent of {axis}, {axis.extent}, is not a multiple of {unit!r}")
    shared = stages_over(kernel, axis)

    def need(buffer: Buffer) -> State:
        reads = [(stage, load.index) for stage in kernel.stages for load in stage.loads if load.data == buffer]
        if any(stage not in shared for stage, _ in reads):
            return REPLICATED
        return _touched(buffer, [index for _, index in reads], axis, unit, parts)

    def result(buffer: Buffer) -> State:
        if reduction := reduction_over(kernel, axis):
            return Partial(reduction.data[0])
        writes = [store.index for stage in shared for store in stage.stores if store.buffer == buffer]
        if not isinstance(state := _touched(buffer, writes, axis, unit, parts), Blocks):
            raise NotApplicable(f"a block of {axis} does not write one block of the result")
        return state

    return tuple(map(need, kernel.inputs)), tuple(map(result, kernel.outputs))


def _clashes(placement: Placement, state: State) -> bool:
    return isinstance(state, Blocks | Window) and any(c.dimension == state.dimension for c in placement.cuts.values())


@lru_cache(maxsize=1 << 13)
def sharding(kernel: Kernel, grid: Grid, splits: tuple[Split | None, ...]) -> Sharding:
    """Raises `NotApplicable` if the kernel cannot be split in this way."""
    needs = [Placement.everywhere(grid)] * len(kernel.inputs)
    results = [Placement.everywhere(grid)] * len(kernel.outputs)
    chosen = {along: split for along, split in enumerate(splits) if split}
    for along, split in chosen.items():
        reads, writes = states_under(kernel, split, grid[along])
        if any(map(_clashes, results, writes)):
            raise NotApplicable("two axes of the grid would cut the same dimension of the result")
        needs = [
            need if _clashes(need, state) else need.with_state(along, state)
            for need, state in zip(needs, reads, strict=True)
        ]
        results = [result.with_state(along, state) for result, state in zip(results, writes, strict=True)]
    axes = [splittable_axes(kernel)[split.axis] for split in chosen.values()]
    if len(set(axes)) < len(axes) or len({reduction_over(kernel, axis) for axis in axes} - {None}) > 1:
        raise NotApplicable("each axis of the grid needs an axis of its own, and only one reduction can be split")
    return Sharding(tuple(needs), tuple(results))
