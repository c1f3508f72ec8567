"""Every MPI call that carries a program's data, counted."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from workbench.ir import DType
from workbench.ir.arrays import as_bytes
from workbench.ir.primitives import COMBINERS
from workbench.ir.types import BOOL, is_narrow

type Parcels = Sequence[tuple[int, np.ndarray]]  # a peer, and a contiguous array for or from it
_TAG = 0x5742  # keeps these messages apart from a user's own on the same communicator


@cache
def _reduction(combiner: str, dtype: DType) -> tuple[Any, Any]:
    """An MPI type and operator. The library's own lack most narrow types, and their minimum and maximum drop NaN."""
    from mpi4py import MPI

    if combiner in ("add", "mul") and not is_narrow(dtype) and dtype != BOOL:
        return MPI.Datatype.fromcode(dtype.char), MPI.SUM if combiner == "add" else MPI.PROD

    def combine(terms: Any, totals: Any, _: Any) -> None:
        into = np.frombuffer(totals, dtype)
        with np.errstate(all="ignore"):
            COMBINERS[combiner](into, np.frombuffer(terms, dtype), out=into)

    return MPI.BYTE.Create_contiguous(dtype.itemsize).Commit(), MPI.Op.Create(combine, commute=True)


class Wire:
    """One rank's end. `sent` counts the bytes of point-to-point messages, by destination."""

    def __init__(self, world: Any) -> None:
        self.world, self.rank = world, world.rank
        self.sent = np.zeros(world.size, np.int64)
        self._groups: dict[bytes, Any] = {}

    def start(self, sends: Parcels, receives: Parcels) -> Callable[[], None]:
        """Post all but the empty messages, and give a function that waits for them. A pair's keep their order."""
        requests = [self.world.Irecv(as_bytes(array), peer, _TAG) for peer, array in receives if array.size]
        for peer, array in sends:
            if array.size:
                requests.append(self.world.Isend(data := as_bytes(array), peer, _TAG))
                self.sent[peer] += data.size

        def wait() -> None:
            for request in requests:
                request.Wait()

        return wait

    def _among(self, group: np.ndarray) -> Any:
        if (key := group.tobytes()) not in self._groups:
            self._groups[key] = self.world.Create_group(self.world.group.Incl(group.tolist()))
        return self._groups[key]

    def barrier(self, group: np.ndarray) -> None:
        self._among(group).Barrier()

    def all_gather(self, group: np.ndarray, own: np.ndarray, counts: np.ndarray) -> np.ndarray:
        whole = np.empty(counts.sum(), own.dtype)
        self._among(group).Allgatherv(as_bytes(own), [as_bytes(whole), (counts * own.itemsize).tolist()])
        return whole

    def reduce(self, group: np.ndarray, terms: np.ndarray, combiner: str, counts: np.ndarray | None) -> np.ndarray:
        """An all-reduce, or with the `counts` of its blocks a reduce-scatter."""
        among, (element, operator) = self._among(group), _reduction(combiner, terms.dtype)
        result = np.empty(terms.size if counts is None else counts[among.rank], terms.dtype)
        buffers = [as_bytes(terms), terms.size, element], [as_bytes(result), result.size, element]
        if counts is None:
            among.Allreduce(*buffers, operator)
        else:
            among.Reduce_scatter(*buffers, counts.tolist(), operator)
        return result
