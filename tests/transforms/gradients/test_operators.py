"""Every library operator's gradient against central differences, in float64, on seeded random shapes."""

import inspect

import numpy as np
import pytest

from support import build, relative_error
from workbench import ops
from workbench.ir import Operator
from workbench.ir.scalar import apply
from workbench.ir.types import FLOAT64
from workbench.ops import Slide, concat, pointwise, primitive, where
from workbench.ops.elementwise import placeholder
from workbench.ops.update import UpdateSlice
from workbench.transforms import Everywhere, Expand
from workbench.transforms.gradients.rules import RULES
from workbench.transforms.gradients.scalars import PARTIALS

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


class Dice:
    def __init__(self, *seed):
        self.rng = np.random.default_rng(seed)

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def pick(self, *options):
        return options[self.number(0, len(options) - 1)]

    def flip(self):
        return self.pick(False, True)

    def shape(self, rank=None, low=1):
        return [self.number(low, 4) for _ in range(rank or self.number(1, 3))]

    def axes(self, shape):
        return tuple(sorted(self.rng.choice(len(shape), self.number(1, len(shape)), replace=False).tolist()))

    def stretched(self, shape):
        return [self.pick(1, extent, extent) for extent in shape[self.number(0, len(shape) - 1) :]]

    def slides(self, **more):
        sizes = [self.number(1, 3) for _ in range(self.number(1, 2))]
        dilation = self.pick(1, 1, 2)
        pads = (lambda size: self.number(0, size - 1)) if dilation == 1 else (lambda size: 0)
        return tuple(Slide(size, self.number(1, 3), dilation, pads(size), pads(size), **more) for size in sizes)

    def indices(self, extent, shape):
        return self.rng.integers(-extent, extent, shape)


def applying(op, *operands):
    """Operands are shapes, which are differentiated for, or arrays, which are not."""
    return (lambda x0, **others: x0.all_of(x0.graph, op, x0, *others.values())[0]), operands


@case
def einsum(dice):
    subscripts = dice.pick("mk,kn->mn", "bmk,kn->bmn", "ii->i", "ij,jk,kl->li", "i,j->ij", "bij,bij->b", "iij,k->")
    extents = {letter: dice.number(1, 4) for letter in subscripts}
    op = ops.Einsum(subscripts)
    return applying(op, *([extents[letter] for letter in letters] for letters in op.operands))


@case
def reduce(dice):
    shape = dice.shape()
    return applying(ops.Reduce(dice.pick("add", "mul", "min", "max", "mean"), dice.axes(shape), dice.flip()), shape)


@case
def softmax(dice):
    shape = dice.shape()
    return applying(ops.Softmax(dice.axes(shape), dice.flip()), shape)


@case
def norm(dice):
    shape = dice.shape()
    affine = [dice.stretched(shape) for _ in range(dice.number(0, 2))]
    return applying(ops.Norm(dice.axes(shape), 0.1, dice.flip()), shape, *affine)


@case
def scan(dice):
    shape, kind = dice.shape(), dice.pick("add", "mul", "min", "max")
    exclusive = kind in ("add", "mul") and dice.flip()
    return applying(ops.Scan(kind, dice.number(0, len(shape) - 1), exclusive, dice.flip()), shape)


@case
def attention(dice):
    batch, (i, j, d, e) = dice.shape(2), dice.shape(4)
    raw, mask = placeholder(0, FLOAT64), placeholder(1, FLOAT64)
    op = ops.Attention(dice.pick(raw * 0.5 + mask, apply("tanh", raw) + mask), dice.pick(raw, raw * mask))
    shared = dice.stretched(batch)
    bias = dice.pick([i, j], dice.rng.normal(size=(i, j)), dice.rng.normal(size=(batch[1], 1, j)))
    return applying(op, [*batch, i, d], [*shared, d, j], [*shared, j, e], bias)


@case
def conv(dice):
    slides, groups, inner = dice.slides(), dice.number(1, 3), dice.number(1, 2)
    outer = groups * dice.number(1, 2)
    x = [dice.number(1, 2), groups * inner, *(slide.span + dice.number(0, 4) for slide in slides)]
    return applying(ops.Conv(slides, groups), x, [outer, inner, *(s.size for s in slides)], *[[outer]] * dice.flip())


@case
def pool(dice):
    slides = dice.slides(ceil=dice.flip())
    x = [*dice.shape(2), *(slide.span + dice.number(0, 3) for slide in slides)]
    return applying(ops.Pool(dice.pick("max", "sum", "mean"), slides, dice.flip()), x)


@case
def gelu(dice):
    return applying(ops.Gelu(dice.flip()), dice.shape())


@case
def batch_norm(dice):
    def function(x0, x1, x2, x3, x4):
        return x0.apply(ops.BatchNorm(0.1), x1, x2, x3, x4 * x4)

    shape = dice.shape(3)
    return function, [shape, *[[shape[1], 1]] * 4]


@case
def reshape(dice):
    factors = dice.shape(4)
    other = dice.rng.permutation(factors).tolist()
    return applying(ops.Reshape((other[0], other[1] * other[2], other[3])), [factors[0] * factors[1], *factors[2:]])


@case
def views(dice):
    shape = dice.shape(3)
    order, step = dice.rng.permutation(3).tolist(), dice.pick(1, 2, -1, -2)
    return (lambda x0: x0.apply(ops.Copy()).transpose(order).slice({1: (None, None, step)}).unsqueeze([0])), [shape]


@case
def slicing(dice):
    start, step, count = dice.number(0, 2), dice.number(1, 3), dice.number(1, 3)
    return applying(ops.Slice((start,), (step,), (count,)), [start + step * count])


@case
def transpose(dice):
    return applying(ops.Transpose(dice.pick((1, 0, 2), (2, 0, 1))), dice.shape(3))


@case
def expand(dice):
    shape = dice.shape(3)
    return applying(ops.Expand(tuple(shape)), dice.stretched(shape))


@case
def joining(dice):
    rows = dice.number(1, 3)
    return (lambda x0, x1: concat([x0, x1, x0], 1)), [[rows, dice.number(1, 3)] for _ in range(2)]


@case
def pad(dice):
    mode = dice.pick("constant", "edge", "reflect", "wrap")
    before, after = (tuple(dice.number(-1, 3) for _ in range(2)) for _ in range(2))
    return applying(ops.Pad(before, after, mode), dice.shape(2, low=3), *[[]] * (mode == "constant"))


@case
def update(dice):
    step = dice.pick(1, 2, -2)
    return applying(UpdateSlice((0, 1 if step > 0 else 5), (1, step), (2, 3)), [3, 7], dice.stretched([2, 3]))


@case
def gather(dice):
    shape = dice.shape()
    axis = dice.number(0, len(shape) - 1)
    return applying(ops.Gather(axis), shape, dice.indices(shape[axis], dice.shape(2)))


@case
def gather_elements(dice):
    shape, axis = dice.shape(2), dice.number(0, 1)
    return applying(ops.GatherElements(axis), shape, dice.indices(shape[axis], [dice.number(1, n) for n in shape]))


@case
def gather_nd(dice):
    batch = dice.number(0, 1)
    return applying(ops.GatherND(batch), [3, 3, 3, 2], dice.indices(3, [3, 4, dice.number(1, 2)]))


@case
def scatter_elements(dice):
    shape, axis = dice.shape(2), dice.number(0, 1)
    some = [dice.number(1, extent) for extent in shape]
    op = ops.ScatterElements(axis, dice.pick(None, "add", "mul", "min", "max"))
    return applying(op, shape, dice.indices(shape[axis], some), some)


@case
def scatter_nd(dice):
    op = ops.ScatterND(dice.pick(None, "add", "mul", "min", "max"))
    return applying(op, [3, 2], dice.indices(3, [5, 1]), [5, 2])


@case
def sort(dice):
    shape = dice.shape(2, low=2)
    return applying(ops.Sort(dice.number(0, 1), dice.flip(), dice.pick(None, 2)), shape)


@case
def choice(dice):
    def function(x0, x1):
        return where(x0 > 0, primitive("sqrt", x0), primitive("max", x0, x1)) + primitive("min", x1, 0.2)

    shape = dice.shape()
    return function, [shape, dice.stretched(shape)]


def workspace_and_feed(name, seed):
    dice = Dice(seed, *name.encode())
    function, operands = CASES[name](dice)
    named = {f"x{place}": operand for place, operand in enumerate(operands)}
    ws = build(function, **{k: v if isinstance(v, np.ndarray) else (np.float64, v) for k, v in named.items()})
    return ws, {k: dice.rng.normal(size=v) for k, v in named.items() if isinstance(v, list)}


def gradients(ws, feed, target="reference", optimize=False):
    """For a fixed cotangent, which is returned too."""
    backward = ws.gradient("y", list(feed))
    if optimize:
        backward.optimize("cpu")
    cotangent = np.random.default_rng(1).normal(size=ws.graph.type("y").shape)
    found = backward.compile(target, threads=1)(feed | ({"y_grad": cotangent} if cotangent.ndim else {}))
    return {name: found[f"{name}_grad"] for name in feed}, cotangent if cotangent.ndim else 1.0


def assert_matches_differences(ws, feed, **how):
    found, cotangent = gradients(ws, feed, **how)
    program, rng, step = ws.compile("reference"), np.random.default_rng(2), 1e-6
    for name, array in feed.items():
        assert found[name].shape == array.shape
        for direction in rng.normal(size=(3, *array.shape)):
            above, below = (program(feed | {name: array + sign * step * direction})["y"] for sign in (1, -1))
            slope = np.sum((above - below) * cotangent) / (2 * step)
            assert np.sum(found[name] * direction) == pytest.approx(slope, rel=1e-6, abs=1e-7), name


@pytest.mark.parametrize("name", CASES)
def test_gradient_matches_differences(name):
    for seed in range(12):
        assert_matches_differences(*workspace_and_feed(name, seed))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("seeds", [[0], pytest.param(range(1, 5), marks=pytest.mark.slow)], ids=["one", "more"])
def test_optimised_and_compiled_gradient_matches_differences(name, seeds):
    for seed in seeds:
        assert_matches_differences(*workspace_and_feed(name, seed), target="cpu", optimize=True)


@pytest.mark.parametrize("name", sorted(kind.__name__.lower() for kind in RULES))
def test_rule_agrees_with_the_gradient_of_the_expansion(name):
    different_graphs = 0
    for seed in range(12):
        ws, feed = workspace_and_feed(name, seed)
        by_rule, kernels = gradients(ws, feed)[0], {node.kernel for node in ws.gradient().graph.nodes.values()}
        ws.apply(Everywhere(Expand))
        different_graphs += kernels != {node.kernel for node in ws.gradient().graph.nodes.values()}
        for operand, derived in gradients(ws, feed)[0].items():
            np.testing.assert_allclose(by_rule[operand], derived, rtol=1e-10, atol=1e-12)
    assert different_graphs


def test_every_library_operator_has_a_case():
    covered = {type(node.op) for name in CASES for node in workspace_and_feed(name, 0)[0].graph.nodes.values()}
    library = {kind for kind in vars(ops).values() if inspect.isclass(kind) and issubclass(kind, Operator)}
    without_a_slope = {ops.ArgReduce, ops.Fill, ops.Iota, ops.Random, ops.SizeTable}
    assert library - covered - {ops.Elementwise} == without_a_slope


@pytest.mark.parametrize("op", sorted(PARTIALS.keys() - {"cast"}))
def test_primitive(op):
    rng = np.random.default_rng(0)
    arity = len(inspect.signature(PARTIALS[op]).parameters) - 2
    feed = {f"x{n}": rng.uniform(0.1, 0.9, 7) + (op == "acosh") for n in range(arity)}
    ws = build(lambda **x: primitive(op, *x.values()), **dict.fromkeys(feed, (np.float64, [7])))
    assert_matches_differences(ws, feed)


def test_a_fused_and_scheduled_graph_has_the_same_gradient():
    def block(x, w, scale):
        hidden = (x @ w).apply(ops.Gelu()).reshape([2, 5, 2, 3]).transpose([0, 2, 1, 3])
        mixed = (hidden @ hidden.transpose([0, 1, 3, 2]) * 0.3).apply(ops.Softmax((3,))) @ hidden
        merged = mixed.transpose([0, 2, 1, 3]).reshape([2, 5, 6])
        return pointwise("square", lambda v: v * v, (merged + x).apply(ops.Norm((2,)), scale)).reduce("max", [2])

    rng = np.random.default_rng(0)
    feed = {"x": rng.normal(size=(2, 5, 6)), "w": rng.normal(size=(6, 6)), "scale": rng.normal(size=6)}
    ws = build(block, **{name: (np.float64, list(array.shape)) for name, array in feed.items()})
    plain = gradients(ws, feed)[0]
    ws.optimize("cpu")
    for name, fused in gradients(ws, feed, "cpu", optimize=True)[0].items():
        assert relative_error(fused, plain[name]) < 1e-12
