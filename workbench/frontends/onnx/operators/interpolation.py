"""Reading between the elements of a tensor."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from workbench.ir import Buffer, Int, Scalar
from workbench.ir.scalar import TRUE, all_of, apply, checked, select
from workbench.ir.types import INT64


def linear_weight(distance: Scalar) -> Scalar:
    return apply("max", 1.0 - abs(distance), 0)


def cubic_weight(distance: Scalar, a: float = -0.75) -> Scalar:
    """Keys's kernel."""
    x = abs(distance)
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1.0, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a
    return select(x >= 2, 0, select(x <= 1, near, far))


def clamped(position: Scalar, extent: Int) -> Scalar:
    """A whole number in a float as the nearest index of a dimension. NaN gives 0."""
    # A long dimension's last index may round up as a float, so the upper limit is applied again as an integer.
    return apply("min", select(position > 0, apply("min", position, extent), 0).cast(INT64), extent - 1)


@dataclass(frozen=True)
class Tap:
    """One neighbour along one dimension. Where it is not `there`, it counts as zero."""

    position: Scalar  # a whole number in a float, clamped when it is read
    weight: Scalar
    there: Scalar = TRUE


def taps_around(centre: Scalar, *, cubic: bool = False) -> list[Tap]:
    base = apply("floor", centre)
    if cubic:
        return [Tap(base + step, cubic_weight(base + step - centre)) for step in (-1, 0, 1, 2)]
    return [Tap(base, 1.0 - (centre - base)), Tap(base + 1, centre - base)]


def zero_outside(taps: Sequence[Tap], extent: Int) -> list[Tap]:
    return [Tap(tap.position, tap.weight, (tap.position >= 0) & (tap.position < extent)) for tap in taps]


def sample(x: Buffer, leading: Sequence[Int | Scalar], taps: Sequence[Sequence[Tap]], combine: str = "add") -> Scalar:
    """The weighted elements at every combination of the taps of the last dimensions, combined."""
    terms = []
    for corner in itertools.product(*taps):
        there = all_of(tap.there for tap in corner)
        extents = x.shape[len(leading) :]
        places = [checked(clamped(tap.position, n), n, there) for tap, n in zip(corner, extents, strict=True)]
        weight = reduce(Scalar.__mul__, (tap.weight for tap in corner))
        terms.append(select(there, x.load([*leading, *places], there) * weight, 0))
    return reduce(lambda left, right: apply(combine, left, right), terms)
