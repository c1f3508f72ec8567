"""A graph compiled for a GPU."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.analysis.machine import Setting
from workbench.backends.driver import DrivenProgram
from workbench.backends.gpu import device as devices
from workbench.backends.gpu.emitter import node_code, source
from workbench.backends.gpu.loading import Resident, device_type, load_functions, needing_memory
from workbench.backends.gpu.segment import GpuSegment
from workbench.backends.program import Arrays, Feed, take_inputs
from workbench.backends.segments import Segment, Values
from workbench.errors import InputError, UnmetRequirement
from workbench.ir import DType, Graph
from workbench.ir.arrays import as_array, is_on_gpu
from workbench.ir.regions import DYNAMIC
from workbench.ir.types import is_float

_PACK_BYTES = 16


class GpuProgram(DrivenProgram):
    """NumPy in gives NumPy out. With an input on the GPU, the outputs are CuPy arrays on CuPy's current stream."""

    target = "gpu"
    prepares = False  # the device is not worth a comparison of parameters on the host

    def __init__(self, graph: Graph, setting: Setting, threads: int | None = None) -> None:
        self.device = device = devices.current_device()
        device.enter()
        self.setting, self._compiled = Setting.of(setting.sizes, device.machine), list[Graph]()
        numeric = (each.array() for each in graph.defaults.values() if each.type.dtype.kind not in "OUSc")
        self._defaults = [array for array in numeric if array.flags.c_contiguous]
        with needing_memory("the parameters"):
            self._resident = {id(array): Resident(device, array) for array in self._defaults}
        self._is_driven = any(node.kernel.is_opaque for node in graph.nodes.values())
        super().__init__(graph)

    def compile_segments(self, graphs: Sequence[Graph]) -> Sequence[Segment]:
        codes = [node_code(graph, node, self.setting) for graph in graphs for node in graph.nodes.values()]
        load_functions(self.device, ((code, False) for code in codes))
        self._compiled += graphs
        return [GpuSegment(graph, self.device, self.setting, self._resident) for graph in graphs]

    @property
    def source(self) -> str:
        """The generated code. That of a deferred node is there once the node has run."""
        return source(self._compiled, self.setting)

    def _adopted(self, name: str, given: Any, dtype: DType) -> Any:
        if type(given) is np.ndarray or not is_on_gpu(given):
            return as_array(name, given, dtype)
        try:
            array = self.device.adopt(given.detach() if hasattr(given, "detach") else given)
        except (BufferError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"the input {name!r} cannot be used where it is: {error}") from error
        if array.dtype != dtype:
            if is_float(array.dtype) and is_float(dtype) and device_type(dtype) == dtype:
                return array.astype(dtype, order="C")
            # Whether a conversion changes a value is decided in one place.
            return Resident(self.device, as_array(name, self.device.download(array), dtype)).array
        return array if array.flags.c_contiguous and self.device.address(array) % _PACK_BYTES == 0 else array.copy()

    def take(self, feed: Feed) -> Arrays:
        self.device.enter()
        with needing_memory("a copy of an input"):
            return take_inputs(self.graph, feed, self._adopted)

    def _to_host(self, inputs: Arrays) -> Arrays:
        def to_host(name: str, array: Any) -> Any:
            downloaded, dtype = self.device.download(self.device.adopt(array)), self.graph.type(name).dtype
            return downloaded if self.graph.type(name) == DYNAMIC else downloaded.view(dtype)

        return {name: to_host(name, array) if is_on_gpu(array) else array for name, array in inputs.items()}

    def _to_device(self, name: str, value: Any) -> Any:
        """Sequences and strings stay on the host."""
        dtype = value.dtype if isinstance(value, np.ndarray) else self.graph.type(name).dtype
        if isinstance(value, np.ndarray) and dtype.kind not in "OUS":
            value = Resident(self.device, np.require(value, requirements="C")).array
        if device_type(dtype) == dtype or not is_on_gpu(value):
            return value
        try:
            return value.view(dtype)
        except (TypeError, ValueError) as error:
            raise InputError(f"CuPy has no {dtype} for the output {name!r}; pass NumPy arrays") from error

    def sizes_for(self, inputs: Arrays) -> dict[str, int]:
        return super().sizes_for(self._to_host(inputs) if self._is_driven else inputs)

    def fall_back(self, inputs: Arrays, unmet: UnmetRequirement) -> Values:
        return super().fall_back(self._to_host(inputs), unmet)

    def run(self, inputs: Arrays, timeline: np.ndarray | None = None, into: Arrays | None = None) -> Arrays:
        self.device.enter()
        if not any(type(array) is not np.ndarray and is_on_gpu(array) for array in inputs.values()):
            return super().run(inputs, timeline)
        outputs = super().run(self._to_host(inputs) if self._is_driven else inputs, timeline, into)
        return {name: self._to_device(name, value) for name, value in outputs.items()}

    def _answer(self, feed: Feed) -> Arrays:
        outputs = super()._answer(feed)
        # Another library knows nothing of our stream, and may reuse its array's memory as soon as this returns.
        if any(type(given) is not self.device.array_type and is_on_gpu(given) for given in feed.values()):
            self.device.stream().synchronize()
        return outputs

    def _seconds(self, work: Callable[[], object]) -> float:
        self.device.stream().synchronize()
        start = time.perf_counter()
        work()
        self.device.stream().synchronize()
        return time.perf_counter() - start

    def time(self, inputs: Arrays, timeline: np.ndarray) -> float:
        """Events between the kernels keep them from overlapping, so the whole call is timed in a run without."""
        self.run(inputs, timeline)
        return self._seconds(lambda: self.run(inputs))

    def copy_seconds(self, inputs: Arrays) -> float:
        if any(map(is_on_gpu, inputs.values())):
            return 0.0
        fed = (array for array in inputs.values() if isinstance(array, np.ndarray) and id(array) not in self._resident)
        results = (array for array in self.run(inputs).values() if isinstance(array, np.ndarray))
        given = [array for array in fed if array.dtype.kind not in "OUS"]
        held = [
            Resident(self.device, np.require(a, requirements="C")).array for a in results if a.dtype.kind not in "OUS"
        ]
        return self._seconds(lambda: ([Resident(self.device, a) for a in given], list(map(self.device.download, held))))
