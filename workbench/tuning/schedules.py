"""A measured search over schedules or mappings, on each kernel cut out of the graph with its real inputs."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from numbers import Real

import numpy as np

from workbench.analysis.gpu.planner import candidates, mapping_for
from workbench.analysis.machine import Gpu, Setting
from workbench.analysis.planner import Planner, schedule_cycles, schedule_for
from workbench.backends import cache
from workbench.backends.cpu.toolchain import toolchain
from workbench.backends.profile import profile
from workbench.backends.program import Feed, Program
from workbench.errors import InputError
from workbench.ir import Graph, Kernel, Layout, Nest, Node, Schedule, Teams, Tiles
from workbench.transforms import Draft, MapThreads, Repeated, SetSchedule
from workbench.tuning.cutout import cut_out

_LEAST_GAIN = 0.03  # below this, a difference between two measurements is noise
_LEAST_SHARE = 0.01  # of the whole run, for a kernel to be worth tuning
_MAPPINGS_TRIED = 16
_TRIAL_SECONDS = 0.04
_PLAUSIBLE = 3.0  # other vector axes are tried unless they are predicted to be this many times slower

type Compile = Callable[[Graph], Program]


def _with_block(schedule: Schedule, rows: Callable[[Nest], int], vectors: Callable[[Nest], int]) -> Schedule:
    """Another register block in each product, with tiles that still hold whole ones."""
    nests = tuple(
        replace(nest, rows=max(rows(nest), 2), vectors=max(vectors(nest), 1)) if nest.row and nest.vectors > 1 else nest
        for nest in schedule.nests
    )
    heights = {nest.row: nest.rows for nest in nests}
    loops = (replace(loop, tile=loop.tile + -loop.tile % heights.get(loop.name, 1)) for loop in schedule.loops)
    return replace(schedule, loops=tuple(loops), nests=nests)


def neighbours(
    kernel: Kernel, layouts: tuple[Layout, ...], schedule: Schedule, setting: Setting
) -> dict[str, Schedule]:
    """The schedules that are one move away, by the name of the move. Some may not be legal."""
    plans = [replace(p, alternative=schedule.alternative) for p in Planner(kernel, layouts, setting).candidates()]
    cycles = [schedule_cycles(kernel, layouts, plan, setting) for plan in plans]
    moves = {f"plan {n}": plan for n, plan in enumerate(plans) if cycles[n] <= _PLAUSIBLE * min(cycles)}
    for place, loop in enumerate(loops := schedule.loops):
        for name, tile in (("double", 2 * loop.tile), ("halve", loop.tile // 2)):
            moves[f"{name} {loop.name}"] = replace(
                schedule, loops=(*loops[:place], replace(loop, tile=tile), *loops[place + 1 :])
            )
    moves["swap"] = replace(schedule, loops=(*loops[:-2], *loops[:-3:-1]), band=1, prefetch=None)
    moves["double band"], moves["halve band"] = (
        replace(schedule, band=n) for n in (2 * schedule.band, schedule.band // 2)
    )
    moves["no prefetch"] = replace(schedule, prefetch=None)
    moves["reading ahead"] = replace(schedule, read_ahead=not schedule.read_ahead and len(schedule.nests) > 1)
    moves["threads"] = replace(schedule, threaded=not schedule.threaded)
    moves["shorter"] = _with_block(schedule, lambda nest: nest.rows - 1, lambda nest: nest.vectors)
    moves["taller"] = _with_block(schedule, lambda nest: nest.rows + 1, lambda nest: nest.vectors)
    moves["narrower"] = _with_block(schedule, lambda nest: 2 * nest.rows, lambda nest: nest.vectors // 2)
    return {name: moved for name, moved in moves.items() if moved != schedule}


def seconds_of(programs: Sequence[Program], names: set[str], feed: Feed, setting: Setting, runs: int) -> list[float]:
    """The time of the named kernels in each program. The programs take turns."""
    measured = profile(programs, feed, setting, runs)
    return [sum(each.seconds for each in result.kernels if each.name in names) for result in measured]


class Climb[Way]:
    """The search for all the nodes that share one kernel. Run together, they stream their weights as in the model."""

    def __init__(self, graph: Graph, nodes: list[Node], setting: Setting, compile_: Compile) -> None:
        self.graph, self.nodes, self.setting, self.compile = graph, nodes, setting, compile_
        self.kernel, self.layouts = replace(nodes[0].kernel, schedule=None, mapping=None), graph.layouts(nodes[0])
        self.best, hardware = self.start()
        operands = [buffer.type for buffer in self.kernel.inputs + self.kernel.outputs]
        sizes = sorted((symbol.name, setting.sizes[symbol.name]) for symbol in self.kernel.symbols)
        self.key = cache.digest(hardware, f"tuned {self.kernel} {operands} {self.layouts} {self.best} {sizes}")
        found = cache.find(self.key)
        self.moves, self.settled = json.loads(found.read_text() if found else "[[], false]")
        for move in self.moves:
            self.best = self.neighbours().get(move, self.best)

    def start(self) -> tuple[Way, str]:
        """How the kernel runs now, and a text that tells this hardware from other."""
        raise NotImplementedError

    def neighbours(self) -> dict[str, Way]:
        raise NotImplementedError

    def step(self, way: Way) -> Repeated:
        raise NotImplementedError

    def result(self) -> Repeated:
        return self.step(self.best)

    def trials(self, feed: Feed, seconds: float) -> Iterator[None]:
        """Take each move that measures faster twice, until none does. It pauses before each trial."""
        if self.settled:
            return
        part, inputs, _ = cut_out(self.graph, self.nodes, feed, self.compile)
        names, runs = {node.name for node in self.nodes}, int(np.clip(_TRIAL_SECONDS / max(seconds, 1e-9), 3, 200))
        start = self.step(self.best)
        best = self.compile(start.apply(part, self.setting) if start.applies(Draft(part, self.setting)) else part)
        seen = {self.best}
        while untried := [(move, way) for move, way in self.neighbours().items() if way not in seen]:
            yield
            move, way = untried[0]
            seen.add(way)
            if self.step(way).applies(Draft(part, self.setting)):
                rival = self.compile(self.step(way).apply(part, self.setting))
                timings = (seconds_of([best, rival], names, inputs, self.setting, runs) for _ in range(2))
                if all(new < (1 - _LEAST_GAIN) * old for old, new in timings):
                    best, self.best, self.moves = rival, way, [*self.moves, move]
                    self.remember()
        self.settled = True
        self.remember()

    def remember(self) -> None:
        cache.publish([self.key], json.dumps([self.moves, self.settled]).encode(), ".json")


class ScheduleClimb(Climb[Schedule]):
    def start(self) -> tuple[Schedule, str]:
        self.first = schedule_for(self.nodes[0].kernel, self.layouts, self.setting)
        hardware = toolchain().key(str(self.setting.machine.cores))
        return replace(self.first, in_place=None), hardware  # a cutout's operands are its caller's

    def neighbours(self) -> dict[str, Schedule]:
        return neighbours(self.kernel, self.layouts, self.best, self.setting)

    def step(self, way: Schedule) -> Repeated:
        return Repeated(tuple(SetSchedule(node.name, way) for node in self.nodes))

    def result(self) -> Repeated:
        return self.step(replace(self.best, in_place=self.first.in_place))


class MappingClimb(Climb[Teams | Tiles]):
    def start(self) -> tuple[Teams | Tiles, str]:
        return mapping_for(self.nodes[0].kernel, self.layouts, self.setting), repr(self.setting.machine)

    def neighbours(self) -> dict[str, Teams | Tiles]:
        return {repr(each): each for each in candidates(self.kernel, self.layouts, self.setting)[:_MAPPINGS_TRIED]}

    def step(self, way: Teams | Tiles) -> Repeated:
        return Repeated(tuple(MapThreads(node.name, way) for node in self.nodes))


def tune_schedules(graph: Graph, setting: Setting, feed: Feed, seconds: float, compile_: Compile) -> list[Repeated]:
    """A step for each kernel that a faster schedule was found for. The kernels share the time by what they take."""
    from tqdm.auto import tqdm

    if not isinstance(seconds, Real) or not 0 < seconds < float("inf"):
        raise InputError(f"seconds must be a positive number, not {seconds!r}")
    start = time.monotonic()
    (whole,) = profile([compile_(graph)], feed, setting)
    setting, taken = whole.cost.setting, {each.name: each.seconds for each in whole.kernels}
    groups: dict[object, list[Node]] = {}
    for node in graph.nodes.values():
        if not node.kernel.is_opaque:
            groups.setdefault((node.kernel, graph.layouts(node)), []).append(node)
    shares = [(sum(taken[node.name] for node in nodes), nodes) for nodes in groups.values()]
    shares = sorted(
        (each for each in shares if each[0] >= _LEAST_SHARE * sum(taken.values())), key=lambda each: -each[0]
    )
    steps = []
    with tqdm(total=seconds, desc="Tuning", bar_format="{desc} {bar} {n:.0f} of {total:.0f} s", leave=False) as bar:
        for place, (share, nodes) in enumerate(shares):
            left = start + seconds - time.monotonic()
            deadline = time.monotonic() + left * share / sum(later for later, _ in shares[place:])
            climb = (MappingClimb if isinstance(setting.machine, Gpu) else ScheduleClimb)(
                graph, nodes, setting, compile_
            )
            for _ in climb.trials(feed, share) if left > 0 else ():
                bar.update(min(time.monotonic() - start, seconds) - bar.n)
                if time.monotonic() > deadline:
                    break
            if climb.moves:
                steps.append(climb.result())
    return steps
