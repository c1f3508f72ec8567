"""Operators whose results are as long as the data makes them."""

import math

from workbench.frontends.onnx.operators.checks import require_shape
from workbench.frontends.onnx.registry import lowers
from workbench.ir import Scalar
from workbench.ir.integers import product
from workbench.ir.scalar import apply, as_scalar, const, select
from workbench.ir.types import INT64
from workbench.ops import Fill, Gather, GatherElements, Iota, Scan, ScatterElements, Sort, Tensor
from workbench.ops.broadcasting import normalize_axis
from workbench.ops.control import Body, Trip, computed_extents, loop, size_tensor
from workbench.ops.tensor import concat, pointwise, primitive, where


def _numbering(x: Tensor, axis: int = 0) -> Tensor:
    return Tensor.of(x.graph, Iota(x.shape[axis]))


def _take(x: Tensor, positions: Tensor, axis: int = 0) -> Tensor:
    return x.apply(Gather(axis), positions)


def _placed(values: Tensor, positions: Tensor, spare: int = 0) -> Tensor:
    room = Tensor.of(values.graph, Fill(const(0, INT64), (values.shape[0] + spare,)))
    return room.apply(ScatterElements(), positions, values)


def _argsort(x: Tensor) -> Tensor:
    return Tensor.all_of(x.graph, Sort(0), x)[1]


def positions_of(mask: Tensor) -> Tensor:
    """Where a boolean tensor holds, as row-major positions."""
    flat = mask.reshape([mask.type.size])
    ones = flat.cast(INT64)
    # The others all land in one spare place at the end.
    places = where(flat, ones.apply(Scan("add", 0, exclusive=True)), size_tensor(mask.graph, mask.type.size))
    packed = _placed(_numbering(flat), places, spare=1)
    (count,) = computed_extents(ones.sum())
    return _take(packed, Tensor.of(mask.graph, Iota(count)))


def _coordinates(positions: Tensor, of: Tensor) -> list[Tensor]:
    def along(dimension: int) -> Tensor:
        stride, extent = as_scalar(product(of.shape[dimension + 1 :])), as_scalar(of.shape[dimension])
        return pointwise("coordinate", lambda position: apply("mod", position / stride, extent), positions)

    return [along(dimension) for dimension in range(of.rank)]


@lowers("NonZero")
def nonzero(x: Tensor) -> Tensor:
    positions = positions_of(x.cast(bool))
    if x.rank == 0:
        return Tensor.of(x.graph, Fill(const(0, INT64), (0, *positions.shape)))
    return concat([each.unsqueeze([0]) for each in _coordinates(positions, x)], 0)


def _flat_unless_along(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    return (x.reshape([x.type.size]), 0) if axis is None else (x, normalize_axis(axis, x.rank))


@lowers("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    require_shape(condition, "condition", [None])
    source, along = _flat_unless_along(x, axis)
    return _take(source, positions_of(condition.slice({0: (0, source.shape[along], 1)})), along)


def _row_order(rows: Tensor) -> Tensor:
    """Lexicographic and stable: one stable sort for each column, from the last."""
    count, columns = rows.shape
    if columns == 1:
        return _argsort(rows.reshape([count]))

    def step(body: Body, trip: Tensor, carried: list[Tensor]) -> Trip:
        (order,) = carried
        column = _take(body.capture(rows), -1 - trip, 1)
        return Trip([_take(order, _argsort(_take(column, order)))])

    return loop(rows.graph, columns, [_numbering(rows)], step)[0]


@lowers("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    source, along = _flat_unless_along(x, axis)
    others = [d for d in range(source.rank) if d != along]
    rows = source.transpose([along, *others]).reshape([source.shape[along], product(source.shape[d] for d in others)])
    order, number = _row_order(rows), _numbering(rows)
    arranged = _take(rows, order)
    differs = pointwise("differs", lambda a, b: a.ne(b) & (a.eq(a) | b.eq(b)), arranged, _take(arranged, number - 1))
    is_first = (differs.cast(INT64).sum([1]) > 0) | (number < 1)
    starts = positions_of(is_first)
    ends = _take(concat([starts, size_tensor(x.graph, rows.shape[:1])], 0), _numbering(starts) + 1)
    firsts, counts = _take(order, starts), ends - starts
    groups = _placed(is_first.cast(INT64).apply(Scan("add", 0)) - 1, order)
    if not sorted:
        seen = _argsort(firsts)
        firsts, counts, groups = (
            _take(firsts, seen),
            _take(counts, seen),
            _take(_placed(_numbering(seen), seen), groups),
        )
    return [_take(source, firsts, along), firsts, groups, counts]


def _box_sides(boxes: Tensor, centred: int) -> list[Tensor]:
    """The low and the high side along one direction, then along the other: each [batch, box]."""
    parts = [boxes.slice({2: (k, k + 1, 1)}).squeeze([2]) for k in range(4)]
    pairs = list(zip(parts[:2], parts[2:], strict=True))
    if centred:
        return [centre + size * half for centre, size in pairs for half in (-0.5, 0.5)]
    return [primitive(op, *pair) for pair in pairs for op in ("min", "max")]


def _overlaps(threshold: Scalar, *sides: Scalar) -> Scalar:
    def area(top: Scalar, bottom: Scalar, left: Scalar, right: Scalar) -> Scalar:
        return apply("max", bottom - top, 0) * apply("max", right - left, 0)

    mine, theirs = sides[:4], sides[4:]
    shared = area(*map(apply, ("max", "min") * 2, mine, theirs))
    return (shared > 0) & (shared / (area(*mine) + area(*theirs) - shared) > threshold)


@lowers("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    """Each trip takes the best box that is left in every class of every image."""
    require_shape(boxes, "boxes", [None, None, 4])
    require_shape(scores, "scores", [boxes.shape[0], None, boxes.shape[1]])
    graph, count = scores.graph, scores.shape[2]
    sides = _box_sides(boxes, center_point_box)
    limit = (iou_threshold or Tensor.constant(graph, 0, boxes.dtype)).reshape([]).cast(boxes.dtype)

    def step(body: Body, trip: Tensor, carried: list[Tensor]) -> Trip:
        (alive,), own = carried, body.capture(scores)
        number = _numbering(own, 2)
        top = where(alive, own, -math.inf).reduce("max", [2], keepdims=True)
        best = pointwise("best", lambda ok, i: select(ok, i, count), alive & (own >= top), number).reduce("min", [2])
        found = best < size_tensor(body.graph, count)
        chosen = [body.capture(side).apply(GatherElements(1), where(found, best, 0)).unsqueeze([2]) for side in sides]
        others = [body.capture(side).unsqueeze([1]) for side in sides]
        beaten = pointwise("overlaps", _overlaps, body.capture(limit), *chosen, *others)
        left = alive & primitive("not", beaten | primitive("eq", number, best.unsqueeze([2])))
        return Trip([left], [where(found, best, -1)], left.cast(INT64).sum() > 0)

    eligible = scores >= -math.inf if score_threshold is None else scores > score_threshold.reshape([])
    trips = 0 if most is None else primitive("min", most.reshape([]), size_tensor(graph, count))
    picks = loop(graph, trips, [eligible], step)[1].transpose([1, 2, 0])
    positions = positions_of(picks >= 0)
    columns = [*_coordinates(positions, picks)[:2], _take(picks.reshape([picks.type.size]), positions)]
    return concat([column.unsqueeze([1]) for column in columns], 1)
