"""Turning an ONNX graph into ours, one node at a time."""

import graphlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from workbench.errors import ModelError, WorkbenchError
from workbench.frontends.onnx import operators  # noqa: F401  (registers the lowerings)
from workbench.frontends.onnx.names import node_name, origin_of
from workbench.frontends.onnx.registry import find_lowering
from workbench.frontends.onnx.source import Model, Source, read_model
from workbench.ir import Graph, GraphBuilder, Int, Stored, Symbol, TensorType
from workbench.ops import Copy, Tensor

OLDEST_OPSET = 7


def import_model(source: Source) -> tuple[Graph, str]:
    """The graph of a model, and a short name for it."""
    model = read_model(source)
    return Importer(model).run(), model.name


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _input_type(info: onnx.ValueInfoProto) -> TensorType:
    tensor = info.type.tensor_type
    if not info.type.HasField("tensor_type") or not tensor.HasField("shape") or not tensor.elem_type:
        raise ModelError(f"the input {info.name!r} must be a tensor whose element type and rank are declared")

    def extent(position: int, dim: Any) -> Int:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        # Some exporters call every unknown extent "?" or "None" without meaning that they are equal.
        return Symbol(f"{info.name}_dim{position}" if dim.dim_param in ("", "?", "None", "-1") else dim.dim_param)

    shape = tuple(extent(position, dim) for position, dim in enumerate(tensor.shape.dim))
    return TensorType(np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type)), shape)


def _in_running_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    producers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    sources = {place: [producers[n] for n in node.input if n in producers] for place, node in enumerate(nodes)}
    if all(source < place for place, before in sources.items() for source in before):
        return list(nodes)
    try:
        return [nodes[place] for place in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        cycle = " -> ".join(origin_of(nodes[place]).name for place in error.args[1])
        raise ModelError(f"the model has a cycle: {cycle}") from None


class Importer:
    def __init__(self, model: Model) -> None:
        self.model, self.proto = model, model.proto.graph
        self.opsets = {_domain(entry.domain): entry.version for entry in model.proto.opset_import}
        self.graph = GraphBuilder()
        self.bound: dict[str, str] = {}  # ONNX name -> our value; several may share one, as after Identity

    def run(self) -> Graph:
        self.check_model()
        self.declare_inputs()
        self.graph.reserved = {name for node in self.proto.node for name in node.output}
        for node in _in_running_order(self.proto.node):
            origin = origin_of(node)
            self.graph.origins, self.graph.stem = (origin,), node_name(origin)
            try:
                self.lower(node)
            except WorkbenchError as error:
                raise ModelError(f"the {node.op_type} node {origin.name!r}: {error}") from error
        self.graph.origins, self.graph.stem = (), ""
        for info in self.proto.output:
            self.export(info.name)
        # Shape arithmetic has done its job. What the model itself never reads stays, for RemoveDeadCode to show.
        unread = self.graph.reserved.difference(name for node in self.proto.node for name in node.input)
        self.graph.prune([value for value in self.graph.values if value not in unread])
        return self.graph.finish()

    def check_model(self) -> None:
        if not self.proto.output:
            raise ModelError(f"{self.model.name} has no outputs; it may be cut short, or not be an ONNX model")
        if not self.opsets:
            raise ModelError(f"{self.model.name} names no opset; it may be cut short")
        if self.opsets.get("", OLDEST_OPSET) < OLDEST_OPSET:
            raise ModelError(
                f"opset {self.opsets['']} is older than {OLDEST_OPSET}; upgrade it with onnx.version_converter"
            )
        unknown = Counter(
            f"{node.domain}.{node.op_type}".lstrip(".")
            for node in self.proto.node
            if not find_lowering(_domain(node.domain), node.op_type, self.opsets.get(_domain(node.domain), 0))
        )
        if unknown:
            listed = ", ".join(f"{name} ({count})" for name, count in sorted(unknown.items()))
            raise ModelError(f"operators with no lowering: {listed}. Register one with workbench.frontends.onnx.lowers")

    def declare_inputs(self) -> None:
        weights = {tensor.name: Stored(self.model.array(tensor)) for tensor in self.proto.initializer}
        # Before IR version 4 every initializer had to be listed as an input, so being listed meant nothing.
        replaceable = self.model.proto.ir_version >= 4
        for info in self.proto.input:
            if info.name not in weights:
                self.graph.add_input(info.name, _input_type(info))
            elif replaceable:
                default = weights.pop(info.name)
                declared = _input_type(info) if info.type.tensor_type.HasField("shape") else default.type
                self.graph.add_input(info.name, declared, default)
        for name, weight in weights.items():
            self.graph.add_constant(name, weight)
        self.bound = {name: name for name in self.graph.values}

    def tensor(self, name: str) -> Tensor:
        if name not in self.bound:
            raise ModelError(f"nothing in the model produces {name!r}")
        return Tensor(self.graph, self.bound[name])

    def attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self.model.array(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def lower(self, node: onnx.NodeProto) -> None:
        lowering = find_lowering(_domain(node.domain), node.op_type, self.opsets[_domain(node.domain)])
        assert lowering is not None
        inputs = [self.tensor(name) if name else None for name in node.input]
        keywords = {attribute.name: self.attribute(attribute) for attribute in node.attribute}
        offered = {"graph": self.graph, "output_count": len(node.output)}
        keywords |= {name: value for name, value in offered.items() if name in lowering.signature.parameters}
        try:
            lowering.signature.bind(*inputs, **keywords)
        except TypeError as error:
            raise ModelError(f"its inputs or attributes are not supported: {error}") from None
        returned = lowering.function(*inputs, **keywords)
        results = [returned] if isinstance(returned, Tensor) else list(returned)
        if any(node.output[len(results) :]):
            raise ModelError(f"only its first {len(results)} of {len(node.output)} outputs are supported")
        renamed: dict[str, str] = {}
        for name, value in zip(node.output, [result.name for result in results], strict=False):
            if name in self.bound:
                raise ModelError(f"{name!r} is produced twice")
            if name and value not in self.bound and value not in renamed:
                self.graph.rename(value, name)
                renamed[value] = name
            if name:
                self.bound[name] = renamed.get(value, value)

    def export(self, name: str) -> None:
        if (value := self.tensor(name).name) != name:
            self.graph.add(Copy(), [value], [name], name=name)
            self.bound[name] = name
        if name not in self.graph.outputs:
            self.graph.outputs.append(name)
