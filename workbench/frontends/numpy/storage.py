"""Mutable arrays and their views, over a graph whose values never change.

A `Storage` is the memory of an array: it holds the latest value. A view is a list of steps from there. Reading replays
the steps; writing undoes them, last first, and leaves the storage holding a new value, which every view then sees.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from workbench.frontends.numpy.recorder import Recorder, recorder
from workbench.frontends.numpy.source import TraceError
from workbench.ir.types import concrete
from workbench.ops import Gather, ScatterND, Slice, Tensor
from workbench.ops.update import UpdateSlice

Extents = tuple[int, ...]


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
        return self._value if self.read_only or self.owner is recorder() else None

    def _check_unspoiled(self) -> None:
        if self._spoiled:
            raise TraceError(
                "this array may share memory with one that has since been written to: whether it does depends on "
                "how NumPy lays arrays out; call .copy() before reshaping, or write to the array itself"
            )

    def tensor(self, graph: Recorder | None = None) -> Tensor:
        self._check_unspoiled()
        graph = graph or recorder()
        if graph is self.owner:
            return self._value if isinstance(self._value, Tensor) else graph.known(self._value)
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
        if self.read_only:
            raise TraceError(self.read_only)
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
            self._value = tensor
        else:
            self.tensor()
            graph.borrowed[self] = graph.borrowed[self][0], tensor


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
        return base.apply(Slice(*self.region))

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


def written(base: Tensor, steps: Sequence[Step], value: Tensor) -> Tensor:
    """`base`, once the view that `steps` give holds `value`."""
    if not steps:
        return value.expand(base.shape)
    bases = [base]
    for step in steps[:-1]:
        bases.append(step.read(bases[-1]))
    for step, before in zip(reversed(steps), reversed(bases), strict=True):
        value = step.write(before, value)
    return value.expand(base.shape)
