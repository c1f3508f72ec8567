"""The Python side of `runtime.c`."""

import ctypes
import os
from functools import cache

import numpy as np

from workbench.backends.code import packaged_source
from workbench.backends.cpu.toolchain import Toolchain
from workbench.backends.memory import ALIGNMENT

_HUGE_PAGE = 2 << 20
_PAUSED = -1

STEP = np.dtype([(name, np.int64) for name in ("kernel", "operands", "operand_count", "sizes", "tasks", "grain")])


class Run(ctypes.Structure):
    _fields_ = (
        ("steps", ctypes.c_void_p),
        ("step_count", ctypes.c_int64),
        ("values", ctypes.c_void_p),
        ("scratch", ctypes.c_void_p),
        ("scratch_bytes", ctypes.c_int64),
        ("counters", ctypes.c_void_p),
        ("counter_row", ctypes.c_int64),
        ("timeline", ctypes.c_void_p),
        ("failed_step", ctypes.c_int64),
        ("fault", ctypes.c_int64 * 2),
        ("first_step", ctypes.c_int64),
        ("paused", ctypes.c_int64),
        ("deadline", ctypes.c_double),
    )


class Team:
    """Threads that last as long as the process, and sleep when idle."""

    def __init__(self, tools: Toolchain, threads: int) -> None:
        library = tools.library(packaged_source("cpu/runtime.c"))
        library.create_team.argtypes, library.create_team.restype = [ctypes.c_int64], ctypes.c_void_p
        library.run_steps.argtypes = [ctypes.c_void_p, ctypes.POINTER(Run), ctypes.c_int64, ctypes.c_int64]
        library.run_steps.restype = ctypes.c_int64
        self._run_steps, self._handle = library.run_steps, library.create_team(threads)

    def run(self, run: Run, wants_help: bool) -> int:
        """The number of the step that failed, from 1, or 0."""
        status = self._run_steps(self._handle, run, wants_help, False)
        while status == _PAUSED:  # here an interrupt gets its turn
            status = self._run_steps(self._handle, run, wants_help, True)
        return status


@cache
def team(tools: Toolchain, threads: int) -> Team:
    return Team(tools, threads)


# A forked child has none of its parent's threads.
os.register_at_fork(after_in_child=team.cache_clear)


def address_of(array: np.ndarray) -> int:
    return array.ctypes.data


def allocate(size: int) -> np.ndarray:
    """Aligned bytes. NumPy asks for huge pages for any large array; aligning to one makes them cover all of it."""
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE // 2 else ALIGNMENT
    memory = np.empty(size + 2 * alignment, np.uint8)
    start = -address_of(memory) % alignment
    return memory[start : start + size]
