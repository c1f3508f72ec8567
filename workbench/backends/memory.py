"""Placing values in one arena, so that those which are never needed at once share memory."""

import bisect
from collections import defaultdict
from collections.abc import Mapping

ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _first_fit(occupied: list[tuple[int, int]], size: int) -> int:
    offset = 0
    for start, stop in occupied:
        if start - offset >= size:
            break
        offset = max(offset, stop)
    return offset


def plan_arena(
    sizes: Mapping[str, int], lifetimes: Mapping[str, range], overwrites: Mapping[str, str] | None = None
) -> tuple[dict[str, int], int]:
    """An offset for each value of `sizes`, given in the order of their birth, and the size of the arena.

    First fit keeps the arena's low end busy, which is the part that is still in cache. A value in `overwrites` takes
    the place of the one given for it.
    """
    offsets: dict[str, int] = {}
    occupied: list[tuple[int, int]] = []
    expiring: dict[int, list[tuple[int, int]]] = defaultdict(list)
    now = end = 0
    for value, size in sizes.items():
        while now < lifetimes[value].start:
            now += 1
            for span in expiring.pop(now, ()):
                occupied.remove(span)
        old = (overwrites or {}).get(value, "")
        offset = offsets[old] if old in offsets else _first_fit(occupied, size)
        span = (offset, offset + aligned(size))
        bisect.insort(occupied, span)
        expiring[lifetimes[value].stop].append(span)
        offsets[value], end = offset, max(end, span[1])
    return offsets, end
