"""The time of a kernel on the tensor cores.

Either the multiprocessors are kept busy, or each block waits for its own steps. Both times are weighted sums of what a
block does. The weights are in cycles.
"""

import math

import numpy as np

from workbench.analysis.gpu.patterns import FusedAttention, TiledKernel
from workbench.analysis.gpu.resources import lag, padded_width, resident_blocks
from workbench.analysis.gpu.team_time import instructions
from workbench.analysis.machine import Gpu
from workbench.ir import Sizes, Tiles
from workbench.ir.integers import evaluate
from workbench.ir.scalar import walk

# For each step: tensor cycles, rows fetched, columns, scores, 1, 1 / the steps fetched ahead, fetching only one ahead,
# pausing at the barrier, a thread's fetching, rows.
# For each block: epilogue instructions, 1, being split, the split, rows fetched at the start, sums sent to other
# blocks, a thread's epilogue.
WEIGHTS = {
    "float32 product": (
        (1.1, 0.6, 0.6, 0, 20, 0, 0, 0, 1, 0.1, 1, 250, 100, 0, 0.05, 6, 0.1),
        (1.0, 0.6, 0.6, 0, 250, 300, 100, 0, 3, 0.1, 1.5, 1500, 600, 40, 0.2, 6, 0.3),
    ),
    "float64 product": (
        (1.2, 0.6, 0.6, 0, 20, 0, 0, 0, 1, 0.1, 2, 250, 0, 0, 0.05, 0, 0.1),
        (1.2, 0.6, 0.6, 0, 150, 300, 100, 0, 3, 0.1, 3, 1500, 0, 0, 0.2, 0, 0.3),
    ),
    "16-bit product": (
        (0.8, 1.0, 0, 0, 10, 0, 0, 0, 1, 0.1, 1, 250, 100, 0, 0.05, 6, 0.1),
        (0.8, 1.0, 0, 0, 60, 500, 100, 80, 3, 0.1, 1.5, 1500, 600, 40, 0.2, 6, 0.3),
    ),
    "float32 attention": (
        (0.6, 2, 0, 12, 50, 0, 0, 0, 0, 0, 1, 300, 0, 0, 0, 0, 0),
        (1.0, 2, 0, 14, 600, 200, 0, 0, 0, 0, 1.5, 2000, 0, 0, 0.2, 0, 0),
    ),
    "16-bit attention": (
        (0.6, 1, 0, 7, 50, 0, 0, 0, 0, 0, 1, 300, 0, 0, 0, 0, 0),
        (1.0, 1, 0, 9, 600, 200, 0, 0, 0, 0, 1.5, 2000, 0, 0, 0.2, 0, 0),
    ),
}


def family(found: TiledKernel) -> str:
    precision = {"tf32": "float32", "float64": "float64"}.get(found.kind, "16-bit")
    return f"{precision} {'attention' if isinstance(found, FusedAttention) else 'product'}"


def tile_work(found: TiledKernel, tiles: Tiles, sizes: Sizes, machine: Gpu) -> np.ndarray:
    """What the weights multiply: for all blocks of the busiest multiprocessor, and for those that run in turn."""
    batches, rows, columns, depth = found.extents(sizes)
    passes, per_panel = found.passes, found.per_panel
    blocks, width, scores = batches * math.ceil(rows / tiles.rows), tiles.columns, 0.0
    if isinstance(found, FusedAttention):
        width, steps = padded_width(found), math.ceil(evaluate(found.keys.extent, sizes) / tiles.columns)
        summed, scores = depth + width, tiles.rows * tiles.columns / 64
        fetched = tiles.columns * (math.ceil(depth / per_panel) + math.ceil(width / per_panel))
    else:
        blocks *= math.ceil(columns / tiles.columns) * tiles.split
        steps, summed = math.ceil(math.ceil(depth / per_panel) / tiles.split), per_panel
        fetched = tiles.rows + tiles.columns
    rate = machine.tensor_flops_per_second / (2 * machine.cores * machine.clock)
    tensor = tiles.rows * tiles.columns * summed * passes / rate
    sums, is_split = tiles.rows * width / 128, tiles.split > 1
    epilogue = sums / tiles.split * (4 + instructions(found.epilogue.body))
    lags = lag(found, tiles, machine)
    ahead = tiles.stages - 1 - lags
    per_thread = fetched * 8 / tiles.threads * (1 + instructions(list(walk(found.operands[:2]))) / 8)
    each_step = (tensor, fetched, tiles.columns, scores, 1, 1 / ahead, ahead == 1, not lags, per_thread, tiles.rows)
    once = (
        epilogue,
        1,
        is_split,
        tiles.split,
        min(ahead, steps) * fetched,
        sums * is_split,
        epilogue * 64 / tiles.rows,
    )
    # Blocks start as others end, so the last few cost less than a whole round.
    share = blocks / machine.cores
    busiest = math.ceil(share) if share < 4 else share + 0.5
    rounds = math.ceil(busiest / resident_blocks(found, tiles, machine))
    return np.outer([busiest, rounds], [*(steps * each for each in each_step), *once])


def tile_cycles(work: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A soft maximum of the two times. `work` may hold many kernels."""
    return np.linalg.norm((work * weights).sum(-1), 3, axis=-1)


def tile_seconds(found: TiledKernel, tiles: Tiles, sizes: Sizes, machine: Gpu) -> float:
    return float(tile_cycles(tile_work(found, tiles, sizes, machine), np.array(WEIGHTS[family(found)]))) / machine.clock
