"""Branches, loops and computed extents over the tracing tensor.

>>> graph = GraphBuilder()
>>> x = Tensor.input(graph, "x", np.float32, ["n"])
>>> def step(body, trip, state):
...     return Trip([state[0] * body.capture(x)], stacked=[state[0].sum()])
>>> [each.type for each in loop(graph, 5, [x], step)]
[f32[n], f32[5]]
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from workbench.errors import InvalidGraph
from workbench.ir import DType, Graph, GraphBuilder, Int, Symbol, TensorType
from workbench.ir.integers import maximum, symbols_of
from workbench.ir.regions import DYNAMIC, Extents, Forward, If, Loop
from workbench.ir.types import BOOL, INT64, concrete
from workbench.ops.creation import SizeTable
from workbench.ops.elements import is_small, known_array, known_integers
from workbench.ops.tensor import Tensor
from workbench.ops.views import Copy

ENDLESS = np.iinfo(np.int64).max
_MOST_COMPARED = 16


def copy_operator(found: TensorType) -> Copy | Forward:
    return Forward(results=(DYNAMIC,)) if found == DYNAMIC else Copy()


def size_tensor(graph: GraphBuilder, sizes: Int | Sequence[Int]) -> Tensor:
    """One size as an int64 scalar, or several as a vector."""
    if isinstance(sizes, Sequence):
        return Tensor.of(graph, SizeTable(tuple(sizes), (len(sizes),)))
    return Tensor.of(graph, SizeTable((sizes,), ()))


def _same_value(graph: GraphBuilder, first: str, second: str) -> bool:
    """Whether two values are computed in the same way from the same inputs."""
    pending, seen = [(first, second)], set()
    while pending:
        left, right = pair = pending.pop()
        if left == right or pair in seen:
            continue
        seen.add(pair)
        mine, theirs = graph.producer(left), graph.producer(right)
        if mine is None or theirs is None:
            small = graph.type(left) == graph.type(right) and is_small(graph, left)
            arrays = [known_array(Tensor(graph, name)) if small else None for name in pair]
            if arrays[0] is None or arrays[1] is None or arrays[0].tobytes() != arrays[1].tobytes():
                return False
        elif (
            mine.kernel.is_opaque
            or mine.kernel != theirs.kernel
            or mine.outputs.index(left) != theirs.outputs.index(right)
        ):
            return False
        else:
            pending += zip(mine.inputs, theirs.inputs, strict=True)
    return True


def computed_extents(numbers: Tensor) -> list[Symbol]:
    """A symbol for each element of a small integer tensor. A negative one is an error at run time.

    Numbers that were computed before get the symbols that they got then, so that shapes are seen to agree.
    """
    graph = numbers.graph
    (count,) = concrete((numbers.type.size,), {})
    vector = numbers.cast(INT64).reshape([count])
    for name in list(dict.fromkeys(graph.binders.values()))[-_MOST_COMPARED:]:
        if isinstance((node := graph[name]).op, Extents) and _same_value(graph, node.inputs[0], vector.name):
            return list(node.binds)
    symbols = [graph.fresh_symbol() for _ in range(count)]
    op = Extents(results=tuple(TensorType(BOOL, (symbol, 0)) for symbol in symbols), binds=tuple(symbols))
    Tensor.all_of(graph, op, vector)
    return symbols


class Body:
    """A graph being built inside another. It reads outer values through `capture`, and shares the outer sizes."""

    def __init__(self, outer: GraphBuilder) -> None:
        self.outer, self.graph = outer, outer.nested()
        self.captured: list[Tensor] = []
        self._inner: dict[str, Tensor] = {}

    def input(self, name: str, found: TensorType) -> Tensor:
        return Tensor(self.graph, self.graph.add_input(self.graph.fresh_value(name), found))

    def capture(self, tensor: Tensor) -> Tensor:
        """An outer value as the body sees it. Constants and sizes stay what they are, so they still set shapes."""
        graph = self.graph
        if tensor.name in self._inner and self._inner[tensor.name].name in graph.values:
            return self._inner[tensor.name]
        if tensor.name in self.outer.constants:
            inner = Tensor(graph, graph.add_constant(graph.fresh_value(tensor.name), self.outer.constants[tensor.name]))
        elif (array := known_array(tensor)) is not None:
            inner = Tensor.constant(graph, array)
        elif (sizes := known_integers(tensor)) is not None:
            inner = Tensor.of(graph, SizeTable(tuple(sizes), concrete(tensor.shape, {}))).cast(tensor.dtype)
        else:
            inner = self.input(tensor.name, tensor.type)
            self.captured.append(tensor)
        self._inner[tensor.name] = inner
        return inner

    def finish(self, outputs: Sequence[Tensor]) -> Graph:
        for tensor in outputs:
            distinct = tensor.apply(copy_operator(tensor.type)) if tensor.name in self.graph.outputs else tensor
            self.graph.outputs.append(distinct.name)
        self.graph.prune(list(self.graph.values))
        return self.graph.finish()


class _Joiner:
    """Finds types that cover several others, with a new symbol for each extent that varies."""

    def __init__(self, graph: GraphBuilder) -> None:
        self.graph = graph
        self.visible = frozenset(graph.sizes_in_scope())
        self.symbols: list[Symbol] = []

    def fresh(self) -> Symbol:
        self.symbols.append(self.graph.fresh_symbol())
        return self.symbols[-1]

    def join(self, first: TensorType, *others: TensorType) -> TensorType:
        if any((other.dtype, other.rank) != (first.dtype, first.rank) for other in others):
            return DYNAMIC
        columns = zip(first.shape, *(other.shape for other in others), strict=True)
        return TensorType(first.dtype, tuple(map(self._extent, columns)))

    def _extent(self, extents: tuple[Int, ...]) -> Int:
        return extents[0] if len(set(extents)) == 1 and symbols_of(extents[0]) <= self.visible else self.fresh()


def _scalar(tensor: Tensor, dtype: np.dtype) -> Tensor:
    if tensor.type == DYNAMIC:
        return tensor
    if tensor.dtype != dtype:
        raise InvalidGraph(f"{tensor.name!r} must be one {dtype} value, but it is {tensor.type}")
    return tensor.reshape([])


def branch(
    condition: Tensor, then: Callable[[Body], Sequence[Tensor]], otherwise: Callable[[Body], Sequence[Tensor]]
) -> list[Tensor]:
    """The results of one of two functions, each of which builds a `Body`."""
    graph = condition.graph
    first, second = Body(graph), Body(graph)
    left, right = then(first), otherwise(second)
    if len(left) != len(right):
        raise InvalidGraph(f"one branch has {len(left)} results and the other {len(right)}")
    joiner = _Joiner(graph)
    results = tuple(joiner.join(a.type, b.type) for a, b in zip(left, right, strict=True))
    op = If(first.finish(left), second.finish(right), results=results, binds=tuple(joiner.symbols))
    return Tensor.all_of(graph, op, _scalar(condition, BOOL), *first.captured, *second.captured)


@dataclass(frozen=True)
class Trip:
    """What one trip of a loop gives. Without a `condition`, the loop goes on."""

    carried: Sequence[Tensor]
    stacked: Sequence[Tensor] = ()
    condition: Tensor | None = None
    stacked_dtypes: Sequence[DType | None] = ()  # what is known of those that are dynamic


type Step = Callable[[Body, Tensor, list[Tensor]], Trip]


def _settled_body(graph: GraphBuilder, start: Sequence[Tensor], step: Step, exact: bool) -> tuple[Body, Trip]:
    """Trace the step with ever more general types for the carried values, until it keeps them."""
    types = [tensor.type for tensor in start]
    varying: set[Int] = set()

    def widened(old: TensorType, new: TensorType) -> TensorType:
        if (old.dtype, old.rank) != (new.dtype, new.rank) or (exact and old != new):
            return DYNAMIC
        pairs = zip(old.shape, new.shape, strict=True)
        shape = tuple(a if a == b or a in varying else graph.fresh_symbol() for a, b in pairs)
        varying.update(set(shape).difference(old.shape))
        return TensorType(old.dtype, shape)

    while True:
        body = Body(graph)
        number = body.input("trip", TensorType(INT64, ()))
        trip = step(body, number, [body.input(t.name, found) for t, found in zip(start, types, strict=True)])
        if len(trip.carried) != len(start):
            raise InvalidGraph(f"the loop carries {len(start)} values, but its body gives {len(trip.carried)}")
        wider = [widened(old, new.type) for old, new in zip(types, trip.carried, strict=True)]
        if wider == types:
            return body, trip
        types = wider


def _always(condition: Tensor) -> bool:
    return (array := known_array(condition)) is not None and bool(array.all())


def loop(
    graph: GraphBuilder,
    trips: Tensor | Int,
    carried: Sequence[Tensor],
    step: Step,
    condition: Tensor | None = None,
    *,
    exact: bool = False,
) -> list[Tensor]:
    """The last carried values and the stacks of at most `trips` runs of `step(body, trip number, carried)`.

    An extent that changes from trip to trip becomes a symbol; if `exact`, its value becomes dynamic instead.
    """
    most = _scalar(trips, INT64) if isinstance(trips, Tensor) else size_tensor(graph, trips)
    first = Tensor.constant(graph, True) if condition is None else _scalar(condition, BOOL)
    body, trip = _settled_body(graph, carried, step, exact)
    going = Tensor.constant(body.graph, True) if trip.condition is None else _scalar(trip.condition, BOOL)
    joiner = _Joiner(graph)
    results = [joiner.join(body.graph.type(name)) for name in body.graph.inputs[1 : 1 + len(carried)]]
    if any(tensor.type != DYNAMIC for tensor in trip.stacked):
        known = known_integers(most) if _always(first) and _always(going) else None
        count = joiner.fresh() if known is None else maximum(known[0], 0)
    for tensor in trip.stacked:
        each = joiner.join(tensor.type)
        results.append(each if each == DYNAMIC else TensorType(each.dtype, (count, *each.shape)))
    finished = body.finish([going, *trip.carried, *trip.stacked])
    op = Loop(finished, len(carried), tuple(trip.stacked_dtypes), results=tuple(results), binds=tuple(joiner.symbols))
    return Tensor.all_of(graph, op, most, first, *carried, *body.captured)
