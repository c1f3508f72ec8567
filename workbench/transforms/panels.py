"""Packing a product's operand inside the product, when the operand changes from run to run."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from workbench.analysis.machine import lanes_for
from workbench.analysis.products import Product, products
from workbench.errors import NotApplicable
from workbench.ir import Axis, Buffer, Kernel, Node, Stage
from workbench.ir.integers import evaluate, product
from workbench.ir.kernel import store, unused_names
from workbench.ir.scalar import TRUE, rewrite
from workbench.ops.views import Copy, unflatten
from workbench.transforms.base import AtNode, Draft, Keeps
from workbench.transforms.packing import column_side, operand_value

_ROWS_THAT_HIDE_THE_COPY = 128
_PANELS_A_CORE = 4  # fewer would leave cores idle at the end


def _packed_from(graph: Draft, value: str | None) -> str | None:
    """The original, if this value is a copy that is packed on each run for one reader."""
    if value is None or not graph.values[value].layout.block or not graph.sole_reader(value):
        return None
    node = graph.producer(value)
    return node.inputs[0] if node and isinstance(node.op, Copy) else None


@dataclass(frozen=True)
class PackInKernel(AtNode):
    """Let each task of a product copy its own panel of columns into cache, and run every row against it.

    A trained weight is then read once, where a separate packing step would also write it and read it back.
    """

    keeps = Keeps.ROUNDING
    benefit = "an operand is packed into memory on each run"

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        if not products(node.kernel) or not cls(node.name).applies(graph):
            return []
        found, side = cls(node.name).parts(graph)
        columns, rows = found.factors[side], found.factors[1 - side]
        values = [operand_value(node, factor) for factor in (columns, rows)]
        if not (values[0] and values[1] and _packed_from(graph, values[0])) or rows.guard is not TRUE:
            return []
        if values[0] == values[1]:  # as in `x.T @ x`: the packed copy serves the rows too
            return []

        def count(axes: Iterable[Axis]) -> int:
            return evaluate(product(axis.extent for axis in axes), graph.sizes)

        width = lanes_for(node.kernel, graph.machine.vector_bytes) * graph.machine.block_vectors
        # The rows are read once for each panel, which is cheap only if they stream.
        fastest = graph.values[values[1]].layout.dimensions(rows.data.rank)[-1]
        streams = not rows.index[fastest].axes.isdisjoint(found.summed)
        # The epilogue walks down its operands' columns, and waits for each row that is not in cache.
        further = sum(evaluate(load.data.type.nbytes, graph.sizes) for load in {*found.stage.loads} - {*found.factors})
        worthwhile = (
            streams
            and further <= graph.machine.shared_cache_bytes // 4
            and count(found.own_axes(1 - side)) >= _ROWS_THAT_HIDE_THE_COPY
            and count(found.own_axes(side)) >= width
            and count(found.free_axes[side]) >= width * _PANELS_A_CORE * graph.machine.cores
            and count(found.summed) * width * columns.dtype.itemsize <= graph.machine.core_cache_bytes
        )
        return [cls(node.name)] if worthwhile else []

    def parts(self, graph: Draft) -> tuple[Product, int]:
        node = graph.computed(self.node)
        if len(products(node.kernel)) != 1 or not node.kernel.is_map:
            raise NotApplicable(f"{node.name} is not one product or convolution")
        (found,) = products(node.kernel)
        side = column_side(graph, node, found)
        if not found.free_axes[side] <= set(node.kernel.axes) or not found.own_axes(1 - side):
            raise NotApplicable(f"{node.name} has no rows that could share a panel")
        return found, side

    def check(self, graph: Draft) -> None:
        self.parts(graph)

    def rewrite(self, graph: Draft) -> None:
        node, (found, side) = graph[self.node], self.parts(graph)
        kernel, factor = node.kernel, found.factors[side]
        depth = tuple(axis for axis in found.summed if axis in factor.axes)
        panel = Buffer("panel", factor.dtype, tuple(axis.extent for axis in depth))
        inner = [axis for axis in kernel.axes if axis not in factor.axes]
        extents = tuple(axis.extent for axis in inner)
        # One long loop over the rows leaves one partial register block, where several short ones would leave many.
        row = Axis(next(unused_names("row", {axis.name for axis in kernel.all_axes})), product(extents))
        body = kernel.stages[0].map(lambda root: rewrite(root, lambda part: panel[depth] if part is factor else part))
        body = body.substitute(dict(zip(inner, unflatten(row, extents), strict=True)))
        stages = (Stage(depth, (store(panel, depth, factor),)), Stage((row,), body.stores))
        outer = tuple(axis for axis in kernel.axes if axis in factor.axes)
        packed = operand_value(node, factor)
        inputs = [(value == packed and _packed_from(graph, value)) or value for value in node.inputs]
        graph.replace(node, Kernel(kernel.inputs, kernel.outputs, outer, stages), inputs, label=node.label)
