"""Vectors that lie wholly inside the guards of their reads: all but the border of a stencil or of a padded array."""

from collections import Counter
from dataclasses import dataclass

from workbench.ir import Axis, Int, Scalar, Stage
from workbench.ir.integers import axes_of, split_linear, terms_of
from workbench.ir.scalar import FALSE, TRUE, all_of, as_scalar, conjuncts, rewrite
from workbench.ir.simplify import simplify, simplify_node


@dataclass(frozen=True)
class Interior:
    """Where `test` holds, `stage` does the same as the original, with plain loads in place of masked ones."""

    test: Scalar
    stage: Stage


def _margin(condition: Scalar) -> Int | None:
    """For a bound on an index: a number that is not negative exactly where it holds."""
    if condition.op not in ("lt", "le"):
        return None
    left, right = (arg.integer for arg in condition.args)
    return None if left is None or right is None else right - left - int(condition.op == "lt")


def _in_every_lane(margin: Int, lane: Axis) -> tuple[Int, int] | None:
    """`(index, offset)` such that the margin is negative in no lane exactly if `index + offset >= 0`."""
    slope, rest = split_linear(margin, lane)
    if not isinstance(slope, int) or lane in axes_of(rest):
        return None
    constant = terms_of(rest).get((), 0)
    return rest - constant, constant + min(slope, 0) * (lane.extent - 1)  # type: ignore[return-value]


def _common_bounds(stage: Stage, lane: Axis) -> dict[Int, int]:
    """The tightest offset for each index, over the commonest guards that leave room for a vector between them."""
    bounds: dict[Int, int] = {}
    for guard, _ in Counter(load.guard for load in stage.loads if lane in load.guard.axes).most_common():
        tighter = dict(bounds)
        for part in conjuncts(guard):
            if (margin := _margin(part)) is not None and (bound := _in_every_lane(margin, lane)):
                tighter[bound[0]] = min(tighter.get(bound[0], bound[1]), bound[1])
        if all(offset + tighter.get(-index, -offset) >= 0 for index, offset in tighter.items()):
            bounds = tighter
    return bounds


def interior(stage: Stage, lane: Axis) -> Interior | None:
    if stage.bound_axes or not (bounds := _common_bounds(stage, lane)):
        return None

    def follows(margin: Int) -> bool:
        bound = _in_every_lane(margin, lane)
        return bound is not None and bound[0] in bounds and bounds[bound[0]] <= bound[1]

    def assuming(node: Scalar) -> Scalar:
        if (margin := _margin(node)) is None:
            return simplify_node(node)
        return TRUE if follows(margin) else FALSE if follows(-1 - margin) else node

    test = simplify(all_of(as_scalar(index + offset) >= 0 for index, offset in bounds.items()))
    return None if test is FALSE else Interior(test, stage.map(lambda root: rewrite(root, assuming)))
