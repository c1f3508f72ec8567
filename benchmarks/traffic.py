"""Estimated cache traffic against valgrind's cachegrind, on the AVX2 build (valgrind cannot run AVX-512)."""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

import workbench as wb
from workbench.analysis.machine import LINE_BYTES, stock_machine
from workbench.backends.cpu.emitter import NAME, emit
from workbench.backends.cpu.program import _unit
from workbench.backends.cpu.toolchain import toolchain
from workbench.ir import GraphBuilder, Loop, Nest, Schedule
from workbench.ir.kernel import grid, input_buffers, map_kernel
from workbench.ops import Tensor
from workbench.transforms import SetSchedule

MACHINE = replace(stock_machine("avx2-8core"), cores=1)


def stencil(x):
    (a,) = input_buffers([x.type])
    i, j = grid((x.shape[0] - 2, x.shape[1] - 2))
    return x.apply(map_kernel([a], [i, j], a[i, j + 1] + a[i + 1, j] + a[i + 1, j + 2] + a[i + 2, j + 1]))


def tiled(nest, **tiles):
    return Schedule(tuple(Loop((axis,), tile) for axis, tile in tiles.items()), (nest,))


PRODUCT, SQUARE, WIDE = [(300, 500), (500, 700)], [(1500, 1100)], [(60, 20002)]
CASES = {
    "product, untiled": (Tensor.__matmul__, PRODUCT, tiled(Nest(), m=1, n=1)),
    "product, vectors only": (Tensor.__matmul__, PRODUCT, tiled(Nest(vector="n"), m=1, n=8)),
    "product, tiles of 30 x 16": (Tensor.__matmul__, PRODUCT, tiled(Nest(("n", "m"), "n", 2, "m", 6), n=16, m=30)),
    "product, optimised": (Tensor.__matmul__, [(300, 500), np.ones((500, 700), np.float32)], None),
    "transpose, untiled": (lambda x: x.T, SQUARE, tiled(Nest(), i0=1, i1=1)),
    "transpose, untiled, 1024 wide": (lambda x: x.T, [(1024, 1024)], tiled(Nest(), i0=1, i1=1)),
    "transpose, tiles of 64 x 64": (lambda x: x.T, SQUARE, tiled(Nest(), i0=64, i1=64)),
    "stencil, short rows": (stencil, SQUARE, tiled(Nest(vector="i1"), i0=1, i1=2048)),
    "stencil, long rows": (stencil, WIDE, tiled(Nest(vector="i1"), i0=1, i1=4096)),
    "stencil, long rows in tiles": (stencil, WIDE, tiled(Nest(("i0", "i1"), "i1"), i1=512, i0=64)),
}


def workspace(function, operands, schedule):
    graph = GraphBuilder()
    tensors = [
        Tensor.constant(graph, each) if isinstance(each, np.ndarray) else Tensor.input(graph, f"x{n}", np.float32, each)
        for n, each in enumerate(operands)
    ]
    graph.outputs.append(function(*tensors).name)
    ws = wb.Workspace(graph.finish(), machine=MACHINE)
    if schedule:
        ws.apply(SetSchedule(next(iter(ws.graph.nodes)), schedule))
    else:
        ws.optimize("cpu")
    return ws


def function_name(ws):
    (node,) = ws.graph.nodes.values()
    code = emit(node.kernel, ws.graph.layouts(node), node.kernel.schedule, toolchain().vector_bytes)
    return f"kernel_{toolchain().key(_unit({NAME: code}))}"


def run_each_case_cold():
    """Prints the name of each case's C function."""
    flush = np.zeros(4 * MACHINE.core_cache_bytes, np.uint8)
    for case in CASES.values():
        ws = workspace(*case)
        program, feed = ws.compile("cpu", threads=1), ws.example_inputs()
        flush += 1
        program(feed)
        print(function_name(ws))


def misses_by_function(report):
    """Lines fetched into the first and the last simulated level."""
    events, counts, function = [], {}, Counter()
    for line in report.splitlines():
        if line.startswith("events:"):
            events = line.split()[1:]
        elif line.startswith("fn="):
            function = counts.setdefault(line[3:], Counter())
        elif re.match(r"\d+ \d", line):
            function.update(dict(zip(events, map(int, line.split()[1:]), strict=False)))
    return {name: (each["D1mr"] + each["D1mw"], each["DLmr"] + each["DLmw"]) for name, each in counts.items()}


def main():
    os.environ["WORKBENCH_ARCH"] = "haswell"
    child = [sys.executable, "-m", "benchmarks.traffic", "--cases"]
    subprocess.run(child, check=True, capture_output=True)  # compiles, outside the simulator
    levels = MACHINE.caches[:2]
    shapes = [f"{c.bytes},{c.bytes // c.sets // LINE_BYTES},{LINE_BYTES}" for c in levels]
    with tempfile.TemporaryDirectory() as folder:
        options = ["--cache-sim=yes", f"--D1={shapes[0]}", f"--LL={shapes[1]}", f"--cachegrind-out-file={folder}/%p"]
        done = subprocess.run(
            ["valgrind", "--tool=cachegrind", *options, *child], check=True, capture_output=True, text=True
        )
        misses = misses_by_function(max((path.read_text() for path in Path(folder).iterdir()), key=len))
    print("| Kernel | Level | Estimated (MB) | cachegrind (MB) | Error |\n| --- | --- | --- | --- | --- |")
    for (name, case), function in zip(CASES.items(), done.stdout.split(), strict=True):
        traffic = workspace(*case).cost().traffic
        for cache, lines in zip(levels, misses[function], strict=True):
            estimated, simulated = traffic[cache.name], lines * LINE_BYTES
            error = estimated / simulated - 1
            print(f"| {name} | {cache.name} | {estimated / 1e6:.1f} | {simulated / 1e6:.1f} | {error:+.0%} |")


if __name__ == "__main__":
    run_each_case_cold() if "--cases" in sys.argv else main()
