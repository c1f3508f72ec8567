"""Partitions of an index range among ranks, and one rank's map of the indices that it reads.

All of it is sorting and binary search in the library that the caller's arrays come from, NumPy or CuPy.
"""

from __future__ import annotations

import sys
from typing import Any, Literal

import numpy as np

from workbench.errors import InputError

type Array = Any
type Space = Literal["local", "non_local", "combined"]
_SPACES = ("local", "non_local", "combined")


def library_of(*arrays: Array) -> Any:
    """CuPy if any of them is its own, or else NumPy."""
    cupy = sys.modules.get("cupy")
    return cupy if cupy and any(isinstance(each, cupy.ndarray) for each in arrays) else np


def on_host(array: Array) -> np.ndarray:
    return array if library_of(array) is np else array.get()


def _indices(xp: Any, given: Any, what: str) -> Array:
    if xp is np and library_of(given) is not np:
        raise InputError(f"these {what} are on the GPU, so their partition must be built from CuPy arrays too")
    array = xp.asarray(given)
    if array.size and array.dtype.kind not in "iu":
        raise InputError(f"{what} must be whole numbers, not {array.dtype}")
    return array.astype(np.int64, copy=False)


def _run_starts(xp: Any, values: Array) -> Array:
    """Marks each element that differs from the one before it."""
    marks = xp.ones(len(values), bool)
    marks[1:] = values[1:] != values[:-1]
    return marks


def _offsets(xp: Any, counts: Array) -> Array:
    return xp.cumsum(xp.concatenate([xp.zeros(1, np.int64), counts]))


def is_count(given: object, least: int = 0) -> bool:
    return isinstance(given, int | np.integer) and bool(given >= least)


def uniform_bounds(size: int | np.ndarray, parts: int) -> np.ndarray:
    """The first `size % parts` parts get one more. A column of sizes gives a row of bounds for each.

    >>> uniform_bounds(10, 4).tolist()
    [0, 3, 6, 8, 10]
    """
    places = np.arange(parts + 1)
    return places * (size // parts) + np.minimum(places, size % parts)


class Partition:
    """Cuts `[0, size)` into ranges: `bounds[i]` to `bounds[i + 1]` belongs to `owners[i]`.

    An owner may hold several ranges or none, and numbers its indices by concatenating its ranges.

    >>> Partition([0, 3, 5, 8, 10, 12], [2, 0, 1, 2, 0]).owned(0).tolist()
    [3, 4, 10, 11]
    """

    def __init__(self, bounds: Array, owners: Array | None = None, parts: int | None = None) -> None:
        xp = self.xp = library_of(bounds, owners)
        self.bounds = _indices(xp, bounds, "bounds")
        if self.bounds.ndim != 1 or not self.bounds.size or self.bounds[0] != 0 or (xp.diff(self.bounds) < 0).any():
            raise InputError("a partition's bounds must start at 0 and never decrease")
        lengths = xp.diff(self.bounds)
        self.owners = xp.arange(len(lengths)) if owners is None else _indices(xp, owners, "owners")
        if self.owners.shape != lengths.shape:
            raise InputError(f"{len(self.bounds)} bounds need {len(lengths)} owners, not {self.owners.size}")
        if not (parts is None or is_count(parts, 1)):
            raise InputError(f"parts must be a whole number from 1, not {parts!r}")
        self.parts = parts if parts is not None else int(self.owners.max()) + 1 if len(lengths) else 1
        if ((self.owners < 0) | (self.owners >= self.parts)).any():
            raise InputError(f"owners must lie in [0, {max(self.parts, 1)})")
        self.size = int(self.bounds[-1])
        if self.size * self.parts >= 1 << 63:
            raise InputError(f"{self.size} indices in {self.parts} parts are too many for 64-bit keys")

        # With the ranges sorted by owner, each owner's indices are one run of places.
        self._order = xp.argsort(self.owners * len(lengths) + xp.arange(len(lengths)))
        self._places = _offsets(xp, lengths[self._order])
        self._first_places = self._places[xp.searchsorted(self.owners[self._order], xp.arange(self.parts + 1))]
        self._shifts = self._places[xp.argsort(self._order)] - self._first_places[self.owners] - self.bounds[:-1]

    @classmethod
    def from_owners(cls, owners: Array, parts: int | None = None) -> Partition:
        """From an owner for each index."""
        xp = library_of(owners)
        owners = _indices(xp, owners, "owners")
        if owners.ndim != 1:
            raise InputError("there must be one owner for each index, in one dimension")
        starts = xp.flatnonzero(_run_starts(xp, owners))
        return cls(xp.concatenate([starts, xp.asarray([len(owners)])]), owners[starts], parts)

    @classmethod
    def uniform(cls, size: int, parts: int, like: Array = None) -> Partition:
        """The first `size % parts` parts get one more. The arrays live where `like` does."""
        if not (is_count(size) and is_count(parts, 1)):
            raise InputError(f"cannot cut {size!r} indices into {parts!r} parts")
        return cls(library_of(like).asarray(uniform_bounds(size, parts)))

    @property
    def sizes(self) -> Array:
        """How many indices each part owns."""
        return self.xp.diff(self._first_places)

    def size_of(self, part: int) -> int:
        if not (is_count(part) and part < self.parts):
            raise InputError(f"there is no rank {part!r} in a partition of {self.parts} parts")
        return int(self.sizes[part])

    def locate(self, indices: Array) -> tuple[Array, Array]:
        """Each index's owner and its number there; -1 for an index out of range."""
        xp = self.xp
        indices = _indices(xp, indices, "indices")
        if not self.size:
            return xp.full_like(indices, -1), xp.full_like(indices, -1)
        inside = (indices >= 0) & (indices < self.size)
        ranges = xp.searchsorted(self.bounds, xp.where(inside, indices, 0), side="right") - 1
        return xp.where(inside, self.owners[ranges], -1), xp.where(inside, indices + self._shifts[ranges], -1)

    def to_global(self, part: int, numbers: Array) -> Array:
        """The indices that have these numbers in `part`; -1 where it has no such number."""
        xp = self.xp
        numbers, count = _indices(xp, numbers, "indices"), self.size_of(part)
        if not count:
            return xp.full_like(numbers, -1)
        inside = (numbers >= 0) & (numbers < count)
        places = xp.where(inside, numbers + self._first_places[part], 0)
        ranges = xp.searchsorted(self._places, places, side="right") - 1
        return xp.where(inside, self.bounds[self._order[ranges]] + places - self._places[ranges], -1)

    def owned(self, part: int) -> Array:
        return self.to_global(part, self.xp.arange(self.size_of(part)))

    def __repr__(self) -> str:
        return f"<Partition: {self.size} indices in {len(self.owners)} ranges among {self.parts} parts>"


class IndexMap:
    """The indices that `rank` owns and the remote ones that it reads. Building one needs no communication.

    `remote` holds the requests without duplicates, sorted by owner and then by index, and `remote_numbers` the same in
    their owners' numbering. Those of `targets[i]` lie from `offsets[i]` to `offsets[i + 1]`.

    >>> found = IndexMap(Partition([0, 3, 5, 8, 10, 12], [2, 0, 1, 2, 0]), 0, [9, 1, 6, 9, 5, 1])
    >>> found.remote.tolist(), found.to_local([10, 1, 7, 5], "combined").tolist()
    ([5, 6, 1, 9], [2, 6, -1, 4])
    """

    def __init__(self, partition: Partition, rank: int, requests: Array) -> None:
        xp, size = partition.xp, partition.size
        self.partition, self.rank, self.local_size = partition, rank, partition.size_of(rank)
        # Sorted first, because searching for sorted values stays in cache.
        wanted = xp.sort(_indices(xp, requests, "requests").ravel())
        wanted = wanted[_run_starts(xp, wanted)]
        owners, numbers = partition.locate(wanted)
        if (outside := owners < 0).any():
            raise InputError(f"the request {int(wanted[outside][0])} is out of range for {size} indices")
        if (own := owners == rank).any():
            raise InputError(f"rank {rank} requests {int(wanted[own][0])}, which it owns")
        keys = owners * size + wanted
        if (keys[1:] < keys[:-1]).any():  # never, where the owners ascend
            keys = xp.sort(keys)
            owners, numbers = partition.locate(wanted := keys % size)
        self._keys, self.remote, self.remote_numbers = keys, wanted, numbers
        starts = xp.flatnonzero(_run_starts(xp, owners))
        self.targets = owners[starts]
        self.offsets = xp.concatenate([starts, xp.asarray([len(owners)])])

    @classmethod
    def of_reads(cls, partition: Partition, rank: int, reads: Array) -> IndexMap:
        """From all that the rank reads, its own indices included."""
        reads = _indices(partition.xp, reads, "indices")
        return cls(partition, rank, reads[partition.locate(reads)[0] != rank])

    def runs(self) -> dict[int, slice]:
        """For each target, where its indices lie in `remote` and `remote_numbers`."""
        offsets = self.offsets.tolist()
        return dict(zip(self.targets.tolist(), map(slice, offsets, offsets[1:]), strict=True))

    def _first_remote(self, space: Space) -> int:
        if space not in _SPACES:
            raise InputError(f"there is no index space {space!r} (there are {', '.join(_SPACES)})")
        return self.local_size if space == "combined" else 0

    def to_local(self, indices: Array, space: Space = "combined") -> Array:
        """Where global indices lie in a space, or -1."""
        xp, first = self.partition.xp, self._first_remote(space)
        indices = _indices(xp, indices, "indices")
        owners, numbers = self.partition.locate(indices)
        result = xp.where((owners == self.rank) & (space != "non_local"), numbers, -1)
        if space == "local" or not len(self._keys):
            return result
        keys = owners * self.partition.size + indices
        places = xp.minimum(xp.searchsorted(self._keys, keys), len(self._keys) - 1)
        return xp.where((owners >= 0) & (self._keys[places] == keys), first + places, result)

    def to_global(self, numbers: Array, space: Space = "combined") -> Array:
        """The global indices of places in a space, or -1."""
        xp, first = self.partition.xp, self._first_remote(space)
        numbers = _indices(xp, numbers, "indices")
        result = xp.full_like(numbers, -1) if space == "non_local" else self.partition.to_global(self.rank, numbers)
        if space == "local" or not len(self.remote):
            return result
        inside = (numbers >= first) & (numbers < first + len(self.remote))
        return xp.where(inside, self.remote[xp.where(inside, numbers - first, 0)], result)

    def __repr__(self) -> str:
        remote = f"{len(self.remote)} remote from {len(self.targets)} ranks"
        return f"<IndexMap of rank {self.rank}: {self.local_size} owned, {remote}>"
