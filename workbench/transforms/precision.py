"""Running products in narrower arithmetic. Nothing here is suggested or applied unless it is asked for."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from workbench.analysis.products import Product, products
from workbench.errors import NotApplicable
from workbench.ir import Axis, Buffer, Derived, Int, Kernel, Layout, Node, Scalar, Stage, interning
from workbench.ir.integers import evaluate, product
from workbench.ir.kernel import grid, input_buffers, real_axes, stage, store, unused_names
from workbench.ir.scalar import TRUE, as_scalar, loads
from workbench.ir.simplify import simplify, substitute
from workbench.ir.types import FLOAT32
from workbench.ops.reductions import Stages
from workbench.transforms.base import Draft, Keeps, Transform
from workbench.transforms.encodings import (
    ENCODINGS,
    LONGEST_BLOCK,
    Cut,
    Encoded,
    Encoding,
    encode,
    encode_fractions,
    encoded_product,
)
from workbench.transforms.halving import HalvePrecision
from workbench.transforms.softmax_products import stored_in
from workbench.transforms.surgery import with_replaced
from workbench.units import counted


@dataclass(frozen=True)
class Lookup:
    """How a product reads an input, apart from the cut axis. The encoded operand has one dimension for each entry.

    A dimension that is packed, padded or slid over stays as it is. Any other becomes the axes that index it, so that
    only what the product reads is encoded.
    """

    shape: tuple[Int, ...]
    index: tuple[Scalar, ...]  # the product's index into those dimensions
    source: tuple[Scalar, ...]  # the input's index, in `grid(shape)` and the cut axis
    block: tuple[int, int] | None

    @classmethod
    def of(cls, load: Scalar, layout: Layout, summed: tuple[Axis, ...]) -> "Lookup":
        *others, cut_axis = summed
        entries: dict[int | Axis, tuple[Int, Scalar]] = {}
        for d in layout.dimensions(load.data.rank):
            position = load.index[d]
            packed = (layout.block or (None,))[0] == d and len(position.axes) < 2  # not merely cut into heads
            stays = packed or not position.axes.isdisjoint([*load.guard.axes, *others])
            if position.integer is None or (stays and cut_axis in position.axes) or cut_axis in load.guard.axes:
                raise NotApplicable("gathers, pads or packs an operand along the axis that it sums")
            if stays:
                entries[d] = load.data.shape[d], position
            else:
                entries |= {
                    a: (a.extent, as_scalar(a)) for a in sorted(position.axes - {cut_axis}, key=lambda a: a.order)
                }
        shape = tuple(extent for extent, _ in entries.values())
        places = dict(zip(entries, grid(shape), strict=True))
        axes = {key: place for key, place in places.items() if isinstance(key, Axis)}
        source = tuple(as_scalar(places[d]) if d in places else substitute(p, axes) for d, p in enumerate(load.index))
        blocked, width = layout.block or (-1, 0)
        block = (list(entries).index(blocked), width) if blocked in entries else None
        return cls(shape, tuple(position for _, position in entries.values()), source, block)


def _encoder(load: Scalar, lookup: Lookup, cut_axis: Axis, cut: Cut, *, first: bool, weights: bool) -> Kernel:
    """The kernel that encodes an input: its words, then its values for each block."""
    (source,), stages, index = input_buffers([load.data]), Stages(), [*grid(lookup.shape), cut.block]

    def element(position: Int, guard: Scalar) -> Scalar:
        return source.load([substitute(each, {cut_axis: position}) for each in lookup.source], guard)

    encoded = encode(cut, element, stages, (), first=first, weights=weights)
    words = Buffer("out0", encoded.word.dtype, (*lookup.shape, cut.blocks, cut.words))
    rest = [Buffer(f"out{n + 1}", value.dtype, words.shape[:-1]) for n, value in enumerate(encoded.per_block)]
    writes = [stage([cut.word], store(words, [*index, cut.word], encoded.word))]
    writes += [stage((), store(buffer, index, value)) for buffer, value in zip(rest, encoded.per_block, strict=True)]
    return Kernel((source,), (words, *rest), real_axes(index), (*stages.stages, *writes))


def in_dot_order(graph: Draft, values: Mapping[Buffer, str], found: Product) -> list[Scalar]:
    """An instruction takes its first operand unsigned, and the second pays for that: let it be the weights."""
    return sorted(found.factors, key=lambda load: values.get(load.data) in graph.constants)


def _check_operand(graph: Draft, load: Scalar, layout: Layout | None, found: Product) -> None:
    cut_axis = found.summed[-1]
    if cut_axis not in load.axes or len(loads(load)) > 1:
        raise NotApplicable("has an operand that is gathered, or is the same all along the innermost sum")
    if layout is None:
        if load.index != (as_scalar(cut_axis),) or load.guard is not TRUE:
            raise NotApplicable(f"reads its local {load.data.name} other than straight along the sum")
        return
    encoded = product(Lookup.of(load, layout, found.summed).shape) * cut_axis.extent
    if evaluate(encoded, graph.sizes) > evaluate(load.data.type.size, graph.sizes):
        raise NotApplicable("reads an operand so that its encoding would be larger than the operand")


def check_operands(graph: Draft, node: Node) -> None:
    """Refuse unless every operand of the node's products can be encoded."""
    if any(axis.name in ("block", "word", "place") for axis in node.kernel.all_axes):
        raise NotApplicable(f"{node.name} has an axis named block, word or place already")
    layouts = dict(zip(node.kernel.inputs, graph.layouts(node), strict=False))
    try:
        for found in products(node.kernel):
            for load in found.factors:
                _check_operand(graph, load, layouts.get(load.data), found)
    except NotApplicable as refusal:
        raise NotApplicable(f"{node.name} {refusal}") from None


class Lowering:
    """Rewrites the products of one node, adding to the graph what encodes their inputs."""

    def __init__(self, graph: Draft, node: Node, format: str, encoding: Encoding, block: int = LONGEST_BLOCK) -> None:
        self.graph, self.node, self.format, self.encoding, self.block = graph, node, format, encoding, block
        self.values = dict(zip(node.kernel.inputs, node.inputs, strict=True))
        self.local_names = {local.name for local in node.kernel.locals}

    def replace_node(self) -> None:
        old, stages = self.node.kernel, list[Stage]()
        for original in old.stages:
            found: dict[object, Product] = {each.factors: each for each in products(old) if each.stage == original}
            sums = (node for node in original.reductions if node.args[0].args in found)
            lowered = {node: self.product(found[node.args[0].args], stages) for node in sums}
            stages.append(with_replaced(original, lowered).map(simplify))
        read = [buffer for buffer in self.values if any(load.data == buffer for s in stages for load in s.loads)]
        inputs = dict(zip(read, input_buffers(read), strict=True))
        kernel = Kernel(tuple(inputs.values()), old.outputs, old.axes, tuple(each.rebind(inputs) for each in stages))
        operands, label = [self.values[buffer] for buffer in read], f"{self.format} {self.node.label}"
        self.graph.replace(self.node, kernel, operands, label=label)

    def product(self, found: Product, before: list[Stage]) -> Scalar:
        cut = Cut(self.encoding, found.summed[-1].extent, self.block)
        first, second = (
            self.input(load, found.summed, cut, first=place == 0)
            if load.data in self.values
            else self.local(load, cut, before, first=place == 0)
            for place, load in enumerate(in_dot_order(self.graph, self.values, found))
        )
        return encoded_product(cut, found.summed[:-1], first, second)

    def local(self, load: Scalar, cut: Cut, before: list[Stage], *, first: bool) -> Encoded:
        stages = Stages()
        # Softmax's weights need no search for their peak. int8's few levels are better spent block by block.
        fractions = stored_in(self.node.kernel, load).op == "exp_to_one" and bool(self.encoding.longest)

        def element(position: Int, guard: Scalar) -> Scalar:
            return load.data.load([position], guard)

        if fractions:
            encoded = encode_fractions(cut, element, stages, [cut.block])
        else:
            encoded = encode(cut, element, stages, [cut.block], first=first, weights=False)
        kept = [stages.keep("words", encoded.word, [cut.block, cut.word])]
        kept += [stages.keep(f"scale{n or ''}", value, [cut.block]) for n, value in enumerate(encoded.per_block)]
        renamed = {}
        for buffer in (each.buffer for part in stages.stages for each in part.stores):
            renamed[buffer] = replace(
                buffer, name=next(unused_names(f"{load.data.name}_{buffer.name}", self.local_names))
            )
            self.local_names.add(renamed[buffer].name)
        before += [part.rebind(renamed) for part in stages.stages]
        word, *per_block = (renamed[each.data].load(each.index) for each in kept)
        return Encoded(word, tuple(per_block))

    def input(self, load: Scalar, summed: tuple[Axis, ...], cut: Cut, *, first: bool) -> Encoded:
        graph, value = self.graph, self.values[load.data]
        lookup = Lookup.of(load, graph.values[value].layout, summed)
        encoder = _encoder(load, lookup, summed[-1], cut, first=first, weights=value in graph.constants)
        buffers = []
        for name, output in zip(
            self.encoded_values(value, encoder, Layout(block=lookup.block)), encoder.outputs, strict=True
        ):
            buffers.append(replace(output, name=f"@{len(self.values)}"))
            self.values[buffers[-1]] = name
        words, *per_block = buffers
        index = [*lookup.index, cut.block]
        return Encoded(words.load([*index, cut.word], load.guard), tuple(b.load(index, load.guard) for b in per_block))

    def encoded_values(self, value: str, encoder: Kernel, layout: Layout) -> tuple[str, ...]:
        graph = self.graph
        for twin in graph.readers(value):
            if twin.kernel == encoder and graph.values[twin.outputs[0]].layout == layout:
                return twin.outputs
        parts = ("words", "scales", "offsets")[: len(encoder.outputs)]
        names = tuple(graph.fresh_value(f"{value}/{self.format}_{part}") for part in parts)
        if value in graph.constants and not encoder.symbols:
            for place, name in enumerate(names):
                # One object for one encoding, so that programs for different mixes share its memory.
                recipe = (encoder, (graph.constants[value],), place)
                graph.add_constant(name, interning.share((Derived, *recipe), Derived(*recipe)), layout)
        else:
            label = f"to_{self.format}"
            graph.add(encoder, [value], names, name=f"{self.node.name}/{label}", label=label, origins=self.node.origins)
            for name in names:
                graph.set_layout(name, layout)
        return names


@dataclass(frozen=True)
class LowerPrecision(Transform):
    """Run a node's float32 products, as in a matrix product, a convolution or attention, in a narrower `format`.

    `"int16"` and `"int8"` give each `block` of elements along the sum a scale of its own; `"bfloat16"` needs none.
    Sums are still added up in float32. Pack the weights first: the encoded ones keep their panels.
    """

    node: str
    format: str = "int16"
    block: int = 128

    keeps = Keeps.LOWER_PRECISION
    suggested = False
    plain_text = ("format",)

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls(node.name, format) for format in ENCODINGS]

    def check(self, graph: Draft) -> None:
        node = graph[self.node]
        if self.format not in ENCODINGS:
            raise NotApplicable(f"there is no format {self.format!r}; there are {', '.join(ENCODINGS)}")
        if not isinstance(self.block, int) or not 4 <= self.block <= LONGEST_BLOCK:
            raise NotApplicable(f"a block must hold from 4 to {LONGEST_BLOCK} elements, not {self.block!r}")
        found = products(node.kernel)
        if not found or any(f.op != "load" or f.dtype != FLOAT32 for each in found for f in each.factors):
            raise NotApplicable(f"{node.name} has no product of two float32 operands that it reads as they are")
        check_operands(graph, node)

    def describe(self, graph: Draft) -> str:
        return f"Run {graph[self.node].label} in {self.format} at {self.node}"

    def rewrite(self, graph: Draft) -> None:
        Lowering(graph, graph[self.node], self.format, ENCODINGS[self.format], self.block).replace_node()


@dataclass(frozen=True)
class MixPrecisions(Transform):
    """The formats that `optimize(tolerance=...)` chose, with the error that it measured for them."""

    steps: tuple[LowerPrecision | HalvePrecision, ...]
    tolerance: float
    error: float

    keeps = Keeps.LOWER_PRECISION
    suggested = False

    def describe(self, graph: Draft) -> str:
        counts = Counter(step.format for step in self.steps)
        mix = ", ".join(f"{counted(count, 'kernel')} in {name}" for name, count in counts.items())
        return f"{mix}: error {self.error:.1e} of {self.tolerance:.1e} allowed"

    def check(self, graph: Draft) -> None:
        for step in self.steps:
            step.check(graph)

    def rewrite(self, graph: Draft) -> None:
        for step in self.steps:
            step.rewrite(graph)
