"""From loops back up to a library operator."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from workbench.analysis.products import products
from workbench.errors import NotApplicable
from workbench.ir import Axis, Kernel, Node, Scalar, Stage
from workbench.ir.scalar import TRUE
from workbench.ir.types import BOOL
from workbench.ops import Einsum, Reduce, Tensor
from workbench.transforms.base import AtNode, Draft, Keeps
from workbench.transforms.fusion import join, paired, reduces
from workbench.transforms.joining import inline
from workbench.transforms.surgery import Operation, with_replaced

_MOST_FACTORS = 8


def _factors(body: Scalar) -> list[Scalar]:
    factors, place = [body], 0
    while place < len(factors) < _MOST_FACTORS:
        if factors[place].op == "mul":
            factors[place : place + 1] = factors[place].args
        else:
            place += 1
    return factors


def _sum_of_products(stage: Stage) -> Scalar | None:
    for node in stage.outermost_reductions:
        varying = [factor for factor in _factors(node.args[0]) if factor.axes]
        sums = node.data[0] == "add" and node.dtype != BOOL and node.args[0].axes.issuperset(node.data[1])
        if sums and len(varying) > 1:
            return node
    return None


def _plain_axes(factor: Scalar) -> list[Axis] | None:
    """The axis along each dimension that is not 1, if the factor reads all of an operand as it stands."""
    if factor.op != "load" or factor.guard is not TRUE:
        return None
    places = [(position.integer, n) for position, n in zip(factor.index, factor.data.shape, strict=True)]
    axes = [place for place, extent in places if isinstance(place, Axis) and place.extent == extent]
    return axes if len(axes) + places.count((0, 1)) == len(places) else None


@dataclass(frozen=True)
class LiftEinsum(AtNode):
    """Turn a sum of products, in one map or as a multiplication and then a sum, into an einsum node.

    That gives it the register-tiled contraction, lets `ReorderEinsum` regroup it, and lets ONNX hold it.
    Whatever the map computes before and after the sum becomes nodes of their own.
    """

    keeps = Keeps.ROUNDING

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        """Where the sum is not a contraction yet, though some factor is read again for different results."""
        if not isinstance(node.op, Reduce | Kernel) or products(node.kernel) or not cls(node.name).applies(graph):
            return []
        found = cls(node.name).parts(graph)[1]
        return [cls(node.name)] if len({each.axes for each in _factors(found.args[0]) if each.axes}) > 1 else []

    def parts(self, graph: Draft) -> tuple[Node | None, Scalar]:
        """The map before the node that does the multiplication, if the node does not; and the sum."""
        node = graph.computed(self.node)
        if isinstance(node.op, Einsum):
            raise NotApplicable(f"{node.name} is an einsum already")
        if node.kernel.is_map and node.kernel.stages[0].reductions:
            if found := _sum_of_products(node.kernel.stages[0]):
                return None, found
            for producer in filter(None, map(graph.producer, node.inputs)):
                private = all(graph.sole_reader(value) is node for value in producer.outputs)
                if not private or not producer.kernel.is_map or reduces(producer.kernel):
                    continue
                if found := _sum_of_products(inline(paired(graph, producer, node)[0]).kernel.stages[0]):
                    return producer, found
        raise NotApplicable(f"{node.name} is not a map that sums products")

    def check(self, graph: Draft) -> None:
        self.parts(graph)

    def rewrite(self, graph: Draft) -> None:
        if producer := self.parts(graph)[0]:
            join(graph, producer, graph[self.node], by_stages=False)
        operation = Operation(graph, node := graph[self.node])
        part, (stage,) = operation.part, operation.part.stages
        found = _sum_of_products(stage)
        assert found is not None
        order = [*(axis for axis in stage.stores[0].dense_axes or () if axis), *found.data[1]]
        free = [axis for axis in order if axis in found.axes]
        factors = _factors(found.args[0])
        graph.remove(node)
        with graph.standing_for([node]):
            operands = [self.operand(operation, factor, order) for factor in factors if factor.axes]
            einsum = Einsum.lettered([axes for axes, _ in operands], free)
            product = Tensor.of(graph, einsum, *(tensor for _, tensor in operands))
        read = value = operation.buffer(product.name)[free]
        for factor in factors:
            value = value if factor.axes else value * factor
        rest = with_replaced(stage, {found: value})
        if [(store.index, store.value) for store in rest.stores] == [(read.index, read)]:
            graph.rename(product.name, node.outputs[0])
        else:
            operation.add(part.axes, [rest], part.outputs, "epilogue")

    @staticmethod
    def operand(operation: Operation, factor: Scalar, order: list[Axis]) -> tuple[list[Axis], Tensor]:
        if (axes := _plain_axes(factor)) is not None:
            return axes, operation.tensor(factor.data).reshape(axis.extent for axis in axes)
        axes = [axis for axis in order if axis in factor.axes]
        return axes, operation.tensor(operation.outline(factor, axes, "factor"))
