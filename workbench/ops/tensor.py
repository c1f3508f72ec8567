"""The tracing tensor: arithmetic on it adds library nodes to a graph.

>>> graph = GraphBuilder()
>>> x = Tensor.input(graph, "x", np.float32, ["rows", 3])
>>> (x @ x.T + 1.0).sum([1]).type
f32[rows]
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from workbench.errors import InvalidGraph
from workbench.ir import DType, GraphBuilder, Int, Operator, Requirement, Scalar, Shape, Stored, Symbol, TensorType
from workbench.ir.integers import Expr, ceil_div, is_nonnegative, maximum, minimum, product
from workbench.ir.scalar import apply, const
from workbench.ops.broadcasting import normalize_axes, normalize_axis
from workbench.ops.einsum import Einsum
from workbench.ops.elementwise import Pointwise, placeholder
from workbench.ops.reductions import Reduce
from workbench.ops.views import Concat, Expand, Reshape, Slice, Transpose

type Like = Tensor | Expr | float

# Exporters write "to the end" as a huge number. No dimension is this long.
_ENDLESS = 1 << 62


def _operator(op: str, *, swapped: bool = False) -> Callable[[Tensor, Like], Tensor]:
    return lambda self, other: primitive(op, other, self) if swapped else primitive(op, self, other)


class Tensor:
    """A value of a graph that is being built. Operands of one operation must have the same element type."""

    __array_ufunc__ = None

    def __init__(self, graph: GraphBuilder, name: str) -> None:
        self.graph, self.name = graph, name

    @classmethod
    def input(cls, graph: GraphBuilder, name: str, dtype: Any, shape: Iterable[Int | str]) -> Tensor:
        extents = tuple(Symbol(extent) if isinstance(extent, str) else extent for extent in shape)
        return cls(graph, graph.add_input(name, TensorType(np.dtype(dtype), extents)))

    @classmethod
    def constant(cls, graph: GraphBuilder, array: Any, dtype: Any = None) -> Tensor:
        name = graph.fresh_value(f"{graph.stem}/constant" if graph.stem else "constant")
        return cls(graph, graph.add_constant(name, Stored(np.array(array, dtype))))

    @classmethod
    def of(cls, graph: GraphBuilder, op: Operator, *inputs: Tensor) -> Tensor:
        """The result of an operator with one output."""
        (result,) = cls.all_of(graph, op, *inputs)
        return result

    @classmethod
    def all_of(cls, graph: GraphBuilder, op: Operator, *inputs: Tensor) -> list[Tensor]:
        """The results of an operator."""
        return [cls(graph, name) for name in graph.add(op, [tensor.name for tensor in inputs]).outputs]

    def apply(self, op: Operator, *others: Tensor | None) -> Tensor:
        """An operator on this tensor and those of `others` that are given."""
        return Tensor.of(self.graph, op, self, *(other for other in others if other is not None))

    @property
    def type(self) -> TensorType:
        return self.graph.type(self.name)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def literal(self) -> Scalar | None:
        """The value, if this is a constant of one element."""
        constant = self.graph.constants.get(self.name)
        return const(constant.array().reshape(()), self.dtype) if constant and self.type.size == 1 else None

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __and__, __or__ = _operator("and"), _operator("or")

    def __neg__(self) -> Tensor:
        return primitive("neg", self)

    def __matmul__(self, other: Tensor) -> Tensor:
        result = self.apply(Einsum.matmul(self.rank, other.rank), other)
        # An einsum would stretch a summed extent of 1; a matrix product must not.
        left, right = self.shape[-1], other.shape[-min(2, other.rank)]
        if (left == 1) != (right == 1):
            self.graph.require(Requirement(left, "==", right, f"{self.type} and {other.type} cannot be multiplied"))
        return result

    def cast(self, dtype: Any) -> Tensor:
        target = np.dtype(dtype)
        return self if target == self.dtype else pointwise("cast", lambda x: x.cast(target), self)

    def reshape(self, shape: Iterable[Int]) -> Tensor:
        """One extent may be -1, for whatever is left."""
        extents = list(shape)
        if extents.count(-1) > 1:
            raise InvalidGraph(f"the shape {extents} leaves more than one extent open")
        if -1 in extents and 0 in extents:
            raise InvalidGraph(f"the shape {extents} is empty, so its open extent could be anything")
        if -1 in extents:
            extents[extents.index(-1)] = self.type.size // -product(extents)
        return self if tuple(extents) == self.shape else self.apply(Reshape(tuple(extents)))

    def unsqueeze(self, axes: Sequence[int]) -> Tensor:
        shape = list(self.shape)
        for axis in normalize_axes(axes, self.rank + len(axes)):
            shape.insert(axis, 1)
        return self.reshape(shape)

    def squeeze(self, axes: Sequence[int]) -> Tensor:
        dropped = normalize_axes(axes, self.rank)
        return self.reshape(extent for d, extent in enumerate(self.shape) if d not in dropped)

    def transpose(self, order: Iterable[int]) -> Tensor:
        order = tuple(normalize_axis(axis, self.rank) for axis in order)
        return self if order == tuple(range(self.rank)) else self.apply(Transpose(order))

    @property
    def T(self) -> Tensor:
        return self.transpose(reversed(range(self.rank)))

    def expand(self, shape: Iterable[Int]) -> Tensor:
        shape = tuple(shape)
        return self if shape == self.shape else self.apply(Expand(shape))

    def slice(
        self, cuts: dict[int, tuple[Int | None, Int | None, int]], spell: Callable[[Int], Int] = lambda count: count
    ) -> Tensor:
        """Python's `start:stop:step` along some dimensions. `spell` may give an equal formula for a cut's length."""
        chosen = {normalize_axis(axis, self.rank): cut for axis, cut in cuts.items()}
        runs = [slice_run(extent, *chosen.get(d, (None, None, 1))) for d, extent in enumerate(self.shape)]
        if all(run == (0, 1, extent) for run, extent in zip(runs, self.shape, strict=True)):
            return self
        firsts, steps, counts = zip(*runs, strict=True)
        return self.apply(Slice(firsts, steps, tuple(spell(n) if d in chosen else n for d, n in enumerate(counts))))

    def reduce(self, kind: str, axes: Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
        return self.apply(Reduce(kind, normalize_axes(range(self.rank) if axes is None else axes, self.rank), keepdims))

    def sum(self, axes: Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
        return self.reduce("add", axes, keepdims)

    def mean(self, axes: Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
        return self.reduce("mean", axes, keepdims)

    def __repr__(self) -> str:
        return f"<Tensor {self.name}: {self.type}>"


def slice_run(extent: Int, start: Int | None, stop: Int | None, step: int) -> tuple[Int, int, Int]:
    """`(first, step, count)` of a slice, whose bounds count from the end if negative and are clamped."""
    if step == 0:
        raise InvalidGraph("a slice cannot have a step of 0")
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def resolve(bound: Int | None, default: Int) -> Int:
        if bound is None:
            return default
        if isinstance(bound, int) and abs(bound) >= _ENDLESS:
            return high if bound > 0 else low
        from_end = 0 if is_nonnegative(bound) else minimum(1, maximum(0, -bound))
        return minimum(maximum(bound + extent * from_end, low), high)

    first, last = resolve(start, low if step > 0 else high), resolve(stop, high if step > 0 else low)
    distance = maximum((last - first) * (1 if step > 0 else -1), 0)
    return (first, 1, minimum(distance, 1)) if abs(step) >= _ENDLESS else (first, step, ceil_div(distance, abs(step)))


def pointwise(name: str, formula: Callable[..., Scalar], *operands: Like) -> Tensor:
    """A node that applies `formula` to the elements of the broadcast operands.

    Plain numbers reach the formula as they are, and constants of one element are written into it.
    """
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    rank = max(tensor.rank for tensor in tensors)
    variable = [tensor for tensor in tensors if tensor.literal is None]
    if not any(tensor.rank == rank for tensor in variable):
        variable.append(next(tensor for tensor in tensors if tensor.rank == rank))
    inputs = list({tensor.name: tensor for tensor in variable}.values())
    places = {tensor.name: placeholder(position, tensor.dtype) for position, tensor in enumerate(inputs)}
    elements = [(places.get(x.name) or x.literal) if isinstance(x, Tensor) else x for x in operands]
    return Tensor.of(tensors[0].graph, Pointwise(formula(*elements), name), *inputs)


def primitive(op: str, *operands: Like) -> Tensor:
    return pointwise(op, partial(apply, op), *operands)


def where(condition: Tensor, chosen: Like, otherwise: Like) -> Tensor:
    return pointwise("where", partial(apply, "select"), condition, chosen, otherwise)


def concat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    first, *others = tensors
    return first.apply(Concat(normalize_axis(axis, first.rank)), *others) if others else first
