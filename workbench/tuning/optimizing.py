"""The steps that `optimize` takes: a target's recipe, then a distribution or a mix of precisions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.analysis.machine import Setting
from workbench.backends.program import Feed
from workbench.backends.targets import TARGETS
from workbench.errors import InputError
from workbench.ir import Graph
from workbench.transforms import Draft, Everywhere, MapThreads, SetSchedule, Transform
from workbench.transforms.distribution import ChooseDistribution
from workbench.transforms.precision import MixPrecisions
from workbench.transforms.recipe import ANY_TARGET, recipe
from workbench.tuning.tolerance import mix_precisions

MPI = "mpi"

type Skip = str | type | Iterable[str | type]


@dataclass(frozen=True)
class Step:
    """A version that is not yet in the history. `target` is set if the step suits that target alone."""

    graph: Graph
    transform: Transform
    title: str
    target: str | None = None

    @classmethod
    def taken(cls, transform: Transform, graph: Graph, setting: Setting, target: str | None = None) -> "Step":
        result, title = transform.attempt(graph, setting)
        return cls(result, transform, title, target)


@dataclass(frozen=True)
class Goal:
    """What `optimize` was asked for."""

    target: str
    skip: Skip = ()
    tolerance: float | None = None
    feeds: Sequence[Feed] = ()
    ranks: int | None = None
    cluster: Any = None

    def __post_init__(self) -> None:
        if self.target != MPI and (self.ranks is not None or self.cluster is not None):
            raise InputError(f"ranks and cluster are for the target {MPI!r}, not for {self.target!r}")
        if self.target == MPI and self.ranks is None:
            raise InputError("distributing needs a number of ranks, as in ranks=4, not None")
        if self.target not in ("cpu", "gpu") and self.tolerance is not None:
            raise InputError(f"a tolerance is for the targets 'cpu' and 'gpu', not for {self.target!r}")
        if self.feeds and self.tolerance is None:
            raise InputError("inputs serve to measure an error, so they need a tolerance too")

    @property
    def local_target(self) -> str:
        """The one whose recipe comes first. A distribution starts from what suits any target."""
        return "reference" if self.target == MPI else self.target

    def steps(self, graph: Graph, setting: Setting) -> list[Step]:
        steps: list[Step] = []

        def latest() -> Graph:
            return steps[-1].graph if steps else graph

        def take_if_it_applies(transform: Transform, target: str | None) -> None:
            if transform.applies(Draft(latest(), setting)):
                steps.append(Step.taken(transform, latest(), setting, target))

        for transform in recipe(self.local_target, self.skip):
            suits_any = transform in ANY_TARGET and not any(step.target for step in steps)
            take_if_it_applies(transform, None if suits_any else self.target)
        if self.ranks is not None:
            steps.append(Step.taken(ChooseDistribution(self.ranks, self.cluster), latest(), setting, MPI))
        if self.tolerance is not None:
            backend = TARGETS[self.target]
            mix = mix_precisions(
                latest(), setting, self.tolerance, self.feeds, lambda each: backend(each, setting, None)
            )
            # As if for a target of their own, so that every later `optimize` branches from before them.
            for transform in (mix, Everywhere(MapThreads if self.target == "gpu" else SetSchedule)) if mix else ():
                take_if_it_applies(transform, f"{self.target} within {self.tolerance:g}")
        return steps


def allowed_error(steps: Iterable[Transform]) -> float | None:
    """The greatest tolerance that `optimize` was given for these steps, if any."""
    return max((step.tolerance for step in steps if isinstance(step, MixPrecisions)), default=None)
