"""Lowering the nodes of one ONNX graph, subgraph or function body into a builder."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import onnx
from onnx import helper, numpy_helper

from workbench.errors import ModelError, WorkbenchError
from workbench.frontends.onnx.control.deferred import Deferred, NeedsInputs
from workbench.frontends.onnx.control.extents import with_computed_extents
from workbench.frontends.onnx.control.opaque import Interpreted, SourceOperator
from workbench.frontends.onnx.control.strings import makes_strings
from workbench.frontends.onnx.declared import check_element_types, check_node, inferred_types, onnx_type, our_type
from workbench.frontends.onnx.functions import called, is_defined, standard_body
from workbench.frontends.onnx.names import node_name, origin_of
from workbench.frontends.onnx.registry import Lowering, NeedsValue, find_lowering, require_tensors
from workbench.frontends.onnx.source import Model
from workbench.frontends.onnx.structure import (
    all_nodes,
    domain_of,
    function_key,
    in_running_order,
    names_read,
    opsets_of,
)
from workbench.ir import Constant, GraphBuilder, Int, Origin, Symbol, TensorType
from workbench.ir.integers import symbols_of
from workbench.ir.regions import DYNAMIC, Forward
from workbench.ops import Tensor
from workbench.ops.control import Body

# What a lowering raises when a node's inputs or attributes are not what its operator allows.
_MALFORMED = (WorkbenchError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError)

# The name under which a loop's trip reaches the random operators inside it, so that each trip draws afresh.
TRIP = "workbench/trip"
_TRIPS_APART = 1_000_003

type Inputs = Sequence[Tensor | None]


@dataclass
class Scope:
    """The names of one graph. `find_outer` gives those of the graphs around it.

    If `exact`, no computed extent gets past the node that computes it: its readers are deferred, and so see numbers.
    """

    model: Model
    graph: GraphBuilder
    opsets: dict[str, int]
    exact: bool = False
    may_defer: bool = True
    find_outer: Callable[[str], Tensor] | None = None
    origin_for: Callable[[onnx.NodeProto], Origin] = origin_of
    keeps_names: bool = True
    in_loop: bool = False
    bound: dict[str, Tensor] = field(default_factory=dict)  # several names may share a value, as after Identity
    declared: dict[str, onnx.TypeProto] = field(default_factory=dict)

    def tensor(self, name: str) -> Tensor:
        if name in self.bound:
            return self.bound[name]
        if self.find_outer is None:
            raise ModelError(f"nothing in the model produces {name!r}")
        return self.find_outer(name)

    def lowering_for(self, node: onnx.NodeProto) -> Lowering | None:
        return find_lowering(domain_of(node), node.op_type, self.opsets.get(domain_of(node), 0))

    def may_draw(self, node: onnx.NodeProto) -> bool:
        lowerings = map(self.lowering_for, all_nodes([node]))
        return any(each is None or "trip" in each.signature.parameters for each in lowerings)

    def add_weight(self, name: str, weight: Constant) -> None:
        if weight.type.dtype == object:
            self.lower(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(weight.array())))
        else:
            self.bound[name] = Tensor(self.graph, self.graph.add_constant(self.graph.fresh_value(name), weight))

    def lower_all(self, nodes: Sequence[onnx.NodeProto]) -> None:
        for node in in_running_order(nodes):
            self.lower(node)

    def lower(self, node: onnx.NodeProto) -> None:
        graph, origin = self.graph, self.origin_for(node)
        outer = graph.origins, graph.stem
        graph.origins, graph.stem = (origin,), node_name(origin)
        try:
            site = Site(self, node)
            self._bind(node, site.results(), site.new_values())
        except _MALFORMED as error:
            cause = error if isinstance(error, WorkbenchError) else f"its inputs or attributes are not valid: {error}"
            raise ModelError(f"the {node.op_type} node {origin.name!r}: {cause}") from error
        finally:
            graph.origins, graph.stem = outer

    def _bind(self, node: onnx.NodeProto, results: Inputs, new: set[str]) -> None:
        if any(node.output[len(results) :]):
            raise ModelError(f"only its first {len(results)} of {len(node.output)} outputs are supported")
        renamed: dict[str, str] = {}
        for name, value in zip(node.output, [each.name if each else None for each in results], strict=False):
            if name in self.bound:
                raise ModelError(f"{name!r} is produced twice")
            if not name or value is None:
                continue
            value = renamed.get(value, value)
            if self.exact and any(map(symbols_of, self.graph.type(value).shape)):
                (value,) = self.graph.add(Forward(results=(DYNAMIC,)), [value]).outputs
            elif value in new and self.keeps_names and name not in self.graph.values:
                self.graph.rename(value, name)
                renamed[value] = value = name
            self.bound[name] = Tensor(self.graph, value)


class Site:
    """One node as it is being lowered. A lowering that asks for `site` is also given dynamic values."""

    def __init__(self, scope: Scope, node: onnx.NodeProto) -> None:
        self.scope, self.graph, self.node = scope, scope.graph, node
        self.read = {name: scope.tensor(name) for name in names_read(node)}
        if scope.in_loop and scope.may_draw(node):
            self.read[TRIP] = scope.tensor(TRIP)
        self.inputs = [self.read.get(name) for name in node.input]
        self.known_types: dict[str, onnx.TypeProto] = {}  # in the subgraph that was lowered last
        self._before = len(self.graph.nodes), len(self.graph.values), len(self.graph.requirements)

    def new_values(self) -> set[str]:
        return set(itertools.islice(reversed(self.graph.values), len(self.graph.values) - self._before[1]))

    def _undo(self) -> None:
        """Take back what a lowering added before it gave up."""
        while len(self.graph.nodes) > self._before[0]:
            self.graph.remove(next(reversed(self.graph.nodes.values())))
        while len(self.graph.requirements) > self._before[2]:
            self.graph.requirements.popitem()

    def results(self) -> Inputs:
        node, scope = self.node, self.scope
        lowering = scope.lowering_for(node)
        if lowering is None and (function := scope.model.functions.get(function_key(node))):
            return self._call(function, self._origin_in_call)
        if lowering is None and not is_defined(node, scope.opsets, {}):
            return self._defer(ModelError("nothing defines this operator"))
        check_node(node, scope.opsets)
        dtypes = [each.dtype if each and each.type != DYNAMIC else None for each in self.inputs]
        check_element_types(node, scope.opsets, dtypes)
        if makes_strings(node):
            return self.interpret(node, self.inputs)
        try:
            if lowering is None or "site" not in lowering.signature.parameters:
                require_tensors(self.inputs)
            return self._lowered(lowering)
        except NeedsValue as error:
            return self._defer(error)
        except _MALFORMED as error:
            # It may well suit the numbers that a computed extent stands for.
            extents = (extent for tensor in self.read.values() for extent in tensor.shape)
            if all(symbols_of(extent).isdisjoint(self.graph.binders) for extent in extents):
                raise
            return self._defer(error)

    def _lowered(self, lowering: Lowering | None) -> Inputs:
        node, refusal = self.node, ""
        if lowering is not None:
            keywords = self.scope.model.attributes(node)
            offered = {
                "graph": self.graph,
                "output_count": len(node.output),
                "wants_more": any(node.output[1:]),
                "site": self,
                "trip": self.read.get(TRIP),
            }
            keywords |= {name: value for name, value in offered.items() if name in lowering.signature.parameters}
            if not (refusal := lowering.refusal(self.inputs, keywords)):
                try:
                    returned = lowering.function(*self.inputs, **keywords)
                except NeedsValue as error:
                    self._undo()
                    returned = with_computed_extents(node, error, lowering.function, self.inputs, keywords)
                return [returned] if isinstance(returned, Tensor) else list(returned)
        types = [onnx_type(tensor.type if tensor else DYNAMIC) for tensor in self.inputs]
        if (body := standard_body(node, self.scope.opsets, types)) is None:
            raise ModelError(f"its inputs or attributes are not supported: {refusal}".removesuffix(": "))
        origin = self.graph.origins[0]
        return self._call(body, lambda _: origin)

    def _origin_in_call(self, node: onnx.NodeProto) -> Origin:
        call, own = self.scope.origin_for(self.node), origin_of(node)
        layers = (*call.scope, call.name.rpartition("/")[2], *own.scope)
        return Origin(f"{call.name}/{own.name.strip('/')}", own.op, layers)

    def _call(self, function: onnx.FunctionProto, origin_for: Callable[[onnx.NodeProto], Origin]) -> Inputs:
        opsets = self.scope.opsets | opsets_of(function)
        inner = Scope(self.scope.model, self.graph, opsets, self.scope.exact, origin_for=origin_for, keeps_names=False)
        inner.bound = {name: each for name, each in zip(function.input, self.inputs, strict=False) if each}
        if TRIP in self.read:
            inner.bound[TRIP], inner.in_loop = self.read[TRIP], True
        inner.lower_all(called(function, self.node))
        wanted = zip(function.output, self.node.output, strict=False)
        return [inner.tensor(own) if name else None for own, name in wanted]

    def subgraph(
        self, proto: onnx.GraphProto, inputs: Sequence[Tensor], body: Body | None, trip: Tensor | None = None
    ) -> list[Tensor]:
        """The outputs of one of the node's subgraphs, lowered into `body`, or else into the node's own graph."""
        if len(inputs) != len(proto.input):
            raise ModelError(f"its subgraph takes {len(proto.input)} inputs, and is given {len(inputs)}")
        inner = replace(
            self.scope,
            graph=body.graph if body else self.graph,
            may_defer=True,
            find_outer=lambda name: body.capture(self.read[name]) if body else self.read[name],
            keeps_names=body is not None,
            bound={info.name: tensor for info, tensor in zip(proto.input, inputs, strict=True)},
            declared={info.name: info.type for info in (*proto.value_info, *proto.output)},
        )
        if trip is not None and self.scope.may_draw(self.node):
            inner.bound[TRIP] = inner.tensor(TRIP) * _TRIPS_APART + trip if inner.in_loop else trip
            inner.in_loop = True
        for name, weight in self.scope.model.weights(proto).items():
            if name not in inner.bound:
                inner.add_weight(name, weight)
        inner.lower_all(proto.node)
        self.known_types = inner.declared
        return [inner.tensor(info.name) for info in proto.output]

    def inside(self, body: Body) -> Site:
        """This site, for adding nodes to one of its bodies."""
        inner = copy.copy(self)
        inner.graph, inner.read = body.graph, {name: body.capture(tensor) for name, tensor in self.read.items()}
        return inner

    def _defer(self, error: Exception) -> Inputs:
        self._undo()
        if self.scope.may_defer:
            return self._opaque(Deferred, self.node, self.read)
        if isinstance(error, NeedsValue) and error.tensor and (names := _inputs_behind(error.tensor)):
            raise NeedsInputs(names)
        raise error

    def interpret(self, node: onnx.NodeProto, inputs: Inputs) -> Inputs:
        """The results of a node that the driver runs with its entry in `INTERPRETERS`."""
        own = onnx.NodeProto()
        own.CopyFrom(node)
        own.input[:] = [f"{node.op_type}_input{place}" if each else "" for place, each in enumerate(inputs)]
        known = {tensor.name: self.scope.declared.get(name) for name, tensor in self.read.items()}
        read = {name: each for name, each in zip(own.input, inputs, strict=True) if each}
        self.scope.declared.update({name: found for name, each in read.items() if (found := known.get(each.name))})
        results = self._opaque(Interpreted, own, read)
        for name in read:
            self.scope.declared.pop(name, None)
        return results

    def _opaque(self, kind: type[SourceOperator], node: onnx.NodeProto, read: dict[str, Tensor]) -> Inputs:
        scope, written = self.scope, [name for name in node.output if name]
        types = {
            name: scope.declared.get(name, onnx.TypeProto()) if each.type == DYNAMIC else onnx_type(each.type)
            for name, each in read.items()
        }
        if is_defined(node, scope.opsets, {}):
            # ONNX's inference takes the types that a subgraph declares on trust, and they are often wrong.
            found = {} if len(read) > len(set(node.input) - {""}) else inferred_types(node, scope.opsets, types)
            scope.declared.update({name: found.get(name, onnx.TypeProto()) for name in written})
        outputs = {name: scope.declared.get(name, onnx.TypeProto()) for name in written}
        results, binds = self._result_types(outputs.values(), read.values())
        op = kind(scope.model.excerpt([node], scope.opsets, types, outputs), results=results, binds=binds)
        tensors = iter(Tensor.all_of(self.graph, op, *read.values()))
        return [next(tensors) if name else None for name in node.output]

    def _result_types(
        self, declared: Iterable[onnx.TypeProto], read: Iterable[Tensor]
    ) -> tuple[tuple[TensorType, ...], tuple[Symbol, ...]]:
        named: dict[str, Int] = {symbol.name: symbol for symbol in self.graph.sizes_in_scope()}
        named |= {str(extent): extent for tensor in read for extent in tensor.shape}
        binds: list[Symbol] = []

        def extent(position: int, name: str) -> Int:
            if name not in named:
                binds.append(self.graph.fresh_symbol())
            return named[name] if name in named else binds[-1]

        return tuple(DYNAMIC if self.scope.exact else our_type(each, extent) for each in declared), tuple(binds)


def _inputs_behind(tensor: Tensor) -> set[str]:
    graph, seen, pending = tensor.graph, set(), [tensor.name]
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            pending += node.inputs if (node := graph.producer(name)) else ()
    return {name for name in seen.intersection(graph.inputs) if graph.type(name) != DYNAMIC}
