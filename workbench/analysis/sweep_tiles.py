"""The tiles on which several sweeps of a stencil are predicted to run fastest."""

import math
from collections.abc import Iterable, Iterator, Sequence

from workbench.analysis.cost import NodeCost
from workbench.ir import Buffer
from workbench.ir.types import concrete

type Offsets = tuple[int, ...]

_OWN_SHARE, _SHARED_SHARE = 0.75, 0.3  # of each cache, for the locals and what streams past them
_SHARED_SLOWDOWN = 1.15
_LONGEST_ROW_BYTES = 3072  # in three dimensions or more
_LEAST_GAIN = 1.15


def with_halo(length: int, halo: int, extent: int) -> int:
    """How much of a dimension a sweep computes for one tile."""
    return min(length + 2 * halo, extent)


def _pieces(shape: Offsets, lengths: Iterable[int]) -> Offsets:
    """How many tiles of these lengths there are along each dimension; and, given those numbers, even lengths."""
    return tuple(-(-extent // length) for extent, length in zip(shape, lengths, strict=True))


def _fitting_tiles(cores: int, cache_bytes: float, result: Buffer, halos: Sequence[Offsets]) -> Iterator[Offsets]:
    """Tiles whose wavefront stays in cache, as many as the cores share evenly. A line has just two locals."""
    shape, item, halo = concrete(result.shape, {}), result.dtype.itemsize, halos[0]
    room = int(cache_bytes) // item
    if len(shape) == 1:
        wanted = [room // 4]
    else:
        room //= 2 * halo[0] + len(halos) + 4  # the slices of all sweeps, and of the grid as it comes and goes
        row = room - 2 * halo[1] if len(shape) == 2 else min(shape[-1], _LONGEST_ROW_BYTES // item)
        side = (room / max(with_halo(row, halo[-1], shape[-1]), 1)) ** (1 / max(len(shape) - 2, 1))
        wanted = [shape[0], *(int(side) - 2 * h for h in halo[1:-1]), row]
    if min(wanted) >= 1:
        first, *others = _pieces(shape, wanted)
        spare = cores // math.gcd(first * math.prod(others), cores)
        yield _pieces(shape, [first * spare, *others])
        if others:
            yield _pieces(shape, [first, others[0] + -others[0] % cores, *others[1:]])


def best_tiles(sweep: NodeCost, rims: Iterable[Sequence[Offsets]], in_all: int) -> tuple[int, Offsets] | None:
    """The number of sweeps and the tile, unless none gains. `rims` has the halos of each run of sweeps to consider."""
    machine, (result,) = sweep.setting.machine, sweep.kernel.outputs
    cores, shape = machine.cores, concrete(result.shape, {})
    in_cache = max(sweep.bytes / machine.cache_bytes_per_second, 3 * sweep.flops / machine.flops_per_second)
    from_memory = 1.5 * sweep.bytes / machine.memory_bytes_per_second  # a result is fetched before it is written
    rooms = {
        _OWN_SHARE * machine.core_cache_bytes: 1.0,
        _SHARED_SHARE * machine.shared_cache_bytes / cores: _SHARED_SLOWDOWN,
    }
    options: dict[tuple[int, Offsets], float] = {}
    for halos in rims:
        count = len(halos)
        passes = -(-in_all // count) / in_all  # for each sweep; a short last run takes a whole one too
        for room, slowdown in rooms.items() if any(halos[0]) else ():
            for tiles in _fitting_tiles(cores, room, result, halos):
                share = -(-math.prod(_pieces(shape, tiles)) // cores) * cores / math.prod(shape)
                work = [share * math.prod(map(with_halo, tiles, halo, shape)) for halo in halos]
                seconds = slowdown * in_cache * sum(work) / count + from_memory * work[0] * passes
                options.setdefault((count, tiles), seconds)
    best = min(options, key=options.__getitem__, default=None)
    return best if best and _LEAST_GAIN * options[best] < max(from_memory, in_cache) else None
