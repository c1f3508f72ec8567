"""Constants in the memory and the layouts that kernels read them from."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

import numpy as np

from workbench.analysis.cost import stored_bytes
from workbench.backends.cpu.runtime import allocate
from workbench.backends.cpu.toolchain import available_cores
from workbench.backends.memory import aligned
from workbench.ir import ROW_MAJOR, Constant, Graph, Layout, Stored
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


def place_weights(graph: Graph) -> dict[str, np.ndarray]:
    """New ones lie together in the order of their use, so that reading past one prefetches the next."""
    read = (value for node in graph.nodes.values() for value in node.inputs if value in graph.constants)
    keys = {name: (graph.constants[name], graph.values[name].layout) for name in read}
    arrays = {key: array for key in keys.values() if (array := _existing(*key)) is not None}
    sizes = {key: evaluate(stored_bytes(graph.values[name]), {}) for name, key in keys.items() if key not in arrays}
    *offsets, end = itertools.accumulate([0, *map(aligned, sizes.values())])
    memory = allocate(end)

    def fill(key: tuple[Constant, Layout], offset: int) -> np.ndarray:
        constant, layout = key
        shape = concrete(layout.stored_shape(constant.type.shape), {})
        array = memory[offset : offset + sizes[key]].view(constant.type.dtype).reshape(shape)
        layout.store(constant.array(), array)
        return array

    with ThreadPoolExecutor(available_cores()) as pool:
        arrays.update(zip(sizes, pool.map(fill, sizes, offsets), strict=True))
    _placed.update({key: arrays[key] for key in sizes})
    return {name: arrays[key] for name, key in keys.items()}
