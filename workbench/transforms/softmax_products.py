"""Less work between the two products of an attention, and less distance between its keys."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from workbench.analysis.machine import LINE_BYTES, lanes_for
from workbench.analysis.products import products
from workbench.errors import NotApplicable
from workbench.ir import ROW_MAJOR, Axis, Kernel, Layout, Node, Scalar
from workbench.ir.integers import evaluate, split_linear
from workbench.ir.scalar import apply, const, loads, reduce, rewrite, select
from workbench.ir.simplify import simplify
from workbench.transforms.base import AtNode, Draft, Keeps
from workbench.transforms.packing import operand_value
from workbench.transforms.surgery import Part, with_replaced, without_dead_stores


def stored_in(kernel: Kernel | Part, load: Scalar) -> Scalar:
    """The formula behind a read of a local that was written once, at that very index. Otherwise the read itself."""
    stores = [each for stage in kernel.stages for each in stage.stores if each.buffer == load.data]
    return stores[0].value if load.op == "load" and len(stores) == 1 and stores[0].index == load.index else load


def _is_softmax(kernel: Kernel, weight: Scalar, inverse_sum: Scalar, summed: tuple[Axis, ...]) -> bool:
    power = stored_in(kernel, weight)
    if power.op != "exp" or power.args[0].op != "sub":
        return False
    score, peak = power.args[0].args
    sums_to_one = stored_in(kernel, inverse_sum) is 1.0 / reduce("add", summed, weight)
    return sums_to_one and stored_in(kernel, peak) is reduce("max", summed, score)


def _empties_rows(kernel: Kernel, formula: Scalar, share: Scalar, summed: tuple[Axis, ...]) -> bool:
    """Whether inputs pick whole rows of shares to be 0, and nothing else needs the weights of those rows."""
    if formula.op != "select" or formula.args[1] is not const(0, share.dtype):
        return False
    picked, parts = formula.args[0], {load.data for load in share.args}
    readers = [stage for stage in kernel.stages if any(load.data in parts for load in stage.loads)]
    by_inputs = all(load.data in kernel.inputs for load in loads(picked))
    return by_inputs and picked.axes.isdisjoint(summed) and [len(stage.stores) for stage in readers] == [1, 1]


def _by_reciprocal(node: Scalar) -> Scalar:
    scales = node.op == "div" and node.dtype.kind == "f" and node.args[0].op == "reduce" and node.args[1].op == "const"
    return node.args[0] * (1 / node.args[1].constant) if scales and 1e-3 < abs(node.args[1].constant) < 1e3 else node


@dataclass(frozen=True)
class NormaliseLast(AtNode):
    """Divide an attention's few results by the sum of its weights, in place of each of the many weights."""

    keeps = Keeps.ROUNDING
    benefit = "one pass fewer over the scores, and a shorter exp"

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls(node.name)] if len(node.kernel.stages) > 1 and products(node.kernel) else []

    def replacements(self, graph: Draft) -> dict[Scalar, Scalar]:
        kernel = graph.computed(self.node).kernel
        for found in products(kernel):
            shares, values = found.factors
            formula = stored_in(kernel, shares)
            share = formula.args[-1] if formula.op == "select" else formula
            if share.op != "mul" or not _is_softmax(kernel, share.args[0], share.args[1], found.summed):
                continue
            weight, inverse_sum = share.args
            # The largest weight is 1, so only a sum over no keys is less.
            mixed = reduce("add", found.summed, weight * values) * apply("min", inverse_sum, 1)
            (exponent,) = (power := stored_in(kernel, weight)).args
            if formula is select(share.ne(share), const(0, share.dtype), share):  # a row is NaN all along or nowhere
                mixed = select(inverse_sum.ne(inverse_sum), 0, mixed)
            elif _empties_rows(kernel, formula, share, found.summed):
                exponent = select(formula.args[0], float("-inf"), exponent)
            elif formula is not share:
                continue
            return {reduce("add", found.summed, shares * values): mixed, power: apply("exp_to_one", exponent)}
        raise NotApplicable(f"{self.node} does not multiply values by a plain softmax")

    def check(self, graph: Draft) -> None:
        self.replacements(graph)
        if graph[self.node].kernel.schedule:
            raise NotApplicable(f"{self.node} has a schedule already, which names its stages")

    def rewrite(self, graph: Draft) -> None:
        node, new = graph[self.node], self.replacements(graph)
        stages = [with_replaced(stage, new) for stage in node.kernel.stages]
        stages = [stage.map(lambda root: simplify(rewrite(root, _by_reciprocal))) for stage in stages]
        kernel = replace(node.kernel, stages=tuple(without_dead_stores(stages, node.kernel.outputs)))
        graph.replace(node, kernel, node.inputs, label=node.label)


@dataclass(frozen=True)
class SeparateHeads(AtNode):
    """Have an attention's keys and values written head by head, so that a task reads them from front to back."""

    keeps = Keeps.ROUNDING
    benefit = "a head's keys and values lie far apart in memory"

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        found = products(node.kernel)
        if len(found) != 2 or len(node.kernel.stages) < 2:
            return []
        one_head = evaluate(found[0].summed[-1].extent * found[1].summed[-1].extent, graph.sizes)
        return [cls(node.name)] if one_head * 4 > graph.machine.first_cache_bytes else []

    def layouts(self, graph: Draft) -> dict[str, Layout]:
        node, layouts = graph.computed(self.node), dict[str, Layout]()
        lanes = lanes_for(node.kernel, graph.machine.vector_bytes)
        for found in products(node.kernel):
            load = found.factors[1]
            value = operand_value(node, load)
            producer = graph.producer(value) if value else None
            if not value or not producer or not products(producer.kernel) or load.data.rank < 2:
                continue
            if not graph.sole_reader(value) or graph.is_exposed(value) or graph.values[value].layout != ROW_MAJOR:
                continue
            channel = load.index[-1].integer
            for axis in load.index[-1].axes.difference(node.kernel.axes) if channel is not None else ():
                slope, start = split_linear(channel or 0, axis)
                whole_heads = isinstance(axis.extent, int) and slope == 1 and start % axis.extent == 0
                if whole_heads and start != 0 and axis.extent % lanes == 0 and isinstance(axis.extent, int):
                    # A key is read whole. Of a value, a few channels are read at a time.
                    width = axis.extent if axis in found.summed else LINE_BYTES // load.dtype.itemsize
                    last = load.data.rank - 1
                    layouts.setdefault(value, Layout((*range(last - 1), last, last - 1), (last, width)))
        return layouts

    def check(self, graph: Draft) -> None:
        if not self.layouts(graph):
            raise NotApplicable(f"{self.node} has no keys or values that a product writes for it, heads side by side")

    def rewrite(self, graph: Draft) -> None:
        for value, layout in self.layouts(graph).items():
            graph.set_layout(value, layout)
