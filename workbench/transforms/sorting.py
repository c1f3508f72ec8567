"""Sorting by a bitonic network, whose comparisons do not depend on the data and so run in vectors.

Two sorted runs merge when the second is read backwards and then, for distances that halve down to 1, each element is
ordered with the one at that distance. A pass over the row takes three distances, with eight elements in registers.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from workbench.analysis.machine import Gpu
from workbench.errors import NotApplicable
from workbench.ir import Axis, Buffer, DType, Int, Node, Scalar, Stage
from workbench.ir.integers import evaluate, product
from workbench.ir.kernel import extents, grid, loop_over, real_axes, stage, store
from workbench.ir.scalar import apply, const, guarded_or, inside, select
from workbench.ir.simplify import simplify
from workbench.ir.types import FLOAT32, FLOAT64, value_range
from workbench.ops import Sort
from workbench.ops.broadcasting import with_item
from workbench.transforms.base import AtNode, Draft, Keeps
from workbench.transforms.surgery import Operation

type Row = Callable[[Int], Scalar]

_WAYS = 8
_LONGEST_BLOCK, _SHORTEST_BLOCK = 1 << 12, 64
_LEAST_BLOCKS = 16  # to fill the lanes
_LEAST_ELEMENTS = 1 << 12  # for fewer, the time saved is less than the time to compile


def _turned(bits: Scalar) -> Scalar:
    """Negative floats order the other way round than their bits."""
    return select(bits < 0, bits ^ value_range(bits.dtype)[1], bits)


def _key(value: Scalar) -> Scalar:
    """An integer in the same order, which keeps every bit. Negative NaNs wrap round to the top."""
    if value.dtype.kind != "f":
        return value
    return _turned(value.bitcast(np.dtype(f"i{value.dtype.itemsize}"))) - ((1 << np.finfo(value.dtype).nmant) - 1)


def _value(key: Scalar, dtype: DType) -> Scalar:
    return _turned(key + ((1 << np.finfo(dtype).nmant) - 1)).bitcast(dtype) if dtype.kind == "f" else key


def _merged(keys: Sequence[Scalar]) -> list[Scalar]:
    if not (half := len(keys) // 2):
        return list(keys)
    pairs = list(zip(keys[:half], keys[half:], strict=True))
    return [key for op in ("min", "max") for key in _merged([apply(op, *pair) for pair in pairs])]


def _sorted(keys: Sequence[Scalar]) -> list[Scalar]:
    half = len(keys) // 2
    return _merged(_sorted(keys[:half]) + _sorted(keys[half:])[::-1]) if half else list(keys)


def _padding(dtype: DType) -> Scalar:
    return const(value_range(dtype)[1], dtype)


def _padded(key: Scalar, position: Int, length: Int) -> Scalar:
    return guarded_or(key, simplify(inside(position, length)), _padding(key.dtype))


@dataclass(frozen=True)
class Pass:
    """Orders so many `ways` of each `run` with each other. The first of a merge reads its second half `backwards`."""

    run: int
    ways: int
    backwards: bool

    def results(self, length: int, row: Row, mirror: Row) -> tuple[list[Int], dict[Int, Scalar]]:
        """A stage's axes, and the key for each position. Where an element is a block, `mirror` reads it backwards."""
        gap, half = self.run // self.ways, self.ways // 2
        number, place = loop_over("run", length // self.run), loop_over("place", gap)
        positions = [self.run * number + gap * way + place for way in range(self.ways)]
        keys = list(map(row, positions))
        if self.backwards:
            keys[half:] = (mirror(self.run * (number + 1) - 1 - gap * way - place) for way in range(half))
        return [number, place], dict(zip(positions, _merged(keys), strict=True))


def _passes(run: int, down_to: int, *, backwards: bool) -> Iterator[Pass]:
    while run > down_to:
        yield Pass(run, ways := min(_WAYS, run // down_to), backwards)
        run, backwards = run // ways, False


def _doublings(start: int, end: int) -> list[int]:
    """The runs from twice `start` to the first that holds `end`."""
    return [start << times for times in range(1, (-(-end // start) - 1).bit_length() + 1)]


def _in_cache(key: Scalar, i: Axis, room: int, *, sorts: bool) -> tuple[list[Stage], Scalar]:
    """Stages that sort `key` along `i` within locals, or else finish its merge; and the result at `i`."""
    keys, spare = (Buffer(name, key.dtype, (room,)) for name in ("keys", "spare_keys"))
    stages = [stage([i], store(keys, [i], key))]
    if room != i.extent:
        rest = loop_over("i", room - i.extent)
        stages.append(stage([rest], store(keys, [i.extent + rest], _padding(key.dtype))))
    passes = list(_passes(room, 1, backwards=False))
    if sorts:
        first, passes = (
            min(_WAYS, room),
            [p for run in _doublings(_WAYS, room) for p in _passes(run, 1, backwards=True)],
        )
        number = loop_over("run", room // first)
        places = [first * number + way for way in range(first)]
        ordered = zip(places, _sorted([keys[at] for at in places]), strict=True)
        stages.append(stage([number], *(store(spare, [at], each) for at, each in ordered)))
        keys, spare = spare, keys
    for each in passes:
        axes, results = each.results(room, keys.__getitem__, keys.__getitem__)
        stages.append(stage(axes, *(store(spare, [at], result) for at, result in results.items())))
        keys, spare = spare, keys
    return stages, keys[i]


class Blocks:
    """A long row as blocks. Long distances take a pass through memory, and the rest one for each block, in cache."""

    def __init__(self, operation: Operation, rows: Sequence[Axis], block: int) -> None:
        self.operation, self.rows, self.block, self.i = operation, rows, block, Axis("i", block)

    def add(
        self, label: str, count: Int, axes: Sequence[Int], stages: Sequence[Stage], results: dict[Int, Scalar]
    ) -> Buffer:
        """A node that writes so many blocks. `results` are formulas in `i`, by the number of the block."""
        (dtype,) = {key.dtype for key in results.values()}
        keys = self.operation.new_buffer(Buffer("keys", dtype, (*extents(self.rows), count, self.block)))
        last = stage([self.i], *(store(keys, [*self.rows, at, self.i], key) for at, key in results.items()))
        self.operation.add(real_axes([*self.rows, *axes]), [*stages, last], [keys], label)
        return keys

    def read(self, keys: Buffer, i: Int, number: Int) -> Scalar:
        return _padded(keys[[*self.rows, number, i]], number, keys.shape[-2])

    def in_cache(self, label: str, keys: Buffer, *, sorts: bool) -> Buffer:
        number = loop_over("block", count := keys.shape[-2])
        stages, key = _in_cache(self.read(keys, self.i, number), self.i, self.block, sorts=sorts)
        return self.add(label, count, [number], stages, {number: key})

    def sorted(self, row: Row, length: int) -> Buffer:
        number = loop_over("block", needed := -(-length // self.block))
        position = self.block * number + self.i
        keys = self.add("keys", needed, [number], [], {number: _padded(row(position), position, length)})
        keys = self.in_cache("sort blocks", keys, sorts=True)
        for run in _doublings(1, needed):
            count = needed + -needed % run
            for each in _passes(run, 1, backwards=True):
                forwards, backwards = (partial(self.read, keys, i) for i in (self.i, self.block - 1 - self.i))
                axes, results = each.results(count, forwards, backwards)
                keys = self.add("merge", count, axes, [], results)
            keys = self.in_cache("merge in blocks", keys, sorts=False)
        return keys


@dataclass(frozen=True)
class SortInVectors(AtNode):
    """Sort values by a network of minima and maxima, with a row or a block of one in each lane.

    It is for a sort whose positions are not used. Equal values may change places, so -0.0 comes before 0.0.
    """

    keeps = Keeps.ROUNDING
    differentiable = False
    benefit = "a network sorts in vectors"

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        if not isinstance(node.op, Sort) or isinstance(graph.machine, Gpu):
            return []
        return [cls(node.name)] if evaluate(node.kernel.inputs[0].type.size, graph.sizes) >= _LEAST_ELEMENTS else []

    def check(self, graph: Draft) -> None:
        node = graph[self.node]
        if not isinstance(node.op, Sort) or node.op.count is not None or node.op.descending:
            raise NotApplicable(f"{self.node} is not a whole, ascending sort that is still a library node")
        if graph.is_used(node.outputs[1]):
            raise NotApplicable(f"the positions that {self.node} finds are needed")
        found = graph.type(node.inputs[0])
        if not isinstance(length := found.shape[node.op.axis], int) or length < 2:
            raise NotApplicable(f"{self.node} needs rows of a fixed length of at least 2, not {length}")
        if found.dtype.kind not in "iu" and found.dtype not in (FLOAT32, FLOAT64):
            raise NotApplicable(f"{self.node} sorts {found.dtype}, not integers, float32 or float64")

    def rewrite(self, graph: Draft) -> None:
        operation = Operation(graph, node := graph[self.node])
        source, result = (operation.buffer(values[0]) for values in (node.inputs, node.outputs))
        assert isinstance(node.op, Sort)
        along, index = node.op.axis, grid(source.shape, "row")
        length, rows = evaluate(source.shape[along], {}), real_axes(with_item(index, along, 0))
        graph.remove(node)

        def row(position: Int) -> Scalar:
            return _key(source[with_item(index, along, position)])

        whole, i = _doublings(1, length)[-1], Axis("i", length)
        count = evaluate(product(axis.extent for axis in rows), graph.sizes)
        filling = 1 << (whole * count // _LEAST_BLOCKS).bit_length() >> 1
        if (block := min(_LONGEST_BLOCK, max(_SHORTEST_BLOCK, filling))) >= whole:
            stages, key = _in_cache(row(i), i, whole, sorts=True)
        else:
            stages, key = [], Blocks(operation, rows, block).sorted(row, length)[[*rows, i // block, i % block]]
        stages.append(stage([i], store(result, with_item(index, along, i), _value(key, result.dtype))))
        operation.add(rows, stages, [result])
