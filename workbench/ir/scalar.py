"""Scalar bodies: what a kernel computes for one element.

A `Scalar` is an interned expression, so equal subexpressions are one object and `==` is identity (`.eq` compares
values). Building one checks types and rewrites nothing.

>>> x = Buffer("x", np.dtype("float32"), (8,))
>>> i = Axis("i", 8)
>>> reduce("add", [i], x[i] * x[i])
sum(x[i] * x[i] for i < 8)
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.errors import InvalidGraph
from workbench.ir import interning
from workbench.ir.integers import Axis, Call, Expr, Int, axes_of, calls_of
from workbench.ir.primitives import PRIMITIVES
from workbench.ir.types import BOOL, INT64, DType, Shape, TensorType, is_float, is_narrow, working_type

type Operand = Scalar | Expr | float | np.generic


def _operator(op: str, *, swapped: bool = False) -> Callable[[Scalar, Operand], Scalar]:
    return (lambda self, other: apply(op, other, self)) if swapped else (lambda self, other: apply(op, self, other))


class Scalar:
    """One node of a body. `op` is a primitive, `cast`, `bitcast`, or one of:

    ========= ===================== ================== ==========================================================
    op        args                  data               value
    ========= ===================== ================== ==========================================================
    const                           its bits           so 0.0 and -0.0 stay apart
    index                           an `Expr`          a size or an index, as int64
    load      guard, *index         a `Buffer`         the element, or 0 where the guard is false
    checked   guard, position       an extent          the position, from the end if negative; outside is an error
    reduce    body                  (combiner, axes)   the body combined over the axes, in any order
    loop      stop, *first, *next   an axis            none of its own; see `iterate`
    carried   the loop's axis       a position         within a loop, that part of its state
    item      a loop                a position         that part of the loop's final state
    ========= ===================== ================== ==========================================================
    """

    __slots__ = ("__weakref__", "args", "axes", "data", "dtype", "op")
    __array_ufunc__ = None  # makes NumPy scalars defer to the operators below
    op: str
    dtype: DType
    args: tuple[Scalar, ...]
    data: Any
    axes: frozenset[Axis]  # the free ones

    def __new__(cls, op: str, dtype: DType, args: tuple[Scalar, ...] = (), data: Any = None) -> Scalar:
        identity = (op, dtype, args, data)
        if (node := interning.find(identity)) is None:
            node = object.__new__(cls)
            node.op, node.dtype, node.args, node.data = identity
            node.axes = axes_of(data) if op == "index" else frozenset().union(*(arg.axes for arg in args))
            if op in ("reduce", "loop"):
                node.axes = node.axes.difference(node.bound_axes)
            node = interning.share(identity, node)
        return node

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __floordiv__, __mod__ = _operator("floordiv"), _operator("mod")
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> Scalar:
        return apply("neg", self)

    def __invert__(self) -> Scalar:
        return apply("not", self)

    def __abs__(self) -> Scalar:
        return apply("abs", self)

    def cast(self, dtype: DType) -> Scalar:
        return self if dtype == self.dtype else Scalar("cast", dtype, (self,))

    def bitcast(self, dtype: DType) -> Scalar:
        return Scalar("bitcast", dtype, (self,))

    @property
    def constant(self) -> Any:
        """The value of a `const`."""
        return np.frombuffer(self.data, self.dtype)[0]

    @property
    def integer(self) -> Int | None:
        """This as an integer expression, if it is one."""
        if self.op == "const" and self.dtype == INT64:
            return int.from_bytes(self.data, "little", signed=True)
        return self.data if self.op == "index" else None

    @property
    def bound_axes(self) -> tuple[Axis, ...]:
        return self.data[1] if self.op == "reduce" else (self.data,) if self.op == "loop" else ()

    @property
    def guard(self) -> Scalar:
        return self.args[0]

    @property
    def index(self) -> tuple[Scalar, ...]:
        return self.args[1:]

    def with_args(self, args: Iterable[Scalar]) -> Scalar:
        return Scalar(self.op, self.dtype, tuple(args), self.data)

    def __repr__(self) -> str:
        from workbench.ir.text import scalar_text

        return scalar_text(self)


def const(value: Any, dtype: DType) -> Scalar:
    with np.errstate(all="ignore"):
        return Scalar("const", dtype, data=np.asarray(value).astype(dtype).tobytes())


TRUE, FALSE = const(True, BOOL), const(False, BOOL)


def as_scalar(value: Operand, dtype: DType = INT64) -> Scalar:
    """A number or an integer expression as a scalar of `dtype`. A scalar stays as it is."""
    if isinstance(value, Scalar):
        return value
    return Scalar("index", INT64, data=value).cast(dtype) if isinstance(value, Expr) else const(value, dtype)


def apply(op: str, *operands: Operand) -> Scalar:
    """A primitive. Plain numbers take the type of the scalars beside them, which must agree."""
    primitive = PRIMITIVES[op]
    condition = (as_scalar(operands[0], BOOL),) if op == "select" else ()
    alike = operands[len(condition) :]
    dtypes = list(dict.fromkeys(operand.dtype for operand in alike if isinstance(operand, Scalar))) or [INT64]
    if len(dtypes) > 1 or len(operands) != primitive.arity or (condition and condition[0].dtype != BOOL):
        found = ", ".join(str(getattr(operand, "dtype", type(operand).__name__)) for operand in operands)
        raise InvalidGraph(f"{op} cannot take ({found})")
    if not is_float(dtypes[0]) and any(isinstance(x, float | np.floating) and not float(x).is_integer() for x in alike):
        raise InvalidGraph(f"{op} of {dtypes[0]} values cannot take a fraction; cast them first")
    args = (*condition, *(as_scalar(operand, dtypes[0]) for operand in alike))
    return Scalar(op, dtypes[0] if primitive.result is None else primitive.result, args)


def select(condition: Scalar, chosen: Operand, otherwise: Operand) -> Scalar:
    return apply("select", condition, chosen, otherwise)


def all_of(conditions: Iterable[Scalar]) -> Scalar:
    result = TRUE
    for condition in conditions:
        result = condition if result is TRUE else result if condition is TRUE else result & condition
    return result


def conjuncts(condition: Scalar) -> list[Scalar]:
    """The inverse of `all_of`."""
    if condition.op == "and":
        return [part for arg in condition.args for part in conjuncts(arg)]
    return [] if condition is TRUE else [condition]


def inside(position: Int, extent: Int) -> Scalar:
    return (as_scalar(position) >= 0) & (as_scalar(position) < extent)


def guarded(value: Scalar, guard: Scalar, where: Callable[[Scalar], bool] = lambda _: True) -> Scalar:
    """`value`, reading and checking nothing unless `guard` holds. `where` picks the reads that need it."""

    def rule(node: Scalar) -> Scalar:
        if node.op not in ("load", "checked") or not where(node):
            return node
        return node.with_args([all_of(dict.fromkeys([*conjuncts(guard), *conjuncts(node.guard)])), *node.index])

    return value if guard is TRUE else rewrite(value, rule)


def guarded_or(value: Scalar, guard: Scalar, otherwise: Operand) -> Scalar:
    """`value` where `guard` holds. Elsewhere it is `otherwise`, and nothing is read."""
    return select(guard, guarded(value, guard), otherwise)


def checked(position: Scalar, extent: Int, guard: Scalar = TRUE) -> Scalar:
    return Scalar("checked", INT64, (guard, position.cast(INT64)), extent)


def checked_count(count: Scalar, most: Int) -> Scalar:
    """As int64. Outside `[0, most]` it is an error at run time: unlike an index, it never counts from the end."""
    count = count.cast(INT64)
    return checked(select(count < 0, count - most - 1, count), most + 1)


def reduce(combiner: str, axes: Iterable[Int], body: Scalar) -> Scalar:
    """Combine `body` over the axes. An axis of extent 1 may be given as the constant that replaced it."""
    bound = tuple(axis for axis in axes if isinstance(axis, Axis))
    if bound and is_narrow(body.dtype):
        wide = widened(body.args[0]) * widened(body.args[1]) if body.op == "mul" else widened(body)
        return reduce(combiner, bound, wide).cast(body.dtype)
    return Scalar("reduce", body.dtype, (body,), (combiner, bound)) if bound else body


def widened(value: Scalar) -> Scalar:
    """A narrow type, such as float16, as float32 or int32. Any other stays as it is."""
    return value.cast(working_type(value.dtype))


_nesting: ContextVar[int] = ContextVar("nesting", default=0)


def iterate(
    count: Int,
    first: Sequence[Scalar],
    step: Callable[..., Sequence[Scalar]],
    until: Callable[..., Scalar] | None = None,
) -> tuple[Scalar, ...]:
    """The state after `state = step(axis, *state)` has run `count` times, or until `until(*state)` holds before one.

    >>> (total,) = iterate(10, [const(0, INT64)], lambda i, total: [total + i], until=lambda total: total > 20)
    >>> total
    iterate(state0 = 0; until 20 < state0; state0 = state0 + step for step < 10)[0]
    """
    depth = _nesting.get()
    axis = Axis(f"step{depth or ''}", count)
    state = [Scalar("carried", value.dtype, (as_scalar(axis),), place) for place, value in enumerate(first)]
    token = _nesting.set(depth + 1)
    try:
        stop, following = until(*state) if until else FALSE, list(step(axis, *state))
    finally:
        _nesting.reset(token)
    if stop.dtype != BOOL or [value.dtype for value in following] != [value.dtype for value in first]:
        raise InvalidGraph("a loop's step must keep the types of its state, and its stop condition must be boolean")

    # An element that has stopped may wait for its neighbours; it must not go on reading.
    going = TRUE if stop is FALSE else ~stop
    following = [guarded(value, going, lambda read: axis in read.axes) for value in following]
    loop = Scalar("loop", BOOL, (stop, *first, *following), axis)
    return tuple(Scalar("item", value.dtype, (loop,), place) for place, value in enumerate(first))


def loop_parts(loop: Scalar) -> tuple[Scalar, list[tuple[Scalar, Scalar, Scalar]]]:
    """The stop condition, and `(carried, first, next)` for each part of the state."""
    stop, *values = loop.args
    pairs = zip(values[: len(values) // 2], values[len(values) // 2 :], strict=True)
    return stop, [
        (Scalar("carried", first.dtype, (as_scalar(loop.data),), place), first, following)
        for place, (first, following) in enumerate(pairs)
    ]


def invariants(binder: Scalar) -> list[Scalar]:
    """The largest parts of a reduction or a loop that can be computed before it."""
    return [node for node in walk(binder.args, lambda node: not node.axes <= binder.axes) if node.axes <= binder.axes]


@dataclass(frozen=True)
class Buffer:
    """A tensor as a kernel sees it: `in0`, `out0`, or a local. Indexing one gives a load."""

    name: str
    dtype: DType
    shape: Shape

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def load(self, index: Iterable[Int | Scalar], guard: Scalar = TRUE) -> Scalar:
        return Scalar("load", self.dtype, (guard, *map(as_scalar, index)), self)

    def __getitem__(self, index: Int | Scalar | Sequence[Int | Scalar]) -> Scalar:
        return self.load(index if isinstance(index, Sequence) else (index,))


def walk(roots: Iterable[Scalar], descend: Callable[[Scalar], bool] = lambda _: True) -> list[Scalar]:
    """Every node once, operands first. The operands of a node that `descend` rejects are left out."""
    order: list[Scalar] = []
    seen: set[Scalar] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if descend(node):
                stack.extend((arg, False) for arg in reversed(node.args))
    return order


def rewrite(root: Scalar, rule: Callable[[Scalar], Scalar]) -> Scalar:
    """Rebuild from the leaves up, passing each node through `rule` once its operands are rewritten."""
    done: dict[Scalar, Scalar] = {}
    for node in walk([root]):
        args = tuple(done[arg] for arg in node.args)
        done[node] = rule(node if args == node.args else node.with_args(args))
    return done[root]


def loads(*roots: Scalar) -> list[Scalar]:
    return [node for node in walk(roots) if node.op == "load"]


def index_calls(nodes: Iterable[Scalar]) -> list[Call]:
    """The distinct divisions, minima and maxima that stand directly in the indices among these nodes."""
    return list(dict.fromkeys(call for node in nodes if node.op == "index" for call in calls_of(node.data)))
