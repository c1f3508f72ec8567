"""Exact dot-product instructions for products of small integers, as in quantised models."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from workbench.analysis.products import products
from workbench.errors import NotApplicable
from workbench.ir import Buffer, Derived, Kernel, Node, Scalar
from workbench.ir.primitives import DOTS
from workbench.ir.types import INT32, is_integer, number_info
from workbench.transforms.base import AtNode, Draft
from workbench.transforms.cleanup import fold
from workbench.transforms.encodings import EXACT_ENCODINGS
from workbench.transforms.packing import PackWeights
from workbench.transforms.precision import Lowering, check_operands, in_dot_order

type Interval = tuple[int, int]


def _interval(value: Scalar) -> Interval:
    """Bounds on an integer expression, from the types that it was widened from."""
    info = number_info(value.dtype)
    low, high = whole = int(info.min), int(info.max)
    if value.op == "const":
        low = high = int(value.constant)
    elif value.op == "cast" and is_integer(value.args[0].dtype):
        low, high = _interval(value.args[0])
    elif value.op in ("add", "sub"):
        (a, b), (c, d) = map(_interval, value.args)
        low, high = (a + c, b + d) if value.op == "add" else (a - d, b - c)
    return (low, high) if whole[0] <= low and high <= whole[1] else whole


def _stored(kernel: Kernel, buffer: Buffer) -> Scalar:
    """What a map writes to one of its outputs. Of any other kernel, only the type is known."""
    values = {each.buffer: each.value for each in kernel.stages[0].stores} if kernel.is_map else {}
    return values.get(buffer) or Buffer(buffer.name, buffer.dtype, ())[()]


def _operand_interval(graph: Draft, value: str) -> Interval:
    constant, producer = graph.constants.get(value), graph.producer(value)
    if isinstance(constant, Derived):
        return _interval(_stored(constant.kernel, constant.kernel.outputs[constant.output]))
    if producer is not None:
        return _interval(_stored(producer.kernel, producer.kernel.outputs[producer.outputs.index(value)]))
    return _interval(Buffer(value, INT32, ())[()])


@dataclass(frozen=True)
class NarrowIntegers(AtNode):
    """Run an int32 product whose operands were widened from 8 or 16 bits on dot-product instructions. It is exact."""

    benefit = "one instruction does two or four multiply-adds"

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls(node.name)] if any(each.factors[0].dtype == INT32 for each in products(node.kernel)) else []

    def encoding(self, graph: Draft) -> str:
        node = graph.computed(self.node)
        found = products(node.kernel)
        plain = all(f.op == "load" and f.dtype == INT32 for each in found for f in each.factors)
        if len(found) != 1 or not node.kernel.is_map or not plain or any(part.op in DOTS for part in node.kernel.body):
            raise NotApplicable(f"{node.name} is not one product of two int32 operands")
        values = dict(zip(node.kernel.inputs, node.inputs, strict=True))
        intervals = [_operand_interval(graph, values[load.data]) for load in in_dot_order(graph, values, found[0])]
        for name, encoding in EXACT_ENCODINGS.items():
            dot = DOTS[encoding.dot]
            limits = map(number_info, (dot.left, dot.right))
            fits = all(
                limit.min <= low and high <= limit.max for limit, (low, high) in zip(limits, intervals, strict=True)
            )
            if fits and encoding.dot in dict(graph.machine.dots):
                return name
        raise NotApplicable(f"the operands of {node.name} may not fit any dot product that {graph.machine.name} has")

    def check(self, graph: Draft) -> None:
        self.encoding(graph)
        check_operands(graph, graph[self.node])

    def rewrite(self, graph: Draft) -> None:
        name = self.encoding(graph)
        # Widened weights were too large to fold, but they are about to become narrow again.
        for source in filter(None, map(graph.producer, dict.fromkeys(graph[self.node].inputs))):
            if not source.kernel.is_opaque and not source.kernel.symbols and set(source.inputs) <= set(graph.constants):
                fold(graph, source)
        for packing in PackWeights.propose(graph, graph[self.node]):
            packing.rewrite(graph)
        Lowering(graph, graph[self.node], name, EXACT_ENCODINGS[name]).replace_node()
