"""Choosing how a kernel maps to a GPU's threads, by the time that each way is predicted to take."""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache

from workbench.analysis.addressing import addressed
from workbench.analysis.gpu.patterns import FusedAttention, TiledKernel, tiled_form
from workbench.analysis.gpu.resources import mapping_fault
from workbench.analysis.gpu.team_time import TeamTimer
from workbench.analysis.gpu.tile_time import tile_seconds
from workbench.analysis.machine import Gpu, Setting
from workbench.ir import Kernel, Layout, Teams, Tiles
from workbench.ir.integers import evaluate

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
    return _plan(kernel, layouts, setting)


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
    if isinstance(found, FusedAttention):
        return itertools.starmap(Tiles, itertools.product((64, 128), (32, 64, 128), (2, 3)))
    shapes = itertools.product((64, 128), (32, 64, 96, 128), (3, 4, 6), (1, 2, 4, 8))
    return itertools.starmap(Tiles, shapes)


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
        yield from (Teams(256, 1, vector, blocks=each * machine.cores) for each in (1, 4))
    for size in _TEAM_SIZES:
        yield Teams(size, max(1, 1 << int(math.log2(max(128 // size, 1)))), vector)
        if size & (size - 1) == 0 and size <= 128:
            yield Teams(size, max(8, 256 // size), vector, True)


def candidates(kernel: Kernel, layouts: tuple[Layout, ...], setting: Setting) -> list[Teams | Tiles]:
    """The mappings that can run, the one predicted to be fastest first."""
    found, options = tiled_form(kernel, layouts), list[Teams | Tiles]()
    extents = (
        [evaluate(axis.extent, setting.sizes) for axis in (found.rows, found.columns, found.depth)] if found else []
    )
    if found:
        tilings = _tilings(found, setting)
        options += [each for each in tilings if not mapping_fault(kernel, layouts, each, gpu_of(setting))]
    if not options or min(extents) < _WORTH_TILING:
        options += _teamings(kernel, gpu_of(setting))
    return sorted(options, key=lambda mapping: mapping_seconds(kernel, layouts, mapping, setting))


@lru_cache(maxsize=1 << 12)
def _plan(kernel: Kernel, layouts: tuple[Layout, ...], setting: Setting) -> Teams | Tiles:
    return Teams() if kernel.is_opaque else candidates(kernel, layouts, setting)[0]
