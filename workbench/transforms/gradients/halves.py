"""Cutting a training graph in two, for a caller who runs other code between the passes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from workbench.ir import Graph, GraphBuilder, Node, Symbol, Value
from workbench.transforms.gradients.reverse import Reversed
from workbench.transforms.gradients.tape import is_backward


def _part(graph: Graph, outputs: Sequence[str], computes: Callable[[Node], bool]) -> Graph:
    """The nodes that `outputs` need, as far back as `computes` allows. What they read from further back is an input."""
    needed, nodes = dict.fromkeys(outputs), []
    for node in reversed(graph.nodes.values()):
        if computes(node) and not needed.keys().isdisjoint(node.outputs):
            nodes.append(node)
            needed |= dict.fromkeys(node.inputs)
    computed = {value for node in nodes for value in node.outputs}.union(graph.constants)
    inputs = [value for value in graph.values if value in needed and value not in computed]
    # Only an extent that is a bare symbol gives its size.
    for name in graph.inputs:
        given = {extent for value in inputs for extent in graph.type(value).shape}
        if any(isinstance(extent, Symbol) and extent not in given for extent in graph.type(name).shape):
            inputs.append(name)
    part = replace(
        graph,
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        nodes={node.name: node for node in reversed(nodes)},
        values={**graph.values, **{value: Value(graph.type(value)) for value in (*inputs, *outputs)}},
        defaults={name: default for name, default in graph.defaults.items() if name in inputs},
    )
    return GraphBuilder(part).finish()


def halves(original: Graph, found: Reversed) -> tuple[Graph, Graph]:
    """The forward pass, which gives the `original` outputs and then what it saves, and the backward pass, which takes that.

    A view is not saved: the backward pass reads through it to what it is a view of.
    """
    graph, outputs = found.graph, original.outputs

    def runs_late(node: Node) -> bool:
        return node.kernel.is_view or (is_backward(node) and node.name not in original.nodes)

    backward = _part(graph, list(found.gradients.values()), runs_late)
    saved = [value for value in backward.inputs if graph.producer(value) and value not in outputs]
    return _part(replace(graph, inputs=original.inputs), [*outputs, *saved], lambda node: True), backward
