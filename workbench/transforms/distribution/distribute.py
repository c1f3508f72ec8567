"""Mapping one node onto a grid of ranks, and choosing how a collective runs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from workbench.analysis.sharding import splittable_axes
from workbench.errors import InputError, NotApplicable
from workbench.ir import Node
from workbench.ir.placement import Algorithm, Grid, as_grid, grid_text
from workbench.ops.communication import Collective, Split
from workbench.transforms.base import Draft, Keeps, Transform
from workbench.transforms.distribution.connecting import grid_of
from workbench.transforms.distribution.plan import Plan, Splits, check_grid, check_splits


@dataclass(frozen=True)
class Distribute(Transform):
    """Share a node's axes among a grid of ranks: for each axis of the grid, a name, a `Split`, or None to replicate.

    A parallel axis leaves the result in blocks, and a reduction axis leaves it partial. With `propagate`, the nodes
    around follow wherever that lets values stay where they are. The communication that remains appears as nodes.
    """

    node: str
    axes: tuple[str | Split | None, ...]
    grid: Grid
    propagate: bool = True

    keeps = Keeps.ROUNDING
    suggested = False
    plain_text = ("axes",)

    def __post_init__(self) -> None:
        object.__setattr__(self, "grid", as_grid(self.grid))
        object.__setattr__(self, "axes", tuple(self.axes) if isinstance(self.axes, tuple | list) else (self.axes,))

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        grid = grid_of(graph) or (2,)
        return [cls(node.name, (name, *[None] * (len(grid) - 1)), grid) for name in splittable_axes(node.kernel)]

    @property
    def splits(self) -> Splits:
        return tuple(axis if axis is None or isinstance(axis, Split) else Split(str(axis)) for axis in self.axes)

    def describe(self, graph: Draft) -> str:
        axes = ", ".join(split.axis if split else "nothing" for split in self.splits)
        return f"Distribute: {axes} of {graph[self.node].label} at {self.node} over {grid_text(self.grid)}"

    def check(self, graph: Draft) -> None:
        node = graph.computed(self.node)
        check_grid(graph, self.grid)
        if len(self.axes) != len(self.grid):
            raise NotApplicable(f"the grid {self.grid} needs {len(self.grid)} axes (None replicates), not {self.axes}")
        try:
            check_splits(graph, node, self.grid, self.splits)
        except NotApplicable as refusal:
            raise NotApplicable(f"{self.node}: {refusal}") from None

    def rewrite(self, graph: Draft) -> None:
        plan = Plan(graph, self.grid)
        plan.assign(node := graph[self.node], self.splits)
        for along in range(len(self.grid) if self.propagate else 0):
            plan.spread_forward(along, [node])
            plan.spread_backward(along, [node])
        plan.commit()


@dataclass(frozen=True)
class LowerCollective(Transform):
    """Run a collective node, or all of them, by a schedule of point-to-point messages or by the library's own."""

    algorithm: Algorithm | str
    node: str | None = None

    keeps = Keeps.ROUNDING
    suggested = False
    plain_text = ("algorithm",)

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        if not isinstance(node.op, Collective):
            return []
        kinds = ("native", "ring", "two-way ring", "line", "grid ring", "mesh", "torus")
        return [cls(kind, node.name) for kind in kinds if kind != node.op.algorithm.kind]

    def describe(self, graph: Draft) -> str:
        return f"Lower {self.node or 'every collective'}: {Algorithm.of(self.algorithm).title}"

    def _lowered(self, graph: Draft) -> dict[str, Collective]:
        nodes = graph.nodes.values() if self.node is None else [graph[self.node]]
        algorithm = Algorithm.of(self.algorithm)
        return {n.name: replace(n.op, algorithm=algorithm) for n in nodes if isinstance(n.op, Collective)}

    def check(self, graph: Draft) -> None:
        try:
            shapes = [op.algorithm.shape_for(op.grid[op.along]) for op in self._lowered(graph).values()]
        except InputError as error:
            raise NotApplicable(str(error)) from None
        if not shapes:
            where = f"{self.node} is no" if self.node else "this version has no"
            raise NotApplicable(f"{where} all-gather, reduce-scatter or all-reduce")

    def rewrite(self, graph: Draft) -> None:
        if grid := grid_of(graph):
            Plan(graph, grid).commit()  # other steps may have called for more collectives since
        for name, op in self._lowered(graph).items():
            graph.update(graph[name], op=op)
