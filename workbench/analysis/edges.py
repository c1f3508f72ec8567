"""The edges in a vectorised body: conditions, as of padding or a stencil's border, that hold for most whole vectors."""

from collections import Counter

from workbench.analysis.addressing import stride
from workbench.ir import Axis, Scalar
from workbench.ir.scalar import TRUE, conjuncts, rewrite, walk
from workbench.ir.simplify import simplify_node


def edges_of(value: Scalar, along: Axis) -> list[Scalar]:
    """The conditions of the guard that most reads share, if it changes along the axis. Each is linear in the axis."""
    nodes = walk([value])
    if any(node.bound_axes for node in nodes):
        return []
    guards = Counter(node.guard for node in nodes if node.op == "load" and along in node.guard.axes)
    return [
        edge
        for guard, _ in guards.most_common(1)
        for edge in conjuncts(guard)
        if edge.op in ("lt", "le")
        if all(side.integer is not None and stride(side, along) is not None for side in edge.args)
    ]


def interior(value: Scalar, edges: list[Scalar]) -> Scalar:
    """`value` where all these conditions hold."""
    return rewrite(value, lambda node: TRUE if node in edges else simplify_node(node))
