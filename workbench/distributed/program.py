"""A distributed graph, running on ranks, as the caller sees it."""

import itertools
import math
import weakref
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench.analysis.machine import Gpu, Setting
from workbench.analysis.network.cluster import Cluster
from workbench.analysis.network.collectives import traffic_matrix
from workbench.analysis.network.records import Report, Timeline, Traffic
from workbench.backends.mpi.channel import Note
from workbench.backends.mpi.rank import thread_share
from workbench.backends.program import Arrays, Feed, Program, checked_threads, find_sizes, take_inputs
from workbench.backends.targets import TARGETS
from workbench.distributed.planning import looked_up
from workbench.distributed.ranks import Ranks, shared_ranks
from workbench.errors import InputError
from workbench.ir import Graph, Stored
from workbench.ir.arrays import as_bytes
from workbench.ops.random import seed_for_a_run
from workbench.saving.archive import dumps
from workbench.transforms.distribution import rank_graph
from workbench.transforms.distribution.plan import connected
from workbench.transforms.distribution.prediction import exchanges, peers_ready, predict
from workbench.transforms.distribution.ranks import seconds_by_node
from workbench.tuning.calibration import host_machine
from workbench.units import counted

_numbers = itertools.count()


def all_outputs(graph: Graph, inputs: Arrays, computed: Arrays) -> Arrays:
    """With those that are inputs or constants, which never go to the ranks."""

    def unchanged(name: str) -> np.ndarray:
        return (inputs[name] if name in inputs else graph.constants[name].array()).copy()

    return {name: computed[name] if name in computed else unchanged(name) for name in graph.outputs}


class MpiProgram(Program):
    """Each rank is sent its graph and its share of the weights once. A call sends only the inputs, to the first rank.

    It runs `on` a group of ranks, or on ranks that `launcher` starts. Each has `threads`, by default its share of the
    cores, and compiles for `backend`.
    """

    target = "mpi"

    def __init__(
        self,
        graph: Graph,
        setting: Setting,
        threads: int | None = None,
        *,
        on: Ranks | None = None,
        launcher: str | Sequence[str] | None = None,
        backend: str = "cpu",
        **unknown: object,
    ) -> None:
        if unknown:
            raise InputError(f"the target 'mpi' has no option {min(unknown)!r} (it has on, launcher and backend)")
        if backend not in TARGETS:
            raise InputError(f"there is no backend {backend!r} for a rank (there are {', '.join(TARGETS)})")
        threads = None if threads is None else checked_threads(threads)
        super().__init__(graph)
        if backend != "gpu" and isinstance(setting.machine, Gpu):
            setting = Setting.of(setting.sizes, host_machine())
        self._connected, self.grid = connected(graph, setting)
        self.count = math.prod(self.grid)
        if on is not None and (launcher or not isinstance(on, Ranks) or on.count < self.count):
            raise InputError(f"`on` must be a group of at least {self.count} Ranks, which has its own launcher")
        self.ranks = on or shared_ranks(self.count, launcher)
        self.setting, self.threads, self.backend = setting, threads, backend
        self._number = next(_numbers)
        self._parameters = {name: default.array() for name, default in graph.defaults.items()}  # as the ranks have them
        weakref.finalize(self, self.ranks.dropped.append, self._number)
        with self.ranks.lock:
            self._load()

    def _load(self) -> None:
        processes = self.ranks.start().processes[: self.count]
        if self._number in self.ranks.programs:
            return
        self.ranks.forget_dropped()
        parameters = {name: Stored(array) for name, array in self._parameters.items()}

        def note(rank: int) -> Note:
            own = dumps((rank_graph(self._connected, self.setting, self.grid, rank, parameters), self.setting))
            how = {"threads": self.threads or thread_share(processes, rank), "backend": self.backend}
            turn = sum(each["host"] == processes[rank]["host"] for each in processes[:rank])
            return Note({"do": "load", "program": self._number, "turn": turn, **how}, [np.frombuffer(own, np.uint8)])

        self.ranks.ask(self.count, note)
        self.ranks.programs.add(self._number)

    def _call(self, inputs: Arrays, *, timed: bool) -> list[Note]:
        sizes = find_sizes(self.graph, inputs)
        given = {name: as_bytes(array) for name, array in inputs.items() if name not in self._parameters}
        header = {"do": "run", "program": self._number, "sizes": sizes, "ranks": self.count, "timed": timed}
        header["seed"] = seed_for_a_run()  # ranks that hold the same value must draw the same numbers
        with self.ranks.lock:
            for name, held in self._parameters.items():
                if inputs[name] is not held and not np.array_equal(as_bytes(inputs[name]), as_bytes(held)):
                    self.ranks.programs.discard(self._number)
                    self._parameters[name] = inputs[name].copy()
            self._load()
            first = Note({**header, "inputs": list(given)}, list(given.values()))
            return self.ranks.ask(self.count, lambda rank: Note(header) if rank else first)

    def run(self, inputs: Arrays, timeline: np.ndarray | None = None, into: Arrays | None = None) -> Arrays:
        header, buffers = self._call(inputs, timed=timeline is not None)[0]
        if timeline is not None:
            timeline[:] = np.cumsum([0, *seconds_by_node(self.graph, header["seconds"])])
        computed = {
            name: data.view(self.graph.type(name).dtype).reshape(shape)
            for (name, shape), data in zip(header["shapes"].items(), buffers, strict=True)
        }
        return all_outputs(self.graph, inputs, computed)

    def measure(self, feed: Feed) -> Report:
        graph, inputs = self._connected, take_inputs(self.graph, feed)
        answers = [each.header for each in self._call(inputs, timed=True)]
        setting = Setting.of({**self.setting.sizes, **self.sizes_for(inputs)}, self.setting.machine)
        indices = looked_up(graph, inputs)
        expected = predict(graph, setting, Cluster(), indices)
        seconds = np.array([seconds_by_node(graph, each["seconds"]) for each in answers])
        ends = seconds.cumsum(axis=1)
        starts, ready = ends - seconds, ends - seconds
        sent = exchanges(graph, setting, Cluster(), indices)
        for place, (name, node) in enumerate(graph.nodes.items()):
            if name in sent:
                ready[:, place] = peers_ready(node, sent[name].pairs, starts[:, place]).clip(max=ends[:, place])
        matrix = np.array([each["sent"] for each in answers], np.int64)
        nodes = {name: sum(each["sent by node"][name] for each in answers) for name in sent}
        # Only the library sees the messages of its own collectives, so their estimates stand in.
        native = {name: each for name, each in sent.items() if not each.exact}
        matrix += traffic_matrix([each.pairs for each in native.values()], self.count)
        traffic = Traffic(matrix, nodes | {name: each.bytes for name, each in native.items()}, exact=not native)
        timeline = Timeline(tuple(graph.nodes), expected.timeline.communicates, starts, ready, ends)
        return replace(expected, timeline=timeline, traffic=traffic, measured=True)

    @property
    def source(self) -> str:
        """That of the first rank."""
        with self.ranks.lock:
            self._load()
            return self.ranks.ask(1, lambda _: Note({"do": "source", "program": self._number}))[0].header["source"]

    def __repr__(self) -> str:
        return f"{super().__repr__().removesuffix('>')}, on {counted(self.count, 'rank')}>"


def measure(program: Program, feed: Feed) -> Report:
    """Run once on the ranks: each one's time at each node, and the bytes that were counted at its MPI calls."""
    program = getattr(program, "program", program)  # a traced function's is wrapped
    if not isinstance(program, MpiProgram):
        raise InputError(f'expected what compile("mpi") gave, not {program!r}')
    return program.measure(feed)
