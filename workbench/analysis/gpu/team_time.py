"""The time of a kernel as teams: bound by what the multiprocessors can issue, or by how long one block takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from workbench.analysis.addressing import in_memory_order
from workbench.analysis.gpu.access import first_step, independent_axes, is_one_scan
from workbench.analysis.gpu.resources import TEAM_THREADS, block_local_bytes
from workbench.analysis.machine import Gpu
from workbench.ir import Axis, Kernel, Layout, Scalar, Sizes, Stage, Teams
from workbench.ir.integers import evaluate, product
from workbench.ir.primitives import PRIMITIVES

# In cycles.
_MEMORY_LATENCY, _BARRIER, _SHUFFLE = 600, 60, 30
_LOADS_IN_FLIGHT = 4


def instructions(nodes: Sequence[Scalar]) -> float:
    return sum(min(3 * PRIMITIVES[node.op].cycles, 30) if node.op in PRIMITIVES else 1 for node in nodes if node.args)


@dataclass(frozen=True)
class Sweep:
    """One loop of a point that a team can share: of `items`, each with so many `repeats` and instructions.

    `steps` gives, for each access, its element's bytes and how far it moves along the items and along the points.
    """

    items: int
    repeats: int
    instruction_count: float
    combines: bool
    steps: tuple[tuple[int, int | None, int | None], ...]


class TeamTimer:
    def __init__(
        self, kernel: Kernel, layouts: tuple[Layout, ...], stages: Sequence[Stage], sizes: Sizes, machine: Gpu
    ) -> None:
        self.kernel, self.sizes, self.machine = kernel, sizes, machine
        order = in_memory_order(kernel, layouts)
        self.points, self.fastest = self.count(order), self.last_real(order)
        self.stages = list(zip(stages, kernel.stages, strict=True))
        self.sweeps = [sweep for pair in self.stages for sweep in self.sweeps_of(*pair)]

    def count(self, axes: Sequence[Axis]) -> int:
        return evaluate(product(axis.extent for axis in axes), self.sizes)

    def last_real(self, axes: Sequence[Axis]) -> Axis | None:
        return next((axis for axis in reversed(axes) if self.count([axis]) > 1), None)

    def step(self, load: Scalar, axis: Axis | None) -> int | None:
        if load.data in self.kernel.locals:
            return 1
        found = first_step(load, axis) if axis else 0
        return None if found is None or getattr(found, "axes", None) else abs(evaluate(found, self.sizes))

    def sweep(self, axes: Sequence[Axis], repeats: int, nodes: Sequence[Scalar], *, combines: bool) -> Sweep:
        along = self.last_real(axes)
        accesses = (node for node in nodes if node.op == "load")
        steps = tuple((n.dtype.itemsize, self.step(n, along), self.step(n, self.fastest)) for n in accesses)
        return Sweep(self.count(axes), repeats, instructions(nodes), combines, steps)

    def sweeps_of(self, stage: Stage, original: Stage) -> list[Sweep]:
        if is_one_scan(original):
            accesses = [*stage.body, *(s.buffer.load(s.index) for s in stage.stores)]
            return [self.sweep(stage.axes, 2 * _LOADS_IN_FLIGHT, accesses, combines=True)]
        free = independent_axes(original)
        ordered = self.count([axis for axis in stage.axes if axis not in free])
        nests: dict[tuple[Axis, ...], list[Scalar]] = {(): [s.buffer.load(s.index) for s in stage.stores]}
        for node, around in stage.scopes:
            nests.setdefault(around, []).append(node)
        shared = {node.bound_axes for node in stage.reductions if node.axes.isdisjoint(stage.axes)}
        sweeps = []
        for around, nodes in nests.items():
            if own := next((axes for axes in shared if around[: len(axes)] == axes), None):
                sweeps.append(self.sweep(own, self.count(around[len(own) :]), nodes, combines=True))
            else:
                sweeps.append(self.sweep(free, ordered * self.count(around), nodes, combines=False))
        return sweeps

    def phase_seconds(self, stage: Stage, original: Stage, teams: Teams) -> float:
        """Of a stage that has a launch to itself, in which each thread runs its reductions alone."""
        machine, free = self.machine, independent_axes(original, atomics=True)
        items, ordered = self.points * self.count(free), self.count([a for a in stage.axes if a not in free])
        repeats = ordered * max((self.count(around) for _, around in stage.scopes), default=1)
        turns = math.ceil(items / (teams.size * teams.blocks)) * repeats
        moved = items * repeats * sum(each.dtype.itemsize for each in [*stage.loads, *(s.value for s in stage.stores)])
        waits = turns / min(repeats or 1, _LOADS_IN_FLIGHT)
        alone = 2 * turns * instructions(stage.body) + (waits + 1) * _MEMORY_LATENCY
        return machine.kernel_seconds + max(alone / machine.clock, 2 * moved / machine.memory_bytes_per_second)

    def seconds(self, teams: Teams) -> float:
        if teams.blocks > 1:
            return sum(self.phase_seconds(*pair, teams) for pair in self.stages)
        machine, kernel = self.machine, self.kernel
        along_points = teams.vector if teams.across and kernel.is_map else 1
        threads = math.ceil(self.points / along_points / teams.turns / teams.points) * teams.threads
        issued = alone = 0.0
        for sweep in self.sweeps:
            vector = along_points if teams.across and kernel.is_map else teams.vector if sweep.items > 1 else 1
            turns = math.ceil(sweep.items / teams.size / (vector // along_points)) * sweep.repeats * teams.turns
            lines = 0.0  # that one warp's accesses touch in a turn
            for size, by_item, by_point in sweep.steps:
                near, far = (by_point, by_item) if teams.across or teams.size == 1 else (by_item, by_point)
                together = min(teams.points if teams.across or teams.size == 1 else teams.size, 32)
                packed = (by_point if along_points > 1 else by_item) in (0, 1)
                spread = min(together, max(1, (128 if near is None else near) * size * vector * together / 128))
                lines += spread * (1 if far == 0 else 32 / together) * (1 if packed else vector)
            work = turns * sweep.instruction_count * vector
            combining = sweep.combines * math.log2(teams.size) * along_points
            issued += max((work + 2 * combining + 10) / 4, turns * lines)
            waits = math.ceil(turns / _LOADS_IN_FLIGHT) * _MEMORY_LATENCY * (0.5 if sweep.steps else 0)
            alone += 2 * work + waits + _SHUFFLE * combining + 2 * _BARRIER * (teams.size > 32)
        needed = evaluate(block_local_bytes(kernel, teams), self.sizes)
        resident = max(min(TEAM_THREADS // teams.threads, machine.block_memory_bytes // max(needed, 1), 32), 1)
        each = math.ceil(threads / teams.threads / machine.cores)
        rounds = math.ceil(each / resident)
        cycles = math.hypot(each * teams.threads / 32 * issued, rounds * alone)
        cycles += alone / 2 * (rounds > 1)  # the last blocks leave the rest of the GPU idle
        return cycles * (4 if needed > machine.block_memory_bytes else 1) / machine.clock
