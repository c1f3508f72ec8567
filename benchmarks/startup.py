"""From nothing to a first result, in fresh processes: `python -m benchmarks.startup [CASE]`.

The first process has an empty cache, so it also measures the machine and builds the thread runtime.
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


def interpreter_megabytes():
    """With the package and onnx imported, and nothing loaded."""
    code = "import resource, workbench.frontends.onnx; print(resource.getrusage(0).ru_maxrss * 1024)"
    return int(subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout) / 1e6


def main(name="minilm-3x41"):
    import numpy as np

    from benchmarks.models import ODD, STANDARD, model_path

    case = next(case for case in ODD + STANDARD if case.name == name)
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
    print(json.dumps(measure(*sys.argv[2:]))) if sys.argv[1:2] == ["--measure"] else main(*sys.argv[1:])
