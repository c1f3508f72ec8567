"""What the benchmarks share: timing a call, the error of its result, and the rows of a table."""

import statistics
import time
from collections.abc import Callable

import numpy as np

PAUSE_SECONDS = 0.25  # idle threads spin
TURN_SECONDS = 0.25
ALLOWED_ERROR = 1e-4


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def take_turns[Name](calls: dict[Name, Callable[[], object]], rounds: int) -> dict[Name, float]:
    """The median seconds of each call."""
    samples: dict[Name, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(PAUSE_SECONDS)
            call()
            turn: list[float] = []
            while len(turn) < 3 or sum(turn) < TURN_SECONDS:
                turn.append(seconds(call))
            samples[name] += turn
    return {name: statistics.median(times) for name, times in samples.items()}


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def table_row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"
