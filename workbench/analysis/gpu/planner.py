"""Choosing how a kernel maps to a GPU's threads, by the time that each way is predicted to take."""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache

from workbench.analysis.addressing import addressed
from workbench.analysis.gpu.patterns import FusedAttention, TiledKernel, tiled_form
from workbench.analysis.gpu.resources import mapping_fault, tile_registers
from workbench.analysis.gpu.team_time import TeamTimer
from workbench.analysis.gpu.tile_time import tile_seconds
from workbench.analysis.machine import Gpu, Setting
from workbench.ir import Kernel, Layout, Teams, Tiles

_TEAM_SIZES = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 512, 1024)
_BYTES_IN_FLIGHT = 256  # that a thread has registers for
_WORTH_TILING = 8  # rows, columns and depth


def gpu_of(setting: Setting) -> Gpu:
    assert isinstance(setting.machine, Gpu)
    return setting.machine


def mapping_for(kernel: Kernel, layouts: tuple[Layout, ...], setting: Setting) -> Teams | Tiles:
    """The kernel's own, unless that was chosen for another GPU or other layouts and cannot run here."""
    if kernel.mapping and not mapping_fault(kernel, layouts, kernel.mapping, gpu_of(setting)):
        return kernel.mapping
    return Teams() if kernel.is_opaque else candidates(kernel, layouts, setting)[0]


def mapping_seconds(kernel: Kernel, layouts: tuple[Layout, ...], mapping: Teams | Tiles, setting: Setting) -> float:
    """Apart from the launch, and from the bounds that the bandwidths of memory set."""
    if isinstance(mapping, Teams):
        return _team_timer(kernel, layouts, setting).seconds(mapping)
    found = tiled_form(kernel, layouts)
    assert found is not None
    return tile_seconds(found, mapping, setting.sizes, gpu_of(setting))


@lru_cache(maxsize=1 << 10)
def _team_timer(kernel: Kernel, layouts: tuple[Layout, ...], setting: Setting) -> TeamTimer:
    return TeamTimer(kernel, layouts, addressed(kernel, layouts, ()), setting.sizes, gpu_of(setting))


def _tilings(found: TiledKernel, setting: Setting) -> Iterator[Tiles]:
    """But for those that would spill registers, or have more stages or blocks than the sum has work for."""
    if isinstance(found, FusedAttention):
        yield from itertools.starmap(Tiles, itertools.product((64, 128), (32, 64, 128), (2, 3)))
        return
    batches, rows, columns, depth = found.extents(setting.sizes)
    for height, width, split in itertools.product((64, 128), (32, 64, 96, 128, 192, 256), (1, 2, 4, 8)):
        blocks = batches * math.ceil(rows / height) * math.ceil(columns / width) * split
        steps = math.ceil(depth / found.per_panel) / split
        is_wasteful = split > 1 and (steps < 1 or blocks > 4 * setting.machine.cores)
        if not is_wasteful and tile_registers(found, Tiles(height, width)) <= setting.machine.vector_registers:
            yield from (Tiles(height, width, stages, split) for stages in (2, 3, 4, 6, 8) if stages <= steps + 3)


def _teamings(kernel: Kernel, machine: Gpu) -> Iterator[Teams]:
    narrowest = min(buffer.dtype.itemsize for buffer in kernel.inputs + kernel.outputs)
    vector = max(2, min(16 // narrowest, 8))
    if kernel.is_map and not kernel.stages[0].bound_axes:
        loaded = sum(max(load.dtype.itemsize, 4) for load in kernel.stages[0].loads)
        for length, turns in ((vector, 1), (vector, 2), (vector, 4), (1, 2), (1, 4)):
            if turns == 1 or turns * length * loaded <= _BYTES_IN_FLIGHT:
                yield Teams(1, 256, length, True, turns)
        return
    if not kernel.is_map:
        yield from (Teams(256, 1, vector, blocks=each * machine.cores) for each in (4, 1))
    for size in _TEAM_SIZES:
        yield Teams(size, max(1, 1 << int(math.log2(max(128 // size, 1)))), vector)
        if size & (size - 1) == 0 and size <= 128:
            yield Teams(size, max(8, 256 // size), vector, True)


@lru_cache(maxsize=1 << 10)
def candidates(kernel: Kernel, layouts: tuple[Layout, ...], setting: Setting) -> tuple[Teams | Tiles, ...]:
    """The mappings that can run, the one predicted to be fastest first."""
    found, options = tiled_form(kernel, layouts), list[Teams | Tiles]()
    if found:
        tilings = _tilings(found, setting)
        options += [each for each in tilings if not mapping_fault(kernel, layouts, each, gpu_of(setting))]
    if not found or not options or min(found.extents(setting.sizes)[1:]) < _WORTH_TILING:
        options += _teamings(kernel, gpu_of(setting))
    return tuple(sorted(options, key=lambda mapping: mapping_seconds(kernel, layouts, mapping, setting)))
