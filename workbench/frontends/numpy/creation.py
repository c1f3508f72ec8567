"""Arrays that a traced function makes for itself.

`np.zeros(n)` has no operand through which NumPy could tell the tracer, and a real array cannot be assigned traced
values. So within a trace, the user's own code gets a wrapper when it looks a constructor up in NumPy. The module's
contents never change: every other thread, and every library, gets the original.
"""

import dis
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from workbench.frontends.numpy.array import TracedArray, as_array, cast, run_now
from workbench.frontends.numpy.dispatch import Traced, dispatch, leaves, refuse
from workbench.frontends.numpy.functions.views import contiguous
from workbench.frontends.numpy.recorder import active
from workbench.frontends.numpy.source import TraceError, is_users_frame

_FROM_SIZES = "zeros ones eye identity tri indices arange logspace geomspace fromiter hanning hamming blackman"


def _is_traced(*values: Any) -> bool:
    return any(isinstance(each, Traced) for each in leaves(values))


def _from_sizes(original: Any, *args: Any, **kwargs: Any) -> Any:
    def real(value: Any) -> Any:
        if isinstance(value, Traced):
            return value.value(f"np.{original.__name__}", "sizes must follow from shapes and integer arguments")
        return value

    return run_now(original, tuple(map(real, args)), {name: real(value) for name, value in kwargs.items()})


def _empty(original: Any, *args: Any, **kwargs: Any) -> Any:
    return _from_sizes(_ORIGINALS["zeros"], *args, **kwargs)


def _full(original: Any, shape: Any, fill_value: Any, dtype: Any = None, **options: Any) -> Any:
    if not _is_traced(fill_value):
        return _from_sizes(original, shape, fill_value, dtype, **options)
    result = _empty(original, shape, dtype or as_array(fill_value).dtype, **options)
    result[...] = fill_value
    return result


def _linspace(original: Any, *args: Any, **kwargs: Any) -> Any:
    return dispatch(original, *args, **kwargs) if _is_traced(args) else run_now(original, args, kwargs)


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


def _default_rng(original: Any, seed: Any = None) -> Any:
    if seed is None:
        refuse(TraceError("these random numbers would be the same in every call; draw them outside, and pass them in"))
    return original(seed)


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_FROM_SIZES.split(), _from_sizes),
    **dict.fromkeys(("array", "asarray", "asanyarray", "ascontiguousarray", "asfortranarray"), _converted),
    "empty": _empty,
    "full": _full,
    "linspace": _linspace,
    "default_rng": _default_rng,
}


def _wrapper(original: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def constructor(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if active() is None else replacement(original, *args, **kwargs)

    return constructor


_ORIGINALS = {name: getattr(np.random if name == "default_rng" else np, name) for name in _REPLACEMENTS}
WRAPPER_BY_ID = {id(original): _wrapper(original, _REPLACEMENTS[name]) for name, original in _ORIGINALS.items()}


@functools.lru_cache(maxsize=1 << 10)
def _attributes_by_offset(code: CodeType) -> dict[int, str]:
    reads = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    return {each.offset: each.argval for each in dis.get_instructions(code) if each.opname in reads}


class _ModuleInTrace(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        value = ModuleType.__getattribute__(self, name)
        if id(value) not in WRAPPER_BY_ID or (graph := active()) is None:
            return value
        # Compiled code has no frame of its own, and would take a traced array's memory for a real one's. So the
        # user's frame must be at the very instruction that names the attribute.
        frame = sys._getframe(1)
        asked = is_users_frame(frame, graph.session.package) and _attributes_by_offset(frame.f_code).get(frame.f_lasti)
        return WRAPPER_BY_ID[id(value)] if asked == name else value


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
