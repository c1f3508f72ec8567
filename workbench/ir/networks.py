"""A graph for other tools: networkx, and Graphviz's DOT."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from workbench.ir.graph import Graph
from workbench.ir.kernel import unused_names

if TYPE_CHECKING:
    import networkx

_SHAPES = {"operator": "box", "input": "ellipse", "parameter": "ellipse", "constant": "note", "output": "ellipse"}


def _terminals(graph: Graph) -> Iterator[tuple[str, str]]:
    yield from (("parameter" if name in graph.defaults else "input", name) for name in graph.inputs)
    yield from (("constant", name) for name in graph.constants)
    yield from (("output", name) for name in graph.outputs)


def to_networkx(graph: Graph) -> "networkx.MultiDiGraph":
    """A vertex for each node, under its name, and one such as `"input:x"` for each input, weight and output.

    There is an edge for each operand, whose key is the operand's position. An edge with no `value` leads from the
    node that computes a size to a node that uses only that size.
    """
    import networkx  # takes a while to import

    network = networkx.MultiDiGraph()
    sources = {value: node.name for node in graph.nodes.values() for value in node.outputs}

    def connect(value: str, reader: str, position: int) -> None:
        found = graph.values[value]
        network.add_edge(sources[value], reader, position, value=value, type=found.type, layout=found.layout)

    for node in graph.nodes.values():
        scope = node.origins[0].scope if node.origins else ()
        network.add_node(node.name, kind="operator", label=node.label, scope=scope, node=node)
    for kind, name in _terminals(graph):
        network.add_node(vertex := next(unused_names(f"{kind}:{name}", network)), kind=kind, label=name, scope=())
        if kind == "output":
            connect(name, vertex, 0)
        else:
            sources[name] = vertex
    for node in graph.nodes.values():
        for position, value in enumerate(node.inputs):
            connect(value, node.name, position)
        for binder in graph.sources(node):
            if not network.has_edge(binder, node.name):
                network.add_edge(binder, node.name, "size")
    return network


def _quoted(*lines: object) -> str:
    """Graphviz gives backslashes and ampersands meanings of their own, even between quotes."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    shown = ("".join(each if each.isprintable() else " " for each in str(line)) for line in lines)
    return '"' + "\\n".join(line.translate(escapes) for line in shown) + '"'


def to_dot(graph: Graph) -> str:
    """Layers are clusters, and edges are labelled with their types."""
    network = to_networkx(graph)
    numbers = {vertex: number for number, vertex in enumerate(network)}
    tree: dict[Any, Any] = {}  # layer -> its own tree, and vertex number -> its statement
    for vertex, data in network.nodes(data=True):
        layer = tree
        for part in data["scope"]:
            layer = layer.setdefault(part, {})
        label = _quoted(data["label"], vertex) if data["kind"] == "operator" else _quoted(data["label"])
        layer[numbers[vertex]] = f"n{numbers[vertex]} [label={label}, shape={_SHAPES[data['kind']]}];"
    lines = ["digraph {"]

    def write(layer: dict[Any, Any], indent: str) -> None:
        for key, item in layer.items():
            if isinstance(item, str):
                lines.append(indent + item)
            else:
                lines.extend([f"{indent}subgraph cluster_{len(lines)} {{", f"{indent}  label={_quoted(key)};"])
                write(item, indent + "  ")
                lines.append(indent + "}")

    write(tree, "  ")
    for source, reader, found in network.edges(data="type"):
        look = "style=dashed" if found is None else f"label={_quoted(found)}"
        lines.append(f"  n{numbers[source]} -> n{numbers[reader]} [{look}];")
    return "\n".join([*lines, "}"])
