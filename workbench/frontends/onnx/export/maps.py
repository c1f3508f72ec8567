"""Any kernel as ONNX, one whole stage at a time: the form of whatever has no operator of its own.

Axes become dimensions, index arithmetic runs on ranges, reads become gathers, and writes scatters.
"""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from workbench.frontends.onnx.export.scalars import arithmetic_type, elementwise, in_onnx_terms
from workbench.frontends.onnx.export.writer import Body, Wire, Writer
from workbench.ir import ROW_MAJOR, Axis, Buffer, Int, Kernel, Scalar, Shape, Stage, Store, TensorType
from workbench.ir.integers import product
from workbench.ir.primitives import identity_of
from workbench.ir.scalar import TRUE, as_scalar, invariants, loop_parts, select, walk
from workbench.ir.simplify import simplify
from workbench.ir.types import BOOL, FLOAT32, FLOAT64, INT64
from workbench.ops import Einsum

REDUCTIONS = {"add": "ReduceSum", "mul": "ReduceProd", "min": "ReduceMin", "max": "ReduceMax", "mean": "ReduceMean"}
_NOWHERE = 1 << 40  # an index that no tensor has, so that the runtime reports it


@dataclass(frozen=True)
class Spread:
    """A value at every point of some axes, with one dimension for each."""

    wire: Wire
    axes: tuple[Axis, ...] = ()


def _extents(axes: Iterable[Axis]) -> list[Int]:
    return [axis.extent for axis in axes]


class _Stage:
    def __init__(self, writer: Writer, kernel: Kernel, stage: Stage, memory: dict[Buffer, Wire]) -> None:
        self.writer, self.kernel, self.memory = writer, kernel, memory
        self.parallel = kernel.axes + stage.axes
        self.order = list(dict.fromkeys([*self.parallel, *stage.bound_axes]))
        self.values: dict[Scalar, Spread] = {}
        self.steps: dict[Axis, Wire] = {}  # the counters of the loops that this is inside
        self.loops: dict[Scalar, list[Spread]] = {}

    def union(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return tuple(sorted(set(axes).difference(self.steps), key=self.order.index))

    def aligned(self, value: Spread, axes: Sequence[Axis]) -> Wire:
        """Ready to broadcast against a value over `axes`."""
        own = [axis for axis in axes if axis in value.axes]
        wire = self.writer.transpose(value.wire, [value.axes.index(axis) for axis in own])
        spanned = axes[axes.index(own[0]) :] if own else ()
        return self.writer.unsqueeze(wire, [d for d, axis in enumerate(spanned) if axis not in own])

    def filled(self, value: Spread, axes: Sequence[Axis]) -> Wire:
        wire = self.aligned(value, axes)
        return wire if len(value.axes) == len(axes) else self.writer.expand(wire, _extents(axes))

    def value(self, root: Scalar) -> Spread:
        def descend(node: Scalar) -> bool:
            return node not in self.values and node.op not in ("load", "checked", "reduce", "item")

        for node in walk([root], descend):
            if node not in self.values:
                self.values[node] = self.compute(node)
        return self.values[root]

    def compute(self, node: Scalar) -> Spread:
        if node.op == "index":
            axes = self.union(node.axes)
            ranges = {axis: self.aligned(Spread(self.writer.range(axis.extent), (axis,)), axes) for axis in axes}
            return Spread(self.writer.size(node.data, ranges | self.steps), axes)
        if node.op == "load":
            return self.read(node)
        if node.op == "checked":
            guard, position = node.args
            outside = guard & ((position < -node.data) | (position >= node.data))
            from_the_start = select(position < 0, position + node.data, position)
            return self.value(in_onnx_terms(select(outside, _NOWHERE, from_the_start)))
        if node.op == "reduce":
            return self.reduce(node)
        if node.op == "item":
            if (loop := node.args[0]) not in self.loops:
                self.loops[loop] = self.loop(loop)
            return self.loops[loop][node.data]
        operands = [self.values[arg] for arg in node.args]
        axes = self.union(axis for operand in operands for axis in operand.axes)
        return Spread(elementwise(self.writer, node, [self.aligned(operand, axes) for operand in operands]), axes)

    def located(self, buffer: Buffer, index: Sequence[Scalar]) -> tuple[list[Scalar], Shape]:
        """Every point of the outer axes has its own locals, so these take a dimension for each."""
        outer = self.kernel.axes if buffer in self.kernel.locals else ()
        return [*map(as_scalar, outer), *index], (*_extents(outer), *buffer.shape)

    def whole_dimensions(self, index: Sequence[Scalar], shape: Shape, guard: Scalar) -> dict[int, Axis]:
        """The dimensions along which an axis runs in full, where nothing else in the access depends on that axis."""
        parts = [*index, guard]
        # A part that is data is computed anyway, and may depend on the outer axes through a local.
        depends = [part.axes if part.integer is not None else self.value(part).axes for part in parts]
        return {
            d: axis
            for d, position in enumerate(index)
            if isinstance(axis := position.integer, Axis)
            and axis.extent == shape[d]
            and axis not in self.steps
            and sum(axis in each for each in depends) == 1
        }

    def offset(self, index: Sequence[Scalar], shape: Shape) -> Scalar:
        return in_onnx_terms(simplify(as_scalar(ROW_MAJOR.offset(shape, index))))

    def read(self, node: Scalar) -> Spread:
        """Dimensions that an axis runs along in full stay as they are. The others are flattened and gathered from."""
        writer, wire = self.writer, self.memory[node.data]
        index, shape = self.located(node.data, node.index)
        whole = self.whole_dimensions(index, shape, node.guard)
        rest = [d for d in range(len(shape)) if d not in whole]
        axes = tuple(whole.values())
        if node.guard is TRUE and all(shape[d] == 1 and index[d].integer == 0 for d in rest):
            return Spread(writer.squeeze(wire, rest), axes)
        room = product(shape[d] for d in rest)
        wire = writer.transpose(wire, [*whole, *rest])
        wire = wire if len(rest) == 1 else writer.reshape(wire, [*_extents(axes), room])
        offset = self.offset([index[d] for d in rest], tuple(shape[d] for d in rest))
        if node.guard is not TRUE:
            # Where the guard fails, read a zero that is added at the end.
            zeros = writer.expand(writer.literal(0, wire.dtype), [*_extents(axes), 1])
            wire, offset = writer.op("Concat", wire, zeros, axis=len(axes)), select(node.guard, offset, as_scalar(room))
        places = self.value(offset)
        return Spread(writer.op("Gather", wire, places.wire, axis=len(axes)), axes + places.axes)

    def reduce(self, node: Scalar) -> Spread:
        (combiner, over), (body,), writer = node.data, node.args, self.writer
        if combiner == "add" and body.op == "mul" and node.dtype in (FLOAT32, FLOAT64):
            left, right = map(self.value, body.args)
            axes = self.union(left.axes + right.axes)
            # Spelling out the products of a contraction would take far more memory than its operands do.
            if set(over) <= set(left.axes) & set(right.axes) and len(axes) > max(len(left.axes), len(right.axes)):
                kept = tuple(axis for axis in axes if axis not in over)
                equation = Einsum.lettered([left.axes, right.axes], kept).subscripts
                return Spread(writer.op("Einsum", left.wire, right.wire, equation=equation), kept)
        value = self.value(body)
        axes = self.union([*value.axes, *over])
        wire = writer.cast(self.filled(value, axes), arithmetic_type(node.dtype))
        reduced = writer.op(REDUCTIONS[combiner], wire, writer.literal([axes.index(a) for a in over]), keepdims=0)
        return Spread(writer.cast(reduced, node.dtype), tuple(axis for axis in axes if axis not in over))

    def loop(self, node: Scalar) -> list[Spread]:
        """All elements step together, and those that have stopped keep their state."""
        writer, (stop, parts) = self.writer, loop_parts(node)
        axes = self.union([*self.kernel.axes, *node.axes])
        types = [TensorType(carried.dtype, tuple(map(writer.known, _extents(axes)))) for carried, _, _ in parts]
        first = [self.filled(self.value(start), axes) for _, start, _ in parts]
        for part in invariants(node):
            self.value(part)
        trip, going, state = Wire(INT64, "step"), Wire(BOOL, "going"), [Wire(each.dtype, "state") for each in types]

        inner = copy.copy(self)
        inner.writer, inner.steps, inner.loops = Writer(writer.shared, writer), self.steps | {node.data: trip}, {}
        inner.values = self.values | {part[0]: Spread(wire, axes) for part, wire in zip(parts, state, strict=True)}
        following = [inner.filled(inner.value(in_onnx_terms(select(stop, old, new))), axes) for old, _, new in parts]
        running = inner.writer.op("ReduceSum", inner.value((~stop).cast(INT64)).wire, keepdims=0)
        again = inner.writer.op("Greater", running, writer.literal(0), dtype=BOOL)

        counter, flag = TensorType(INT64, ()), TensorType(BOOL, ())
        inputs = [(trip, counter), (going, flag), *zip(state, types, strict=True)]
        body = Body(inner.writer.operations, inputs, [(again, flag), *zip(following, types, strict=True)])
        operands = [writer.size(node.data.extent), writer.literal(True, BOOL), *first]
        return [Spread(wire, axes) for wire in writer.many("Loop", operands, [each.dtype for each in types], body=body)]

    def stored_value(self, store: Store) -> Spread:
        value = self.value(in_onnx_terms(store.value))
        if store.running is None or store.combine is None:
            return value
        writer, dtype, along = self.writer, value.wire.dtype, self.parallel.index(store.running)
        wire = writer.cast(self.filled(value, self.parallel), arithmetic_type(dtype))
        if store.combine == "add":
            return Spread(writer.cast(writer.op("CumSum", wire, writer.literal(along)), dtype), self.parallel)
        others = (axis for axis in self.parallel if axis != store.running)
        row = TensorType(wire.dtype, tuple(map(writer.known, _extents(others))))
        step, state, element = Writer(writer.shared), Wire(row.dtype, "running"), Wire(row.dtype, "element")
        combined = step.op(store.combine.capitalize(), state, element)
        body = Body(step.operations, [(state, row), (element, row)], [(combined, row)] * 2)
        start = writer.expand(writer.literal(identity_of(store.combine, dtype), row.dtype), row.shape)
        axes = {"scan_input_axes": [along], "scan_output_axes": [along]}
        _, running = writer.many("Scan", [start, wire], [row.dtype] * 2, body=body, num_scan_inputs=1, **axes)
        return Spread(writer.cast(running, dtype), self.parallel)

    def write(self, store: Store) -> None:
        writer, buffer, value = self.writer, store.buffer, self.stored_value(store)
        index, shape = self.located(buffer, [in_onnx_terms(position) for position in store.index])
        whole, combine = self.whole_dimensions(index, shape, TRUE), None if store.running else store.combine
        ones = [d for d in range(len(shape)) if d not in whole]
        if not combine and set(whole.values()) >= set(value.axes) and all(shape[d] == 1 for d in ones):
            self.memory[buffer] = writer.unsqueeze(self.filled(value, list(whole.values())), ones)
            return
        old = self.memory.get(buffer) or writer.expand(writer.literal(0, buffer.dtype), shape)
        places, updates = (self.filled(each, self.parallel) for each in (self.value(self.offset(index, shape)), value))
        flat = (writer.op("Reshape", each, writer.literal([-1])) for each in (old, places, updates))
        self.memory[buffer] = writer.reshape(writer.op("ScatterElements", *flat, reduction=combine or "none"), shape)


def spell_out(writer: Writer, kernel: Kernel, operands: Sequence[Wire]) -> list[Wire]:
    memory = dict(zip(kernel.inputs, operands, strict=True))
    for stage in kernel.stages:
        written = _Stage(writer, kernel, stage, memory)
        for store in stage.stores:
            written.write(store)
    return [memory[buffer] for buffer in kernel.outputs]
