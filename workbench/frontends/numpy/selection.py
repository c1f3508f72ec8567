"""`a[mask]`, whose length depends on the data. All elements are kept, with the mask beside them.

That serves arithmetic, reductions and assignment under the same mask, none of which needs the length.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from workbench.frontends.numpy.array import TracedArray, as_array, cast, computed
from workbench.frontends.numpy.axes import axes_of
from workbench.frontends.numpy.dispatch import Formula, Traced, handle, name_of
from workbench.frontends.numpy.elementwise import is_elementwise
from workbench.frontends.numpy.source import TraceError
from workbench.ir import Scalar
from workbench.ir.types import INT64, value_range

_EXTREMES = {np.min: 1, np.amin: 1, np.max: 0, np.amax: 0}  # which end of the type's range loses to every element
_REDUCTIONS = {np.sum, np.prod, np.mean, np.var, np.std, np.any, np.all, *_EXTREMES}


def _refuse(what: str) -> NoReturn:
    raise TraceError(
        f"the length of a[mask] depends on the data, so {what}; it can be reduced, computed with elementwise and "
        "assigned under the same mask. Otherwise keep the shape, with np.where(mask, a, fill)"
    )


class Selection(Traced):
    """`whole` has every candidate along the dimension `axis`, which counts from the end."""

    precedence = 2
    form = "array"

    def __init__(self, whole: Any, mask: Any, axis: int) -> None:
        self.whole, self.mask, self.axis, self.dtype = whole, mask, axis, whole.dtype

    @classmethod
    def of(cls, array: TracedArray, mask: TracedArray, place: int) -> Selection:
        shape = (*array.shape[:place], mask.size, *array.shape[place + mask.ndim :])
        return cls(computed(array.tensor.reshape(shape)), mask.snapshot(), place - len(shape))

    @property
    def ndim(self) -> int:
        return self.whole.ndim

    @property
    def shape(self) -> tuple[Any, ...]:
        shape = list(self.whole.shape)
        shape[self.axis] = np.sum(self.mask)
        shape[self.axis].form = "number"
        return tuple(shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def _chosen(self) -> Any:
        return self.mask.reshape(-1, *[1] * (-1 - self.axis))

    def _beside(self, other: Any) -> Any:
        """Another operand, as it is to be combined with `whole`."""
        if isinstance(other, Selection):
            if other.mask.tensor.name != self.mask.tensor.name or other.axis != self.axis:
                _refuse("it cannot be matched with the elements under another mask")
            return other.whole
        if isinstance(other, TracedArray) and other.ndim >= -self.axis and other.shape[self.axis] != 1:
            _refuse(f"it cannot be matched with an array of shape {other.shape}")
        return other

    @classmethod
    def pointwise(cls, name: str, formula: Formula, operands: Sequence[Any]) -> Selection:
        first = next(each for each in operands if isinstance(each, Selection))
        wholes = [each if isinstance(each, Scalar) else first._beside(each) for each in operands]
        return cls(TracedArray.pointwise(name, formula, wholes), first.mask, first.axis)

    @classmethod
    def call(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function in _REDUCTIONS and isinstance(args[0], Selection):
            return args[0]._reduced(function, *args[1:], **kwargs)
        if not is_elementwise(function) and function is not operator.setitem:
            _refuse(f"{name_of(function)} cannot take it")
        return handle(function, args, kwargs)

    def _reduced(self, function: Any, axis: Any = None, **options: Any) -> Any:
        axes = axes_of(self, axis)
        place = self.axis + self.ndim
        if place not in axes:
            gone = 0 if options.get("keepdims") else sum(each > place for each in axes)
            return Selection(function(self.whole, axes, **options), self.mask, self.axis + gone)
        if function not in _EXTREMES or "initial" in options:
            return function(self.whole, axes, where=self._chosen, **options)
        loser = value_range(self.dtype)[_EXTREMES[function]]
        extreme = function(self.whole, axes, where=self._chosen, initial=loser, **options)
        # NumPy refuses the extreme of nothing. Here that is an index out of range, at run time.
        some = np.any(self.mask)
        return np.where(some, extreme, self.whole.ravel()[np.where(some, 0, self.whole.size)[()]])[()]

    def assign(self, value: Any) -> None:
        self.whole.assign(self._beside(value if isinstance(value, Traced) else as_array(value, self.dtype)))

    def write_back(self, array: TracedArray, value: Any) -> None:
        """`array[mask] = value`, where this is `array[mask]`."""
        new = cast(self._beside(value if isinstance(value, Traced) else as_array(value, self.dtype)), self.dtype)
        chosen = np.where(self._chosen, new, self.whole)
        if chosen.shape != self.whole.shape:
            raise ValueError(f"could not broadcast input array from shape {new.shape} to the masked elements")
        array.assign(chosen.reshape(array.shape))

    def value(self, asker: str, advice: str) -> NoReturn:
        _refuse(f"{asker} cannot use it")

    def __len__(self) -> int:
        _refuse("len() cannot give it (.size can)")

    def __getitem__(self, key: Any) -> NoReturn:
        _refuse("it cannot be indexed")

    def __repr__(self) -> str:
        return f"<traced {self.dtype} elements under a mask>"


class Positions(Traced):
    """`np.nonzero(mask)[dimension]`. Those of all dimensions, side by side, index just as the mask does."""

    precedence = -1
    form, dtype = "array", INT64

    def __init__(self, mask: TracedArray, dimension: int) -> None:
        self.mask, self.dimension = mask, dimension

    def mask_within(self, key: tuple[Any, ...], place: int) -> TracedArray:
        """The mask that this stands for, together with the entries of an index around its `place`."""
        neighbours = key[max(place - self.dimension, 0) :][: self.mask.ndim]
        found = [each.dimension for each in neighbours if isinstance(each, Positions) and each.mask is self.mask]
        return self.mask if place >= self.dimension and found == list(range(self.mask.ndim)) else self._refuse()

    @classmethod
    def call(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NoReturn:
        cls._refuse()

    @staticmethod
    def _refuse() -> NoReturn:
        raise TraceError(
            "the number of positions where a condition holds depends on the data, so they can only serve as an index, "
            "all together; for the first use np.argmax(condition), and otherwise np.where(condition, a, b)"
        )

    def value(self, asker: str, advice: str) -> NoReturn:
        self._refuse()

    def __getitem__(self, key: Any) -> NoReturn:
        self._refuse()

    def __len__(self) -> int:
        self._refuse()
