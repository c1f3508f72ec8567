"""What is known of a distributed run, predicted or measured. Each of these draws itself in a notebook."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.ir import TensorType
from workbench.ir.placement import Placement
from workbench.units import counted, format_bytes, format_seconds


class Drawn:
    def figure(self) -> dict[str, Any]:
        """A Plotly figure, as a dictionary."""
        from workbench.widgets.display import distributed_figure

        return distributed_figure(self)

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        return {"application/vnd.plotly.v1+json": self.figure()}


@dataclass(frozen=True, eq=False, repr=False)
class Holdings(Drawn):
    """Who holds which part of a value: `starts` and `stops` by rank and dimension."""

    value: str
    type: TensorType
    placement: Placement
    starts: np.ndarray
    stops: np.ndarray

    def part(self, rank: int) -> str:
        edges = zip(self.starts[rank], self.stops[rank], strict=True)
        return f"[{', '.join(f'{start}:{stop}' for start, stop in edges)}]" if self.placement.holders[rank] else "none"

    def __repr__(self) -> str:
        shown = min(len(self.starts), 16)
        lines = [f"{self.value}: {self.type} is {self.placement}"]
        lines += [f"  rank {rank}: {self.part(rank)}" for rank in range(shown)]
        return "\n".join([*lines, *["  ..."] * (shown < len(self.starts))])


@dataclass(frozen=True, eq=False, repr=False)
class Traffic(Drawn):
    """`matrix` has the bytes by source and destination, and `nodes` each communication node's total.

    They are `exact` unless there is a native collective, whose messages only the library knows, or a lookup whose
    indices were not given.
    """

    matrix: np.ndarray
    nodes: Mapping[str, int]
    exact: bool

    @property
    def bytes(self) -> int:
        return int(self.matrix.sum())

    def __repr__(self) -> str:
        where = f"{counted(len(self.matrix), 'rank')}, in {counted(len(self.nodes), 'node')}"
        return f"{'' if self.exact else 'about '}{format_bytes(self.bytes)} between {where}"


@dataclass(frozen=True, eq=False, repr=False)
class Timeline(Drawn):
    """Seconds by rank and node. A rank arrives at `starts`, has its peers by `ready`, and leaves at `ends`."""

    nodes: tuple[str, ...]
    communicates: np.ndarray
    starts: np.ndarray
    ready: np.ndarray
    ends: np.ndarray

    @property
    def seconds(self) -> float:
        return float(self.ends.max(initial=0))

    @property
    def spent(self) -> dict[str, np.ndarray]:
        """By rank."""
        busy = self.ends - self.ready
        return {
            "compute": busy[:, ~self.communicates].sum(axis=1),
            "communication": busy[:, self.communicates].sum(axis=1),
            "waiting": (self.ready - self.starts).sum(axis=1),
        }

    def __repr__(self) -> str:
        parts = ", ".join(f"{kind} {format_seconds(float(seconds.mean()))}" for kind, seconds in self.spent.items())
        return f"{format_seconds(self.seconds)} on {counted(len(self.starts), 'rank')}; a rank's mean: {parts}"


@dataclass(frozen=True, eq=False, repr=False)
class Report(Drawn):
    """One run, predicted or measured. `peak_bytes` and `weight_bytes` are estimates for the first, fullest rank."""

    timeline: Timeline
    traffic: Traffic
    peak_bytes: int
    weight_bytes: int
    measured: bool = False

    @property
    def seconds(self) -> float:
        return self.timeline.seconds

    def __repr__(self) -> str:
        peak, weights = format_bytes(self.peak_bytes), format_bytes(self.weight_bytes)
        return (
            f"{'measured' if self.measured else 'predicted'} {self.timeline}\n"
            f"  sent    {self.traffic}\n"
            f"  memory  {peak} on the first rank, {weights} of it weights"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Scaling(Drawn):
    """For each number of ranks: the distribution that was used, and its prediction."""

    titles: Mapping[int, str]
    reports: Mapping[int, Report]

    def __repr__(self) -> str:
        return "\n".join(
            f"{ranks:>5} {format_seconds(report.seconds):>9}  {self.titles[ranks]}"
            for ranks, report in self.reports.items()
        )
