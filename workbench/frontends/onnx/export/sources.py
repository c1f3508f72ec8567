"""Nodes that were kept as ONNX, such as unknown operators and those on strings, written back as they came."""

from collections.abc import Callable, Iterator, Sequence

import onnx
from onnx import inliner, version_converter

from workbench.frontends.onnx.control.deferred import Deferred
from workbench.frontends.onnx.control.opaque import Accept, Interpreted, SourceOperator
from workbench.frontends.onnx.declared import schema_of
from workbench.frontends.onnx.export.forms import form
from workbench.frontends.onnx.export.writer import NoForm, Operation, Wire, Writer
from workbench.frontends.onnx.structure import all_nodes, domain_of, opsets_of, subgraphs_of
from workbench.ir import Kernel


@form(Accept, "model name results binds")
def _accept(writer: Writer, op: Accept, kernel: Kernel, given: Wire) -> Wire:
    given.declared = op.proto.graph.input[0].type
    return given


@form(Deferred, "model results binds")
@form(Interpreted, "model results binds")
def _source(writer: Writer, op: SourceOperator, kernel: Kernel, *operands: Wire) -> Sequence[Wire]:
    model = inliner.inline_local_functions(op.proto) if op.proto.functions else op.proto
    opsets = opsets_of(model)
    for node in all_nodes(model.graph.node):
        if domain := domain_of(node):
            writer.shared.opsets[domain] = opsets.get(domain, 1)
        elif schema := schema_of(node, opsets):
            writer.needs_opset(schema.since_version)
    outputs = [
        Wire(found.dtype, declared=info.type) for found, info in zip(op.results, op.proto.graph.output, strict=True)
    ]
    writer.operations.append(Operation(op.label, operands, outputs, writer.stem, source=model))
    return outputs


def _call_form(schema: onnx.defs.OpSchema) -> object:
    defaults = {name: attribute.default_value for name, attribute in schema.attributes.items()}
    return len(schema.inputs), len(schema.outputs), defaults


def at_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """The same computation, spelled as a later opset spells it."""
    old = opsets_of(model)
    schemas = ((schema_of(node, old), schema_of(node, old | {"": opset})) for node in all_nodes(model.graph.node))
    changed = [(was, now) for was, now in schemas if was and now and was.since_version != now.since_version]
    if not changed:
        return model
    try:
        return version_converter.convert_version(model, opset)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        # The converter gives up on sequences and unknown types. Most new versions only admit more element types.
        for was, now in changed:
            if now.deprecated or _call_form(was) != _call_form(now):
                raise NoForm(f"{was.name} cannot be carried from opset {old['']} to {opset}: {error}") from error
        return model


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for subgraph in subgraphs_of(node):
            yield from _graphs(subgraph)


def renamed(source: onnx.GraphProto, rename: Callable[[str], str]) -> onnx.GraphProto:
    """A copy with other names for all values, in subgraphs too."""
    result = onnx.GraphProto()
    result.CopyFrom(source)
    for graph in _graphs(result):
        for named in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
            named.name = rename(named.name)
        for sparse in graph.sparse_initializer:
            sparse.values.name = rename(sparse.values.name)
        for node in graph.node:
            node.input[:] = [name and rename(name) for name in node.input]
            node.output[:] = [name and rename(name) for name in node.output]
    return result
