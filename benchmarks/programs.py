"""The array programs of `tests/programs.py` at full size, against NumPy. Every result is checked first.

python -m benchmarks.programs [NAME...] [--rounds 3] [--threads 2] [--unoptimized]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import workbench as wb
from tests.programs import PROGRAMS

PAUSE_SECONDS = 0.25  # idle threads spin for a while after a turn
TURN_SECONDS = 0.2
LARGEST_ERROR = {"float32": 1e-5, "float64": 1e-13}


def arguments(function: Callable[..., Any], seed: int) -> list[np.ndarray]:
    dtype, shapes = PROGRAMS[function]
    rng = np.random.default_rng(seed)
    return [rng.random(shape, dtype) for shape in shapes]


def error_of(found: np.ndarray, expected: np.ndarray) -> float:
    """Relative L2 error; for positions, the share that differ (sums in another order may break a near tie)."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return np.inf
    if expected.dtype.kind == "i":
        return float(np.mean(found != expected))
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def checked(program: Callable[..., Any], function: Callable[..., Any], expected: list[np.ndarray]) -> float:
    """The worst error of the result and of the arguments as the program leaves them."""
    given = arguments(function, seed=1)
    worst = max(map(error_of, [program(*given), *given], expected))
    limit = 2e-4 if expected[0].dtype.kind == "i" else LARGEST_ERROR[expected[0].dtype.name]
    if not worst <= limit:
        raise SystemExit(f"{function.__name__} differs from NumPy by {worst:.1e}")
    return worst


def turn(run: Callable[..., Any], given: list[np.ndarray]) -> list[float]:
    time.sleep(PAUSE_SECONDS)
    seconds: list[float] = []
    while sum(seconds) < TURN_SECONDS:
        start = time.perf_counter()
        run(*given)
        seconds.append(time.perf_counter() - start)
    return seconds


def race(function: Callable[..., Any], options: argparse.Namespace) -> str:
    given = arguments(function, seed=1)
    expected = [function(*given), *given]
    given = arguments(function, seed=0)
    if options.unoptimized:
        checked(wb.trace(function, *given).compile("cpu", threads=options.threads), function, expected)
    start = time.perf_counter()
    ws = wb.trace(function, *given)
    ws.optimize("cpu")
    program = ws.compile("cpu", threads=options.threads)
    build_seconds = time.perf_counter() - start
    error = checked(program, function, expected)
    turns = [[turn(run, given) for run in (function, program)] for _ in range(options.rounds)]
    theirs, ours = (statistics.median(each for pair in turns for each in pair[side]) for side in (0, 1))
    return (
        f"{function.__name__:<21} {theirs * 1e3:>9.1f} {ours * 1e3:>9.1f} {theirs / ours:>7.1f}x "
        f"{ws.cost().seconds * 1e3:>9.1f} {len(ws.graph.nodes):>7} {build_seconds:>8.2f} {error:>8.0e}"
    )


def call_overhead() -> str:
    def axpy(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return 2.0 * x + y

    x, compiled, calls = np.ones(8), wb.jit(axpy), 5000
    compiled(x, x)
    start = time.perf_counter()
    for _ in range(calls):
        compiled(x, x)
    return f"A call of a @wb.jit function on 8 elements takes {(time.perf_counter() - start) / calls * 1e6:.1f} us."


def main() -> None:
    by_name = {function.__name__: function for function in PROGRAMS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(by_name)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--unoptimized", action="store_true", help="also check the graph as it was traced")
    options = parser.parse_args()
    print(f"{'':<21} {'NumPy ms':>9} {'ours ms':>9} {'speed-up':>8} {'predicted':>9} kernels  build s    error")
    for name in options.names or by_name:
        print(race(by_name[name], options), flush=True)
    print(call_overhead())


if __name__ == "__main__":
    main()
