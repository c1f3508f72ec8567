"""The race against the peers: `python -m benchmarks.race [CASE...]`.

Every runtime gets the same inputs and threads, and is timed through the Python call that a user makes, outputs
included. They take turns for several rounds, with a pause between turns because idle threads spin; the medians are
reported. Outputs are checked against ONNX Runtime's, on other inputs than those that we optimised with.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import workbench as wb
from benchmarks.models import ODD, STANDARD, Case, Feed, model_path
from workbench.analysis.cost import Cost
from workbench.backends.program import find_sizes
from workbench.tuning.calibration import host_machine

type Runner = Callable[[Feed], np.ndarray]

PAUSE_SECONDS = 0.25
TURN_SECONDS = 0.25
ALLOWED_ERROR = 1e-4


def optimized(case: Case, tolerance: float | None) -> wb.Workspace:
    ws, feed = wb.load(model_path(case.model)), case.feed(seed=0)
    ws.sizes = find_sizes(ws.graph, feed)
    ws.optimize("cpu", tolerance=tolerance, inputs=feed if tolerance else None)
    return ws


def onnx_runtime(path: Path, threads: int) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)[0]


def open_vino(path: Path, feed: Feed, threads: int, precision: str) -> Runner:
    """With fixed shapes and the latency hint."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in feed.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True)[0]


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


def race(case: Case, options: argparse.Namespace) -> tuple[dict[str, float], dict[str, float], Cost]:
    """Seconds and relative L2 error for each runtime, and our estimate."""
    path, feed, threads = model_path(case.model), case.feed(seed=1), options.threads
    ws = optimized(case, options.tolerance)
    program, output = ws.compile("cpu", threads=threads), ws.graph.outputs[0]
    runners: dict[str, Runner] = {
        "workbench": lambda feed: program(feed)[output],
        "ONNX Runtime": onnx_runtime(path, threads),
    }
    runners |= {f"OpenVINO {each}": open_vino(path, feed, threads, each) for each in precisions(options)}
    expected = runners["ONNX Runtime"](feed)
    errors = {
        name: float(np.linalg.norm(run(feed) - expected) / np.linalg.norm(expected)) for name, run in runners.items()
    }
    return take_turns({name: partial(run, feed) for name, run in runners.items()}, options.rounds), errors, ws.cost()


def precisions(options: argparse.Namespace) -> list[str]:
    """bfloat16's error on these models is 3e-3 at best."""
    return ["f32", "bf16"] if (options.tolerance or 0) > 2e-3 else ["f32"]


def main() -> None:
    cases = {case.name: case for case in STANDARD + ODD}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(cases)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--tolerance", type=float, help="for optimize; peers count only if they are within it")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(cases):
        parser.error(f"no such case: {', '.join(unknown)}")

    peak = host_machine().on_cores(options.threads).flops_per_second
    print(f"{options.threads} threads, float32 peak {peak / 1e9:.0f} Gflop/s; times in ms\n")
    peers = ["ONNX Runtime", *(f"OpenVINO {each}" for each in precisions(options))]
    columns = [
        "Case",
        "workbench",
        *peers,
        "Against ONNX Runtime",
        "Against the fastest",
        "Error",
        "Share of float32 peak",
    ]
    print(f"| {' | '.join(columns)} | Prediction |\n|{' --- |' * (len(columns) + 1)}")
    allowed, ratios, wrong = options.tolerance or ALLOWED_ERROR, {}, []
    for name in options.cases or cases:
        seconds, errors, cost = race(cases[name], options)
        own = seconds["workbench"]
        ratios[name] = min(seconds[peer] for peer in peers if errors[peer] < allowed) / own
        wrong += [name] * (not errors["workbench"] < allowed)
        cells = [name, *(f"{1e3 * each:.3g}" for each in seconds.values())]
        cells += [f"{seconds['ONNX Runtime'] / own:.2f}x", f"{ratios[name]:.2f}x", f"{errors['workbench']:.0e}"]
        print(f"| {' | '.join(cells)} | {cost.flops / own / peak:.0%} | {cost.seconds / own - 1:+.0%} |", flush=True)
    standard = [ratios[case.name] for case in STANDARD if case.name in ratios]
    if standard:
        mean = math.prod(standard) ** (1 / len(standard))
        print(f"\nAgainst the fastest peer, geometric mean of {len(standard)} standard cases: {mean:.2f}x")
    if wrong:
        raise SystemExit(f"error above {allowed}: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
