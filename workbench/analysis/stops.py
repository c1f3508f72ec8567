"""Kernels whose loops over one axis may all stop early, at a place that an input gives."""

from dataclasses import dataclass, replace
from functools import lru_cache

from workbench.ir import Axis, Kernel, Scalar
from workbench.ir.primitives import identity_of
from workbench.ir.scalar import TRUE, as_scalar, const, rewrite, select
from workbench.ir.simplify import simplify_node


@dataclass(frozen=True)
class Stop:
    """Every reduction over `axis` leaves out its terms from `limit` on, so nothing needs computing there."""

    axis: Axis
    limit: Scalar

    @property
    def condition(self) -> Scalar:
        return as_scalar(self.axis) < self.limit

    def shortened(self, reduction: Scalar) -> Scalar:
        identity = const(identity_of(reduction.data[0], reduction.dtype), reduction.dtype)
        return reduction.with_args([select(self.condition, reduction.args[0], identity)])


def _own_stop(node: Scalar) -> Stop | None:
    term = node.args[0]
    if node.op != "reduce" or term.op != "select" or term.args[0].op != "lt":
        return None
    position, limit = term.args[0].args
    if position.integer is not node.bound_axes[-1] or limit.op != "load":
        return None
    stop = Stop(node.bound_axes[-1], limit)
    return stop if stop.shortened(node.with_args([term.args[1]])) is node else None


@lru_cache(maxsize=1 << 12)
def stop_of(kernel: Kernel) -> Stop | None:
    stop = next(filter(None, (_own_stop(node) for node in kernel.body if node.bound_axes)), None)
    if stop is None or stop.limit.data not in kernel.inputs or not stop.limit.axes.issubset(kernel.axes):
        return None
    if any(stop.axis in node.bound_axes and _own_stop(node) != stop for node in kernel.body):
        return None
    # What a stage over the axis leaves unwritten must never be read.
    stores = [store for stage in kernel.stages if stop.axis in stage.axes for store in stage.stores]
    places = {(store.buffer, store.index) for store in stores}
    reads = {(node.data, node.index) for node in kernel.body if node.op == "load" and node.data in dict(places)}
    plain = all(store.buffer in kernel.locals and stop.axis in (store.dense_axes or ()) for store in stores)
    return stop if plain and reads <= places else None


@lru_cache(maxsize=1 << 12)
def in_full(kernel: Kernel) -> Kernel:
    """The kernel as it runs when nothing is left out, which is what gets planned and predicted."""
    if (stop := stop_of(kernel)) is None:
        return kernel

    def whole(root: Scalar) -> Scalar:
        return rewrite(root, lambda node: TRUE if node is stop.condition else simplify_node(node))

    return replace(kernel, stages=tuple(stage.map(whole) for stage in kernel.stages))
