"""What one rank runs: its own graph, compiled like any other, with the communication between the segments."""

import os
import socket
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.analysis.machine import Setting
from workbench.backends.gpu import device
from workbench.backends.mpi.communicating import Connected, Session
from workbench.backends.mpi.wire import Wire
from workbench.backends.program import Arrays
from workbench.backends.targets import TARGETS
from workbench.ir import Graph, GraphBuilder, Sizes
from workbench.ir.types import concrete
from workbench.ops.communication import OnRank
from workbench.ops.random import seeded
from workbench.transforms.distribution.overlap import ARRIVAL
from workbench.transforms.distribution.ranks import tuned


def this_process() -> dict[str, Any]:
    return {"host": socket.gethostname(), "pid": os.getpid(), "cores": sorted(os.sched_getaffinity(0))}


def thread_share(processes: Sequence[dict[str, Any]], rank: int) -> int:
    """A rank's cores, divided among the ranks that may run on the same ones."""
    seats = [(each["host"], each["cores"]) for each in processes]
    return max(1, len(processes[rank]["cores"]) // seats.count(seats[rank]))


def take_a_gpu(turn: int) -> None:
    """The ranks of one machine take its GPUs in turn."""
    cuda = device.current_device().cupy.cuda
    cuda.Device(turn % cuda.runtime.getDeviceCount()).use()


class RankProgram:
    """`graph` comes from `rank_graph`."""

    def __init__(self, graph: Graph, setting: Setting, wire: Wire, threads: int = 1, backend: str = "cpu") -> None:
        machine = device.current_device().machine if backend == "gpu" else setting.machine.on_cores(threads)
        setting = Setting.of(setting.sizes, machine)
        builder = GraphBuilder(tuned(graph, setting, backend))
        self.session = Session(wire)
        for node in list(builder.nodes.values()):
            if isinstance(node.op, OnRank):
                name = node.name.removesuffix(ARRIVAL)
                builder.update(node, op=Connected(**vars(node.op), node=name, session=self.session))
        self.graph, self.wire = builder.finish(), wire
        self.program = TARGETS[backend](self.graph, setting, threads)

    def run(self, sizes: Sizes, inputs: Arrays, seed: int, timeline: np.ndarray | None = None) -> Arrays:
        """Only the first rank has `inputs`, and only its outputs hold anything. All have the same `seed`."""
        self.wire.sent[:] = 0
        types = {name: self.graph.type(name) for name in self.graph.inputs}
        arrays = {
            name: inputs[name] if name in inputs else np.empty(concrete(found.shape, sizes), found.dtype)
            for name, found in types.items()
        }
        with seeded(seed):
            return self.program.run(arrays, timeline)
