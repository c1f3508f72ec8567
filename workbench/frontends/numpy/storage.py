"""Mutable arrays and their views, over a graph whose values never change.

A `Storage` is the memory of an array: it holds the latest value. A view is a list of steps from there. Reading replays
the steps; writing undoes them, last first, and leaves the storage holding a new value, which every view then sees.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from workbench.frontends.numpy.recorder import active, recorder
from workbench.frontends.numpy.source import TraceError
from workbench.frontends.numpy.strips import Strip
from workbench.ir.scalar import const
from workbench.ir.types import concrete
from workbench.ops import Fill, Gather, ScatterND, Slice, Tensor
from workbench.ops.update import UpdateSlice

type Extents = tuple[int, ...]

FOREIGN = (
    "this writes to an array that is neither an argument nor made by the function, which a compiled program could not "
    "do; pass the array as an argument, or write to a copy made with np.array()"
)

_SMALL_SHARE = 4  # a write to more of an array than one part in this many is worth its own pass


def extents(tensor: Tensor) -> Extents:
    return concrete(tensor.shape, {})


class Storage:
    """Until something computed from the arguments is written to it, the value is a real array."""

    def __init__(self, value: Tensor | np.ndarray, *, read_only: str = "") -> None:
        self.owner, self._value = recorder(), value
        self.shape = extents(value) if isinstance(value, Tensor) else value.shape
        self.dtype = value.dtype
        self.read_only = read_only  # the reason, if it is
        self.row_major = isinstance(value, Tensor) or value.flags.c_contiguous  # known to be so in NumPy
        self.reshaped = False
        self._twins: list[Storage] = []
        self._spoiled = False
        self._strip: Strip | None = None  # writes that `_value` does not hold yet

    def may_alias(self, other: Storage) -> None:
        """NumPy might share their memory, or might not. So once one is written to, the other cannot be used."""
        self._twins.append(other)
        other._twins.append(self)

    @property
    def known(self) -> np.ndarray | None:
        """The body of a loop sees an outer array in every round, so it cannot count on the first value."""
        self._check_unspoiled()
        if isinstance(self._value, Tensor):
            return None
        return self._value if self.read_only or self.owner is active() or self._is_left_over else None

    @property
    def _is_left_over(self) -> bool:
        """Whether it has outlived its trace, as a table in a cache does."""
        return (graph := active()) is None or graph.session is not self.owner.session

    def _check_unspoiled(self) -> None:
        if self._spoiled:
            raise TraceError(
                "this array may share memory with one that has since been written to: whether it does depends on "
                "how NumPy lays arrays out; call .copy() before reshaping, or write to the array itself"
            )

    def tensor(self) -> Tensor:
        self._check_unspoiled()
        if (graph := recorder()) is self.owner:
            if not isinstance(self._value, Tensor):
                return graph.known(self._value)
            if (strip := self._strip) is not None:
                with graph.on_behalf_of(strip.origin):
                    self._value, self._strip = Cut(strip.box).write(self._value, strip.value()), None
            return self._value
        if graph.parent is None:
            raise TraceError(
                "this array was made in another trace, or in the body of a wb.loop that has ended; "
                "return it from there instead"
            )
        if self not in graph.borrowed:
            first = Tensor.input(graph, graph.fresh_value("outer"), self.dtype, self.shape)
            graph.borrowed[self] = first, first
        return graph.borrowed[self][1]

    def will_change(self) -> None:
        if self.read_only or self._is_left_over:
            raise TraceError(self.read_only or FOREIGN)
        self.owner.session.layout_matters |= self.reshaped
        pending = list(self._twins)
        while pending:
            twin = pending.pop()
            if twin is not self and not twin._spoiled:
                twin._spoiled = True
                pending += twin._twins

    def assign(self, tensor: Tensor) -> None:
        self.will_change()
        if (graph := recorder()) is self.owner:
            self._value, self._strip = tensor, None
        else:
            self.tensor()
            graph.borrowed[self] = graph.borrowed[self][0], tensor

    def _part(self, cut: Cut) -> Tensor:
        self._check_unspoiled()
        if self._strip and isinstance(self._value, Tensor) and self.owner is recorder() and all(cut.runs):
            if self._strip.is_apart_from(cut.runs):
                return cut.read(self._value)
            if found := self._strip.find(cut.runs):
                return Cut(found[1]).read(found[0])
        return cut.read(self.tensor())

    def read(self, steps: Sequence[Step]) -> Tensor:
        if (known := self.known) is not None:
            tensor = recorder().known(known)
        elif steps and isinstance(steps[0], Cut):
            tensor, steps = self._part(steps[0]), steps[1:]
        else:
            tensor = self.tensor()
        for step in steps:
            tensor = step.read(tensor)
        return tensor

    def write(self, steps: Sequence[Step], value: Tensor) -> None:
        graph, cut = recorder(), steps[0] if steps else None
        rearranges = all(isinstance(step, Reshaped | Permuted) for step in steps[1:])
        if not (graph is self.owner and rearranges and isinstance(cut, Cut) and cut.is_small_box_of(self.shape)):
            self.assign(_written(self.tensor(), steps, value))
            return
        # Steps that only rearrange need the shape of what they write to, and not its elements.
        value = _written(Tensor.of(graph, Fill(const(0, self.dtype), cut.region[2])), steps[1:], value)
        if not (self._strip and self._strip.add(cut.runs, value)):
            self._value, self._strip = self.tensor(), Strip(cut.runs, value, graph.origin("setitem"))


class Step:
    """From an array to a view of it."""

    writable = True

    def read(self, base: Tensor) -> Tensor:
        raise NotImplementedError

    def write(self, base: Tensor, value: Tensor) -> Tensor:
        """The base, once its view holds `value`, which may still have to be broadcast."""
        raise NotImplementedError

    def of_array(self, base: np.ndarray) -> np.ndarray:
        """The same view of a real array."""
        raise NotImplementedError


@dataclass(frozen=True)
class Cut(Step):
    runs: tuple[range, ...]

    @property
    def region(self) -> tuple[Extents, Extents, Extents]:
        starts = tuple(run.start if run else 0 for run in self.runs)
        return starts, tuple(run.step if len(run) > 1 else 1 for run in self.runs), tuple(map(len, self.runs))

    def is_small_box_of(self, shape: Extents) -> bool:
        _, steps, sizes = self.region
        return set(steps) == {1} and math.prod(sizes) * _SMALL_SHARE <= math.prod(shape)

    def within(self, outer: Cut) -> Cut:
        """One cut with the effect of `outer` and then this."""
        return Cut(tuple(run[cut] for run, cut in zip(outer.runs, self.slices, strict=True)))

    @property
    def slices(self) -> tuple[slice, ...]:
        stops = (None if run.stop < 0 else run.stop for run in self.runs)
        return tuple(
            slice(run.start, stop, run.step) if run else slice(0) for run, stop in zip(self.runs, stops, strict=True)
        )

    def read(self, base: Tensor) -> Tensor:
        return base if self.runs == tuple(map(range, extents(base))) else base.apply(Slice(*self.region))

    def write(self, base: Tensor, value: Tensor) -> Tensor:
        return base.apply(UpdateSlice(*self.region), value)

    def of_array(self, base: np.ndarray) -> np.ndarray:
        return base[self.slices]


@dataclass(frozen=True)
class Reshaped(Step):
    shape: Extents

    def read(self, base: Tensor) -> Tensor:
        return base.reshape(self.shape)

    def write(self, base: Tensor, value: Tensor) -> Tensor:
        return value.reshape(()) if value.type.size == 1 else value.expand(self.shape).reshape(base.shape)

    def of_array(self, base: np.ndarray) -> np.ndarray:
        return base.reshape(self.shape, copy=False)


@dataclass(frozen=True)
class Permuted(Step):
    order: tuple[int, ...]

    def read(self, base: Tensor) -> Tensor:
        return base.transpose(self.order)

    def write(self, base: Tensor, value: Tensor) -> Tensor:
        padded = value.reshape((1,) * (base.rank - value.rank) + value.shape)
        return padded.transpose(np.argsort(self.order).tolist())

    def of_array(self, base: np.ndarray) -> np.ndarray:
        return base.transpose(self.order)


@dataclass(frozen=True)
class Picked(Step):
    """One position along an axis, which is known only at run time. The axis stays, with extent 1."""

    axis: int
    position: Storage

    def read(self, base: Tensor) -> Tensor:
        return base.apply(Gather(self.axis), self.position.tensor().reshape([1]))

    def write(self, base: Tensor, value: Tensor) -> Tensor:
        front = Permuted((self.axis, *(d for d in range(base.rank) if d != self.axis)))
        shape = (*base.shape[: self.axis], 1, *base.shape[self.axis + 1 :])
        position = self.position.tensor().reshape([1, 1])
        return front.write(base, front.read(base).apply(ScatterND(), position, front.read(value.expand(shape))))

    def of_array(self, base: np.ndarray) -> np.ndarray:
        """Any position has the same strides. A known value never comes this way."""
        return base[(slice(None),) * self.axis + (slice(1),)]


@dataclass(frozen=True)
class ReadOnly(Step):
    """A broadcast, a diagonal or windows, given once for tensors and once for real arrays."""

    on_tensor: Callable[[Tensor], Tensor]
    on_array: Callable[[np.ndarray], np.ndarray]
    writable = False

    def read(self, base: Tensor) -> Tensor:
        return self.on_tensor(base)

    def of_array(self, base: np.ndarray) -> np.ndarray:
        return self.on_array(base)


def _written(base: Tensor, steps: Sequence[Step], value: Tensor) -> Tensor:
    """`base`, once the view that `steps` give holds `value`."""
    if not steps:
        return value.expand(base.shape)
    bases = [base]
    for step in steps[:-1]:
        bases.append(step.read(bases[-1]))
    for step, before in zip(reversed(steps), reversed(bases), strict=True):
        value = step.write(before, value)
    return value.expand(base.shape)
