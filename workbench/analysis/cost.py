"""Bytes, flops, peak memory and predicted time, per node and in total."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from workbench.analysis.addressing import loop_axis
from workbench.analysis.footprint import footprints
from workbench.analysis.liveness import lifetimes
from workbench.analysis.machine import Setting
from workbench.analysis.planner import schedule_cycles, schedule_for
from workbench.ir import Graph, GraphView, Int, Kernel, Layout, Node, Value
from workbench.ir.integers import evaluate, product, total
from workbench.ir.primitives import PRIMITIVES
from workbench.ir.types import is_float
from workbench.units import counted, format_bytes, format_flops, format_seconds


@dataclass(frozen=True)
class NodeCost:
    """One kernel at the typical sizes.

    `operand_bytes` are the distinct bytes read of each input, then written of each output. They are exact unless
    `exact` is false, as for a gather, and then they are an upper bound. Likewise `bytes_formula` and `formula_exact`.
    `bound_seconds` is the roofline: the time at the machine's peak rates, which nothing can beat.
    """

    operand_bytes: tuple[int, ...]
    exact: bool
    flops: int
    seconds: float
    bound_seconds: float
    bytes_formula: Int
    formula_exact: bool
    flops_formula: Int

    @property
    def bytes(self) -> int:
        return sum(self.operand_bytes)

    @property
    def intensity(self) -> float:
        """Flops for each byte."""
        return self.flops / max(self.bytes, 1)


@lru_cache(maxsize=1 << 12)
def count_flops(kernel: Kernel) -> Int:
    """Floating-point operations: 2 for a multiply-add, 1 for any other arithmetic, comparison or function."""
    counts = []
    for stage in kernel.stages:
        points = product(axis.extent for axis in kernel.axes + stage.axes)
        counts += [points for store in stage.stores if store.combine and is_float(store.buffer.dtype)]
        for node, around in stage.scopes:
            if (node.op == "reduce" or node.op in PRIMITIVES) and node.op != "select" and is_float(node.args[0].dtype):
                steps = around + node.bound_axes
                counts.append(points * product(axis.extent for axis in steps) * (2 if node.op == "fma" else 1))
    return total(counts)


@lru_cache(maxsize=1 << 13)
def _kernel_cost(kernel: Kernel, layouts: tuple[Layout, ...], weights: tuple[bool, ...], setting: Setting) -> NodeCost:
    sizes, machine = setting.sizes, setting.machine
    buffers = kernel.inputs + kernel.outputs
    counts = formulas = footprints(kernel)
    if kernel.symbols and not all(count.exact for count in formulas):
        counts = footprints(kernel.specialize({symbol: sizes[symbol.name] for symbol in kernel.symbols}))
    idle = any(evaluate(axis.extent, sizes) == 0 for axis in kernel.axes)
    moved = tuple(
        0 if idle else evaluate(c.value, sizes) * b.dtype.itemsize for c, b in zip(counts, buffers, strict=True)
    )
    flops = evaluate(count_flops(kernel), sizes)

    # Weights are read once a run, so they come from memory; activations stay in cache if they fit.
    streamed = sum(itertools.compress(moved, weights))
    reused = sum(moved) - streamed
    fits = reused <= machine.shared_cache_bytes // 2
    transfer = max(
        (streamed if fits else sum(moved)) / machine.memory_bytes_per_second,
        sum(moved) / machine.cache_bytes_per_second,
    )
    schedule = schedule_for(kernel, layouts, setting)
    tasks = math.prod(-(-evaluate(loop_axis(kernel, loop).extent, sizes) // loop.tile) for loop in schedule.loops)
    cores = max(1, min(machine.cores, tasks)) if schedule.threaded else 1
    compute = schedule_cycles(kernel, layouts, schedule, setting) / (cores * machine.cycles_per_second)
    return NodeCost(
        operand_bytes=moved,
        exact=all(count.exact for count in counts),
        flops=flops,
        seconds=math.hypot(compute, transfer) + machine.kernel_seconds,
        bound_seconds=max(flops / machine.flops_per_second, transfer),
        bytes_formula=total(c.value * b.dtype.itemsize for c, b in zip(formulas, buffers, strict=True)),
        formula_exact=all(count.exact for count in formulas),
        flops_formula=count_flops(kernel),
    )


def node_cost(graph: GraphView, node: Node, setting: Setting) -> NodeCost:
    weights = tuple(value in graph.constants or value in graph.defaults for value in node.inputs)
    return _kernel_cost(node.kernel, graph.layouts(node), weights, setting)


@lru_cache(maxsize=1 << 12)
def stored_bytes(value: Value) -> Int:
    return product(value.layout.stored_shape(value.type.shape)) * value.type.dtype.itemsize


class Cost:
    """The cost of one version at the typical sizes. `nodes` has each node's own, by name."""

    def __init__(self, graph: Graph, setting: Setting) -> None:
        self.graph, self.setting, self.sizes = graph, setting, setting.sizes
        self.nodes: Mapping[str, NodeCost] = {
            name: node_cost(graph, node, setting) for name, node in graph.nodes.items()
        }
        self.bytes = sum(each.bytes for each in self.nodes.values())
        self.flops = sum(each.flops for each in self.nodes.values())
        self.seconds = sum(each.seconds for each in self.nodes.values())
        self.exact = all(each.exact for each in self.nodes.values())

    @property
    def bytes_formula(self) -> Int:
        return total(each.bytes_formula for each in self.nodes.values())

    @property
    def flops_formula(self) -> Int:
        return total(each.flops_formula for each in self.nodes.values())

    def _size(self, value: str) -> int:
        return evaluate(stored_bytes(self.graph.values[value]), self.sizes)

    @cached_property
    def weight_bytes(self) -> int:
        return sum(map(self._size, [*self.graph.constants, *self.graph.defaults]))

    @cached_property
    def _resident_bytes(self) -> int:
        return sum(map(self._size, [*self.graph.constants, *self.graph.inputs]))

    @cached_property
    def live_bytes(self) -> Mapping[str, int]:
        """Memory in use while each node runs: weights, inputs, and the computed values that are still needed."""
        changes = [0] * (len(self.nodes) + 1)
        changes[0] = self._resident_bytes
        for value, steps in lifetimes(self.graph).items():
            changes[steps.start] += (size := self._size(value))
            changes[steps.stop] -= size
        return dict(zip(self.nodes, itertools.accumulate(changes), strict=False))

    @property
    def peak_bytes(self) -> int:
        return max(self.live_bytes.values(), default=self._resident_bytes)

    def __repr__(self) -> str:
        return (
            f"{counted(len(self.nodes), 'kernel')}: "
            f"{'' if self.exact else 'at most '}{format_bytes(self.bytes)} moved, "
            f"{format_flops(self.flops)}, peak memory {format_bytes(self.peak_bytes)}, "
            f"predicted {format_seconds(self.seconds)}"
        )

    def _repr_html_(self) -> str:
        from workbench.widgets.display import cost_html

        return cost_html(self)
