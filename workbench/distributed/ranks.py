"""A group of ranks that stays up between calls, and comes back after a failure."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakValueDictionary

from workbench.analysis.network.cluster import Cluster, Link
from workbench.backends.mpi.channel import Note, RankError
from workbench.backends.mpi.launch import Job, as_launcher
from workbench.errors import InputError
from workbench.ir.placement import as_grid
from workbench.units import counted

_MOST_ON_ONE_MACHINE = 4 * max(os.cpu_count() or 1, 8)


def _addressed(count: int, note_for: Callable[[int], Note]) -> Iterator[Note]:
    for rank in reversed(range(count)):
        header, buffers = note_for(rank)
        yield Note({**header, "to": rank}, buffers)


def _greet(job: Job, count: int) -> list[dict[str, Any]]:
    return [each.header for each in job.ask(_addressed(count, lambda _: Note({"do": "greet"})), at_start=True)]


class Ranks:
    """`count` processes, which start on first use. A program that needs fewer runs on the first of them.

    `launcher` is the command before `-n count python ...`, such as `"mpiexec -f hosts"` or `"srun"`. It must put the
    first rank on this machine. Without one, all ranks run here. They end with `close`, or with this object.
    A start that takes more than `start_timeout` seconds is given up; in a cluster's queue it may need more.
    """

    def __init__(self, count: int, launcher: str | Sequence[str] | None = None, start_timeout: float = 120) -> None:
        self.count, self.launcher = math.prod(as_grid(count)), as_launcher(launcher)
        if not self.launcher and self.count > _MOST_ON_ONE_MACHINE:
            raise InputError(
                f"at most {_MOST_ON_ONE_MACHINE} ranks run on this machine, not {self.count}; "
                "name a launcher for a cluster, or use workbench.distributed.predict, which needs no ranks"
            )
        if not (isinstance(start_timeout, int | float) and start_timeout > 0):
            raise InputError(f"start_timeout must be a positive number of seconds, not {start_timeout!r}")
        self.start_timeout = start_timeout
        self.lock = threading.RLock()
        self.processes: list[dict[str, Any]] = []  # each rank's "host", "pid" and "cores"
        self.programs: set[int] = set()  # those that the ranks hold
        self.dropped: list[int] = []  # those that they can forget
        self._job: Job | None = None

    def start(self) -> Ranks:
        with self.lock:
            if self._job is None or not self._job.running:
                self.programs.clear()
                self._job = Job("workbench.distributed.worker", self.count, self.launcher, self.start_timeout)
                if (found := _greet(self._job, 1)[0]["ranks"]) != self.count:
                    self.close()
                    raise RankError(f"the launcher started a world of {found}, not {self.count}: is it mpi4py's MPI?")
                self.processes = _greet(self._job, self.count)
        return self

    def ask(self, count: int, note_for: Callable[[int], Note]) -> list[Note]:
        """One request to each of the first `count` ranks, and their answers."""
        with self.lock:
            job = self.start()._job
            assert job is not None
            return job.ask(_addressed(count, note_for))

    def forget_dropped(self) -> None:
        dropped = [self.dropped.pop() for _ in range(len(self.dropped))]
        if self.programs.intersection(dropped):
            self.programs.difference_update(dropped)
            self.ask(self.count, lambda _: Note({"do": "forget", "programs": dropped}))

    def calibrate(self) -> Cluster:
        """These ranks as a cluster, with links measured by ping-pong from the first rank."""
        if self.count < 2:
            raise InputError("a ping-pong needs at least 2 ranks")
        hosts = [each["host"] for each in self.start().processes]
        peers = {"inside" if host == hosts[0] else "between": rank for rank, host in enumerate(hosts) if rank}
        links: dict[str, Any] = {}
        for kind, peer in peers.items():
            note = Note({"do": "ping", "peer": peer})
            links[kind] = Link(**self.ask(peer + 1, lambda _, note=note: note)[0].header)  # type: ignore[misc]
        if len(set(hosts)) == 1:
            return Cluster(**links)
        return Cluster((len(set(hosts)), 1), max(map(hosts.count, hosts)), "switch", **links)

    def close(self) -> None:
        if self._job is not None:
            self._job.end()

    def __enter__(self) -> Ranks:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{counted(self.count, 'rank')}, {'running' if self._job and self._job.running else 'not running'}>"


_shared: WeakValueDictionary[tuple[int, tuple[str, ...]], Ranks] = WeakValueDictionary()
os.register_at_fork(after_in_child=_shared.clear)


def shared_ranks(count: int, launcher: str | Sequence[str] | None) -> Ranks:
    """Programs share their ranks, which end with the last of them."""
    return _shared.setdefault((count, as_launcher(launcher)), Ranks(count, launcher))
