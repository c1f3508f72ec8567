"""The graph, folded by its layers."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field

from workbench.analysis.cost import Cost
from workbench.analysis.layers import Layer, layers_of, nodes_of
from workbench.ir import Graph, Node
from workbench.units import counted
from workbench.widgets.code import definition
from workbench.widgets.metrics import Measured, Metric, Scale, totals_of
from workbench.widgets.picture import TIMES, Box, Picture, draw, flows_between

type Key = tuple[str, ...]  # "node" and a name, or "layer" and a path

_MOST_PORTS = 6
_CODE_COLUMNS, _CODE_LINES = 64, 24


def key_of(member: Layer | Node) -> Key:
    return ("layer", *member.path) if isinstance(member, Layer) else ("node", member.name)


def find(graph: Graph, key: Key | None) -> Layer | Node | None:
    if key and key[0] == "node":
        return graph.nodes.get(key[1])
    return next((layer for layer in layers_of(graph).walk() if key_of(layer) == key), None) if key else None


def title_of(layer: Layer) -> str:
    return f"{layer.title} {TIMES} {len(layer.members)}" if layer.repeats else layer.title


@dataclass
class Folding:
    """What the user has folded and unfolded. Other layers are open as far as `budget` boxes allow."""

    budget: int = 8
    opened: dict[Key, bool] = field(default_factory=dict)
    shown: dict[Key, int] = field(default_factory=dict)  # which repeat stands for them all

    def repeat_shown(self, layer: Layer) -> int:
        return self.shown.get(key_of(layer), 0) % len(layer.members)

    def inside(self, layer: Layer) -> Layer:
        return layer.layers[self.repeat_shown(layer)] if layer.repeats else layer

    def open_keys(self, root: Layer) -> set[Key]:
        boxes, chosen, waiting = len(root.members), set(), root.layers
        while waiting:
            waiting.remove(largest := max(waiting, key=lambda layer: len(layer.nodes)))
            if boxes + (more := len(self.inside(largest).members) - 1) <= self.budget:
                boxes += more
                chosen.add(key_of(largest))
                waiting += self.inside(largest).layers
        return {key for key in chosen | self.opened.keys() if self.opened.get(key, True)}

    def reveal(self, graph: Graph, name: str) -> None:
        """Unfold what hides a node, and turn to the repeat that it is in."""
        around = layers_of(graph).around(name)
        for layer, inner in zip(around, [*around[1:], None], strict=True):
            self.opened[key_of(layer)] = True
            if layer.repeats:
                self.shown[key_of(layer)] = layer.members.index(inner)


def _definition_lines(graph: Graph, node: Node) -> list[str]:
    lines = [
        part
        for line in definition(graph, node).splitlines()
        for part in textwrap.wrap(line, _CODE_COLUMNS, subsequent_indent=" " * (len(line) - len(line.lstrip()) + 4))
    ]
    return lines if len(lines) <= _CODE_LINES else [*lines[: _CODE_LINES - 1], "… the inspector has the rest"]


def _ports(values: Sequence[str], noun: str, graph: Graph) -> dict[str, Box]:
    if len(values) > _MOST_PORTS:
        return dict.fromkeys(values, Box("port", counted(len(values), noun), tooltip="\n".join(values[:40])))
    return {value: Box("port", value, tooltip=f"{noun} {value}: {graph.type(value)}") for value in values}


class FoldedGraph:
    """`picture` is the drawing, `scale` its legend, and `box_of` the box that stands for each node."""

    def __init__(self, cost: Cost, folding: Folding, metric: Metric, measured: Measured, selection: Key | None) -> None:
        graph, root = cost.graph, layers_of(cost.graph)
        self._folding, self._open, self._selection = folding, folding.open_keys(root), selection
        self._graph, self.metric = graph, metric
        self.members: dict[Box, Layer | Node] = {}
        self.box_of: dict[str, Box] = {}
        self._repeat_of: dict[str, list[tuple[Layer, Layer]]] = {}
        top = [self._box(member, root) for member in root.members]
        self.scale = self._colour(cost, metric, measured)

        sources = _ports([value for value in graph.inputs if value not in graph.defaults], "input", graph)
        sinks = _ports(graph.outputs, "output", graph)
        flows = flows_between(cost, self.box_of, sources, sinks, self._between_repeats)
        ports = dict.fromkeys([*sources.values(), *sinks.values()])
        self.picture: Picture = draw(cost, [*ports, *top], flows, shapes=True)

    def _box(self, member: Layer | Node, parent: Layer) -> Box:
        key = key_of(member)
        opened = key in self._open
        if isinstance(member, Node):
            scope = "/".join(part for part in parent.path if not part.startswith("/"))
            name = member.name.removeprefix(f"{scope}/")
            lines = _definition_lines(self._graph, member) if opened else []
            box = Box("node", member.label, name, key, member.name, opened, lines)
        else:
            kernels = counted(len(member.nodes), "kernel")
            box = Box("repeats" if member.repeats else "layer", title_of(member), kernels, key, member.title, opened)
        box.selected = key == self._selection
        self.members[box] = member
        if isinstance(member, Layer) and opened:
            inside = self._folding.inside(member)
            box.members = [self._box(each, inside) for each in inside.members]
            if member.repeats:
                box.repeat = self._folding.repeat_shown(member), len(member.members)
                self._stand_in(member, inside)
        else:
            self.box_of.update((node.name, box) for node in nodes_of(member))
        return box

    def _stand_in(self, repeats: Layer, shown: Layer) -> None:
        """The nodes of the repeats that are not drawn take the boxes of their counterparts."""
        for layer in repeats.layers:
            for role, node in layer.roles.items():
                self._repeat_of.setdefault(node.name, []).append((repeats, layer))
                if role in shown.roles and shown.roles[role].name in self.box_of:
                    self.box_of[node.name] = self.box_of[shown.roles[role].name]

    def _between_repeats(self, producer: str, reader: str) -> bool:
        """Whether a value stays within a run of repeats without staying within the one that is drawn."""
        around_reader = dict(self._repeat_of.get(reader, ()))
        return any(
            repeats in around_reader and not (layer is around_reader[repeats] is self._folding.inside(repeats))
            for repeats, layer in self._repeat_of.get(producer, ())
        )

    def _colour(self, cost: Cost, metric: Metric, measured: Measured) -> Scale:
        leaves = {box: nodes_of(member) for box, member in self.members.items() if not box.members}
        values = {box: metric.value(totals_of(nodes, cost), measured) for box, nodes in leaves.items()}
        scale = Scale.over(list(values.values()))
        for box, value in values.items():
            box.figure, box.shade = metric.format(value), scale.shade(value)
        return scale
