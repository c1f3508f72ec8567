"""Exchanging halos in the order that kernels prefer, such as channels last.

What the driver handles is row-major. So on a rank such a value is transposed outright, with every index into it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from workbench.analysis.machine import Setting
from workbench.ir import Graph, GraphBuilder, Kernel, Scalar, Stage, TensorType
from workbench.ir.placement import Placement
from workbench.ir.scalar import rewrite
from workbench.ops.communication import Communication, Halo, OnRank, Patch
from workbench.transforms.distribution.connecting import disconnect, unmoved
from workbench.transforms.draft import Draft
from workbench.transforms.layout import PropagateLayouts

type Order = tuple[int, ...]


def halo_orders(graph: Graph, setting: Setting, patched: Iterable[str]) -> dict[str, Order]:
    """For every copy of values that have halos or are `patched`. They come from the whole graph, so all ranks agree."""
    haloed = {unmoved(graph, node.inputs[0]) for node in graph.nodes.values() if isinstance(node.op, Halo)}
    if not haloed:
        return {}
    disconnect(whole := Draft(graph, setting))
    layouts = PropagateLayouts().changes(whole)
    orders = {
        value: layouts[value].order for value in (*haloed, *patched) if value in layouts and graph.producer(value)
    }
    return {value: order for value in graph.values if (order := orders.get(unmoved(graph, value)))}


def _arranged[Item](items: Sequence[Item], order: Order) -> tuple[Item, ...]:
    return tuple(items[dimension] for dimension in order or range(len(items)))


def _kernel_in(kernel: Kernel, orders: Sequence[Order]) -> Kernel:
    order_of = dict(zip(kernel.inputs + kernel.outputs, orders, strict=True)) | dict.fromkeys(kernel.locals, ())
    buffers = {buffer: replace(buffer, shape=_arranged(buffer.shape, order)) for buffer, order in order_of.items()}

    def rule(node: Scalar) -> Scalar:
        if node.op != "load":
            return node
        return buffers[node.data].load(_arranged(node.index, order_of[node.data]), node.guard)

    def stage_in(stage: Stage) -> Stage:
        stores = stage.map(lambda root: rewrite(root, rule)).stores
        moved = (replace(s, buffer=buffers[s.buffer], index=_arranged(s.index, order_of[s.buffer])) for s in stores)
        return Stage(stage.axes, tuple(moved))

    inputs, outputs = (tuple(buffers[buffer] for buffer in each) for each in (kernel.inputs, kernel.outputs))
    return Kernel(inputs, outputs, kernel.axes, tuple(map(stage_in, kernel.stages)))


def _types_in(types: Sequence[TensorType], order: Order) -> tuple[TensorType, ...]:
    return tuple(TensorType(each.dtype, _arranged(each.shape, order)) for each in types)


def _communication_in(own: OnRank, order: Order) -> OnRank:
    def placement(before: Placement) -> Placement:
        for along, cut in before.cuts.items():
            before = before.with_state(along, replace(cut, dimension=order.index(cut.dimension)))
        return before

    op = own.op
    assert isinstance(op, Communication)
    whole = replace(op, source=placement(op.source), target=placement(op.target), results=_types_in(op.results, order))
    return replace(own, op=whole, results=_types_in(own.results, order))


def reordered(local: Graph, orders: Mapping[str, Order]) -> Graph:
    """A rank's graph with these values transposed."""
    if not orders:
        return local
    graph, orders = GraphBuilder(local), dict(orders)
    for node in local.nodes.values():
        if isinstance(node.op, Patch) and (order := orders.get(node.outputs[0])):
            orders |= dict.fromkeys(node.inputs, order)
    for node in local.nodes.values():
        op = node.op
        if isinstance(op, OnRank) and (order := orders.get(node.inputs[0])):
            op, orders[node.outputs[0]] = _communication_in(op, order), order
        elif isinstance(op, Patch) and (order := orders.get(node.outputs[0])):
            op = replace(op, dimension=order.index(op.dimension), results=_types_in(op.results, order))
        elif not orders.keys().isdisjoint(node.inputs + node.outputs):
            op = _kernel_in(node.kernel, [orders.get(value, ()) for value in node.inputs + node.outputs])
        graph.remove(node)
        for value in node.outputs:
            del graph.values[value]
        graph.add(op, node.inputs, node.outputs, name=node.name, label=node.label, origins=node.origins)
    return graph.finish()
