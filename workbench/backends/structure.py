"""How the arguments and the result of a Python function nest, as plain data."""

from __future__ import annotations

import copy
import dataclasses
import uuid
import weakref
from collections import OrderedDict, namedtuple
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cache
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Leaf:
    """An input or an output of the graph. `form` is `array`, `scalar` (NumPy's) or `number` (Python's)."""

    name: str
    form: str = "array"


@dataclass(frozen=True)
class Fixed:
    """An argument whose value is part of the program, known by its `fingerprint`."""

    text: str


@dataclass(frozen=True)
class Literal:
    """A value that is always the same."""

    value: bool | int | float | str | None


@dataclass(frozen=True)
class Group:
    """A container. `kind` is `tuple`, `list`, `dict`, or the name of a class with the fields `keys`."""

    kind: str
    keys: tuple[Any, ...]
    items: tuple[Slot, ...]


type Slot = Leaf | Fixed | Literal | Group

_KNOWN_BY_TEXT = (type(None), int, float, complex, str, bytes, range, slice, np.generic, np.dtype, np.ufunc, Enum)
_tokens: dict[int, str] = {}
_immortal: list[object] = []


def contents(value: Any) -> tuple[str, dict[Any, Any]] | None:
    """The kind of a container and its items by key, or None for anything else."""
    kind = type(value)
    if kind in (tuple, list):
        return kind.__name__, dict(enumerate(value))
    if kind in (dict, OrderedDict):
        return "dict", value
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return kind.__name__, value._asdict()
    if kind is SimpleNamespace or (dataclasses.is_dataclass(kind) and hasattr(value, "__dict__")):
        return kind.__name__, vars(value)
    return None


def refilled(container: Any, items: dict[Any, Any]) -> Any:
    """A container of the same kind, with other items."""
    if isinstance(container, tuple | list):
        return getattr(container, "_make", type(container))(items.values())
    if isinstance(container, dict):
        return type(container)(items)
    twin = copy.copy(container)
    vars(twin).update(items)
    return twin


def renamed(slot: Slot, names: Mapping[str, str]) -> Slot:
    if isinstance(slot, Group):
        return Group(slot.kind, slot.keys, tuple(renamed(item, names) for item in slot.items))
    return Leaf(names[slot.name], slot.form) if isinstance(slot, Leaf) else slot


def assemble(group: Group, items: list[Any]) -> Any:
    """The container that a result is returned in."""
    if group.kind == "dict":
        return dict(zip(group.keys, items, strict=True))
    if group.kind in ("tuple", "list"):
        return tuple(items) if group.kind == "tuple" else items
    return _named_tuple(group.kind, group.keys)(*items)


@cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields)


def fingerprint(value: Any) -> str:
    """Text that is equal for two values only if a function cannot tell them apart."""
    if isinstance(value, _KNOWN_BY_TEXT) or (isinstance(value, type) and value.__module__ in ("numpy", "builtins")):
        return repr(value)
    if type(value) in (tuple, list):
        return f"{type(value).__name__}({', '.join(map(fingerprint, value))})"
    if isinstance(value, MethodType):
        return f"{fingerprint(value.__func__)} of {fingerprint(value.__self__)}"
    return f"<{type(value).__name__} {_token(value)}>"


def _token(value: object) -> str:
    """Unlike an address, it is never given to another object, in this process or in one that reopens saved work."""
    if id(value) not in _tokens:
        _tokens[id(value)] = uuid.uuid4().hex[:12]
        try:
            weakref.finalize(value, _tokens.pop, id(value), None)
        except TypeError:
            _immortal.append(value)
    return _tokens[id(value)]
