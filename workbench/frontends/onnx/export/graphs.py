"""Writing the nodes of a graph, and of the graphs inside its regions."""

from collections.abc import Sequence

from workbench.frontends.onnx.export.forms import form, write_operator
from workbench.frontends.onnx.export.maps import spell_out
from workbench.frontends.onnx.export.restoring import Restorer
from workbench.frontends.onnx.export.unfusing import Piece, Unfused
from workbench.frontends.onnx.export.writer import Body, NoForm, Wire, Writer
from workbench.ir import Graph, Kernel, TensorType
from workbench.ir.regions import Extents, Forward, If, Loop
from workbench.ir.types import BOOL, FLOAT32, INT64
from workbench.ops.random import RunSeed


class Refused(NoForm):
    """Nodes that have no form at all, each with its reason."""

    def __init__(self, reasons: list[str]) -> None:
        super().__init__("; ".join(reasons))
        self.reasons = reasons


class _Pieces:
    def __init__(self, writer: Writer, restorer: Restorer | None) -> None:
        self.writer, self.restorer = writer, restorer
        self.written: dict[tuple[object, ...], Sequence[Wire]] = {}  # several kernels may have absorbed one piece

    def run(self, piece: Piece, operands: Sequence[Wire]) -> Sequence[Wire]:
        if (key := (piece, *operands)) not in self.written:
            self.written[key] = self.whole(piece, operands) if piece.parts is None else self.in_parts(piece, operands)
        return self.written[key]

    def in_parts(self, piece: Piece, operands: Sequence[Wire]) -> Sequence[Wire]:
        wires = dict(zip(piece.node.inputs, operands, strict=True))
        for part, node in piece.parts or ():
            results = self.run(part, [wires[value] for value in node.inputs])
            wires = dict(zip(node.outputs, results, strict=True)) | wires
        return [wires[value] for value in piece.node.outputs]

    def whole(self, piece: Piece, operands: Sequence[Wire]) -> Sequence[Wire]:
        writer, node = self.writer, piece.node
        writer.stem = node.name
        try:
            results = write_operator(writer, node.op, node.kernel, operands)
        except NoForm:
            if node.kernel.is_opaque:
                raise
            results = spell_out(writer, node.kernel, operands)
            writer.shared.spelled_out |= dict.fromkeys(set(results).difference(operands), node)
        if self.restorer:
            results = self.restore(self.restorer, piece, operands, results)
        for wire, name, buffer in zip(results, node.outputs, node.kernel.outputs, strict=True):
            wire.name = wire.name or name
            writer.declare(wire, buffer.type)
        return results

    def restore(
        self, restorer: Restorer, piece: Piece, operands: Sequence[Wire], results: Sequence[Wire]
    ) -> list[Wire]:
        """What was written for a result that is restored stays behind, unread, and is dropped at the end."""
        node = piece.node
        restorer.note({name: wire for name, wire in zip(node.inputs, operands, strict=True) if name in piece.original})
        chosen = []
        for name, wire, buffer in zip(node.outputs, results, node.kernel.outputs, strict=True):
            if name in piece.original and (whole := restorer.restored(name, node)):
                if not restorer.first.binders.keys().isdisjoint(buffer.shape):
                    self.writer.declare(whole, buffer.type, anew=True)
                wire = whole
            chosen.append(wire)
        restorer.note({name: wire for name, wire in zip(node.outputs, chosen, strict=True) if name in piece.original})
        return chosen


def write_graph(
    writer: Writer, source: Unfused, operands: Sequence[Wire], restorer: Restorer | None = None
) -> list[Wire]:
    """The wires of the graph's outputs, given those of its inputs."""
    graph, pieces, reasons = source.graph, _Pieces(writer, restorer), []
    writer.shared.fixed |= source.fixed
    writer.shared.bodies |= source.bodies
    wires = dict(zip(graph.inputs, operands, strict=True))
    for name, wire in wires.items():
        writer.declare(wire, graph.type(name))
    wires |= {name: writer.weight(name, constant) for name, constant in graph.constants.items()}
    if restorer:
        restorer.note({name: wire for name, wire in wires.items() if name in source.original})
    for node in graph.nodes.values():
        try:
            results = pieces.run(source.pieces[node.name], [wires[value] for value in node.inputs])
        except NoForm as error:
            # Carry on, so that one error names every node.
            reasons += error.reasons if isinstance(error, Refused) else [f"{node.name} ({node.label}): {error}"]
            results = [Wire(buffer.dtype) for buffer in node.kernel.outputs]
            for wire, buffer in zip(results, node.kernel.outputs, strict=True):
                writer.declare(wire, buffer.type)
        wires.update(zip(node.outputs, results, strict=True))
    if reasons:
        raise Refused(reasons)
    return [wires[name] for name in graph.outputs]


def _body(
    parent: Writer, graph: Graph, operands: Sequence[Wire], inputs: Sequence[tuple[Wire, TensorType]] = ()
) -> Body:
    """Operands that are not among the body's own `inputs` are captured from outside."""
    writer = Writer(parent.shared, parent)
    for name, wire in zip(graph.inputs, operands, strict=True):
        writer.declare(wire, graph.type(name), anew=True)
    results = write_graph(writer, parent.shared.bodies[graph], operands)
    return Body(writer.operations, inputs, list(zip(results, map(graph.type, graph.outputs), strict=True)))


@form(If, "then otherwise results binds")
def _if(writer: Writer, op: If, kernel: Kernel, condition: Wire, *operands: Wire) -> Sequence[Wire]:
    divide = len(op.then.inputs)
    then, otherwise = _body(writer, op.then, operands[:divide]), _body(writer, op.otherwise, operands[divide:])
    return writer.many("If", [condition], [each.dtype for each in op.results], then_branch=then, else_branch=otherwise)


@form(Loop, "body carried stacked_dtypes results binds")
def _loop(writer: Writer, op: Loop, kernel: Kernel, most: Wire, going: Wire, *operands: Wire) -> Sequence[Wire]:
    trip, *state = (
        (Wire((found := op.body.type(name)).dtype, name), found) for name in op.body.inputs[: 1 + op.carried]
    )
    condition = Wire(BOOL, "going"), kernel.inputs[1].type
    own = [wire for wire, _ in (trip, *state)]
    body = _body(writer, op.body, [*own, *operands[op.carried :]], [trip, condition, *state])
    return writer.many("Loop", [most, going, *operands[: op.carried]], [each.dtype for each in op.results], body=body)


@form(Extents, "results binds")
def _extents(writer: Writer, op: Extents, kernel: Kernel, extents: Wire) -> list[Wire]:
    def carrier(place: int) -> Wire:
        shape = writer.op("Concat", writer.op("Gather", extents, writer.literal([place])), writer.literal([0]), axis=0)
        return writer.cast(writer.op("ConstantOfShape", shape, dtype=FLOAT32), BOOL)

    return [carrier(place) for place in range(len(op.results))]


@form(RunSeed, "results binds")
def _run_seed(writer: Writer, op: RunSeed, kernel: Kernel) -> Wire:
    (drawn,) = writer.many("RandomUniform", [], [FLOAT32], shape=[1], high=2.0**62)
    return writer.reshape(writer.cast(drawn, INT64), ())


@form(Forward, "results binds")
def _forward(writer: Writer, op: Forward, kernel: Kernel, *operands: Wire) -> list[Wire]:
    return [writer.op("Identity", wire, dtype=found.dtype) for wire, found in zip(operands, op.results, strict=True)]
