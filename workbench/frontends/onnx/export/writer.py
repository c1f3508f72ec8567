"""Collecting ONNX nodes. Names are given at the end, once it is known which nodes and values are needed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper

from workbench.errors import WorkbenchError
from workbench.frontends.onnx.declared import accepts
from workbench.frontends.onnx.export.unfusing import Unfused
from workbench.ir import Constant, DType, Graph, Int, Node, Stored, Symbol, TensorType
from workbench.ir.integers import Call, is_nonnegative, substitute, terms_of
from workbench.ir.regions import DYNAMIC
from workbench.ir.types import INT64


class NoForm(WorkbenchError):
    """ONNX cannot say this. The message completes "it has no ONNX form, because..."."""


@dataclass(eq=False)
class Wire:
    """An ONNX value. `name` is what it would like to be called."""

    dtype: DType
    name: str = ""
    constant: Constant | None = None
    declared: onnx.TypeProto | None = None  # what the source model says of a value whose type is dynamic here


@dataclass(eq=False)
class Operation:
    op: str
    inputs: Sequence[Wire | None]
    outputs: Sequence[Wire]
    name: str
    attributes: dict[str, Any] = field(default_factory=dict)
    source: onnx.ModelProto | None = None  # a model to copy in, with these inputs and outputs


@dataclass(eq=False)
class Body:
    """A whole ONNX graph, or the value of a graph attribute."""

    operations: Sequence[Operation]
    inputs: Sequence[tuple[Wire, TensorType]]
    outputs: Sequence[tuple[Wire, TensorType]]


@dataclass
class Shared:
    """What all the graphs of one model have in common."""

    opsets: dict[str, int]
    fixed: dict[Symbol, Int] = field(default_factory=dict)
    bodies: dict[Graph, Unfused] = field(default_factory=dict)
    weights: dict[Constant, Wire] = field(default_factory=dict)
    spelled_out: dict[Wire, Node] = field(default_factory=dict)  # the results of nodes that were written as their maps


def element_type(dtype: DType) -> int:
    try:
        return int(helper.np_dtype_to_tensor_dtype(dtype))
    except (KeyError, ValueError):
        raise NoForm(f"ONNX has no element type {dtype}") from None


@cache
def _accepts(op: str, opset: int, position: int, dtype: DType) -> bool:
    element_type(dtype)  # refuses one that ONNX lacks
    return accepts(onnx.defs.get_schema(op, opset), position, dtype)


class Writer:
    """The nodes of one graph. An operation that has been written already is not written again."""

    def __init__(self, shared: Shared, parent: Writer | None = None) -> None:
        self.shared = shared
        self.operations: list[Operation] = []
        self.stem = ""  # the name of the node that is being written
        self._written: dict[object, Sequence[Wire]] = {}
        self._literals: dict[object, Wire] = {}
        self._extents: dict[Symbol, tuple[Wire, int]] = dict(parent._extents) if parent else {}

    def many(
        self, op: str, inputs: Sequence[Wire | None], dtypes: Sequence[DType], **attributes: Any
    ) -> Sequence[Wire]:
        """A standard operator with outputs of these types."""
        for position, wire in enumerate(inputs):
            if wire and wire.dtype != DYNAMIC.dtype and not _accepts(op, self.shared.opsets[""], position, wire.dtype):
                raise NoForm(f"ONNX's {op} does not take {wire.dtype}")
        given = (id(value) if isinstance(value, Body) else repr(value) for value in attributes.values())
        if (key := (op, *inputs, *map(str, dtypes), *attributes, *given)) not in self._written:
            self._written[key] = outputs = [Wire(dtype) for dtype in dtypes]
            self.operations.append(Operation(op, inputs, outputs, self.stem, attributes))
        return self._written[key]

    def op(self, op: str, first: Wire, *others: Wire | None, dtype: DType | None = None, **attributes: Any) -> Wire:
        """A standard operator with one output, by default of its first input's type."""
        return self.many(op, [first, *others], [first.dtype if dtype is None else dtype], **attributes)[0]

    def needs_opset(self, version: int) -> None:
        """What is written means the same in every opset from the oldest on, so the opset can rise at any time."""
        if version > onnx.defs.onnx_opset_version():
            raise NoForm(f"it needs opset {version}, which is newer than the installed onnx")
        self.shared.opsets[""] = max(self.shared.opsets[""], version)

    def weight(self, name: str, constant: Constant) -> Wire:
        return self.shared.weights.setdefault(constant, Wire(constant.type.dtype, name, constant))

    def literal(self, value: Any, dtype: DType = INT64) -> Wire:
        array = np.array(value, dtype)
        if (key := (dtype, array.shape, array.tobytes())) not in self._literals:
            self._literals[key] = Wire(dtype, "constant", Stored(array))
        return self._literals[key]

    def cast(self, x: Wire, dtype: DType) -> Wire:
        # Our casts overflow, and ONNX's to 8-bit floats would by default stop at the greatest value.
        overflow = {"saturate": 0} if "float8" in dtype.name else {}
        return x if x.dtype == dtype else self.op("Cast", x, dtype=dtype, to=element_type(dtype), **overflow)

    def declare(self, wire: Wire, found: TensorType, *, anew: bool = False) -> None:
        """Let a value's shape give the sizes that it holds: those that none gives yet, or all `anew`."""
        for dimension, extent in enumerate(found.shape):
            if isinstance(extent, Symbol) and (anew or extent not in self._extents):
                self._extents[extent] = wire, dimension

    def known(self, value: Int) -> Int:
        return substitute(value, self.shared.fixed)

    def size(self, value: Int, axes: dict[Any, Wire] | None = None) -> Wire:
        """An integer expression as int64: a scalar, or what the wires of its `axes` broadcast to."""
        result = None
        for monomial, coefficient in terms_of(value if axes else self.known(value)).items():
            factors = [self._atom(atom, axes) for atom in monomial]
            term, *rest = factors if coefficient == 1 and factors else [self.literal(coefficient), *factors]
            for factor in rest:
                term = self.op("Mul", term, factor)
            result = term if result is None else self.op("Add", result, term)
        return result or self.literal(0)

    def _atom(self, atom: Any, axes: dict[Any, Wire] | None) -> Wire:
        if axes and not isinstance(atom, Call):
            return axes[atom] if atom in axes else self.size(atom)
        if isinstance(atom, Symbol):
            if atom not in self._extents:
                raise NoForm(f"no value has the size {atom} as an extent")
            wire, dimension = self._extents[atom]
            return self.op("Gather", self.op("Shape", wire, dtype=INT64), self.literal(dimension))
        left, right = self.size(atom.left, axes), self.size(atom.right, axes)
        if atom.kind in ("min", "max"):
            return self.op(atom.kind.capitalize(), left, right)
        if not is_nonnegative(atom.right - 1):
            right = self.op("Max", right, self.literal(1))  # an empty tensor must not end in a division by zero
        if atom.kind == "mod":
            return self.op("Mod", left, right)
        # Div rounds toward zero.
        whole = left if is_nonnegative(atom.left) else self.op("Sub", left, self.op("Mod", left, right))
        return self.op("Div", whole, right)

    def sizes(self, values: Iterable[Int]) -> Wire:
        """An int64 vector."""
        known = [self.known(value) for value in values]
        if all(isinstance(value, int) for value in known):
            return self.literal(known)
        parts = [self.literal([v]) if isinstance(v, int) else self.unsqueeze(self.size(v), [0]) for v in known]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def reshape(self, x: Wire, shape: Iterable[Int]) -> Wire:
        return self.op("Reshape", x, self.sizes(shape), allowzero=1)

    def expand(self, x: Wire, shape: Iterable[Int]) -> Wire:
        return self.op("Expand", x, self.sizes(shape))

    def unsqueeze(self, x: Wire, axes: Sequence[int]) -> Wire:
        return self.op("Unsqueeze", x, self.literal(list(axes))) if axes else x

    def squeeze(self, x: Wire, axes: Sequence[int]) -> Wire:
        return self.op("Squeeze", x, self.literal(list(axes))) if axes else x

    def transpose(self, x: Wire, order: Sequence[int]) -> Wire:
        return x if list(order) == sorted(order) else self.op("Transpose", x, perm=list(order))

    def range(self, count: Int) -> Wire:
        return self.op("Range", self.literal(0), self.size(count), self.literal(1))
