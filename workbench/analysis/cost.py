"""Bytes, flops, peak memory and predicted time, per node and in total."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from workbench.analysis.addressing import loop_axis
from workbench.analysis.footprint import footprints
from workbench.analysis.gpu.planner import mapping_for, mapping_seconds
from workbench.analysis.liveness import lifetimes
from workbench.analysis.machine import Gpu, Setting, lanes_for
from workbench.analysis.network.costs import on_ranks
from workbench.analysis.planner import schedule_cycles, schedule_in_use
from workbench.analysis.traffic import TrafficModel
from workbench.analysis.work import count_depth, count_flops
from workbench.ir import Graph, GraphView, Int, Kernel, Layout, Node, Value, regions
from workbench.ir.integers import evaluate, product, total
from workbench.units import counted, format_bytes, format_flops, format_seconds

_UNKNOWN_TRIPS = 16
_SUSTAINED = 0.92  # of the calibration loops' best rates, what kernels keep up over a whole run
_DRIVER_SECONDS = 2e-5  # leaving native code for a node that Python runs, and coming back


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
    kernel: Kernel = field(repr=False)
    layouts: tuple[Layout, ...] = field(repr=False)
    setting: Setting = field(repr=False)
    body_bytes: int = 0  # within an If, by its dearer branch, or within all the trips of a Loop

    @property
    def bytes(self) -> int:
        return sum(self.operand_bytes) + self.body_bytes

    @property
    def intensity(self) -> float:
        """Flops for each byte."""
        return self.flops / max(self.bytes, 1)

    @property
    def limit(self) -> str:
        """Which roof gives `bound_seconds`."""
        return "compute" if self.flops / self.setting.machine.peak_for(self.kernel) >= self.bound_seconds else "memory"

    @cached_property
    def depth(self) -> int:
        """The longest chain of flops that must follow one another."""
        return count_depth(self.kernel, self.setting.sizes)

    def _traffic(self, kernel: Kernel) -> dict[str, Int]:
        machine = self.setting.machine
        if kernel.is_opaque or not self.bytes or not machine.caches:
            return {cache.name: self.bytes for cache in machine.caches}
        schedule, lanes = (
            schedule_in_use(self.kernel, self.layouts, self.setting),
            lanes_for(kernel, machine.vector_bytes),
        )
        model = TrafficModel(kernel, self.layouts, schedule, self.setting.sizes, lanes)
        return {cache.name: model.bytes_into(cache) for cache in machine.caches}

    @cached_property
    def traffic(self) -> dict[str, int]:
        """The bytes brought into each cache level under the schedule. Tiling changes these; it leaves `bytes` alone."""
        return {level: evaluate(n, {}) for level, n in self._traffic(_at_sizes(self.kernel, self.setting)).items()}

    @cached_property
    def traffic_formulas(self) -> dict[str, Int]:
        """They hold for as long as the same loops fit each cache as at the typical sizes."""
        return self._traffic(self.kernel)


def _at_sizes(kernel: Kernel, setting: Setting) -> Kernel:
    sizes = setting.sizes
    return kernel.specialize({symbol: sizes[symbol.name] for symbol in kernel.symbols}) if kernel.symbols else kernel


def _compute_seconds(kernel: Kernel, layouts: tuple[Layout, ...], setting: Setting) -> float:
    if isinstance(setting.machine, Gpu):
        return mapping_seconds(kernel, layouts, mapping_for(kernel, layouts, setting), setting)
    schedule, sizes, machine = schedule_in_use(kernel, layouts, setting), setting.sizes, setting.machine
    tasks = math.prod(-(-evaluate(loop_axis(kernel, loop).extent, sizes) // loop.tile) for loop in schedule.loops)
    cores = max(1, min(machine.cores, tasks)) if schedule.threaded else 1
    cycles = schedule_cycles(kernel, layouts, schedule, setting) * machine.dot_cost(kernel)[0]
    return cycles / (cores * machine.cycles_per_second)


@lru_cache(maxsize=1 << 13)
def _kernel_cost(kernel: Kernel, layouts: tuple[Layout, ...], weights: tuple[bool, ...], setting: Setting) -> NodeCost:
    sizes, machine = setting.sizes, setting.machine
    buffers = kernel.inputs + kernel.outputs
    counts = formulas = footprints(kernel)
    if kernel.symbols and not all(count.exact for count in formulas):
        counts = footprints(_at_sizes(kernel, setting))
    idle = any(evaluate(axis.extent, sizes) == 0 for axis in kernel.axes)
    moved = tuple(
        0 if idle else evaluate(c.value, sizes) * b.dtype.itemsize for c, b in zip(counts, buffers, strict=True)
    )
    flops = evaluate(count_flops(kernel), sizes)

    # Weights are read once a run, so they come from memory; activations stay in cache if they fit.
    streamed = sum(itertools.compress(moved, weights))
    fits = machine.keeps_in_cache(sum(moved) - streamed)
    transfer = max(
        (streamed if fits else sum(moved)) / machine.memory_bytes_per_second,
        sum(moved) / machine.cache_bytes_per_second,
    )
    compute = _DRIVER_SECONDS if kernel.is_opaque else _compute_seconds(kernel, layouts, setting)
    return NodeCost(
        operand_bytes=moved,
        exact=all(count.exact for count in counts),
        flops=flops,
        seconds=math.hypot(compute, transfer) / _SUSTAINED + machine.kernel_seconds,
        bound_seconds=max(flops / machine.peak_for(kernel), transfer),
        bytes_formula=total(c.value * b.dtype.itemsize for c, b in zip(formulas, buffers, strict=True)),
        formula_exact=all(count.exact for count in formulas),
        flops_formula=count_flops(kernel),
        kernel=kernel,
        layouts=layouts,
        setting=setting,
    )


def node_cost(graph: GraphView, node: Node, setting: Setting) -> NodeCost:
    weights = tuple(value in graph.constants or value in graph.defaults for value in node.inputs)
    own = _kernel_cost(node.kernel, graph.layouts(node), weights, setting)
    if not node.subgraphs:
        return replace(own, **changes) if (changes := on_ranks(node, setting, own.seconds)) else own
    body = max((_body_cost(each, setting) for each in node.subgraphs.values()), key=lambda cost: cost.seconds)
    trips = _trips(graph, node, setting) if isinstance(node.op, regions.Loop) else 1
    count = evaluate(trips, setting.sizes)
    return replace(
        own,
        body_bytes=count * body.bytes,
        flops=count * body.flops,
        seconds=own.seconds + count * (body.seconds + _DRIVER_SECONDS),
        bound_seconds=count * sum(each.bound_seconds for each in body.nodes.values()),
        bytes_formula=own.bytes_formula + trips * body.bytes_formula,
        flops_formula=trips * body.flops_formula,
    )


@lru_cache(maxsize=1 << 8)
def _body_cost(body: Graph, setting: Setting) -> "Cost":
    return Cost(body, setting.knowing(body.symbols))


def _trips(graph: GraphView, loop: Node, setting: Setting) -> Int:
    """The most that a loop may take, if the graph says so, and it is not just a huge number that means no limit."""
    limit, producer = loop.inputs[0], graph.producer(loop.inputs[0])
    trips: Int | None = None
    if limit in graph.constants:
        trips = int(graph.constants[limit].array().item())
    elif producer and producer.kernel.is_view and not producer.inputs:
        trips = producer.kernel.stages[0].stores[0].value.integer
    return trips if trips is not None and 0 <= evaluate(trips, setting.sizes) < 1 << 31 else _UNKNOWN_TRIPS


@lru_cache(maxsize=1 << 12)
def stored_bytes(value: Value) -> Int:
    return product(value.layout.stored_shape(value.type.shape)) * value.type.dtype.itemsize


@dataclass(frozen=True)
class Edge:
    """A value on its way to one reader. `producer` is None for an input or a weight."""

    value: str
    producer: str | None
    reader: str
    bytes: int


class Totals:
    """The costs of some nodes, added up. `nodes` has each one's own, by name."""

    def __init__(self, nodes: Mapping[str, NodeCost]) -> None:
        self.nodes = nodes
        self.bytes = sum(each.bytes for each in nodes.values())
        self.flops = sum(each.flops for each in nodes.values())
        self.seconds = sum(each.seconds for each in nodes.values())
        self.exact = all(each.exact for each in nodes.values())

    @property
    def intensity(self) -> float:
        return self.flops / max(self.bytes, 1)

    @property
    def bytes_formula(self) -> Int:
        return total(each.bytes_formula for each in self.nodes.values())

    @property
    def flops_formula(self) -> Int:
        return total(each.flops_formula for each in self.nodes.values())

    @property
    def traffic(self) -> dict[str, int]:
        """For each cache level, with every kernel starting cold."""
        return _added(each.traffic for each in self.nodes.values())

    @property
    def traffic_formulas(self) -> dict[str, Int]:
        return _added(each.traffic_formulas for each in self.nodes.values())

    def _summary(self, *more: str) -> str:
        moved = f"{'' if self.exact else 'at most '}{format_bytes(self.bytes)} moved"
        parts = [moved, format_flops(self.flops), *more, f"predicted {format_seconds(self.seconds)}"]
        return f"{counted(len(self.nodes), 'kernel')}: {', '.join(parts)}"

    def __repr__(self) -> str:
        return self._summary()


def _added(tables: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    sums: dict[str, Any] = {}
    for table in tables:
        sums.update({level: sums.get(level, 0) + amount for level, amount in table.items()})
    return sums


class Breakdown(dict[str, Totals]):
    """Totals for each layer or source line, in the order of their running."""

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(f"{name:{width}}  {totals}" for name, totals in self.items())


class Cost(Totals):
    """The cost of one version at the typical sizes."""

    def __init__(self, graph: Graph, setting: Setting) -> None:
        super().__init__({name: node_cost(graph, node, setting) for name, node in graph.nodes.items()})
        self.graph, self.setting, self.sizes = graph, setting, setting.sizes

    @cached_property
    def depth(self) -> int:
        """The longest chain of flops through the graph. `flops / depth` is how many could run at once."""
        ready: dict[str, int] = {}
        for name, node in self.graph.nodes.items():
            start = max((ready.get(value, 0) for value in node.inputs), default=0)
            ready.update(dict.fromkeys(node.outputs, start + self.nodes[name].depth))
        return max(ready.values(), default=0)

    @cached_property
    def edges(self) -> list[Edge]:
        return [
            Edge(value, producer.name if (producer := self.graph.producer(value)) else None, name, moved)
            for name, node in self.graph.nodes.items()
            for value, moved in zip(node.inputs, self.nodes[name].operand_bytes, strict=False)
        ]

    def _grouped(self, key: Callable[[Node], str]) -> Breakdown:
        groups: dict[str, dict[str, NodeCost]] = {}
        for name, node in self.graph.nodes.items():
            groups.setdefault(key(node), {})[name] = self.nodes[name]
        return Breakdown({name: Totals(nodes) for name, nodes in groups.items()})

    def by_layer(self, levels: int = 2) -> Breakdown:
        """By the first `levels` parts of the nodes' paths. A fused kernel counts where its main operator stood."""
        return self._grouped(lambda node: "/".join(node.name.split("/")[:-1][:levels]) or "(top level)")

    def by_source(self) -> Breakdown:
        """By source line, or by ONNX node. A kernel fused from several is listed under all of them together."""
        return self._grouped(lambda node: ", ".join(dict.fromkeys(origin.name for origin in node.origins)) or node.name)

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

    @cached_property
    def copy_bytes(self) -> int:
        """What a call with NumPy arrays copies to a GPU and back. Arrays that are there already need no copy."""
        fed = [name for name in self.graph.inputs if name not in self.graph.defaults]
        return sum(map(self._size, [*fed, *self.graph.outputs])) if isinstance(self.setting.machine, Gpu) else 0

    @property
    def copy_seconds(self) -> float:
        machine = self.setting.machine
        return self.copy_bytes / machine.host_bytes_per_second if isinstance(machine, Gpu) else 0.0

    def __repr__(self) -> str:
        copies = f", and {format_seconds(self.copy_seconds)} to copy {format_bytes(self.copy_bytes)} for NumPy"
        return self._summary(f"peak memory {format_bytes(self.peak_bytes)}") + copies * bool(self.copy_bytes)

    def _repr_html_(self) -> str:
        from workbench.widgets.display import cost_html

        return cost_html(self)
