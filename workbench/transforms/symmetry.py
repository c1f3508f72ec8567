"""Products of a matrix with its own transpose."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from workbench.analysis.products import Product, products
from workbench.errors import NotApplicable
from workbench.ir import Axis, Int, Node, Scalar
from workbench.ir.integers import ceil_div, evaluate, product
from workbench.ir.kernel import unused_names
from workbench.ir.scalar import as_scalar, guarded, inside, reduce, select
from workbench.ir.simplify import simplify, substitute
from workbench.transforms.base import AtNode, Draft, Keeps
from workbench.transforms.surgery import Operation, with_replaced

_BLOCK = 64
_LEAST_DEPTH, _WORTH_THE_COPIES = 256, 0.75


@dataclass(frozen=True)
class MirrorProduct(AtNode):
    """Compute about half of a symmetric product, such as `x.T @ x`, and mirror the rest.

    Each row of blocks takes those from the diagonal to halfway round, so that all rows are equally long.
    """

    keeps = Keeps.ROUNDING

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        try:
            found, row, _ = cls(node.name).parts(graph)
        except NotApplicable:
            return []
        depth = evaluate(product(axis.extent for axis in found.summed), graph.sizes)
        rows = evaluate(row.extent, graph.sizes)
        blocks = -(-rows // _BLOCK)
        computed = blocks * (blocks // 2 + 1) * _BLOCK**2
        return [cls(node.name)] if depth >= _LEAST_DEPTH and computed < _WORTH_THE_COPIES * rows**2 else []

    def parts(self, graph: Draft) -> tuple[Product, Axis, Axis]:
        node = graph.computed(self.node)
        for found in products(node.kernel) if node.kernel.is_map and len(node.kernel.stages[0].reductions) == 1 else ():
            # Opened, two operands that are one value are one buffer.
            term = Operation(graph, node).part.stages[0].reductions[0].args[0]
            if len(found.own_axes(0)) == len(found.own_axes(1)) == 1 and term.op == "mul":
                (row,), (column,), (left, right) = found.own_axes(0), found.own_axes(1), term.args
                in_scope = found.free_axes[0].union([column]).issubset(node.kernel.axes)
                if in_scope and row.extent == column.extent and substitute(left, {row: column}) is right:
                    return found, row, column
        raise NotApplicable(f"{self.node} is not one product of a matrix with its own transpose")

    def check(self, graph: Draft) -> None:
        _, row, _ = self.parts(graph)
        if evaluate(row.extent, graph.sizes) <= 2 * _BLOCK:
            raise NotApplicable(f"{self.node} has too few rows for any block of {_BLOCK} to be spared")

    def rewrite(self, graph: Draft) -> None:
        (found, row, column), operation = self.parts(graph), Operation(graph, graph[self.node])
        part, (whole,) = operation.part, operation.part.stages
        (total,) = whole.reductions
        batch = [axis for axis in part.axes if axis in total.axes - {row, column}]
        count, names = ceil_div(row.extent, _BLOCK), unused_names("b", {a.name for a in operation.node.kernel.all_axes})
        block, away, down, across = (Axis(next(names), n) for n in (count, count // 2 + 1, _BLOCK, _BLOCK))
        graph.remove(operation.node)

        position = _BLOCK * block + down
        element = guarded(substitute(total.args[0].args[0], {row: position}), simplify(inside(position, row.extent)))
        blocks = operation.outline(element, [*batch, block, *found.summed, down], "blocks")
        left, right = (
            blocks[[*batch, b, *found.summed, at]] for b, at in ((block, down), ((block + away) % count, across))
        )
        half = operation.outline(reduce("add", found.summed, left * right), [*batch, block, away, down, across], "half")

        def computed(first: Int, second: Int) -> tuple[Scalar, Scalar]:
            distance = (second // _BLOCK - first // _BLOCK) % count
            near = as_scalar(distance) < as_scalar(away.extent)
            return near, half.load([*batch, first // _BLOCK, distance, first % _BLOCK, second % _BLOCK], near)

        mirrored = select(*computed(row, column), computed(column, row)[1])
        graph.update(operation.add(part.axes, [with_replaced(whole, {total: mirrored})], part.outputs), label="mirror")
