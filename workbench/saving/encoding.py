"""From objects to a flat table that JSON can hold. `docs/saved-work.md` describes the entries.

An entry is a JSON literal, or `[kind, *parts]` where each part is the number of an earlier entry. What several
versions share is one object, and so one entry.
"""

import base64
import dataclasses
import enum
import inspect
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from workbench.ir import Axis, Constant, Scalar, Symbol
from workbench.ir.integers import Call, Expr
from workbench.saving.classes import is_plain, saved_name
from workbench.saving.plain import Unsaved, fields_of
from workbench.transforms import Transform
from workbench.transforms.base import is_ours

_COLLECTIONS: dict[Any, str] = {tuple: "tuple", list: "list", frozenset: "set", set: "set"}


def _flat(pairs: Iterable[tuple[Any, Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(pairs))


def _is_literal(value: object) -> bool:
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))


class Encoder:
    """`add` a value, then write `entries` and `arrays`."""

    def __init__(self) -> None:
        self.entries: list[Any] = []
        self.arrays: list[np.ndarray] = []
        self._by_identity: dict[int, tuple[int, object]] = {}  # holds each object, so that no other takes its id
        self._by_content: dict[object, int] = {}

    def add(self, root: object) -> int:
        """The number of a value's entry. Bodies and chains of folded constants are too deep for recursion."""
        open_parts: dict[int, list[Any]] = {}
        pending = [(root, False)]
        while pending:
            value, ready = pending.pop()
            if ready:
                kind, *parts = open_parts.pop(id(value))
                self._enter(value, (kind, *(self._by_identity[id(part)][0] for part in parts)))
            elif id(value) in self._by_identity:
                continue
            elif _is_literal(value):
                self._enter(value, value)
            elif id(value) in open_parts:
                self._enter(value, ("unsaved", self.add("...")))  # it holds itself
            else:
                open_parts[id(value)] = kind, *parts = self._parts(value)
                pending.append((value, True))
                pending += [(part, False) for part in reversed(parts) if id(part) not in self._by_identity]
        return self._by_identity[id(root)][0]

    def _enter(self, value: object, entry: Any) -> None:
        # As text, 1, 1.0 and True stay apart, and so do the two zeros.
        key: object = entry if isinstance(entry, tuple) else repr(entry)
        if isinstance(value, Constant):
            key = id(value)  # a graph tells equal weights apart
        if (number := self._by_content.setdefault(key, len(self.entries))) == len(self.entries):
            self.entries.append(entry)
        self._by_identity[id(value)] = number, value

    def _parts(self, value: Any) -> list[Any]:
        if kind := _COLLECTIONS.get(type(value)):
            return [kind, *(sorted(value, key=repr) if kind == "set" else value)]
        match value:
            case Scalar():
                return ["scalar", value.op, value.dtype, value.args, value.data]
            case Symbol():
                return ["symbol", value.name]
            case Axis():
                return ["axis", value.name, value.extent]
            case Call():
                return ["call", value.kind, value.left, value.right]
            case Expr():
                return ["sum", *_flat(value.terms.items())]
            case np.dtype() if value.names is None:
                return ["dtype", value.str if value.kind in "SU" else value.name]
            case np.generic():
                return ["number", value.dtype, value.tobytes()]
            case np.ndarray():
                return self._array_parts(value)
            case type():
                return self._class_parts(value)
            case enum.Enum() if is_ours(type(value)):
                return ["member", type(value), value.name]
            case float() if not math.isfinite(value):
                return ["float", str(float(value))]
            case bytes():
                return ["bytes", base64.b64encode(value).decode()]
            case slice():
                return ["slice", value.start, value.stop, value.step]
            case Mapping():
                return ["dict", *_flat(value.items())]
            case Constant() if not (is_plain(type(value)) and is_ours(type(value))):
                return ["stored", value.array()]
            case Transform():
                return ["record", type(value), *_flat(fields_of(value).items())]
            case _ if dataclasses.is_dataclass(value) and is_ours(type(value)) and not isinstance(value, Unsaved):
                return ["record", type(value), *_flat(fields_of(value).items())]
        return ["unsaved", value.__name__ if inspect.isroutine(value) else repr(value)]

    def _array_parts(self, array: np.ndarray) -> list[Any]:
        if array.dtype.hasobject:
            return ["objects", array.shape, *array.flat]
        self.arrays.append(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("=")))
        return ["array", len(self.arrays) - 1, self.arrays[-1].dtype, array.shape]

    @staticmethod
    def _class_parts(kind: type) -> list[Any]:
        if issubclass(kind, np.generic):
            return ["number type", np.dtype(kind)]
        if is_ours(kind):
            return ["class", saved_name(kind)]
        return ["own transform" if issubclass(kind, Transform) else "unsaved", kind.__name__]
