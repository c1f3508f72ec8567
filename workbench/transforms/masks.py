"""Leaving out the keys that an attention's mask hides."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from workbench.analysis.machine import Gpu, lanes_for
from workbench.analysis.products import products
from workbench.analysis.stops import Stop
from workbench.errors import NotApplicable
from workbench.ir import Axis, Buffer, Int, Node, Scalar
from workbench.ir.integers import ceil_div, evaluate, maximum, product
from workbench.ir.kernel import extents, loop_over, real_axes, stage, store
from workbench.ir.scalar import apply, as_scalar, const, guarded, inside, loads, reduce, rewrite, select, walk
from workbench.ir.simplify import simplify, substitute
from workbench.ir.types import INT32, INT64
from workbench.ops.reductions import Stages
from workbench.transforms.base import Draft, Keeps, Transform
from workbench.transforms.encodings import magnitude_bits
from workbench.transforms.scheduling import bounded
from workbench.transforms.softmax_products import stored_in
from workbench.transforms.surgery import Operation, Part, is_operand, with_replaced

# Below these, looking at the operands and the mask costs more than a few percent of the attention.
_LEAST_LENGTH, _LEAST_HEADS = 64, 4
_ROOM_FOR_ROUNDING = 1.1
_LINEAR_IN = {"add": (0, 1), "sub": (0, 1), "mul": (0, 1), "div": (0,), "neg": (0,), "select": (1, 2)}


def _is_linear(formula: Scalar, variable: Scalar) -> bool:
    """If so, its extremes over a range of the variable lie at the ends, rounding included."""
    moving = [place for place, arg in enumerate(formula.args) if variable in walk([arg])]
    if formula is variable or not moving:
        return True
    return (
        len(moving) == 1
        and moving[0] in _LINEAR_IN.get(formula.op, ())
        and _is_linear(formula.args[moving[0]], variable)
    )


@dataclass(frozen=True)
class MaskedAttention:
    """`score` is a formula in the product `raw` and in masks. `sums` are the reductions over the keys."""

    query: Scalar
    key: Scalar
    value: Scalar
    raw: Scalar
    score: Scalar
    sums: tuple[Scalar, ...]
    row: Axis

    @classmethod
    def within(cls, part: Part) -> Iterator[Self]:
        sums = {node: None for stage in part.stages for node in stage.reductions}
        for mixed in (node for node in sums if node.args[0].op == "mul"):
            (weight, value), keys = mixed.args[0].args, mixed.bound_axes
            if (power := stored_in(part, weight)).op != "exp_to_one":
                continue
            (exponent,) = power.args
            if exponent.op == "select" and exponent.args[1] is const(-np.inf, power.dtype):  # whole rows may be empty
                exponent = exponent.args[2]
            if exponent.op != "sub":
                continue
            scores, peak = exponent.args
            score, over_keys = stored_in(part, scores), (stored_in(part, peak), reduce("add", keys, weight), mixed)
            if over_keys[0] is not reduce("max", keys, scores) or len(keys) != 1:
                continue
            for raw in (node for node in walk([score]) if node in sums and node.args[0].op == "mul"):
                query, key = (stored_in(part, factor) for factor in raw.args[0].args)
                rows = [axis for axis in part.axes if axis not in key.axes | value.axes]
                found = cls(query, key, value, raw, score, over_keys, rows[-1]) if rows else None
                read = loads(query, key, value, found.score_at(const(0, raw.dtype))) if found else []
                if found and all(is_operand(load.data) for load in read) and _is_linear(score, raw):
                    yield found

    def score_at(self, raw: Scalar) -> Scalar:
        return rewrite(self.score, lambda node: raw if node is self.raw else node)

    @property
    def keys(self) -> Axis:
        return self.sums[0].bound_axes[0]

    @property
    def mask_axes(self) -> frozenset[Axis]:
        return self.score_at(const(0, self.raw.dtype)).axes

    @property
    def mask_rows(self) -> Int:
        """Padding is the same for all queries."""
        return self.row.extent if self.row in self.mask_axes else 1

    def largest_at(self, stages: Stages, batch: list[Axis], position: Axis) -> Scalar:
        """The largest magnitude in the queries, keys and values at one position of the sequence."""
        found = []
        for name, along in (("query", self.row), ("key", self.keys), ("value", self.keys)):
            operand: Scalar = getattr(self, name)
            element = guarded(substitute(operand, {along: position}), simplify(inside(position, along.extent)))
            channels = sorted(operand.axes - {*batch, along}, key=lambda axis: axis.order)
            found.append(stages.keep(name, reduce("max", channels, magnitude_bits(element))))
        return apply("max", apply("max", found[0], found[1]), found[2])

    def reach(self, stages: Stages, largest: Scalar, first_row: Int, within: Int) -> Scalar:
        """How many keys there are up to the last whose weight may not be 0, for any of these rows."""
        dtype, depth = self.raw.dtype, product(axis.extent for axis in self.raw.bound_axes)
        bound = stages.keep("bound", largest * largest * as_scalar(depth, dtype) * _ROOM_FOR_ROUNDING)
        there = simplify(inside(first_row + within, self.mask_rows))
        ends = [
            guarded(substitute(self.score_at(raw), {self.row: first_row + within}), there, lambda read: bool(read.axes))
            for raw in (bound, -bound)
        ]
        least_peak = stages.keep("least_peak", reduce("max", [self.keys], apply("min", *ends)), [within])
        underflow = float(np.log(np.finfo(dtype).smallest_subnormal)) - 2
        hidden = (apply("max", *ends) - least_peak < underflow) & (bound < np.inf)
        reach = reduce("max", [self.keys], select(hidden, 0, as_scalar(self.keys + 1).cast(INT32)))
        return reduce("max", [within], stages.keep("reach", select(there, reach, 0), [within]))


@dataclass(frozen=True)
class SkipMasked(Transform):
    """Stop each tile of so many `queries` at the last key that the mask shows it, as in causal or padded attention.

    The mask is read on each run. A key is left out only where its weight is sure to be 0 and every operand is finite,
    so NaN, infinity and fully masked rows come out as before.
    """

    node: str
    queries: int = 64

    keeps = Keeps.ROUNDING
    suggested = False

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls(node.name, lanes_for(node.kernel, graph.machine.vector_bytes) * graph.machine.block_vectors)]

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        if isinstance(graph.machine, Gpu) or len(products(node.kernel)) != 2:
            return []
        part = Operation(graph, node).part
        for found in MaskedAttention.within(part):
            groups = set(part.axes) - found.mask_axes - {found.row}, found.mask_axes, [found.row], [found.keys]
            heads, mask, rows, keys = (evaluate(product(axis.extent for axis in each), graph.sizes) for each in groups)
            # A mask of one row is a lone sequence's, which seldom has padding.
            if heads >= _LEAST_HEADS and min(rows, keys) >= _LEAST_LENGTH and mask > keys:
                return cls.candidates(graph, node)
        return []

    def attention(self, operation: Operation) -> MaskedAttention:
        for found in MaskedAttention.within(operation.part):
            if found.keys not in found.mask_axes:
                raise NotApplicable(f"{self.node} has no mask over its keys")
            return found
        raise NotApplicable(
            f"{self.node} is not an attention of several queries, with a mask added or selected, after NormaliseLast"
        )

    def check(self, graph: Draft) -> None:
        bounded("the number of queries", self.queries, 1 << 12)
        self.attention(Operation(graph, graph.computed(self.node)))
        if graph[self.node].kernel.schedule:
            raise NotApplicable(f"{self.node} has a schedule already; take this step first")

    def rewrite(self, graph: Draft) -> None:
        operation = Operation(graph, graph[self.node])
        part, found = operation.part, self.attention(operation)
        batch = [axis for axis in part.axes if axis in found.mask_axes - {found.row}]
        graph.remove(operation.node)

        def add(label: str, stages: Stages, value: Scalar, index: list[Int]) -> Buffer:
            result = operation.new_buffer(Buffer(label, value.dtype, extents(index)))
            operation.add(real_axes(index), [*stages.stages, stage((), store(result, index, value))], [result], label)
            return result

        stages, position = Stages(), Axis("position", maximum(found.row.extent, found.keys.extent))
        magnitudes = add("magnitudes", stages, found.largest_at(stages, batch, position), [*batch, position])
        stages = Stages()
        largest = stages.keep("largest", reduce("max", [position], magnitudes[[*batch, position]]))
        queries = 1 if found.mask_rows == 1 else self.queries
        tile, within = loop_over("tile", ceil_div(found.mask_rows, queries)), loop_over("within", queries)
        reach = found.reach(stages, largest.bitcast(found.raw.dtype), queries * tile, within)
        own_tile = found.row // queries if isinstance(tile, Axis) else 0
        stop = Stop(found.keys, add("reach", stages, reach.cast(INT64), [*batch, tile])[[*batch, own_tile]])
        shorter = {node: stop.shortened(node) for node in found.sums}
        operation.add(part.axes, [with_replaced(each, shorter) for each in part.stages], part.outputs)
