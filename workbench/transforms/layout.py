"""Choosing the order of dimensions in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from workbench.analysis.planner import plan, schedule_cycles
from workbench.analysis.products import products, read_count
from workbench.errors import NotApplicable
from workbench.ir import ROW_MAJOR, Axis, Buffer, Layout, Node, Scalar
from workbench.ir.integers import evaluate
from workbench.ir.scalar import loads
from workbench.transforms.base import Draft, Keeps, Transform, helps_a_body, rewrite_bodies
from workbench.transforms.packing import column_side, operand_value, read_instead, steps_far

_COORDINATES = (2, 3, 4)
_REPAYING_READS = 256


@dataclass(frozen=True)
class ChangeLayout(Transform):
    """Store a value with its dimensions in another order, slowest first. An input of the graph gets a copy.

    With `block=(dimension, width)`, that dimension is cut into blocks, and the place within one varies fastest.
    """

    value: str
    order: tuple[int, ...]
    block: tuple[int, int] | None = None

    keeps = Keeps.ROUNDING

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        """Points whose few coordinates lie together, and which are read very often, do better as one array for each."""
        kernel, layouts = node.kernel, graph.layouts(node)
        for place, (value, buffer) in enumerate(zip(node.inputs, kernel.inputs, strict=True)):
            if (
                buffer.rank != 2
                or buffer.shape[1] not in _COORDINATES
                or kernel.schedule
                or layouts[place] != ROW_MAJOR
            ):
                continue
            if read_count(kernel, {buffer}, graph.sizes) > _REPAYING_READS * evaluate(buffer.type.size, graph.sizes):
                step = cls(value, (1, 0))
                before, after = (
                    schedule_cycles(kernel, each, plan(kernel, each, graph.setting), graph.setting)
                    for each in (layouts, (*layouts[:place], step.layout, *layouts[place + 1 :]))
                )
                if after < before:
                    return [step]
        return []

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        ranks = {value: graph.type(value).rank for value in node.outputs}
        return [cls(value, (*range(d), *range(d + 1, rank), d)) for value, rank in ranks.items() for d in range(rank)]

    @property
    def layout(self) -> Layout:
        return Layout(self.order, self.block and (self.block[0], self.block[1]))

    def describe(self, graph: Draft) -> str:
        return f"{self.title()}: {self.value} to {self.layout}"

    def check(self, graph: Draft) -> None:
        rank = graph.tensor(self.value).rank
        if self.block and not (
            len(self.block) == 2 and self.block[0] in range(rank) and self.block[1] in range(1, 4097)
        ):
            raise NotApplicable(f"{self.block} is not a dimension of {self.value!r} and a width from 1 to 4096")
        if sorted(self.order) != list(range(rank)):
            raise NotApplicable(f"{self.order} is not an order of the dimensions of {graph.type(self.value)}")
        if graph.is_exposed(self.value) or not graph.readers(self.value):
            raise NotApplicable(f"{self.value!r} is unused, or leaves the compiled kernels, so it stays row-major")
        if graph.values[self.value].layout == self.layout:
            raise NotApplicable(f"{self.value!r} has that layout already")

    def rewrite(self, graph: Draft) -> None:
        if self.value in graph.inputs:
            read_instead(graph, self.value, self.layout, graph.readers(self.value))
        else:
            graph.set_layout(self.value, self.layout)


def _sorted_layout(buffer: Buffer, index: Sequence[Scalar], speed: Callable[[frozenset[Axis]], int]) -> Layout:
    """The layout that puts the dimensions whose axes have the highest `speed` last."""
    real = [d for d, extent in enumerate(buffer.shape) if extent != 1]
    moved = iter(sorted(real, key=lambda d: speed(index[d].axes)))
    return Layout(tuple(next(moved) if d in real else d for d in range(buffer.rank)))


def _results(node: Node) -> Iterator[tuple[str, Buffer, tuple[Scalar, ...]]]:
    names = dict(zip(node.kernel.outputs, node.outputs, strict=True))
    stores = (store for stage in node.kernel.stages for store in stage.stores if store.buffer in names)
    return ((names[store.buffer], store.buffer, store.index) for store in stores)


def _wanted_by_products(graph: Draft, node: Node) -> tuple[dict[str, Layout], dict[str, Layout]]:
    """The layouts that a node would like to write, and to read."""
    found = products(node.kernel)
    if not found:
        return {}, {}
    if len(node.kernel.stages) > 1:
        # As in attention, the lanes run along the queries, and so should a mask that is added to the scores.
        lanes = found[0].own_axes(0)
        masks = [each for each in found[0].stage.loads if each not in loads(*found[0].factors) and lanes & each.axes]
        reads = {
            operand_value(node, each): _sorted_layout(each.data, each.index, lambda a: bool(a & lanes))
            for each in masks
        }
        return {}, {value: layout for value, layout in reads.items() if value and value not in graph.inputs}
    side = column_side(graph, node, found[0])
    columns, rows = found[0].own_axes(side) or found[0].free_axes[side], found[0].own_axes(1 - side)
    writes = {
        value: _sorted_layout(buffer, index, lambda a: bool(a & columns)) for value, buffer, index in _results(node)
    }
    narrow = found[0].factors[1 - side]
    if not rows or (value := operand_value(node, narrow)) is None:
        return writes, {}
    if value in graph.inputs and len(found[0].summed) == 1 and not steps_far(graph, value, found[0], narrow):
        return writes, {}  # it would take a copy
    batch = found[0].free_axes[side] - columns
    return writes, {value: _sorted_layout(narrow.data, narrow.index, lambda a: a.isdisjoint(rows | batch))}


def _inherited(graph: Draft, node: Node, layouts: dict[str, Layout]) -> dict[str, Layout]:
    """Results in the order of the operand that has been reordered and has the most dimensions."""
    reordered = [
        (load, layouts[value])
        for load in node.kernel.body
        if (value := operand_value(node, load)) and layouts.get(value, ROW_MAJOR).order
    ]
    if not reordered:
        return {}
    load, layout = max(reordered, key=lambda each: len(each[0].axes))
    speeds = {axis: place for place, d in enumerate(layout.order) for axis in load.index[d].axes}
    return {
        value: _sorted_layout(buffer, index, lambda axes: max((speeds.get(axis, -1) for axis in axes), default=-1))
        for value, buffer, index in _results(node)
    }


@dataclass(frozen=True)
class PropagateLayouts(Transform):
    """Give each product contiguous columns, as in channels-last, and carry that order through the nodes around it."""

    keeps = Keeps.ROUNDING
    benefit = "products read and write across the grain of memory"

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls()] if node.name == next(iter(graph.nodes)) else []

    def changes(self, graph: Draft) -> dict[str, Layout]:
        nodes = graph.ordered()
        wanted = [_wanted_by_products(graph, node) for node in nodes]
        layouts = {value: layout for _, reads in reversed(wanted) for value, layout in reads.items()}
        layouts |= {value: layout for writes, _ in wanted for value, layout in writes.items()}
        for node in nodes:
            for value, layout in _inherited(graph, node, layouts).items():
                layouts.setdefault(value, layout)
        return {
            value: layout
            for value, layout in layouts.items()
            if layout != ROW_MAJOR == graph.values[value].layout
            and graph.readers(value)
            and not graph.is_exposed(value)
        }

    def check(self, graph: Draft) -> None:
        if not self.changes(graph) and not helps_a_body(self, graph):
            raise NotApplicable("every product already finds its operands in the order it wants")

    def rewrite(self, graph: Draft) -> None:
        rewrite_bodies(self, graph)
        for value, layout in self.changes(graph).items():
            ChangeLayout(value, layout.order).rewrite(graph)
