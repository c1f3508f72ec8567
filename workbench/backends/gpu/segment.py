"""A static graph on a GPU: one CUDA graph of launches for each set of sizes, over one planned arena."""

import math
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.analysis.cost import stored_bytes
from workbench.analysis.liveness import lifetimes
from workbench.analysis.machine import Setting
from workbench.backends.gpu.device import Device, Launch, Replay
from workbench.backends.gpu.emitter import node_code
from workbench.backends.gpu.function import KernelCode
from workbench.backends.gpu.loading import Resident, device_type, load_functions, needing_memory, resident_weights
from workbench.backends.memory import plan_arena
from workbench.backends.segments import Values
from workbench.errors import InputError
from workbench.ir import Graph, Node, Sizes
from workbench.ir.evaluate import out_of_range
from workbench.ir.integers import evaluate
from workbench.ir.types import concrete

_REMEMBERED_SHAPES = 64
_ALIGNMENT = 256
_MOST_BLOCKS = (1 << 31) - 1


@dataclass
class Plan:
    """All that depends on the sizes. `users` gives the launch and the argument for each use of a caller's array."""

    launches: list[Launch]
    places: list[int]  # of the launches' nodes
    users: dict[str, list[tuple[int, int]]]
    output_shapes: dict[str, tuple[int, ...]]
    replays: dict[bool, tuple[Replay, dict[str, int]]] = field(default_factory=dict)  # and the addresses they hold


class GpuSegment:
    """Its results are on the device if any input is. `defaults` holds the parameters' own values, by `id`."""

    def __init__(self, graph: Graph, device: Device, setting: Setting, defaults: Mapping[int, Resident]) -> None:
        self.graph, self.device, self.setting, self.defaults = graph, device, setting, defaults
        self.nodes = list(graph.nodes.values())
        self.weights = resident_weights(device, graph)
        self.lifetimes = lifetimes(graph)
        self.checks = any(part.op == "checked" for node in self.nodes for part in node.kernel.body)
        self.report = device.mailbox(3) if self.checks else np.zeros(3, np.int64)
        self.fault: Any = None
        self.arena = device.empty((0,), np.dtype(np.uint8))
        self._size_names = [symbol.name for symbol in graph.given]
        self._types = {name: device_type(graph.type(name).dtype) for name in graph.outputs}
        self._plans: dict[tuple[int, ...], Plan] = {}
        # Calls take turns with the arena: threads by the lock, and streams by the event.
        self._lock, self._finished, self._last_caller = threading.Lock(), device.event(), (0, 0)
        weakref.finalize(self, self._finished.synchronize).atexit = False

    def _code(self, node: Node, sizes: Sizes) -> KernelCode:
        code = node_code(self.graph, node, self.setting)
        fits = evaluate(code.shared_bytes, sizes) <= self.device.machine.block_memory_bytes
        return code if fits else node_code(self.graph, node, self.setting, spilled=True)

    def _addresses(self, codes: list[KernelCode], sizes: Sizes) -> tuple[dict[str, int], int]:
        """Of all values but the caller's, and of the scratch memory."""
        graph, device = self.graph, self.device
        bytes_of = {value: evaluate(stored_bytes(value), sizes) for value in set(graph.values.values())}
        needed = {name: bytes_of[graph.values[name]] for name in self.lifetimes if name not in graph.outputs}
        rounded = {name: -(-size // _ALIGNMENT) * _ALIGNMENT for name, size in needed.items()}
        offsets, end = plan_arena(rounded, self.lifetimes)
        # A thread whose index is out of range goes on with 0, which an empty array does not have either.
        checking = (node for node, code in zip(self.nodes, codes, strict=True) if "fault" in code.extras)
        empty = {
            v: graph.type(v) for node in checking for v in node.inputs + node.outputs if not bytes_of[graph.values[v]]
        }
        spare = [
            each.dtype.itemsize * math.prod(n or 1 for n in concrete(each.shape, sizes)) for each in empty.values()
        ]
        spare += [evaluate(code.scratch_bytes, sizes) for code in codes]
        if end + max(spare) > self.arena.size:
            self._finished.synchronize()
            self._plans.clear()
            self.arena = device.empty((0,), self.arena.dtype)  # lets the old one go first
            self.arena = device.empty((end + max(spare),), self.arena.dtype)
        base = device.address(self.arena)
        addresses = {name: weight.address for name, weight in self.weights.items()}
        addresses |= {name: base + offset for name, offset in (offsets | dict.fromkeys(empty, end)).items()}
        return addresses, base + end

    def _plan(self, sizes: Sizes) -> Plan:
        graph, device = self.graph, self.device
        codes = [self._code(node, sizes) for node in self.nodes]
        wide = {code: code.needs_wide_indices(sizes) for code in set(codes)}
        functions = load_functions(device, wide.items())
        addresses, scratch = self._addresses(codes, sizes)
        if self.checks and self.fault is None:
            self.report[:] = 0
            self.fault = device.upload(np.array([0, self.report.ctypes.data], np.uint64))
        outputs = {name: graph.values[name] for name in graph.outputs}
        plan = Plan([], [], {}, {k: concrete(v.layout.stored_shape(v.type.shape), sizes) for k, v in outputs.items()})
        for place, (node, code) in enumerate(zip(self.nodes, codes, strict=True)):
            if (blocks := evaluate(code.blocks, sizes)) > _MOST_BLOCKS:
                raise InputError(
                    f"{node.name} needs {blocks:,} blocks at these sizes, and a GPU takes {_MOST_BLOCKS:,}"
                )
            for phase in range(code.phases if blocks else 0):
                operands = node.inputs + node.outputs
                for position, value in enumerate(operands):
                    if value not in addresses:
                        plan.users.setdefault(value, []).append((len(plan.launches), position))
                extras = {
                    "scratch": scratch,
                    "node": place,
                    "phase": phase,
                    "fault": self.checks and device.address(self.fault),
                }
                arguments = [addresses.get(value, 0) for value in operands]
                arguments += [sizes[symbol.name] for symbol in code.symbols] + [extras[name] for name in code.extras]
                shape = (blocks, code.threads, code.cluster, evaluate(code.shared_bytes, sizes))
                plan.launches.append(Launch(functions[code, wide[code]], *shape, np.array(arguments, np.int64)))
                plan.places.append(place)
        return plan

    def _replay(self, plan: Plan, arrays: Mapping[str, Any], *, timed: bool) -> Replay:
        """The plan's CUDA graph, pointed at these arrays."""
        replay, held = plan.replays.get(timed) or (None, {})
        addresses, changed = {name: self.device.address(arrays[name]) for name in plan.users}, set()
        for name, uses in plan.users.items():
            for launch, position in uses:
                plan.launches[launch].arguments[position] = addresses[name]
                if addresses[name] != held.get(name):
                    changed.add(launch)
        if replay is None:
            replay = self.device.record(plan.launches, timed=timed)
        else:
            replay.update(changed)
        plan.replays[timed] = replay, addresses
        return replay

    def _on_device(self, array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            return array
        return (self.defaults.get(id(array)) or Resident(self.device, array)).array

    def run(
        self, values: Mapping[str, Any], sizes: Sizes, timeline: np.ndarray | None, into: Values | None = None
    ) -> Values:
        graph, device, stream = self.graph, self.device, self.device.stream()
        to_host = all(isinstance(values[name], np.ndarray) for name in graph.inputs)
        # Kernels go on after an index out of range, and what they then write must not reach the caller's arrays.
        offered = {k: array for k, array in (into or {}).items() if not (self.checks or isinstance(array, np.ndarray))}
        with self._lock, needing_memory("inputs of these sizes"):
            if (caller := (stream.ptr, threading.get_ident())) != self._last_caller:
                stream.wait_event(self._finished)
                self._last_caller = caller
            key = tuple([sizes[name] for name in self._size_names])
            if (plan := self._plans.get(key)) is None:
                if len(self._plans) >= _REMEMBERED_SHAPES:
                    self._plans.clear()
                plan = self._plan(sizes)
                self._plans[key] = plan
            outputs = {
                name: offered[name] if name in offered else device.empty(shape, self._types[name])
                for name, shape in plan.output_shapes.items()
            }
            arrays = {name: self._on_device(values[name]) for name in graph.inputs} | outputs
            replay = self._replay(plan, arrays, timed=timeline is not None)
            replay.start(stream)
            stream.record(self._finished)
            if self.checks or timeline is not None:
                stream.synchronize()
            if self.report[0]:
                node, *fault = self.report.tolist()
                self._plans.clear()
                self.fault = None
                raise InputError(f"{self.nodes[node - 1].name}: {out_of_range(*fault)}")
            if timeline is not None:
                timeline[:] = np.cumsum(np.bincount(np.array(plan.places, int) + 1, replay.seconds(), len(timeline)))
        if to_host:
            return {name: device.download(array).view(graph.type(name).dtype) for name, array in outputs.items()}
        return outputs
