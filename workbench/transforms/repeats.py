"""Carrying a step over to every repeat of the layer that it names."""

import re
from collections import Counter, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from workbench.errors import NotApplicable
from workbench.ir import Node, TensorType
from workbench.transforms.base import Draft, Keeps, Repeated, Transform, require_steps

type Move = tuple[str, int, int]


def _roles(graph: Draft) -> dict[str, Hashable]:
    """Equal for nodes that stand at the same place in numbered layers; outside those, for equal kernels."""
    seen: Counter[Hashable] = Counter()
    roles: dict[str, Hashable] = {}
    for node in graph.ordered():
        # A fused node has origins in several layers, but keeps the name of the one that does the work.
        scope = tuple(node.name.split("/")[:-1]) or (node.origins[-1].scope if node.origins else ())
        pattern = tuple(re.sub(r"(?<![A-Za-z\d])\d+$", "*", part) for part in scope)
        seen[scope, node.label] += 1
        place = seen[scope, node.label], *(axis.name for axis in node.kernel.all_axes)
        roles[node.name] = (pattern, node.label, node.kernel if pattern == scope else place)
    return roles


def _neighbours(graph: Draft, node: Node) -> Iterator[tuple[Move, Node]]:
    for place, value in enumerate(node.inputs):
        if producer := graph.producer(value):
            yield ("producer", place, 0), producer
    for side, values in (("reader", node.outputs), ("sibling", node.inputs)):
        for place, value in enumerate(values):
            for number, reader in enumerate(graph.readers(value)):
                yield (side, place, number), reader


def _route(graph: Draft, start: Node, goal: Node) -> tuple[Move, ...]:
    routes, pending = {start: tuple[Move, ...]()}, deque([start])
    while goal not in routes:
        if not pending:
            raise NotApplicable(f"{start.name} and {goal.name} are not connected, so they are not in one layer")
        node = pending.popleft()
        for move, neighbour in _neighbours(graph, node):
            if neighbour not in routes:
                routes[neighbour] = (*routes[node], move)
                pending.append(neighbour)
    return routes[goal]


def _followed(graph: Draft, node: Node | None, route: tuple[Move, ...]) -> Node | None:
    for move in route:
        node = dict(_neighbours(graph, node)).get(move) if node else None
    return node


def _renamed(parameter: Any, names: dict[str, str]) -> Any:
    if isinstance(parameter, Transform):
        changes = {
            each.name: _renamed(getattr(parameter, each.name), names)
            for each in fields(parameter)
            if each.name not in parameter.plain_text
        }
        return replace(parameter, **changes)
    if isinstance(parameter, tuple):
        return tuple(_renamed(each, names) for each in parameter)
    return names.get(parameter, parameter) if isinstance(parameter, str) else parameter


@dataclass(frozen=True)
class EveryRepeat(Transform):
    """Apply a step where it says, and at the same place in every other repeat of that layer that accepts it."""

    step: Transform

    @property
    def keeps(self) -> Keeps:  # type: ignore[override]
        return self.step.keeps

    def names(self) -> list[str]:
        return self.step.names()

    def output_type(self, before: TensorType) -> TensorType:
        return self.step.output_type(before)

    def holders(self, graph: Draft) -> dict[str, Node]:
        """For each name in the step, that node, or one that touches that value."""
        nodes = self.step.named_nodes(graph)
        holders = {}
        for name in self.names():
            touching = [node for node in nodes if name in node.inputs] + [graph.producer(name), *graph.readers(name)]
            if node := graph.nodes.get(name) or next(filter(None, touching), None):
                holders[name] = node
        return holders

    def steps(self, graph: Draft) -> Repeated:
        holders, roles = self.holders(graph), _roles(graph)
        if not holders:
            return Repeated((self.step,))
        anchor = next(iter(holders.values()))
        routes = {name: _route(graph, anchor, node) for name, node in holders.items()}
        steps = [self.step]
        for twin in (graph.nodes[name] for name, role in roles.items() if role == roles[anchor.name]):
            names = {}
            for name, node in holders.items():
                there = _followed(graph, twin, routes[name])
                if there and there.label == node.label and len(there.inputs) == len(node.inputs):
                    operands = zip(node.inputs + node.outputs, there.inputs + there.outputs, strict=False)
                    names[name] = there.name if name == node.name else dict(operands).get(name, name)
            if len(names) == len(holders):
                steps.append(_renamed(self.step, names))
        return Repeated(tuple(step for step in dict.fromkeys(steps) if step.applies(graph)))

    def describe(self, graph: Draft) -> str:
        return self.steps(graph).describe(graph)

    def check(self, graph: Draft) -> None:
        require_steps(self.step)
        self.step.check(graph)

    def rewrite(self, graph: Draft) -> None:
        self.steps(graph).rewrite(graph)
