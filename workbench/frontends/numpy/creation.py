"""Arrays that a traced function makes for itself.

`np.zeros(n)` has no operand through which NumPy could tell the tracer, and a real array cannot be assigned traced
values. So within a trace, the user's own code gets a wrapper when it looks a constructor up in NumPy. The module's
contents never change: every other thread, and every library, gets the original.
"""

import dis
import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from workbench.frontends.numpy.array import TracedArray, as_array, cast, run_now
from workbench.frontends.numpy.dispatch import HANDLERS, Traced, dispatch, leaves, refuse
from workbench.frontends.numpy.elementwise import operand, result_type
from workbench.frontends.numpy.functions.views import contiguous
from workbench.frontends.numpy.recorder import active
from workbench.frontends.numpy.source import TraceError, is_users_frame

_FROM_SIZES = "zeros ones eye identity tri indices arange linspace logspace geomspace fromiter hanning hamming blackman"
_TAKE_A_SEED = (np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence)


def _is_traced(*values: Any) -> bool:
    return any(isinstance(each, Traced) for each in leaves(values))


def _from_sizes(original: Any, *args: Any, **kwargs: Any) -> Any:
    """NumPy computes it now, unless it is one that can be traced and has traced operands."""
    is_traced = original in HANDLERS and _is_traced(*args, *kwargs.values())
    return dispatch(original, *args, **kwargs) if is_traced else run_now(original, args, kwargs)


def _empty(original: Any, *args: Any, **kwargs: Any) -> Any:
    return run_now(_ORIGINALS["zeros"], args, kwargs)


def _full(original: Any, shape: Any, fill_value: Any, dtype: Any = None, **options: Any) -> Any:
    if not _is_traced(fill_value):
        return run_now(original, (shape, fill_value, dtype), options)
    result = _empty(original, shape, dtype or as_array(fill_value).dtype, **options)
    result[...] = fill_value
    return result


def _converted(original: Any, value: Any, dtype: Any = None, **options: Any) -> Any:
    """`np.array`, `np.asarray` and their relatives."""
    if not _is_traced(value):
        return run_now(original, (value, dtype), options)
    if isinstance(value, Traced) and not isinstance(value, TracedArray):
        return value if dtype is None else value.astype(dtype)
    array = as_array(value, dtype)
    if array.known is not None and (array.dtype.kind not in "biuf" or np.dtype(dtype).kind not in "biuf"):
        return run_now(original, (array, dtype), options)
    result = cast(array, dtype or array.dtype)
    order = {"ascontiguousarray": "C", "asfortranarray": "F"}.get(original.__name__, options.get("order"))
    if array.form != "array" or options.get("copy", original.__name__ == "array"):
        result = result.snapshot()
    if result is not array:
        result.storage.row_major = order == "C" or (order != "F" and array.in_row_major_order)
    elif order in ("C", "F"):
        result = contiguous(array) if order == "C" else contiguous(array.T).T
    rank = options.get("ndmin", int(original.__name__ in ("ascontiguousarray", "asfortranarray")))
    return result[(*[None] * (rank - result.ndim), ...)] if rank > result.ndim else result


def _seeded(original: Any, *args: Any, **kwargs: Any) -> Any:
    if all(each is None for each in (*args, *kwargs.values())):
        refuse(TraceError("these random numbers would be the same in every call; draw them outside, and pass them in"))
    return original(*args, **kwargs)


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "empty": _empty,
    "full": _full,
    "default_rng": _seeded,
}
_REPLACEMENTS |= dict.fromkeys(_FROM_SIZES.split(), _from_sizes)
_REPLACEMENTS |= dict.fromkeys(("array", "asarray", "asanyarray", "ascontiguousarray", "asfortranarray"), _converted)


def _wrapper(original: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def constructor(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if active() is None else replacement(original, *args, **kwargs)

    return constructor


_ORIGINALS = {name: getattr(np.random if name == "default_rng" else np, name) for name in _REPLACEMENTS}
WRAPPER_BY_ID = {id(original): _wrapper(original, _REPLACEMENTS[name]) for name, original in _ORIGINALS.items()}


def _called(original: Any, *args: Any, **kwargs: Any) -> Any:
    """NumPy looks for traced arrays neither inside lists nor in what its scalar types are given."""
    if original is np.ndarray:
        return _empty(original, *args, **kwargs)
    if isinstance(original, type) and issubclass(original, _TAKE_A_SEED):
        return _seeded(original, *args, **kwargs)
    if args and isinstance(original, type) and _is_traced(args[0]):
        return _converted(np.array, args[0], original)[()] if isinstance(args[0], list) else args[0].astype(original)
    if args and original not in _OF_SEQUENCES and type(args[0]) in (list, tuple) and _holds_arrays(args[0]):
        args = (as_array(args[0]), *args[1:])
    return original(*args, **kwargs)


def _holds_arrays(items: Any) -> bool:
    return any(isinstance(each, TracedArray) and each.known is None for each in leaves(items))


class _Callee:
    """A function of NumPy's, or a ufunc whose method is wanted, on its way to being called."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _called(self._original, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return _Callee(getattr(self._original, name))


class _Subscripted:
    """`np.mgrid`, `np.ogrid`, `np.r_` or `np.c_`."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if not _is_traced(key) or any(isinstance(part, str) for part in parts):
            return run_now(self._original.__getitem__, (key,), {})
        parts = tuple(np.r_[part] if isinstance(part, slice) else part for part in parts)
        dtype = result_type(*map(operand, parts))
        arrays = [cast(as_array(part), dtype) for part in parts]
        return np.column_stack(arrays) if self._original is np.c_ else np.concatenate(list(map(np.atleast_1d, arrays)))


_SUBSCRIPTED = {id(each): _Subscripted(each) for each in (np.mgrid, np.ogrid, np.r_, np.c_)}
_OF_SEQUENCES = {np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack, np.block, np.select}


@functools.lru_cache(maxsize=1 << 10)
def _lookups(code: CodeType) -> dict[int, tuple[str, bool]]:
    """By offset, each attribute that the code looks up, and whether a call starts with it."""

    def start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
        return (where.lineno, where.col_offset) if (where := instruction.positions) else (None, None)

    listing = list(dis.get_instructions(code))
    calls = {start(each) for each in listing if each.opname.startswith("CALL") and None not in start(each)}
    reads = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    # Once Python 3.12 has specialised a lookup, its frame points into the inline cache behind the instruction.
    return {
        offset: (each.argval, start(each) in calls)
        for each, following in itertools.pairwise(listing)
        if each.opname in reads
        for offset in range(each.offset, following.offset, 2)
    }


def _is_intercepted(value: Any) -> bool:
    if isinstance(value, type):
        return value is np.ndarray or issubclass(value, (np.number, np.bool_, *_TAKE_A_SEED))
    return isinstance(value, np.ufunc | type(np.sum))


class _ModuleInTrace(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        value = ModuleType.__getattribute__(self, name)
        if (graph := active()) is None or not is_users_frame(frame := sys._getframe(1), graph.session.package):
            return value
        # Compiled code has no frame of its own, and would take a traced array's memory for a real one's. So the
        # user's frame must be at the very instruction that names the attribute.
        asked, is_called = _lookups(frame.f_code).get(frame.f_lasti, ("", False))
        if asked != name:
            return value
        stand_in = WRAPPER_BY_ID.get(id(value)) or _SUBSCRIPTED.get(id(value))
        return stand_in or (_Callee(value) if is_called and _is_intercepted(value) else value)


_lock = threading.Lock()
_displaced: list[list[type]] = []  # for each trace in progress, the classes that the modules had before it


@contextmanager
def constructors_wrapped() -> Iterator[None]:
    modules = (np, np.random)
    with _lock:
        _displaced.append([type(module) for module in modules])
        for module in modules:
            module.__class__ = _ModuleInTrace
    try:
        yield
    finally:
        with _lock:
            for module, kind in zip(modules, _displaced.pop(), strict=True):
                module.__class__ = kind
