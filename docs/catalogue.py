"""The examples of `catalogue.md`. Each is a paragraph that makes `ws`, and its last step is the one that is shown."""

import numpy as np
import onnx.parser

import workbench as wb
from workbench import distributed as dist
from workbench import transforms as t
from workbench.ir import Loop, Nest, Schedule


def traced(function, *shapes, dtype=np.float32, machine="avx512-2core"):
    return wb.trace(function, *(np.ones(shape, dtype) for shape in shapes), machine=machine)


def parsed(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> graph {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return wb.load(model, machine="avx512-2core")


def weight(*shape):
    return np.random.default_rng(shape).uniform(0.5, 1, shape).astype(np.float32)


def scheduled_product():
    ws = traced(lambda a, b: a @ b, (256, 128), (128, 256))
    ws.apply(t.Everywhere(t.SetSchedule))
    return ws


def two_heads():
    body = """{ k = MatMul(x, w)  heads = Reshape(k, shape)  keys = Transpose<perm=[1, 2, 0]>(heads)
                s = MatMul(q, keys)  p = Softmax(s)  y = MatMul(p, v) }"""
    signature = "(float[2, 64, 32] q, float[512, 64] x, float[2, 512, 32] v) => (float[2, 64, 32] y)"
    ws = parsed(signature + body, w=weight(64, 64), shape=np.int64([512, 2, 32]))
    ws.optimize("reference")
    return ws


def two_sweeps(a):
    for _ in range(2):
        a[1:-1] = a[:-2] + a[2:]


w, v = weight(128, 256), weight(256, 128)

# %% Algebra

ws = parsed("(float[8] x) => (float[8] y) { root = Sqrt(w)  y = Mul(x, root) }", w=weight(8))
ws.apply(t.FoldConstants("root"))

ws = parsed(
    "(float[8] x) => (float[1, 8] y) { s = ReduceSum(w, rows)  y = Mul(x, s) }", w=weight(64, 8), rows=np.int64([0])
)
ws.apply(t.FuseEpilogue("s", "y"))
ws.apply(t.FoldConstantSums("s"))

ws = parsed("(float[8] x) => (float[8] y) { a = Exp(x)  b = Exp(x)  y = Add(a, b) }")
ws.apply(t.MergeDuplicates("b", "a"))

ws = parsed("(float[8] x) => (float[8] y) { unused = Exp(x)  y = Tanh(x) }")
ws.apply(t.RemoveDeadCode("unused"))

ws = parsed("(float[8] x) => (float[8] a, float[8] b) { a = Exp(x)  b = Tanh(x) }")
ws.apply(t.KeepOutputs(["a"]))

ws = parsed("(float[8] x) => (float[8] a, float[8] b) { a = Exp(x)  b = Tanh(x) }")
ws.replay([t.FuseSiblings("a", "b"), t.KeepOutputs(["a"])])
ws.apply(t.RemoveUnusedResults("a"))

ws = parsed("(float[8, 4] x) => (float[8, 4] y) { a = Transpose(x)  b = Transpose(a)  y = Exp(b) }")
ws.apply(t.Simplify("b"))

ws = parsed("(float[rows, 4] x) => (float[rows, 4] y) { y = Exp(x) }")
ws.apply(t.Specialize({"rows": 8}))

ws = traced(lambda x: np.exp(x.T), (64, 32))
ws.apply(t.AbsorbView("transpose"))

ws = traced(lambda x, y: np.exp(np.broadcast_to(x, (64, 32))) * y, (32,), (64, 32))
ws.apply(t.Everywhere(t.AbsorbView))
ws.apply(t.ShrinkBroadcast("exp"))

weights = {"w": weight(4, 4, 3), "pads": np.int64([0, 0, 1, 0, 0, 1])}
ws = parsed("(float[1, 4, 8] x) => (float[1, 4, 8] y) { wide = Pad(x, pads)  y = Conv(wide, w) }", **weights)
ws.apply(t.FoldPadding("y"))

body = "{ c = Conv(x, w)  y = BatchNormalization(c, s, s, s, s) }"
ws = parsed("(float[1, 4, 8] x) => (float[1, 4, 6] y)" + body, w=weight(4, 4, 3), s=weight(4))
ws.apply(t.Everywhere(t.FoldConstants))
ws.apply(t.FoldBatchNorm(ws.graph.producer("y").name))

ws = traced(lambda x: (x @ w, x @ (2 * w)), (8, 128))
ws.apply(t.MergeProducts(["matmul", "matmul_1"]))

ws = traced(lambda a, b, x: a @ b @ x, (64, 64), (64, 64), (64,))
ws.apply(t.ReorderEinsum("matmul_1"))

ws = traced(lambda x: np.tanh(x @ w)[:1], (64, 128))
ws.apply(t.ComputeUsedSlices("tanh"))

ws = traced(lambda x: 0.5 * x * (1 + np.tanh(0.7978846 * (x + 0.044715 * x**3))), (64,))
ws.apply(t.RecognizeGelu("multiply_3", "x"))

ws = traced(lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6), (8, 64))
ws.apply(t.RecognizeNorm("divide", "x"))

signature = "(float[64, 16] q, float[16, 64] k, float[64, 16] v) => (float[64, 16] y)"
ws = parsed(signature + "{ s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }")
ws.apply(t.RecognizeAttention("s"))

# %% Levels

ws = parsed("(float[8, 64] x) => (float[8, 64] y) { y = Softmax(x) }")
ws.apply(t.Expand("y", "three-pass"))

ws = traced(lambda a, b: np.tanh(a @ b), (64, 32), (32, 48))
ws.apply(t.ExpandAll())

ws = traced(lambda a, b: (a[:, :, None] * b).sum(1), (64, 32), (32, 48))
ws.apply(t.LiftEinsum("sum"))

# %% Fusion

ws = traced(lambda x: np.exp(x).sum(1), (64, 32))
ws.apply(t.FuseElementwise("exp", "sum"))

ws = parsed("(float[64] x) => (float[64] a, float[64] b) { e = Exp(x)  a = Tanh(e)  b = Sqrt(e) }")
ws.apply(t.FuseShared("e", "a"))

ws = traced(lambda a, b: np.tanh(a @ b), (64, 32), (32, 48))
ws.apply(t.FuseEpilogue("matmul", "tanh"))

ws = traced(lambda x: x / x.sum(1, keepdims=True), (64, 32))
ws.apply(t.FuseStages("sum", "divide"))

ws = parsed("(float[64] x) => (float[64] a, float[64] b) { a = Exp(x)  b = Tanh(x) }")
ws.apply(t.FuseSiblings("a", "b"))

ws = traced(lambda x: (square := x * x)[:-2] + square[2:], (1000,))
ws.apply(t.Everywhere(t.AbsorbView))
ws.apply(t.Recompute("multiply"))

ws = traced(two_sweeps, (10_000,))
ws.optimize("reference")
ws.apply(t.TileSweeps("assign", sweeps=2, tiles=(1000,)))

ws = traced(lambda a, x: (a @ x) @ a, (240, 64), (64,))
ws.apply(t.SplitReduction("matmul_1"))
ws.apply(t.ShareChunks("matmul", "matmul_1/matmul in chunks"))

ws = traced(lambda a, b: np.tanh(a @ b), (64, 32), (32, 48))
ws.apply(t.FuseEpilogue("matmul", "tanh"))
ws.apply(t.Fission("matmul"))

# %% Loops

ws = scheduled_product()
ws.apply(t.Tile("matmul", "m", 24))

ws = scheduled_product()
ws.apply(t.Interchange("matmul", "m", "n"))

ws = scheduled_product()
ws.apply(t.Collapse("matmul", "m", "n"))

ws = scheduled_product()
ws.apply(t.Unroll("matmul", "k", 4))

ws = scheduled_product()
ws.apply(t.Vectorize("matmul", "m"))

ws = scheduled_product()
ws.apply(t.Parallelize("matmul", ["m"]))

ws = traced(lambda a, b: a @ b, (256, 128), (128, 256))
loops, nest = (Loop(("m",), 32), Loop(("n",), 64)), Nest(vector="n", vectors=2, row="m", rows=4)
ws.apply(t.SetSchedule("matmul", Schedule(loops, (nest,))))

ws = traced(lambda x: x.sum(0), (240, 64))
ws.apply(t.SplitReduction("sum", 24))

# %% Memory

ws = traced(lambda a, b: a @ b, (256, 128), (128, 256))
ws.apply(t.LocalBuffer("matmul", "b"))

ws = traced(lambda x: np.exp(x).sum(0), (64, 32))
ws.apply(t.ChangeLayout("exp", order=(1, 0)))

body = "{ c = Conv(x, w)  r = Relu(c)  y = Conv(r, w) }"
ws = parsed("(float[1, 32, 64] x) => (float[1, 32, 60] y)" + body, w=weight(32, 32, 3))
ws.apply(t.PropagateLayouts())

ws = traced(lambda x: x @ w, (64, 128))
ws.apply(t.PackWeights("matmul", 64))

ws = traced(lambda a, b: a @ b, (64, 512), (512, 512))
ws.apply(t.PackWeights("matmul"))
ws.apply(t.PackInKernel("matmul"))

ws = traced(lambda a, b: np.einsum("ki,kj->ij", a, b), (512, 256), (512, 256))
ws.apply(t.PackRows(*ws.graph.nodes))

ws = traced(lambda a: np.einsum("ki,kj->ij", a, a), (512, 320))
ws.apply(t.MirrorProduct(*ws.graph.nodes))

ws = parsed(
    "(float[1, 3, 32, 32] x) => (float[1, 16, 32, 32] y) { y = Conv<pads=[1, 1, 1, 1]>(x, w) }", w=weight(16, 3, 3, 3)
)
ws.apply(t.JoinTaps("y"))

ws = parsed("(float[1, 64, 10, 10] x) => (float[1, 64, 8, 8] y) { y = Conv(x, w) }", w=weight(64, 64, 3, 3))
ws.apply(t.Winograd("y"))

ws = two_heads()
ws.apply(t.NormaliseLast(list(ws.graph.nodes)[-1]))

ws = two_heads()
ws.apply(t.SeparateHeads(list(ws.graph.nodes)[-1]))

ws = parsed(
    """(float[4, 128, 8] q, float[4, 8, 128] k, float[4, 128, 8] v, float[128, 128] mask) => (float[4, 128, 8] y)
    { s = MatMul(q, k)  masked = Add(s, mask)  p = Softmax(masked)  y = MatMul(p, v) }"""
)
ws.optimize("cpu", skip=[t.SkipMasked, t.SetSchedule])
ws.apply(t.SkipMasked(list(ws.graph.nodes)[-1]))

ws = traced(lambda x: 0.5 * x * (1 + np.tanh(x)), (64,))
ws.optimize("reference")
ws.apply(t.ShortenGelu(list(ws.graph.nodes)[-1]))

ws = traced(lambda x: np.sort(x.astype(np.int32)), (64, 4))
ws.apply(t.SortInVectors("sort"))

ws = traced(lambda x: np.sum((d := x - x[:, None]) / (1 + np.sum(d * d, 2, keepdims=True)), 1), (600, 2))
ws.optimize("reference")
ws.apply(t.SumTogether(list(ws.graph.nodes)[-1]))

ws = parsed("(float[64] x) => (float[64] y) { a = Exp(x)  b = Tanh(a)  y = Sqrt(b) }")
ws.apply(t.ReuseBuffer("b", "a"))

ws = traced(lambda x: np.sin(np.exp(x)).sum(), (64,)).gradient()
ws.apply(t.RecomputeActivation("exp"))

# %% Precision

ws = traced(lambda x: x @ w, (64, 128))
ws.apply(t.LowerPrecision("matmul", "bfloat16"))

ws = traced(lambda x: x @ w, (64, 128))
ws.apply(t.MixPrecisions([t.LowerPrecision("matmul", "bfloat16")], tolerance=1e-2, error=2e-3))

ws = traced(lambda a, b: a.astype(np.int32) @ b.astype(np.int32), (64, 128), (128, 64), dtype=np.int8)
ws.apply(t.NarrowIntegers("matmul"))

# %% GPU

ws = traced(lambda a, b: a @ b, (256, 128), (128, 256), machine="h100")
ws.apply(t.MapThreads("matmul", t.Tiles(rows=64, columns=64, stages=4)))

ws = traced(lambda x: (x @ w) * (x @ (2 * w)), (64, 128), machine="h100")
ws.apply(t.StackProducts(["matmul", "matmul_1"]))

ws = traced(lambda x: np.tanh(x @ w), (64, 128), machine="h100")
ws.apply(t.HalvePrecision("matmul", "float16"))

ws = traced(np.cumsum, (1024,), machine="h100")
ws.apply(t.SplitSerialStages("scan"))

# %% Distribution

ws = traced(lambda a, b: a @ b, (64, 32), (32, 48))
ws.apply(dist.Distribute("matmul", ["k"], 2))

ws = traced(lambda x: x @ w, (64, 128))
ws.apply(dist.ByBatch(2))

ws = traced(lambda x: np.tanh(x @ w) @ v, (64, 128))
ws.apply(dist.TensorParallel(2))

ws = parsed("(float[1, 4, 64] x) => (float[1, 4, 60] y) { c = Conv(x, w)  y = Conv(c, w) }", w=weight(4, 4, 3))
ws.apply(dist.Spatial(2, dimension=-1))

ws = parsed("(int64[8] tokens) => (float[8, 128] y) { y = Gather(table, tokens) }", table=v)
ws.apply(dist.ShardEmbedding(2))

ws = traced(lambda x: np.tanh(np.tanh(x @ w) @ v), (64, 128))
ws.apply(dist.TensorParallel(2))
ws.apply(dist.LowerCollective("ring"))

ws = traced(lambda x: np.tanh(x @ w), (64, 128))
ws.apply(dist.ChooseDistribution(2))

# %% Steps made of steps

ws = traced(lambda x: np.sqrt(np.tanh(np.exp(x))), (64,))
ws.apply(t.Everywhere(t.FuseElementwise))

ws = traced(lambda x: np.exp(np.exp(x)), (64,))
ws.apply(t.EveryRepeat(t.Expand("exp")))

ws = traced(lambda x: np.sqrt(np.tanh(np.exp(x))), (64,))
ws.apply(t.Repeated([t.Expand("exp"), t.Expand("sqrt")]))

ws = traced(lambda x: wb.loop(10, lambda i, x: np.tanh(np.exp(x)), x), (64,))
ws.apply(t.Inside("loop", t.FuseElementwise("exp", "tanh")))
