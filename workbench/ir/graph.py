"""The dataflow graph. Nodes name their inputs, so two versions share every node that an edit left alone."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from workbench.errors import NotApplicable, UnmetRequirement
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

    @property
    def subgraphs(self) -> Mapping[str, Graph]:
        """The bodies of an `If` or a `Loop`, by field. `op.map_subgraphs` replaces them."""
        return getattr(self.op, "subgraphs", {})

    @property
    def binds(self) -> tuple[Symbol, ...]:
        """The sizes that are known only once this node has run."""
        return getattr(self.op, "binds", ())

    @property
    def symbols(self) -> frozenset[Symbol]:
        """The sizes that it uses or binds."""
        return self.kernel.symbols.union(*(body.given for body in self.subgraphs.values()))

    def __repr__(self) -> str:
        return f"{self.name}: {', '.join(self.outputs)} = {self.label}({', '.join(self.inputs)})"


def close_match(name: str, known: Any) -> str:
    """The tail of an error message about a misspelt name."""
    matches = difflib.get_close_matches(str(name), list(known), n=1)
    return f"; did you mean {matches[0]!r}?" if matches else ""


def check_requirements(requirements: Iterable[Requirement], sizes: Sizes) -> None:
    for each in requirements:
        if not each.holds(sizes):
            left, right = evaluate(each.left, sizes), evaluate(each.right, sizes)
            given = ", ".join(sorted(f"{symbol} = {sizes[symbol.name]}" for symbol in each.symbols))
            raise UnmetRequirement(
                f"{each.reason}: it needs {each.left} {each.relation} {each.right}, "
                f"but with {given} these are {left} and {right}",
                # An extent of 1 may broadcast or be squeezed, and one of 0 means "the same" to a reshape.
                may_be_valid=min(left, right) <= 1,
            )


class GraphView:
    """The questions that a graph answers, whether it is finished or being edited."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    nodes: Mapping[str, Node]
    values: Mapping[str, Value]
    constants: Mapping[str, Constant]
    defaults: Mapping[str, Constant]
    binders: Mapping[Symbol, str]  # the node that computes each size that no input gives
    _producers: Mapping[str, str]
    _readers: Mapping[str, Mapping[str, None]]

    def __getitem__(self, name: str) -> Node:
        if name not in self.nodes:
            raise NotApplicable(f"there is no node {name!r}", partial(close_match, name, self.nodes))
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
        """Whether anything needs the value, or a size that its producer binds."""
        if self._readers.get(value) or value in self.outputs:
            return True
        if not self.binders or (source := self.producer(value)) is None or not source.binds:
            return False
        # Fusion can leave a requirement as the only user of a size, and the fused kernel still relies on it.
        users: tuple[Requirement | Node, ...] = (
            *self._conditions(),
            *(node for node in self.nodes.values() if node is not source),
        )
        return any(not user.symbols.isdisjoint(source.binds) for user in users)

    def _conditions(self) -> Iterable[Requirement]:
        raise NotImplementedError

    def sources(self, node: Node) -> list[str]:
        """The nodes that must run before this one: those that produce its inputs, and those that bind its sizes."""
        names = [self._producers[value] for value in node.inputs if value in self._producers]
        if self.binders:
            names += sorted({self.binders.get(symbol, node.name) for symbol in node.symbols} - {node.name})
        return names

    def type(self, value: str) -> TensorType:
        return self.values[value].type

    def layouts(self, node: Node) -> tuple[Layout, ...]:
        """Those of the node's inputs, then of its outputs."""
        return tuple(self.values[value].layout for value in node.inputs + node.outputs)


@dataclass(frozen=True, eq=False, repr=False)
class Graph(GraphView):
    """One immutable version of a program. `nodes` is in an order that can run.

    An input with an entry in `defaults` is a parameter: a weight that a caller may replace.
    `given` are the sizes that a body takes from the graph around it. `fallback` is a driver operator that computes
    the outputs from the inputs as the source model would, for sizes that it allows and `requirements` do not.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: Mapping[str, Node]
    values: Mapping[str, Value]
    constants: Mapping[str, Constant]
    defaults: Mapping[str, Constant] = field(default_factory=dict)
    requirements: tuple[Requirement, ...] = ()
    given: tuple[Symbol, ...] = ()
    fallback: Operator | None = None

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
    def _places(self) -> Mapping[str, int]:
        return {name: place for place, name in enumerate(self.nodes)}

    @cached_property
    def binders(self) -> Mapping[Symbol, str]:  # type: ignore[override]
        return {symbol: node.name for node in self.nodes.values() for symbol in node.binds}

    @cached_property
    def input_symbols(self) -> tuple[Symbol, ...]:
        """The sizes that are known before any node runs."""
        extents = (extent for name in self.inputs for extent in self.type(name).shape)
        found = (symbol for extent in extents for symbol in sorted(symbols_of(extent), key=str))
        return tuple(dict.fromkeys([*self.given, *found]))

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """All sizes: those of the inputs, then those that nodes compute, here and in bodies."""
        return tuple(dict.fromkeys(s for each in self.with_subgraphs() for s in (*each.input_symbols, *each.binders)))

    def with_subgraphs(self) -> Iterator[Graph]:
        """This graph, and the bodies in it at any depth."""
        yield self
        for node in self.nodes.values():
            for body in node.subgraphs.values():
                yield from body.with_subgraphs()

    def _conditions(self) -> Iterable[Requirement]:
        return self.requirements

    @cached_property
    def _input_requirements(self) -> list[Requirement]:
        return [each for each in self.requirements if each.symbols.isdisjoint(self.binders)]

    def check_sizes(self, sizes: Sizes) -> None:
        """Check what can be before the run. The driver checks the rest as it binds their sizes."""
        check_requirements(self._input_requirements, sizes)

    def to_networkx(self) -> Any:
        """A `networkx.MultiDiGraph` of the nodes, inputs, weights and outputs, with an edge for each operand."""
        from workbench.ir.networks import to_networkx

        return to_networkx(self)

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language, with layers as clusters."""
        from workbench.ir.networks import to_dot

        return to_dot(self)

    def __repr__(self) -> str:
        return f"<Graph: {len(self.nodes)} nodes, ({', '.join(self.inputs)}) -> ({', '.join(self.outputs)})>"

    def __str__(self) -> str:
        from workbench.ir.text import graph_text

        return graph_text(self)
