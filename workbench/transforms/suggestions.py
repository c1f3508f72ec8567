"""Ranking what could be done next by the time that it would save."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from workbench.analysis.cost import node_cost
from workbench.analysis.diff import changed_nodes
from workbench.analysis.machine import Setting
from workbench.ir import Graph
from workbench.transforms.base import KINDS, Draft, Repeated, Transform
from workbench.units import format_bytes, format_seconds


@dataclass(frozen=True)
class Suggestion:
    """A step, at every place where the same nodes stand. The savings are predicted, and for all `places`."""

    transform: Transform
    title: str
    places: int
    bytes_saved: int
    seconds_saved: float

    def __repr__(self) -> str:
        return f"saves {format_seconds(self.seconds_saved)} and {format_bytes(self.bytes_saved)}: {self.title}"


class Suggestions(list[Suggestion]):
    """Best first."""

    def __repr__(self) -> str:
        return "\n".join(f"[{rank}] {each}" for rank, each in enumerate(self)) or "No step is predicted to save time."

    def _repr_html_(self) -> str:
        from workbench.widgets.display import suggestions_html

        return suggestions_html(self)


def _likeness(draft: Draft, match: Transform) -> Hashable:
    """Equal for matches that do the same to equal nodes."""
    parameters = (
        v for v in vars(match).values() if not (isinstance(v, str) and (v in draft.nodes or v in draft.values))
    )
    nodes = match.named_nodes(draft)
    around = (tuple(n.kernel for n in draft.readers(node.outputs[0])) for node in nodes if node.kernel.is_view)
    return type(match), *map(repr, parameters), *((node.kernel, draft.layouts(node)) for node in nodes), *around


def _assess(graph: Graph, setting: Setting, matches: Sequence[Transform]) -> Suggestion:
    transform = matches[0] if len(matches) == 1 else Repeated(tuple(matches))
    draft = Draft(graph, setting)
    title = transform.describe(draft)
    transform.rewrite(draft)
    old, new = changed_nodes(graph, draft)
    before, after = [node_cost(graph, node, setting) for node in old], [node_cost(draft, node, setting) for node in new]
    return Suggestion(
        transform,
        title,
        len(matches),
        sum(each.bytes for each in before) - sum(each.bytes for each in after),
        sum(each.seconds for each in before) - sum(each.seconds for each in after),
    )


def suggest(graph: Graph, setting: Setting) -> list[Suggestion]:
    """All that are predicted to save time or bytes without costing time, best first."""
    draft = Draft(graph, setting)
    groups: dict[Hashable, list[Transform]] = {}
    for kind in KINDS.values():
        for match in kind.matches(draft) if kind.suggested else ():
            groups.setdefault(_likeness(draft, match), []).append(match)
    assessed = (_assess(graph, setting, matches) for matches in groups.values())
    useful = [
        each for each in assessed if each.seconds_saved > 1e-12 or (each.seconds_saved >= 0 and each.bytes_saved > 0)
    ]
    return sorted(useful, key=lambda each: (-round(each.seconds_saved, 12), -each.bytes_saved, each.title))
