"""Cutting a graph into the static segments that a target compiles, and the nodes that the driver runs between."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from workbench.ir import Graph, Node, Requirement, Sizes, Symbol

type Values = dict[str, Any]


class Segment(Protocol):
    """A compiled graph without opaque nodes, every output of which one of its nodes computes."""

    def run(
        self, values: Mapping[str, Any], sizes: Sizes, timeline: np.ndarray | None, into: Values | None = None
    ) -> Values:
        """Fresh outputs. `values` has at least the inputs, which fit `sizes`; one with a layout is stored in it."""


@dataclass(frozen=True)
class Piece:
    """A static `graph`, or else one opaque node.

    `requirements` can be checked once it has run, and `expired` values are no longer needed then.
    A piece that is `prepared` reads only parameters and constants.
    """

    nodes: tuple[Node, ...]
    graph: Graph | None
    requirements: tuple[Requirement, ...]
    expired: tuple[str, ...]
    prepared: bool


def _from_parameters(graph: Graph) -> list[list[Node]]:
    """The nodes that need run only when a parameter changes."""
    derived, nodes = set(graph.defaults), []
    for node in graph.nodes.values() if graph.defaults else ():
        variable = [value for value in node.inputs if value not in graph.constants]
        fixed = not node.kernel.is_opaque and not node.kernel.symbols
        if variable and fixed and derived.issuperset(variable) and set(graph.outputs).isdisjoint(node.outputs):
            derived.update(node.outputs)
            nodes.append(node)
    return [nodes] if nodes else []


def _static_graph(graph: Graph, nodes: list[Node]) -> Graph:
    own = {node.name: node for node in nodes}
    written = dict.fromkeys(value for node in nodes for value in node.outputs)
    read = dict.fromkeys(value for node in nodes for value in node.inputs if value not in written)
    return Graph(
        inputs=tuple(value for value in read if value not in graph.constants),
        outputs=tuple(
            value
            for value in written
            if value in graph.outputs or any(reader.name not in own for reader in graph.readers(value))
        ),
        nodes=own,
        values={value: graph.values[value] for value in (*read, *written)},
        constants={value: graph.constants[value] for value in read if value in graph.constants},
        given=tuple(sorted(frozenset[Symbol]().union(*(node.kernel.symbols for node in nodes)), key=str)),
    )


def split(graph: Graph, *, prepare: bool = True) -> list[Piece]:
    groups = _from_parameters(graph) if prepare else []
    prepared = {node.name for group in groups for node in group}
    others = (node for node in graph.nodes.values() if node.name not in prepared)
    for opaque, run in itertools.groupby(others, lambda node: node.kernel.is_opaque):
        nodes = list(run)
        groups += [[node] for node in nodes] if opaque else [nodes]

    last_use = {v: place for place, group in enumerate(groups) for node in group for v in node.inputs + node.outputs}
    bound_at = {symbol: place for place, group in enumerate(groups) for symbol in group[0].binds}
    checks: dict[int, list[Requirement]] = {}
    for each in graph.requirements:
        checks.setdefault(max((bound_at.get(symbol, -1) for symbol in each.symbols), default=-1), []).append(each)

    def piece(place: int, nodes: list[Node]) -> Piece:
        static = None if nodes[0].kernel.is_opaque else _static_graph(graph, nodes)
        touched = static.inputs if static else nodes[0].inputs + nodes[0].outputs
        expired = {value for value in touched if last_use[value] == place}.difference(graph.outputs)
        return Piece(tuple(nodes), static, tuple(checks.get(place, ())), tuple(expired), nodes[0].name in prepared)

    return list(itertools.starmap(piece, enumerate(groups)))
