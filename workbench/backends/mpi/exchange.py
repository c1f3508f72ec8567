"""Fetching the remote rows of an index map."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from workbench.analysis.network.partition import IndexMap
from workbench.backends.mpi.wire import Wire


@dataclass(frozen=True)
class ExchangePlan:
    """`group` has the rank of each part. `wanted` says, by part, which of this rank's rows it reads."""

    wire: Wire
    group: np.ndarray
    own: IndexMap
    wanted: Mapping[int, np.ndarray]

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
        asking[own.targets, 0] = np.diff(own.offsets)
        wire.start(*([(group[part], counts[part]) for part in others] for counts in (asking, asked)))()
        wanted = {part: np.empty(asked[part, 0], np.int64) for part in others}
        requests = [(group[part], own.remote_numbers[run]) for part, run in own.runs().items()]
        wire.start(requests, [(group[part], numbers) for part, numbers in wanted.items()])()
        return cls(wire, group, own, wanted)

    def start(self, rows: np.ndarray) -> Callable[[], np.ndarray]:
        """Send what others read of this rank's `rows`. The function waits for the remote ones, in `non_local` order."""
        remote = np.empty((len(self.own.remote), *rows.shape[1:]), rows.dtype)
        wait = self.wire.start(
            [(self.group[part], rows[numbers]) for part, numbers in self.wanted.items()],
            [(self.group[part], remote[run]) for part, run in self.own.runs().items()],
        )

        def finish() -> np.ndarray:
            wait()
            return remote

        return finish
