"""Compiled functions and weights on a device. Programs for different versions of a graph share what they both need."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from workbench.backends.cpu.toolchain import available_cores
from workbench.backends.cpu.weights import place_weights
from workbench.backends.gpu.device import Device
from workbench.backends.gpu.function import KernelCode, unit
from workbench.backends.narrow import storage_type
from workbench.errors import DeviceError
from workbench.ir import Constant, DType, Graph, Layout
from workbench.ir.types import is_narrow

_functions: WeakKeyDictionary[Device, dict[tuple[KernelCode, bool], Any]] = WeakKeyDictionary()
_weights: WeakValueDictionary[tuple[Device, Constant, Layout], "Resident"] = WeakValueDictionary()


def device_type(dtype: DType) -> DType:
    """CuPy holds the narrow types that NumPy itself lacks as their bits."""
    return storage_type(dtype) if is_narrow(dtype) and dtype != np.float16 else dtype


@contextmanager
def needing_memory(what: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise DeviceError(
            f"the GPU has too little free memory for {what} ({error}); delete other programs and arrays that use it, "
            "or run smaller inputs"
        ) from None


class Resident:
    """A host array's copy on the device."""

    def __init__(self, device: Device, array: np.ndarray) -> None:
        self.array = device.upload(array.view(device_type(array.dtype)))
        self.address = device.address(self.array)


def resident_weights(device: Device, graph: Graph) -> dict[str, Resident]:
    keys = {name: (device, constant, graph.values[name].layout) for name, constant in graph.constants.items()}
    found = {key: weight for key in keys.values() if (weight := _weights.get(key))}
    with needing_memory("the weights"):
        for name, array in place_weights(graph, {name for name, key in keys.items() if key not in found}).items():
            found[keys[name]] = found.get(keys[name]) or Resident(device, array)
    device.stream().synchronize()  # any stream may read them
    _weights.update(found)
    return {name: found[key] for name, key in keys.items()}


def load_functions(device: Device, wanted: Iterable[tuple[KernelCode, bool]]) -> dict[tuple[KernelCode, bool], Any]:
    """The function for each code, with 64-bit indices or not. Those not in the cache are compiled on all cores."""
    loaded = _functions.setdefault(device, {})
    missing = [key for key in dict.fromkeys(wanted) if key not in loaded]
    with ThreadPoolExecutor(available_cores()) as pool:
        built = pool.map(device.build, [unit({"kernel": code}, wide=wide) for code, wide in missing])
        loaded.update({key: device.load(each, "kernel") for key, each in zip(missing, built, strict=True)})
    return loaded
