"""The figures that boxes can be coloured by, and the scale of their colours."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from workbench.analysis.cost import Cost, Totals
from workbench.ir import Node
from workbench.units import format_bytes, format_seconds

SHADES = 5
_WIDEST_RANGE = 2**SHADES  # wider, and all that matters would have the last shade


type Measured = Mapping[str, float]  # seconds, by node; empty until the version has been profiled


def totals_of(nodes: Sequence[Node], cost: Cost) -> Totals:
    return Totals({node.name: cost.nodes[node.name] for node in nodes})


def measured_seconds(totals: Totals, measured: Measured) -> float:
    return sum(measured[name] for name in totals.nodes)


def format_intensity(intensity: float) -> str:
    return f"{float(f'{intensity:.2g}'):g} flop/B"


@dataclass(frozen=True)
class Metric:
    title: str
    format: Callable[[float], str]
    value: Callable[[Totals, Measured], float]


METRICS = {
    "bytes": Metric("Bytes moved", format_bytes, lambda totals, _: totals.bytes),
    "intensity": Metric("Intensity", format_intensity, lambda totals, _: totals.intensity),
    "predicted": Metric("Predicted time", format_seconds, lambda totals, _: totals.seconds),
    "measured": Metric("Measured time", format_seconds, measured_seconds),
}


@dataclass(frozen=True)
class Scale:
    """Equal steps on a logarithmic scale from `low` to `high`."""

    low: float
    high: float

    @classmethod
    def over(cls, values: Sequence[float]) -> "Scale":
        high = max(values, default=0)
        least = min((value for value in values if value > 0), default=0)
        return cls(min(max(least, high / _WIDEST_RANGE), high / 2), high)

    @property
    def steps(self) -> list[float]:
        """The greatest value of each shade but the last."""
        ratio = self.high / self.low if self.low else 1
        return [self.low * ratio ** (step / SHADES) for step in range(1, SHADES)]

    def shade(self, value: float) -> int:
        return bisect.bisect_left(self.steps, value)
