"""Constants in the memory and the layouts that kernels read them from."""

import itertools
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

import numpy as np

from workbench.analysis.cost import stored_bytes
from workbench.backends.cpu.runtime import allocate
from workbench.backends.cpu.toolchain import available_cores
from workbench.backends.memory import aligned
from workbench.ir import ROW_MAJOR, Constant, Derived, Graph, Layout, Stored
from workbench.ir.evaluate import evaluate_kernel
from workbench.ir.integers import evaluate
from workbench.ir.types import concrete

_WORTH_SHARING = 1 << 18

# Programs for different versions of a graph share what they both need.
_placed: WeakValueDictionary[tuple[Constant, Layout], np.ndarray] = WeakValueDictionary()


def _existing(constant: Constant, layout: Layout) -> np.ndarray | None:
    if isinstance(constant, Stored) and layout == ROW_MAJOR:
        array = constant.array()
        if array.nbytes >= _WORTH_SHARING and array.flags.c_contiguous and array.flags.aligned:
            return array
    return _placed.get((constant, layout))


def _arrays(siblings: list[Constant]) -> list[np.ndarray]:
    """The outputs of one kernel, computed together."""
    first = siblings[0]
    if not isinstance(first, Derived):
        return [first.array()] * len(siblings)
    outputs = evaluate_kernel(first.kernel, [operand.array() for operand in first.operands], {})
    return [outputs[each.output] for each in siblings if isinstance(each, Derived)]


def place_weights(graph: Graph, wanted: Container[str] | None = None) -> dict[str, np.ndarray]:
    """New ones lie together in the order of their use, so that reading past one prefetches the next."""
    read = (value for node in graph.nodes.values() for value in node.inputs if value in graph.constants)
    keys = {
        name: (graph.constants[name], graph.values[name].layout) for name in read if wanted is None or name in wanted
    }
    arrays = {key: array for key in keys.values() if (array := _existing(*key)) is not None}
    sizes = {key: evaluate(stored_bytes(graph.values[name]), {}) for name, key in keys.items() if key not in arrays}
    *offsets, end = itertools.accumulate([0, *map(aligned, sizes.values())])
    memory = allocate(end)

    starts = dict(zip(sizes, offsets, strict=True))

    def fill(keys: list[tuple[Constant, Layout]]) -> None:
        for (constant, layout), logical in zip(keys, _arrays([constant for constant, _ in keys]), strict=True):
            start, shape = starts[constant, layout], concrete(layout.stored_shape(constant.type.shape), {})
            stored = memory[start : start + sizes[constant, layout]].view(constant.type.dtype).reshape(shape)
            layout.store(logical, stored)
            arrays[constant, layout] = stored

    siblings: dict[object, list[tuple[Constant, Layout]]] = {}
    for constant, layout in sizes:
        recipe = (constant.kernel, constant.operands) if isinstance(constant, Derived) else constant
        siblings.setdefault(recipe, []).append((constant, layout))
    with ThreadPoolExecutor(available_cores()) as pool:
        list(pool.map(fill, siblings.values()))
    _placed.update({key: arrays[key] for key in sizes})
    return {name: arrays[key] for name, key in keys.items()}
