"""The GPU itself. CuPy owns its memory and streams; graphs of launches are built with the driver's own calls."""

import os
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from workbench.analysis.machine import Gpu, described_gpu
from workbench.backends.gpu.compiler import INSTALL_HINT, cubin
from workbench.errors import DeviceError

_PLANNING_HINT = 'Without one, load with machine="h100" to plan for a GPU, and read the code with ws.source("gpu").'


@dataclass(frozen=True)
class Launch:
    """`arguments` has an int64 for each of the function's parameters, all of which take 8 bytes."""

    function: Any
    blocks: int
    threads: int
    cluster: int  # the function is compiled for it
    shared_bytes: int
    arguments: np.ndarray


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise DeviceError(f"the CUDA driver failed with {result[0].name}")
    return result[-1]


class Replay:
    """Launches as one CUDA graph. If `timed`, an event stands before and after each; if not, neighbours overlap."""

    def __init__(self, device: "Device", launches: Sequence[Launch], *, timed: bool) -> None:
        driver = self._driver = device.driver
        self._launches, self._nodes, self._chain = launches, list[Any](), list[Any]()
        self._pointers = [each.arguments.ctypes.data + 8 * np.arange(each.arguments.size) for each in launches]
        self._parameters = [self._described(*pair) for pair in zip(launches, self._pointers, strict=True)]
        self._events = [device.cupy.cuda.Event() for _ in range(len(launches) + 1)] if timed else []
        graph = _checked(driver.cuGraphCreate(0))
        weakref.finalize(self, driver.cuGraphDestroy, graph).atexit = False
        edge = driver.CUgraphEdgeData()
        if not timed and device.machine.capability >= 90:
            edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            edge.type = int(driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
        for place in range(len(launches) + 1):
            for event in self._events[place : place + 1]:
                self._chain.append(_checked(driver.cuGraphAddEventRecordNode(graph, None, 0, event.ptr)))
            for parameters in self._parameters[place : place + 1]:
                self._nodes.append(_checked(driver.cuGraphAddKernelNode(graph, None, 0, parameters)))
                self._chain.append(self._nodes[-1])
        for first, second in zip(self._chain, self._chain[1:], strict=False):
            _checked(driver.cuGraphAddDependencies(graph, [first], [second], [edge], 1))
        self._executable = _checked(driver.cuGraphInstantiate(graph, 0))
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable).atexit = False

    def _described(self, launch: Launch, pointers: np.ndarray) -> Any:
        described = self._driver.CUDA_KERNEL_NODE_PARAMS()
        described.func, described.sharedMemBytes = launch.function, launch.shared_bytes
        described.gridDimX, described.gridDimY, described.gridDimZ = launch.blocks, 1, 1
        described.blockDimX, described.blockDimY, described.blockDimZ = launch.threads, 1, 1
        described.kernelParams = pointers.ctypes.data
        return described

    def update(self, places: Iterable[int]) -> None:
        """Read these launches' `arguments` again. Runs that have been started keep the old ones."""
        for place in places:
            node, parameters = self._nodes[place], self._parameters[place]
            _checked(self._driver.cuGraphExecKernelNodeSetParams(self._executable, node, parameters))

    def start(self, stream: Any) -> None:
        _checked(self._driver.cuGraphLaunch(self._executable, stream.ptr))

    def seconds(self) -> list[float]:
        """Of each launch in the last timed run, which must have finished."""
        pairs = zip(self._events, self._events[1:], strict=False)
        return [_checked(self._driver.cuEventElapsedTime(start.ptr, stop.ptr)) / 1e3 for start, stop in pairs]


class Device:
    """One GPU. Its arrays are CuPy's, and all work is ordered on CuPy's current stream."""

    def __init__(self, number: int) -> None:
        import cupy
        from cuda.bindings import driver

        self.cupy, self.driver, self.number, self._process = cupy, driver, number, os.getpid()
        self.array_type = cupy.ndarray
        found = cupy.cuda.runtime.getDeviceProperties(number)
        self.machine: Gpu = described_gpu(
            found["name"].decode(),
            10 * found["major"] + found["minor"],
            found["multiProcessorCount"],
            found["sharedMemPerBlockOptin"],
            found["l2CacheSize"],
            cupy.cuda.Device(number).attributes["MemoryClockRate"] * found["memoryBusWidth"] * 250.0,
        )
        if self.machine.capability < 80:
            raise DeviceError(f"the {self.machine.name} is too old: generated code needs compute capability 8.0")

    def enter(self) -> None:
        """Make this device's context the calling thread's."""
        if os.getpid() != self._process:
            raise DeviceError("CUDA does not survive a fork; start processes with the 'spawn' method")
        if (current := self.cupy.cuda.runtime.getDevice()) != self.number:
            raise DeviceError(f"this program is for GPU {self.number}, but CuPy's current one is {current}")
        self.cupy.cuda.runtime.setDevice(self.number)

    def build(self, source: str) -> Any:
        """Compile CUDA that follows `hardware.cuh`. Several threads may do so at once."""
        return cubin(source, self.machine.architecture)

    def load(self, built: Any, name: str) -> Any:
        """A function for `Launch`, which lasts as long as the process."""
        driver = self.driver
        function = _checked(driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(built)), name.encode()))
        most = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, most, self.machine.block_memory_bytes))
        return function

    def record(self, launches: Sequence[Launch], *, timed: bool) -> Replay:
        return Replay(self, launches, timed=timed)

    def stream(self) -> Any:
        """The caller's: it has `ptr`, `synchronize()`, `record(event)` and `wait_event(event)`."""
        return self.cupy.cuda.get_current_stream(self.number)

    def event(self) -> Any:
        return self.cupy.cuda.Event(disable_timing=True)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        """Raises `MemoryError` if there is no room."""
        return self.cupy.ndarray(shape, dtype)

    def mailbox(self, length: int) -> np.ndarray:
        """int64 values in host memory that kernels can write to."""
        return np.frombuffer(self.cupy.cuda.alloc_pinned_memory(8 * length), np.int64, length)

    def upload(self, array: np.ndarray) -> Any:
        (uploaded := self.empty(array.shape, array.dtype)).set(array)
        return uploaded

    def download(self, array: Any) -> np.ndarray:
        return array.get()

    def address(self, array: Any) -> int:
        return array.data.ptr

    def adopt(self, given: Any) -> Any:
        """An array on a GPU as one of ours, without a copy. If it is one already, the same object."""
        array = given if type(given) is self.cupy.ndarray else self.cupy.from_dlpack(given)
        if array.size and array.data.device_id != self.number:
            raise ValueError(f"it is on GPU {array.data.device_id}, and the program on GPU {self.number}")
        return array


_device = cache(Device)


def current_device() -> Device:
    """CuPy's current one."""
    try:
        import cuda.bindings  # noqa: F401
        import cupy
    except ImportError as error:
        raise DeviceError(f"the target 'gpu' needs {error.name}: {INSTALL_HINT}. {_PLANNING_HINT}") from error
    try:
        return _device(cupy.cuda.runtime.getDevice())
    except RuntimeError as error:
        raise DeviceError(
            f"there is no NVIDIA GPU with a driver for CUDA 13 ({error}); check nvidia-smi. {_PLANNING_HINT}"
        ) from error
