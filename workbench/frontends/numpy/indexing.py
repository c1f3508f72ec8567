"""`a[key]` and `a[key] = value`. Basic indices give a view; the advanced ones then gather from it or scatter to it."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.frontends.numpy.array import TracedArray, as_array, cast, computed, fitted, run_now
from workbench.frontends.numpy.dispatch import Traced, implements, leaves
from workbench.frontends.numpy.formulas import COMBINER_OF
from workbench.frontends.numpy.selection import Positions, Selection
from workbench.frontends.numpy.source import TraceError
from workbench.frontends.numpy.storage import Cut, Extents, Picked, Reshaped
from workbench.ir.types import INT64
from workbench.ops import Gather, GatherND, ScatterND, Tensor, concat


def stand_in(shape: Extents, dtype: Any = np.bool_) -> np.ndarray:
    """A real array that takes no memory, on which NumPy works out a shape or raises its own error."""
    return np.broadcast_to(np.zeros((), dtype), shape)


@dataclass(frozen=True)
class Indexed:
    """A view, and the index arrays or the mask that are still to be applied along its `axes`."""

    view: Any
    axes: tuple[int, ...]
    arrays: tuple[TracedArray, ...]
    place: int  # where the dimensions of the index arrays go in the result
    is_element: bool

    @property
    def mask(self) -> TracedArray | None:
        if not any(array.dtype == np.bool_ for array in self.arrays):
            return None
        if len(self.arrays) > 1 or self.place != self.axes[0]:
            raise TraceError("a mask that depends on the data must be the only index that is not a slice; index twice")
        return self.arrays[0]

    @property
    def lookup_shape(self) -> Extents:
        return np.broadcast_shapes(*(array.shape for array in self.arrays))

    @property
    def front(self) -> Any:
        """The view with the indexed axes first."""
        return np.moveaxis(self.view, self.axes, range(len(self.axes)))

    @property
    def moves(self) -> tuple[range, range]:
        """Where the dimensions of the index arrays are after a gather from `front`, and where they belong."""
        rank = len(self.lookup_shape)
        return range(rank), range(self.place, self.place + rank)

    def positions(self) -> Tensor:
        shape = self.lookup_shape
        return concat([cast(each, INT64).tensor.expand(shape).unsqueeze([-1]) for each in self.arrays], -1)

    def gathered(self) -> TracedArray:
        if len(self.axes) == 1 and self.place == self.axes[0]:
            result = computed(self.view.tensor.apply(Gather(self.place), cast(self.arrays[0], INT64).tensor))
        else:
            in_front = computed(self.front.tensor.apply(GatherND(), self.positions()))
            result = computed(np.moveaxis(in_front, *self.moves).tensor)
        plain = self.axes[0] == 0 and all(each.in_row_major_order for each in (self.view, *self.arrays))
        result.storage.row_major = plain
        return result

    def scatter(self, value: Any, combine: str | None = None) -> None:
        front, (first, final) = self.front, self.moves
        rest = front.shape[len(self.axes) :]
        shape = (*rest[: self.place], *self.lookup_shape, *rest[self.place :])
        updates: Any = np.moveaxis(np.broadcast_to(fitted(value, front.dtype, shape), shape), final, first)
        front.assign(computed(front.tensor.apply(ScatterND(combine), self.positions(), updates.tensor)))


def as_indices(value: Any) -> Any:
    """An empty list would make an array of floats."""
    return as_array(np.zeros(0, np.intp) if type(value) is list and not value else value)


def _entries(key: Any) -> list[Any]:
    """Each index as None, Ellipsis, a slice, an int or an array. Masks whose values are known become positions."""
    entries: list[Any] = []
    key = key if isinstance(key, tuple) else (key,)
    for place, entry in enumerate(key):
        if entry is None or entry is Ellipsis or isinstance(entry, slice) or type(entry) is int:
            entries.append(entry)
        elif isinstance(entry, Positions):
            mask = entry.mask_within(key, place)
            entries += [] if entry.dimension else [mask]
        elif not isinstance(entry, Traced) and isinstance(entry, np.integer):
            entries.append(int(entry))
        else:
            entries.append(as_indices(entry))
    return entries


def _check(shape: Extents, entries: list[Any]) -> None:
    def real(entry: Any) -> Any:
        if not isinstance(entry, TracedArray):
            return entry
        return stand_in(entry.shape, entry.dtype) if (known := entry.known) is None else known

    stand_in(shape)[tuple(map(real, entries))]


def _spelled_out(entries: list[Any], rank: int) -> list[Any]:
    """One entry for each dimension, but for None and masks. An ellipsis stays, as it separates index arrays."""
    spelled: list[Any] = []
    for entry in entries:
        if isinstance(entry, TracedArray) and entry.dtype == np.bool_:
            if not entry.shape:
                raise TraceError("a single boolean as an index cannot be traced; use np.where")
            spelled += [entry] if (known := entry.known) is None else map(as_array, known.nonzero())
        else:
            spelled.append(entry)
    used = sum(_width(entry) for entry in spelled)
    at = next((place for place, entry in enumerate(spelled) if entry is Ellipsis), len(spelled))
    return [*spelled[:at], *[slice(None)] * (rank - used), *spelled[at:]]


def _width(entry: Any) -> int:
    if isinstance(entry, TracedArray) and entry.dtype == np.bool_:
        return entry.ndim
    return 0 if entry is None or entry is Ellipsis else 1


def resolve(array: TracedArray, key: Any) -> Indexed:
    entries = _entries(key)
    _check(array.shape, entries)
    runs: list[range] = []
    picks: list[Picked] = []
    shape: list[int] = []
    axes: list[int] = []
    arrays: list[TracedArray] = []
    advanced: list[tuple[int, int]] = []  # the number of each entry that is no slice, and its dimension in the view
    for number, entry in enumerate(_spelled_out(entries, array.ndim)):
        whole = [range(extent) for extent in array.shape[len(runs) : len(runs) + _width(entry)]]
        if entry is None or entry is Ellipsis:
            shape += [1] * (entry is None)
        elif isinstance(entry, slice):
            runs.append(whole[0][entry])
            shape.append(len(runs[-1]))
        else:
            advanced.append((number, len(shape)))
            if type(entry) is int:
                whole = [range(whole[0][entry], whole[0][entry] + 1)]
            elif entry.form != "array":
                picks.append(Picked(len(runs), cast(entry, INT64).storage))
            else:
                arrays.append(entry)
                axes += range(len(shape), len(shape) + len(whole))
                shape += map(len, whole)
            runs += whole
    view = TracedArray(array.storage, array.steps, array.shape)
    if any(run != range(extent) for run, extent in zip(runs, array.shape, strict=True)):
        view = view.through(Cut(tuple(runs)), tuple(map(len, runs)))
    for pick in picks:
        view = view.through(pick, (*view.shape[: pick.axis], 1, *view.shape[pick.axis + 1 :]))
    if view.shape != tuple(shape):
        view = view.through(Reshaped(tuple(shape)), tuple(shape))
    adjacent = bool(advanced) and advanced[-1][0] - advanced[0][0] == len(advanced) - 1
    is_element = not shape and not any(entry is Ellipsis for entry in entries)
    return Indexed(view, tuple(axes), tuple(arrays), advanced[0][1] if adjacent else 0, is_element)


def _all_known(*values: Any) -> bool:
    traced = (each for each in leaves(values) if isinstance(each, Traced))
    return all(isinstance(each, TracedArray) and each.known is not None for each in traced)


@implements(operator.getitem, view=True)
def get_item(array: TracedArray, key: Any) -> Any:
    indexed = resolve(array, key)
    view = indexed.view
    if indexed.is_element:
        return computed(view.tensor) if (known := view.known) is None else known[()]
    if not indexed.arrays:
        return view
    if _all_known(array, key):
        return run_now(operator.getitem, (array, key), {})
    return indexed.gathered() if (mask := indexed.mask) is None else Selection.of(view, mask, indexed.place)


@implements(operator.setitem, view=True)
def set_item(array: TracedArray, key: Any, value: Any) -> None:
    array.check_writable()
    if _all_known(array, key, value):
        run_now(operator.setitem, (array, key, value), {})
        return
    indexed = resolve(array, key)
    if not indexed.arrays:
        # `a[key] += b` ends by assigning a view to itself.
        same = isinstance(value, TracedArray) and value.storage is array.storage and value.steps == indexed.view.steps
        if not same:
            indexed.view.assign(value)
    elif (mask := indexed.mask) is not None:
        Selection.of(indexed.view, mask, indexed.place).write_back(indexed.view, value)
    else:
        indexed.scatter(value)


@implements(np.ufunc.at)
def combine_at(ufunc: np.ufunc, array: Any, key: Any, value: Any) -> None:
    array, value = as_array(array), value if type(value) in (int, float) else as_array(value)
    if ufunc is np.subtract:
        # Negated in its own type, an unsigned value would wrap round.
        dtype = np.result_type(array, value)
        ufunc, value = np.add, np.negative(as_array(value, dtype), dtype=dtype)
    if ufunc not in COMBINER_OF or (ufunc.__name__.startswith("logical") and array.dtype != np.bool_):
        raise TraceError(f"np.{ufunc.__name__}.at cannot be traced; add, subtract, multiply, minimum and maximum can")
    if not np.can_cast(np.result_type(array, value), array.dtype, "same_kind"):
        raise TraceError(f"np.{ufunc.__name__}.at would have to round each step to {array.dtype}; convert the values")
    indexed = resolve(array, key)
    if indexed.arrays and indexed.mask is None:
        indexed.scatter(value, COMBINER_OF[ufunc])
    else:
        array[key] = ufunc(array[key], value)
