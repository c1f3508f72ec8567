"""Cutting a training graph in two, for a caller who runs other code between the passes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from workbench.ir import ROW_MAJOR, Graph, GraphBuilder, Node, Value
from workbench.ir.integers import symbols_of
from workbench.transforms.gradients.tape import Reversed, is_backward


def _part(graph: Graph, outputs: Sequence[str], computes: Callable[[Node], bool]) -> Graph:
    """The nodes that `outputs` need, as far back as `computes` allows. What they read from further back is an input."""
    needed, nodes = dict.fromkeys(outputs), []
    for node in reversed(list(graph.nodes.values())):
        if computes(node) and not needed.keys().isdisjoint(node.outputs):
            nodes.append(node)
            needed |= dict.fromkeys(node.inputs)
    computed = {value for node in nodes for value in node.outputs}.union(graph.constants)
    inputs = [value for value in graph.values if value in needed and value not in computed]
    # Only an extent that is a bare symbol gives its size, so a size may need one more input.
    types = [graph.type(value) for value in inputs]
    missing = set().union(*(node.symbols for node in nodes), *(symbols_of(each.size) for each in types))
    missing -= {extent for each in types for extent in each.shape}
    for name in [*graph.inputs, *(value for node in graph.nodes.values() for value in node.outputs)]:
        if name not in computed and not missing.isdisjoint(graph.type(name).shape):
            missing -= set(graph.type(name).shape)
            inputs.append(name)
    part = replace(
        graph,
        inputs=tuple(inputs),
        outputs=tuple(outputs),
        nodes={node.name: node for node in reversed(nodes)},
        values={**graph.values, **{value: Value(graph.type(value)) for value in (*inputs, *outputs)}},
        requirements=(),  # the forward pass has checked them
        defaults={name: default for name, default in graph.defaults.items() if name in inputs},
    )
    return GraphBuilder(part).finish()


def halves(original: Graph, found: Reversed) -> tuple[Graph, Graph]:
    """The forward pass, with what it saves as further outputs, and the backward pass, with that as inputs.

    A view is not saved: the backward pass reads through it to what it is a view of.
    """
    graph, outputs = found.graph, original.outputs

    def runs_late(node: Node) -> bool:
        return node.kernel.is_view or (is_backward(node) and node.name not in original.nodes)

    backward = _part(graph, list(found.gradients.values()), runs_late)
    saved = [value for value in backward.inputs if graph.producer(value) and value not in outputs]
    forward = GraphBuilder(replace(graph, inputs=original.inputs, outputs=(*outputs, *saved)))
    for value in saved:
        forward.set_layout(value, ROW_MAJOR)
    forward.prune(backward.outputs)
    return forward.finish(), backward
