"""Noticing that something which a function reads, other than its arguments, has changed since it was traced."""

import collections
import functools
import operator
import os
import random
import sys
from collections.abc import Callable, Iterable, Mapping
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from workbench.frontends.numpy.array import TracedArray
from workbench.frontends.numpy.closures import cell_value, instructions, is_users_function
from workbench.frontends.numpy.dispatch import Traced
from workbench.frontends.numpy.source import TraceError, is_users

MOST_WATCHED = 100_000
_MISSING = object()
_IMMUTABLE = (type(None), int, float, complex, str, bytes, np.generic, np.dtype, np.ufunc, range)
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)

type Check = Callable[[], bool]


def _generator_state(generator: Any) -> str:
    if isinstance(generator, random.SystemRandom):
        return ""
    if isinstance(generator, random.Random):
        return repr(generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return repr(generator.get_state(legacy=False))
    return repr(getattr(generator, "bit_generator", generator).state)


def _same_array(array: Any) -> Check:
    """A byte array compares with any contiguous buffer at the speed of memory, and without a temporary."""

    def contents() -> tuple[Any, ...]:
        real = np.asarray(array)
        return real.shape, real.dtype, real.tobytes() if real.dtype.hasobject else real.ravel().view(np.uint8).data

    shape, dtype, data = contents()
    kept = (shape, dtype, bytearray(data))
    return lambda: kept == contents()


def _same_items(container: Any) -> Check:
    def items() -> list[Any]:
        return [*container.keys(), *container.values()] if isinstance(container, Mapping) else list(container)

    kept = items()
    return lambda: len(now := items()) == len(kept) and all(map(_is_same, now, kept))


def _still_lacks(namespace: Mapping[str, Any], names: set[str]) -> bool:
    """A new attribute could hide an inherited one."""
    return namespace.keys().isdisjoint(names)


def _is_same(now: Any, kept: Any) -> bool:
    return now is kept or (type(now) is type(kept) and type(now) in (int, float, str) and repr(now) == repr(kept))


class Watch:
    """Everything within reach of some objects: globals, closures, defaults, attributes, items and arrays' contents.

    The user's own functions, classes and objects are followed in full. Modules, and the objects of libraries, are
    followed only through the attribute names that the user's code mentions.
    """

    def __init__(self, roots: Mapping[str, Any], package: str) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._package = package
        self._checks: list[Check] = []
        self._data: list[tuple[str, Check]] = []  # of arrays' contents
        self._generators: list[tuple[str, Check]] = []
        self._seen: dict[int, Any] = {}
        self._pending = list(roots.items())
        self._mentioned: set[str] = set()
        self._by_name: list[tuple[str, Mapping[str, Any], set[str]]] = []  # each with the names followed so far
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            for path, namespace, followed in self._by_name:
                self._follow_names(path, namespace, (self._mentioned & namespace.keys()) - followed)
                followed |= self._mentioned
        for _, namespace, _ in self._by_name:
            self._checks.append(functools.partial(_still_lacks, namespace, self._mentioned - namespace.keys()))

    def is_current(self) -> bool:
        return all(map(operator.call, self._checks)) and all(check() for _, check in self._data)

    def check_no_effects(self) -> None:
        """Refuse what the function has just done that a compiled program would not do again."""
        for path, check in self._generators:
            if not check():
                raise TraceError(
                    f"the function draws random numbers from {path}, and they would be the same in every call; "
                    "draw them outside, and pass them in"
                )
        for path, check in self._data:
            if not check():
                raise TraceError(f"the function writes to {path}, which is not an argument; pass it as one")

    def _follow(self, path: str, get: Callable[[], Any]) -> None:
        kept = get()
        self._checks.append(lambda: (now := get()) is kept or _is_same(now, kept))
        self._pending.append((path, kept))

    def _follow_names(self, path: str, namespace: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in sorted(names):
            self._follow(f"{path}.{name}" if path else name, functools.partial(namespace.get, name, _MISSING))

    def _is_users(self, module_name: str) -> bool:
        namespace = vars(sys.modules[module_name]) if module_name in sys.modules else {}
        if module_name in sys.builtin_module_names:
            return False
        return is_users(namespace.get("__file__") or "", namespace, self._package)

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, TracedArray):
            value = value.known
        if isinstance(value, (Traced, *_IMMUTABLE)) or value is _MISSING or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if len(self._seen) > MOST_WATCHED:
            raise TraceError(
                f"the function can reach over {MOST_WATCHED:,} objects, such as {path}; pass what it needs"
            )
        if isinstance(value, _GENERATORS):
            state = _generator_state(value)
            self._generators.append((path, lambda: _generator_state(value) == state))
        elif isinstance(value, FunctionType):
            self._visit_function(path, value)
        elif isinstance(value, ModuleType):
            if self._is_users(value.__name__) or value in (np, np.random, random, os):
                self._visit_module(path, value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, np.ndarray):
            self._data.append((path, _same_array(value)))
            self.arrays[path] = value
        else:
            self._visit_object(path, value)

    def _visit_function(self, path: str, function: FunctionType) -> None:
        code = function.__code__
        if not is_users_function(function, self._package):
            self._pending.append((path, getattr(function, "__wrapped__", None)))
            return
        for part in ("__code__", "__defaults__", *["__kwdefaults__"] * bool(code.co_kwonlyargcount)):
            self._follow(f"{path}.{part}", functools.partial(getattr, function, part))
        used = list(instructions(code))
        self._follow_names("", function.__globals__, {each.argval for each in used if each.opname == "LOAD_GLOBAL"})
        self._mentioned.update(each.argval for each in used if isinstance(each.argval, str))
        self._pending += [(each.argval, sys.modules.get(each.argval)) for each in used if each.opname == "IMPORT_NAME"]
        if vars(function):
            self._by_name.append((path, vars(function), set()))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._follow(name, functools.partial(cell_value, cell, _MISSING))

    def _visit_module(self, path: str, module: ModuleType) -> None:
        """Of libraries, only the global random generators and the environment are taken to change."""
        if module is np:
            self._pending.append((f"{path}.random", np.random))
        elif module in (np.random, random):
            self._pending.append((path, module.random.__self__))
        else:
            self._by_name.append((path, {"environ": os.environ} if module is os else vars(module), set()))

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if self._is_users(base.__module__):
                special = [name for name, value in vars(base).items() if name[:2] == "__" and callable(value)]
                self._follow_names(base.__name__, vars(base), special)
                self._by_name.append((base.__name__, vars(base), set()))

    def _visit_object(self, path: str, value: Any) -> None:
        kind = type(value)
        if isinstance(value, Mapping | list | tuple | set | frozenset | collections.deque | bytearray):
            if not isinstance(value, tuple | frozenset):
                self._checks.append(_same_items(value))
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            self._pending += [(f"{path}[{key!r}]", item) for key, item in items if not isinstance(item, _IMMUTABLE)]
        elif isinstance(
            value, MethodType | BuiltinMethodType | functools.partial | property | staticmethod | classmethod
        ):
            parts = ("__self__", "__func__", "func", "args", "keywords", "fget")
            self._pending += [(path, getattr(value, part, None)) for part in parts]
        elif hasattr(kind, "__array__") and not self._is_users(kind.__module__):
            self._visit_array_like(path, value)
        self._pending.append((kind.__name__, kind))
        for slot in getattr(kind, "__slots__", ()) if self._is_users(kind.__module__) else ():
            self._follow(f"{path}.{slot}", functools.partial(getattr, value, slot, _MISSING))
        if isinstance(namespace := getattr(value, "__dict__", None), dict):
            self._pending.append((path, namespace.get("__wrapped__")))
            if kind is SimpleNamespace or self._is_users(kind.__module__):
                size = len(namespace)
                self._checks.append(lambda: len(namespace) == size)
                self._follow_names(path, namespace, map(str, namespace))
            else:
                self._by_name.append((path, namespace, set()))

    def _visit_array_like(self, path: str, value: Any) -> None:
        try:
            self._data.append((path, _same_array(value)))
        except (TypeError, ValueError, RuntimeError):
            self._checks.append(lambda: False)  # its contents cannot be seen, so it may always have changed
