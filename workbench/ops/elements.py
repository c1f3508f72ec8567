"""The elements of small tensors, worked out from sizes and constants while a graph is built.

Shape arithmetic (`Shape`, `Gather`, `Concat`...) needs no rules of its own: each node's kernel is evaluated at
concrete indices, over integer expressions instead of numbers.
"""

import itertools
from functools import lru_cache, partial

import numpy as np

from workbench.ir import (
    ROW_MAJOR,
    Buffer,
    Constant,
    Derived,
    GraphBuilder,
    Int,
    Kernel,
    Node,
    Scalar,
    Store,
    TensorType,
)
from workbench.ir.evaluate import evaluate_kernel
from workbench.ir.integers import evaluate
from workbench.ir.primitives import identity_of
from workbench.ir.regions import DYNAMIC
from workbench.ir.scalar import TRUE, apply, const, rewrite, select, walk
from workbench.ir.simplify import simplify_node, substitute
from workbench.ir.types import INT64, concrete, is_integer
from workbench.ops.tensor import Tensor

MOST_ELEMENTS = 256
MOST_FOLDED_BYTES = 1 << 26

type Elements = tuple[Scalar, ...]  # in row-major order


def known_array(tensor: Tensor) -> np.ndarray | None:
    """The tensor's value, if it is a constant, or is small and depends on no input and no symbolic size."""
    if tensor.name in tensor.graph.constants:
        return tensor.graph.constants[tensor.name].array()
    elements = _elements(tensor.graph, tensor.name)
    if elements is None or any(element.op != "const" for element in elements):
        return None
    return _as_array(elements, tensor.type)


def folded_array(tensor: Tensor) -> np.ndarray | None:
    """The tensor's value, computed now, if it follows from constants alone and no step exceeds `MOST_FOLDED_BYTES`."""
    graph, pending = tensor.graph, [tensor.name]
    folded: dict[str, Constant] = {}
    while pending:
        node = graph.producer(name := pending[-1])
        if name in folded:
            pending.pop()
        elif name in graph.constants:
            folded[name] = graph.constants[name]
        elif (
            node is None
            or node.kernel.is_opaque
            or node.kernel.symbols
            or evaluate(graph.type(name).nbytes, {}) > MOST_FOLDED_BYTES
        ):
            return None
        elif missing := [operand for operand in node.inputs if operand not in folded]:
            pending += missing
        else:
            operands = tuple(folded[operand] for operand in node.inputs)
            folded[name] = Derived(node.kernel, operands, node.outputs.index(name))
    return folded[tensor.name].array()


def known_integers(tensor: Tensor) -> list[Int] | None:
    """The elements of a small integer tensor in row-major order, if they depend on sizes alone."""
    elements = _elements(tensor.graph, tensor.name) if is_integer(tensor.dtype) else None
    found = [] if elements is None else [_as_integer(element) for element in elements]
    return None if elements is None or None in found else [each for each in found if each is not None]


def partly_known_integers(tensor: Tensor) -> list[Int | None] | None:
    """The elements of a small tensor in row-major order, with None for each one that depends on data."""
    elements = _elements(tensor.graph, tensor.name, with_data=True)
    return None if elements is None else [_as_integer(element) for element in elements]


def _as_integer(element: Scalar) -> Int | None:
    # A size is taken to fit the 32-bit integer that a model casts it to.
    while element.op == "cast" and is_integer(element.args[0].dtype) and element.dtype.itemsize >= 4:
        element = element.args[0]
    return simplify_node(element.cast(INT64)).integer if is_integer(element.dtype) else None


def is_small(graph: GraphBuilder, value: str) -> bool:
    found = graph.type(value)
    fixed = found != DYNAMIC and all(isinstance(extent, int) for extent in found.shape)
    return fixed and evaluate(found.size, {}) <= MOST_ELEMENTS


def _elements(graph: GraphBuilder, value: str, *, with_data: bool = False) -> Elements | None:
    """If `with_data`, an element that cannot be worked out stands for itself, as a read of its value."""
    if not is_small(graph, value):
        return None
    known: dict[str, Elements] = {}
    pending = [value]
    while pending:
        name = pending[-1]
        node = graph.producer(name)
        if name in known:
            pending.pop()
        elif name in graph.constants:
            known[name] = _as_scalars(graph.constants[name].array())
        elif (small := node and _is_workable(graph, node)) and node and (missing := set(node.inputs).difference(known)):
            pending += missing
        elif small and node and (results := _results(node.kernel, tuple(known[operand] for operand in node.inputs))):
            known.update(zip(node.outputs, results, strict=True))
        elif with_data:
            data = Buffer(f"data {name}", graph.type(name).dtype, (graph.type(name).size,))
            known[name] = tuple(data[place] for place in range(evaluate(data.shape[0], {})))
        else:
            return None
    return known[value]


def _is_workable(graph: GraphBuilder, node: Node) -> bool:
    return not node.kernel.is_opaque and all(is_small(graph, value) for value in node.inputs + node.outputs)


def _as_scalars(array: np.ndarray) -> Elements:
    return tuple(const(element, array.dtype) for element in array.flat)


def _as_array(elements: Elements, found: TensorType) -> np.ndarray:
    return np.array([element.constant for element in elements], found.dtype).reshape(concrete(found.shape, {}))


@lru_cache(maxsize=1 << 12)
def _results(kernel: Kernel, operands: tuple[Elements, ...]) -> tuple[Elements, ...] | None:
    contents = dict(zip(kernel.inputs, operands, strict=True))
    if not kernel.symbols and all(element.op == "const" for operand in operands for element in operand):
        arrays = [_as_array(elements, buffer.type) for buffer, elements in contents.items()]
        return tuple(map(_as_scalars, evaluate_kernel(kernel, arrays, {})))
    if not kernel.is_map or not all(isinstance(axis.extent, int) for axis in kernel.all_axes):
        return None

    def element(store: Store, index: tuple[int, ...]) -> Scalar:
        point = {axis: place for axis, place in zip(store.dense_axes or (), index, strict=True) if axis}
        return rewrite(substitute(_unrolled(store.value), point), partial(_looked_up, contents))

    stores = {store.buffer: store for store in kernel.stages[0].stores}
    results = tuple(
        tuple(element(stores[buffer], index) for index in np.ndindex(concrete(buffer.shape, {})))
        for buffer in kernel.outputs
    )
    unresolved = any(
        part.op == "checked" or (part.op == "load" and part.data in contents)
        for part in walk(itertools.chain(*results))
    )
    return None if unresolved else results


def _unrolled(root: Scalar) -> Scalar:
    def rule(node: Scalar) -> Scalar:
        if node.op != "reduce":
            return node
        combiner, axes = node.data
        result = const(identity_of(combiner, node.dtype), node.dtype)
        for point in itertools.product(*(range(axis.extent) for axis in axes)):
            result = apply(combiner, result, substitute(node.args[0], dict(zip(axes, point, strict=True))))
        return result

    return rewrite(root, rule)


def _looked_up(contents: dict[Buffer, Elements], node: Scalar) -> Scalar:
    node = simplify_node(node)
    if node.op != "load" or node.data not in contents:
        return node
    index = tuple(position.integer for position in node.index)
    if not all(isinstance(place, int) and 0 <= place < n for place, n in zip(index, node.data.shape, strict=True)):
        return node
    element = contents[node.data][ROW_MAJOR.offset(node.data.shape, index)]
    return element if node.guard is TRUE else select(node.guard, element, 0)
