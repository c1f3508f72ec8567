"""When each computed value is needed."""

from workbench.ir import Graph


def lifetimes(graph: Graph) -> dict[str, range]:
    """The steps during which each node's output must be in memory. Outputs of the graph last to the end."""
    born: dict[str, int] = {}
    last: dict[str, int] = {}
    for step, node in enumerate(graph.nodes.values()):
        born.update(dict.fromkeys(node.outputs, step))
        last.update(dict.fromkeys(node.inputs + node.outputs, step))
    last.update(dict.fromkeys(graph.outputs, len(graph.nodes) - 1))
    return {value: range(step, last[value] + 1) for value, step in born.items()}
