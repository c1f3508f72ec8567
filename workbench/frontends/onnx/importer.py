"""Turning an ONNX model into a graph of ours."""

from collections.abc import Mapping
from dataclasses import replace

import onnx
from google.protobuf.message import EncodeError
from onnx import helper

from workbench.frontends.onnx import control, operators  # noqa: F401  (registers the lowerings)
from workbench.frontends.onnx.control.deferred import Reimported
from workbench.frontends.onnx.control.opaque import Accept, Interpreted
from workbench.frontends.onnx.declared import input_type
from workbench.frontends.onnx.scope import TRIP, Scope
from workbench.frontends.onnx.source import Model, Source, read_model
from workbench.frontends.onnx.structure import check_model, names_read, opsets_of
from workbench.ir import Constant, Graph, GraphBuilder, Stored, TensorType
from workbench.ir.regions import DYNAMIC
from workbench.ops import Copy, Tensor


def import_model(source: Source) -> tuple[Graph, str]:
    """The graph of a model, and a short name for it."""
    model = read_model(source)
    check_model(model.proto, model.name)
    proto, graph = model.proto.graph, GraphBuilder()
    scope = Scope(model, graph, opsets_of(model.proto))
    scope.declared = {info.name: info.type for info in (*proto.value_info, *proto.output, *proto.input)}
    written = {name for node in proto.node for name in node.output}
    weights = model.weights(proto)
    _declare_inputs(scope, weights)
    graph.reserved = written
    for name, weight in weights.items():
        scope.add_weight(name, weight)
    for name in graph.inputs:
        if graph.type(name) == DYNAMIC:
            op = Accept(_identity(scope, name), name, results=(DYNAMIC,))
            scope.bound[name] = Tensor(graph, graph.add(op, [name], name=f"{name}/accept").outputs[0])
    scope.lower_all(proto.node)
    for info in proto.output:
        _add_output(scope, info)
    # Shape arithmetic has done its job. What the model itself never reads stays, for RemoveDeadCode to show.
    unread = written.difference(name for node in proto.node for name in names_read(node))
    graph.prune([value for value in graph.values if value not in unread])
    return _with_fallback(graph.finish(), scope, weights), model.name


def _declare_inputs(scope: Scope, weights: dict[str, Stored]) -> None:
    """The weights that are defaults of inputs are taken out of `weights`."""
    graph = scope.graph
    # Before IR version 4 every initializer had to be listed as an input, so being listed meant nothing.
    replaceable = scope.model.proto.ir_version >= 4
    for info in scope.model.proto.graph.input:
        if info.name in scope.bound or (info.name in weights and not replaceable):
            continue
        default, declared = weights.pop(info.name, None), input_type(info)
        if default is not None and declared == DYNAMIC and default.type.dtype != object:
            declared = default.type
        scope.bound[info.name] = Tensor(graph, graph.add_input(info.name, declared, default))


def _identity(scope: Scope, name: str, declared: onnx.TypeProto | None = None) -> bytes:
    """A node that records what the model declares for a dynamic input or output."""
    declared = declared or scope.declared[name]
    node = helper.make_node("Identity", ["x"], ["y"])
    return scope.model.excerpt([node], scope.opsets, {"x": declared}, {"y": declared})


def _add_output(scope: Scope, info: onnx.ValueInfoProto) -> None:
    graph, name, tensor = scope.graph, info.name, scope.tensor(info.name)
    if name in graph.outputs:
        return
    if name not in graph.inputs and tensor.type == DYNAMIC:
        value = tensor.name
        if value == name:
            graph.rename(name, value := graph.fresh_value(f"{name}/value"))
            scope.bound |= {other: Tensor(graph, value) for other, each in scope.bound.items() if each.name == name}
        graph.add(Interpreted(_identity(scope, name, info.type), results=(DYNAMIC,)), [value], [name], name=name)
    elif name not in graph.inputs and tensor.name != name:
        graph.add(Copy(), [tensor.name], [name], name=name)
    graph.outputs.append(name)


def _with_fallback(graph: Graph, scope: Scope, weights: Mapping[str, Constant]) -> Graph:
    """Symbolic shapes assume that no extent turns out to be 1 and broadcasts. Keep the means to do without that."""
    proto = scope.model.proto.graph
    declared = {info.name: info.type for info in (*proto.output, *proto.input)}
    inputs, outputs = ({name: declared[name] for name in names} for names in (graph.inputs, graph.outputs))
    try:
        excerpt = scope.model.excerpt(proto.node, scope.opsets, inputs, outputs)
    except EncodeError:  # its subgraphs hold over 2 GB of weights
        return graph
    return replace(graph, fallback=Reimported(excerpt, tuple(weights.items()), results=(DYNAMIC,) * len(outputs)))


def import_for_run(
    proto: onnx.ModelProto, types: Mapping[str, TensorType], constants: Mapping[str, Constant], *, may_defer: bool
) -> Graph:
    """The graph of an excerpt, for inputs of these types. An input that is among the `constants` is left out."""
    graph = GraphBuilder()
    scope = Scope(Model(proto, "the model"), graph, opsets_of(proto), exact=True, may_defer=may_defer)
    for name, found in types.items():
        if name not in constants:
            scope.bound[name] = Tensor(graph, graph.add_input(name, found))
    for name, constant in constants.items():
        scope.add_weight(name, constant)
    for info in proto.graph.input if may_defer else ():
        if types[info.name] == DYNAMIC:
            op = Accept(_identity(scope, info.name, info.type), info.name, results=(DYNAMIC,))
            scope.bound[info.name] = Tensor.of(graph, op, scope.bound[info.name])
    scope.in_loop = TRIP in types
    scope.lower_all(proto.graph.node)
    graph.outputs = [scope.tensor(info.name).name for info in proto.graph.output]
    graph.prune(list(graph.values))
    return graph.finish()
