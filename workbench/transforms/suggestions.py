"""Ranking what could be done next by the time that it would save."""

import warnings
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from workbench.analysis.cost import node_cost
from workbench.analysis.diff import changed_nodes
from workbench.analysis.machine import Setting
from workbench.errors import NotApplicable
from workbench.ir import Graph, Node
from workbench.transforms.base import KINDS, Draft, Repeated, Transform
from workbench.transforms.bodies import Inside
from workbench.units import format_bytes, format_flops, format_seconds

_NEGLIGIBLE_SECONDS = 1e-12


@dataclass(frozen=True)
class Suggestion:
    """A step, at every place where the same nodes stand. The savings are predicted, and for all `places`.

    `reason` says what is avoidable, and `nodes` names those that the step would replace or change.
    """

    transform: Transform
    title: str
    places: int
    bytes_saved: int
    seconds_saved: float
    reason: str = ""
    nodes: frozenset[str] = field(default=frozenset(), compare=False)

    def __repr__(self) -> str:
        saved = format_seconds(self.seconds_saved) + f" and {format_bytes(self.bytes_saved)}" * (self.bytes_saved > 0)
        return f"saves {saved}: {self.title}" + f" ({self.reason})" * bool(self.reason)


class Suggestions(list[Suggestion]):
    """Best first."""

    def __repr__(self) -> str:
        return "\n".join(f"[{rank}] {each}" for rank, each in enumerate(self)) or "No step is predicted to save time."

    def _repr_html_(self) -> str:
        from workbench.widgets.display import suggestions_html

        return suggestions_html(self)


def _likeness(draft: Draft, match: Transform) -> Hashable:
    """Equal for matches that do the same to equal nodes."""
    names = {name for name in match.names() if name in draft.nodes or name in draft.values}
    parts = (part for value in vars(match).values() for part in (value if isinstance(value, tuple) else (value,)))
    parameters = [repr(part) for part in parts if not (isinstance(part, str) and part in names)]
    nodes = match.named_nodes(draft)
    around = (tuple(n.kernel for n in draft.readers(node.outputs[0])) for node in nodes if node.kernel.is_view)
    return type(match), *parameters, *((node.kernel, draft.layouts(node)) for node in nodes), *around


def _avoidable_traffic(graph: Graph, after: Draft, old: Sequence[Node], setting: Setting) -> str:
    """In words: the largest of the copies, or else of the intermediate results, that the step does away with."""
    written = {
        (node, value): size
        for node in old
        for value, size in zip(
            node.outputs, node_cost(graph, node, setting).operand_bytes[len(node.inputs) :], strict=True
        )
        if after.producer(value) is None and size
    }
    copies = {key: size for key, size in written.items() if key[0].kernel.is_view}
    if not written:
        return ""
    chosen = copies if 2 * sum(copies.values()) >= sum(written.values()) else written
    size, labels = format_bytes(sum(chosen.values())), list(dict.fromkeys(node.label for node, _ in chosen))
    if chosen is copies:
        kind = f"{labels[0]}{'es' if labels[0].endswith('s') else 's'}" if len(labels) == 1 else "views"
        return f"this {labels[0]} copies {size}" if len(chosen) == 1 else f"these {len(chosen)} {kind} copy {size}"
    return f"{size} of intermediate results go to memory and back"


def _assess(graph: Graph, setting: Setting, matches: Sequence[Transform]) -> Suggestion:
    transform = matches[0] if len(matches) == 1 else Repeated(tuple(matches))
    draft = Draft(graph, setting)
    title = transform.describe(draft)
    transform.rewrite(draft)
    old, new = changed_nodes(graph, draft)
    before, after = [node_cost(graph, node, setting) for node in old], [node_cost(draft, node, setting) for node in new]
    bytes_saved = sum(each.bytes for each in before) - sum(each.bytes for each in after)
    flops, flops_left = (sum(each.flops for each in side) for side in (before, after))
    if flops - flops_left > max(flops // 4, bytes_saved):
        reason = f"{format_flops(flops - flops_left)} are not needed"
    else:
        reason = _avoidable_traffic(graph, draft, old, setting) if bytes_saved > 0 else ""
    seconds_saved = sum(each.seconds for each in before) - sum(each.seconds for each in after)
    nodes = frozenset(node.name for node in old)
    return Suggestion(transform, title, len(matches), bytes_saved, seconds_saved, reason or transform.benefit, nodes)


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("workbench.")


def _assessed(graph: Graph, draft: Draft, kind: type[Transform]) -> Iterator[Suggestion]:
    groups: dict[Hashable, list[Transform]] = {}
    for match in kind.matches(draft):
        groups.setdefault(_likeness(draft, match), []).append(match)
    for matches in groups.values():
        try:
            yield _assess(graph, draft.setting, matches)
        except NotApplicable:
            continue


def _kind(suggestion: Suggestion) -> type:
    step = suggestion.transform
    return type(step.steps[0] if isinstance(step, Repeated) else step)


def _makes_needless(better: Suggestion, other: Suggestion) -> bool:
    """Whether `other` is a part of the same step, or reaches the same end by another of our steps."""
    if _kind(other) is Inside or not other.nodes <= better.nodes:
        return False
    same_end = other.nodes == better.nodes and other.bytes_saved == better.bytes_saved and _is_ours(_kind(other))
    return same_end or (_kind(other) is _kind(better) and other.nodes != better.nodes)


def suggest(graph: Graph, setting: Setting) -> list[Suggestion]:
    """All that are predicted to save time or bytes without costing time, best first."""
    draft, found = Draft(graph, setting), list[Suggestion]()
    for kind in [kind for kind in KINDS.values() if kind.suggested]:
        try:
            found += _assessed(graph, draft, kind)
        except Exception as error:
            # A half-written class in a notebook stays registered, and must not take the other suggestions with it.
            if _is_ours(kind):
                raise
            warnings.warn(f"{kind.__name__} is left out of the suggestions: it raised {error!r}", stacklevel=2)
    for node in graph.nodes.values():
        for part, body in node.subgraphs.items():
            inner = (Inside(node.name, each.transform, part) for each in suggest(body, setting))
            found += [_assess(graph, setting, [step]) for step in inner]
    found = [s for s in found if s.seconds_saved > _NEGLIGIBLE_SECONDS or (s.seconds_saved >= 0 and s.bytes_saved > 0)]
    kept: list[Suggestion] = []
    for each in sorted(found, key=lambda each: (-round(each.seconds_saved, 12), -each.bytes_saved, each.title)):
        if not any(_makes_needless(better, each) for better in kept):
            kept.append(each)
    return kept
