"""Which library operators each kernel stands for.

ONNX has no fused kernels. But a value keeps its name from version to version, so the nodes that a kernel replaced
are those that lay between its inputs and its outputs in the version before.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from workbench.ir import Graph, Int, Kernel, Node, Symbol
from workbench.ir.integers import substitute


@dataclass(frozen=True, eq=False)
class Piece:
    """What computes a node's outputs from its inputs, taken by position: `node` itself, or the parts it stands for.

    Each part comes with the node that wires it up, in the names that `node` has for its own operands.
    """

    node: Node
    original: frozenset[str]  # the names that meant, in the node's version, what they meant in the first
    parts: "tuple[tuple[Piece, Node], ...] | None" = None


@dataclass(frozen=True)
class Unfused:
    """A piece for each node. Pieces from before a size was fixed still hold its symbol; `fixed` has its value."""

    graph: Graph
    pieces: dict[str, Piece]
    fixed: dict[Symbol, Int]
    bodies: "dict[Graph, Unfused]"  # those of its regions
    original: frozenset[str]


def _fixed_sizes(old: Graph, new: Graph) -> dict[Symbol, Int]:
    shapes = ((old.type(name).shape, new.type(name).shape) for name in old.inputs if name in new.inputs)
    pairs = (pair for before, after in shapes for pair in zip(before, after, strict=False))
    return {before: after for before, after in pairs if isinstance(before, Symbol) and before != after}


def _between(old: Unfused, node: Node, places: dict[str, int]) -> tuple[tuple[Piece, Node], ...] | None:
    """The old pieces that compute a new node's outputs from its inputs alone."""
    found: set[str] = set()
    pending = list(node.outputs)
    while pending:
        if (value := pending.pop()) in node.inputs:
            continue
        if (producer := old.graph.producer(value)) is None:
            return None
        if producer.name not in found:
            found.add(producer.name)
            pending += producer.inputs
    return tuple((old.pieces[name], old.graph.nodes[name]) for name in sorted(found, key=places.__getitem__))


def _advanced(old: Unfused, graph: Graph, keeps_values: bool) -> Unfused:
    before, fixed = old.graph, _fixed_sizes(old.graph, graph)
    places = {name: place for place, name in enumerate(before.nodes)}

    def is_unchanged(value: str) -> bool:
        if before.values.get(value) is graph.values[value]:
            return True
        if value not in before.values or before.type(value).dtype != graph.type(value).dtype:
            return False
        return tuple(substitute(extent, fixed) for extent in before.type(value).shape) == graph.type(value).shape

    original = frozenset(
        value for value in old.original if keeps_values and value in graph.values and is_unchanged(value)
    )

    def piece(node: Node) -> Piece:
        if not isinstance(node.op, Kernel):
            return Piece(node, original)
        namesake = before.nodes.get(node.name)
        if namesake is node or (
            namesake
            and replace(namesake.kernel, schedule=node.kernel.schedule, mapping=node.kernel.mapping) == node.kernel
        ):
            return old.pieces[node.name]
        known = keeps_values and all(map(is_unchanged, node.inputs + node.outputs))
        return Piece(node, original, _between(old, node, places) if known else None)

    def body(node: Node, field: str) -> Unfused:
        earlier = before.nodes[node.name].subgraphs.get(field) if node.name in before.nodes else None
        if earlier is None or (earlier.inputs, earlier.outputs) != (
            node.subgraphs[field].inputs,
            node.subgraphs[field].outputs,
        ):
            return unfused(node.subgraphs[field])
        return _advanced(old.bodies[earlier], node.subgraphs[field], keeps_values)

    bodies = {each: body(node, field) for node in graph.nodes.values() for field, each in node.subgraphs.items()}
    all_fixed = {symbol: substitute(value, fixed) for symbol, value in old.fixed.items()} | fixed
    return Unfused(graph, {name: piece(node) for name, node in graph.nodes.items()}, all_fixed, bodies, original)


def unfused(first: Graph, steps: Iterable[tuple[Graph, bool]] = ()) -> Unfused:
    """Follow a graph through its later versions, each with whether its step is known to keep every value.

    Across any other step a kernel stands only for itself, so that what is exported is what the step made of it.
    """
    bodies = {body: unfused(body) for node in first.nodes.values() for body in node.subgraphs.values()}
    original = frozenset(first.values)
    result = Unfused(first, {name: Piece(node, original) for name, node in first.nodes.items()}, {}, bodies, original)
    for graph, keeps_values in steps:
        result = _advanced(result, graph, keeps_values)
    return result
