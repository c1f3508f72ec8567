"""The gradient of any kernel, derived from its maps.

The kernel is first cut into pieces that each do one thing: a formula, a reduction, a scan or a scatter. Each piece
has one rule. If the backward pass needs nothing from between the pieces, the original node takes their place again.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from workbench.ir import ROW_MAJOR, Axis, Buffer, Int, Node, Scalar, Stage, Store
from workbench.ir.builder import GraphBuilder
from workbench.ir.integers import product
from workbench.ir.kernel import extents, unused_names
from workbench.ir.primitives import identity_of
from workbench.ir.scalar import as_scalar, const, loads, reduce, rewrite, select, walk
from workbench.ir.simplify import simplify
from workbench.ir.types import INT64, is_float
from workbench.ops import Pool, Scan, with_item
from workbench.transforms.gradients.inverse import invert
from workbench.transforms.gradients.maps import Index, Maps, only_where, value_of
from workbench.transforms.gradients.scalars import Cotangent, pull_back
from workbench.transforms.gradients.tape import Shares, Tape

type Member = Callable[[Scalar, Index], Scalar]  # of one member of a group, and the index of the group's result
type Total = Callable[[str, Member], Buffer]  # combines a function of the members over each group


def _wins(member: Scalar, result: Scalar) -> Scalar:
    return member.eq(result) | member.ne(member)


def _member_cotangent(combiner: str, result: Buffer, g: Buffer, total: Total) -> Callable[[Scalar, Index], Cotangent]:
    """How the cotangent of a reduction or a scatter is shared among the values that were combined."""
    if combiner == "add":
        return lambda member, at: Cotangent(g[at])
    if combiner == "mul":
        # Dividing the product by a member would fail at a zero.
        zeros = total("add", lambda member, at: member.eq(0).cast(INT64))
        rest = total("mul", lambda member, at: select(member.eq(0), 1, member))
        return lambda member, at: Cotangent(
            g[at] * rest[at] / select(member.eq(0), 1, member), zeros[at].eq(member.eq(0).cast(INT64))
        )
    ties = total("add", lambda member, at: _wins(member, result[at]).cast(INT64))
    return lambda member, at: Cotangent(g[at] / ties[at].cast(g.dtype), _wins(member, result[at]))


def _is_window(reduction: Scalar) -> bool:
    """How pooling is known once it has been fused."""
    bound = set(reduction.bound_axes)
    return any(p.axes & bound and p.axes - bound for load in loads(reduction) for p in load.index)


def _rounds(body: Scalar) -> bool:
    """Whether computing this twice, in different kernels, might give different bits."""
    return any(is_float(n.dtype) and n.op not in ("load", "const", "select", "neg", "abs") for n in walk([body]))


class Pieces:
    """A node, cut up. `forward` and `backward` add the nodes of the two passes."""

    def __init__(self, forward: Maps, backward: Maps, active: set[str], pools: bool) -> None:
        self.forward, self.backward, self.active, self.pools = forward, backward, active, pools
        self.rules: list[tuple[Buffer, Callable[[Buffer], Shares]]] = []

    def is_active(self, load: Scalar) -> bool:
        return value_of(load.data) in self.active

    def record(self, result: Buffer, rule: Callable[[Buffer], Shares]) -> Buffer:
        producer = self.forward.graph.producer(value_of(result))
        if producer and is_float(result.dtype) and not self.active.isdisjoint(producer.inputs):
            self.active.add(value_of(result))
            self.rules.append((result, rule))
        return result

    def cut(self, node: Node) -> None:
        kernel = node.kernel
        held = dict(zip(kernel.inputs, self.forward.operands(node), strict=True))
        names = dict(zip(kernel.outputs, node.outputs, strict=True))
        stores = [(stage, store) for stage in kernel.stages for store in stage.stores]
        last = {store.buffer: place for place, (_, store) in enumerate(stores)}

        def outer(buffer: Buffer) -> tuple[Axis, ...]:
            return kernel.axes if buffer in kernel.locals else ()

        def in_graph(part: Scalar) -> Scalar:
            return held[part.data].load([*outer(part.data), *part.index], part.guard) if part.op == "load" else part

        for place, (stage, store) in enumerate(stores):
            buffer, axes = store.buffer, kernel.axes + stage.axes
            (own,) = Stage((), (store,)).map(partial(rewrite, rule=in_graph)).stores
            whole = replace(buffer, shape=extents(outer(buffer)) + buffer.shape)
            own = replace(own, buffer=whole, index=(*map(as_scalar, outer(buffer)), *own.index))
            held[buffer] = self.write(own, axes, held.get(buffer), names.get(buffer) if last[buffer] == place else None)

    def write(self, store: Store, axes: tuple[Axis, ...], previous: Buffer | None, name: str | None) -> Buffer:
        """What a buffer holds after a store."""
        shape, value = store.buffer.shape, store.value
        if store.running and store.combine:
            value = self.scan(store.combine, self.map(axes, value), axes, store.running)[axes]
        combine = None if store.running else store.combine
        inverse = None if combine else invert(axes, store.index, shape)
        if inverse is None or inverse.free:
            index = [self.without_reductions(position, axes) for position in store.index]
            return self.scatter(previous, shape, axes, index, self.map(axes, value), combine, name)
        if any(axis is not place for axis, place in inverse.places.items()):
            value = self.map(axes, value)[[inverse.places[axis] for axis in axes]]
        kept = previous[inverse.index] if previous else 0
        return self.map(inverse.index, simplify(only_where(inverse.guard, value, kept)), name)

    def without_reductions(self, value: Scalar, axes: Sequence[Int]) -> Scalar:
        order = [*axes, *(axis for part in reversed(walk([value])) for axis in part.bound_axes)]

        def rule(part: Scalar) -> Scalar:
            if part.op != "reduce" or any(inner.op == "carried" for inner in walk([part])):
                return part
            free = [axis for axis in dict.fromkeys(order) if axis in part.axes]
            return self.reduction(free, part)[free]

        return rewrite(value, rule)

    def map(self, index: Sequence[Int], value: Scalar, name: str | None = None) -> Buffer:
        if value.op == "reduce":
            body = self.without_reductions(value.args[0], [*index, *value.bound_axes])
            return self.reduction(index, value.with_args([body]), name)
        value = simplify(self.without_reductions(value, index))
        result = self.forward.tabulate(index, value, name)
        if value.op == "load" and value.data == result:
            return result
        return self.record(result, lambda g: self.through(value, index, Cotangent(g[index]), result[index]))

    def through(self, body: Scalar, axes: Sequence[Int], g: Cotangent, result: Scalar | None = None) -> Shares:
        """A formula's share for each of its reads. Where the slope needs the formula's `result`, it is read back."""

        def read_back(root: Scalar) -> Scalar:
            if result is None or body.op == "load":
                return root
            # A rewrite from the leaves up meets the formula unchanged, as nothing within it is replaced.
            return rewrite(root, lambda part: result if part is body else part)

        for load, share in pull_back(body, g, self.is_active).items():
            yield load.data, self.backward.sum_into(load, axes, Cotangent(*map(read_back, vars(share).values())))

    def reduction(self, index: Sequence[Int], value: Scalar, name: str | None = None) -> Buffer:
        (combiner, bound), (body,) = value.data, value.args
        if combiner in ("min", "max") and _rounds(body):
            points = [*index, *bound]
            value = value.with_args([self.map(points, body)[points]])
        result = self.forward.tabulate(index, value, name)
        return self.record(result, partial(self.through_reduction, index, value, result))

    def through_reduction(self, index: Sequence[Int], value: Scalar, result: Buffer, g: Buffer) -> Shares:
        (combiner, bound), (body,) = value.data, value.args

        def total(how: str, member: Member) -> Buffer:
            return self.backward.tabulate(index, reduce(how, bound, member(body, index)))

        if combiner in ("min", "max") and (self.pools or _is_window(value)):
            # Pooling gives all to the first of equal elements, as in PyTorch.
            tap, taps = as_scalar(ROW_MAJOR.offset(extents(bound), bound)), product(extents(bound))
            first = total("min", lambda member, at: select(_wins(member, result[at]), tap, taps))
            share = Cotangent(g[index], first[index].eq(tap))
        else:
            share = _member_cotangent(combiner, result, g, total)(body, index)
        return self.through(body, [*index, *bound], share)

    def scan(self, combiner: str, values: Buffer, axes: tuple[Axis, ...], step: Axis) -> Buffer:
        along = axes.index(step)
        (result,) = self.forward.apply(Scan(combiner, along), values)

        def rule(g: Buffer) -> Shares:
            if combiner == "add":
                return iter([(values, self.backward.apply(Scan("add", along, reverse=True), g)[0])])
            # Any other scan is a reduction over the earlier elements, at a quadratic cost.
            earlier = Axis(next(unused_names("earlier", {axis.name for axis in axes})), step.extent)
            nothing = const(identity_of(combiner, values.dtype), values.dtype)
            member = select(as_scalar(earlier) <= step, values[with_item(axes, along, earlier)], nothing)
            return self.through_reduction(axes, reduce(combiner, [earlier], member), result, g)

        return self.record(result, rule)

    def scatter(
        self,
        previous: Buffer | None,
        shape: Sequence[Int],
        axes: tuple[Axis, ...],
        index: Sequence[Scalar],
        values: Buffer,
        combine: str | None,
        name: str | None,
    ) -> Buffer:
        whole = Maps.everywhere(shape)
        old, new = previous[whole] if previous else const(0, values.dtype), values[axes]
        result = self.forward.scatter(old, shape, axes, index, new, combine, name)

        def total(how: str, member: Member) -> Buffer:
            return self.backward.scatter(member(old, whole), shape, axes, index, member(new, index), how)

        def rule(g: Buffer) -> Iterator[tuple[Buffer, Buffer]]:
            if combine:
                share = _member_cotangent(combine, result, g, total)
                of_old, of_new = share(old, whole), share(new, index)
            else:
                turn = as_scalar(ROW_MAJOR.offset(extents(axes), axes))
                last = self.backward.scatter(as_scalar(-1), shape, axes, index, turn, None)
                of_old, of_new = Cotangent(g[whole], last[whole] < 0), Cotangent(g[index], last[index].eq(turn))
            yield from self.through(old, whole, of_old)
            yield from self.through(new, axes, of_new)

        return self.record(result, rule)


def _restore(graph: GraphBuilder, node: Node, pieces: list[Node]) -> None:
    """Put the node back, unless the backward pass reads a value that only its pieces compute."""
    between = [value for piece in pieces for value in piece.outputs if value not in node.outputs]
    if all(reader in pieces for value in between for reader in graph.readers(value)):
        for piece in pieces:
            graph.remove(piece)
        graph.add(node.op, node.inputs, node.outputs, name=node.name, label=node.label, origins=node.origins)


def derive(tape: Tape, node: Node) -> None:
    """Pass the cotangents of a node's outputs on to its inputs."""
    graph = tape.graph
    graph.remove(node)
    before = len(graph.nodes)
    pieces = Pieces(Maps(graph, node.label), tape.maps, tape.active, isinstance(node.op, Pool))
    with tape.in_forward_pass(node):
        pieces.cut(node)
    added = graph.added_since(before)
    for result, rule in reversed(pieces.rules):
        if (g := tape.cotangent(value_of(result))) is not None:
            tape.add(rule(g))
    with tape.in_forward_pass(node):
        _restore(graph, node, added)
