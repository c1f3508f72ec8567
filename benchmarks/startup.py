"""From nothing to a first result, in fresh processes: `python -m benchmarks.startup [CASE]`.

The first process has an empty cache, so it also measures the machine and builds the thread runtime. A model
that comes from PyTorch also goes through `torch.compile`.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def measure(path, feed_path):
    start = time.perf_counter()
    import workbench as wb

    imported = time.perf_counter()
    ws = wb.load(path)
    loaded = time.perf_counter()
    ws.optimize("cpu")
    program = ws.compile("cpu", threads=2)
    compiled = time.perf_counter()

    import numpy as np

    files = set(Path(os.environ["WORKBENCH_CACHE"]).rglob("*"))
    program(ws.example_inputs())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    feed = dict(np.load(feed_path))
    new_size = time.perf_counter()
    program(feed)
    return {
        "import (s)": round(imported - start, 2),
        "load (s)": round(loaded - imported, 2),
        "optimise and compile (s)": round(compiled - loaded, 2),
        "first call at a new size (ms)": round(1e3 * (time.perf_counter() - new_size), 1),
        "files compiled for that size": len(set(Path(os.environ["WORKBENCH_CACHE"]).rglob("*")) - files),
        "weights (MB)": round(ws.cost(0).weight_bytes / 1e6),
        "activations (MB)": round((ws.cost().peak_bytes - ws.cost().weight_bytes) / 1e6, 1),
        "peak memory (MB)": round(peak / 1e6),
    }


def torch_compile_seconds(name):
    """Its first call, less a later one."""
    import torch

    from benchmarks.models import CASES, EXPORTS, torch_module

    case = CASES[name]
    torch.set_num_threads(2)
    compiled = torch.compile(torch_module(EXPORTS[case.model]))
    inputs, clock = tuple(map(torch.from_numpy, case.feed().values())), [time.perf_counter()]
    with torch.no_grad():
        for _ in range(2):
            compiled(inputs)
            clock.append(time.perf_counter())
    return (clock[1] - clock[0]) - (clock[2] - clock[1])


def interpreter_megabytes():
    """With the package and onnx imported, and nothing loaded."""
    code = "import resource, workbench.frontends.onnx; print(resource.getrusage(0).ru_maxrss * 1024)"
    return int(subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout) / 1e6


def main(name="minilm-3x41"):
    import numpy as np

    from benchmarks.models import CASES, EXPORTS, model_path

    case = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/feed.npz", **case.feed())
        command = [
            sys.executable,
            "-m",
            "benchmarks.startup",
            "--measure",
            model_path(case.model),
            f"{folder}/feed.npz",
        ]
        environment = os.environ | {"WORKBENCH_CACHE": f"{folder}/cache"}
        cold, warm = (json.loads(subprocess.check_output(command, env=environment)) for _ in range(2))
        if case.model in EXPORTS:
            rival = [sys.executable, "-m", "benchmarks.startup", "--torch", name]
            environment["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/inductor"
            seconds = json.loads(subprocess.check_output(rival, env=environment))
            ratio = seconds / cold["optimise and compile (s)"]
            print(f"torch.compile takes {seconds:.1f} s from an empty cache, {ratio:.1f}x as long\n")
    print(f"| {case.model} | Empty cache | Warm cache |\n| --- | --- | --- |")
    for row in cold:
        print(f"| {row} | {cold[row]} | {warm[row]} |")
    interpreter = interpreter_megabytes()
    beyond = max(run["peak memory (MB)"] for run in (cold, warm)) - interpreter - cold["activations (MB)"]
    print(
        f"\nBeyond the interpreter ({interpreter:.0f} MB) and activations: "
        f"{beyond / cold['weights (MB)']:.2f}x the weights"
    )


if __name__ == "__main__":
    if child := {"--measure": measure, "--torch": torch_compile_seconds}.get("".join(sys.argv[1:2])):
        print(json.dumps(child(*sys.argv[2:])))
    else:
        main(*sys.argv[1:])
