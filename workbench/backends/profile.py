"""Measured time for each kernel, beside what the model of the machine allows."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.analysis.cost import Cost, NodeCost
from workbench.analysis.machine import Setting
from workbench.backends.program import Feed, Program, find_sizes, take_inputs
from workbench.errors import InputError
from workbench.ir import Node
from workbench.units import counted, format_bytes, format_flops, format_seconds

_WARM_UP_SECONDS, _MEASURING_SECONDS = 0.05, 0.4
_FEWEST_RUNS, _MOST_RUNS = 5, 200
_ROWS_AS_TEXT = 12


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

    @property
    def seconds(self) -> float:
        return float(np.median(self.call_samples))

    def _time(self, node: Node, cost: NodeCost, seconds: float, calls: int = 1) -> KernelTime:
        limit = "compute" if cost.flops / self.cost.setting.machine.flops_per_second >= cost.bound_seconds else "memory"
        totals = (cost.bytes * calls, cost.flops * calls, cost.seconds * calls, cost.bound_seconds * calls)
        return KernelTime(node.name, node.label, seconds, *totals, limit, calls)

    @property
    def _measured(self) -> list[tuple[Node, float]]:
        return list(zip(self.cost.graph.nodes.values(), np.median(self.samples, axis=0).tolist(), strict=True))

    @property
    def kernels(self) -> list[KernelTime]:
        """In the order of their running."""
        return [self._time(node, self.cost.nodes[node.name], seconds) for node, seconds in self._measured]

    @property
    def by_code(self) -> list[KernelTime]:
        """Kernels that do the same work added up, slowest first."""
        groups: dict[object, list[tuple[Node, float]]] = {}
        for node, seconds in self._measured:
            groups.setdefault((node.kernel, node.label, self.cost.nodes[node.name]), []).append((node, seconds))
        times = (
            self._time(group[0][0], self.cost.nodes[group[0][0].name], sum(s for _, s in group), len(group))
            for group in groups.values()
        )
        return sorted(times, key=lambda each: -each.seconds)

    def figure(self) -> Any:
        """A plotly figure: the slowest kernels against their bounds, and the roofline."""
        from workbench.widgets.display import profile_figure

        return profile_figure(self)

    def summary(self) -> str:
        return (
            f"{format_seconds(self.seconds)} a call on {self.target} (predicted {format_seconds(self.cost.seconds)}), "
            f"{counted(len(self.cost.nodes), 'kernel')}, median of {counted(len(self.call_samples), 'run')}"
        )

    def table(self, rows: int | None = None) -> str:
        """`by_code` as text."""
        lines = [f"{'time':>9} {'bound':>9} {'reached':>7} {'bytes':>9} {'flops':>11} {'calls':>5}  kernel"]
        lines += [
            f"{format_seconds(each.seconds):>9} {format_seconds(each.bound_seconds):>9} {each.share_of_bound:>7.0%} "
            f"{format_bytes(each.bytes):>9} {format_flops(each.flops):>11} {each.calls:>5}  {each.label} {each.name}"
            for each in self.by_code[:rows]
        ]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"{self.summary()}\n{self.table(_ROWS_AS_TEXT)}"

    def _repr_html_(self) -> str:
        from workbench.widgets.display import profile_html

        return profile_html(self)


def profile(program: Program, feed: Feed, setting: Setting, runs: int | None = None) -> Profile:
    """Estimates are for the sizes of `feed`. Without `runs`, it measures for a fraction of a second."""
    if runs is not None and runs < 1:
        raise InputError(f"runs must be at least 1, not {runs}")
    graph = program.graph
    inputs = take_inputs(graph, feed)
    cost = Cost(graph, Setting.of(find_sizes(graph, inputs), setting.machine))

    def timed_run() -> tuple[np.ndarray, float]:
        timeline = np.zeros(len(graph.nodes) + 1)
        start = time.perf_counter()
        program.run(inputs, timeline)
        return np.diff(timeline), time.perf_counter() - start

    warm = time.perf_counter() + _WARM_UP_SECONDS
    seconds = timed_run()[1]
    while time.perf_counter() < warm:
        seconds = timed_run()[1]
    runs = runs or min(max(int(_MEASURING_SECONDS / seconds), _FEWEST_RUNS), _MOST_RUNS)
    kernels, calls = zip(*(timed_run() for _ in range(runs)), strict=True)
    return Profile(cost, program.target, np.array(kernels), np.array(calls))
