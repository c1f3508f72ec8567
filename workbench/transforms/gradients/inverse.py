"""Turning an access around: from "this point reads that element" to "these points read this element"."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

from workbench.ir import Axis, Int, Scalar, Shape, integers
from workbench.ir.integers import axes_of, calls_of, is_nonnegative, is_within, product, recombine, split_linear
from workbench.ir.kernel import loop_over, unused_names
from workbench.ir.scalar import all_of, as_scalar, conjuncts, inside
from workbench.ir.simplify import simplify, substitute


@dataclass(frozen=True)
class Inverse:
    """The element at `index` is touched by the point `places`, at each value of `free` for which `guard` holds."""

    index: tuple[Int, ...]
    free: tuple[Axis, ...]
    places: dict[Axis, Int]
    guard: Scalar


def invert(axes: Sequence[Axis], positions: Sequence[Scalar], shape: Shape) -> Inverse | None:
    """Solve `positions == index` for the axes. None if a position is data, or folds back on itself.

    >>> y, tap = Axis("y", 6), Axis("tap", 3)
    >>> found = invert([y, tap], [as_scalar(y + tap)], (8,))
    >>> found.index, found.places[y], found.free
    ((at,), at - tap, (tap,))
    """
    affine = [position.integer for position in positions if position.integer is not None]
    return _Solver(axes).solve(affine, shape) if len(affine) == len(positions) else None


def _rejoined(equations: list[tuple[Int, Int, Int]]) -> list[tuple[Int, Int, Int]]:
    """A reshape reads at `n // w` and `n % w`; together these say what n is."""
    for (high, high_place, rows), (low, low_place, width) in permutations(equations, 2):
        joined = recombine(high * width + low)
        if len(calls_of(joined)) < len(calls_of(high * width + low)):
            others = [each for each in equations if each not in ((high, high_place, rows), (low, low_place, width))]
            return _rejoined([(joined, high_place * width + low_place, rows * width), *others])
    return equations


class _Solver:
    def __init__(self, axes: Sequence[Axis]) -> None:
        self.unknown = list(axes)
        self.names = {axis.name for axis in axes}
        self.places: dict[Axis, Int] = {axis: axis for axis in axes}
        self.zeros: list[Int] = []  # the equations that are left, each as an expression that must be 0
        self.conditions: list[Scalar] = []

    def new_axis(self, stem: str, extent: Int) -> Int:
        self.names.add(name := next(unused_names(stem, self.names)))
        return loop_over(name, extent)

    def solve(self, positions: Sequence[Int], shape: Shape) -> Inverse | None:
        index: list[Int] = []
        equations: list[tuple[Int, Int, Int]] = []
        for position, extent in zip(positions, shape, strict=True):
            if isinstance(position, Axis) and position in self.unknown and position.extent == extent:
                self.unknown.remove(position)
                index.append(position)
            else:
                index.append(self.new_axis("at", extent))
                equations.append((position, index[-1], extent))
        self.zeros = [position - place for position, place, _ in _rejoined(equations)]
        while self.zeros:
            if not any(self.settle(zero) for zero in list(self.zeros)):
                return None
        guard = simplify(all_of(self.conditions))
        return Inverse(tuple(index), tuple(self.unknown), self.places, all_of(dict.fromkeys(conjuncts(guard))))

    def settle(self, zero: Int) -> bool:
        """Make progress on one equation, if there is a way."""
        mentioned = [axis for axis in self.unknown if axis in axes_of(zero)]
        if not mentioned:
            self.zeros.remove(zero)
            self.conditions.append(as_scalar(zero).eq(0))
            return True
        return self.split_digits(zero) or self.isolate(zero, mentioned)

    def replace(self, axis: Axis, value: Int) -> None:
        self.unknown.remove(axis)
        self.places = {old: integers.substitute(place, {axis: value}) for old, place in self.places.items()}
        self.zeros = [integers.substitute(zero, {axis: value}) for zero in self.zeros]
        self.conditions = [substitute(condition, {axis: value}) for condition in self.conditions]
        self.conditions.append(inside(value, axis.extent))

    def split_digits(self, zero: Int) -> bool:
        """Where an axis is divided, loop over its quotient and its remainder instead."""
        for call in calls_of(zero):
            axis, width = call.left, call.right
            if call.kind in ("div", "mod") and isinstance(axis, Axis) and axis in self.unknown and not axes_of(width):
                high = self.new_axis(f"{axis.name}_high", integers.ceil_div(axis.extent, width))
                low = self.new_axis(f"{axis.name}_low", width)
                self.unknown += [digit for digit in (high, low) if isinstance(digit, Axis)]
                self.replace(axis, high * width + low)
                return True
        return False

    def isolate(self, zero: Int, mentioned: list[Axis]) -> bool:
        linear = []
        for axis in mentioned:
            for sign in (1, -1):
                slope, rest = split_linear(sign * zero, axis)
                if slope != 0 and not axes_of(slope) and is_nonnegative(slope) and axis not in axes_of(rest):
                    linear.append((axis, slope, rest))
        if not linear:
            return False
        self.zeros.remove(zero)
        for axis, slope, rest in linear:
            lower = self.unknown_part(rest)
            if is_within(lower, slope):
                # The other unknowns are lower digits, so division tells them apart and nothing is left to sum over.
                self.zeros.append(lower - (lower - rest) % slope)
                self.replace(axis, (lower - rest) // slope)
                return True
        # The axes that stay are summed over, so they should be the short ones: a window's taps.
        axis, slope, rest = max(linear, key=lambda case: case[0].extent if isinstance(case[0].extent, int) else 1 << 62)
        self.conditions.append(as_scalar(-rest % slope).eq(0))
        self.replace(axis, -rest // slope)
        return True

    def unknown_part(self, value: Int) -> Int:
        terms = (coefficient * product(monomial) for monomial, coefficient in integers.terms_of(value).items())
        return integers.total(term for term in terms if not axes_of(term).isdisjoint(self.unknown))
