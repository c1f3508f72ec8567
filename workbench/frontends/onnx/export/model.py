"""From written operations to a `ModelProto`: dropping what nothing needs, and naming the rest."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import helper, numpy_helper

from workbench.errors import ModelError
from workbench.frontends.onnx.control.deferred import Reimported
from workbench.frontends.onnx.declared import onnx_type
from workbench.frontends.onnx.export.graphs import Refused, write_graph
from workbench.frontends.onnx.export.restoring import Restorer
from workbench.frontends.onnx.export.sources import at_opset, renamed
from workbench.frontends.onnx.export.unfusing import Unfused
from workbench.frontends.onnx.export.writer import Body, NoForm, Operation, Shared, Wire, Writer, element_type
from workbench.ir import Constant, Graph, TensorType
from workbench.ir.integers import evaluate
from workbench.ir.kernel import unused_names
from workbench.ir.regions import DYNAMIC
from workbench.units import counted

OPSET = 20
_OPSET_OF_TYPE = {"int4": 21, "uint4": 21, "float4_e2m1fn": 23, "float8_e8m0fnu": 24, "int2": 25, "uint2": 25}
_SMALL_BYTES = 1024
_MOST_REASONS = 10


@dataclass(frozen=True)
class Exported:
    """A model that still lacks its large `weights`, so that they can be computed and written one at a time."""

    model: onnx.ModelProto
    weights: dict[str, Constant]
    spelled_out: Counter[str]


def _opset(graph: Graph) -> int:
    """The oldest that has all the element types."""
    kernels = {node.kernel for each in graph.with_subgraphs() for node in each.nodes.values()}
    dtypes = {value.type.dtype for each in graph.with_subgraphs() for value in each.values.values()}
    dtypes |= {part.dtype for kernel in kernels for part in kernel.body}
    return max((_OPSET_OF_TYPE.get(dtype.name, OPSET) for dtype in dtypes), default=OPSET)


def _value_info(name: str, wire: Wire, found: TensorType) -> onnx.ValueInfoProto:
    if found != DYNAMIC:
        element_type(found.dtype)  # refuses one that ONNX lacks
        return helper.make_value_info(name, onnx_type(found))
    known = wire.declared is not None and wire.declared.WhichOneof("value")
    return onnx.ValueInfoProto(name=name, type=wire.declared if known else None)


def _bodies(operation: Operation) -> list[Body]:
    return [value for value in operation.attributes.values() if isinstance(value, Body)]


def _needed(body: Body, wires: set[Wire]) -> list[Operation]:
    """The operations that lead to a body's outputs. `wires` receives all that they read."""
    wires.update(wire for wire, _ in body.outputs)
    kept = []
    for operation in reversed(body.operations):
        if not wires.isdisjoint(operation.outputs):
            kept.append(operation)
            wires.update(wire for wire in operation.inputs if wire)
            for inner in _bodies(operation):
                _needed(inner, wires)
    return kept[::-1]


class _Assembler:
    """Every value has one name in the whole model, as a subgraph may not hide a name from outside."""

    def __init__(self, reserved: set[str], opset: int) -> None:
        self.opset = opset
        self.names: dict[Wire, str] = {}
        self.weights: dict[str, Constant] = {}
        self._taken: dict[bool, set[str]] = {False: set(reserved), True: set()}
        self._candidates: dict[tuple[bool, str], Iterator[str]] = {}

    def fresh(self, stem: str, *, node: bool = False) -> str:
        taken = self._taken[node]
        taken.add(name := next(self._candidates.setdefault((node, stem), unused_names(stem, taken))))
        return name

    def name(self, wire: Wire, stem: str = "value") -> str:
        if wire not in self.names:
            self.names[wire] = self.fresh(wire.name or stem)
        return self.names[wire]

    def operand(self, wire: Wire | None, graph: onnx.GraphProto, local: dict[Wire, str]) -> str:
        """A small constant goes into each graph that reads it, where shape inference sees it."""
        if wire is None or wire.constant is None:
            return self.name(wire) if wire else ""
        if evaluate(wire.constant.type.nbytes, {}) > _SMALL_BYTES:
            self.weights[self.name(wire)] = wire.constant
            return self.name(wire)
        if wire not in local:
            local[wire] = self.fresh(wire.name)
            graph.initializer.append(numpy_helper.from_array(wire.constant.array(), local[wire]))
        return local[wire]

    def attribute(self, name: str, value: Any) -> onnx.AttributeProto:
        return helper.make_attribute(name, self.graph(value, name) if isinstance(value, Body) else value)

    def graph(self, body: Body, title: str, output_names: list[str] | None = None) -> onnx.GraphProto:
        graph, local = onnx.GraphProto(name=title), dict[Wire, str]()
        graph.input.extend(_value_info(self.name(wire), wire, found) for wire, found in body.inputs)
        operations = _needed(body, set())
        made = {wire for operation in operations for wire in operation.outputs}
        for place, (wire, found) in enumerate(body.outputs):
            name = output_names[place] if output_names else self.fresh(wire.name or "result")
            if wire in made and wire not in self.names:
                self.names[wire] = name
            elif self.names.get(wire) != name:
                self.names[copy := Wire(wire.dtype)] = name
                operations.append(Operation("Identity", [wire], [copy], name))
            graph.output.append(_value_info(name, wire, found))
        for each in operations:
            inputs = [self.operand(wire, graph, local) for wire in each.inputs]
            outputs = [self.name(wire, f"{each.name}/{each.op}") for wire in each.outputs]
            if each.source is not None:
                self.copy_in(graph, at_opset(each.source, self.opset).graph, inputs + outputs, each.name)
                continue
            while inputs and not inputs[-1]:
                inputs.pop()
            name = self.fresh(each.name or each.op, node=True)
            node = graph.node.add(op_type=each.op, input=inputs, output=outputs, name=name)
            node.attribute.extend(self.attribute(*item) for item in each.attributes.items())
        return graph

    def copy_in(self, graph: onnx.GraphProto, source: onnx.GraphProto, operands: list[str], stem: str) -> None:
        names = dict(zip((info.name for info in (*source.input, *source.output)), operands, strict=True))
        copy = renamed(source, lambda name: names.get(name) or names.setdefault(name, self.fresh(name)))
        for node in copy.node:
            node.name = self.fresh(stem, node=True)
        graph.node.extend(copy.node)
        graph.initializer.extend(copy.initializer)


def _assembled(source: Unfused, first: Graph, name: str) -> Exported:
    graph = source.graph
    shared = Shared({"": _opset(graph)})
    writer, restorer = Writer(shared), None
    inputs = [(Wire(graph.type(value).dtype, value), graph.type(value)) for value in graph.inputs]
    # After a step that is not ours, no value is known to be what it was, and the source nodes may no longer give it.
    if source.original and isinstance(first.fallback, Reimported):
        restorer = Restorer(writer, first, first.fallback)
    results = write_graph(writer, source, [wire for wire, _ in inputs], restorer)
    body = Body(writer.operations, inputs, list(zip(results, map(graph.type, graph.outputs), strict=True)))

    assembler = _Assembler({*graph.inputs, *graph.outputs}, shared.opsets[""])
    assembler.names |= {wire: wire.name for wire, _ in inputs}
    opsets = [helper.make_opsetid(*entry) for entry in shared.opsets.items()]
    model = helper.make_model(
        assembler.graph(body, name or "graph", list(graph.outputs)),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets, ignore_unknown=True),
        producer_name="workbench",
    )
    spelled_out = {node for wire, node in shared.spelled_out.items() if wire in assembler.names}
    return Exported(model, {**graph.defaults, **assembler.weights}, Counter(node.label for node in spelled_out))


def export_model(source: Unfused, first: Graph, name: str) -> Exported:
    try:
        return _assembled(source, first, name)
    except NoForm as error:
        reasons = error.reasons if isinstance(error, Refused) else [str(error)]
        more = [f"and {len(reasons) - _MOST_REASONS} more"] * (len(reasons) > _MOST_REASONS)
        listed = "".join(f"\n  {reason}" for reason in reasons[:_MOST_REASONS] + more)
        raise ModelError(
            f"{name} cannot be exported, as ONNX has no form for {counted(len(reasons), 'part')} of it:{listed}"
        ) from None
