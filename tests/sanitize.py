"""Run the generated code of ONNX's node tests under AddressSanitizer. It takes the arguments of `node_tests.py`.

    python tests/sanitize.py                # all
    python tests/sanitize.py --every 5      # a sample

It needs gcc, as zig ships no runtime for the sanitizer. Inside one arena an overrun would only land in the next value,
so here every value and weight gets an allocation of its own, of its exact size.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from unittest import mock

import node_tests
import numpy as np

from support import build
from workbench.backends.cpu import segment
from workbench.backends.memory import ALIGNMENT
from workbench.ir.scalar import checked
from workbench.ops import tabulate

_INSIDE = "WORKBENCH_SANITIZING"


def allocate(size):
    """Never freed, which also keeps a later allocation from hiding a stale pointer."""
    address = ctypes.c_void_p()
    if ctypes.CDLL(None).posix_memalign(ctypes.byref(address), ctypes.c_size_t(ALIGNMENT), ctypes.c_size_t(size)):
        raise MemoryError(size)
    return np.frombuffer((ctypes.c_char * size).from_address(address.value), np.uint8)


def isolate_values():
    place_weights, start_frame = segment.place_weights, segment.Frame.__init__

    def separate_values(sizes, *_):
        return {value: allocate(size).ctypes.data for value, size in sizes.items()}, 0

    def separate_weights(graph):
        placed = place_weights(graph)
        copies = {name: allocate(array.nbytes) for name, array in placed.items()}
        for name, copy in copies.items():
            copy[:] = placed[name].reshape(-1).view(np.uint8)
        return copies

    def without_base(frame, *arguments):
        start_frame(frame, *arguments)
        frame.in_arena = 0  # the plan holds addresses, not offsets

    mock.patch.multiple(segment, allocate=allocate, plan_arena=separate_values, place_weights=separate_weights).start()
    mock.patch.object(segment.Frame, "__init__", without_base).start()


def overrun():
    """Read one element past an intermediate value."""

    def element(index, values, places):
        return values[checked(places[index], 6)]

    ws = build(lambda x, at: tabulate("overrun", [1], element, x + 1.0, at), x=[5], at=np.int64([5]))
    ws.compile("cpu", threads=1)({"x": np.zeros(5, np.float32)})


def main():
    if job := os.environ.get(_INSIDE):
        isolate_values()
        return overrun() if job == "overrun" else node_tests.main(["cpu", *sys.argv[1:]])
    # The C++ library comes too, or the sanitizer fails on the first exception that onnx throws.
    libraries = (
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {
            "CC": "gcc -fsanitize=address",
            "LD_PRELOAD": " ".join(libraries),
            "ASAN_OPTIONS": "detect_leaks=0",
            "WORKBENCH_CACHE": cache,
        }
        command = [sys.executable, *sys.argv]
        control = subprocess.run(command, env=environment | {_INSIDE: "overrun"}, capture_output=True, text=True)
        if "heap-buffer-overflow" not in control.stderr:
            return f"The sanitizer missed a deliberate overrun, so a clean run would mean nothing.\n{control.stderr}"
        print("The sanitizer catches a deliberate overrun.", flush=True)
        return subprocess.run(command, env=environment | {_INSIDE: "tests"}).returncode


if __name__ == "__main__":
    sys.exit(main())
