"""`workbench.backends.gpu.device.Device`, on the CPU. Whatever is started has finished by the time it returns."""

import ctypes
import math
import re
import threading
import time
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
from emulation.arrays import DeviceArray

from workbench.analysis.machine import stock_machine
from workbench.backends import cache as disk
from workbench.backends.cpu.toolchain import toolchain
from workbench.backends.gpu import device as real

_CPP = ("-x", "c++", "-std=c++17", "-nostdinc", "-fno-exceptions", "-fno-rtti", "-ffp-contract=off")
# The sanitizers call memory.cpp for each access. zig would link their own libraries if it saw these flags.
_CHECKS = (
    "-fsanitize=kernel-address,alignment,array-bounds,integer-divide-by-zero",
    "-fsanitize-recover=kernel-address,alignment,array-bounds,integer-divide-by-zero",
    *("-mllvm", "-asan-instrumentation-with-call-threshold=0", "-mllvm", "-asan-kernel-mem-intrinsic-prefix"),
    *("-mllvm", "-asan-stack=0", "-mllvm", "-asan-globals=0"),
)
_KERNEL_FLAGS = ("-O1", "-Xclang", "-O1", *(part for flag in _CHECKS for part in ("-Xclang", flag)))
_HEADING = re.compile(r"KERNEL\((\d+), *\d+\)\s*(?:CLUSTER\((\d+)\))?\s*(\w+)\(")
_DEREFERENCED_CAST = re.compile(r"\*\((\w[\w<>:, ]*?) ?\*\)")
_ALIGNMENT = 256
_MARGIN = 4096  # around each array, so that a near miss never lands in whichever array the allocator put next to it
_POISON = 0xFF
_running = threading.RLock()


class KernelFault(AssertionError):
    """A kernel did what is undefined on a GPU."""


def _text(*names):
    return "".join(f'#line 1 "{name}"\n{Path(__file__).with_name(name).read_text()}' for name in names)


def _compiled(source, *flags):
    plain = toolchain()
    command = tuple(part for part in plain.command if not part.startswith(("-std=", "-ffp-contract=")))
    tools = replace(plain, command=(*command, *_CPP, *flags), identity=disk.digest(plain.identity, *_CPP, *flags))
    return disk.find(tools.key(source)) or tools.build(source, [tools.key(source)])


@cache
def _emulate():
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)
    source = _text("interface.h", "threads.cpp", "memory.cpp", "tensor_cores.cpp")
    function = ctypes.CDLL(str(_compiled(source)), ctypes.RTLD_GLOBAL).emulate
    function.argtypes, function.restype = [ctypes.c_void_p], ctypes.c_char_p
    return function


@dataclass(frozen=True)
class _Function:
    name: str
    entry: int
    parameters: int
    most_threads: int
    cluster: int


class _Stream:
    ptr = 0

    def synchronize(self):
        pass

    def record(self, event):
        return event

    def wait_event(self, event):
        pass


class _Replay:
    def __init__(self, device, launches, timed):
        self._device, self._launches, self._timed, self._seconds = device, launches, timed, []
        self._arguments = [launch.arguments.copy() for launch in launches]
        for launch in launches:
            function = launch.function
            assert launch.arguments.dtype == np.int64 and launch.arguments.shape == (function.parameters,), launch
            assert 0 < launch.blocks < 2**31 and 0 < launch.threads <= function.most_threads <= 1024, launch
            assert launch.cluster == function.cluster <= 8 and launch.blocks % launch.cluster == 0, launch
            assert 0 <= launch.shared_bytes <= device.machine.block_memory_bytes, launch

    def update(self, places):
        for place in places:
            self._arguments[place] = self._launches[place].arguments.copy()

    def start(self, stream):
        with _running:
            allocations, self._seconds = self._device.allocations(), []
            for launch, arguments in zip(self._launches, self._arguments, strict=True):
                pointers = launch.function.entry, arguments.ctypes.data, allocations.ctypes.data
                sizes = len(allocations), launch.blocks, launch.threads, launch.cluster, launch.shared_bytes
                described, started = np.array([*pointers, *sizes], np.int64), time.perf_counter()
                if failure := _emulate()(described.ctypes.data):
                    raise KernelFault(f"{launch.function.name}, {failure.decode()}")
                self._seconds.append(time.perf_counter() - started)

    def seconds(self):
        return self._seconds if self._timed else []


class EmulatedDevice:
    """Set `memory_bytes` to run out of memory."""

    number = 0

    array_type = DeviceArray

    def __init__(self, machine):
        self.machine, self.memory_bytes, self._stream, self._extents = machine, 2**32, _Stream(), {}

    def enter(self):
        pass

    def build(self, source):
        ((threads, cluster, name),) = _HEADING.findall(source)
        assert not cluster or self.machine.capability >= 90, "clusters need sm_90"
        source = _DEREFERENCED_CAST.sub(r"\g<0>(emulator::Aligned<\1>)", source)
        whole = f'{_text("interface.h", "hardware.h")}#line 1 "kernel.cu"\n{source}\nEXPORT({name})\n'
        return _compiled(whole, f"-DCAPABILITY={self.machine.capability}", *_KERNEL_FLAGS), threads, cluster

    def load(self, built, name):
        path, threads, cluster = built
        with _running:
            _emulate()
        library = ctypes.CDLL(str(path))
        entry = ctypes.cast(library[f"{name}_entry"], ctypes.c_void_p).value
        parameters = ctypes.c_int.in_dll(library, f"{name}_parameters").value
        return _Function(name, entry, parameters, int(threads), int(cluster or 1))

    def record(self, launches, *, timed):
        return _Replay(self, launches, timed)

    def stream(self):
        return self._stream

    def event(self):
        return _Stream()

    def allocations(self):
        """A row for each live array, in order: its start, its end, and room to note that a kernel wrote to it."""
        return np.array([(*extent, 0) for extent in sorted(self._extents.copy().items())], np.int64)

    def _allocate(self, shape, dtype):
        length = math.prod(shape) * np.dtype(dtype).itemsize
        if length + sum(end - start for start, end in self._extents.copy().items()) > self.memory_bytes:
            raise MemoryError(f"Out of memory allocating {length:,} bytes")
        buffer = np.full(length + 2 * _MARGIN + _ALIGNMENT, _POISON, np.uint8)
        offset = _MARGIN + -buffer.ctypes.data % _ALIGNMENT
        start = buffer.ctypes.data + offset
        self._extents[start] = start + length
        weakref.finalize(buffer, self._extents.pop, start).atexit = False
        return np.ndarray(shape, dtype, buffer, offset)

    def empty(self, shape, dtype):
        return DeviceArray(self, self._allocate(shape, dtype))

    def mailbox(self, length):
        return self._allocate((length,), np.int64)

    def upload(self, array):
        uploaded = self.empty(array.shape, array.dtype)
        uploaded.stored[...] = array
        return uploaded

    def download(self, array):
        return array.get()

    def address(self, array):
        return array.stored.ctypes.data if array.size else 0

    def adopt(self, given):
        return given if type(given) is DeviceArray else given.__dlpack__()


@cache
def _stock_device(name):
    return EmulatedDevice(stock_machine(name))


@contextmanager
def emulated(name="h100"):
    """Within it, the target "gpu" is an emulated stock machine."""
    device = _stock_device(name)
    with mock.patch.object(real, "current_device", lambda: device):
        yield device
