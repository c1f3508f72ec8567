"""The race against the peers: `python -m benchmarks.race [GROUP or CASE...] [--tolerance 1e-3 ...]`.

Every runtime gets the same inputs and threads, and is timed through the Python call that a user makes, outputs
included. They take turns for several rounds, with a pause between turns because idle threads spin; the medians are
reported. Outputs are checked against ONNX Runtime's, on other inputs than those that we optimised with.
"""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import workbench as wb
from benchmarks.measuring import ALLOWED_ERROR, relative_error, table_row, take_turns
from benchmarks.models import CASES, GROUPS, Case, Feed, model_path
from workbench.analysis.cost import Cost
from workbench.backends.program import find_sizes
from workbench.tuning.calibration import host_machine

type Runner = Callable[[Feed], np.ndarray]

# A last bit can move an activation to the next of its 256 levels, so no two runtimes agree more closely than this.
ALLOWED_QUANTISED_ERROR = 5e-2


def optimized(case: Case, tolerance: float | None) -> wb.Workspace:
    ws, feed = wb.load(model_path(case.model)), case.feed(seed=0)
    ws.sizes = find_sizes(ws.graph, feed)
    ws.optimize("cpu", tolerance=tolerance, inputs=feed if tolerance else None)
    return ws


def first_output(ws: wb.Workspace, threads: int) -> Runner:
    program, name = ws.compile("cpu", threads=threads), ws.graph.outputs[0]
    return lambda feed: program(feed)[name]


def onnx_runtime(path: Path, threads: int, exact: bool = False) -> Runner:
    """Without VNNI its products of bytes saturate, unless it is asked to be `exact`."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)[0]


def open_vino_precisions() -> dict[str, str]:
    """On a CPU without bfloat16 instructions, its default is float32."""
    import openvino

    has_bfloat16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return {"OpenVINO": "f32"} | ({"OpenVINO, bfloat16": "bf16"} if has_bfloat16 else {})


def open_vino(path: Path, feed: Feed, threads: int, precision: str) -> Runner:
    """With fixed shapes and the latency hint."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in feed.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True)[0]


@dataclass(frozen=True)
class Lap:
    seconds: float
    error: float  # relative L2, against ONNX Runtime


def race(case: Case, options: argparse.Namespace) -> tuple[dict[object, Lap], Cost]:
    """A lap for each peer by its name and for each of our programs by its tolerance; and our estimate in float32."""
    path, feed, threads = model_path(case.model), case.feed(seed=1), options.threads
    workspaces = {tolerance: optimized(case, tolerance) for tolerance in (None, *options.tolerance)}
    runners: dict[object, Runner] = {tolerance: first_output(ws, threads) for tolerance, ws in workspaces.items()}
    runners["ONNX Runtime"] = onnx_runtime(path, threads)
    runners |= {name: open_vino(path, feed, threads, each) for name, each in open_vino_precisions().items()}
    expected = (onnx_runtime(path, threads, exact=True) if case.is_quantised else runners["ONNX Runtime"])(feed)
    errors = {name: relative_error(run(feed), expected) for name, run in runners.items()}
    seconds = take_turns({name: partial(run, feed) for name, run in runners.items()}, options.rounds)
    return {name: Lap(seconds[name], errors[name]) for name in runners}, workspaces[None].cost()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["standard"], metavar="NAME", help=", ".join([*GROUPS, *CASES]))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--tolerance", type=float, nargs="+", default=[], help="peers count only if they are within it")
    options = parser.parse_args()
    if unknown := set(options.names) - {*GROUPS, *CASES}:
        parser.error(f"no such group or case: {', '.join(unknown)}")

    peak = host_machine().on_cores(options.threads).flops_per_second
    print(f"{options.threads} threads, float32 peak {peak / 1e9:.0f} Gflop/s; times in ms\n")
    peers = ["ONNX Runtime", *open_vino_precisions()]
    columns = ["Case", "Tolerance", "workbench", *peers, "Against the fastest", "Error", "Of float32 peak", "Estimate"]
    print(table_row(*columns), table_row(*["---"] * len(columns)), sep="\n")
    ratios: dict[float | None, list[float]] = {tolerance: [] for tolerance in (None, *options.tolerance)}
    wrong = []
    for case in (case for name in options.names for case in GROUPS.get(name) or [CASES[name]]):
        laps, cost = race(case, options)
        for tolerance, so_far in ratios.items():
            allowed = ALLOWED_QUANTISED_ERROR if case.is_quantised else tolerance or ALLOWED_ERROR
            own = laps[tolerance]
            rivals = [peer for peer in peers if laps[peer].error < allowed or case.is_quantised]
            so_far.append(min(laps[peer].seconds for peer in rivals) / own.seconds)
            wrong += [case.name] * (not own.error < allowed)
            times = (f"{1e3 * laps[each].seconds:.3g}" for each in (tolerance, *peers))
            share = f"{cost.flops / own.seconds / peak:.0%}"
            estimate = "" if tolerance else f"{cost.seconds / own.seconds - 1:+.0%}"
            cells = [case.name, tolerance or "", *times, f"{so_far[-1]:.2f}x", f"{own.error:.0e}", share, estimate]
            print(table_row(*cells), flush=True)
    for tolerance, each in ratios.items():
        print(f"\nGeometric mean at tolerance {tolerance}: {statistics.geometric_mean(each):.2f}x")
    if wrong:
        raise SystemExit(f"the error is too large: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
