"""A rank's process: `python -m workbench.distributed.worker SOCKET`, under an MPI launcher."""

import select
import signal
import socket
import statistics
import sys
import threading
import time
from functools import partial
from typing import Any

import numpy as np

from workbench.backends.mpi.channel import RUNNING, Note, fill_from, read_note, write_fault, write_note
from workbench.backends.mpi.rank import RankProgram, take_a_gpu, this_process
from workbench.backends.mpi.wire import Wire
from workbench.errors import WorkbenchError
from workbench.ir.arrays import as_bytes
from workbench.ir.types import concrete
from workbench.saving.archive import loads

_PING_BYTES, _PINGS = 1 << 19, 31
_SHORTEST_NAP, _LONGEST_NAP = 2e-5, 0.01
_REPORT_SECONDS = 3  # for a fault to reach the caller, who then ends the job


class Worker:
    """Each public method answers the note that names it."""

    def __init__(self, world: Any) -> None:
        self.wire = Wire(world)
        self.programs: dict[int, RankProgram] = {}

    def greet(self, note: Note) -> Note:
        return Note({"ranks": self.wire.world.size, **this_process()})

    def load(self, note: Note) -> Note:
        header, (saved,) = note
        graph, setting = loads(saved.tobytes())
        if header["backend"] == "gpu":
            take_a_gpu(header["turn"])
        self.programs[header["program"]] = RankProgram(graph, setting, self.wire, header["threads"], header["backend"])
        return Note({})

    def forget(self, note: Note) -> Note:
        self.programs = {
            number: each for number, each in self.programs.items() if number not in note.header["programs"]
        }
        return Note({})

    def source(self, note: Note) -> Note:
        return Note({"source": self.programs[note.header["program"]].program.source})

    def run(self, note: Note) -> Note:
        header, buffers = note
        program, sizes = self.programs[header["program"]], header["sizes"]
        graph, answer = program.graph, dict[str, Any]()
        inputs = {
            name: data.view(graph.type(name).dtype).reshape(concrete(graph.type(name).shape, sizes))
            for name, data in zip(header.get("inputs", ()), buffers, strict=True)
        }
        if header["timed"]:
            self.wire.barrier(np.arange(header["ranks"]))
            outputs = program.run(sizes, inputs, header["seed"], timeline := np.zeros(len(graph.nodes) + 1))
            answer["seconds"] = dict(zip(graph.nodes, np.diff(timeline).tolist(), strict=True))
            answer["sent"] = self.wire.sent[: header["ranks"]].tolist()
            answer["sent by node"] = program.session.sent_by_node
        else:
            outputs = program.run(sizes, inputs, header["seed"])
        if self.wire.rank:
            return Note(answer)
        shapes = {name: array.shape for name, array in outputs.items()}
        return Note({**answer, "shapes": shapes}, list(map(as_bytes, outputs.values())))

    def ping(self, note: Note) -> Note:
        rank, peer = self.wire.rank, note.header["peer"]

        def one_way(size: int) -> float:
            parcels, times = [(peer - rank, np.zeros(size, np.uint8))], []
            for _ in range(_PINGS):
                start = time.perf_counter()
                for sending in (rank == 0, rank != 0):
                    self.wire.start(parcels if sending else (), () if sending else parcels)()
                times.append(time.perf_counter() - start)
            return statistics.median(times) / 2

        if rank not in (0, peer):
            return Note({})
        small, large = one_way(1), one_way(_PING_BYTES)
        return Note({"latency": small, "bandwidth": _PING_BYTES / max(large - small, large / 10)})

    def answer(self, note: Note) -> Note:
        return getattr(self, note.header["do"])(note)


def _await_note(control: Any, source: int) -> Note:
    """A blocking receive would spin. This naps for a small part of the time that it has waited so far."""
    start = time.perf_counter()
    # A probe that fails drives the library's progress, and so lets the second one succeed.
    while not (control.Iprobe(source) or control.Iprobe(source)):
        time.sleep(min(max((time.perf_counter() - start) / 50, _SHORTEST_NAP), _LONGEST_NAP))
    return read_note(partial(control.Recv, source=source))


def _abort_when_closed(connection: socket.socket, world: Any) -> None:
    closing = select.poll()
    closing.register(connection, select.POLLHUP)
    closing.poll()
    world.Abort(0)


def _lead(worker: Worker, control: Any, address: str) -> None:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(address)
    except OSError as error:
        raise WorkbenchError(f"the first rank must run on the caller's machine ({error.strerror})") from None
    threading.Thread(target=_abort_when_closed, args=(connection, worker.wire.world), daemon=True).start()
    while True:
        others = []
        while rank := (note := read_note(partial(fill_from, connection))).header["to"]:
            write_note(note, partial(control.Send, dest=rank))
            others.append(rank)
        write_note(worker.answer(note), connection.sendall)
        for rank in sorted(others):
            write_note(_await_note(control, rank), connection.sendall)


def main(address: str) -> None:
    print(RUNNING, file=sys.stderr, flush=True)
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a launcher sends it when another rank has died; it is no fault
    try:
        worker, control = Worker(world), world.Dup()
        if world.rank == 0:
            _lead(worker, control, address)
        while True:
            write_note(worker.answer(_await_note(control, 0)), partial(control.Send, dest=0))
    except ConnectionError:
        pass
    except Exception as error:
        write_fault(world.rank, error)
        time.sleep(_REPORT_SECONDS)
    world.Abort(1)


if __name__ == "__main__":
    main(sys.argv[1])
