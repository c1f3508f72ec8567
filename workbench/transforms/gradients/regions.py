"""The gradients of branches and loops. Each runs its body again, together with the body's own backward pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from workbench.errors import NotApplicable
from workbench.ir import Graph, GraphBuilder, Node, TensorType
from workbench.ir.regions import DYNAMIC, If, Loop
from workbench.ir.scalar import const
from workbench.ir.types import is_float
from workbench.ops import Copy, Fill, Gather, Tensor
from workbench.ops.control import Body, Trip, branch, loop, size_tensor
from workbench.transforms.gradients.maps import value_of
from workbench.transforms.gradients.tape import Reversed, Tape

type Reverse = Callable[[Graph, Sequence[str], Sequence[str]], Reversed]


def _zeros(graph: GraphBuilder, found: TensorType) -> Tensor:
    return Tensor.of(graph, Fill(const(0, found.dtype), found.shape))


def _pulled_back(
    reverse: Reverse,
    into: GraphBuilder,
    body: Graph,
    operands: Sequence[Tensor],
    cotangents: Mapping[str, Tensor],
    wrt: Sequence[str],
) -> list[Tensor]:
    """Add a body and its backward pass to a graph, and give the cotangents of those inputs."""
    found = reverse(body, list(cotangents), wrt)
    names = {name: operand.name for name, operand in zip(body.inputs, operands, strict=True)}
    names |= {found.cotangents[output]: tensor.name for output, tensor in cotangents.items()}
    for name, constant in found.graph.constants.items():
        names[name] = into.add_constant(into.fresh_value(name), constant, found.graph.values[name].layout)
    for node in found.graph.nodes.values():
        inputs = [names[value] for value in node.inputs]
        added = into.add(node.op, inputs, name=node.name, label=node.label, origins=node.origins)
        names.update(zip(node.outputs, added.outputs, strict=True))
    return [
        Tensor(into, names[found.gradients[name]]) if name in found.gradients else _zeros(into, body.type(name))
        for name in wrt
    ]


def _incoming(tape: Tape, node: Node) -> list[Tensor | None]:
    return [Tensor(tape.graph, value_of(g)) if (g := tape.cotangent(value)) else None for value in node.outputs]


def _give(tape: Tape, values: Sequence[str], shares: Sequence[Tensor]) -> None:
    pairs = zip(values, shares, strict=True)
    tape.add((tape.maps.buffer(value), tape.maps.buffer(g.name)) for value, g in pairs if value in tape.active)


def through_branch(tape: Tape, node: Node, op: If, reverse: Reverse) -> None:
    if op.binds or DYNAMIC in op.results:
        raise NotApplicable("the shapes of its results depend on the branch")
    operands, incoming = [Tensor(tape.graph, value) for value in node.inputs], _incoming(tape, node)
    wanted = [place for place, value in enumerate(node.inputs) if value in tape.active]

    def side(graph: Graph, first: int) -> Callable[[Body], list[Tensor]]:
        def build(body: Body) -> list[Tensor]:
            own = [place for place in wanted if 0 <= place - first < len(graph.inputs)]
            inputs = [body.capture(each) for each in operands[first : first + len(graph.inputs)]]
            cotangents = {name: body.capture(g) for name, g in zip(graph.outputs, incoming, strict=True) if g}
            wrt = [graph.inputs[place - first] for place in own]
            found = dict(zip(own, _pulled_back(reverse, body.graph, graph, inputs, cotangents, wrt), strict=True))
            return [found.get(place) or _zeros(body.graph, operands[place].type) for place in wanted]

        return build

    shares = branch(operands[0], side(op.then, 1), side(op.otherwise, 1 + len(op.then.inputs)))
    _give(tape, [node.inputs[place] for place in wanted], shares)


def _recorded_states(tape: Tape, node: Node, op: Loop) -> list[Tensor]:
    """Make the loop also stack what each trip starts from, the trip's number first."""
    graph, body = tape.graph, GraphBuilder(op.body)
    stacks = op.results[op.carried :]
    trips = stacks[0].shape[0] if stacks else graph.fresh_symbol()
    states = op.body.inputs[: 1 + op.carried]
    body.outputs += [body.add(Copy(), [name], name=f"{name}/recorded").outputs[0] for name in states]
    types = tuple(TensorType(body.type(name).dtype, (trips, *body.type(name).shape)) for name in states)
    binds = op.binds if stacks else (*op.binds, trips)
    recording = replace(op, body=body.finish(), results=op.results + types, binds=binds)  # type: ignore[arg-type]
    names = [graph.fresh_value(f"{node.name}/state{place}") for place in range(len(states))]
    with tape.in_forward_pass(node):
        graph.replace(node, recording, node.inputs, outputs=[*node.outputs, *names], label=node.label)
    return [Tensor(graph, name) for name in names]


def through_loop(tape: Tape, node: Node, op: Loop, reverse: Reverse) -> None:
    graph, inner, count = tape.graph, op.body, op.carried
    operands = [Tensor(graph, value) for value in node.inputs[2:]]
    stacked_types = [inner.type(name) for name in inner.outputs[1 + count :]]
    steady = [operand.type for operand in operands[:count]] == list(op.results[:count])
    if (
        not steady
        or DYNAMIC in op.results
        or [t.shape for t in stacked_types] != [t.shape[1:] for t in op.results[count:]]
    ):
        raise NotApplicable("it carries a sequence, or a value whose shape changes from trip to trip")
    incoming, (numbers, *states) = _incoming(tape, node), _recorded_states(tape, node, op)
    carried = [place for place in range(count) if is_float(operands[place].dtype)]
    captured = [place for place in range(count, len(operands)) if operands[place].name in tape.active]

    def step(body: Body, trip: Tensor, running: list[Tensor]) -> Trip:
        number = size_tensor(body.graph, numbers.shape[0] - 1) - trip

        def at_trip(stack: Tensor) -> Tensor:
            return body.capture(stack).apply(Gather(0), number)

        inputs = [number, *map(at_trip, states), *map(body.capture, operands[count:])]
        cotangents = {inner.outputs[1 + place]: g for place, g in zip(carried, running, strict=False)}
        cotangents |= {
            name: at_trip(g) for name, g in zip(inner.outputs[1 + count :], incoming[count:], strict=True) if g
        }
        wrt = [inner.inputs[1 + place] for place in carried + captured]
        shares = _pulled_back(reverse, body.graph, inner, inputs, cotangents, wrt)
        sums = [total + share for total, share in zip(running[len(carried) :], shares[len(carried) :], strict=True)]
        return Trip([*shares[: len(carried)], *sums])

    last = [incoming[place] or _zeros(graph, operands[place].type) for place in carried]
    totals = loop(graph, numbers.shape[0], [*last, *(_zeros(graph, operands[place].type) for place in captured)], step)
    _give(tape, [operands[place].name for place in carried + captured], totals)
