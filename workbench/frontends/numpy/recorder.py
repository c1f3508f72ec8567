"""The graph that a running function adds to."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np

from workbench.frontends.numpy.source import TraceError, current_origin
from workbench.ir import DType, Graph, GraphBuilder, Node, Operator, Origin
from workbench.ir.scalar import const
from workbench.ops import Copy, Fill, Iota, Tensor

MOST_NODES = 20_000
_SMALL_CONSTANT = 64  # elements; looking for a pattern in fewer saves nothing

_current: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


@dataclass
class Session:
    """What the graph of one traced call shares with the bodies of its loops."""

    frame: FrameType  # the one that called the user's function
    package: str
    function: str = ""  # the NumPy function that the user is calling
    layout_matters: bool = False  # something was written through a reshape, which may be a view or a copy
    refusal: TraceError | None = None  # the first one, in case the function catches it
    captured: dict[int, Any] = field(default_factory=dict)


def check_dtype(dtype: DType) -> None:
    if dtype.kind == "c":
        raise TraceError("complex numbers cannot be traced; keep the real and imaginary parts in two arrays")
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise TraceError(f"arrays of {dtype} cannot be traced; use booleans, integers or floats of up to 64 bits")
    if not dtype.isnative:
        raise TraceError(f"arrays of {dtype} have the other byte order; convert them with .astype(np.{dtype.name})")


class Recorder(GraphBuilder):
    """Gives each node the user's line as its origin, and records a repeated computation once."""

    def __init__(self, session: Session, parent: Recorder | None = None) -> None:
        super().__init__()
        self.session, self.parent = session, parent
        self.borrowed: dict[Any, tuple[Tensor, Tensor]] = {}  # an outer storage's first and latest value in here
        self._recorded: dict[object, Node] = {}
        self._behalf: Origin | None = None
        self._known: dict[object, Tensor] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def origin(self, op: str) -> Origin:
        return current_origin(self.session.function or op, self.session.frame, self.session.package)

    @contextmanager
    def on_behalf_of(self, origin: Origin) -> Iterator[None]:
        """For nodes that an earlier line asked for."""
        self._behalf = origin
        yield
        self._behalf = None

    def add(self, op: Operator, inputs: Sequence[str], outputs: Sequence[str] | None = None, **how: Any) -> Node:
        key = (op, tuple(inputs))
        if outputs is None and key in self._recorded:
            return self._recorded[key]
        if len(self.nodes) >= MOST_NODES:
            raise TraceError(
                f"the trace has passed {MOST_NODES:,} operations, as Python's loops are unrolled; "
                "use wb.loop for a long loop, or slices or wb.map for a loop over elements"
            )
        self.origins = (self._behalf or self.origin(op.label),)
        node = self._recorded[key] = super().add(op, inputs, outputs, **how)
        return node

    def known(self, array: np.ndarray) -> Tensor:
        """A tensor with these elements. What repeats along a dimension, or counts up, is not stored."""
        check_dtype(array.dtype)
        core = array if array.size <= _SMALL_CONSTANT else _without_repeats(array)
        if core.size == 1 < array.size:
            return Tensor.of(self, Fill(const(core.reshape(()), array.dtype), array.shape))
        if core.size > _SMALL_CONSTANT and core.dtype.kind in "iu" and (core.ravel() == np.arange(core.size)).all():
            return Tensor.of(self, Iota(core.size)).cast(core.dtype).reshape(core.shape).expand(array.shape)
        core = np.asarray(core, order="C")
        key = (core.dtype, core.shape, hashlib.sha256(core.reshape(-1).view(np.uint8).data).digest())
        if key not in self._known:
            self._known[key] = Tensor.constant(self, core)
        return self._known[key].expand(array.shape)

    def inputs_behind(self, value: str) -> frozenset[str]:
        seen, pending = {value}, [value]
        while pending:
            if node := self.producer(pending.pop()):
                pending += [name for name in node.inputs if name not in seen]
                seen.update(node.inputs)
        return frozenset(seen.intersection(self.inputs))

    def close(self, outputs: Sequence[tuple[str, Tensor]]) -> Graph:
        """The graph of these outputs, each a value of its own, named as wished if the name is free."""
        sources = [tensor.name for _, tensor in outputs]

        def rename(old: str, new: str) -> None:
            self.rename(old, new)
            sources[:] = [new if source == old else source for source in sources]

        for place, (wish, _) in enumerate(outputs):
            if wish in self.values and wish not in (*self.inputs, *self.outputs):
                rename(wish, self.fresh_value(wish))
            name, source = self.fresh_value(wish), sources[place]
            if self.producer(source) and source not in self.outputs:
                rename(source, name)
            else:
                self.add(Copy(), [source], [name])
            self.outputs.append(name)
        self.prune(list(self.values))
        return self.finish()


def _without_repeats(array: np.ndarray) -> np.ndarray:
    bits = array.view(f"u{array.itemsize}")  # so that -0.0 differs from 0.0, and NaN equals itself
    for dimension, extent in enumerate(array.shape):
        first, last = (bits[(slice(None),) * dimension + (slice(at, at + 1),)] for at in (0, extent - 1))
        if (first == last).all() and (bits == first).all():
            bits = first
    return bits.view(array.dtype)


def active() -> Recorder | None:
    return _current.get()


def recorder() -> Recorder:
    if (found := _current.get()) is None:
        raise TraceError("this array belongs to a trace that has ended; return it from the function instead")
    return found
