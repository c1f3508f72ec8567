"""Making one kernel of two: by computing values where they are read, or by running stages under shared axes.

These functions see kernels and how they are wired, not the graph, so every repeat of a layer reuses their result.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from workbench.errors import NotApplicable
from workbench.ir import Axis, Buffer, Int, Kernel, Scalar, Stage, Store
from workbench.ir.integers import product
from workbench.ir.kernel import unused_names
from workbench.ir.scalar import TRUE, all_of, as_scalar, conjuncts, rewrite, select
from workbench.ir.simplify import simplify, substitute


@dataclass(frozen=True)
class Pair:
    """Two kernels with a number for the value at each input and output. The values in `kept` are needed elsewhere."""

    producer: Kernel
    consumer: Kernel
    producer_values: tuple[int, ...]
    consumer_values: tuple[int, ...]
    kept: frozenset[int]


@dataclass(frozen=True)
class Joined:
    kernel: Kernel
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class _Part:
    """A kernel whose operands are named after their values, so that two parts agree on them."""

    outputs: tuple[Buffer, ...]
    locals: tuple[Buffer, ...]
    axes: tuple[Axis, ...]
    stages: tuple[Stage, ...]


def _part(kernel: Kernel, values: Sequence[int], taken: Iterable[str] = ()) -> _Part:
    operands = zip(kernel.inputs + kernel.outputs, values, strict=True)
    buffers = {buffer: replace(buffer, name=f"@{value}") for buffer, value in operands}
    names = set(taken)
    for local in kernel.locals:
        buffers[local] = replace(local, name=next(unused_names(local.name, names)))
        names.add(buffers[local].name)
    outputs, locals_ = (tuple(buffers[buffer] for buffer in each) for each in (kernel.outputs, kernel.locals))
    return _Part(outputs, locals_, kernel.axes, tuple(stage.rebind(buffers) for stage in kernel.stages))


def _value(buffer: Buffer) -> int:
    return int(buffer.name[1:])


def _seal(axes: Sequence[Axis], stages: Sequence[Stage], outputs: Sequence[Buffer]) -> Joined:
    if len(stages) == 1 and not stages[0].sequential:
        axes, stages = [*axes, *stages[0].axes], [Stage((), stages[0].stores)]
    inputs = list(dict.fromkeys(load.data for stage in stages for load in stage.loads if load.data.name[0] == "@"))
    buffers = {buffer: replace(buffer, name=f"in{place}") for place, buffer in enumerate(inputs)}
    buffers |= {buffer: replace(buffer, name=f"out{place}") for place, buffer in enumerate(outputs)}
    kernel = Kernel(
        tuple(buffers[buffer] for buffer in inputs),
        tuple(buffers[buffer] for buffer in outputs),
        tuple(axes),
        tuple(stage.rebind(buffers) for stage in stages),
    )
    return Joined(kernel, tuple(map(_value, inputs)), tuple(map(_value, outputs)))


def _apart(axes: Iterable[Axis], taken: Iterable[Axis]) -> dict[Axis, Int]:
    """New names for those of `axes` that clash with `taken`."""
    axes = list(dict.fromkeys(axes))
    clashing = {axis.name for axis in taken}
    names = clashing | {axis.name for axis in axes}
    renamed: dict[Axis, Int] = {}
    for axis in axes:
        if axis.name in clashing:
            names.add(name := next(unused_names(axis.name, names)))
            renamed[axis] = Axis(name, axis.extent)
    return renamed


def _bound_axes(stage: Stage) -> list[Axis]:
    return [axis for node in stage.reductions for axis in node.data[1]]


def _computed_in_place(reader: Stage, writer: Stage, outer: Sequence[Axis]) -> Stage:
    """`reader`, with each load of what `writer` stores replaced by the stored expression."""
    stores = {store.buffer: store for store in writer.stores}
    renamed = _apart(_bound_axes(writer), [*outer, *reader.axes, *_bound_axes(reader)])

    def rule(node: Scalar) -> Scalar:
        if node.op != "load" or (store := stores.get(node.data)) is None:
            return node
        places = {axis: place for axis, place in zip(store.dense_axes or (), node.index, strict=True) if axis}
        value = substitute(store.value, {**renamed, **places})
        return value if node.guard is TRUE else select(node.guard, _guarded(value, node.guard), 0)

    return reader.map(lambda root: simplify(rewrite(root, rule)))


def _guarded(value: Scalar, guard: Scalar) -> Scalar:
    def rule(node: Scalar) -> Scalar:
        if node.op not in ("load", "checked"):
            return node
        both = guard if node.guard is TRUE else all_of(dict.fromkeys([*conjuncts(guard), *conjuncts(node.guard)]))
        return node.with_args([both, *node.index])

    return rewrite(value, rule)


@lru_cache(maxsize=1 << 12)
def inline(pair: Pair) -> Joined:
    """The consumer, computing what it read from the producer, which must be a map."""
    producer, consumer = _part(pair.producer, pair.producer_values), _part(pair.consumer, pair.consumer_values)
    stages = [_computed_in_place(stage, producer.stages[0], consumer.axes) for stage in consumer.stages]
    return _seal(consumer.axes, stages, consumer.outputs)


def _shared_axes(producer: _Part, consumer: _Part, passed: Mapping[Buffer, Store]) -> dict[Axis, Axis]:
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


def _move(
    stages: Iterable[Stage], buffer: Buffer, local: Buffer, extra: Sequence[Axis], dimensions: Sequence[int]
) -> list[Stage]:
    """Access `local` in place of `buffer`: at the `extra` axes, then at those `dimensions` of the old index."""

    def index(old: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
        return (*map(as_scalar, extra), *(old[d] for d in dimensions))

    def rule(node: Scalar) -> Scalar:
        return local.load(index(node.index), node.guard) if node.op == "load" and node.data == buffer else node

    return [
        Stage(
            s.axes, tuple(replace(x, buffer=local, index=index(x.index)) if x.buffer == buffer else x for x in s.stores)
        )
        for s in (stage.map(lambda root: rewrite(root, rule)) for stage in stages)
    ]


def _pushed_down(part: _Part, shared: Iterable[Axis]) -> list[Stage]:
    """The stages, each looping by itself over the outer axes that are not shared."""
    inner = [axis for axis in part.axes if axis not in shared]
    stages = [Stage((*inner, *stage.axes), stage.stores) for stage in part.stages]
    for local in part.locals if inner else ():
        grown = replace(local, shape=(*(axis.extent for axis in inner), *local.shape))
        stages = _move(stages, local, grown, inner, range(local.rank))
    return stages


@lru_cache(maxsize=1 << 12)
def stack(pair: Pair) -> Joined:
    """The producer's stages, then the consumer's, under the outer axes that they can share."""
    consumer = _part(pair.consumer, pair.consumer_values)
    producer = _part(pair.producer, pair.producer_values, (local.name for local in consumer.locals))
    read = {load.data for stage in consumer.stages for load in stage.loads}
    writes = [store for stage in producer.stages for store in stage.stores if store.buffer in producer.outputs]
    passed = {store.buffer: store for store in writes if store.buffer in read}
    if sum(store.buffer in read for store in writes) > len(passed) or any(
        s.dense_axes is None for s in passed.values()
    ):
        raise NotApplicable("the producer scatters or scans, so none of its result is final until all of it is")
    shared = _shared_axes(producer, consumer, passed)
    renamed = _apart((axis for axis in pair.producer.all_axes if axis not in shared), shared.values())
    stages = [stage.substitute({**renamed, **shared}) for stage in _pushed_down(producer, shared)]
    last_of_producer = len(stages) - 1
    stages += _pushed_down(consumer, shared.values())
    names = {local.name for local in producer.locals + consumer.locals}
    for buffer, store in passed.items():
        dimensions = [d for d, axis in enumerate(store.dense_axes or ()) if axis and axis not in shared]
        names.add(name := next(unused_names("passed", names)))
        local = Buffer(name, buffer.dtype, tuple(buffer.shape[d] for d in dimensions))
        originals = [tuple(each for each in stage.stores if each.buffer == buffer) for stage in stages]
        stages = _move(stages, buffer, local, (), dimensions)
        if _value(buffer) in pair.kept:
            stages = [Stage(s.axes, s.stores + also) for s, also in zip(stages, originals, strict=True)]
    outer = [axis for axis in consumer.axes if axis in shared.values()]
    outputs = [*consumer.outputs, *(b for b in producer.outputs if b not in passed or _value(b) in pair.kept)]
    return _seal(outer, _without_detour(stages, last_of_producer, outer), outputs)


def _without_detour(stages: list[Stage], place: int, outer: Sequence[Axis]) -> list[Stage]:
    """Merge the stage at `place` into the only stage that reads its locals, if that repeats no work."""
    writer = stages[place]
    local_stores = tuple(store for store in writer.stores if store.buffer.name[0] != "@")
    others = tuple(store for store in writer.stores if store not in local_stores)
    written = {store.buffer for store in local_stores}
    readers = [number for number, stage in enumerate(stages) if any(load.data in written for load in stage.loads)]
    if len(readers) != 1 or writer.sequential or any(store.dense_axes is None for store in local_stores):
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
