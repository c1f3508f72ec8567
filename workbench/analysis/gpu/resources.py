"""What a mapping takes of a multiprocessor's shared memory and registers, and whether a GPU can run it."""

from workbench.analysis.gpu.patterns import PANEL_BYTES, FusedAttention, TiledKernel, tiled_form
from workbench.analysis.machine import Gpu
from workbench.ir import Buffer, Int, Kernel, Layout, Teams, Tiles
from workbench.ir.integers import ceil_div, evaluate, total
from workbench.units import format_bytes

_REGISTERS, _RESERVED_BYTES = 1 << 16, 1024  # of a multiprocessor, and of shared memory for each block
TEAM_THREADS = 1024  # on a multiprocessor; left alone, the compiler would take registers from most of them
_SMALL_LOCAL = 32  # elements that a thread alone keeps in registers


def private_locals(kernel: Kernel, teams: Teams) -> list[Buffer]:
    """Those of which each thread has a copy of its own."""
    if teams.blocks > 1:
        return []
    if teams.size == 1:
        return [each for each in kernel.locals if isinstance(each.type.size, int) and each.type.size <= _SMALL_LOCAL]
    shared = {store.buffer for stage in kernel.stages if stage.axes for store in stage.stores}
    return [local for local in kernel.locals if local.type.size == 1 and local not in shared]


def padded_size(local: Buffer) -> Int:
    """Each copy of a local starts where any pack may."""
    return ceil_div(local.type.size, 16) * 16


def block_local_bytes(kernel: Kernel, teams: Teams) -> Int:
    private = private_locals(kernel, teams)
    return total(teams.points * padded_size(b) * b.dtype.itemsize for b in kernel.locals if b not in private)


def combining_bytes(teams: Teams) -> int:
    """For the partial results of a team's members."""
    return 0 if teams.size == 1 else 8 * teams.threads


def padded_width(found: FusedAttention) -> int:
    width = evaluate(found.columns.extent, {})
    return -(-width // 32) * 32 if found.kind == "tf32" or width <= 64 else 128


def tile_bytes(found: TiledKernel, tiles: Tiles) -> int:
    split, per_panel = found.kind == "tf32", found.per_panel
    if isinstance(found, FusedAttention):
        panels, width = -(-evaluate(found.depth.extent, {}) // per_panel), padded_width(found)
        slot = tiles.columns * (panels + -(-width // per_panel))
        rows = tiles.rows * panels + slot * (tiles.stages + 2 * split)
    else:
        width, rows = tiles.columns, (tiles.rows + tiles.columns) * tiles.stages + 2 * split * tiles.columns
    return max(rows * PANEL_BYTES, found.sum_type.itemsize * tiles.rows * (width + 8))


def tile_registers(found: TiledKernel, tiles: Tiles) -> int:
    """Roughly what a thread needs so as not to spill."""
    split = found.kind == "tf32"
    if isinstance(found, FusedAttention):
        return padded_width(found) + tiles.columns + (100 if split else 40)
    return tiles.columns + 90 if split else tiles.columns * found.sum_type.itemsize // 8 + 56


def lag(found: TiledKernel, tiles: Tiles, machine: Gpu) -> int:
    """How many steps' products run on past the barrier. That takes warpgroups, 16-bit operands and a stage to spare."""
    is_halved = found.passes == 1 and not isinstance(found, FusedAttention)
    return int(machine.capability == 90 and is_halved and tiles.stages > 3)


def resident_blocks(found: TiledKernel, tiles: Tiles, machine: Gpu) -> int:
    """How many blocks share a multiprocessor."""
    by_memory = (machine.block_memory_bytes + _RESERVED_BYTES) // (tile_bytes(found, tiles) + _RESERVED_BYTES)
    return max(min(by_memory, _REGISTERS // (tiles.threads * tile_registers(found, tiles))), 1)


def mapping_fault(kernel: Kernel, layouts: tuple[Layout, ...], mapping: Teams | Tiles, machine: Gpu) -> str | None:
    """Why this GPU cannot run the kernel that way, if it cannot."""
    if isinstance(mapping, Teams):
        return None
    if (found := tiled_form(kernel, layouts)) is None:
        return "tiles are for one product of floating-point matrices, or for attention in float32 or a 16-bit float"
    if mapping.split > 1 and (machine.capability < 90 or isinstance(found, FusedAttention) or found.kind == "float64"):
        return "only a plain product below float64 can be split, and only on a GPU with clusters (capability 9.0)"
    if (needed := tile_bytes(found, mapping)) > machine.block_memory_bytes:
        available = format_bytes(machine.block_memory_bytes)
        return f"these tiles need {format_bytes(needed)} of shared memory, and the {machine.name} has {available}"
    return None
