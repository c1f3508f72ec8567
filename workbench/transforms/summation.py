"""Cutting a long reduction into chunks, for threads to share and for the cache to hold."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from workbench.analysis.addressing import address, stride
from workbench.analysis.cost import node_cost
from workbench.analysis.machine import Gpu
from workbench.analysis.products import multiplies_matrices, read_count
from workbench.errors import NotApplicable
from workbench.ir import Axis, Buffer, Node, Scalar, Stage
from workbench.ir.builder import merged_origins
from workbench.ir.integers import ceil_div, evaluate, is_nonnegative, product
from workbench.ir.kernel import extents, loop_over, stage, store, unused_names
from workbench.ir.primitives import identity_of
from workbench.ir.scalar import apply, const, guarded, guarded_or, inside, loads, reduce, select
from workbench.ir.simplify import simplify, substitute
from workbench.transforms.base import Draft, Keeps, Transform
from workbench.transforms.scheduling import bounded
from workbench.transforms.surgery import Operation, apart, opened, value_number, with_replaced

_ROWS_A_CHUNK = 16  # few enough for the prefetcher and the TLB to follow, and enough to dwarf the partial results
_ROWS_READ_TWICE, _ROWS_IN_CACHE = 64, 8  # a chunk that two products share, and a group within it
_MOST_TURNS = 32
_STEPS_A_CHUNK = 1 << 14
_RESULTS_A_TILE, _STEPS_A_TILE = 256, 1 << 12  # on a GPU, for each block of a cluster
_PAGE_BYTES = 4096


def _near_divisor(extent: int, wanted: int) -> int:
    """A length near `wanted` that leaves no short last chunk, if there is one."""
    near = sorted(range(max(2, 2 * wanted // 3), 3 * wanted // 2 + 1), key=lambda length: abs(length - wanted))
    return next((length for length in near if extent % length == 0), max(wanted, 2))


@dataclass(frozen=True)
class SplitReduction(Transform):
    """Reduce each `chunk` of a reduction's first axis on its own, then the partial results.

    Threads can then share a reduction that has few results, and one down the columns of a matrix reads a few whole
    rows at a time.
    """

    node: str
    chunk: int = _ROWS_A_CHUNK

    keeps = Keeps.ROUNDING
    benefit = "threads share the reduction, and it reads memory in order"

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls(node.name)]

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        kernel = node.kernel
        if not kernel.is_map or len(kernel.stages[0].outermost_reductions) != 1:
            return []
        (reduction,) = kernel.stages[0].outermost_reductions
        first, *others = reduction.bound_axes
        length, inner, results = (
            evaluate(product(axis.extent for axis in axes), graph.sizes) for axes in ([first], others, kernel.axes)
        )
        wanted = 0
        if isinstance(graph.machine, Gpu):  # a block is the most that shares one result, or one tile of them
            together, steps = (_RESULTS_A_TILE, _STEPS_A_TILE) if multiplies_matrices(kernel) else (1, _STEPS_A_CHUNK)
            few = results < together * graph.machine.cores and length * inner >= 4 * _STEPS_A_CHUNK
            wanted = -(-steps // max(inner, 1)) if few else 0
        elif results < 4 * graph.machine.cores and length * inner >= 16 * _STEPS_A_CHUNK:
            wanted = _STEPS_A_CHUNK // max(inner, 1) + 1
        elif rows := cls.rows_of_a_tall_operand(graph, node, reduction):
            wanted = rows
        elif length >= 2 * _ROWS_READ_TWICE and cls.runs_down_columns(graph, node, reduction):
            sources = filter(None, map(graph.producer, node.inputs))
            shared = any(ShareChunks.propose(graph, source) for source in sources) and length >= 16 * _ROWS_READ_TWICE
            wanted = _ROWS_READ_TWICE if shared else _ROWS_A_CHUNK
        if not wanted or length < 4 * wanted:
            return []
        is_fixed = isinstance(first.extent, int) and not isinstance(graph.machine, Gpu)  # whose packs need even chunks
        return [cls(node.name, _near_divisor(length, wanted) if is_fixed else max(wanted, 2))]

    @staticmethod
    def rows_of_a_tall_operand(graph: Draft, node: Node, reduction: Scalar) -> int:
        """How many stay in cache, if tasks would each read their few columns of all its short rows from memory."""
        (first, *others), machine = reduction.bound_axes, graph.machine
        length, results = (evaluate(size, graph.sizes) for size in (first.extent, node.kernel.outputs[0].type.nbytes))
        tall = {load.data for load in loads(reduction) if load.index and load.index[0].integer is first}
        size = sum(evaluate(buffer.type.nbytes, graph.sizes) for buffer in tall)
        if others or machine.keeps_in_cache(size) or not 64 <= size // length < _PAGE_BYTES:
            return 0
        rows = machine.core_cache_bytes // 4 * length // size
        return rows if 8 * results < rows * size // length else 0

    @staticmethod
    def runs_down_columns(graph: Draft, node: Node, reduction: Scalar) -> bool:
        """Whether each step jumps a page within a large operand that is read just once."""
        layouts = dict(zip(node.kernel.inputs, graph.layouts(node), strict=False))
        for load in loads(reduction):
            size = evaluate(load.data.type.size, graph.sizes)
            if size * load.dtype.itemsize > 4 * graph.machine.core_cache_bytes and len(reduction.bound_axes) == 1:
                step = stride(address(load.data, layouts[load.data], load.index), reduction.bound_axes[0])
                far = step is not None and evaluate(step, graph.sizes) * load.dtype.itemsize >= _PAGE_BYTES
                if far and read_count(node.kernel, {load.data}, graph.sizes) <= size:
                    return True
        return False

    def check(self, graph: Draft) -> None:
        kernel = graph.computed(self.node).kernel
        if not kernel.is_map or len(kernel.stages[0].outermost_reductions) != 1:
            raise NotApplicable(f"{self.node} is not a map with one reduction")
        if not isinstance(self.chunk, int) or self.chunk < 2:
            raise NotApplicable(f"a chunk must be a whole number of at least 2, not {self.chunk!r}")

    def rewrite(self, graph: Draft) -> None:
        operation = Operation(graph, graph[self.node])
        part, (whole,) = operation.part, operation.part.stages
        (reduction,) = whole.outermost_reductions
        combiner, (first, *others) = reduction.data
        name = next(unused_names("chunk", {axis.name for axis in operation.node.kernel.all_axes}))
        chunk, step = Axis(name, ceil_div(first.extent, self.chunk)), Axis(first.name, self.chunk)
        position = self.chunk * chunk + step
        body, there = substitute(reduction.args[0], {first: position}), simplify(inside(position, first.extent))
        body = guarded_or(body, there, const(identity_of(combiner, body.dtype), body.dtype))

        index = [chunk, *(axis for axis in part.axes if axis in reduction.axes)]
        partial = operation.new_buffer(Buffer("partial", body.dtype, tuple(axis.extent for axis in index)))
        label = operation.node.label
        graph.remove(operation.node)
        chunks = stage((), store(partial, index, reduce(combiner, [step, *others], body)))
        operation.add(index, [chunks], [partial], f"{label} in chunks")
        rest = with_replaced(whole, {reduction: reduce(combiner, [chunk], partial[index])})
        graph.update(operation.add(part.axes, [rest], part.outputs), label=f"{label} of chunks")


def _in_turns(vector: Buffer, element: Scalar, consumer: Stage, inner: list[Axis], rows: int) -> Iterator[Stage]:
    """For each group: its elements of the vector, and then their terms, which join those of the groups before."""
    (total,) = consumer.reductions
    combiner, (step, *others) = total.data
    so_far = None
    for first in range(0, step.extent, rows):
        row = loop_over(step.name, min(rows, step.extent - first))
        yield stage([row], store(vector, [first + row], substitute(element, {step: first + row})))
        value = reduce(combiner, [row, *others], substitute(total.args[0], {step: first + row}))
        value = value if so_far is None else apply(combiner, so_far, value)
        if first + rows >= step.extent:
            yield stage(inner, *with_replaced(consumer, {total: value}).stores)
        else:
            sums = Buffer(f"sums{first // rows % 2}", total.dtype, extents(inner))
            yield stage(inner, store(sums, inner, value))
            so_far = sums[inner]


@dataclass(frozen=True)
class ShareChunks(Transform):
    """Compute a chunk's part of a vector just before the chunk needs it, so that two products read a matrix once.

    `consumer` comes from `SplitReduction`, as in `a.T @ (a @ x)`. The two take turns at so many `rows`.
    """

    producer: str
    consumer: str
    rows: int = _ROWS_IN_CACHE

    keeps = Keeps.ROUNDING

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        reader = graph.sole_reader(node.outputs[0]) if node.kernel.is_map else None
        if reader is None or not node.kernel.stages[0].reductions:
            return []
        moved = dict(zip(node.inputs, node_cost(graph, node, graph.setting).operand_bytes, strict=False))
        shared = max((moved[value] for value in node.inputs if value in reader.inputs), default=0)
        if shared <= (cache := graph.machine.core_cache_bytes):
            return []
        fitting = cache // 2 * evaluate(node.kernel.outputs[0].type.size, graph.sizes) // shared
        return [cls(node.name, reader.name, max(fitting // _ROWS_IN_CACHE, 1) * _ROWS_IN_CACHE)]

    def read(self, graph: Draft, operation: Operation) -> tuple[Scalar, Axis]:
        """The consumer's one read of the vector, and the axis within a chunk that it runs along."""
        producer, part = graph.computed(self.producer), operation.part
        vector = operation.buffer(producer.outputs[0])
        if not producer.kernel.is_map or len(producer.outputs) > 1 or len(producer.kernel.axes) != 1:
            raise NotApplicable(f"{producer.name} is not a map that gives one vector")
        reads = [load for each in part.stages for load in each.loads if load.data == vector]
        if len(reads) == 1 and operation.node.kernel.is_map and part.axes and len(part.stages[0].reductions) == 1:
            within = reads[0].axes - {part.axes[0]}
            plain = reads[0].axes != within and len(loads(reads[0])) == 1
            step = part.stages[0].bound_axes[0]
            if plain and within == {step} and is_nonnegative(_MOST_TURNS * self.rows - step.extent):
                return reads[0], step
        raise NotApplicable(f"{self.consumer} does not read {producer.outputs[0]!r} once, a short chunk at a time")

    def check(self, graph: Draft) -> None:
        bounded("the number of rows", self.rows, 1 << 20)
        self.read(graph, Operation(graph, graph.computed(self.consumer)))

    def rewrite(self, graph: Draft) -> None:
        producer, operation = graph[self.producer], Operation(graph, graph[self.consumer])
        (read, step), (chunk, *inner), (chunks,) = (
            self.read(graph, operation),
            operation.part.axes,
            operation.part.stages,
        )
        local = Buffer("part", read.dtype, (step.extent,))
        part = opened(producer.kernel, [value_number(operation.buffer(v)) for v in producer.inputs + producer.outputs])
        (writer,) = part.stages
        (result,) = writer.stores
        places = {axis: place for axis, place in zip(result.dense_axes or (), read.index, strict=True) if axis}
        element = substitute(result.value, {**apart(writer.bound_axes, [chunk, step]), **places})
        element = select(read.guard, guarded(element, read.guard), 0)
        stages = list(_in_turns(local, element, with_replaced(chunks, {read: local[step]}), inner, self.rows))
        graph.remove(operation.node)
        node = operation.add([chunk], stages, operation.part.outputs)
        graph.update(node, label=f"{producer.label}+{node.label}", origins=merged_origins([producer, node]))
        graph.prune(producer.outputs)
