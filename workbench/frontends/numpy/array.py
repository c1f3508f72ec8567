"""The array that a traced function is given."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workbench.frontends.numpy.dispatch import HANDLERS, VIEWS, Formula, Traced, dispatch, handle, leaves
from workbench.frontends.numpy.recorder import check_dtype, recorder
from workbench.frontends.numpy.rehearsal import rehearse
from workbench.frontends.numpy.source import TraceError
from workbench.frontends.numpy.storage import FOREIGN, Cut, Extents, Permuted, Picked, Reshaped, Step, Storage
from workbench.ir import Scalar
from workbench.ops import Tensor, pointwise


class TracedArray(Traced):
    """A view of a storage. Its shape and type are always known; its values are if they depend on no argument."""

    precedence = 1

    def __init__(self, storage: Storage, steps: tuple[Step, ...] = (), shape: Extents | None = None) -> None:
        self.storage, self.steps = storage, steps
        self._shape, self.dtype, self.form = storage.shape if shape is None else shape, storage.dtype, "array"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Code that asks `isinstance(x, np.ndarray)` must take the path that it takes with NumPy."""
        if self.form == "array":
            return np.ndarray
        return self.dtype.type if self.form == "scalar" else type(self.dtype.type().item())

    @property
    def shape(self) -> Extents:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def T(self) -> Any:
        return dispatch(np.transpose, self)

    @property
    def mT(self) -> Any:
        return dispatch(np.swapaxes, self, -1, -2)

    @property
    def real(self) -> Any:
        return dispatch(np.real, self)

    @property
    def flat(self) -> Flat:
        return Flat(self)

    @property
    def known(self) -> np.ndarray | None:
        """The real array, if its values depend on no argument."""
        array = self.storage.known
        return None if array is None or any(type(step) is Picked for step in self.steps) else self.view_of(array)

    def view_of(self, array: np.ndarray) -> np.ndarray:
        for step in self.steps:
            array = step.of_array(array)
        return array

    @property
    def in_row_major_order(self) -> bool:
        """Whether NumPy is sure to lay out what is computed from this in row-major order."""
        return self.ndim < 2 or (self.storage.row_major and all(type(s) in (Cut, Reshaped, Picked) for s in self.steps))

    @property
    def tensor(self) -> Tensor:
        """Its present value."""
        return self.storage.read(self.steps) if (array := self.known) is None else recorder().known(array)

    def through(self, step: Step, shape: Extents) -> TracedArray:
        """A view of this view."""
        steps, last = self.steps, self.steps[-1] if self.steps else None
        if isinstance(step, Cut) and isinstance(last, Cut):
            steps, step = steps[:-1], step.within(last)
        elif isinstance(step, Reshaped) and isinstance(last, Reshaped):
            steps = steps[:-1]
        elif isinstance(step, Permuted) and isinstance(last, Permuted):
            steps, step = steps[:-1], Permuted(tuple(last.order[d] for d in step.order))
        unmoved = isinstance(step, Permuted) and step.order == tuple(range(len(shape)))
        return TracedArray(self.storage, steps if unmoved else (*steps, step), shape)

    def snapshot(self) -> TracedArray:
        """A copy, which costs the program nothing: values in the graph never change."""
        return TracedArray(Storage(self.tensor if (array := self.known) is None else array.copy()))

    def check_writable(self) -> None:
        if self.form != "array":
            raise TypeError("a scalar cannot be written to")
        if not all(step.writable for step in self.steps):
            raise ValueError("assignment destination is read-only")
        self.storage.will_change()

    def assign(self, value: Any) -> None:
        """`self[...] = value`."""
        self.check_writable()
        tensor = fitted(value, self.dtype, self.shape).tensor
        if self.size:
            self.storage.write(self.steps, tensor)

    @classmethod
    def pointwise(cls, name: str, formula: Formula, operands: Sequence[Any]) -> Any:
        np.broadcast_shapes(*(each.shape for each in operands if not isinstance(each, Scalar)))  # NumPy's own error
        tensors: list[Any] = [each if isinstance(each, Scalar) else each.tensor for each in operands]
        if not any(isinstance(each, Tensor) for each in tensors):
            tensors[0] = recorder().known(np.asarray(tensors[0].constant))
        return computed(pointwise(name, formula, *tensors))

    @classmethod
    def call(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function in VIEWS:
            return handle(function, args, kwargs)
        operands = [each for each in leaves([args, list(kwargs.values())]) if isinstance(each, Traced | np.ndarray)]
        if all(not isinstance(each, TracedArray) or each.known is not None for each in operands):
            return run_now(function, args, kwargs)
        args, kwargs = _out_by_name(function, args, kwargs)
        out = None
        if not isinstance(function, np.ufunc) or function.signature:  # a plain ufunc's handler sees to both itself
            out = kwargs.pop("out", None)
            has_handler = function in HANDLERS or isinstance(getattr(function, "__self__", None), np.ufunc)
            if has_handler and all(isinstance(each, TracedArray | np.ndarray) for each in operands):
                rehearse(function, args, kwargs)
        result = handle(function, args, kwargs)
        if not all(
            each.in_row_major_order if isinstance(each, TracedArray) else each.flags.c_contiguous for each in operands
        ):
            for each in leaves(result):
                if isinstance(each, TracedArray) and all(
                    each.storage is not getattr(x, "storage", None) for x in operands
                ):
                    each.storage.row_major = False
        return result if out is None else deliver(result, next(leaves(out)))

    def value(self, asker: str, advice: str) -> Any:
        return super().value(asker, advice) if (array := self.known) is None else array

    def depends_on(self) -> frozenset[str]:
        return recorder().inputs_behind(self.tensor.name)

    def __getitem__(self, key: Any) -> Any:
        return dispatch(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        dispatch(operator.setitem, self, key, value)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __copy__(self) -> Any:
        return dispatch(np.copy, self)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__copy__()

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"


class Flat:
    """`a.flat`: the elements in row-major order, whatever the strides."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __getitem__(self, key: Any) -> Any:
        return self.array.flatten()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        elements = self.array.flatten()
        elements[key] = value
        self.array[...] = elements.reshape(self.array.shape)

    def __len__(self) -> int:
        return self.array.size

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))


@functools.cache
def _parameters(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def _out_by_name(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Handlers never see `out`, so it and the arguments after it cannot stay positional."""
    names = _parameters(function) if function in HANDLERS else []
    place = names.index("out") if "out" in names else len(args)
    return args[:place], dict(zip(names[place:], args[place:], strict=False)) | kwargs


def computed(tensor: Tensor) -> Any:
    """A new array; or, as NumPy gives for no dimensions, a scalar."""
    result = TracedArray(Storage(tensor))
    result.form = "array" if tensor.rank else "scalar"
    return result


def foreign(array: np.ndarray) -> TracedArray:
    """An array from outside the function."""
    view = array.view(np.ndarray)
    view.flags.writeable = False
    return TracedArray(Storage(view, read_only=FOREIGN))


def as_array(value: Any, dtype: Any = None) -> Any:
    """`np.asarray`, for anything that may hold traced arrays. Only Python's own numbers are converted to `dtype`."""
    if isinstance(value, TracedArray):
        return value
    if isinstance(value, Traced):
        value.value("this", "keep to elementwise operations")
    if any(isinstance(each, Traced) for each in leaves(value)):
        return dispatch(np.stack, [as_array(item, dtype) for item in value])
    if isinstance(value, np.ndarray):
        if type(value) not in (np.ndarray, np.memmap):
            raise TraceError(f"a {type(value).__name__} cannot be traced; use a plain array")
        return foreign(value)
    return TracedArray(Storage(np.array(value, None if isinstance(value, np.generic) else dtype)))


def cast(array: TracedArray, dtype: Any) -> Any:
    """The array itself, if it has this type."""
    check_dtype(dtype := np.dtype(dtype))
    if dtype == array.dtype:
        return array
    return TracedArray(Storage(array.tensor.cast(dtype) if (known := array.known) is None else known.astype(dtype)))


def fitted(value: Any, dtype: np.dtype[Any], shape: Extents) -> Any:
    """What is assigned to an array of this type and shape, not yet broadcast."""
    array = cast(as_array(value, dtype), dtype)
    extra = max(array.ndim - len(shape), 0)
    own = array.shape[extra:]
    if array.shape[:extra] != (1,) * extra or any(
        n not in (1, m) for n, m in zip(own[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"could not broadcast input array from shape {array.shape} into shape {shape}")
    return array.through(Reshaped(own), own) if extra else array


def deliver(result: Any, out: Any, casting: Any = "same_kind") -> Any:
    """Write a result to `out=`."""
    if not isinstance(out, Traced):
        raise TraceError(FOREIGN)
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise TypeError(f"cannot cast the result from {result.dtype} to {out.dtype} with casting rule {casting!r}")
    out.assign(result)
    return out


def _unwrapped(value: Any, asker: str, wrappers: dict[int, tuple[np.ndarray, Any]]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_unwrapped(item, asker, wrappers) for item in value)
    advice = "sizes must follow from shapes and integer arguments, and np.array and np.concatenate can join data"
    real = value.value(asker, advice) if isinstance(value, Traced) else value
    if isinstance(real, np.ndarray):
        wrappers[id(real)] = real, value
    return real


def _wrapped(value: Any, wrappers: dict[int, tuple[np.ndarray, Any]]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_wrapped(item, wrappers) for item in value)
    if type(value) is not np.ndarray:
        return value
    if id(value) in wrappers:
        return as_array(wrappers[id(value)][1])
    sharers = [wrapper for real, wrapper in wrappers.values() if np.may_share_memory(real, value)]
    if any(not isinstance(each, TracedArray) or each.storage.read_only for each in sharers):
        return foreign(value)
    result = TracedArray(Storage(value))
    for each in sharers:
        each.storage.may_alias(result.storage)
    return result


def run_now(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Let NumPy itself compute what depends on no argument. The result can later be written traced values."""
    for out in leaves(kwargs.get("out")):
        if out is not None:
            as_array(out).check_writable()
    wrappers: dict[int, tuple[np.ndarray, Any]] = {}
    asker = f"np.{function.__name__}" if hasattr(np, function.__name__) else "this"
    real_kwargs = {name: _unwrapped(value, asker, wrappers) for name, value in kwargs.items()}
    return _wrapped(function(*_unwrapped(args, asker, wrappers), **real_kwargs), wrappers)
