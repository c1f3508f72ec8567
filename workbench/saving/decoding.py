"""From a saved table back to objects. Nothing in the table is ever evaluated or imported as the user's code."""

import base64
import contextlib
import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.ir import Axis, DType, Int, Node, Scalar, Stored, Symbol
from workbench.ir.integers import Call, product, total
from workbench.ir.types import named_type
from workbench.saving.classes import construct, find_class, is_plain
from workbench.saving.plain import UndefinedTransform, Unsaved
from workbench.transforms import Transform
from workbench.transforms.base import KINDS, is_ours

type ReadArray = Callable[[int, DType, tuple[int, ...]], np.ndarray]


class Lost(Exception):
    """Something that the work needs is not in the table, or is unknown to this release. The message names it."""


def _pairs(parts: Sequence[Any]) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _sum(*parts: Any) -> Int:
    return total(product(monomial) * coefficient for monomial, coefficient in _pairs(parts).items())


def _objects(shape: tuple[int, ...], *elements: object) -> np.ndarray:
    return np.fromiter(elements, object, len(elements)).reshape(shape)


def _dtype(name: str) -> DType:
    if (dtype := named_type(str(name))).names is not None:
        raise ValueError(f"{name!r} is no element type")
    return dtype


_BUILDERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *parts: parts,
    "list": lambda *parts: list(parts),
    "set": lambda *parts: frozenset(parts),
    "dict": lambda *parts: _pairs(parts),
    "slice": slice,
    "float": float,
    "bytes": base64.b64decode,
    "dtype": _dtype,
    "number": lambda dtype, data: np.frombuffer(data, dtype)[0],
    "number type": lambda dtype: dtype.type,
    "objects": _objects,
    "stored": Stored,
    "symbol": Symbol,
    "axis": Axis,
    "call": Call,
    "sum": _sum,
    "scalar": Scalar,
}


class Decoder:
    """What cannot be rebuilt is lost, and so is whatever holds it, up to a node or a step.

    A node then runs its kernel in place of its operator, and a step stays in the history as a stand-in.
    """

    def __init__(self, read_array: ReadArray) -> None:
        self._builders = dict(_BUILDERS)
        self._builders.update({"array": read_array, "class": self._class, "own transform": self._own_transform})
        self._values: list[Any] = []
        self._lost: dict[int, str] = {}  # entry -> the thing at the root of the loss
        self._stand_ins: dict[str, type] = {}

    def decode(self, entries: Sequence[Any]) -> Any:
        """The value of the last entry."""
        for entry in entries:
            self._values.append(self._build(*entry) if isinstance(entry, list | tuple) else entry)
        if (reason := self._lost.get(len(entries) - 1)) is not None:
            raise Lost(reason)
        return self._values[-1]

    def _lose(self, what: str) -> Unsaved:
        self._lost[len(self._values)] = what
        return Unsaved(what)

    def _build(self, kind: str, *numbers: int) -> Any:
        parts = [self._values[number] for number in numbers]
        lost = {place: self._lost[number] for place, number in enumerate(numbers) if number in self._lost}
        if kind == "record":
            return self._record(parts, lost)
        if kind == "unsaved":
            return self._lose(str(parts[0]))
        if lost:
            placeholder = self._lose(next(iter(lost.values())))
            return self._builders[kind](*parts) if kind in ("tuple", "list", "set", "dict") else placeholder
        if kind == "member" and issubclass(parts[0], enum.Enum):
            return parts[0][parts[1]]
        if kind not in self._builders:
            return self._lose(f"an entry of the kind {kind!r}")
        return self._builders[kind](*parts)

    def _stand_in(self, name: str) -> type:
        if not name.isidentifier():
            raise ValueError(f"{name!r} is not the name of a class")
        if name not in self._stand_ins:
            self._stand_ins[name] = type(name, (UndefinedTransform,), {}, abstract=True)
        return self._stand_ins[name]

    def _class(self, name: str) -> Any:
        if kind := find_class(name):
            return kind
        return self._stand_in(name.rpartition(".")[2]) if name.startswith("transforms.") else self._lose(name)

    def _own_transform(self, name: str) -> type:
        return KINDS[name] if name in KINDS and not is_ours(KINDS[name]) else self._stand_in(name)

    def _record(self, parts: list[Any], lost: dict[int, str]) -> Any:
        kind, fields = parts[0], _pairs(parts[1:])
        if not all(name.isidentifier() for name in fields):
            raise ValueError(f"a field of {kind} has no proper name")
        lost_fields = {parts[place - 1] if place else "": reason for place, reason in lost.items()}
        if kind is Node and "op" in lost_fields and "kernel" not in lost_fields and not fields["kernel"].is_opaque:
            fields["op"] = fields["kernel"]
            del lost_fields["op"]
        if isinstance(kind, type) and issubclass(kind, Transform):
            return self._step(kind, fields, whole=not lost_fields)
        if lost_fields:
            return self._lose(next(iter(lost_fields.values())))
        if not is_plain(kind):
            raise ValueError(f"{kind!r} is not a class of plain data")
        try:
            return construct(kind, fields)
        except TypeError as error:
            return self._lose(f"a form of {kind.__name__} ({error})")

    def _step(self, kind: type, fields: dict[str, Any], *, whole: bool) -> Transform:
        if whole and not issubclass(kind, UndefinedTransform):
            # A class that has been redefined may reject its old parameters in any way. The history must still open.
            with contextlib.suppress(Exception):
                return construct(kind, fields)
        step: Transform = object.__new__(self._stand_in(kind.__name__))
        vars(step).update(fields)
        return step
