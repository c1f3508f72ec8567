"""Neighbouring parts of an array that are written one after another, as a loop over rows does.

Each write would be a pass over the whole array. Held back, they are joined and written once, and a read of one of
them (`h[t] = f(h[t - 1])`) takes it directly.
"""

from collections.abc import Sequence
from itertools import batched

from workbench.ir import Origin
from workbench.ops import Tensor, concat

type Box = tuple[range, ...]

_MOST_PIECES = 8  # each element tests for every piece of a concatenation, so many are joined as a tree


def joined(tensors: Sequence[Tensor], axis: int) -> Tensor:
    while len(tensors) > 1:
        tensors = [concat(pieces, axis) for pieces in batched(tensors, _MOST_PIECES)]
    return tensors[0]


def _span(run: range) -> range:
    """From its least to its greatest element."""
    return range(min(run[0], run[-1]), max(run[0], run[-1]) + 1)


class Strip:
    """Values for boxes without gaps, which lie side by side along one axis and together fill `box`."""

    def __init__(self, box: Box, value: Tensor, origin: Origin) -> None:
        self.box, self.origin = tuple(map(_span, box)), origin
        self.pieces = {self.box: value}
        self.axis: int | None = None

    def add(self, box: Box, value: Tensor) -> bool:
        """Take the value, if it replaces a piece or continues the strip."""
        box = tuple(map(_span, box))
        if box not in self.pieces:
            differing = [d for d, (mine, theirs) in enumerate(zip(self.box, box, strict=True)) if mine != theirs]
            if len(differing) != 1 or self.axis not in (None, axis := differing[0]):
                return False
            mine, theirs = self.box[axis], box[axis]
            if mine.stop != theirs.start and theirs.stop != mine.start:
                return False
            both = range(min(mine.start, theirs.start), max(mine.stop, theirs.stop))
            self.axis, self.box = axis, (*box[:axis], both, *box[axis + 1 :])
        self.pieces[box] = value
        return True

    def is_apart_from(self, box: Box) -> bool:
        sides = zip(self.box, map(_span, box), strict=True)
        return any(mine.stop <= theirs.start or theirs.stop <= mine.start for mine, theirs in sides)

    def find(self, box: Box) -> tuple[Tensor, Box] | None:
        """The piece that holds all of `box`, and where in it."""
        spans = tuple(map(_span, box))
        for place, value in reversed(self.pieces.items()):
            if all(p.start <= span.start and span.stop <= p.stop for p, span in zip(place, spans, strict=True)):
                sides = zip(box, place, strict=True)
                return value, tuple(range(run.start - p.start, run.stop - p.start, run.step) for run, p in sides)
        return None

    def value(self) -> Tensor:
        axis = self.axis or 0
        return joined([self.pieces[box] for box in sorted(self.pieces, key=lambda box: box[axis].start)], axis)
