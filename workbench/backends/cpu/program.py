"""A graph compiled for the CPU: a table of kernels over one planned arena, run by one native call."""

import ctypes
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import psutil

from workbench.analysis.cost import stored_bytes
from workbench.analysis.liveness import lifetimes
from workbench.analysis.machine import Setting
from workbench.analysis.planner import schedule_for
from workbench.backends.code import comment
from workbench.backends.cpu.emitter import NAME, KernelCode, emit
from workbench.backends.cpu.runtime import STEP, Run, address_of, allocate, team
from workbench.backends.cpu.toolchain import available_cores, packaged_source, toolchain
from workbench.backends.cpu.weights import place_weights
from workbench.backends.memory import aligned, plan_arena
from workbench.backends.program import Arrays, Program, find_sizes
from workbench.errors import CompileError, InputError
from workbench.ir import Graph, Node, Sizes
from workbench.ir.evaluate import out_of_range
from workbench.ir.integers import evaluate
from workbench.ir.types import concrete
from workbench.units import format_bytes

MOST_THREADS = 1024
_REMEMBERED_SHAPES = 256
_TAKES_A_THREAD = 16  # a thread takes its share of a step in this many pieces, so that others can help with the rest
_LEAST_WORK = 1 << 13  # operations in a piece; less is not worth handing to another core


def _unit(codes: dict[str, KernelCode], headings: dict[str, str] | None = None) -> str:
    """A C file that defines each of these functions."""
    helpers = dict.fromkeys(helper for code in codes.values() for helper in code.helpers)
    functions = ((headings or {}).get(name, "") + code.text.replace(NAME, name) for name, code in codes.items())
    return "\n\n".join([packaged_source("prelude.h").rstrip(), *helpers, *functions]) + "\n"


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

    def __init__(self, program: "CpuProgram") -> None:
        self.threads, self.in_arena = program.threads, program.in_arena
        self.plan: Plan | None = None
        self.memory = allocate(0)
        self.values = np.zeros(len(program.places), np.int64)
        row = aligned(8 * len(program.graph.nodes)) // 8
        self.counters = allocate(8 * row * (program.threads + 1))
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


class CpuProgram(Program):
    target = "cpu"

    def __init__(self, graph: Graph, setting: Setting, threads: int | None = None) -> None:
        super().__init__(graph)
        self.threads = available_cores() if threads is None else threads
        if not isinstance(self.threads, int | np.integer) or not 1 <= self.threads <= MOST_THREADS:
            raise InputError(f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}")
        self.tools, self.setting = toolchain(), setting
        self.nodes = list(graph.nodes.values())
        self.codes = [self._code(node) for node in self.nodes]
        self.functions = self._compile(dict.fromkeys(self.codes))
        self.weights = place_weights(graph)
        self.lifetimes = lifetimes(graph)
        self.places = {value: place for place, value in enumerate(graph.values)}
        self.in_arena = np.array(
            [value in self.lifetimes and value not in graph.outputs for value in graph.values], bool
        )
        self.operands = [
            np.array([self.places[v] for v in node.inputs + node.outputs], np.int64) for node in self.nodes
        ]
        self._plans: dict[tuple[tuple[int, ...], ...], Plan] = {}
        self._idle_frames: list[Frame] = []
        team(self.tools, self.threads)

    def _code(self, node: Node) -> KernelCode:
        layouts = self.graph.layouts(node)
        try:
            return emit(node.kernel, layouts, schedule_for(node.kernel, layouts, self.setting), self.tools.vector_bytes)
        except CompileError as error:
            raise CompileError(f"{node.name}: {error}") from None

    def _compile(self, codes: Iterable[KernelCode]) -> dict[KernelCode, int]:
        keys = {code: self.tools.key(_unit({NAME: code})) for code in codes}
        by_key = {key: code for code, key in keys.items()}
        libraries = self.tools.libraries(
            {key: len(code.text) for key, code in by_key.items()},
            lambda batch: _unit({f"kernel_{key}": by_key[key] for key in batch}),
        )
        return {
            code: ctypes.cast(libraries[key][f"kernel_{key}"], ctypes.c_void_p).value or 0 for code, key in keys.items()
        }

    @cached_property
    def source(self) -> str:
        users: dict[KernelCode, list[Node]] = {}
        for node, code in zip(self.nodes, self.codes, strict=True):
            users.setdefault(code, []).append(node)
        names = {f"kernel_{number}": code for number, code in enumerate(users)}
        return _unit(names, {name: self._heading(users[code]) for name, code in names.items()})

    def _heading(self, nodes: list[Node]) -> str:
        first = nodes[0]
        operands = zip(first.kernel.inputs + first.kernel.outputs, first.inputs + first.outputs, strict=True)
        lines = [f"{first.label}: {first.name}", *(f"  from {origin.op} {origin.name}" for origin in first.origins)]
        lines += [f"  {buffer.name} is {value}: {buffer.type}" for buffer, value in operands]
        lines += [f"  also runs {node.name}" for node in nodes[1:]]
        return "".join(f"{comment(line)}\n" for line in lines)

    def _plan(self, sizes: Sizes) -> Plan:
        graph, threads = self.graph, self.threads
        bytes_of = {value: evaluate(stored_bytes(value), sizes) for value in {graph.values[v] for v in self.lifetimes}}
        needed = {value: bytes_of[graph.values[value]] for value in self.lifetimes}
        offsets, arena_bytes = plan_arena({v: n for v, n in needed.items() if v not in graph.outputs}, self.lifetimes)
        scratch_bytes = max((evaluate(code.scratch_bytes, sizes) for code in self.functions), default=0)
        in_all = arena_bytes + scratch_bytes * threads + sum(needed.get(name, 0) for name in graph.outputs)
        if in_all > (memory := psutil.virtual_memory().total):
            raise InputError(f"these inputs need {format_bytes(in_all)} of memory, and there is {format_bytes(memory)}")

        step_sizes = np.zeros(
            (len(self.functions), max((len(code.symbols) for code in self.functions), default=0)), np.int64
        )
        shared = {}
        for code, row in zip(self.functions, step_sizes, strict=True):
            row[: len(code.symbols)] = [sizes[symbol.name] for symbol in code.symbols]
            tasks, work = evaluate(code.tasks, sizes), evaluate(code.work, sizes)
            grain = max(tasks // (threads * _TAKES_A_THREAD), _LEAST_WORK * tasks // max(work, 1), 1)
            shared[code] = (address_of(row), tasks, grain if code.threaded else max(tasks, 1))
        steps = np.array(
            [
                (self.functions[code], address_of(operands), len(operands), *shared[code])
                for code, operands in zip(self.codes, self.operands, strict=True)
            ],
            STEP,
        )
        addresses = offsets | {name: address_of(array) for name, array in self.weights.items()}
        return Plan(
            steps,
            step_sizes,
            np.array([addresses.get(value, 0) for value in graph.values], np.int64),
            {name: concrete(graph.type(name).shape, sizes) for name in graph.outputs if name in self.lifetimes},
            arena_bytes,
            scratch_bytes,
            wants_help=threads > 1 and bool((steps["tasks"] > steps["grain"]).any()),
        )

    def run(self, inputs: Arrays, timeline: np.ndarray | None = None) -> Arrays:
        graph = self.graph
        shapes = tuple(array.shape for array in inputs.values())
        if (plan := self._plans.get(shapes)) is None:
            if len(self._plans) >= _REMEMBERED_SHAPES:
                self._plans.clear()
            plan = self._plans[shapes] = self._plan(find_sizes(graph, inputs))
        arrays = inputs | {name: np.empty(shape, graph.type(name).dtype) for name, shape in plan.output_shapes.items()}
        try:
            frame = self._idle_frames.pop()
        except IndexError:
            frame = Frame(self)
        try:
            if frame.plan is not plan:
                frame.adopt(plan)
            for name, array in arrays.items():
                frame.values[self.places[name]] = address_of(array)
            frame.run.timeline = None if timeline is None else address_of(timeline)
            if failed := team(self.tools, self.threads).run(frame.run, plan.wants_help):
                raise InputError(f"{self.nodes[failed - 1].name}: {out_of_range(*frame.run.fault)}")
        finally:
            self._idle_frames.append(frame)
        return {
            name: arrays[name] if name in plan.output_shapes else self.passed_through(name, inputs)
            for name in graph.outputs
        }
