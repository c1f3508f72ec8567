"""The layers of a model as a tree, with their repeats found.

The tree follows the scopes that the exporter recorded. Where those leave too many nodes side by side, it is
built from the graph itself: from sequences of kernels that repeat, and else from the places that few values cross.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import networkx as nx
import numpy as np

from workbench.ir import Graph, Node

MOST_MEMBERS = 32
_PARTS = 12  # what a crowded layer without repeats is cut into, at most
_PART = "part "
_LONGEST_PERIOD = 1024
_FEWEST_GROUPED = 4
_ALIKE = 0.9  # exporters share small computations between layers, so the first repeat often has a node more

type Path = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Layer:
    """Some of a graph's nodes. With `repeats`, the members are layers that do the same as each other."""

    path: Path
    title: str
    members: tuple[Layer | Node, ...]
    repeats: bool = False

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(node for member in self.members for node in nodes_of(member))

    @property
    def layers(self) -> list[Layer]:
        return [member for member in self.members if isinstance(member, Layer)]

    @cached_property
    def roles(self) -> dict[Hashable, Node]:
        """Each node under a key that its counterparts have in the other repeats."""
        seen: Counter[Hashable] = Counter()
        roles: dict[Hashable, Node] = {}
        for node in self.nodes:
            seen[work := _work(node)] += 1
            roles[work, seen[work]] = node
        return roles

    def walk(self) -> Iterator[Layer]:
        yield self
        for layer in self.layers:
            yield from layer.walk()

    def around(self, name: str) -> list[Layer]:
        """The layers that hold a node, from this one inwards."""
        inner = next((layer for layer in self.layers if any(node.name == name for node in layer.nodes)), None)
        return [self, *inner.around(name)] if inner else [self]


def nodes_of(member: Layer | Node) -> tuple[Node, ...]:
    return member.nodes if isinstance(member, Layer) else (member,)


def _work(node: Node) -> Hashable:
    return node.label, node.kernel


def scope_of(node: Node) -> Path:
    """A fused node belongs to the layer that it is named after, or else to that of its last part."""
    scopes = [origin.scope for origin in node.origins]
    named = [scope for scope in scopes if scope and node.name.startswith("/".join(scope) + "/")]
    return max(named, key=len) if named else scopes[-1] if scopes else ()


def _stem(title: str) -> str:
    return title.rstrip("0123456789").rstrip("._ /")


def _alike(first: Layer, second: Layer) -> bool:
    return len(first.roles.keys() & second.roles.keys()) >= _ALIKE * max(len(first.roles), len(second.roles))


def _fold_named_repeats(members: list[Layer | Node]) -> list[Layer | Node]:
    """Numbered layers that follow each other and are alike become one member."""
    latest: dict[str, list[Layer]] = {}
    runs: list[list[Layer] | Node] = []
    for member in members:
        if isinstance(member, Node):
            runs.append(member)
        elif (run := latest.get(_stem(member.title))) and _alike(run[-1], member):
            run.append(member)
        else:
            runs.append(run := [member])
            latest[_stem(member.title)] = run
    return [run if isinstance(run, Node) else run[0] if len(run) == 1 else _repeated(run) for run in runs]


def _repeated(layers: Sequence[Layer]) -> Layer:
    return Layer((*layers[0].path, "/repeats"), _stem(layers[0].title) or "layer", tuple(layers), repeats=True)


def _longest_repeat(members: Sequence[Layer | Node]) -> tuple[int, int, int]:
    """The start, period and count of the repeated sequence that covers the most members."""
    numbers: dict[Hashable, int] = {}
    keys = np.array([numbers.setdefault(tuple(map(_work, nodes_of(each))), len(numbers)) for each in members])
    best = (0, 1, 0)
    for period in range(1, min(len(keys) // 2, _LONGEST_PERIOD) + 1):
        breaks = np.flatnonzero(np.concatenate([[True], keys[period:] != keys[:-period], [True]]))
        longest = int(np.diff(breaks).argmax())
        count = int(breaks[longest + 1] - breaks[longest] - 1) // period + 1
        if count > 1 and count * period > best[1] * best[2]:
            best = (int(breaks[longest]), period, count)
    return best


def _narrow_cuts(members: Sequence[Layer | Node]) -> list[int]:
    """Nearly even cuts, each moved to the place nearby that the fewest values cross."""
    spans: dict[str, list[int]] = {}
    for place, member in enumerate(members):
        for node in nodes_of(member):
            for value in node.inputs:
                if value in spans:
                    spans[value][1] = place
            spans.update({value: [place, place] for value in node.outputs})
    changes = np.zeros(len(members) + 1, int)
    for born, last in spans.values():
        changes[born + 1] += 1
        changes[last + 1] -= 1
    crossing = changes.cumsum()
    parts = min(_PARTS, math.ceil(2 * len(members) / MOST_MEMBERS))
    reach = len(members) // (3 * parts)
    evenly = (len(members) * part // parts for part in range(1, parts))
    cuts = (min(range(at - reach, at + reach + 1), key=lambda cut: (crossing[cut], abs(cut - at))) for at in evenly)
    return [0, *cuts, len(members)]


def _made_up(path: Path, title: str, members: Sequence[Layer | Node]) -> Layer:
    """A layer that the model does not name. No scope holds a slash, so its path cannot be a real one's."""
    path = (*path, f"/{title}/{nodes_of(members[0])[0].name}")
    return Layer(path, title, _thinned(path, members, f"{title}." if title.startswith(_PART) else _PART))


def _thinned(path: Path, members: Sequence[Layer | Node], prefix: str = _PART) -> tuple[Layer | Node, ...]:
    """The members, grouped until there are few enough to draw."""
    if len(members) <= MOST_MEMBERS:
        return tuple(members)
    start, period, count = _longest_repeat(members)
    if 4 * period * count >= len(members):
        stop = start + period * count
        blocks = [members[at : at + period] for at in range(start, stop, period)]
        repeated = _repeated([_made_up(path, f"block {number}", block) for number, block in enumerate(blocks)])
        return _thinned(path, [*members[:start], repeated, *members[stop:]], prefix)
    cuts = itertools.pairwise(_narrow_cuts(members))
    return tuple(_made_up(path, f"{prefix}{number}", members[a:b]) for number, (a, b) in enumerate(cuts, 1))


def _gather_loose(path: Path, members: list[Layer | Node]) -> list[Layer | Node]:
    """Connected nodes that lie between a model's layers, such as those that make a mask, become one member."""
    loose = [member for member in members if isinstance(member, Node)]
    if len(loose) == len(members):
        return members
    links = nx.Graph((node, value) for node in loose for value in node.inputs + node.outputs)
    group_of = {each: number for number, group in enumerate(nx.connected_components(links)) for each in group}
    groups: dict[Hashable, list[Layer | Node]] = {}
    for member in members:
        groups.setdefault(group_of.get(member, member), []).append(member)
    gathered: list[Layer | Node] = []
    for group in groups.values():
        ends = f"{nodes_of(group[0])[0].label} … {nodes_of(group[-1])[-1].label}"
        gathered += [_made_up(path, ends, group)] if len(group) >= _FEWEST_GROUPED else group
    return gathered


def _scoped(scoped: Sequence[tuple[Path, Node]], depth: int, *, root: bool = False) -> Layer:
    """The layer of nodes whose scopes agree up to `depth`. Scopes that hold only one other are passed over."""
    levels = zip(*{scope for scope, _ in scoped}, strict=False)
    path = tuple(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))
    groups: dict[Hashable, list[tuple[Path, Node]]] = {}
    for scope, node in scoped:
        groups.setdefault(scope[len(path)] if len(scope) > len(path) else node, []).append((scope, node))
    members = [group[0][1] if len(group) == 1 else _scoped(group, len(path)) for group in groups.values()]
    members = _fold_named_repeats(members)
    if len(members) == 1 and isinstance(only := members[0], Layer) and not root:
        return Layer(only.path, "/".join([*path[depth:], only.title]), only.members, only.repeats)
    return Layer(path, "/".join(path[depth:]), _thinned(path, _gather_loose(path, members) if root else members))


_LAYERS: WeakKeyDictionary[Graph, Layer] = WeakKeyDictionary()  # a stronger cache would keep the weights alive


def layers_of(graph: Graph) -> Layer:
    """The layer that holds all of a graph.

    >>> import workbench as wb
    >>> [(layer.title, len(layer.members)) for layer in layers_of(wb.example("encoder").graph).layers if layer.repeats]
    [('layer', 2)]
    """
    if graph not in _LAYERS:
        _LAYERS[graph] = _scoped([(scope_of(node), node) for node in graph.nodes.values()], 0, root=True)
    return _LAYERS[graph]
