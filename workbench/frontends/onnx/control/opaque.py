"""ONNX nodes that stay ONNX nodes: the driver runs them, and `export` writes them back as they came."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from workbench.errors import InputError
from workbench.frontends.onnx.declared import dtype_of
from workbench.frontends.onnx.registry import lowers
from workbench.frontends.onnx.source import Model
from workbench.ir.arrays import as_array
from workbench.ir.regions import Driver, DriverOperator

INTERPRETERS: dict[str, Callable[..., Any]] = {}


def interprets[Function: Callable[..., Any]](name: str, *, always: bool = True) -> Callable[[Function], Function]:
    """Register a function on arrays, lists and None as an operator's meaning. Several outputs are a tuple.

    Unless `always`, it serves only where strings are involved, and the operator's lowering serves for numbers.
    """

    def lowering(*inputs: Any, site: Any, **attributes: Any) -> Any:
        return site.interpret(site.node, inputs)

    def register(function: Function) -> Function:
        INTERPRETERS[name] = function
        if always:
            lowers(name)(lowering)
        return function

    return register


@dataclass(frozen=True)
class SourceOperator(DriverOperator):
    """`model` is a serialised model of the node alone, whose inputs and outputs are this operator's, in order."""

    model: bytes = field(repr=False)

    @cached_property
    def proto(self) -> onnx.ModelProto:
        return onnx.ModelProto.FromString(self.model)

    @cached_property
    def node(self) -> onnx.NodeProto:
        return self.proto.graph.node[0]

    @property
    def label(self) -> str:
        return self.node.op_type

    @cached_property
    def _attributes(self) -> dict[str, Any]:
        return Model(self.proto, self.label).attributes(self.node)

    def by_name(self, operands: Sequence[Any]) -> dict[str, Any]:
        return dict(zip((each.name for each in self.proto.graph.input), operands, strict=True))

    def interpret(self, operands: Sequence[Any]) -> list[Any]:
        values = self.by_name(operands)
        try:
            returned = INTERPRETERS[self.label](*map(values.get, self.node.input), **self._attributes)
        except (ValueError, TypeError, IndexError, AttributeError, OverflowError) as error:
            raise InputError(f"{self.label} cannot take these values: {error}") from error
        results = returned if isinstance(returned, tuple) else (returned,)
        return [result for name, result in zip(self.node.output, results, strict=False) if name]


@dataclass(frozen=True)
class Interpreted(SourceOperator):
    """An operator on strings or containers."""

    def run(self, driver: Driver, operands: Sequence[Any]) -> Sequence[Any]:
        return self.interpret(operands)


@dataclass(frozen=True)
class Accept(SourceOperator):
    """An `Identity` that gives a caller's value the type that the model declares for its input `name`."""

    name: str

    def run(self, driver: Driver, operands: Sequence[Any]) -> Sequence[Any]:
        return [self._converted(operands[0], self.proto.graph.input[0].type)]

    def _converted(self, given: Any, declared: onnx.TypeProto) -> Any:
        if declared.HasField("optional_type"):
            return None if given is None else self._converted(given, declared.optional_type.elem_type)
        if given is None:
            raise InputError(f"the input {self.name!r} is missing")
        if declared.HasField("sequence_type"):
            if not isinstance(given, list | tuple):
                raise InputError(f"the input {self.name!r} must be a list of arrays, not {type(given).__name__}")
            return [self._converted(each, declared.sequence_type.elem_type) for each in given]
        if declared.WhichOneof("value") not in (None, "tensor_type"):
            raise InputError(f"the input {self.name!r} is a {declared.WhichOneof('value')}, which is not supported")
        element_type = declared.tensor_type.elem_type
        return as_array(self.name, given, dtype_of(element_type) if element_type else np.asarray(given).dtype)


@interprets("Identity", always=False)
def identity(value: Any) -> Any:
    return value
