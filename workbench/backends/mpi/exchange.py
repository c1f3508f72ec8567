"""Fetching the remote rows of an index map.

CuPy's rows are packed on the GPU, and only those that travel pass through the host, so any MPI library will do.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.analysis.network.partition import Array, IndexMap, library_of, on_host
from workbench.backends.mpi.wire import Wire
from workbench.errors import InputError


@dataclass(frozen=True, repr=False)
class ExchangePlan:
    """Which rows each rank sends to which. `group` has the rank of each part of the partition.

    `wanted` says, by part, which of this rank's rows it reads.
    """

    wire: Wire
    group: np.ndarray
    own: IndexMap
    wanted: Mapping[int, Array]

    @classmethod
    def among(cls, communicator: Any, own: IndexMap) -> ExchangePlan:
        """Every rank of an mpi4py communicator calls this, each with its own map."""
        if (own.rank, own.partition.parts) != (communicator.rank, communicator.size):
            raise InputError(
                f"this is rank {communicator.rank} of {communicator.size}, "
                f"but the map is for rank {own.rank} of {own.partition.parts}"
            )
        return cls.negotiate(Wire(communicator), np.arange(communicator.size), own)

    @classmethod
    def known(cls, wire: Wire, group: np.ndarray, maps: Sequence[IndexMap], part: int) -> ExchangePlan:
        """Without communication, where each rank can work out every map, as for halos."""
        wanted = {each.rank: each.remote_numbers[runs[part]] for each in maps if part in (runs := each.runs())}
        return cls(wire, group, maps[part], wanted)

    @classmethod
    def negotiate(cls, wire: Wire, group: np.ndarray, own: IndexMap) -> ExchangePlan:
        """All of the group swap counts, and then the indices that they want."""
        others = [part for part in range(len(group)) if part != own.rank]
        asking, asked = np.zeros((2, len(group), 1), np.int64)
        asking[on_host(own.targets), 0] = np.diff(on_host(own.offsets))
        wire.start(*([(group[part], counts[part]) for part in others] for counts in (asking, asked)))()
        wanted = {part: np.empty(asked[part, 0], np.int64) for part in others if asked[part, 0]}
        requests = [(group[part], on_host(own.remote_numbers[run])) for part, run in own.runs().items()]
        wire.start(requests, [(group[part], numbers) for part, numbers in wanted.items()])()
        return cls(wire, group, own, {part: own.partition.xp.asarray(numbers) for part, numbers in wanted.items()})

    def start(self, rows: Array) -> Callable[[], Array]:
        """Send what others read of this rank's `rows`. The function waits for the remote ones, in `non_local` order."""
        xp, count = self.own.partition.xp, self.own.local_size
        if library_of(rows) is not xp or getattr(rows, "shape", ())[:1] != (count,):
            raise InputError(f"rank {self.own.rank} must give a {xp.__name__} array of the {count} rows that it owns")
        remote = np.empty((len(self.own.remote), *rows.shape[1:]), rows.dtype)
        wait = self.wire.start(
            [(self.group[part], on_host(rows[numbers])) for part, numbers in self.wanted.items()],
            [(self.group[part], remote[run]) for part, run in self.own.runs().items()],
        )

        def finish() -> Array:
            wait()
            return xp.asarray(remote)

        return finish

    def __repr__(self) -> str:
        sent = sum(map(len, self.wanted.values()))
        return f"<ExchangePlan of rank {self.own.rank}: sends {sent} rows, receives {len(self.own.remote)}>"
