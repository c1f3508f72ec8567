"""Rewrites among library nodes that keep every bit of the result."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from workbench.errors import NotApplicable
from workbench.ir import Kernel, Node, Operator, Requirement, Scalar
from workbench.ir.integers import is_nonnegative
from workbench.ir.primitives import identity_of
from workbench.ir.scalar import TRUE, const, rewrite
from workbench.ir.types import is_narrow
from workbench.ops import Conv, Gather, Pad, Pool, Reshape, Slice, Tensor, Transpose
from workbench.transforms.base import AtNode, Draft
from workbench.transforms.fusion import paired
from workbench.transforms.joining import inline

type Simpler = Callable[[], Tensor]

_SMALL_BODY = 24


def _undone(node: Scalar) -> Scalar:
    """Two negations cancel, and so does a cast to a type that holds every value, and back."""
    if node.op not in ("neg", "not", "cast") or node.args[0].op != node.op:
        return node
    middle, start = node.args[0].dtype, node.args[0].args[0]
    # NumPy counts int64 to float64 as safe, though it rounds.
    holds = (
        np.can_cast(start.dtype, middle, "safe") and middle.itemsize > start.dtype.itemsize and not is_narrow(middle)
    )
    return start if start.dtype == node.dtype and (node.op != "cast" or holds) else node


@lru_cache(maxsize=1 << 12)
def _copied_input(kernel: Kernel) -> int | None:
    """The position of the input that the kernel merely copies."""
    if not kernel.is_map or len(kernel.outputs) > 1:
        return None
    (result,) = kernel.stages[0].stores
    value = rewrite(result.value, _undone)
    same = value.op == "load" and value.guard is TRUE and value.index == result.index
    return kernel.inputs.index(value.data) if same and value.data.type == result.buffer.type else None


def _identity(graph: Draft, node: Node) -> Simpler | None:
    place, (result, *_) = _copied_input(node.kernel), node.outputs
    if place is None or result in graph.outputs or graph.values[result] != graph.values[node.inputs[place]]:
        return None
    return lambda: graph.tensor(node.inputs[place])


def _cancelling(graph: Draft, node: Node) -> Simpler | None:
    earlier = graph.producer(node.inputs[0]) if len(node.inputs) == len(node.outputs) == 1 else None
    if earlier is None or [graph.type(value) for value in earlier.inputs] != [graph.type(node.outputs[0])]:
        return None
    if not all(each.kernel.is_map and len(each.kernel.body) < _SMALL_BODY for each in (earlier, node)):
        return None
    if _copied_input(inline(paired(graph, earlier, node)[0]).kernel) is None or _copied_input(node.kernel) is not None:
        return None
    return lambda: graph.tensor(earlier.inputs[0])


def _composed(first: Operator, second: Operator) -> Operator | None:
    if isinstance(first, Reshape) and isinstance(second, Reshape):
        return second
    if isinstance(first, Transpose) and isinstance(second, Transpose):
        return Transpose(tuple(first.order[d] for d in second.order))
    if isinstance(first, Slice) and isinstance(second, Slice):
        starts = tuple(a + step * b for a, step, b in zip(first.starts, first.steps, second.starts, strict=True))
        return Slice(starts, tuple(a * b for a, b in zip(first.steps, second.steps, strict=True)), second.shape)
    return None


def _two_views(graph: Draft, node: Node) -> Simpler | None:
    earlier = graph.producer(node.inputs[0]) if node.inputs else None
    if earlier is None or (both := _composed(earlier.op, node.op)) is None:
        return None
    return lambda: graph.tensor(earlier.inputs[0]).apply(both)


def _gather_of_one(graph: Draft, node: Node) -> Simpler | None:
    if not isinstance(node.op, Gather) or (literal := graph.tensor(node.inputs[1]).literal) is None:
        return None
    data, axis, index = graph.tensor(node.inputs[0]), node.op.axis, int(literal.constant)
    needed = Requirement(max(index + 1, -index), "<=", data.shape[axis], f"{node.name}: index {index} is out of range")
    if not needed.proved and not needed.symbols:
        return None

    def sliced() -> Tensor:
        graph.require(needed)
        starts = tuple((index if index >= 0 else n + index) if d == axis else 0 for d, n in enumerate(data.shape))
        shape = tuple(1 if d == axis else n for d, n in enumerate(data.shape))
        return data.apply(Slice(starts, (1,) * data.rank, shape)).reshape(graph.type(node.outputs[0]).shape)

    return sliced


@dataclass(frozen=True)
class Simplify(AtNode):
    """Drop a node that changes nothing or undoes the one before, join two views, or turn a fixed index into a slice."""

    def simpler(self, graph: Draft) -> Simpler:
        node = graph.computed(self.node)
        for rule in (_identity, _cancelling, _two_views, _gather_of_one):
            if found := rule(graph, node):
                return found
        raise NotApplicable(f"{node.name} has no simpler form that keeps every bit, NaN and signed zero included")

    def check(self, graph: Draft) -> None:
        self.simpler(graph)

    def rewrite(self, graph: Draft) -> None:
        with graph.standing_for([node := graph[self.node]]):
            graph.supersede(node, self.simpler(graph)())


@dataclass(frozen=True)
class FoldPadding(AtNode):
    """Let a convolution or a pool do the padding that a node before it does."""

    def parts(self, graph: Draft) -> tuple[Node, Conv | Pool]:
        node = graph[self.node]
        op, padding = node.op, graph.producer(node.inputs[0]) if node.inputs else None
        if not isinstance(op, Conv | Pool) or padding is None or not isinstance(pad := padding.op, Pad):
            raise NotApplicable(f"{node.name} is not a convolution or a pool of a padded value")
        dtype, pool = graph.type(node.inputs[0]).dtype, op.kind if isinstance(op, Pool) else None
        ignored = const(identity_of("max", dtype) if pool == "max" else 0, dtype)
        fill = graph.tensor(padding.inputs[1]).literal if len(padding.inputs) > 1 else const(0, dtype)
        if pad.mode != "constant" or fill is not ignored:
            raise NotApplicable(f"{node.name} pads with {ignored}, and {padding.name} with something else")
        if pad.before[:2] + pad.after[:2] != (0,) * 4 or not all(map(is_nonnegative, pad.before + pad.after)):
            raise NotApplicable(f"{padding.name} crops, or pads the batch or the channels")
        uncounted = isinstance(op, Pool) and pool == "mean" and not op.count_padding
        if any(slide.ceil or (uncounted and (slide.before, slide.after) != (0, 0)) for slide in op.slides):
            raise NotApplicable(f"{node.name} treats its own padding differently from that of {padding.name}")
        sides = zip(op.slides, pad.before[2:], pad.after[2:], strict=True)
        op = replace(op, slides=tuple(replace(s, before=s.before + a, after=s.after + b) for s, a, b in sides))
        return padding, replace(op, count_padding=True) if isinstance(op, Pool) and uncounted else op

    def check(self, graph: Draft) -> None:
        self.parts(graph)

    def rewrite(self, graph: Draft) -> None:
        (padding, op), node = self.parts(graph), graph[self.node]
        graph.replace(node, op, [padding.inputs[0], *node.inputs[1:]], absorbed=[padding])
