"""The rules that every graph obeys. Each new version is checked against them."""

from collections.abc import Iterator
from functools import lru_cache
from weakref import WeakKeyDictionary

from workbench.errors import InvalidGraph
from workbench.ir.graph import Graph, Node
from workbench.ir.integers import Axis, axes_of, bounds
from workbench.ir.kernel import Kernel, Stage, input_buffers
from workbench.ir.primitives import COMBINERS
from workbench.ir.regions import DriverOperator
from workbench.ir.scalar import TRUE, Buffer, Scalar
from workbench.ir.schedule import Schedule
from workbench.ir.types import BOOL, INT64, ROW_MAJOR
from workbench.ir.wavefronts import wavefront_of

_verified_bodies: WeakKeyDictionary[Graph, list[str]] = WeakKeyDictionary()


def verify(graph: Graph) -> None:
    """Raise `InvalidGraph` for the first rule that the graph breaks."""
    for fault in _graph_faults(graph):
        raise InvalidGraph(fault)


def _graph_faults(graph: Graph) -> Iterator[str]:
    defined = {*graph.inputs, *graph.constants}
    symbols = set(graph.input_symbols)
    for node in graph.nodes.values():
        for fault in _node_faults(graph, node, defined):
            yield f"{node.name}: {fault}"
        symbols.update(node.binds)
        if unknown := node.symbols - symbols:
            yield f"{node.name} uses the size {min(map(str, unknown))}, which no input or earlier node gives"
        defined.update(node.outputs)
    for name in graph.outputs:
        if name not in defined:
            yield f"nothing produces the output {name!r}"
    for name, value in graph.values.items():
        if value.layout is ROW_MAJOR or value.layout == ROW_MAJOR:
            continue
        if name in graph.inputs or name in graph.outputs:
            yield f"{name!r} is an input or an output, so it must be row-major"
        dimensions = list(range(value.type.rank))
        blocked, width = value.layout.block or (0, 1)
        if sorted(value.layout.dimensions(len(dimensions))) != dimensions or blocked not in dimensions or width < 1:
            yield f"{value.layout} does not fit {name!r}, which is {value.type}"


def _node_faults(graph: Graph, node: Node, defined: set[str]) -> Iterator[str]:
    for value in node.inputs:
        if value not in defined:
            yield f"reads {value!r}, which nothing before it produces"
    for value in node.outputs:
        if value in defined:
            yield f"writes {value!r}, which is defined already"
    kernel = node.kernel
    if (len(node.inputs), len(node.outputs)) != (len(kernel.inputs), len(kernel.outputs)):
        yield f"its kernel takes {len(kernel.inputs)} inputs and gives {len(kernel.outputs)} outputs"
    for value, buffer in zip(node.inputs + node.outputs, kernel.inputs + kernel.outputs, strict=True):
        found = graph.type(value)
        if found.shape != buffer.shape or found.dtype != buffer.dtype:
            yield f"{value!r} is {found}, but its kernel expects {buffer.type}"
    if isinstance(node.op, DriverOperator):
        yield from _driven_faults(graph, node)
    else:
        yield from kernel_faults(kernel)


def _driven_faults(graph: Graph, node: Node) -> Iterator[str]:
    for value in node.inputs + node.outputs:
        if graph.values[value].layout != ROW_MAJOR:
            yield f"the driver runs it, so {value!r} must be row-major"
    for name, body in node.subgraphs.items():
        yield from (f"in its {name}: {fault}" for fault in _body_faults(body))


def _body_faults(body: Graph) -> list[str]:
    if body not in _verified_bodies:
        _verified_bodies[body] = list(_graph_faults(body))
    return _verified_bodies[body]


@lru_cache(maxsize=1 << 13)
def kernel_faults(kernel: Kernel) -> tuple[str, ...]:
    return tuple(_kernel_faults(kernel))


def _kernel_faults(kernel: Kernel) -> Iterator[str]:
    if kernel.inputs != input_buffers(kernel.inputs):
        yield "its inputs must be named in0, in1... in order"
    names = [buffer.name for buffer in kernel.inputs + kernel.outputs + kernel.locals]
    if len(set(names)) < len(names):
        yield "two of its buffers share a name, or it writes to an input"
    readable, written = set(kernel.inputs), set[Buffer]()
    for stage in kernel.stages:
        yield from _stage_faults(kernel, stage, readable, written)
        written.update(store.buffer for store in stage.stores)
        readable.update(written.intersection(kernel.locals))
    for buffer in kernel.outputs:
        if buffer not in written:
            yield f"never writes {buffer.name}"
    if kernel.mapping and kernel.mapping.fault:
        yield f"in its mapping, {kernel.mapping.fault}"
    if kernel.schedule:
        yield from _schedule_faults(kernel, kernel.schedule)


def _stage_faults(kernel: Kernel, stage: Stage, readable: set[Buffer], written: set[Buffer]) -> Iterator[str]:
    scope = kernel.axes + stage.axes
    if len({axis.name for axis in scope}) < len(scope):
        yield "two nested axes share a name"
    for node in stage.loads:
        if node.data not in readable:
            yield f"reads {node.data.name}, which is neither an input nor a local of an earlier stage"
        yield from _access_faults(node.data, node.index, node.guard)
    for node in stage.reductions:
        outside = {axis.name for axis in (*scope, *node.axes)}
        if node.data[0] not in COMBINERS or any(axis.name in outside for axis in node.data[1]):
            yield f"the reduction {node} has an unknown combiner, or reuses the name of an enclosing axis"
    for store in stage.stores:
        buffer = store.buffer
        yield from _access_faults(buffer, store.index, TRUE)
        if unbound := frozenset().union(*(root.axes for root in store.roots)).difference(scope):
            yield f"uses the axis {min(map(str, unbound))} outside its loop"
        if store.value.dtype != buffer.dtype:
            yield f"stores {store.value.dtype} in {buffer.name}, which holds {buffer.dtype}"
        if store.running and (store.running not in stage.axes or not store.combine):
            yield "a scan needs a combiner, and one of its stage's own axes"
        if store.combine and not store.running and buffer not in written:
            yield f"combines into {buffer.name} before any stage has filled it"
        placed = frozenset[Axis]().union(*(axes_of(position.integer or 0) for position in store.index))
        if buffer in kernel.outputs and not placed.issuperset(kernel.axes):
            yield f"two points of its outer axes could write the same element of {buffer.name}"


def _access_faults(buffer: Buffer, index: tuple[Scalar, ...], guard: Scalar) -> Iterator[str]:
    if len(index) != buffer.rank or guard.dtype != BOOL or any(position.dtype != INT64 for position in index):
        yield f"{buffer.name} needs {buffer.rank} int64 indices and a boolean guard"
        return
    for position, extent in zip(index, buffer.shape, strict=True):
        if position.op in ("load", "cast"):
            yield f"indexes {buffer.name} with data that is not checked: {position}"
        place = position.integer
        # Bounds are tight only for a plain sum of axes; the evaluator checks every other access as it runs.
        if place is None or guard is not TRUE or isinstance(place, int) or 0 in (a.extent for a in place.axes):
            continue
        if all(len(monomial) <= 1 and all(isinstance(atom, Axis) for atom in monomial) for monomial in place.terms):
            low, high = bounds(place)
            for room in (low, None if high is None else extent - 1 - high):
                if isinstance(room, int) and room < 0:
                    yield f"the index {place} leaves {buffer.name}, whose extent there is {extent}"


def _schedule_faults(kernel: Kernel, schedule: Schedule) -> Iterator[str]:
    if sorted(name for loop in schedule.loops for name in loop.axes) != sorted(axis.name for axis in kernel.axes):
        yield "its schedule must have each outer axis in exactly one loop"
    if other := schedule.alternative:
        yield from _schedule_faults(kernel, other.schedule)
        if not {axis.name for axis in kernel.axes}.issuperset(other.axes) or other.schedule.alternative:
            yield "an alternative schedule must depend on outer axes, and have no alternative of its own"
        if other.schedule.in_place != schedule.in_place:
            yield "an alternative schedule must run in place just as the first does"
    if len(schedule.nests) != len(kernel.stages) or any(loop.tile < 1 for loop in schedule.loops):
        yield "its schedule needs one nest for each stage, and tiles of at least 1"
        return
    if schedule.band < 1 or (schedule.band > 1 and len(schedule.loops) < 2):
        yield "a band needs two outer loops, and at least one tile"
    if schedule.prefetch not in (None, *(buffer.name for buffer in kernel.inputs)):
        yield f"its schedule prefetches {schedule.prefetch}, which is not an input"
    if schedule.wavefront and (schedule.in_place or wavefront_of(kernel) is None):
        yield "a wavefront cannot run in place, and its stages must read each other at fixed shifts of their first axes"
        return
    for stage, nest in zip(kernel.stages, schedule.nests, strict=True):
        if schedule.wavefront and stage.axes[0].name in (nest.vector, nest.row, *nest.order[1:]):
            yield f"a wavefront runs along {stage.axes[0].name}, so that loop must stay outermost, without vectors"
        loops = {loop.name for loop in schedule.loops if loop.tile > 1} | {axis.name for axis in stage.axes}
        reduced = {axis.name for node in stage.reductions for axis in node.data[1]}
        if (
            not loops.issuperset(nest.order)
            or nest.row not in (None, *loops)
            or nest.vector not in (None, *loops, *reduced)
        ):
            yield f"its schedule names a loop that the stage does not have; it has {sorted(loops)}"
        if min(nest.rows, nest.vectors) < 1 or (nest.row and nest.row == nest.vector):
            yield "its schedule needs a register block of at least 1 x 1, along two different loops"
        outer = {loop.name for loop in schedule.loops if stage.takes_lanes}
        if stage.sequential and (nest.row or not outer.issuperset(filter(None, (nest.vector, *nest.order)))):
            yield "a scatter or a scan must run in its own order, and only a scan's outer loops can take vectors"
