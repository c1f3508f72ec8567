"""The figures that boxes can be coloured by, and the scale of their colours."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from workbench.analysis.cost import Cost
from workbench.ir import Node
from workbench.units import format_bytes, format_seconds

SHADES = 5
_WIDEST_RANGE = 2**SHADES  # wider, and all that matters would have the last shade


@dataclass(frozen=True)
class Totals:
    """Sums over some nodes. `measured` is None until the version has been profiled."""

    bytes: int
    flops: int
    predicted: float
    measured: float | None

    @classmethod
    def of(cls, nodes: Sequence[Node], cost: Cost, measured: Mapping[str, float]) -> "Totals":
        costs = [cost.nodes[node.name] for node in nodes]
        return cls(
            sum(each.bytes for each in costs),
            sum(each.flops for each in costs),
            sum(each.seconds for each in costs),
            sum(measured[node.name] for node in nodes) if measured else None,
        )

    @property
    def intensity(self) -> float:
        return self.flops / max(self.bytes, 1)


def format_intensity(intensity: float) -> str:
    return f"{float(f'{intensity:.2g}'):g} flop/B"


@dataclass(frozen=True)
class Metric:
    title: str
    format: Callable[[float], str]


# Each is named after its attribute of `Totals`.
METRICS = {
    "bytes": Metric("Bytes moved", format_bytes),
    "intensity": Metric("Intensity", format_intensity),
    "predicted": Metric("Predicted time", format_seconds),
    "measured": Metric("Measured time", format_seconds),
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
