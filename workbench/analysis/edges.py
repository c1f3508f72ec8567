"""The edges in a stage: comparisons of indices, as of padding or a stencil's border, that go one way at most points."""

from dataclasses import dataclass
from functools import lru_cache

from workbench.ir import Axis, Int, Scalar, Stage
from workbench.ir.integers import axes_of, evaluate, is_nonnegative, split_linear, substitute, symbols_of
from workbench.ir.scalar import FALSE, TRUE, rewrite
from workbench.ir.simplify import simplify_node

_LARGE_SIZE = 1 << 16
_RIM_SHARE = 5  # an edge lies within a fifth of each axis from its ends


@dataclass(frozen=True)
class Edge:
    """`comparison` gives `usual` wherever `margin` is not negative."""

    comparison: Scalar
    usual: Scalar
    margin: Int


def _holds_in_the_middle(margin: Int) -> bool:
    sizes = {symbol.name: _LARGE_SIZE for symbol in symbols_of(margin)}
    middle: dict[object, Int] = dict.fromkeys(symbols_of(margin), _LARGE_SIZE)
    for axis in axes_of(margin):
        extent = evaluate(axis.extent, sizes)
        middle[axis] = extent // _RIM_SHARE + Axis(axis.name, extent - 2 * (extent // _RIM_SHARE))
    return is_nonnegative(substitute(margin, middle))


@lru_cache(maxsize=1 << 12)
def _edge(comparison: Scalar) -> Edge | None:
    left, right = (side.integer for side in comparison.args)
    if left is None or right is None:
        return None
    gap = right - left
    cases = {
        "lt": ((TRUE, gap - 1), (FALSE, -gap)),
        "le": ((TRUE, gap), (FALSE, -gap - 1)),
        "eq": ((FALSE, gap - 1), (FALSE, -gap - 1)),
        "ne": ((TRUE, gap - 1), (TRUE, -gap - 1)),
    }[comparison.op]
    return next((Edge(comparison, usual, margin) for usual, margin in cases if _holds_in_the_middle(margin)), None)


def edges_of(stage: Stage, along: Axis) -> list[Edge]:
    """Each margin has a fixed slope along the axis, so the points clear of all edges are one run. None in a sum."""
    comparisons = [] if stage.bound_axes else [node for node in stage.body if node.op in ("lt", "le", "eq", "ne")]
    edges = [(edge, *split_linear(edge.margin, along)) for edge in map(_edge, comparisons) if edge]
    return [edge for edge, slope, rest in edges if isinstance(slope, int) and along not in axes_of(rest)]


def interior(stage: Stage, edges: list[Edge]) -> Stage:
    """The stage where it is clear of these edges."""
    usual = {edge.comparison: edge.usual for edge in edges}
    return stage.map(lambda root: rewrite(root, lambda node: usual.get(node) or simplify_node(node)))
