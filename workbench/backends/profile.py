"""Measured time for each kernel, beside what the model of the machine allows."""

import json
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from workbench.analysis.cost import Cost
from workbench.analysis.machine import Setting
from workbench.backends.program import Feed, Program
from workbench.errors import InputError
from workbench.files import replacing
from workbench.ir import Node
from workbench.units import counted, format_bytes, format_flops, format_seconds

_WARM_UP_SECONDS, _MEASURING_SECONDS = 0.05, 0.4
_FEWEST_RUNS, _MOST_RUNS = 5, 200
_TURNS = 5
_ROWS_AS_TEXT = 12
_NOISY_SPREAD = 0.1  # of the median, between the quartiles
_NOISE_WARNING = "; the machine was noisy, so measure again"
_TRACED_RUNS = 20


def _spread(samples: np.ndarray) -> float:
    """The distance between the quartiles, as a share of the median."""
    low, median, high = np.percentile(samples, [25, 50, 75])
    return float((high - low) / median) if median else 0.0


@dataclass(frozen=True)
class KernelTime:
    """The median time of one kernel, or the sum over `calls` repeats of it in different layers."""

    name: str
    label: str
    seconds: float
    bytes: int
    flops: int
    predicted_seconds: float
    bound_seconds: float
    limit: str  # which roof gives the bound: "compute" or "memory"
    calls: int = 1
    spread: float = 0.0  # between the quartiles of the runs, as a share of the median

    @property
    def share_of_bound(self) -> float:
        return self.bound_seconds / self.seconds if self.seconds else 0.0


@dataclass(frozen=True, repr=False)
class Profile:
    """`samples[run, kernel]` are seconds. `call_samples[run]` are those of the whole Python call."""

    cost: Cost
    target: str
    samples: np.ndarray
    call_samples: np.ndarray
    copy_seconds: float = 0.0  # of a call, between the host and a GPU

    @property
    def seconds(self) -> float:
        return float(np.median(self.call_samples))

    @property
    def spread(self) -> float:
        """The distance between the quartiles of the calls, as a share of their median."""
        return _spread(self.call_samples)

    @property
    def quartiles(self) -> tuple[float, float]:
        low, high = np.percentile(self.call_samples, [25, 75])
        return float(low), float(high)

    @property
    def noisy(self) -> bool:
        """Whether the spread is over 10%, as when something else is using the machine."""
        return self.spread > _NOISY_SPREAD

    def _time(self, places: list[int], nodes: list[Node]) -> KernelTime:
        """Of the nodes at these places, which do the same work."""
        node, calls, samples = nodes[places[0]], len(places), self.samples[:, places]
        cost = self.cost.nodes[node.name]
        totals = (cost.bytes * calls, cost.flops * calls, cost.seconds * calls, cost.bound_seconds * calls)
        seconds = float(np.median(samples, axis=0).sum())
        return KernelTime(node.name, node.label, seconds, *totals, cost.limit, calls, _spread(samples.sum(axis=1)))

    @cached_property
    def kernels(self) -> list[KernelTime]:
        """In the order of their running."""
        nodes = list(self.cost.graph.nodes.values())
        return [self._time([place], nodes) for place in range(len(nodes))]

    @cached_property
    def by_code(self) -> list[KernelTime]:
        """Kernels that do the same work added up, slowest first."""
        nodes = list(self.cost.graph.nodes.values())
        groups: dict[object, list[int]] = {}
        for place, node in enumerate(nodes):
            groups.setdefault((node.kernel, node.label, self.cost.nodes[node.name]), []).append(place)
        return sorted((self._time(places, nodes) for places in groups.values()), key=lambda each: -each.seconds)

    def _trace_events(self) -> Iterator[dict[str, Any]]:
        def event(name: str, category: str, start: float, seconds: float, **details: object) -> dict[str, Any]:
            span = {"ph": "X", "ts": start * 1e6, "dur": seconds * 1e6, "pid": 0, "tid": 0}
            return {"name": name, "cat": category, **span, "args": details}

        yield {"name": "process_name", "ph": "M", "pid": 0, "args": {"name": f"workbench on {self.target}"}}
        clock = 0.0
        for run, (kernels, call) in enumerate(zip(self.samples[:_TRACED_RUNS], self.call_samples, strict=False)):
            yield event(f"run {run}", "call", clock, float(call))
            # Only durations are measured; Python's share of a call is drawn half before the kernels and half after.
            start = clock + max(float(call - kernels.sum()), 0) / 2
            for node, seconds in zip(self.cost.graph.nodes.values(), kernels.tolist(), strict=True):
                cost = self.cost.nodes[node.name]
                details = {"bytes": cost.bytes, "flops": cost.flops, "predicted_us": cost.seconds * 1e6}
                yield event(node.name, node.label, start, seconds, **details)
                start += seconds
            clock += float(call)

    def chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the first 20 runs in Chrome's trace format, which Perfetto and `chrome://tracing` show."""
        trace = json.dumps({"traceEvents": list(self._trace_events()), "displayTimeUnit": "ms"})
        with replacing(path) as file:
            file.write(trace.encode())

    def figure(self) -> Any:
        """A plotly figure: the slowest kernels against their bounds, and the roofline."""
        from workbench.widgets.display import profile_figure

        return profile_figure(self)

    def summary(self) -> str:
        copies = f"{format_seconds(self.copy_seconds)} of it in host copies, " * bool(self.copy_seconds)
        return (
            f"{format_seconds(self.seconds)} a call on {self.target} (predicted {format_seconds(self.cost.seconds)}), "
            f"{copies}{counted(len(self.cost.nodes), 'kernel')}, median of {counted(len(self.call_samples), 'run')}, "
            f"spread {self.spread:.0%}{_NOISE_WARNING * self.noisy}"
        )

    def table(self, rows: int | None = None) -> str:
        """`by_code` as text."""
        lines = ["     time spread predicted     bound reached     bytes       flops calls  kernel"]
        lines += [
            f"{format_seconds(each.seconds):>9} {each.spread:>6.0%} {format_seconds(each.predicted_seconds):>9} "
            f"{format_seconds(each.bound_seconds):>9} {each.share_of_bound:>7.0%} "
            f"{format_bytes(each.bytes):>9} {format_flops(each.flops):>11} {each.calls:>5}  {each.label} {each.name}"
            for each in self.by_code[:rows]
        ]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"{self.summary()}\n{self.table(_ROWS_AS_TEXT)}"

    def _repr_html_(self) -> str:
        from workbench.widgets.display import profile_html

        return profile_html(self)


class Comparison(dict[str, Profile]):
    """Profiles by the titles of their versions. The first is the baseline."""

    @property
    def speedups(self) -> dict[str, float]:
        baseline = next(iter(self.values()))
        return {title: baseline.seconds / each.seconds for title, each in self.items()}

    def differs(self, title: str) -> bool:
        """Whether a version's middle half of runs lies wholly to one side of the baseline's."""
        (low, high), (base_low, base_high) = self[title].quartiles, next(iter(self.values())).quartiles
        return high < base_low or low > base_high

    def __repr__(self) -> str:
        lines = [f"{'time':>9} {'spread':>6} {'predicted':>9} {'speedup':>8}  version"]
        for place, (title, speedup) in enumerate(self.speedups.items()):
            each, doubt = self[title], " (within the spread)" if place and not self.differs(title) else ""
            lines.append(
                f"{format_seconds(each.seconds):>9} {each.spread:>6.0%} {format_seconds(each.cost.seconds):>9} "
                f"{speedup:>7.2f}x  {title}{doubt}"
            )
        noisy = any(each.noisy for each in self.values())
        return "\n".join(lines + ["The machine was noisy, so measure again."] * noisy)


class _Stopwatch:
    """Times one program on its own copy of the inputs."""

    def __init__(self, program: Program, feed: Feed, setting: Setting) -> None:
        graph = program.graph
        self.program = program
        self.inputs = {name: deepcopy(array) if name in feed else array for name, array in program.take(feed).items()}
        self.cost = Cost(graph, Setting.of({**setting.sizes, **program.sizes_for(self.inputs)}, setting.machine))

    def run(self) -> tuple[np.ndarray, float]:
        timeline = np.zeros(len(self.cost.nodes) + 1)
        seconds = self.program.time(self.inputs, timeline)
        return np.diff(timeline), seconds

    def copy_seconds(self) -> float:
        return statistics.median(self.program.copy_seconds(self.inputs) for _ in range(_FEWEST_RUNS))

    def warm_up(self) -> float:
        """The seconds that a call then takes."""
        warm = time.perf_counter() + _WARM_UP_SECONDS
        seconds = self.run()[1]
        while time.perf_counter() < warm:
            seconds = self.run()[1]
        return seconds


def profile(programs: Sequence[Program], feed: Feed, setting: Setting, runs: int | None = None) -> list[Profile]:
    """Estimates are for the sizes of `feed`. Without `runs`, it measures for a fraction of a second.

    Several programs take turns, so that a change in the machine's speed falls on all alike.
    """
    if runs is not None and (not isinstance(runs, Integral) or runs < 1):
        raise InputError(f"runs must be a whole number of at least 1, not {runs!r}")
    watches = [_Stopwatch(program, feed, setting) for program in programs]
    slowest = max(watch.warm_up() for watch in watches)
    runs = runs or min(max(int(_MEASURING_SECONDS / slowest), _FEWEST_RUNS), _MOST_RUNS)
    measured: list[list[tuple[np.ndarray, float]]] = [[] for _ in watches]
    for turn in np.array_split(np.arange(runs), min(runs, _TURNS)):
        for watch, times in zip(watches, measured, strict=True):
            if len(watches) > 1:
                watch.run()  # brings back what the other programs pushed out of the caches
            times += [watch.run() for _ in turn]
    return [
        Profile(watch.cost, watch.program.target, np.array(kernels), np.array(calls), watch.copy_seconds())
        for watch, times in zip(watches, measured, strict=True)
        for kernels, calls in [zip(*times, strict=True)]
    ]
