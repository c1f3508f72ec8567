"""Nodes that are lowered during the run, once the types, or even the values, of their inputs are known."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from workbench.errors import InputError, ModelError
from workbench.frontends.onnx.control.opaque import INTERPRETERS, SourceOperator
from workbench.frontends.onnx.declared import check_element_types
from workbench.frontends.onnx.functions import is_defined
from workbench.frontends.onnx.structure import all_nodes, domain_of, functions_of, opsets_of, subgraphs_of
from workbench.ir import Constant, Graph, Stored, TensorType
from workbench.ir.regions import DYNAMIC, Driver

_REMEMBERED = 128
_CODE = np.dtype(np.uint64)


class NeedsInputs(Exception):
    """Lowering needs the values of these inputs of the operator."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = frozenset(names)


def _is_strings(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def _type_of(value: Any) -> TensorType:
    return TensorType(value.dtype, value.shape) if isinstance(value, np.ndarray) and not _is_strings(value) else DYNAMIC


@dataclass(frozen=True)
class Reimported(SourceOperator):
    """A model that is imported afresh for each set of input types. `weights` are its initializers."""

    weights: tuple[tuple[str, Constant], ...] = field(default=(), repr=False)

    @cached_property
    def _graphs(self) -> dict[Hashable, Graph]:
        return {}

    @cached_property
    def _by_value(self) -> set[str]:
        """The inputs that lowering has so far been found to need the values of."""
        return set()

    def run(self, driver: Driver, operands: Sequence[Any]) -> Sequence[Any]:
        values = self.by_name(operands)
        graph = self._graph_for(values)
        return driver.call(graph, [values[name] for name in graph.inputs])

    def _graph_for(self, values: dict[str, Any]) -> Graph:
        from workbench.frontends.onnx.importer import import_for_run  # which makes these operators

        types = {name: _type_of(value) for name, value in values.items()}
        tensors = {name for name, found in types.items() if found != DYNAMIC}
        while True:
            fixed = {name: values[name] for name in sorted(self._by_value & tensors)}
            key = (*types.values(), *((name, array.tobytes()) for name, array in fixed.items()))
            if (graph := self._graphs.get(key)) is not None:
                return graph
            constants = dict(self.weights) | {name: Stored(array.copy()) for name, array in fixed.items()}
            try:
                graph = import_for_run(self.proto, types, constants, may_defer=not isinstance(self, Deferred))
            except NeedsInputs as needs:
                self._by_value.update(needs.names)
                continue
            except ModelError as error:
                raise InputError(str(error)) from error
            if len(self._graphs) >= _REMEMBERED:
                self._graphs.clear()
            self._graphs[key] = graph
            return graph


@dataclass(frozen=True)
class Deferred(Reimported):
    """One node. It is also how an operator that nothing defines stays in the graph."""

    def undefined(self) -> Iterable[str]:
        opsets, functions = opsets_of(self.proto), functions_of(self.proto)
        bodies = [
            (self.proto.graph.node, opsets),
            *((each.node, opsets | opsets_of(each)) for each in functions.values()),
        ]
        return [
            f"{domain_of(node)}.{node.op_type}".lstrip(".")
            for nodes, versions in bodies
            for node in all_nodes(nodes)
            if not is_defined(node, versions, functions)
        ]

    def run(self, driver: Driver, operands: Sequence[Any]) -> Sequence[Any]:
        if not any(map(_is_strings, operands)) or any(subgraphs_of(self.node)):
            return super().run(driver, operands)
        if self.label in INTERPRETERS:
            return self.interpret(operands)
        self._check_takes_strings(operands)
        # Any other operator only moves or compares strings, so it can work on their places in a sorted table.
        # The empty string comes first, because it is what such operators pad with.
        table = np.array(sorted({""}.union(*(each.flat for each in operands if _is_strings(each)))), object)
        coded = [np.asarray(np.searchsorted(table, each), _CODE) if _is_strings(each) else each for each in operands]
        return [
            table[each.ravel()].reshape(each.shape) if each.dtype == _CODE else each
            for each in super().run(driver, coded)
        ]

    def _check_takes_strings(self, operands: Sequence[Any]) -> None:
        values = self.by_name(operands)
        dtypes = [values[name].dtype if _is_strings(values.get(name)) else None for name in self.node.input]
        try:
            check_element_types(self.node, opsets_of(self.proto), dtypes)
        except ModelError as error:
            raise InputError(f"{self.label}: {error}") from None
