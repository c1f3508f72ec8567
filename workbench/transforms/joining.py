"""Making one kernel of two: by computing values where they are read, or by running stages under shared axes.

These functions see kernels and how they are wired, not the graph, so every repeat of a layer reuses their result.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from workbench.errors import NotApplicable
from workbench.ir import Axis, Buffer, Kernel, Scalar, Stage, Store
from workbench.ir.integers import product
from workbench.ir.kernel import unused_names
from workbench.ir.scalar import TRUE, guarded, rewrite, select, walk
from workbench.ir.simplify import simplify, substitute
from workbench.transforms.surgery import Part, Sealed, apart, is_operand, moved, opened, pushed_down, seal, value_number


@dataclass(frozen=True)
class Pair:
    """Two kernels with a number for the value at each input and output. The values in `kept` are needed elsewhere."""

    producer: Kernel
    consumer: Kernel
    producer_values: tuple[int, ...]
    consumer_values: tuple[int, ...]
    kept: frozenset[int]


def _computed_in_place(reader: Stage, writer: Stage, outer: Sequence[Axis]) -> Stage:
    """`reader`, with each load of what `writer` stores replaced by the stored expression."""
    stores = {store.buffer: store for store in writer.stores}
    renamed = apart(writer.bound_axes, [*outer, *reader.axes, *reader.bound_axes])

    def rule(node: Scalar) -> Scalar:
        if node.op != "load" or (store := stores.get(node.data)) is None:
            return node
        places = {axis: place for axis, place in zip(store.dense_axes or (), node.index, strict=True) if axis}
        value = substitute(store.value, {**renamed, **places})
        # An index that is out of range must fail even where every element is the same.
        for check in [part for part in walk(node.index) if part.op == "checked" and part not in walk([value])]:
            value = select(check >= 0, value, 0)
        return value if node.guard is TRUE else select(node.guard, guarded(value, node.guard), 0)

    return reader.map(lambda root: simplify(rewrite(root, rule)))


@lru_cache(maxsize=1 << 12)
def inline(pair: Pair) -> Sealed:
    """The consumer, computing what it read from the producer, which must be a map."""
    producer, consumer = opened(pair.producer, pair.producer_values), opened(pair.consumer, pair.consumer_values)
    stages = [_computed_in_place(stage, producer.stages[0], consumer.axes) for stage in consumer.stages]
    return seal(consumer.axes, stages, consumer.outputs)


def _shared_axes(producer: Part, consumer: Part, passed: Mapping[Buffer, Store]) -> dict[Axis, Axis]:
    """The producer's outer axes along which the consumer reads only what the same point wrote, and their twins."""
    reads = [load for stage in consumer.stages for load in stage.loads if load.data in passed]
    shared: dict[Axis, Axis] = {}
    for axis in producer.axes:
        places = {load.index[(passed[load.data].dense_axes or ()).index(axis)].integer for load in reads}
        twin = places.pop() if len(places) == 1 else None
        if (
            isinstance(twin, Axis)
            and twin in consumer.axes
            and twin.extent == axis.extent
            and twin not in shared.values()
        ):
            shared[axis] = twin
    return shared


@lru_cache(maxsize=1 << 12)
def stack(pair: Pair) -> Sealed:
    """The producer's stages, then the consumer's, under the outer axes that they can share."""
    consumer = opened(pair.consumer, pair.consumer_values)
    producer = opened(pair.producer, pair.producer_values, (local.name for local in consumer.locals))
    read = {load.data for stage in consumer.stages for load in stage.loads}
    writes = [store for stage in producer.stages for store in stage.stores if store.buffer in producer.outputs]
    passed = {store.buffer: store for store in writes if store.buffer in read}
    if sum(store.buffer in read for store in writes) > len(passed) or any(
        s.dense_axes is None for s in passed.values()
    ):
        raise NotApplicable("the producer scatters or scans, so none of its result is final until all of it is")
    shared = _shared_axes(producer, consumer, passed)
    renamed = apart((axis for axis in pair.producer.all_axes if axis not in shared), shared.values())
    stages = [stage.substitute({**renamed, **shared}) for stage in pushed_down(producer, shared)]
    last_of_producer = len(stages) - 1
    stages += pushed_down(consumer, shared.values())
    names = {local.name for local in producer.locals + consumer.locals}
    for buffer, store in passed.items():
        dimensions = [d for d, axis in enumerate(store.dense_axes or ()) if axis and axis not in shared]
        names.add(name := next(unused_names("passed", names)))
        local = Buffer(name, buffer.dtype, tuple(buffer.shape[d] for d in dimensions))
        originals = [tuple(each for each in stage.stores if each.buffer == buffer) for stage in stages]
        stages = moved(stages, buffer, local, (), dimensions)
        if value_number(buffer) in pair.kept:
            stages = [Stage(s.axes, s.stores + also) for s, also in zip(stages, originals, strict=True)]
    outer = [axis for axis in consumer.axes if axis in shared.values()]
    outputs = [*consumer.outputs, *(b for b in producer.outputs if b not in passed or value_number(b) in pair.kept)]
    return seal(outer, _without_detour(stages, last_of_producer, outer), outputs)


def _without_detour(stages: list[Stage], place: int, outer: Sequence[Axis]) -> list[Stage]:
    """Merge the stage at `place` into the only stage that reads its locals, if that repeats no work."""
    writer = stages[place]
    local_stores = tuple(store for store in writer.stores if not is_operand(store.buffer))
    others = tuple(store for store in writer.stores if store not in local_stores)
    written = {store.buffer for store in local_stores}
    readers = [number for number, stage in enumerate(stages) if any(load.data in written for load in stage.loads)]
    writes = sum(store.buffer in written for stage in stages for store in stage.stores)
    if (
        len(readers) != 1
        or writes > len(written)
        or writer.sequential
        or any(store.dense_axes is None for store in local_stores)
    ):
        return stages
    reader = stages[readers[0]]
    reads = [(node, around) for node, around in reader.scopes if node.op == "load" and node.data in written]
    once = len(reads) == len(written) and all(
        product(axis.extent for axis in reader.axes + around) == node.data.type.size for node, around in reads
    )
    if (
        not once
        or (others and (writer.axes or reader.axes or reader.sequential))
        or (writer.reductions and reader.reductions)
    ):
        return stages
    merged = _computed_in_place(reader, Stage(writer.axes, local_stores), outer)
    result = [*stages[: readers[0]], Stage(merged.axes, merged.stores + others), *stages[readers[0] + 1 :]]
    return result[:place] + result[place + 1 :]


def _twin_axes(first: Part, second: Part) -> dict[Axis, Axis]:
    """Outer axes of `first` and `second` that run along the same dimension of an operand that both read."""
    reads = [
        [load for stage in part.stages for load in stage.loads if is_operand(load.data)] for part in (first, second)
    ]
    twins: dict[Axis, Axis] = {}
    for mine, theirs in itertools.product(*reads):
        for left, right in zip(mine.index, theirs.index, strict=True) if mine.data == theirs.data else ():
            if len(left.axes) == len(right.axes) == 1:
                (axis,), (twin,) = left.axes, right.axes
                free = axis in first.axes and twin in second.axes and twin not in twins.values()
                if free and axis.extent == twin.extent:
                    twins.setdefault(axis, twin)
    return twins


@lru_cache(maxsize=1 << 12)
def side_by_side(pair: Pair) -> Sealed:
    """Two independent kernels under the outer axes along which they read the same."""
    second = opened(pair.consumer, pair.consumer_values)
    first = opened(pair.producer, pair.producer_values, (local.name for local in second.locals))
    twins = _twin_axes(first, second)
    left_over = [[a for a in first.axes if a not in twins], [a for a in second.axes if a not in twins.values()]]
    maps = pair.producer.is_map and pair.consumer.is_map
    if maps and [axis.extent for axis in left_over[0]] == [axis.extent for axis in left_over[1]]:
        twins |= dict(zip(*left_over, strict=True))
    renamed = apart((axis for axis in pair.producer.all_axes if axis not in twins), twins.values())
    stages = [stage.substitute({**renamed, **twins}) for stage in pushed_down(first, twins)]
    stages += pushed_down(second, twins.values())
    if maps and not any(stage.axes for stage in stages):
        stages = [Stage((), stages[0].stores + stages[1].stores)]
    return seal([axis for axis in second.axes if axis in twins.values()], stages, first.outputs + second.outputs)
