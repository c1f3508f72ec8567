"""Writing a kernel one element at a time: `wb.map` and `wb.reduce` by indices, and `wb.iterate`.

Outside a trace they compute with plain NumPy, so a function that uses them still runs as it stands.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from workbench.frontends.numpy.array import TracedArray, as_array, computed
from workbench.frontends.numpy.dispatch import Formula, Traced, handle, name_of
from workbench.frontends.numpy.elementwise import is_elementwise, record
from workbench.frontends.numpy.formulas import COMBINER_OF
from workbench.frontends.numpy.loops import next_state, returned_state
from workbench.frontends.numpy.recorder import active, recorder
from workbench.frontends.numpy.source import TraceError
from workbench.frontends.numpy.storage import Extents
from workbench.ir import Buffer, DType, Int, Scalar, scalar
from workbench.ir.kernel import grid, loop_over, map_kernel, unused_names
from workbench.ir.scalar import as_scalar, checked, rewrite
from workbench.ir.types import BOOL
from workbench.ops import Tensor
from workbench.ops.broadcasting import broadcast_read
from workbench.signatures import signature_of

_ENDED = "this element belongs to a wb.map or a wb.iterate that has ended"

_body: ContextVar[Body | None] = ContextVar("body", default=None)
_plain_rank: ContextVar[int] = ContextVar("plain_rank", default=0)  # of the maps and reductions that NumPy is running


class Body:
    """The kernel being written. Where it `broadcasts`, a whole array stands for its element at each point."""

    def __init__(self, *, broadcasts: bool) -> None:
        self.broadcasts = broadcasts
        self.buffers: dict[str, Buffer] = {}
        self.wholes: dict[Scalar, Buffer] = {}
        self.axis_names = {"step"}

    @contextmanager
    def open(self) -> Iterator[Body]:
        token = _body.set(self)
        try:
            yield self
        finally:
            _body.reset(token)

    def buffer(self, array: TracedArray) -> Buffer:
        name = array.tensor.name
        return self.buffers.setdefault(name, Buffer(f"in{len(self.buffers)}", array.dtype, array.shape))

    def scalar(self, value: Any) -> Scalar:
        if isinstance(value, Scalar):
            return value
        if isinstance(value, Element):
            if value.body is not self:
                raise TraceError(_ENDED)
            return value.scalar
        array = as_array(value)
        if not array.shape:
            return self.buffer(array)[()] if (known := array.known) is None else scalar.const(known, array.dtype)
        if not self.broadcasts:
            raise TraceError(f"a formula of indices works on single elements; index this array of shape {array.shape}")
        # The kernel's shape, and so the index of this read, is known only once every array has been seen.
        buffer = self.buffer(array)
        stand_in = Buffer(f"whole_{buffer.name}", array.dtype, ())[()]
        self.wholes[stand_in] = buffer
        return stand_in

    def indices(self, formula: Callable[..., Any], shape: Extents) -> list[Int]:
        """New axes, named after the formula's parameters."""
        wishes = list(signature_of(formula).parameters)
        index = []
        for dimension, extent in enumerate(shape):
            wish = wishes[dimension] if dimension < len(wishes) and not wishes[dimension].startswith("step") else "i"
            self.axis_names.add(name := next(unused_names(wish, self.axis_names)))
            index.append(loop_over(name, extent))
        return index

    def at(self, formula: Callable[..., Any], index: Sequence[Int]) -> Scalar:
        return self.scalar(formula(*(Element(as_scalar(position)) for position in index)))

    def close(self, label: str, index: Sequence[Int], values: Sequence[Scalar]) -> list[Any]:
        reads = {stand_in: broadcast_read(buffer, index) for stand_in, buffer in self.wholes.items()}
        values = [rewrite(value, lambda node: reads.get(node, node)) for value in values]
        graph = recorder()
        node = graph.add(map_kernel(list(self.buffers.values()), index, *values), list(self.buffers), label=label)
        return [computed(Tensor(graph, name)) for name in node.outputs]


def _current_body() -> Body:
    if (body := _body.get()) is None:
        raise TraceError(_ENDED)
    return body


class Element(Traced):
    """An index, or a value computed from indices."""

    precedence = 3
    shape, ndim = (), 0

    def __init__(self, value: Scalar) -> None:
        self.scalar, self.dtype, self.form, self.body = value, value.dtype, "scalar", _current_body()

    @classmethod
    def pointwise(cls, name: str, formula: Formula, operands: Sequence[Any]) -> Element:
        return cls(formula(*map(_current_body().scalar, operands)))

    @classmethod
    def call(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function is operator.getitem:
            return cls._read(*args)
        if function is operator.setitem or "out" in kwargs:
            raise TraceError("a formula of one element cannot write to an array; return the element instead")
        if not is_elementwise(function):
            raise TraceError(f"np.{name_of(function)} cannot take a single element; for a sum, use wb.reduce")
        return handle(function, args, kwargs)

    @classmethod
    def _read(cls, array: TracedArray, key: Any) -> Element:
        body, key = _current_body(), key if isinstance(key, tuple) else (key,)
        if len(key) != array.ndim or any(each is None or each is Ellipsis or isinstance(each, slice) for each in key):
            raise TraceError(f"an element of an array of shape {array.shape} takes {array.ndim} integer indices")
        positions = [body.scalar(each) for each in key]
        if any(position.dtype.kind not in "iu" for position in positions):
            raise IndexError("an index must be an integer")
        return cls(body.buffer(array)[[checked(*each) for each in zip(positions, array.shape, strict=True)]])

    def __repr__(self) -> str:
        return f"<traced {self.dtype} element>"


def _as_shape(shape: Any) -> Extents:
    return np.broadcast_shapes(tuple(map(operator.index, shape if isinstance(shape, tuple | list) else [shape])))


def _plain_grid(formula: Callable[..., Any], shape: Extents) -> np.ndarray:
    """The formula at all indices at once. Their dimensions go before those of the enclosing maps."""
    outer = _plain_rank.get()
    token = _plain_rank.set(outer + len(shape))
    try:
        value = np.asarray(formula(*np.indices((*shape, *[1] * outer), sparse=True)[: len(shape)]))
    finally:
        _plain_rank.reset(token)
    return np.broadcast_to(value, np.broadcast_shapes(value.shape, (*shape, *[1] * outer)))


def map_indices(formula: Callable[..., Any], shape: int | Sequence[int]) -> Any:
    """The array whose element at `i, j...` is `formula(i, j...)`. In a trace it is one kernel.

    >>> import workbench as wb
    >>> a = np.arange(4.0)
    >>> wb.map(lambda i: a[i + 1] * a[i], 3)
    array([0., 2., 6.])
    """
    extents = _as_shape(shape)
    if active() is None:
        return _plain_grid(formula, extents).copy()
    if _body.get() is not None:
        raise TraceError("wb.map cannot be used within a formula of one element; wb.reduce and wb.iterate can")
    with Body(broadcasts=False).open() as body:
        index = body.indices(formula, extents)
        (result,) = body.close("map", index, [body.at(formula, index)])
    result.form = "array"
    return result


def reduce_indices(combine: np.ufunc, formula: Callable[..., Any], shape: int | Sequence[int]) -> Any:
    """`formula(k...)` over all indices, combined by `np.add`, `np.multiply`, `np.minimum` or `np.maximum`.

    >>> import workbench as wb
    >>> a = np.arange(6.0).reshape(2, 3)
    >>> wb.map(lambda i, j: wb.reduce(np.add, lambda k: a[i, k] * a[j, k], 3), (2, 2))
    array([[ 5., 14.],
           [14., 50.]])
    """
    extents = _as_shape(shape)
    if combine not in COMBINER_OF:
        raise TraceError(f"wb.reduce combines with one of {', '.join(f'np.{each.__name__}' for each in COMBINER_OF)}")
    if active() is None:
        return combine.reduce(_plain_grid(formula, extents), tuple(range(len(extents))))
    if (body := _body.get()) is None:
        return map_indices(lambda: reduce_indices(combine, formula, shape), ())[()]
    index = body.indices(formula, extents)
    term = body.at(formula, index)
    dtype = combine.reduce(np.zeros(min(1, *extents, 1), term.dtype)).dtype
    return Element(scalar.reduce(COMBINER_OF[combine], index, term.cast(dtype)))


def _converted(value: Any, dtype: DType) -> Scalar:
    element = value if isinstance(value, Element) else Element(_current_body().scalar(value))
    return record("cast", lambda x: x, [element], [dtype]).scalar


def iterate(count: int, step: Callable[..., Any], *state: Any, until: Callable[..., Any] | None = None) -> Any:
    """Repeat `state = step(*state)` for each element by itself: `count` times, or until `until(*state)` holds there.

    The state, and the arrays that the functions use, are broadcast. The state keeps its types.

    >>> import workbench as wb
    >>> a = np.array([4.0, 81.0])
    >>> wb.iterate(50, lambda x: (x + a / x) / 2, a, until=lambda x: abs(x * x - a) < 1e-12)
    array([2., 9.])
    """
    count = max(operator.index(count), 0)
    if not state:
        raise TraceError("wb.iterate needs the first value of each part of its state")
    if active() is None:
        return returned_state(_plain_iterate(count, step, state, until))
    if _body.get() is not None:
        return returned_state(list(map(Element, _iterated(count, step, state, until))))
    with Body(broadcasts=True).open() as body:
        last = _iterated(count, step, state, until)
        shape = np.broadcast_shapes(*(buffer.shape for buffer in body.wholes.values()))
        return returned_state(body.close("iterate", grid(shape), last))


def _iterated(count: int, step: Any, state: Sequence[Any], until: Any) -> tuple[Scalar, ...]:
    first = list(map(_current_body().scalar, state))
    dtypes = [value.dtype for value in first]

    def following(_: Any, *values: Scalar) -> list[Scalar]:
        return list(map(_converted, next_state(step(*map(Element, values)), dtypes), dtypes))

    def stop(*values: Scalar) -> Scalar:
        return _converted(until(*map(Element, values)), BOOL)

    return scalar.iterate(count, first, following, stop if until else None)


def _plain_iterate(count: int, step: Any, state: Sequence[Any], until: Any) -> list[Any]:
    values = [np.array(value) for value in state]
    dtypes = [value.dtype for value in values]
    with np.errstate(all="ignore"):  # elements that have stopped are still computed, and then dropped
        for number in range(max(count, 1)):
            stopped = np.asarray(until(*values) if until else False, bool) | (number >= count)
            if number and stopped.all():
                break
            following = next_state(step(*(value[()] for value in values)), dtypes)
            values = [
                np.where(stopped, old, np.asarray(new, old.dtype)) for old, new in zip(values, following, strict=True)
            ]
    return [value.copy()[()] for value in np.broadcast_arrays(*values)]
