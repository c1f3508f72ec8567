"""Building a graph, or a new version of one."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from workbench.errors import InvalidGraph
from workbench.ir.constants import Constant
from workbench.ir.graph import Graph, GraphView, Node, Origin, Value
from workbench.ir.integers import Int, Symbol, symbols_of
from workbench.ir.kernel import Operator, Requirement, instantiate, unused_names
from workbench.ir.regions import DriverOperator
from workbench.ir.types import ROW_MAJOR, Layout, TensorType

EMPTY = Graph((), (), {}, {}, {})


def merged_origins(nodes: Iterable[Node]) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(origin for node in nodes for origin in node.origins))


class GraphBuilder(GraphView):
    """A mutable copy of a graph. Edits cost time in proportion to what they touch; `finish` gives the new version."""

    inputs: list[str]
    outputs: list[str]
    nodes: dict[str, Node]
    values: dict[str, Value]
    constants: dict[str, Constant]
    defaults: dict[str, Constant]
    binders: dict[Symbol, str]
    _producers: dict[str, str]
    _readers: dict[str, Mapping[str, None]]

    def __init__(self, graph: Graph = EMPTY) -> None:
        self.inputs, self.outputs = list(graph.inputs), list(graph.outputs)
        self.nodes, self.values = dict(graph.nodes), dict(graph.values)
        self.constants, self.defaults = dict(graph.constants), dict(graph.defaults)
        self.requirements: dict[tuple[Int, str, Int], Requirement] = {
            (each.left, each.relation, each.right): each for each in graph.requirements
        }
        self.given, self.binders = list(graph.given), dict(graph.binders)
        self._source = graph
        self._symbol_names: set[str] = set()  # shared with nested builders, so that no body hides an outer size
        self._producers = dict(graph._producers)
        self._readers = dict(graph._readers)  # each value's are shared with the graph until they are edited
        self._places = dict(graph._places)
        self._suffixes: dict[tuple[bool, str], int] = {}
        self.reserved: set[str] = set()  # value names that `fresh_value` must not hand out
        self.origins: tuple[Origin, ...] = ()  # given to new nodes that name none
        self.stem = ""  # likewise, the name

    def _fresh(self, stem: str, *, node: bool) -> str:
        number = self._suffixes.get((node, stem), 0)
        name = stem
        while name in self.nodes if node else name in self.values or name in self.reserved:
            number += 1
            name = f"{stem}_{number}"
        self._suffixes[node, stem] = number
        return name

    def fresh_value(self, stem: str) -> str:
        return self._fresh(stem, node=False)

    def sizes_in_scope(self) -> list[Symbol]:
        extents = (extent for name in self.inputs for extent in self.type(name).shape)
        return [*self.given, *(symbol for extent in extents for symbol in symbols_of(extent)), *self.binders]

    def fresh_symbol(self) -> Symbol:
        """A name for a size that a node computes."""
        self._symbol_names.update(symbol.name for symbol in (*self._source.symbols, *self.sizes_in_scope()))
        name = next(unused_names("extent", self._symbol_names))
        self._symbol_names.add(name)
        return Symbol(name)

    def nested(self) -> "GraphBuilder":
        """An empty builder for a body, which may use the sizes of this graph."""
        inner = GraphBuilder()
        self._symbol_names.update(symbol.name for symbol in self._source.symbols)
        inner.given, inner._symbol_names = self.sizes_in_scope(), self._symbol_names
        inner.origins, inner.stem = self.origins, self.stem
        return inner

    def add_input(self, name: str, tensor_type: TensorType, default: Constant | None = None) -> str:
        self.inputs.append(name)
        self.values[name] = Value(tensor_type)
        if default is not None:
            self.defaults[name] = default
        return name

    def add_constant(self, name: str, constant: Constant, layout: Layout = ROW_MAJOR) -> str:
        self.constants[name] = constant
        self.values[name] = Value(constant.type, layout)
        return name

    def _conditions(self) -> Iterable[Requirement]:
        return self.requirements.values()

    def require(self, requirement: Requirement) -> None:
        if requirement.proved:
            return
        if not requirement.symbols:
            raise InvalidGraph(
                f"{requirement.reason}: it needs {requirement.left} {requirement.relation} {requirement.right}"
            )
        self.requirements.setdefault((requirement.left, requirement.relation, requirement.right), requirement)

    def add(
        self,
        op: Operator,
        inputs: Sequence[str],
        outputs: Sequence[str] | None = None,
        *,
        name: str = "",
        label: str = "",
        origins: tuple[Origin, ...] = (),
    ) -> Node:
        """Add a node. An output that exists already keeps its layout and its readers, and must keep its type."""
        # The cache would keep a driver operator's bodies, and so their weights, alive.
        define = instantiate.__wrapped__ if isinstance(op, DriverOperator) else instantiate
        kernel, requirements = define(op, tuple(self.type(value) for value in inputs))
        label = label or op.label
        name = self._fresh(name or self.stem or label, node=True)
        for requirement in requirements:
            self.require(replace(requirement, reason=f"{name}: {requirement.reason}"))
        named = []
        for position, buffer in enumerate(kernel.outputs):
            value = self.fresh_value(name) if outputs is None else outputs[position]
            if value in self._producers or value in self.constants or value in self.inputs:
                raise InvalidGraph(f"{name} writes {value!r}, which is defined already")
            if self.values.setdefault(value, Value(buffer.type)).type != buffer.type:
                raise InvalidGraph(f"{name} would change {value!r} from {self.type(value)} to {buffer.type}")
            named.append(value)
        return self._link(Node(name, op, tuple(inputs), tuple(named), kernel, label, origins or self.origins))

    def added_since(self, count: int) -> list[Node]:
        """The nodes that were added after the graph had `count`, if none was removed meanwhile."""
        return list(itertools.islice(reversed(self.nodes.values()), len(self.nodes) - count))[::-1]

    def _own_readers(self, value: str) -> dict[str, None]:
        if (readers := self._readers.get(value)) is self._source._readers.get(value):
            readers = self._readers[value] = dict(readers or {})
        assert isinstance(readers, dict)
        return readers

    def _link(self, node: Node) -> Node:
        self.nodes[node.name] = node
        self._places.setdefault(node.name, len(self._places))
        for value in node.inputs:
            self._own_readers(value)[node.name] = None
        self._producers.update(dict.fromkeys(node.outputs, node.name))
        self.binders.update(dict.fromkeys(node.binds, node.name))
        return node

    def remove(self, node: Node) -> None:
        """Take a node out. Its outputs stay declared, for whatever produces them next."""
        node = self.nodes.pop(node.name)
        for value in node.inputs:
            self._own_readers(value).pop(node.name, None)
        for value in node.outputs:
            del self._producers[value]
        for symbol in node.binds:
            del self.binders[symbol]

    def update(self, node: Node, **changes: object) -> Node:
        """Change fields of a node that leave its operands' types alone."""
        self.remove(node)
        return self._link(replace(node, **changes))  # type: ignore[arg-type]

    def replace(
        self,
        node: Node,
        op: Operator,
        inputs: Sequence[str],
        *,
        absorbed: Sequence[Node] = (),
        outputs: Sequence[str] | None = None,
        name: str = "",
        label: str = "",
    ) -> Node:
        """Compute a node's outputs another way, and drop whatever only the old way needed.

        The new node also takes the origins of the `absorbed` nodes.
        """
        self.remove(node)
        origins = merged_origins([*absorbed, node])
        results = node.outputs if outputs is None else outputs
        new = self.add(op, inputs, results, name=name or node.name, label=label, origins=origins)
        self.prune(node.inputs)
        return new

    def prune(self, values: Iterable[str]) -> None:
        """Remove the producers of these values if nothing needs them, then their producers, and so on."""
        pending = list(values)
        while pending:
            node = self.producer(pending.pop())
            if node is not None and not any(map(self.is_used, node.outputs)):
                self.remove(node)
                pending += node.inputs
                if self.binders:
                    pending += [self.nodes[self.binders[s]].outputs[0] for s in node.symbols if s in self.binders]

    def redirect(self, old: str, new: str, readers: Iterable[Node] | None = None) -> None:
        """Make the readers of `old` read `new`, which has the same type."""
        for node in self.readers(old) if readers is None else readers:
            self.update(node, inputs=tuple(new if value == old else value for value in node.inputs))

    def rename(self, old: str, new: str) -> None:
        """Rename a constant or a node's output."""
        self.values[new] = self.values.pop(old)
        if (node := self.producer(old)) is not None:
            self.update(node, outputs=tuple(new if value == old else value for value in node.outputs))
        else:
            self.constants[new] = self.constants.pop(old)
        self.redirect(old, new)

    def set_layout(self, value: str, layout: Layout) -> None:
        self.values[value] = Value(self.type(value), layout)

    def ordered(self) -> list[Node]:
        """The nodes in an order that can run: as they first stood, with new ones just before their first reader."""
        order: dict[str, Node] = {}
        waiting: set[str] = set()
        stack = sorted(self.nodes.values(), key=lambda node: self._places[node.name], reverse=True)
        while stack:
            node = stack[-1]
            if node.name in order:
                stack.pop()
                continue
            sources = [name for name in self.sources(node) if name not in order]
            if not sources:
                order[node.name] = node
            elif node.name in waiting:
                raise InvalidGraph(f"{node.name} depends on its own result")
            else:
                waiting.add(node.name)
                stack += [self.nodes[name] for name in reversed(sources)]
        return list(order.values())

    def finish(self) -> Graph:
        values = {
            name: value
            for name, value in self.values.items()
            if name in self._producers or self.is_used(name) or name in self.inputs
        }
        requirements = tuple(self.requirements.values())
        same_interface = (tuple(self.inputs), tuple(self.outputs)) == (self._source.inputs, self._source.outputs)
        return Graph(
            tuple(self.inputs),
            tuple(self.outputs),
            {node.name: node for node in self.ordered()},
            values,
            {name: constant for name, constant in self.constants.items() if name in values},
            dict(self.defaults),
            requirements,
            self._given_in_use(requirements),
            self._source.fallback if same_interface else None,
        )

    def _given_in_use(self, requirements: Sequence[Requirement]) -> tuple[Symbol, ...]:
        if not self.given:
            return ()
        used = [each.symbols for each in requirements] + [node.symbols for node in self.nodes.values()]
        used += [symbols_of(extent) for name in self.inputs for extent in self.type(name).shape]
        return tuple(sorted(frozenset[Symbol]().union(*used).intersection(self.given), key=str))
