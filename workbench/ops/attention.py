"""Attention, whose scores never leave the kernel."""

from collections.abc import Iterable
from dataclasses import dataclass

from workbench.ir import Buffer, Kernel, Operator, Requirement, Scalar, Shape
from workbench.ir.kernel import grid, loop_over
from workbench.ir.scalar import reduce, widened
from workbench.ops.broadcasting import broadcast_read, broadcast_requirements, broadcast_shape
from workbench.ops.elementwise import fill_in
from workbench.ops.reductions import Stages


@dataclass(frozen=True)
class Attention(Operator):
    """`weight(softmax(score(queries @ keys))) @ values`, for queries[..., i, d], keys[..., d, j], values[..., j, e].

    `score` and `weight` are formulas. Placeholder 0 is the raw score or the probability; the others are further
    operands, such as a mask, that broadcast to [..., i, j]. The formulas carry each model's own scaling, masking and
    treatment of a fully masked row, so none of those needs a rule here.
    """

    score: Scalar
    weight: Scalar

    @staticmethod
    def _score_shapes(queries: Buffer, keys: Buffer, values: Buffer, *further: Buffer) -> list[Shape]:
        from_operands = [(*queries.shape[:-1], 1), (*keys.shape[:-2], 1, keys.shape[-1]), (*values.shape[:-2], 1, 1)]
        return from_operands + [buffer.shape for buffer in further]

    def define(self, *inputs: Buffer) -> Kernel:
        queries, keys, values, *further = inputs
        *batch_shape, rows, columns = broadcast_shape(*self._score_shapes(*inputs))
        batch = grid(tuple(batch_shape), "b")
        i, j = loop_over("i", rows), loop_over("j", columns)
        d, e = loop_over("d", queries.shape[-1]), loop_over("e", values.shape[-1])
        extras = [broadcast_read(buffer, [*batch, i, j]) for buffer in further]

        stages = Stages()
        # Local copies of the query and the result are laid out to suit the schedule, whatever the operands' layouts.
        query = stages.keep("query", widened(broadcast_read(queries, [*batch, i, d])), [d])
        raw = reduce("add", [d], query * widened(broadcast_read(keys, [*batch, d, j]))).cast(queries.dtype)
        scores = stages.keep("scores", widened(score := fill_in(self.score, [raw, *extras])), [j])
        share = stages.softmax(scores, [j]).cast(score.dtype)
        shares = stages.keep("shares", widened(fill_in(self.weight, [share, *extras])), [j])
        mixed = stages.keep("mixed", reduce("add", [j], shares * widened(broadcast_read(values, [*batch, j, e]))), [e])
        return stages.kernel(inputs, [*batch, i, e], [e], mixed.cast(values.dtype))

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        queries, keys, values = inputs[:3]
        columns = broadcast_shape(*self._score_shapes(*inputs))[-1]
        yield from broadcast_requirements(*self._score_shapes(*inputs))
        yield Requirement(queries.shape[-1], "==", keys.shape[-2], "queries and keys differ in width")
        yield Requirement(values.shape[-2], "==", columns, "keys and values differ in number")
