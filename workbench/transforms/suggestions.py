"""Ranking what could be done next by the time that it would save."""

import math
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from workbench.analysis.cost import node_cost
from workbench.analysis.diff import changed_nodes
from workbench.analysis.machine import Setting
from workbench.errors import NotApplicable
from workbench.ir import Graph
from workbench.transforms.base import KINDS, Draft, Repeated, Transform, is_ours, with_repeats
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


class _Trial:
    """Like matches, applied to a draft of their own. Planning the new kernels is dear, so it waits for `assessed`."""

    def __init__(self, graph: Graph, setting: Setting, matches: Sequence[Transform]) -> None:
        self.draft, self.matches = Draft(graph, setting), list[Transform]()
        title = matches[0].describe(self.draft)
        for match in matches:
            # An earlier match may have taken this one's nodes.
            if not self.matches or match.applies(self.draft):
                match.rewrite(self.draft)
                self.matches.append(match)
        self.transform = matches[0] if len(self.matches) == 1 else Repeated(tuple(self.matches))
        self.title = with_repeats(title, len(self.matches))
        self.old, self.new = changed_nodes(graph, self.draft)
        self.before = [node_cost(graph, node, setting) for node in self.old]
        self.seconds_at_stake = sum(each.seconds for each in self.before)

    def assessed(self) -> Suggestion:
        before, after = self.before, [node_cost(self.draft, node, self.draft.setting) for node in self.new]
        bytes_saved = sum(each.bytes for each in before) - sum(each.bytes for each in after)
        flops, flops_left = (sum(each.flops for each in side) for side in (before, after))
        if flops - flops_left > max(flops // 4, bytes_saved):
            reason = f"{format_flops(flops - flops_left)} are not needed"
        else:
            reason = self.avoidable_traffic() if bytes_saved > 0 else ""
        return Suggestion(
            self.transform,
            self.title,
            len(self.matches),
            bytes_saved,
            self.seconds_at_stake - sum(each.seconds for each in after),
            reason or self.matches[0].benefit,
            frozenset(node.name for node in self.old),
        )

    def avoidable_traffic(self) -> str:
        """In words: the copies, or else the intermediate results, that the step does away with."""
        gone = [
            (node, size)
            for node, cost in zip(self.old, self.before, strict=True)
            for value, size in zip(node.outputs, cost.operand_bytes[len(node.inputs) :], strict=True)
            if size and self.draft.producer(value) is None
        ]
        copies = [(node.label, size) for node, size in gone if node.kernel.is_view and node.kernel.stages[0].loads]
        written, copied = sum(size for _, size in gone), sum(size for _, size in copies)
        if not copies or 2 * copied < written:
            return f"{format_bytes(written)} of intermediate results go to memory and back" if gone else ""
        (label, *others) = dict.fromkeys(label for label, _ in copies)
        if len(copies) == 1:
            return f"this {label} copies {format_bytes(copied)}"
        return f"these {len(copies)} {'view' if others else label} nodes copy {format_bytes(copied)}"


@contextmanager
def _tolerating(kind: type) -> Iterator[None]:
    """A half-written class in a notebook stays registered, and must not take the other suggestions with it."""
    try:
        yield
    except NotApplicable:
        pass
    except Exception as error:
        if is_ours(kind):
            raise
        warnings.warn(f"{kind.__name__} is left out of the suggestions: it raised {error!r}", stacklevel=1)


def _like_matches(draft: Draft, most: int | None) -> list[list[Transform]]:
    groups: dict[Hashable, list[Transform]] = {}
    for kind in [kind for kind in KINDS.values() if kind.suggested]:
        with _tolerating(kind):
            for match in kind.matches(draft):
                groups.setdefault(_likeness(draft, match), []).append(match)
    for node in draft.nodes.values():
        for part, body in node.subgraphs.items():
            inner = (Inside(node.name, each.transform, part) for each in suggest(body, draft.setting, most))
            groups |= {object(): [step] for step in inner}
    return list(groups.values())


def _most_at_stake(draft: Draft, matches: Sequence[Transform]) -> float:
    reaches = [match.reach(draft) for match in matches]
    nodes = (node for reach in reaches for node in reach or ())
    return math.inf if None in reaches else sum(node_cost(draft, node, draft.setting).seconds for node in nodes)


def _kind(suggestion: Suggestion) -> type:
    step = suggestion.transform
    return type(step.steps[0] if isinstance(step, Repeated) else step)


def _makes_needless(better: Suggestion, other: Suggestion) -> bool:
    """Whether `other` is a part of the same step, or reaches the same end by another of our steps."""
    if _kind(other) is Inside or not other.nodes <= better.nodes:
        return False
    same_end = other.nodes == better.nodes and other.bytes_saved == better.bytes_saved and is_ours(_kind(other))
    return same_end or (_kind(other) is _kind(better) and other.nodes != better.nodes)


def _ranked(found: Sequence[Suggestion]) -> list[Suggestion]:
    kept: list[Suggestion] = []
    holders: dict[str, list[Suggestion]] = {}
    for each in sorted(found, key=lambda each: (-round(each.seconds_saved, 12), -each.bytes_saved, each.title)):
        if not any(_makes_needless(better, each) for better in holders.get(min(each.nodes, default=""), ())):
            kept.append(each)
            for name in each.nodes:
                holders.setdefault(name, []).append(each)
    return kept


def suggest(graph: Graph, setting: Setting, most: int | None = None) -> list[Suggestion]:
    """The steps that are predicted to save time, or bytes without costing time: all, or the best `most`; best first."""
    draft, found, to_beat = Draft(graph, setting), list[Suggestion](), 0.0
    groups = [(_most_at_stake(draft, matches) if most else math.inf, matches) for matches in _like_matches(draft, most)]
    for at_stake, matches in sorted(groups, key=lambda group: -group[0]):
        with _tolerating(type(matches[0])):
            if at_stake < to_beat or (trial := _Trial(graph, setting, matches)).seconds_at_stake < to_beat:
                continue
            each = trial.assessed()
            if each.seconds_saved > _NEGLIGIBLE_SECONDS or (each.seconds_saved >= 0 and each.bytes_saved > 0):
                found.append(each)
                if most and each.seconds_saved > to_beat and len(found := _ranked(found)) >= most:
                    to_beat = found[most - 1].seconds_saved
    return _ranked(found)[:most]
