"""The reference evaluator: a kernel computed with NumPy, one whole stage at a time."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.errors import InputError, InvalidGraph
from workbench.ir import integers
from workbench.ir.integers import ARRAY_CALLS, Axis, Sizes
from workbench.ir.kernel import Kernel, Stage, Store
from workbench.ir.primitives import COMBINERS, DOTS, compute, identity_of
from workbench.ir.scalar import TRUE, Buffer, Scalar, invariants, loop_parts, walk
from workbench.ir.types import FLOAT64, concrete, is_float


def out_of_range(position: int, extent: int) -> InputError:
    return InputError(f"index {position} is out of range for an axis of {extent} elements")


def checked_positions(positions: np.ndarray, extent: int, guard: np.ndarray | bool = True) -> np.ndarray:
    """What `checked` means: a negative position counts from the end, and one outside is an error."""
    if (outside := guard & ((positions < -extent) | (positions >= extent))).any():
        raise out_of_range(positions[outside][0], extent)
    return np.where(positions < 0, positions + extent, positions)


def evaluate_kernel(kernel: Kernel, arrays: Sequence[np.ndarray], sizes: Sizes) -> list[np.ndarray]:
    outer = concrete(tuple(axis.extent for axis in kernel.axes), sizes)
    memory = dict(zip(kernel.inputs, arrays, strict=True))
    memory |= {buffer: np.zeros(concrete(buffer.shape, sizes), buffer.dtype) for buffer in kernel.outputs}
    memory |= {buffer: np.zeros(outer + concrete(buffer.shape, sizes), buffer.dtype) for buffer in kernel.locals}
    with np.errstate(all="ignore"):
        for stage in kernel.stages:
            Grid(kernel, stage, memory, sizes).run()
    return [memory[buffer] for buffer in kernel.outputs]


def _is_product_sum(node: Scalar) -> bool:
    sums = node.op == "reduce" and node.data[0] == "add" and node.dtype.kind in "fiu"
    return sums and node.args[0].op in ("mul", *DOTS)


def _operands(node: Scalar) -> tuple[Scalar, ...]:
    """A sum of products goes to `einsum`, so that the products are never held in memory."""
    if node.op == "loop":
        return tuple(invariants(node))
    return node.args[0].args if _is_product_sum(node) else node.args


class Grid:
    """All points of a stage at once. Every axis has a dimension, of size 1 in values that do not depend on it."""

    def __init__(self, kernel: Kernel, stage: Stage, memory: dict[Buffer, np.ndarray], sizes: Sizes) -> None:
        self.kernel, self.stage, self.memory, self.sizes = kernel, stage, memory, sizes
        self.parallel = kernel.axes + stage.axes
        self.axes = list(dict.fromkeys([*self.parallel, *stage.bound_axes]))
        self.steps: dict[Axis, int] = {}  # how far each running loop has got
        self.extents = {axis: integers.evaluate(axis.extent, sizes) for axis in self.axes}

    def shape(self, axes: Any) -> list[int]:
        return [self.extents[axis] if axis in axes else 1 for axis in self.axes]

    def variable(self, variable: Any) -> Any:
        if variable in self.steps:
            return np.int64(self.steps[variable])
        if isinstance(variable, Axis):
            return np.arange(self.extents[variable]).reshape(self.shape([variable]))
        return np.int64(self.sizes[variable.name])

    def run(self) -> None:
        if 0 in self.shape(self.parallel):
            return
        values = self.values([root for store in self.stage.stores for root in store.roots])
        for store in self.stage.stores:
            self.write(store, [values[position] for position in store.index], values[store.value])

    def values(self, roots: list[Scalar], given: dict[Scalar, Any] | None = None) -> dict[Scalar, Any]:
        values = dict(given or {})
        order = [node for node in walk(roots, lambda node: node not in values) if node not in values]
        uses = Counter(roots)
        for node in reversed(order):
            if uses[node]:
                uses.update(_operands(node))
        for node in [node for node in order if uses[node]]:
            operands = [values[operand] for operand in _operands(node)]
            values[node] = self.loop(node, operands) if node.op == "loop" else self.on_grid(self.value(node, operands))
            for operand in _operands(node):
                uses[operand] -= 1
                if not uses[operand]:
                    del values[operand]
        return values

    def on_grid(self, value: Any) -> np.ndarray:
        array = np.asarray(value)
        return array if array.ndim else array.reshape(self.shape(()))

    def loop(self, node: Scalar, operands: list[np.ndarray]) -> list[np.ndarray]:
        stop, parts = loop_parts(node)
        known = dict(zip(_operands(node), operands, strict=True))
        state = {carried: known[first] for carried, first, _ in parts}
        for step in range(self.extents[node.data]):
            self.steps[node.data] = step
            values = self.values([stop, *(following for *_, following in parts)], known | state)
            if values[stop].all():
                break
            state = {carried: np.where(values[stop], state[carried], values[new]) for carried, _, new in parts}
        self.steps.pop(node.data, None)
        return list(state.values())

    def value(self, node: Scalar, operands: list[np.ndarray]) -> Any:
        if node.op == "const":
            return node.constant
        if node.op == "index":
            return integers.fold(node.data, self.variable, ARRAY_CALLS)
        if node.op == "item":
            return operands[0][node.data]
        if node.op == "load":
            return self.read(node, operands[0], operands[1:])
        if node.op == "checked":
            guard, position = np.broadcast_arrays(*operands)
            return checked_positions(position, integers.evaluate(node.data, self.sizes), guard)
        if node.op == "reduce":
            return self.sum_of_products(node, operands) if _is_product_sum(node) else self.reduce(node, operands[0])
        return compute(node.op, node.dtype, operands)

    def locate(self, buffer: Buffer, index: list[np.ndarray]) -> list[np.ndarray]:
        return [*map(self.variable, self.kernel.axes), *index] if buffer in self.kernel.locals else index

    def read(self, node: Scalar, guard: np.ndarray, index: list[np.ndarray]) -> np.ndarray:
        array = self.memory[node.data]
        if (view := self.rearranged(node, array)) is not None:
            return view
        index = self.locate(node.data, index)
        for position, extent in zip(index, array.shape, strict=True):
            outside = (position < 0) | (position >= extent)
            if outside.any() and (outside & guard).any() and 0 not in self.extents.values():
                raise InvalidGraph(f"the read {node} leaves its buffer, whose shape is {array.shape}")
        if array.size == 0:
            return np.zeros(np.broadcast_shapes(guard.shape, *(position.shape for position in index)), array.dtype)
        picked = array[tuple(np.clip(position, 0, n - 1) for position, n in zip(index, array.shape, strict=True))]
        return picked if node.guard is TRUE else np.where(guard, picked, np.zeros((), array.dtype))

    def whole_axes(self, buffer: Buffer, index: Sequence[Scalar]) -> list[int] | None:
        """The grid dimension along each of the array's that is not 1, if the index runs over all of it once."""
        places = [*(self.kernel.axes if buffer in self.kernel.locals else ()), *(each.integer for each in index)]
        dimensions = []
        for place, extent in zip(places, self.memory[buffer].shape, strict=True):
            if (
                place in self.steps
                or (self.extents[place] if isinstance(place, Axis) else 1 if place == 0 else None) != extent
            ):
                return None
            if isinstance(place, Axis) and extent != 1:
                dimensions.append(self.axes.index(place))
        return dimensions if len(set(dimensions)) == len(dimensions) else None

    def rearranged(self, node: Scalar, array: np.ndarray) -> np.ndarray | None:
        dimensions = self.whole_axes(node.data, node.index) if node.guard is TRUE else None
        return None if dimensions is None else self.spread(array.squeeze(), dimensions)

    def spread(self, array: np.ndarray, dimensions: list[int]) -> np.ndarray:
        """A view of `array` with its dimensions at those of the grid."""
        missing = tuple(d for d in range(len(self.axes)) if d not in dimensions)
        return np.expand_dims(array.transpose(sorted(range(len(dimensions)), key=dimensions.__getitem__)), missing)

    def reduce(self, node: Scalar, body: np.ndarray) -> np.ndarray:
        combiner, axes = node.data
        body = np.broadcast_to(body, np.broadcast_shapes(body.shape, self.shape(axes)))
        wide = FLOAT64 if is_float(node.dtype) and combiner == "add" else node.dtype
        over = tuple(map(self.axes.index, axes))
        start = identity_of(combiner, node.dtype)
        return COMBINERS[combiner].reduce(body, over, wide, keepdims=True, initial=start).astype(node.dtype)

    def sum_of_products(self, node: Scalar, factors: list[np.ndarray]) -> np.ndarray:
        over = [self.axes.index(axis) for axis in node.data[1]]
        shape = np.broadcast_shapes(*(factor.shape for factor in factors))
        labels = [[d for d, extent in enumerate(factor.shape) if extent != 1] for factor in factors]
        private = [set(own) - set(other) for own, other in (labels, labels[::-1])]
        # A dot product gains nothing from BLAS and would lose the wide accumulator. Summing one factor ahead of
        # the product would lose 0 * inf.
        if not any(private) or any(d not in labels[0] or d not in labels[1] for d in over):
            return self.reduce(node, compute(node.args[0].op, node.dtype, factors))
        kept = [d for d, extent in enumerate(shape) if extent != 1 and d not in over]
        left, right = (factor.squeeze() for factor in factors)
        if dot := DOTS.get(node.args[0].op):
            (left, right), labels = dot.unpacked(left, right), [[*each, len(self.axes)] for each in labels]
        result = np.asarray(np.einsum(left, labels[0], right, labels[1], kept, optimize=True))
        return self.spread(dot.narrowed(result) if dot else result, kept)

    def write(self, store: Store, index: list[np.ndarray], value: np.ndarray) -> None:
        array, shape = self.memory[store.buffer], self.shape(self.parallel)
        value = np.broadcast_to(value, shape)
        dimensions = self.whole_axes(store.buffer, store.index)
        if store.running and store.combine:
            value = np.asarray(COMBINERS[store.combine].accumulate(value, self.axes.index(store.running), value.dtype))
        scatters = store.combine is not None and store.running is None
        if not scatters and dimensions is not None and value.size == array.size:
            self.spread(array.squeeze(), dimensions)[...] = value
            return
        # Flat and in order, so that the last of several writes to one element wins.
        located = [np.zeros((), int), *self.locate(store.buffer, index)]
        places = tuple(np.broadcast_to(each, shape).ravel() for each in located)
        if scatters and store.combine:
            COMBINERS[store.combine].at(array[None], places, value.ravel())
        else:
            array[None][places] = value.ravel()
