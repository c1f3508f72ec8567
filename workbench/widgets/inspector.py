"""All that is known about one node or layer."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup

from workbench.analysis.cost import Cost
from workbench.analysis.layers import Layer, nodes_of
from workbench.ir import Node
from workbench.ir.types import short_name
from workbench.widgets.code import definition, generated_code, highlighted, is_for_gpu, layout_text, loop_nest
from workbench.widgets.graph import title_of
from workbench.widgets.markup import render
from workbench.widgets.metrics import Measured, format_intensity, measured_seconds, totals_of
from workbench.widgets.picture import shape_text

DETAILS = {"definition": "Definition", "loops": "Loop nest", "code": "Generated code"}


@dataclass(frozen=True)
class Operand:
    """`alias` is its name in the kernel. `neighbours` are the node that makes it, or those that read it."""

    alias: str
    name: str
    role: str
    symbolic: str
    concrete: str
    layout: str
    bytes: int
    neighbours: Sequence[Node]


def _operands(cost: Cost, node: Node) -> list[Operand]:
    graph, operands = cost.graph, []
    buffers, values = node.kernel.inputs + node.kernel.outputs, node.inputs + node.outputs
    for buffer, value, moved in zip(buffers, values, cost.nodes[node.name].operand_bytes, strict=False):
        if value in node.outputs:
            role, neighbours = "writes", graph.readers(value)
        else:
            role = "weight" if value in graph.constants or value in graph.defaults else "reads"
            neighbours = [producer] if (producer := graph.producer(value)) else []
        found, layout = graph.type(value), layout_text(graph.values[value].layout)
        concrete = f"{short_name(found.dtype)} {shape_text(cost, value) if found.rank else 'scalar'}"
        operands.append(Operand(buffer.name, value, role, repr(found), concrete, layout, moved, neighbours))
    return operands


def _detail(cost: Cost, node: Node, detail: str) -> Markup:
    if detail == "code":
        return highlighted(generated_code(cost, node), "cuda" if is_for_gpu(cost) else "c")
    return (
        highlighted(definition(cost.graph, node), "python")
        if detail == "definition"
        else Markup.escape(loop_nest(cost, node))
    )


def inspect_member(cost: Cost, member: Layer | Node, measured: Measured, details: Sequence[str]) -> Markup:
    """`details` are the keys of `DETAILS` to show: one, with buttons for the others, or else all."""
    nodes = nodes_of(member)
    totals = totals_of(nodes, cost)
    node = member if isinstance(member, Node) else None
    return render(
        "inspector",
        node=node,
        title=title_of(member) if isinstance(member, Layer) else member.label,
        totals=totals,
        intensity=format_intensity(totals.intensity),
        share=totals.seconds / (cost.seconds or 1),
        measured=measured_seconds(totals, measured) if measured else None,
        labels=Counter(each.label for each in nodes).most_common(),
        operands=_operands(cost, node) if node else [],
        detail_titles=DETAILS | {"loops": "Mapping"} if is_for_gpu(cost) else DETAILS,
        details={detail: _detail(cost, node, detail) for detail in details} if node else {},
    )
