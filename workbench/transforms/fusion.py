"""Fusing a producer into its consumer, so that what passes between them never reaches memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations
from typing import Self

from workbench.analysis.products import multiplies_matrices, products, read_count
from workbench.errors import NotApplicable
from workbench.ir import ROW_MAJOR, Buffer, Kernel, Node, Scalar
from workbench.ir.builder import merged_origins
from workbench.ir.integers import axes_of, evaluate, product
from workbench.ir.scalar import TRUE
from workbench.ir.types import is_float
from workbench.transforms.base import AtNode, Draft, Transform
from workbench.transforms.joining import Pair, inline, stack
from workbench.transforms.surgery import Sealed

# Past this many operations, a body runs out of registers and compiles slowly.
LARGEST_BODY = 400
_LONGEST_LABEL = 4
_SLENDER = 32
_TABLE = 256  # a table is so many times smaller than what its reader moves
# A fused map is computed along the border of a slice too, and then discarded.
_THIN_BORDER, _FEW_READS = 1.5, 4096


def paired(graph: Draft, producer: Node, consumer: Node) -> tuple[Pair, list[str]]:
    values = list(dict.fromkeys(producer.inputs + producer.outputs + consumer.inputs + consumer.outputs))
    first, second = (tuple(map(values.index, node.inputs + node.outputs)) for node in (producer, consumer))
    kept = frozenset(
        values.index(v) for v in producer.outputs if graph.is_used(v) and graph.sole_reader(v) is not consumer
    )
    return Pair(producer.kernel, consumer.kernel, first, second, kept), values


def joined_label(producer: Node, consumer: Node) -> str:
    parts = [part for node in (producer, consumer) if not node.kernel.is_view for part in node.label.split("+")]
    return (
        "+".join(parts if len(parts) <= _LONGEST_LABEL else [*parts[: _LONGEST_LABEL - 2], "…", parts[-1]])
        or consumer.label
    )


def reduces(kernel: Kernel) -> bool:
    return any(stage.bound_axes for stage in kernel.stages)


def join(graph: Draft, producer: Node, consumer: Node, *, by_stages: bool) -> None:
    """Put one kernel in the consumer's place. It takes the name of whichever did the real work."""
    pair, values = paired(graph, producer, consumer)
    joined = stack(pair) if by_stages else inline(pair)
    gone = by_stages or not pair.kept
    leads = gone and (
        reduces(producer.kernel) > reduces(consumer.kernel) or consumer.kernel.is_view > producer.kernel.is_view
    )
    for node in (producer, consumer) if gone else (consumer,):
        graph.remove(node)
    graph.add(
        joined.kernel,
        [values[number] for number in joined.inputs],
        [values[number] for number in joined.outputs],
        name=producer.name if leads else consumer.name,
        label=joined_label(producer, consumer),
        origins=merged_origins([producer, consumer]),
    )
    graph.prune(producer.inputs + consumer.inputs)


def passed_buffers(producer: Node, consumer: Node) -> set[Buffer]:
    return {
        buffer
        for buffer, value in zip(consumer.kernel.inputs, consumer.inputs, strict=True)
        if value in producer.outputs
    }


def _passed_loads(producer: Node, consumer: Node) -> list[Scalar]:
    buffers = passed_buffers(producer, consumer)
    return [node for node in consumer.kernel.body if node.op == "load" and node.data in buffers]


def _read_once(graph: Draft, producer: Node, consumer: Node) -> bool:
    """At the typical sizes and at large ones: a broadcast over a typical batch of 1 is still a repetition."""
    buffers = passed_buffers(producer, consumer)
    distinct = {
        value: buffer
        for buffer, value in zip(consumer.kernel.inputs, consumer.inputs, strict=True)
        if buffer in buffers
    }
    large = dict.fromkeys(graph.sizes, 1 << 12)
    elements = sum(evaluate(buffer.type.size, large) for buffer in distinct.values())
    reads = read_count(consumer.kernel, buffers, large)
    if reads <= elements * len(buffers) // len(distinct):
        return True
    return reads <= max(_THIN_BORDER * elements, _FEW_READS) and _fills_an_interior(producer, consumer)


def _fills_an_interior(producer: Node, consumer: Node) -> bool:
    """Whether the consumer reads each element once, under a guard, as an assignment to a slice does."""
    load, *others = _passed_loads(producer, consumer) or [TRUE]
    if others or load.op != "load" or load.guard is TRUE or not consumer.kernel.is_map or reduces(consumer.kernel):
        return False
    shifted = [a for p in load.index for a in p.axes if p.integer is not None and not axes_of(p.integer - a)]
    return sorted(shifted, key=str) == sorted(consumer.kernel.axes, key=str)


def _by_columns(kernel: Kernel) -> bool:
    """Whether the outer axes run along the last dimension of the result, and the last stage along earlier ones."""
    stage = kernel.stages[-1]
    return any(
        store.index and store.index[-1].axes and store.index[-1].axes <= set(kernel.axes) for store in stage.stores
    )


def _only_consumer(graph: Draft, node: Node) -> Node | None:
    readers = {graph.sole_reader(value) for value in node.outputs if graph.is_used(value)}
    consumer = readers.pop() if len(readers) == 1 else None
    if consumer is None or node.kernel.is_opaque or consumer.kernel.is_opaque:
        return None
    return consumer if len(node.kernel.body) + len(consumer.kernel.body) <= LARGEST_BODY else None


@dataclass(frozen=True)
class AbsorbView(AtNode):
    """Turn a reshape, transpose, slice, broadcast or zero padding into the index arithmetic of all that read it."""

    def check(self, graph: Draft) -> None:
        node = graph[self.node]
        kernel = node.kernel
        from_indices = kernel.is_map and not node.inputs and not any(is_float(part.dtype) for part in kernel.body)
        if not kernel.is_view and not (from_indices and len(node.outputs) == 1 and not reduces(kernel)):
            raise NotApplicable(f"{node.name} computes its elements; it does not just move them")
        if all(reader.kernel.is_opaque for reader in graph.readers(node.outputs[0])):
            raise NotApplicable(f"no kernel reads {node.outputs[0]!r}")

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        # A copy into another layout is there on purpose.
        return [cls(node.name)] if all(graph.values[value].layout == ROW_MAJOR for value in node.outputs) else []

    def reach(self, graph: Draft) -> list[Node]:
        return graph.with_readers(graph[self.node])

    def rewrite(self, graph: Draft) -> None:
        for reader in graph.readers(graph[self.node].outputs[0]):
            if reader.name in graph.nodes and not reader.kernel.is_opaque:
                join(graph, graph[self.node], reader, by_stages=False)


@dataclass(frozen=True)
class Fusion(Transform, abstract=True):
    producer: str
    consumer: str

    def nodes(self, graph: Draft) -> tuple[Node, Node]:
        producer, consumer = graph.computed(self.producer), graph.computed(self.consumer)
        if not passed_buffers(producer, consumer):
            raise NotApplicable(f"{consumer.name} does not read anything from {producer.name}")
        return producer, consumer

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls(node.name, reader.name) for value in node.outputs for reader in graph.readers(value)]

    def reach(self, graph: Draft) -> list[Node]:
        return self.named_nodes(graph)

    def is_shared(self, graph: Draft) -> bool:
        return bool(paired(graph, *self.nodes(graph))[0].kept)

    def stacked(self, graph: Draft) -> Sealed:
        producer, consumer = self.nodes(graph)
        others = [reader for value in producer.outputs for reader in graph.readers(value) if reader is not consumer]
        if node := graph.first_leading_to(others, consumer):
            raise NotApplicable(f"{node.name} must run after {producer.name} and before {consumer.name}")
        return stack(paired(graph, producer, consumer)[0])


@dataclass(frozen=True)
class FuseElementwise(Fusion):
    """Compute a map's elements where its consumer, which may be a reduction, reads them.

    If others need the result too, the fused kernel writes it as a further output.
    """

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        consumer = _only_consumer(graph, node)
        worthwhile = (
            consumer and not node.kernel.is_view and not products(consumer.kernel) and _read_once(graph, node, consumer)
        )
        return [cls(node.name, consumer.name)] if consumer and worthwhile else []

    def check(self, graph: Draft) -> None:
        producer, _ = self.nodes(graph)
        if not producer.kernel.is_map or reduces(producer.kernel):
            raise NotApplicable(f"{producer.name} is not elementwise; try FuseEpilogue or FuseStages")
        if self.is_shared(graph) and not self.stacked(graph).kernel.is_map:
            raise NotApplicable(
                f"others need the result of {self.producer}, and {self.consumer} does not read it element for element; "
                "try Recompute or FuseStages"
            )

    def rewrite(self, graph: Draft) -> None:
        join(graph, *self.nodes(graph), by_stages=self.is_shared(graph))


@dataclass(frozen=True)
class FuseEpilogue(Fusion):
    """Apply an elementwise consumer to the results of a product or a reduction while they are still in registers."""

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        consumer = _only_consumer(graph, node)
        if consumer is None or not reduces(node.kernel) or graph.values[consumer.outputs[0]].layout.block:
            return []
        # One axis that spans two of the producer's dimensions would mix a product's rows with its columns.
        reads = _passed_loads(node, consumer)
        apart = all(a.axes.isdisjoint(b.axes) for load in reads for a, b in combinations(load.index, 2))
        plain = apart and all(load.guard is TRUE and all(p.integer is not None for p in load.index) for load in reads)
        return [cls(node.name, consumer.name)] if plain and _read_once(graph, node, consumer) else []

    def check(self, graph: Draft) -> None:
        producer, consumer = self.nodes(graph)
        if not reduces(producer.kernel):
            raise NotApplicable(f"{producer.name} reduces nothing; try FuseElementwise")
        if not consumer.kernel.is_map or reduces(consumer.kernel):
            raise NotApplicable(f"{consumer.name} is not elementwise; try FuseStages")
        if self.by_stages(graph) and len(self.stacked(graph).kernel.axes) < len(producer.kernel.axes):
            raise NotApplicable(f"{consumer.name} does not read the result of {producer.name} in step with it")

    def by_stages(self, graph: Draft) -> bool:
        return not graph[self.producer].kernel.is_map or self.is_shared(graph)

    def rewrite(self, graph: Draft) -> None:
        join(graph, *self.nodes(graph), by_stages=self.by_stages(graph))


@dataclass(frozen=True)
class FuseStages(Fusion):
    """Run two kernels as stages under the outer axes that they share, passing values through a local buffer."""

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        consumer = _only_consumer(graph, node)
        if consumer is None or products(node.kernel) or node.kernel.is_view:
            return []
        # A product is fastest on tiles of its own choosing, unless it has next to no columns for a large operand.
        passed = sum(evaluate(graph.type(value).nbytes, graph.sizes) for value in node.outputs)
        others = sum(evaluate(b.type.nbytes, graph.sizes) for b in consumer.kernel.inputs + consumer.kernel.outputs)
        slender = passed > max(graph.machine.core_cache_bytes, _SLENDER * (others - passed))
        if products(consumer.kernel) and (multiplies_matrices(consumer.kernel) or not slender):
            return []
        if not (proposal := cls(node.name, consumer.name)).applies(graph):
            return []
        kernel = proposal.stacked(graph).kernel
        # To spare a small table, such as a resize's weights, a large map would be walked down its columns.
        if consumer.kernel.is_map and not reduces(consumer.kernel) and _TABLE * passed < others and _by_columns(kernel):
            return []
        points = evaluate(product(axis.extent for axis in kernel.axes), graph.sizes)
        local_bytes = sum(evaluate(local.type.nbytes, graph.sizes) for local in kernel.locals)
        fits = local_bytes <= graph.machine.core_cache_bytes // 4
        sequential = any(stage.sequential for stage in kernel.stages)
        return (
            [proposal]
            if fits and not sequential and (points >= 4 * graph.machine.cores or local_bytes < 1 << 14)
            else []
        )

    def check(self, graph: Draft) -> None:
        if not self.stacked(graph).kernel.axes:
            raise NotApplicable(
                f"{self.producer} and {self.consumer} share no outer axis, so nothing would stay in cache"
            )

    def rewrite(self, graph: Draft) -> None:
        join(graph, *self.nodes(graph), by_stages=True)
