"""Running products in a 16-bit float, as a GPU's tensor cores take them. Nothing here is applied unless asked for."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from workbench.analysis.products import products
from workbench.errors import NotApplicable
from workbench.ir import Buffer, Derived, DType, Kernel, Node, Scalar, Stage, interning
from workbench.ir.kernel import grid, input_buffers, map_kernel
from workbench.ir.scalar import loads, rewrite
from workbench.ir.types import FLOAT32, named_type
from workbench.transforms.base import Draft, Keeps, Transform

FORMATS = ("float16", "bfloat16")


def _rounded(value: Scalar, dtype: DType) -> Scalar:
    return value.args[0] if value.op == "cast" and value.args[0].dtype == dtype else value.cast(dtype)


def _reads(factors: Iterable[Scalar]) -> tuple[tuple[Scalar, ...], ...]:
    """What tells a product's factors from others, such as its sum and a scale, even once they are rounded."""
    return tuple(tuple(loads(factor)) for factor in factors)


def _with_narrow(kernel: Kernel, buffers: Iterable[Buffer], dtype: DType) -> Kernel:
    """The kernel, with these operands stored as `dtype`."""
    narrow = {buffer: replace(buffer, dtype=dtype) for buffer in buffers}

    def rule(node: Scalar) -> Scalar:
        if node.op == "load" and node.data in narrow:
            return narrow[node.data].load(node.index, node.guard).cast(FLOAT32)
        return _rounded(node.args[0], dtype) if node.op == "cast" and node.dtype == dtype else node

    def changed(stage: Stage) -> Stage:
        stores = stage.map(lambda root: rewrite(root, rule)).stores
        rounded = (
            replace(s, buffer=narrow[s.buffer], value=_rounded(s.value, dtype)) if s.buffer in narrow else s
            for s in stores
        )
        return Stage(stage.axes, tuple(rounded))

    inputs, outputs = (tuple(narrow.get(each, each) for each in side) for side in (kernel.inputs, kernel.outputs))
    return Kernel(inputs, outputs, kernel.axes, tuple(map(changed, kernel.stages)))


def _sources(kernel: Kernel, factor: Scalar) -> list[Buffer]:
    """The inputs that a factor is a plain copy of."""
    if factor.op != "load" or factor.data in kernel.inputs:
        return [factor.data] if factor.op == "load" else []
    written = (store.value for stage in kernel.stages for store in stage.stores if store.buffer == factor.data)
    return [value.data for value in written if value.op == "load" and value.data in kernel.inputs]


@dataclass(frozen=True)
class HalvePrecision(Transform):
    """Run a node's float32 products in `"float16"` or `"bfloat16"`, and store their operands and results that way.

    Sums are still added up in float32, and the graph's inputs and outputs keep their types. float16 is 8 times as
    precise as bfloat16, but holds magnitudes from 6e-5 to 65,504 only.
    """

    node: str
    format: str = "float16"

    keeps = Keeps.LOWER_PRECISION
    suggested = False
    plain_text = ("format",)

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls(node.name, format) for format in FORMATS]

    def describe(self, graph: Draft) -> str:
        return f"Run {graph[self.node].label} in {self.format} at {self.node}"

    def check(self, graph: Draft) -> None:
        if self.format not in FORMATS:
            raise NotApplicable(f"there is no format {self.format!r}; there are {', '.join(FORMATS)}")
        node = graph[self.node]
        found = products(node.kernel)
        if not found or any(factor.dtype != FLOAT32 for each in found for factor in each.factors):
            raise NotApplicable(f"{node.name} has no product of two float32 operands")
        if node.label.startswith(FORMATS):
            raise NotApplicable(f"{node.name} runs in a 16-bit float already")

    @property
    def dtype(self) -> DType:
        return named_type(self.format)

    def rewrite(self, graph: Draft) -> None:
        node, dtype = graph[self.node], self.dtype
        old, pairs = node.kernel, {each.factors for each in products(node.kernel)}

        def rule(part: Scalar) -> Scalar:
            if part.op == "mul" and _reads(part.args) in reads:
                return part.with_args(_rounded(factor, dtype).cast(FLOAT32) for factor in part.args)
            return part

        reads = set(map(_reads, pairs))
        stages = tuple(stage.map(lambda root: rewrite(root, rule)) for stage in old.stages)
        kernel = Kernel(old.inputs, old.outputs, old.axes, stages)
        graph.replace(node, kernel, node.inputs, label=f"{self.format} {node.label}")
        buffers = (buffer for pair in pairs for factor in pair for buffer in _sources(old, factor))
        operands = {node.inputs[old.inputs.index(buffer)] for buffer in buffers}
        for value in (*(value for value in dict.fromkeys(node.inputs) if value in operands), *node.outputs):
            self.store_narrow(graph, value)

    def store_narrow(self, graph: Draft, value: str) -> None:
        """Other readers of a weight keep it as it is; those of a computed value get it rounded too."""
        producer, layout, dtype = graph.producer(value), graph.values[value].layout, self.dtype
        if graph.type(value).dtype != FLOAT32 or value in graph.inputs:
            return
        name, readers = graph.fresh_value(f"{value}/{self.format}"), graph.readers(value)
        if producer is None:
            (weights,) = buffers = input_buffers([graph.type(value)])
            recipe = (
                map_kernel(buffers, index := grid(weights.shape), weights[index].cast(dtype)),
                (graph.constants[value],),
                0,
            )
            graph.add_constant(name, interning.share((Derived, *recipe), Derived(*recipe)), layout)
            readers = [graph[self.node]]
        else:
            if graph.is_exposed(value) or any(stage.sequential for stage in producer.kernel.stages):
                return
            result = producer.kernel.outputs[producer.outputs.index(value)]
            outputs = [name if each == value else each for each in producer.outputs]
            kernel = _with_narrow(producer.kernel, [result], dtype)
            graph.replace(producer, kernel, producer.inputs, outputs=outputs, label=producer.label)
            graph.set_layout(name, layout)
        for reader in readers:
            read = [buffer for buffer, each in zip(reader.kernel.inputs, reader.inputs, strict=True) if each == value]
            inputs = [name if each == value else each for each in reader.inputs]
            graph.replace(reader, _with_narrow(reader.kernel, read, dtype), inputs, label=reader.label)
