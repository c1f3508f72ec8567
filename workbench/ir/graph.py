"""The dataflow graph. Nodes name their inputs, so two versions share every node that an edit left alone."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from workbench.errors import InputError, NotApplicable
from workbench.ir.constants import Constant
from workbench.ir.integers import Sizes, Symbol, evaluate, symbols_of
from workbench.ir.kernel import Kernel, Operator, Requirement
from workbench.ir.types import ROW_MAJOR, Layout, TensorType


@dataclass(frozen=True)
class Origin:
    """A node of the source model: its name there, its operator, and the layers that hold it."""

    name: str
    op: str
    scope: tuple[str, ...] = ()


@dataclass(frozen=True)
class Value:
    type: TensorType
    layout: Layout = ROW_MAJOR


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An operator applied to named values. `kernel` is the operator's definition for them."""

    name: str
    op: Operator
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    kernel: Kernel
    label: str
    origins: tuple[Origin, ...] = ()

    def __repr__(self) -> str:
        return f"{self.name}: {', '.join(self.outputs)} = {self.label}({', '.join(self.inputs)})"


def close_match(name: str, known: Any) -> str:
    """The tail of an error message about a misspelt name."""
    matches = difflib.get_close_matches(str(name), list(known), n=1)
    return f"; did you mean {matches[0]!r}?" if matches else ""


class GraphView:
    """The questions that a graph answers, whether it is finished or being edited."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    nodes: Mapping[str, Node]
    values: Mapping[str, Value]
    constants: Mapping[str, Constant]
    defaults: Mapping[str, Constant]
    _producers: Mapping[str, str]
    _readers: Mapping[str, Mapping[str, None]]

    def __getitem__(self, name: str) -> Node:
        if name not in self.nodes:
            raise NotApplicable(f"there is no node {name!r}{close_match(name, self.nodes)}")
        return self.nodes[name]

    def producer(self, value: str) -> Node | None:
        return self.nodes[self._producers[value]] if value in self._producers else None

    def readers(self, value: str) -> list[Node]:
        return [self.nodes[name] for name in self._readers.get(value, ())]

    def sole_reader(self, value: str) -> Node | None:
        """The one node that needs `value`, if no other does and it is not an output of the graph."""
        readers = self._readers.get(value, ())
        return self.nodes[next(iter(readers))] if len(readers) == 1 and value not in self.outputs else None

    def is_used(self, value: str) -> bool:
        return bool(self._readers.get(value)) or value in self.outputs

    def type(self, value: str) -> TensorType:
        return self.values[value].type

    def layouts(self, node: Node) -> tuple[Layout, ...]:
        """Those of the node's inputs, then of its outputs."""
        return tuple(self.values[value].layout for value in node.inputs + node.outputs)


@dataclass(frozen=True, eq=False, repr=False)
class Graph(GraphView):
    """One immutable version of a program. `nodes` is in an order that can run.

    An input with an entry in `defaults` is a parameter: a weight that a caller may replace.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: Mapping[str, Node]
    values: Mapping[str, Value]
    constants: Mapping[str, Constant]
    defaults: Mapping[str, Constant] = field(default_factory=dict)
    requirements: tuple[Requirement, ...] = ()

    @cached_property
    def _producers(self) -> Mapping[str, str]:  # type: ignore[override]
        return {value: node.name for node in self.nodes.values() for value in node.outputs}

    @cached_property
    def _readers(self) -> Mapping[str, Mapping[str, None]]:  # type: ignore[override]
        readers: dict[str, dict[str, None]] = {}
        for node in self.nodes.values():
            for value in node.inputs:
                readers.setdefault(value, {})[node.name] = None
        return readers

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The sizes that the inputs' shapes give."""
        extents = (extent for name in self.inputs for extent in self.type(name).shape)
        return tuple(dict.fromkeys(symbol for extent in extents for symbol in symbols_of(extent)))

    def check_sizes(self, sizes: Sizes) -> None:
        for each in self.requirements:
            left, right = evaluate(each.left, sizes), evaluate(each.right, sizes)
            if left > right or (each.relation == "==" and left != right):
                given = ", ".join(sorted(f"{symbol} = {sizes[symbol.name]}" for symbol in each.symbols))
                raise InputError(
                    f"{each.reason}: it needs {each.left} {each.relation} {each.right}, "
                    f"but with {given} these are {left} and {right}"
                )

    def __repr__(self) -> str:
        return f"<Graph: {len(self.nodes)} nodes, ({', '.join(self.inputs)}) -> ({', '.join(self.outputs)})>"

    def __str__(self) -> str:
        from workbench.ir.text import graph_text

        return graph_text(self)
