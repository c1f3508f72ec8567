"""The array programs of `tests/programs.py` at full size, against NumPy, numba, JAX and DaCe.

Every result is checked first.

python -m benchmarks.programs [NAME...] [--further] [--rounds 3] [--threads 2] [--unoptimized]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numba
import numpy as np

import workbench as wb
from benchmarks.dace_peers import DACE, dace_program
from benchmarks.further_programs import FURTHER_NUMBA, FURTHER_PROGRAMS
from benchmarks.measuring import table_row, take_turns
from benchmarks.program_data import LARGEST_ERROR, arguments, error_of
from benchmarks.program_peers import JAX, NUMBA
from tests.programs import PROGRAMS

PEERS = ("NumPy", "numba", "JAX", "DaCe")


def checked(program: Callable[..., Any], function: Callable[..., Any], expected: list[np.ndarray]) -> float:
    """The worst error of the result and of the arguments as the program leaves them."""
    given = arguments(function, seed=1)
    worst = max(map(error_of, [program(*given), *given], expected))
    if not worst <= LARGEST_ERROR[expected[0].dtype.name]:
        raise SystemExit(f"{function.__name__} differs from NumPy by {worst:.1e}")
    return worst


def race(function: Callable[..., Any], options: argparse.Namespace) -> float:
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
    name = function.__name__
    calls = {"workbench": partial(program, *given), "NumPy": partial(function, *given)}
    loops = (NUMBA | FURTHER_NUMBA)[name]
    checked(loops, function, expected)
    calls["numba"] = partial(loops, *given)
    if name in JAX:
        found = np.asarray(JAX[name](*arguments(function, seed=1)))
        if not error_of(found, expected[0]) <= LARGEST_ERROR[found.dtype.name]:
            raise SystemExit(f"JAX's {name} differs from NumPy")
        calls["JAX"] = partial(JAX[name], *map(jax.device_put, given))
    if name in DACE:
        checked(compiled := dace_program(name, given), function, expected)
        calls["DaCe"] = partial(compiled, *given)
    seconds = take_turns(calls, options.rounds)
    own, *peers = seconds.values()
    times = [f"{1e3 * seconds[each]:.4g}" if each in seconds else "" for each in ("workbench", *PEERS)]
    print(table_row(name, *times, f"{min(peers) / own:.2f}x", f"{error:.0e}", f"{build_seconds:.1f}"), flush=True)
    return min(peers) / own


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
    by_name = {function.__name__: function for function in PROGRAMS | FURTHER_PROGRAMS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(by_name)}")
    parser.add_argument("--further", action="store_true", help="those of `further_programs.py`")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--unoptimized", action="store_true", help="also check the graph as it was traced")
    options = parser.parse_args()
    numba.set_num_threads(options.threads)
    columns = ["Program", "workbench (ms)", *PEERS, "Against the fastest", "Error", "Build (s)"]
    print(table_row(*columns), table_row(*["---"] * len(columns)), sep="\n")
    functions = [by_name[name] for name in options.names] or (FURTHER_PROGRAMS if options.further else PROGRAMS)
    ratios = [race(function, options) for function in functions]
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}x")
    print(call_overhead())


if __name__ == "__main__":
    main()
