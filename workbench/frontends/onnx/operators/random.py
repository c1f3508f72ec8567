"""Random operators. A node's values follow from its seed, or without one from its name, and repeat on every run."""

import zlib
from collections.abc import Sequence
from functools import partial

import numpy as np

from workbench.frontends.onnx.operators.checks import require, require_rank
from workbench.frontends.onnx.operators.precision import as_real, dtype_of
from workbench.frontends.onnx.registry import lowers
from workbench.ir import Buffer, DType, GraphBuilder, Int, Scalar
from workbench.ir.kernel import loop_over
from workbench.ir.scalar import const, reduce, select
from workbench.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64
from workbench.ops import Fill, Random, Scan, Softmax, Tensor, pointwise, tabulate
from workbench.ops.elements import known_array


def draw(
    graph: GraphBuilder, shape: Sequence[Int], dtype: DType, seed: float | None, *, normal: bool = False
) -> Tensor:
    """In float64 for that type, and otherwise in float32."""
    if seed is None:
        # Unnamed nodes can share a stem, but never their place in the graph.
        key = zlib.crc32(graph.stem.encode()) << 32 | len(graph.nodes)
    else:
        key = seed if isinstance(seed, int) else int(np.float64(seed).view(np.int64))
    return Tensor.of(graph, Random(tuple(shape), key, normal, FLOAT64 if dtype == FLOAT64 else FLOAT32))


def _uniform(
    graph: GraphBuilder, shape: Sequence[Int], dtype: DType, seed: float | None, low: float = 0.0, high: float = 1.0
) -> Tensor:
    return pointwise("rescale", lambda u: (low + u * (high - low)).cast(dtype), draw(graph, shape, dtype, seed))


def _normal(
    graph: GraphBuilder, shape: Sequence[Int], dtype: DType, seed: float | None, mean: float = 0.0, scale: float = 1.0
) -> Tensor:
    return pointwise("rescale", lambda z: (mean + z * scale).cast(dtype), draw(graph, shape, dtype, seed, normal=True))


@lowers("RandomUniform")
def random_uniform(
    *,
    graph: GraphBuilder,
    shape: Sequence[int],
    dtype: int = 1,
    seed: float | None = None,
    low: float = 0.0,
    high: float = 1.0,
) -> Tensor:
    return _uniform(graph, shape, dtype_of(dtype), seed, low, high)


@lowers("RandomUniformLike")
def random_uniform_like(
    x: Tensor, *, dtype: int | None = None, seed: float | None = None, low: float = 0.0, high: float = 1.0
) -> Tensor:
    return _uniform(x.graph, x.shape, dtype_of(dtype, x.dtype), seed, low, high)


@lowers("RandomNormal")
def random_normal(
    *,
    graph: GraphBuilder,
    shape: Sequence[int],
    dtype: int = 1,
    seed: float | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
) -> Tensor:
    return _normal(graph, shape, dtype_of(dtype), seed, mean, scale)


@lowers("RandomNormalLike")
def random_normal_like(
    x: Tensor, *, dtype: int | None = None, seed: float | None = None, mean: float = 0.0, scale: float = 1.0
) -> Tensor:
    return _normal(x.graph, x.shape, dtype_of(dtype, x.dtype), seed, mean, scale)


@lowers("Bernoulli")
def bernoulli(x: Tensor, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    chance = as_real(x)
    return (draw(x.graph, x.shape, chance.dtype, seed) < chance).cast(dtype_of(dtype, x.dtype))


@lowers("Multinomial")
def multinomial(logits: Tensor, *, dtype: int | None = None, sample_size: int = 1, seed: float | None = None) -> Tensor:
    """A sample is the number of classes whose running probability a uniform number reaches."""
    require_rank(logits, "input", 2, 2)
    batch, classes = logits.shape
    require(logits, 1, "<=", classes, "it needs at least one class")
    running = logits.cast(FLOAT64).apply(Softmax((1,))).apply(Scan("add", 1))

    def sample(index: list[Int], totals: Buffer, uniform: Buffer) -> Scalar:
        row, each = index[0], loop_over("class", classes)
        passed = totals[row, each] <= uniform[index] * totals[row, classes - 1]
        return reduce("add", [each], passed.cast(INT64)).cast(dtype_of(dtype, INT32))

    shape = (batch, sample_size)
    return tabulate("multinomial", shape, sample, running, draw(logits.graph, shape, FLOAT64, seed))


def _keep_all(mask_type: DType | None, x: Tensor, *, ratio: float = 0.5) -> list[Tensor]:
    return [x, Tensor.of(x.graph, Fill(const(1, x.dtype if mask_type is None else mask_type), x.shape))]


lowers("Dropout")(partial(_keep_all, None))
lowers("Dropout", since=10)(partial(_keep_all, BOOL))


@lowers("Dropout", since=12)
def dropout(
    x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None, *, seed: int | None = None
) -> list[Tensor]:
    if training is None or ((known := known_array(training)) is not None and not known.any()):
        return _keep_all(BOOL, x)
    wide = as_real(x)
    given = Tensor.constant(x.graph, 0.5, wide.dtype) if ratio is None else ratio.cast(wide.dtype)
    dropped = pointwise("ratio", lambda on, share: select(on, share, 0), training, given)
    kept = draw(x.graph, x.shape, wide.dtype, seed) >= dropped
    scaled = pointwise("dropout", lambda v, keep, share: v * keep.cast(v.dtype) / (1.0 - share), wide, kept, dropped)
    return [scaled.cast(x.dtype), kept]
