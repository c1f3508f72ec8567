"""Seeded random graphs, each node with its meaning in NumPy beside it, and random legal steps on them."""

from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import workbench as wb
from support import MACHINE
from workbench import transforms
from workbench.ir import GraphBuilder, Symbol
from workbench.ir.kernel import grid, input_buffers, map_kernel
from workbench.ir.scalar import inside
from workbench.ir.types import concrete
from workbench.ops import Conv, Copy, Gather, Norm, Pad, Pool, Scan, Slide, Softmax, Tensor, concat, primitive, where
from workbench.ops.scatter import ScatterElements
from workbench.ops.tensor import slice_run
from workbench.ops.update import UpdateSlice
from workbench.transforms import ChangeLayout, Draft, EveryRepeat, PackWeights, Tile, Unroll

EXTENTS = [1, 2, 3, 5, 7, 16, 17, 33, 70, Symbol("p"), Symbol("p"), Symbol("q")]
MOST_ELEMENTS = 60_000
KINDS = """AbsorbView ChangeLayout Collapse ComputeUsedSlices Expand Fission FoldConstants FoldPadding FuseElementwise
FuseEpilogue FuseSiblings FuseStages Interchange LiftEinsum LocalBuffer MergeDuplicates MergeProducts PackInKernel
PackWeights Parallelize PropagateLayouts RecognizeAttention Recompute RemoveUnusedResults ReorderEinsum ReuseBuffer
ShareChunks ShrinkBroadcast Simplify Specialize SplitReduction Tile TileSweeps Unroll Vectorize"""

RARE_KINDS = (
    "ComputeUsedSlices FoldPadding LiftEinsum MergeProducts RecognizeAttention ReorderEinsum Simplify TileSweeps"
)


def softmax(x, axes):
    weights = np.exp(x - x.max(axes, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axes, keepdims=True)


def windows(x, slide, fill):
    padded = np.pad(x, [(0, 0), (0, 0), (slide.before, slide.after)], constant_values=fill)
    return sliding_window_view(padded, slide.span, axis=2)[:, :, :: slide.stride, :: slide.dilation]


class RandomGraph:
    """Each `make_*` adds a few nodes on the tensor `x`. NumPy works in float64 throughout."""

    def __init__(self, seed):
        self.rng, self.seed, self.graph = np.random.default_rng(seed), seed, GraphBuilder()
        self.dtype = self.pick([np.float32, np.float32, np.float64])
        self.size_choices = [{"p": self.pick([3, 19, 50]), "q": self.pick([2, 16, 35])}, {"p": 1, "q": 21}]
        self.meanings, self.constants = [], {}
        self.pool = [self.fresh([self.pick(EXTENTS) for _ in range(self.pick([2, 2, 3]))], constant=False)]
        makers = [getattr(self, name) for name in dir(self) if name.startswith("make_")]
        wanted = self.rng.integers(3, 9)
        while len(self.pool) < wanted:
            x = self.pool[-1] if self.rng.random() < 0.7 else self.pick(self.pool)
            y = self.pick(makers)(x) if x.rank else self.make_broadcast(x)
            if y is not None and np.prod(concrete(y.shape, {"p": 50, "q": 35})) <= MOST_ELEMENTS and y.rank < 5:
                self.pool.append(y)
        self.results = {}
        for y in self.pool[1:]:
            if not self.graph.readers(y.name) or y is self.pool[-1] or self.rng.random() < 0.1:
                self.results[name := f"y{len(self.results)}"] = y.name
                self.graph.add(Copy(), [y.name], [name])
                self.graph.outputs.append(name)
        self.graph.prune(list(self.graph.values))
        graph = self.graph.finish()
        typical = {symbol.name: self.size_choices[0][symbol.name] for symbol in graph.symbols}
        self.workspace = wb.Workspace(graph, sizes=typical, machine=self.pick([MACHINE, "avx2-8core"]))

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def feed(self, sizes):
        rng = np.random.default_rng(self.seed)
        shapes = {name: concrete(self.graph.type(name).shape, sizes) for name in self.graph.inputs}
        return {name: rng.standard_normal(shape).astype(self.dtype) for name, shape in shapes.items()}

    def expected(self, sizes):
        arrays = {name: array.astype(np.float64) for name, array in (self.feed(sizes) | self.constants).items()}
        for name, function, operands in self.meanings:
            arrays[name] = np.asarray(function(*(arrays[each] for each in operands)))
        return {output: arrays[name] for output, name in self.results.items()}

    def fresh(self, shape, constant=None):
        fixed = all(isinstance(extent, int) for extent in shape)
        if not fixed or not (self.rng.random() < 0.6 if constant is None else constant):
            return Tensor.input(self.graph, f"x{len(self.graph.inputs)}", self.dtype, shape)
        array = self.rng.standard_normal(shape).astype(self.dtype)
        tensor = Tensor.constant(self.graph, array)
        self.constants[tensor.name] = array
        return tensor

    def means(self, tensor, function, *operands):
        if tensor.name not in [each.name for each in operands]:
            self.meanings.append((tensor.name, function, [each.name for each in operands]))
        return tensor

    def both(self, function, *operands):
        """For a function that is spelled the same on tensors and on arrays."""
        return self.means(function(*operands), function, *operands)

    def axis(self, x):
        return int(self.rng.integers(x.rank))

    def plain(self, extent):
        return extent if isinstance(extent, int | Symbol) else None

    def make_unary(self, x):
        name, function = self.pick([("tanh", np.tanh), ("abs", np.abs), ("neg", np.negative)])
        return self.means(primitive(name, x), function, x)

    def make_relu(self, x):
        return self.means(where(x > 0.0, x, x * 0.25), lambda a: np.where(a > 0, a, a * 0.25), x)

    def make_binary(self, x):
        other = self.pick([each for each in self.pool if each.shape == x.shape])
        return self.both(self.pick([lambda a, b: a + b, lambda a, b: a * 0.5 - b]), x, other)

    def make_broadcast(self, x):
        shape = [self.pick([1, self.plain(n) or 1]) if n != 1 else self.pick(EXTENTS[:6]) for n in x.shape or (1,)]
        return self.both(self.pick([lambda a, b: a + b, lambda a, b: a * b]), x, self.fresh(shape))

    def make_transpose(self, x):
        order = [int(d) for d in self.rng.permutation(x.rank)]
        return self.both(lambda a: a.transpose(order), x)

    def make_reshape(self, x):
        d = self.axis(x)
        if x.shape[d] in (16, 33, 70):
            inner = {16: 4, 33: 11, 70: 7}[x.shape[d]]
            return self.both(lambda a: a.reshape([*a.shape[:d], a.shape[d] // inner, inner, *a.shape[d + 1 :]]), x)
        if d == 0:
            return self.both(lambda a: a.reshape([1, *a.shape]), x)
        return self.both(lambda a: a.reshape([*a.shape[: d - 1], a.shape[d - 1] * a.shape[d], *a.shape[d + 1 :]]), x)

    def cut(self, x, d, cut):
        return self.means(x.slice({d: cut}), lambda a: a[(slice(None),) * d + (slice(*cut),)], x)

    def make_slice(self, x):
        cuts = [(None, None, 2), (None, None, -1), (None, 2, 1), (-1, None, 1), (None, None, -3)]
        return self.cut(x, self.axis(x), self.pick(cuts))

    def make_stencil(self, x):
        d = self.axis(x)
        if not isinstance(x.shape[d], int) or x.shape[d] < 3:
            return None
        parts = [self.cut(x, d, cut) for cut in [(None, -2, 1), (1, -1, 1), (2, None, 1)]]
        return self.both(lambda a, b, c: a + c - b, *parts)

    def make_sweeps(self, x):
        """Maps that each add a shifted copy."""
        if not all(isinstance(extent, int) and extent > 1 for extent in x.shape):
            return None
        for _ in range(self.rng.integers(2, 5)):
            d = self.axis(x)
            (buffer,), index = input_buffers([x.type]), grid(x.shape)
            before = buffer.load([i - (place == d) for place, i in enumerate(index)], inside(index[d] - 1, x.shape[d]))
            sweep = map_kernel([buffer], index, buffer[index] * 0.5 + before)
            x = self.means(x.apply(sweep), lambda a, d=d: a * 0.5 + np.delete(np.insert(a, 0, 0, d), -1, d), x)
        return x

    def make_pad(self, x):
        sides = [(self.pick([0, 0, 1, 2]), self.pick([0, 0, 3])) for _ in x.shape]
        mode = self.pick(["constant", "constant", "edge"])
        return self.means(x.apply(Pad(*zip(*sides, strict=True), mode)), lambda a: np.pad(a, sides, mode), x)

    def make_concat(self, x):
        d, other = self.axis(x), self.pick([each for each in self.pool if each.shape == x.shape])
        return self.means(concat([x, other], d), lambda a, b: np.concatenate([a, b], d), x, other)

    def make_gather(self, x):
        d = self.axis(x)
        reach = x.shape[d] if isinstance(x.shape[d], int) else 1
        indices = self.rng.integers(-reach, reach, self.pick([(), (5,), (18,)]))
        return self.means(x.apply(Gather(d), Tensor.constant(self.graph, indices)), lambda a: a.take(indices, d), x)

    def make_reduction(self, x):
        axes, keep = tuple({self.axis(x), self.axis(x)}), self.pick([False, True])
        kind, function = self.pick([("add", np.sum), ("max", np.max), ("mean", np.mean)])
        return self.means(x.reduce(kind, axes, keep), lambda a: function(a, axes, keepdims=keep), x)

    def make_centred(self, x):
        d = self.axis(x)
        return self.means(x - x.mean([d], keepdims=True), lambda a: a - a.mean(d, keepdims=True), x)

    def make_scan(self, x):
        d = self.axis(x)
        return self.means(x.apply(Scan("max", d)), lambda a: np.maximum.accumulate(a, d), x)

    def make_scatter(self, x):
        d = self.axis(x)
        if not all(isinstance(extent, int) for extent in x.shape):
            return None
        indices = self.rng.integers(0, x.shape[d], x.shape)

        def scatter(a):
            result, places = a.copy(), list(np.indices(a.shape))
            np.add.at(result, (*places[:d], indices, *places[d + 1 :]), a)
            return result

        return self.means(x.apply(ScatterElements(d, "add"), Tensor.constant(self.graph, indices), x), scatter, x)

    def make_assignment(self, x):
        d, cut = self.axis(x), self.pick([(None, None, 2), (-2, None, 1), (None, None, -3)])
        part = self.make_unary(self.cut(x, d, cut))
        runs = [slice_run(extent, *(cut if place == d else (None, None, 1))) for place, extent in enumerate(x.shape)]

        def assign(a, b):
            result = a.copy()
            result[(slice(None),) * d + (slice(*cut),)] = b
            return result

        return self.means(x.apply(UpdateSlice(*zip(*runs, strict=True)), part), assign, x, part)

    def make_softmax(self, x):
        axes = tuple(sorted({self.axis(x), self.pick([x.rank - 1, self.axis(x)])}))
        return self.means(primitive("tanh", x).apply(Softmax(axes)), lambda a: softmax(np.tanh(a), axes), x)

    def make_norm(self, x):
        def norm(a):
            return (a - a.mean(-1, keepdims=True)) / np.sqrt(a.var(-1, keepdims=True) + 0.5)

        return self.means(x.apply(Norm((x.rank - 1,), 0.5)), norm, x)

    def make_product(self, x):
        if self.plain(x.shape[-1]):
            return self.both(lambda a, b: a @ b, x, self.fresh([x.shape[-1], self.pick(EXTENTS)]))
        return None

    def make_chain(self, x):
        middle = self.make_product(x)
        return middle and self.make_product(middle)

    def make_two_products(self, x):
        if self.plain(x.shape[-1]):
            shape = [x.shape[-1], self.pick(EXTENTS)]
            return self.both(lambda a, b, c: (a @ b) * 0.1 + a @ c, x, self.fresh(shape, True), self.fresh(shape, True))
        return None

    def make_spelled_product(self, x):
        if x.rank == 2 and self.plain(x.shape[1]):
            weights = self.fresh([x.shape[1], self.pick(EXTENTS)])
            return self.means((x.unsqueeze([2]) * weights).sum([1]), np.matmul, x, weights)
        return None

    def make_attention(self, x):
        if x.rank < 2 or np.prod(concrete(x.shape[-2:-1], {"p": 50, "q": 35})) > 100:
            return None
        y, order = self.make_unary(x), [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        y = self.means(primitive("tanh", y), np.tanh, y)
        mixed = (y @ y.transpose(order) * 0.3).apply(Softmax((x.rank - 1,))) @ x
        return self.means(mixed, lambda a, b: softmax(a @ a.transpose(order) * 0.3, -1) @ b, y, x)

    def make_window(self, x):
        if x.rank != 3 or not isinstance(x.shape[1], int) or x.shape[1] > 40:
            return None
        slide = Slide(3, self.pick([1, 2]), 1, self.pick([1, 2]), 1)
        if self.rng.random() < 0.3:
            return self.means(x.apply(Pool("max", (slide,))), lambda a: windows(a, slide, -np.inf).max(-1), x)
        x = self.means(x.apply(Pad((0, 0, 1), (0, 0, 0))), lambda a: np.pad(a, [(0, 0), (0, 0), (1, 0)]), x)
        weights = self.fresh([self.pick(EXTENTS[:9]), x.shape[1], 3])
        result = x.apply(Conv((slide,)), weights)
        return self.means(result, lambda a, w: np.einsum("ncxk,ock->nox", windows(a, slide, 0), w), x, weights)


def _candidates(kind, draft, node, rng):
    if kind is transforms.TileSweeps:
        tiles = [int(rng.choice([2, 5, 20])) for _ in draft.type(node.outputs[0]).shape]
        return [kind(node.name, int(rng.integers(2, 6)), tiles, bool(rng.integers(2)))]
    if kind is transforms.ShareChunks:
        return [kind(node.name, reader.name) for reader in draft.readers(node.outputs[0])]
    return kind.candidates(draft, node)


def _with_random_numbers(step, rng):
    if isinstance(step, transforms.SplitReduction):
        return replace(step, chunk=int(rng.choice([2, 5, 24])))
    if isinstance(step, Tile):
        return replace(step, size=int(rng.choice([1, 2, 3, 8, 16, 24, 100])))
    if isinstance(step, Unroll):
        return replace(step, factor=int(rng.integers(1, 6)))
    if isinstance(step, PackWeights):
        return replace(step, width=int(rng.choice([3, 8, 16, 48])))
    if isinstance(step, ChangeLayout):
        block = (int(rng.integers(len(step.order))), int(rng.choice([3, 16]))) if rng.random() < 0.3 else None
        return replace(step, order=tuple(map(int, rng.permutation(len(step.order)))), block=block)
    return EveryRepeat(step) if rng.random() < 0.1 and not isinstance(step, transforms.Specialize) else step


def random_step(ws, rng):
    """A kind at random, then any of its legal instances. Those that need library nodes get their chance first."""
    draft = Draft(ws.graph, ws.setting)
    early = rng.permutation(RARE_KINDS.split()) if len(ws.history) < 3 and rng.random() < 0.7 else []
    for name in [*early, *rng.permutation(KINDS.split())]:
        kind = getattr(transforms, name)
        steps = [step for node in draft.nodes.values() for step in _candidates(kind, draft, node, rng)]
        for place in rng.permutation(len(steps)):
            step = _with_random_numbers(steps[place], rng)
            if step.applies(draft) and (name != "Specialize" or rng.random() < 0.05):
                return step
    return None
