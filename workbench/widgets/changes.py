"""A diff, cut into the separate changes that it holds, each drawn with its neighbours."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import networkx as nx

from workbench.analysis.cost import Cost
from workbench.analysis.diff import Diff
from workbench.ir import Node
from workbench.units import counted, format_bytes, format_seconds
from workbench.widgets.code import code_diff, layout_text, loop_nest
from workbench.widgets.markup import shortened
from workbench.widgets.picture import Box, Picture, draw, flows_between

_MOST_NODES, _MOST_NEIGHBOURS = 30, 4
_LONGEST_NAME = 20
_SIGNS = {"removed": "\N{MINUS SIGN}", "added": "+", "changed": "~"}  # so that colour is not the only cue


def _short_name(name: str) -> str:
    return shortened(name, _LONGEST_NAME).removeprefix("…/")


def _neighbourhood(cost: Cost, nodes: Sequence[Node], others: Sequence[Node], kind: str) -> Picture:
    """Changed nodes, between what feeds them and what reads them."""
    graph, kept = cost.graph, {(node.name, node.label) for node in others}

    def box(node: Node) -> Box:
        fate = "changed" if (node.name, node.label) in kept else kind
        figure = format_seconds(cost.nodes[node.name].seconds)
        return Box(fate, f"{_SIGNS[fate]} {node.label}", _short_name(node.name), tooltip=node.name, figure=figure)

    boxes = {node.name: box(node) for node in nodes[:_MOST_NODES]}
    if rest := nodes[_MOST_NODES:]:
        boxes.update(dict.fromkeys((node.name for node in rest), Box(kind, counted(len(rest), "more kernel"))))

    def neighbour(value: str, found: Sequence[Node]) -> Box:
        title = ", ".join(dict.fromkeys(node.label for node in found)) or _short_name(value)
        return Box("port", shortened(title, _LONGEST_NAME), tooltip="\n".join(node.name for node in found) or value)

    made = dict.fromkeys(value for node in nodes for value in node.outputs)
    read = dict.fromkeys(value for node in nodes for value in node.inputs if value not in made)
    shows_weights = len(nodes) == len(others) == 1  # among more nodes they would only crowd the picture
    fed = [value for value in read if shows_weights or value not in graph.constants][:_MOST_NEIGHBOURS]
    sources = {value: neighbour(value, [producer] if (producer := graph.producer(value)) else []) for value in fed}
    for value in sources.keys() & graph.constants.keys():
        sources[value].title = "weights"
    readers = {value: [node for node in graph.readers(value) if node.name not in boxes] for value in made}
    leaving = [value for value in made if readers[value] or value in graph.outputs][:_MOST_NEIGHBOURS]
    sinks = {value: neighbour(value, readers[value]) for value in leaving}
    top = dict.fromkeys([*sources.values(), *boxes.values(), *sinks.values()])
    return draw(cost, list(top), flows_between(cost, boxes, sources, sinks), shapes=False)


@dataclass
class Change:
    """The nodes `old` became `new`, and the same happened at `places` places in all."""

    diff: Diff
    old: list[Node]
    new: list[Node]
    places: int = 0
    seconds_saved: float = 0.0

    @property
    def sentence(self) -> str:
        def named(nodes: list[Node]) -> str:
            return nodes[0].label if len(nodes) == 1 else counted(len(nodes), "kernel")

        if not self.new or not self.old:
            return f"{named(self.old)} removed" if self.old else f"{named(self.new)} added"
        if [node.label for node in self.old] == [node.label for node in self.new]:
            return f"{named(self.new)} changed"
        return f"{named(self.old)} became {named(self.new)}"

    @cached_property
    def before(self) -> Picture | None:
        return _neighbourhood(self.diff.before, self.old, self.new, "removed") if self.old else None

    @cached_property
    def after(self) -> Picture | None:
        return _neighbourhood(self.diff.after, self.new, self.old, "added") if self.new else None

    @property
    def details(self) -> list[str]:
        """What the boxes do not show: changes of schedule, cache traffic and layout."""
        if len(self.old) != 1 or len(self.new) != 1:
            return []
        (old,), (new,) = self.old, self.new
        sides = (self.diff.before, old), (self.diff.after, new)
        loops = {when: loop_nest(*side) for when, side in zip(["Before", "After"], sides, strict=True)}
        details = [f"{when}:\n{text}" for when, text in loops.items()] if loops["Before"] != loops["After"] else []
        traffic = self.diff.after.nodes[new.name].traffic
        for level, was in self.diff.before.nodes[old.name].traffic.items():
            if (was_text := format_bytes(was)) != (now_text := format_bytes(traffic[level])):
                details.append(f"Traffic into {level}: {was_text} became {now_text}.")
        if len(old.inputs) == len(new.inputs):
            layouts = (map(layout_text, cost.graph.layouts(node)) for cost, node in sides)
            operands = zip(new.inputs + new.outputs, *layouts, strict=False)
            details += [f"{_short_name(value)}: {was} became {now}." for value, was, now in operands if was != now]
        return details

    @cached_property
    def code(self) -> str:
        return code_diff(self.diff.before, self.old[:_MOST_NODES], self.diff.after, self.new[:_MOST_NODES])


def _groups(diff: Diff) -> list[tuple[list[Node], list[Node]]]:
    """Old and new nodes that belong together: one became the other, or both vanished and were joined by a value."""
    old_names, new_names = {*diff.removed, *diff.changed}, {*diff.added, *diff.changed}
    old = [node for node in diff.before.graph.nodes.values() if node.name in old_names]
    new = [node for node in diff.after.graph.nodes.values() if node.name in new_names]
    links = nx.utils.UnionFind()
    for name, sources in diff.became.items():
        links.union(("new", name), *(("old", source) for source in sources))
    vanished = old_names.difference(*diff.became.values())
    for node in old:
        feeding = (diff.before.graph.producer(value) for value in node.inputs if node.name in vanished)
        links.union(("old", node.name), *(("old", each.name) for each in feeding if each and each.name in vanished))
    groups: dict[Hashable, tuple[list[Node], list[Node]]] = {}
    for side, (age, nodes) in enumerate([("old", old), ("new", new)]):
        for node in nodes:
            groups.setdefault(links[age, node.name], ([], []))[side].append(node)
    return list(groups.values())


def changes_of(diff: Diff) -> list[Change]:
    """Changes that are alike are listed once. Those that matter most to the time come first."""
    changes: dict[Hashable, Change] = {}
    for old, new in _groups(diff):
        likeness = tuple(tuple((node.label, node.kernel) for node in nodes) for nodes in (old, new))
        change = changes.setdefault(likeness, Change(diff, old, new))
        change.places += 1
        change.seconds_saved += sum(diff.before.nodes[node.name].seconds for node in old)
        change.seconds_saved -= sum(diff.after.nodes[node.name].seconds for node in new)
    return sorted(changes.values(), key=lambda change: -round(abs(change.seconds_saved), 12))
