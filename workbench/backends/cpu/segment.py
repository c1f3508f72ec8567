"""A static graph on the CPU: a table of kernels over one planned arena, run by one native call."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from workbench.analysis.cost import stored_bytes
from workbench.analysis.liveness import lifetimes, overwrites
from workbench.backends.cpu.emitter import KernelCode
from workbench.backends.cpu.outputs import OutputMemory
from workbench.backends.cpu.runtime import STEP, Run, address_of, allocate, team
from workbench.backends.cpu.toolchain import Toolchain
from workbench.backends.cpu.weights import place_weights
from workbench.backends.memory import aligned, plan_arena
from workbench.backends.program import check_memory
from workbench.backends.segments import Values
from workbench.errors import InputError
from workbench.ir import Graph, Int, Kernel, Sizes
from workbench.ir.evaluate import out_of_range
from workbench.ir.integers import evaluate, product, total
from workbench.ir.types import concrete

_REMEMBERED_SHAPES = 256
_TAKES_A_THREAD = 16  # a thread takes its share of a step in this many pieces, so that others can help with the rest
_LEAST_WORK = 1 << 13  # operations in a piece; less is not worth handing to another core
_MOST_POINTS = 1 << 27  # in a piece, because a run can be interrupted only between two pieces


@lru_cache(maxsize=1 << 12)
def _points(kernel: Kernel) -> Int:
    """How often the innermost bodies run, in all."""
    nests = {(*kernel.axes, *stage.axes, *around) for stage in kernel.stages for _, around in stage.scopes}
    return total(product(axis.extent for axis in nest) for nest in nests)


@dataclass(frozen=True)
class Plan:
    """All that depends on the sizes. `values` holds weights' addresses and, where `in_arena`, offsets."""

    steps: np.ndarray
    step_sizes: np.ndarray
    values: np.ndarray
    output_shapes: dict[str, tuple[int, ...]]
    arena_bytes: int
    scratch_bytes: int
    wants_help: bool


class Frame:
    """The memory of one call. Calls from several threads at once each get their own."""

    def __init__(self, segment: "CpuSegment") -> None:
        self.threads, self.in_arena = segment.threads, segment.in_arena
        self.plan: Plan | None = None
        self.memory = allocate(0)
        self.values = np.zeros(len(segment.places), np.int64)
        row = aligned(8 * len(segment.graph.nodes)) // 8
        self.counters = allocate(8 * row * (segment.threads + 1))
        self.run = Run(values=address_of(self.values), counters=address_of(self.counters), counter_row=row)

    def adopt(self, plan: Plan) -> None:
        self.plan = None
        if (needed := plan.arena_bytes + plan.scratch_bytes * self.threads) > self.memory.size:
            self.memory = allocate(0)  # lets the old one go first
            self.memory = allocate(needed)
        base, run = address_of(self.memory), self.run
        self.values[:] = plan.values + base * self.in_arena
        run.steps, run.step_count = address_of(plan.steps), len(plan.steps)
        run.scratch, run.scratch_bytes = base + plan.arena_bytes, plan.scratch_bytes
        self.plan = plan


class CpuSegment:
    """`codes` has one entry for each node, and `addresses` says where each is loaded."""

    def __init__(
        self, graph: Graph, codes: list[KernelCode], addresses: dict[KernelCode, int], tools: Toolchain, threads: int
    ) -> None:
        self.graph, self.codes, self.tools, self.threads = graph, codes, tools, threads
        self.nodes = list(graph.nodes.values())
        self.functions = {variant: addresses[variant] for code in codes for variant in code.variants}
        self._points = {
            variant: _points(n.kernel) for code, n in zip(codes, self.nodes, strict=True) for variant in code.variants
        }
        self.weights = place_weights(graph)
        self.lifetimes = lifetimes(graph)
        self.overwrites = overwrites(graph, self.lifetimes)
        self.places = {value: place for place, value in enumerate(graph.values)}
        self.in_arena = np.array(
            [value in self.lifetimes and value not in graph.outputs for value in graph.values], bool
        )
        self.operands = [
            np.array([self.places[v] for v in node.inputs + node.outputs], np.int64) for node in self.nodes
        ]
        self._size_names = [symbol.name for symbol in graph.given]
        self._plans: dict[tuple[int, ...], Plan] = {}
        self._idle_frames: list[Frame] = []
        self._memory = {name: OutputMemory() for name in graph.outputs}

    def _plan(self, sizes: Sizes) -> Plan:
        graph, threads = self.graph, self.threads
        bytes_of = {value: evaluate(stored_bytes(value), sizes) for value in {graph.values[v] for v in self.lifetimes}}
        needed = {value: bytes_of[graph.values[value]] for value in self.lifetimes}
        temporary = {value: size for value, size in needed.items() if value not in graph.outputs}
        offsets, arena_bytes = plan_arena(temporary, self.lifetimes, self.overwrites)
        chosen = {code: code.for_sizes(sizes) for code in self.codes}
        scratch_bytes = max((evaluate(code.scratch_bytes, sizes) for code in chosen.values()), default=0)
        check_memory(arena_bytes + scratch_bytes * threads + sum(needed[name] for name in graph.outputs))

        step_sizes = np.zeros(
            (len(self.functions), max((len(code.symbols) for code in self.functions), default=0)), np.int64
        )
        shared = {}
        for code, row in zip(self.functions, step_sizes, strict=True):
            row[: len(code.symbols)] = [sizes[symbol.name] for symbol in code.symbols]
            tasks, work = evaluate(code.tasks, sizes), evaluate(code.work, sizes)
            grain = max(tasks // (threads * _TAKES_A_THREAD), _LEAST_WORK * tasks // max(work, 1), 1)
            grain = min(grain, max(_MOST_POINTS * tasks // max(evaluate(self._points[code], sizes), 1), 1))
            shared[code] = (address_of(row), tasks, grain if code.threaded else max(tasks, 1))
        steps = np.array(
            [
                (self.functions[code], address_of(operands), len(operands), *shared[code])
                for code, operands in zip(map(chosen.__getitem__, self.codes), self.operands, strict=True)
            ],
            STEP,
        )
        addresses = offsets | {name: address_of(array) for name, array in self.weights.items()}
        outputs = {name: graph.values[name] for name in graph.outputs}
        return Plan(
            steps,
            step_sizes,
            np.array([addresses.get(value, 0) for value in graph.values], np.int64),
            {name: concrete(value.layout.stored_shape(value.type.shape), sizes) for name, value in outputs.items()},
            arena_bytes,
            scratch_bytes,
            wants_help=threads > 1 and bool((steps["tasks"] > steps["grain"]).any()),
        )

    def run(
        self, values: Mapping[str, Any], sizes: Sizes, timeline: np.ndarray | None, into: Values | None = None
    ) -> Values:
        graph, places = self.graph, self.places
        key = tuple([sizes[name] for name in self._size_names])
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _REMEMBERED_SHAPES:
                self._plans.clear()
            plan = self._plans[key] = self._plan(sizes)
        outputs = {
            name: into[name] if into and name in into else self._memory[name].array(shape, graph.type(name).dtype)
            for name, shape in plan.output_shapes.items()
        }
        try:
            frame = self._idle_frames.pop()
        except IndexError:
            frame = Frame(self)
        try:
            if frame.plan is not plan:
                frame.adopt(plan)
            for name in graph.inputs:
                frame.values[places[name]] = address_of(values[name])
            for name, array in outputs.items():
                frame.values[places[name]] = address_of(array)
            frame.run.timeline = None if timeline is None else address_of(timeline)
            if failed := team(self.tools, self.threads).run(frame.run, plan.wants_help):
                raise InputError(f"{self.nodes[failed - 1].name}: {out_of_range(*frame.run.fault)}")
        finally:
            self._idle_frames.append(frame)
        return outputs
