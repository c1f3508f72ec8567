"""Random operators. A node's values follow from its seed, or without one from its name and the seed of the run."""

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
from workbench.ops.random import RunSeed


def _run_seed(graph: GraphBuilder) -> Tensor:
    """One for each graph, since each ends a native segment."""
    earlier = next((node for node in graph.nodes.values() if isinstance(node.op, RunSeed)), None)
    return Tensor(graph, earlier.outputs[0]) if earlier else Tensor.of(graph, RunSeed())


def draw(
    graph: GraphBuilder,
    shape: Sequence[Int],
    dtype: DType,
    seed: float | None,
    trip: Tensor | None,
    normal: bool = False,
) -> Tensor:
    """In float64 for that type, and otherwise in float32. Inside a loop, `trip` counts its trips."""
    streams = [] if trip is None else [trip]
    if seed is None:
        # Unnamed nodes can share a stem, but never their place in the graph.
        key = zlib.crc32(graph.stem.encode()) << 32 | len(graph.nodes)
        streams.append(_run_seed(graph))
    else:
        key = seed if isinstance(seed, int) else int(np.float64(seed).view(np.int64))
    op = Random(tuple(shape), key, normal, FLOAT64 if dtype == FLOAT64 else FLOAT32)
    return Tensor.of(graph, op, *streams)


def _drawn_like(
    normal: bool,
    like: Tensor | None = None,
    *,
    graph: GraphBuilder,
    trip: Tensor | None = None,
    shape: Sequence[Int] = (),
    dtype: int | None = None,
    seed: float | None = None,
    low: float = 0.0,
    high: float = 1.0,
    mean: float = 0.0,
    scale: float = 1.0,
) -> Tensor:
    element = dtype_of(dtype, FLOAT32 if like is None else like.dtype)
    origin, width = (mean, scale) if normal else (low, high - low)
    standard = draw(graph, shape if like is None else like.shape, element, seed, trip, normal)
    return pointwise("rescale", lambda value: (origin + value * width).cast(element), standard)


lowers("RandomUniform", "RandomUniformLike")(partial(_drawn_like, False))
lowers("RandomNormal", "RandomNormalLike")(partial(_drawn_like, True))


@lowers("Bernoulli")
def bernoulli(x: Tensor, *, dtype: int | None = None, seed: float | None = None, trip: Tensor | None = None) -> Tensor:
    chance = as_real(x)
    return (draw(x.graph, x.shape, chance.dtype, seed, trip) < chance).cast(dtype_of(dtype, x.dtype))


@lowers("Multinomial")
def multinomial(
    logits: Tensor,
    *,
    dtype: int | None = None,
    sample_size: int = 1,
    seed: float | None = None,
    trip: Tensor | None = None,
) -> Tensor:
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
    return tabulate("multinomial", shape, sample, running, draw(logits.graph, shape, FLOAT64, seed, trip))


def _keep_all(mask_type: DType | None, x: Tensor, *, ratio: float = 0.5) -> list[Tensor]:
    return [x, Tensor.of(x.graph, Fill(const(1, x.dtype if mask_type is None else mask_type), x.shape))]


lowers("Dropout")(partial(_keep_all, None))
lowers("Dropout", since=10)(partial(_keep_all, BOOL))


@lowers("Dropout", since=12)
def dropout(
    x: Tensor,
    ratio: Tensor | None = None,
    training: Tensor | None = None,
    *,
    seed: int | None = None,
    trip: Tensor | None = None,
) -> list[Tensor]:
    if training is None or ((known := known_array(training)) is not None and not known.any()):
        return _keep_all(BOOL, x)
    wide = as_real(x)
    given = Tensor.constant(x.graph, 0.5, wide.dtype) if ratio is None else ratio.cast(wide.dtype)
    dropped = pointwise("ratio", lambda on, share: select(on, share, 0), training, given)
    kept = draw(x.graph, x.shape, wide.dtype, seed, trip) >= dropped
    scaled = pointwise("dropout", lambda v, keep, share: v * keep.cast(v.dtype) / (1.0 - share), wide, kept, dropped)
    return [scaled.cast(x.dtype), kept]
