"""Some nodes of a graph as a graph of their own, with the values that really reach them."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import replace

import numpy as np

from workbench.backends.program import Arrays, Feed, Program, find_sizes, take_inputs
from workbench.errors import InputError
from workbench.ir import ROW_MAJOR, Graph, GraphBuilder, Int, Node, Stored, Symbol, TensorType
from workbench.ir.graph import close_match
from workbench.ir.integers import symbols_of
from workbench.ops import Copy
from workbench.ops.control import copy_operator


def exposing(graph: Graph, values: Iterable[str]) -> Graph:
    """The graph with copies of these values as further outputs, which leaves layouts and kernels as they are."""
    builder = GraphBuilder(graph)
    builder.outputs += [
        builder.add(copy_operator(graph.type(value)), [value], name="probe").outputs[0] for value in values
    ]
    return builder.finish()


def select_nodes(graph: Graph, chosen: str | Node | Iterable[str | Node]) -> list[Node]:
    """By name, or all those of a layer by its path. They are returned in running order."""
    names: set[str] = set()
    for each in chosen if isinstance(chosen, Iterable) and not isinstance(chosen, str) else [chosen]:
        name = each.name if isinstance(each, Node) else str(each)
        found = {name} if name in graph.nodes else {n for n in graph.nodes if n.startswith(f"{name.strip('/')}/")}
        if not found:
            raise InputError(f"there is no node or layer {name!r}{close_match(name, graph.nodes)}")
        names |= found
    if not names:
        raise InputError("a cutout needs at least one node")
    return [node for name, node in graph.nodes.items() if name in names]


def _real_values(graph: Graph, values: list[str], inputs: Arrays, compile_: Callable[[Graph], Program]) -> Arrays:
    """Only what leads up to these values is run."""
    if not values:
        return {}
    builder = GraphBuilder(exposing(graph, values))
    builder.outputs = builder.outputs[len(graph.outputs) :]
    builder.prune(list(builder.values))
    return dict(zip(values, compile_(builder.finish())(inputs).values(), strict=True))


class _Cut:
    """A caller's arrays are row-major and give every size. The edge of a cut need be neither, so it is adapted."""

    def __init__(self, graph: Graph, nodes: list[Node]) -> None:
        self.graph, self.nodes, self.builder = graph, nodes, GraphBuilder()
        self.builder.reserved = set(graph.values)
        self.written = [value for node in nodes for value in node.outputs]
        own = set(self.written)
        self.read = list(dict.fromkeys(value for node in nodes for value in node.inputs if value not in own))
        self.inner: dict[str, str] = {}  # a value at the edge -> its twin in the layout that the nodes use

    def take(self, value: str) -> None:
        graph, builder = self.graph, self.builder
        if value in graph.constants:
            builder.add_constant(value, graph.constants[value], graph.values[value].layout)
            return
        builder.add_input(value, graph.type(value), graph.defaults.get(value))
        if graph.values[value].layout != ROW_MAJOR:
            builder.add(Copy(), [value], [self.twin(value)], name=f"{value}/reorder", label="reorder")

    def twin(self, value: str) -> str:
        self.inner[value] = self.builder.fresh_value(f"{value}/reordered")
        self.builder.values[self.inner[value]] = self.graph.values[value]
        return self.inner[value]

    def carry_sizes(self, sizes: dict[str, int]) -> None:
        """An empty parameter gives each size that no input has as a whole extent."""
        given: set[Int] = {extent for name in self.builder.inputs for extent in self.builder.type(name).shape}
        needed = {symbol for node in self.nodes for symbol in node.symbols}
        needed |= {
            s for value in self.builder.values.values() for extent in value.type.shape for s in symbols_of(extent)
        }
        for symbol in sorted(needed.difference(given, self.builder.binders), key=str):
            carrier = np.zeros((0, sizes[symbol.name]), bool)
            name = self.builder.fresh_value(f"{symbol}/size")
            self.builder.add_input(name, TensorType(carrier.dtype, (0, Symbol(symbol.name))), Stored(carrier))

    def finish(self, sizes: dict[str, int]) -> Graph:
        graph, builder, inside = self.graph, self.builder, set(self.nodes)
        for value in self.read:
            self.take(value)
        builder.outputs = [
            value
            for value in self.written
            if value in graph.outputs or not (readers := graph.readers(value)) or not inside.issuperset(readers)
        ]
        reordered = [value for value in builder.outputs if graph.values[value].layout != ROW_MAJOR]
        for value in self.written:
            if value in reordered:
                self.twin(value)
            else:
                builder.values[value] = graph.values[value]
        for node in self.nodes:
            inputs, outputs = ([self.inner.get(v, v) for v in values] for values in (node.inputs, node.outputs))
            builder.add(node.op, inputs, outputs, name=node.name, label=node.label, origins=node.origins)
        for value in reordered:
            builder.add(Copy(), [self.inner[value]], [value], name=f"{value}/reorder", label="reorder")
        self.carry_sizes(sizes)
        cut = builder.finish()
        inherited = (each for each in graph.requirements if each.symbols.issubset(cut.symbols))
        return replace(cut, requirements=tuple(dict.fromkeys([*cut.requirements, *inherited])))


def cut_out(
    graph: Graph, nodes: list[Node], feed: Feed, compile_: Callable[[Graph], Program]
) -> tuple[Graph, Arrays, dict[str, int]]:
    """The graph of just `nodes`, the inputs that `feed` gives it, and its sizes with those."""
    inputs = take_inputs(graph, feed)
    cut = _Cut(graph, nodes)
    arrays = {value: deepcopy(inputs[value]) for value in cut.read if value in feed}
    arrays |= _real_values(graph, [value for value in cut.read if graph.producer(value)], inputs, compile_)
    sizes = compile_(graph).sizes_for(inputs) if graph.binders else find_sizes(graph, inputs)
    part = cut.finish(sizes)
    arrays = {name: arrays[name] for name in part.inputs if name in arrays}
    return part, arrays, {symbol.name: sizes[symbol.name] for symbol in part.symbols if symbol.name in sizes}
