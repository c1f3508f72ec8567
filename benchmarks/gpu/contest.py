"""One row of a table: the runtimes that entered, their errors and their times."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import workbench as wb
from benchmarks.gpu.workers import reporting

OURS = "workbench"
_ROUNDS, _TURN_SECONDS = 5, 0.04


@dataclass
class Row:
    """Each figure by runtime. One that failed, or gave a wrong result, has no `seconds`."""

    seconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    build_seconds: dict[str, float] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)


def _wait() -> None:
    """PyTorch, JAX and CuPy share the device's primary context."""
    import cupy

    cupy.cuda.runtime.deviceSynchronize()


def medians(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """The seconds of each call and the wait for it. Turns follow without a pause, in which the clocks would drop."""
    samples = {name: list[float]() for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            turn, end = list[float](), time.perf_counter() + _TURN_SECONDS
            while len(turn) < 4 or time.perf_counter() < end:
                start = time.perf_counter()
                call()
                _wait()
                turn.append(time.perf_counter() - start)
            samples[name] += turn[1:]
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


class Contest:
    def __init__(self, name: str) -> None:
        self.name, self.row = name, Row()
        self.calls: dict[str, Callable[[], Any]] = {}
        self._profile: Callable[[], Any] | None = None

    def attempt(self, what: str) -> Any:
        """A context whose failure leaves the other runtimes in the race."""
        return reporting(f"{self.name}, {what}", self.row.failures)

    @contextmanager
    def compiling(self, runtime: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        _wait()
        self.row.build_seconds[runtime] = time.perf_counter() - start

    def enter(self, runtime: str, call: Callable[[], Any], error: float, allowed: float) -> None:
        self.row.errors[runtime] = error
        if error <= allowed:
            self.calls[runtime] = call
        else:
            self.row.failures.append(f"{self.name}, {runtime}: the error is {error:.1e}, above {allowed:.0e}")

    def profile(self, ws: wb.Workspace, feed: Any) -> None:
        """Print our slowest kernels after the race."""
        self._profile = partial(ws.profile, feed, "gpu")

    def run(self) -> Row:
        with self.attempt("timing"):
            self.row.seconds = medians(self.calls)
        times = ", ".join(f"{runtime} {1e3 * each:.4g} ms" for runtime, each in self.row.seconds.items())
        print(f"{self.name}: {times or 'not timed'}", flush=True)
        if self._profile:
            with self.attempt("profile"):
                print(f"{self._profile().table(14)}\n", flush=True)
        return self.row
