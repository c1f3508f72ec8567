"""Order statistics. NaN counts as the greatest value, and equal elements keep their order, as in NumPy.

Sorting needs no primitive of its own. A radix sort takes a number of passes that depends on the element type and not
on the length, so it is a fixed list of scans and scatters, for symbolic lengths too.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from workbench.ir import Axis, Buffer, Int, Kernel, Operator, Requirement, Scalar, Stage
from workbench.ir.integers import ceil_div, minimum
from workbench.ir.kernel import grid, loop_over, real_axes, stage, store
from workbench.ir.scalar import TRUE, as_scalar, checked, const, guarded, guarded_or, inside, reduce, select
from workbench.ir.simplify import simplify
from workbench.ir.types import FLOAT32, INT32, INT64, is_float, value_range
from workbench.ops.broadcasting import with_item
from workbench.ops.reductions import Stages
from workbench.ops.views import first_that_holds

type Row = Callable[[Int | Scalar], Scalar]  # the element at a position

_SHORT_ROW = 256  # up to here, comparing all pairs in vectors beats a radix sort
_FEW = 5  # and up to here, a pass for each result beats both
_GROUP, _LONG_PASSES = 32, 1 << 14  # from so many keys times results on, looking at groups first pays
_LONG_ROW, _LONG_GROUP = 1 << 16, 1 << 12
_SORT_BITS, _SELECT_BITS = 4, 8
_BLOCK, _WORD = (1 << _SORT_BITS) - 1, np.dtype(np.uint64)


@dataclass(frozen=True)
class ArgReduce(Operator):
    """The position of the first (or `last`) `max` or `min` along one dimension, as int64. NaN wins."""

    kind: str
    axis: int
    keepdims: bool = False
    last: bool = False

    @property
    def label(self) -> str:
        return f"arg{self.kind}"

    def define(self, *inputs: Buffer) -> Kernel:
        (x,) = inputs
        index = grid(x.shape)
        along, length, stages = index[self.axis], x.shape[self.axis], Stages()

        def row(position: Int | Scalar) -> Scalar:
            return x[with_item(index, self.axis, position)]

        if isinstance(length, int) and length >= _LONG_ROW:  # the second pass then reads just the group that wins
            group, member = Axis("group", ceil_div(length, _LONG_GROUP)), Axis("member", _LONG_GROUP)
            start = minimum(_LONG_GROUP * group, length - _LONG_GROUP)  # the last one overlaps
            peak = stages.keep("peaks", reduce(self.kind, [member], row(start + member)), [group])
            best = stages.keep("best", reduce(self.kind, [group], peak))
            first = stages.keep("first", self.winner(peak, best, group, as_scalar(start), length - _LONG_GROUP))
            at = checked(first + member, length)
            position = first + self.winner(row(at), best, member, as_scalar(member), _LONG_GROUP - 1)
        else:
            best = stages.keep("best", reduce(self.kind, [along], row(along)))
            position = self.winner(row(along), best, along, as_scalar(along), length - 1)
        kept = [*index[: self.axis], *[0] * self.keepdims, *index[self.axis + 1 :]]
        result = Buffer("out0", INT64, (*x.shape[: self.axis], *[1] * self.keepdims, *x.shape[self.axis + 1 :]))
        return Kernel(inputs, (result,), real_axes(kept), (*stages.stages, stage((), store(result, kept, position))))

    def winner(self, element: Scalar, best: Scalar, along: Int, place: Scalar, greatest: Int) -> Scalar:
        """The first or last `place` at which an element is the best."""
        wins = element.eq(best) | element.ne(element) if is_float(element.dtype) else element.eq(best)
        return reduce("max" if self.last else "min", [along], select(wins, place, 0 if self.last else greatest))

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        yield Requirement(1, "<=", inputs[0].shape[self.axis], f"{self.label} needs at least one element")


def sort_key(value: Scalar) -> Scalar:
    """An unsigned integer in the same order as the value."""
    if is_float(value.dtype):
        wide = value if value.dtype.itemsize >= 4 else value.cast(FLOAT32)
        signed, unsigned = (np.dtype(f"{kind}{wide.dtype.itemsize}") for kind in "iu")
        bits = (wide + 0.0).bitcast(signed)  # adding zero makes the two zeros one
        flipped = select(bits < 0, ~bits, bits | value_range(signed)[0])
        return select(wide.ne(wide), -1, flipped).bitcast(unsigned)
    unsigned = np.dtype(f"u{value.dtype.itemsize}")
    if value.dtype.kind != "i":
        return value.cast(unsigned)
    return (value ^ value_range(value.dtype)[0]).bitcast(unsigned)


class _Sorter:
    """Collects the stages that sort one row. An order is a row of positions in the unsorted one."""

    def __init__(self, key: Row, length: Int, stages: list[Stage]) -> None:
        self.stages, self.length = stages, length
        i = Axis("i", length)
        self.keys = self.keep("keys", [i], key(i))
        self.width = 8 * self.keys.dtype.itemsize

    def local(self, stem: str, value: Scalar, *shape: Int) -> Buffer:
        return Buffer(f"{stem}{len(self.stages)}", value.dtype, shape)

    def keep(self, stem: str, axes: list[Axis], value: Scalar, *, running: bool = False) -> Buffer:
        local = self.local(stem, value, *(axis.extent for axis in axes))
        how = {"combine": "add", "running": axes[-1]} if running else {}
        self.stages.append(stage(axes, store(local, axes, value, **how)))
        return local

    def place(self, i: Axis, position: Scalar, value: Scalar, room: Int) -> Row:
        order = self.local("order", value, room)
        self.stages.append(stage([i], store(order, [checked(position, room)], value)))
        return lambda at: checked(order[at], self.length)

    def smallest(self, count: Int) -> Row:
        """The positions of the `count` smallest keys, in their own order. Histograms find the last, digit by digit."""
        i, digit = Axis("i", self.length), Axis("digit", 1 << _SELECT_BITS)
        key, cut, wanted = self.keys[i], const(0, self.keys.dtype), as_scalar(count)
        for shift in reversed(range(0, self.width, _SELECT_BITS)):
            counts = self.keep("counts", [digit], as_scalar(0))
            offset = (key ^ cut) >> shift  # a digit, for keys that start with the digits found so far
            counted = (offset <= digit.extent - 1).cast(INT64)
            bucket = checked(offset & (digit.extent - 1), digit.extent)
            self.stages.append(stage([i], store(counts, [bucket], counted, combine="add")))
            totals = self.keep("totals", [digit], counts[digit], running=True)
            below = totals[digit] < wanted
            found = reduce("add", [digit], below.cast(INT64)).cast(cut.dtype)
            cut = self.keep("cut", [], cut | (found << shift))[()]
            wanted = self.keep("wanted", [], wanted - reduce("add", [digit], select(below, counts[digit], 0)))[()]
        ties = self.keep("ties", [i], key.eq(cut).cast(INT64), running=True)
        chosen = (key < cut) | (key.eq(cut) & (ties[i] <= wanted))
        taken = self.keep("taken", [i], chosen.cast(INT64), running=True)
        # The others all land in one spare place.
        return self.place(i, select(chosen, taken[i] - 1, count), as_scalar(i), count + 1)

    def one_by_one(self, count: int) -> Row:
        """The order of the few smallest keys. Each is the least of those that come after the one before."""
        i = Axis("i", self.length)
        key, remains, cases = self.keys[i], TRUE, []
        for _ in range(count):
            least = self.keep("least", [], reduce("min", [i], select(remains, key, value_range(key.dtype)[1])))[()]
            first = self.keep("first", [], reduce("min", [i], select(remains & key.eq(least), i, self.length)))[()]
            remains = (key > least) | (key.eq(least) & (first < i))
            cases.append(first)
        return lambda at: checked(
            first_that_holds([(as_scalar(at).eq(k), c) for k, c in enumerate(cases)]), self.length
        )

    def order(self, count: Int) -> Row:
        """The order of the first `count`, by whichever method suits the sizes."""
        if isinstance(count, int) and count > 0 and count != self.length:
            if isinstance(self.length, int) and self.length >= max(2 * _GROUP * count, _LONG_PASSES // count):
                return self.from_best_groups(count)
            if count <= _FEW:
                return self.one_by_one(count)
        if _is_short(self.length):
            return self.by_counting(as_scalar, self.length)
        candidates = as_scalar if count == self.length else self.smallest(count)
        return (self.by_counting if _is_short(count) else self.by_digits)(candidates, count)

    def from_best_groups(self, count: int) -> Row:
        """The smallest keys lie in the groups with the smallest minima, which one pass in vectors finds."""
        last = value_range(self.keys.dtype)[1]
        groups, member = ceil_div(self.length, _GROUP), Axis("member", _GROUP)

        def key(position: Int | Scalar) -> Scalar:
            """The padding comes last and has the greatest key, so it is never chosen."""
            return guarded_or(self.keys[position], simplify(as_scalar(position) < self.length), last)

        minima = _Sorter(lambda group: reduce("min", [member], key(_GROUP * group + member)), groups, self.stages)
        best = minima.smallest(count)

        def position(at: Int | Scalar) -> Scalar:
            return simplify(best(as_scalar(at) // _GROUP) * _GROUP + as_scalar(at) % _GROUP)

        among = _Sorter(lambda at: key(position(at)), count * _GROUP, self.stages)
        order = among.order(count)
        return lambda at: checked(position(order(at)), self.length)

    def by_counting(self, order: Row, count: Int) -> Row:
        i, j = Axis("i", count), Axis("j", count)
        keys = self.keep("keys", [i], self.keys[order(i)])
        before = (keys[j] < keys[i]) | (keys[j].eq(keys[i]) & (as_scalar(j) < i))
        ranks = self.keep("ranks", [i], reduce("add", [j], before.cast(INT32)))
        return self.place(i, ranks[i], order(i), count)

    def by_digits(self, order: Row, count: Int) -> Row:
        """One word counts all 16 digits within a block of 15 keys, so a single scan ranks them there."""
        block, j = Axis("block", ceil_div(count, _BLOCK)), Axis("j", _BLOCK)
        digit, other = (Axis(name, 1 << _SORT_BITS) for name in ("digit", "other"))
        i, room = _BLOCK * block + j, _BLOCK * block.extent
        keys, spare_keys = (Buffer(name, self.keys.dtype, (room,)) for name in ("sorted_keys", "spare_keys"))
        places, spare_places = (Buffer(name, INT64, (room,)) for name in ("places", "spare_places"))
        seen, totals = Buffer("seen", _WORD, (block.extent, _BLOCK)), Buffer("block_totals", _WORD, (block.extent,))
        ends, starts = Buffer("ends", INT64, (digit.extent, block.extent)), Buffer("starts", INT64, (digit.extent,))

        def counted(word: Scalar, of: Scalar) -> Scalar:
            return ((word >> (of.cast(_WORD) * _SORT_BITS)) & _BLOCK).cast(INT64)

        # The padding starts last and has the greatest key, so it stays last.
        real = simplify(inside(each := Axis("i", room), count))
        first = guarded_or(self.keys[order(each)], real, value_range(keys.dtype)[1])
        self.stages.append(stage([each], store(keys, [each], first), store(places, [each], guarded(order(each), real))))
        for shift in range(0, self.width, _SORT_BITS):
            own = ((keys[i] >> shift) & (digit.extent - 1)).cast(INT64)
            one, at = const(1, _WORD) << (own.cast(_WORD) * _SORT_BITS), checked(own, digit.extent)
            lower = (as_scalar(other) < digit) & (as_scalar(count) > 0)
            place = checked(starts[at] + ends[at, block] - counted(totals[block] - seen[block, j], own) - 1, room)
            in_block = counted(totals[block], as_scalar(digit))
            self.stages += [
                stage([block, j], store(seen, [block, j], one, combine="add", running=j)),
                stage([block], store(totals, [block], seen[block, _BLOCK - 1])),
                stage([digit, block], store(ends, [digit, block], in_block, combine="add", running=block)),
                stage(
                    [digit], store(starts, [digit], reduce("add", [other], ends.load([other, block.extent - 1], lower)))
                ),
                stage([block, j], store(spare_keys, [place], keys[i]), store(spare_places, [place], places[i])),
            ]
            keys, spare_keys, places, spare_places = spare_keys, keys, spare_places, places
        return lambda at: checked(places[at], self.length)


def _is_short(length: Int) -> bool:
    return isinstance(length, int) and length <= _SHORT_ROW


@dataclass(frozen=True)
class Sort(Operator):
    """The first `count` (by default all) elements along one dimension in sorted order, and their int64 positions."""

    axis: int
    descending: bool = False
    count: Int | None = None

    @property
    def label(self) -> str:
        return "sort" if self.count is None else "top_k"

    def define(self, *inputs: Buffer) -> Kernel:
        (x,) = inputs
        index, length = grid(x.shape, "row"), x.shape[self.axis]
        count = length if self.count is None else self.count

        def key(position: Int | Scalar) -> Scalar:
            ascending = sort_key(x[with_item(index, self.axis, position)])
            return ~ascending if self.descending else ascending

        sorter, place = _Sorter(key, length, []), loop_over("k", count)
        position = sorter.order(count)(place)

        shape = tuple(with_item(x.shape, self.axis, count))
        values, positions = Buffer("out0", x.dtype, shape), Buffer("out1", INT64, shape)
        target = with_item(index, self.axis, place)
        last = stage(
            [place], store(values, target, x[with_item(index, self.axis, position)]), store(positions, target, position)
        )
        outer = real_axes(index[: self.axis] + index[self.axis + 1 :])
        return Kernel(inputs, (values, positions), outer, (*sorter.stages, last))

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        if self.count is not None:
            reason = f"{self.count} elements cannot be taken along axis {self.axis} of {inputs[0].type}"
            yield Requirement(0, "<=", self.count, reason)
            yield Requirement(self.count, "<=", inputs[0].shape[self.axis], reason)
