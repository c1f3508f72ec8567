"""The steps of one workspace, to take again on another."""

from collections.abc import Iterable
from dataclasses import dataclass

from workbench.analysis.diff import Diff
from workbench.analysis.machine import Setting
from workbench.errors import InvalidGraph, NotApplicable
from workbench.ir import Graph
from workbench.saving.script import python_text
from workbench.transforms import Draft, Repeated, Transform
from workbench.tuning.optimizing import Step
from workbench.units import counted


class Recipe(list[Transform]):
    """Transformations in order. It is a list, so steps can be cut out or added."""

    def __repr__(self) -> str:
        return "\n".join(f"[{place}] {python_text(step)}" for place, step in enumerate(self)) or "No steps."


@dataclass(frozen=True)
class Skipped:
    """A step, or one place of a repeated step, that does not apply. `place` is its position in the recipe."""

    place: int
    transform: Transform
    reason: str


@dataclass(frozen=True, repr=False)
class Replay:
    """What became of a recipe. `diff` covers all the steps that were `applied`."""

    applied: tuple[Transform, ...]
    skipped: tuple[Skipped, ...]
    diff: Diff

    def __repr__(self) -> str:
        lines = [f"{counted(len(self.applied), 'step')} applied, {len(self.skipped)} skipped"]
        lines += [f"  [{each.place}] {type(each.transform).__name__}: {each.reason}" for each in self.skipped]
        return "\n".join([*lines, repr(self.diff)])


def _applicable_places(step: Repeated, graph: Graph, setting: Setting) -> tuple[Repeated, dict[Transform, str]]:
    """Another model may have only some of the places. A plain `Repeated` would pass over the rest in silence."""
    draft, kept, refused = Draft(graph, setting), [], {}
    for each in step.steps:
        try:
            each.check(draft)
        except NotApplicable as error:
            refused[each] = str(error)
        else:
            each.rewrite(draft)
            kept.append(each)
    return Repeated(tuple(kept)), refused


def replay(recipe: Iterable[Transform], graph: Graph, setting: Setting) -> tuple[list[Step], list[Skipped]]:
    """The steps that still apply, each on the result of the last, and the others with their reasons."""
    steps: list[Step] = []
    skipped: list[Skipped] = []
    for place, transform in enumerate(recipe):
        try:
            if isinstance(transform, Repeated):
                transform, refused = _applicable_places(transform, graph, setting)
                skipped += [Skipped(place, *each) for each in refused.items()]
                if refused and not transform.steps:
                    continue
            steps.append(Step.taken(transform, graph, setting))
        except (NotApplicable, InvalidGraph) as error:
            skipped.append(Skipped(place, transform, str(error)))
        else:
            graph = steps[-1].graph
    return steps, skipped
