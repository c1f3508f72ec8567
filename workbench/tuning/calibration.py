"""Measuring this machine, once: the result is kept in the cache."""

import ctypes
import json
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cache
from pathlib import Path

from workbench.analysis.machine import Machine
from workbench.backends import cache as disk
from workbench.backends.code import packaged_source
from workbench.backends.cpu.runtime import address_of, allocate
from workbench.backends.cpu.toolchain import Toolchain, available_cores, toolchain
from workbench.ir.primitives import DOTS

_STEPS = 3_000_000
_MEMORY_BYTES = 96 << 20  # read in all; well past the last cache on most machines
_ROUNDS = 5


def host_machine() -> Machine:
    return _host_machine(toolchain(), available_cores())


@cache
def _host_machine(tools: Toolchain, cores: int) -> Machine:
    loops = Path(__file__).with_suffix(".c").read_text()
    source = f"{packaged_source('cpu/prelude.h')}#define VECTOR_BYTES {tools.vector_bytes}\n{loops}"
    key = tools.key(f"machine rates {cores} {_cache_sizes()} {source}")
    if (path := disk.find(key)) is None:
        path = disk.publish([key], json.dumps(asdict(_measure(tools, source, cores))).encode(), ".json")
    fields = json.loads(path.read_text())
    return Machine(**fields | {"dots": tuple(map(tuple, fields["dots"]))})


def _cache_sizes() -> dict[str, int]:
    """What Linux says of the data caches. The model's defaults stand for what it leaves out."""
    sizes = {
        int((size.parent / "level").read_text()): int(size.read_text().strip().rstrip("K")) << 10
        for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        if (size.parent / "type").read_text().strip() != "Instruction"
    }
    levels = {"first_cache_bytes": 1, "core_cache_bytes": 2, "shared_cache_bytes": max(sizes, default=0)}
    return {field: sizes[level] for field, level in levels.items() if level in sizes}


def _measure(tools: Toolchain, source: str, cores: int) -> Machine:
    library = tools.library(source)
    library.multiply_add.argtypes = [ctypes.c_long, ctypes.c_float]
    library.read_memory.argtypes = [ctypes.c_void_p, ctypes.c_long, ctypes.c_long]
    caches = _cache_sizes()
    memory = allocate(_MEMORY_BYTES)
    memory.fill(0)
    share = _MEMORY_BYTES // cores // 4096 * 4096
    cached = min(share, 2 * caches.get("core_cache_bytes", Machine.core_cache_bytes))

    together = threading.Barrier(cores)
    with ThreadPoolExecutor(cores) as pool:

        def rate_of(amount: int, work: Callable[[int], object]) -> float:
            """By each thread's own clock, which stands still while another process has its core."""

            def timed(core: int) -> float:
                together.wait()
                start = time.thread_time()
                work(core)
                return time.thread_time() - start

            return cores * amount / statistics.median(max(pool.map(timed, range(cores))) for _ in range(_ROUNDS))

        def reading(size: int, passes: int) -> float:
            return rate_of(
                size * passes, lambda core: library.read_memory(address_of(memory) + core * share, size, passes)
            )

        def dot_time(name: str) -> float:
            """In quarters, so that noise changes no choice of precision."""
            rate = rate_of(_STEPS, lambda _: library[name](ctypes.c_long(_STEPS)))
            return max(round(4 * steps_per_second / rate), 1) / 4

        steps_per_second = rate_of(_STEPS, lambda _: library.multiply_add(_STEPS, 0.5))
        return Machine(
            "this machine",
            cores,
            tools.vector_bytes,
            tools.vector_registers,
            flops_per_second=steps_per_second * 12 * tools.vector_bytes / 2,
            dots=tuple((name, dot_time(name)) for name in DOTS if hasattr(library, name)),
            memory_bytes_per_second=reading(share, 4),
            cache_bytes_per_second=reading(cached, (256 << 20) // cached),
            **caches,
        )
