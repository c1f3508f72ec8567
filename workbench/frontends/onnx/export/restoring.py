"""Writing an ONNX node that was imported as maps, or as several nodes, as itself again.

Other runtimes have fast code for `Resize` or `QuantizeLinear`, and none for what we make of them. A value that has
kept its name since the import has kept its contents. So where a source node's inputs and result are all still
there, the node computes that result, whatever has become of the values between.
"""

from collections.abc import Mapping

import onnx

from workbench import ops
from workbench.frontends.onnx.control.deferred import Reimported
from workbench.frontends.onnx.declared import schema_of
from workbench.frontends.onnx.export.writer import Operation, Wire, Writer
from workbench.frontends.onnx.structure import domain_of, opsets_of, subgraphs_of
from workbench.ir import Graph, Kernel, Node, Origin
from workbench.ir.regions import DYNAMIC
from workbench.ir.scalar import walk

# What exporters compute shapes and scales with. The import has dropped it, and it is cheap to bring back.
_SHAPE_ARITHMETIC = {
    *("Constant", "Identity", "Shape", "Gather", "Slice", "Concat", "Squeeze", "Unsqueeze", "Reshape"),
    *("Cast", "Add", "Sub", "Mul", "Div", "Floor", "Ceil"),
}
_DEEPEST_ARITHMETIC = 32
# From here on, a version of an operator that keeps all its attributes and their defaults has kept its meaning too.
_ORDERLY_OPSET = 11


def _is_better_whole(group: list[Node]) -> bool:
    """Whether our forms of the nodes that came from one source node would be worse than that node."""
    if all(node.kernel.is_view and not isinstance(node.op, Kernel) for node in group):
        return False
    op, *others = (node.op for node in group)
    if isinstance(op, ops.Pointwise) and not others:
        return sum(part.op not in ("load", "const") for part in walk([op.formula])) > 1
    return bool(others) or isinstance(op, Kernel)


def _keeps_its_meaning(was: onnx.defs.OpSchema, now: onnx.defs.OpSchema) -> bool:
    old, new = ({name: each.default_value for name, each in schema.attributes.items()} for schema in (was, now))
    if now.deprecated or was.deprecated or len(was.inputs) > len(now.inputs):
        return False
    unchanged = old == new and len(was.inputs) == len(now.inputs)
    return unchanged or (was.since_version >= _ORDERLY_OPSET and all(new.get(name) == old[name] for name in old))


class Restorer:
    """`wires` holds the values of the first version that have been written so far."""

    def __init__(self, writer: Writer, first: Graph, source: Reimported) -> None:
        self.writer, self.first, self.weights = writer, first, dict(source.weights)
        self.opsets = opsets_of(source.proto)
        self.producers = {name: node for node in source.proto.graph.node for name in node.output if name}
        self.wires: dict[str, Wire] = {}
        self._restored: dict[str, Wire] = {}
        self._failed: set[str] = set()
        self._groups: dict[tuple[Origin, ...], list[Node]] = {}
        for node in first.nodes.values():
            self._groups.setdefault(node.origins, []).append(node)

    def note(self, wires: Mapping[str, Wire]) -> None:
        self.wires |= {name: wire for name, wire in wires.items() if name not in self.wires}

    def restored(self, value: str, node: Node) -> Wire | None:
        """The source node's result, if `node`, which writes `value`, has taken on the work of no other."""
        source, producer = self.producers.get(value), self.first.producer(value)
        if source is None or producer is None or node.origins != producer.origins:
            return None
        if not node.origins or self.first.type(value) == DYNAMIC:
            return None
        if source.op_type in _SHAPE_ARITHMETIC or not _is_better_whole(self._groups[node.origins]):
            return None
        if (wire := self._write(source, 0).get(value)) is not None:
            wire.dtype = self.first.type(value).dtype
        return wire

    def _operand(self, name: str, depth: int) -> Wire | None:
        if name in self.wires:
            return self.wires[name]
        if name in self.weights:
            return self.writer.weight(name, self.weights[name])
        source = self.producers.get(name)
        is_cheap = source is not None and source.op_type in _SHAPE_ARITHMETIC and depth < _DEEPEST_ARITHMETIC
        return self._write(source, depth + 1).get(name) if source and is_cheap else None

    def _write(self, source: onnx.NodeProto, depth: int) -> Mapping[str, Wire]:
        """All the results of source nodes so far, with this node's among them if it can be written."""
        outputs = [name for name in source.output if name]
        if outputs[0] in self._restored or outputs[0] in self._failed or not self._can_be_carried(source):
            return self._restored
        inputs = {name: self._operand(name, depth) for name in source.input if name}
        if None in inputs.values():
            self._failed.add(outputs[0])
            return self._restored
        model = onnx.ModelProto()  # it names no opset, so that it is copied as it stands
        model.graph.node.append(source)
        model.graph.input.extend(onnx.ValueInfoProto(name=name) for name in inputs)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        results = {name: Wire(DYNAMIC.dtype, name) for name in outputs}
        operands, stem = list(inputs.values()), self.writer.stem
        self.writer.operations.append(Operation(source.op_type, operands, list(results.values()), stem, source=model))
        self.writer.needs_opset(onnx.defs.get_schema(source.op_type, self.opsets[""]).since_version)
        self._restored |= results
        return self._restored

    def _can_be_carried(self, source: onnx.NodeProto) -> bool:
        """Into any opset that the file may end up with, as it stands."""
        if domain_of(source) or any(subgraphs_of(source)) or (was := schema_of(source, self.opsets)) is None:
            return False
        oldest = max(self.writer.shared.opsets[""], was.since_version)
        later = (schema_of(source, {"": opset}) for opset in range(oldest, onnx.defs.onnx_opset_version() + 1))
        return all(now and _keeps_its_meaning(was, now) for now in later)
