"""The race against the peers: `python -m benchmarks.race [CASE...]`.

Every runtime gets the same inputs and threads, and is timed through the Python call that a user makes, outputs
included. They take turns for several rounds, with a pause between turns because idle threads spin; the medians are
reported. Outputs are checked against ONNX Runtime's, on other inputs than those that set the sizes.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

import workbench as wb
from benchmarks.models import ODD, STANDARD, Case, Feed, model_path
from workbench.backends.program import find_sizes
from workbench.tuning.calibration import host_machine

Runner = Callable[[Feed], np.ndarray]

PAUSE_SECONDS = 0.25
TURN_SECONDS = 0.25
ALLOWED_ERROR = 1e-4


def ours(path: Path, feed: Feed, threads: int) -> Runner:
    ws = wb.load(path)
    ws.sizes = find_sizes(ws.graph, feed)
    ws.optimize("cpu")
    program, output = ws.compile("cpu", threads=threads), ws.graph.outputs[0]
    return lambda feed: program(feed)[output]


def onnx_runtime(path: Path, feed: Feed, threads: int) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)[0]


def open_vino(path: Path, feed: Feed, threads: int) -> Runner:
    """With fixed shapes and the latency hint, in float32."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in feed.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True)[0]


RUNTIMES = {"workbench": ours, "ONNX Runtime": onnx_runtime, "OpenVINO": open_vino}


def take_turns(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The median seconds of each call."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(PAUSE_SECONDS)
            call()
            turn: list[float] = []
            while len(turn) < 3 or sum(turn) < TURN_SECONDS:
                start = time.perf_counter()
                call()
                turn.append(time.perf_counter() - start)
            samples[name] += turn
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def race(case: Case, threads: int, rounds: int) -> tuple[dict[str, float], dict[str, float]]:
    """Seconds and relative L2 error, for each runtime."""
    path, feed = model_path(case.model), case.feed(seed=1)
    runners = {name: make(path, case.feed(seed=0), threads) for name, make in RUNTIMES.items()}
    expected = runners["ONNX Runtime"](feed)
    errors = {
        name: float(np.linalg.norm(run(feed) - expected) / np.linalg.norm(expected)) for name, run in runners.items()
    }
    return take_turns({name: lambda run=run: run(feed) for name, run in runners.items()}, rounds), errors


def estimate(case: Case):
    ws = wb.load(model_path(case.model))
    ws.sizes = find_sizes(ws.graph, case.feed())
    ws.optimize("cpu")
    return ws.cost()


def main() -> None:
    cases = {case.name: case for case in STANDARD + ODD}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(cases)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(cases):
        parser.error(f"no such case: {', '.join(unknown)}")

    peak = host_machine().on_cores(options.threads).flops_per_second
    print(f"{options.threads} threads, float32 peak {peak / 1e9:.0f} Gflop/s; times in ms\n")
    columns = ["Case", *RUNTIMES, "Against ONNX Runtime", "Against the faster", "Error", "Share of peak", "Predicted"]
    print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
    ratios, wrong = {}, []
    for name in options.cases or cases:
        seconds, errors = race(cases[name], options.threads, options.rounds)
        own, *peers = seconds.values()
        cost, ratios[name] = estimate(cases[name]), min(peers) / own
        wrong += [name] * (not errors["workbench"] < ALLOWED_ERROR)
        cells = [name, *(f"{1e3 * each:.3g}" for each in seconds.values())]
        cells += [f"{seconds['ONNX Runtime'] / own:.2f}x", f"{ratios[name]:.2f}x", f"{errors['workbench']:.0e}"]
        print(f"| {' | '.join(cells)} | {cost.flops / own / peak:.0%} | {cost.seconds / own - 1:+.0%} |", flush=True)
    standard = [ratios[case.name] for case in STANDARD if case.name in ratios]
    if standard:
        mean = math.prod(standard) ** (1 / len(standard))
        print(f"\nAgainst the faster peer, geometric mean of {len(standard)} standard cases: {mean:.2f}x")
    if wrong:
        raise SystemExit(f"error above {ALLOWED_ERROR}: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
