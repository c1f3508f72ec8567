"""Laying out a product's wide operand in the order in which the micro-kernel reads it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from workbench.analysis.addressing import address, stride
from workbench.analysis.machine import Gpu, lanes_for
from workbench.analysis.products import Product, products
from workbench.errors import NotApplicable
from workbench.ir import Layout, Node, Scalar
from workbench.ir.integers import evaluate, product
from workbench.ops import Copy
from workbench.transforms.base import AtNode, Draft, Keeps, Transform

_ROWS_THAT_REPAY_A_COPY = 32
_COLUMNS_THAT_REPAY_A_TRANSPOSE, _FAR_BYTES = 256, 256


def operand_value(node: Node, factor: Scalar) -> str | None:
    """The value that a factor reads, if it is a plain read of an input."""
    inputs = node.kernel.inputs
    return node.inputs[inputs.index(factor.data)] if factor.op == "load" and factor.data in inputs else None


def column_side(graph: Draft, node: Node, found: Product) -> int:
    """Which factor the vectors run along: a packed one, else a weight, else the second."""

    # An output stays row-major, so the vectors will run along its last dimension, whichever factor is packed.
    index = found.stage.stores[0].index
    fixed = index[-1].axes if index and node.outputs[0] in graph.outputs else frozenset()

    def preference(side: int) -> tuple[bool, ...]:
        value = operand_value(node, found.factors[side])
        packed = value is not None and graph.values[value].layout.block is not None
        is_weight = value in graph.constants or value in graph.defaults
        return packed, bool(found.free_axes[side]), is_weight, not fixed.isdisjoint(found.own_axes(side)), side == 1

    return max((0, 1), key=preference)


def sole_product(graph: Draft, node: Node) -> tuple[Product, int]:
    """With its `column_side`."""
    if len(products(node.kernel)) != 1 or len(node.kernel.stages) > 1:
        raise NotApplicable(f"{node.name} is not one product or convolution")
    (found,) = products(node.kernel)
    return found, column_side(graph, node, found)


def _summed_dimensions(found: Product, load: Scalar) -> list[int]:
    """In the order of the sum's loops."""
    depths = {d: [*map(found.summed.index, p.axes & {*found.summed})] for d, p in enumerate(load.index)}
    return sorted((d for d in depths if depths[d]), key=lambda d: max(depths[d]))


def steps_far(graph: Draft, value: str, found: Product, load: Scalar) -> bool:
    """Whether each step of the sum leaves the cache lines of the one before well behind."""
    step = stride(address(load.data, graph.values[value].layout, load.index), found.summed[-1])
    return step is not None and evaluate(step, graph.sizes) * load.dtype.itemsize >= _FAR_BYTES


def read_instead(graph: Draft, value: str, layout: Layout, readers: list[Node]) -> None:
    """Give these readers a twin of `value` in another layout: a second constant, or the result of a copy."""
    twin = graph.fresh_value(f"{value}/{'packed' if layout.block else 'reordered'}")
    if value in graph.constants:
        graph.add_constant(twin, graph.constants[value], layout)
    else:
        label = "pack" if layout.block else "reorder"
        graph.add(Copy(), [value], [twin], name=f"{readers[0].name}/{label}", label=label, origins=readers[0].origins)
        graph.set_layout(twin, layout)
    graph.redirect(value, twin, readers)


@dataclass(frozen=True)
class PackWeights(Transform):
    """Cut the weights of a product or convolution into panels, `width` columns each, that are read front to back.

    Constants are packed at compile time, parameters when they change, and any other operand by a copy on each run.
    """

    node: str
    width: int = 64

    keeps = Keeps.ROUNDING
    benefit = "the rows of the weights lie far apart in memory"

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        try:
            found, side, value, layout = cls(node.name).parts(graph)
        except NotApplicable:
            return []
        if isinstance(graph.machine, Gpu):  # tiles are filled a column at a time
            across = found.summed[-1] not in found.factors[side].index[-1].axes
            return [cls(node.name, 1)] if across and found.own_axes(side) and value in graph.constants else []
        lanes = lanes_for(node.kernel, graph.machine.vector_bytes)
        columns = evaluate(graph.type(value).shape[(layout.block or (0,))[0]], graph.sizes)
        rows = evaluate(product(axis.extent for axis in found.own_axes(1 - side)), graph.sizes)
        packed_once = value in graph.constants or value in graph.defaults
        if 2 * columns < lanes or (not packed_once and rows < _ROWS_THAT_REPAY_A_COPY):
            return []
        return [cls(node.name, lanes * min(graph.machine.block_vectors, -(-columns // lanes)))]

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return cls.propose(graph, node) or [cls(node.name)]

    def reach(self, graph: Draft) -> list[Node]:
        return self.named_nodes(graph)

    def parts(self, graph: Draft) -> tuple[Product, int, str, Layout]:
        node = graph[self.node]
        found, side = sole_product(graph, node)
        load, value = found.factors[side], operand_value(node, found.factors[side])
        if value is None:
            raise NotApplicable(f"{node.name} computes its second factor, so there is no operand to pack")
        if graph.values[value].layout.block:
            raise NotApplicable(f"{value!r} is packed already")
        summed = _summed_dimensions(found, load)
        free = [d for d in range(load.data.rank) if d not in summed]
        columns = [d for d in free if load.index[d].axes & (found.own_axes(side) or found.free_axes[side])]
        if not columns or any(position.integer is None for position in load.index):
            raise NotApplicable(f"{value!r} has no dimension that runs along the columns of {node.name}")
        order = (*(d for d in free if d != columns[-1]), columns[-1], *summed)
        return found, side, value, Layout(order, (columns[-1], self.width))

    def check(self, graph: Draft) -> None:
        if not isinstance(self.width, int) or not 1 <= self.width <= 4096:
            raise NotApplicable(f"a panel's width must be a whole number from 1 to 4096, not {self.width!r}")
        self.parts(graph)

    def rewrite(self, graph: Draft) -> None:
        _, _, value, layout = self.parts(graph)
        copied = (source := graph.producer(value)) is not None and source.kernel.is_view and not graph.is_exposed(value)
        if (value in graph.constants or copied) and graph.sole_reader(value):
            graph.set_layout(value, layout)
        else:
            read_instead(graph, value, layout, [graph[self.node]])


@dataclass(frozen=True)
class PackRows(AtNode):
    """Transpose a product's narrow operand, as `x` in `x.T @ y`, so that each of its rows is read front to back."""

    keeps = Keeps.ROUNDING
    benefit = "each step of the sum reads another cache line of the narrow operand"

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        if isinstance(graph.machine, Gpu):
            return []
        try:
            found, side, value, _ = cls(node.name).parts(graph)
        except NotApplicable:
            return []
        far = steps_far(graph, value, found, found.factors[1 - side])
        columns = evaluate(product(axis.extent for axis in found.own_axes(side)), graph.sizes)
        return [cls(node.name)] if far and columns >= _COLUMNS_THAT_REPAY_A_TRANSPOSE else []

    def parts(self, graph: Draft) -> tuple[Product, int, str, Layout]:
        node = graph[self.node]
        found, side = sole_product(graph, node)
        load, value = found.factors[1 - side], operand_value(node, found.factors[1 - side])
        elsewhere = [each for each in found.stage.loads if each is not load and operand_value(node, each) == value]
        if value is None or not found.own_axes(1 - side) or elsewhere:
            raise NotApplicable(f"{node.name} has no operand that only its rows read")
        if any(len(position.axes) > 1 and not position.axes.isdisjoint(found.summed) for position in load.index):
            raise NotApplicable(f"{node.name} slides over {value!r}, as a convolution does")
        summed = _summed_dimensions(found, load)
        layout = Layout((*(d for d in range(load.data.rank) if d not in summed), *summed))
        if layout == graph.values[value].layout:
            raise NotApplicable(f"the rows of {value!r} lie front to back already")
        return found, side, value, layout

    def check(self, graph: Draft) -> None:
        self.parts(graph)

    def rewrite(self, graph: Draft) -> None:
        _, _, value, layout = self.parts(graph)
        read_instead(graph, value, layout, [graph[self.node]])
