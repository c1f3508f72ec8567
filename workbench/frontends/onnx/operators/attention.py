"""Attention and rotary position embeddings."""

import numpy as np

from workbench.errors import ModelError
from workbench.frontends.onnx.operators.checks import one_of, require, require_rank, require_shape
from workbench.frontends.onnx.operators.precision import dtype_of, is_narrow_float, widened
from workbench.frontends.onnx.operators.rearranging import repeated
from workbench.frontends.onnx.registry import lowers
from workbench.ir import Buffer, DType, Int, Scalar, Shape
from workbench.ir.scalar import all_of, apply, as_scalar, const, inside, select
from workbench.ir.types import BOOL, FLOAT64
from workbench.ops import Gather, Softmax, Tensor, concat, pointwise, tabulate, with_item
from workbench.ops.broadcasting import broadcast_read, broadcast_requirements, broadcast_shape


def _split_heads(x: Tensor, heads: int | None) -> Tensor:
    """As [batch, head, position, feature]."""
    require_rank(x, "input", 3, 4)
    if x.rank == 4:
        return x
    if not heads or heads < 0:
        raise ModelError(f"{x.type} has its heads packed, so it needs their number")
    return x.reshape([*x.shape[:2], heads, x.shape[2] // heads]).transpose([0, 2, 1, 3])


def _join_heads(x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return x.transpose([0, 2, 1, 3]).reshape([batch, length, heads * width])


def _share_heads(x: Tensor, heads: Int) -> Tensor:
    """Each head of keys or values serves a run of query heads."""
    if x.shape[1] in (1, heads):
        return x
    run = heads // x.shape[1]
    require(x, run * x.shape[1], "==", heads, f"{heads} query heads cannot share the heads of {x.type}")
    return repeated(x, 1, run, heads)


def _bias(
    queries: Tensor, keys: Int, mask: Tensor | None, lengths: Tensor | None, past: Int, left: int, right: int
) -> Tensor:
    """What is added to the scores: the mask, and -inf outside the window and past the valid keys."""
    dtype = queries.dtype
    shapes: list[Shape] = [(1 if lengths is None else queries.shape[0], 1, queries.shape[2], keys)]
    require_shape(lengths, "nonpad_kv_seqlen", queries.shape[:1])
    if mask is not None:
        require_rank(mask, "attn_mask", 1, 4)
        require(mask, mask.shape[-1], "<=", keys, "its mask is longer than the keys")
        shapes.append((*mask.shape[:-1], 1))
        for each in broadcast_requirements(shapes[-1], (*queries.shape[:-1], 1)):
            queries.graph.require(each)

    def element(index: list[Int], given: Buffer | None, valid: Buffer | None) -> Scalar:
        batch, _, row, column = index
        offset = as_scalar(past) if valid is None else valid[batch] - queries.shape[2]
        allowed = [] if valid is None else [valid[batch] > column]
        allowed += [offset + (row - column) <= left] * (left >= 0) + [(column - row) - offset <= right] * (right >= 0)
        added = const(0, dtype)
        if given is not None:
            # A mask that is shorter than the keys hides the rest.
            allowed.append(covered := inside(column, given.shape[-1]))
            value = given.load(with_item(broadcast_read(given, index).index, given.rank - 1, column), covered)
            allowed, added = ([*allowed, value], added) if given.dtype == BOOL else (allowed, value.cast(dtype))
        return select(all_of(allowed), added, -np.inf)

    return tabulate("attention_bias", broadcast_shape(*shapes), element, mask, lengths, graph=queries.graph)


def _probabilities(scores: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    """A row whose keys are all hidden gives zeros."""
    shares = scores.cast(dtype).apply(Softmax((3,))).cast(scores.dtype)
    if bias is None:
        return shares
    peak = bias.reduce("max", [3], keepdims=True)
    return pointwise("unmasked", lambda share, top: select(top.eq(-np.inf), 0, share), shares, peak)


@lowers("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Tensor]:
    """Spelled out in products and a softmax, which `RecognizeAttention` joins as it does any exporter's."""
    one_of("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    queries, keys, values = _split_heads(q, q_num_heads), _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    past: Int = 0
    if past_key is not None and past_value is not None and lengths is None:
        keys, values, past = concat([past_key, keys], 2), concat([past_value, values], 2), past_key.shape[2]
    elif past_key is not None or past_value is not None:
        raise ModelError("past_key and past_value go together, and not with nonpad_kv_seqlen")
    heads, width = queries.shape[1], queries.shape[3]

    def scaled(x: Scalar, exponent: float) -> Scalar:
        factor = as_scalar(width, FLOAT64) if scale is None else const(scale, FLOAT64)
        return x * apply("pow", factor, -exponent / 2 if scale is None else exponent).cast(x.dtype)

    transposed = _share_heads(keys, heads).transpose([0, 1, 3, 2])
    if is_narrow_float(q.dtype):
        # Half of the scale on each side keeps the scores within range.
        left, right = (pointwise("scale", lambda x: scaled(x, 0.5), each) for each in (queries, transposed))
        raw = left @ right
    else:
        raw = pointwise("scale", lambda x: scaled(x, 1), queries @ transposed)
    capped = pointwise("softcap", lambda x: apply("tanh", x / softcap) * softcap, raw) if softcap > 0 else raw

    ahead, bias = 0 if is_causal else right_window_size, None
    if mask is not None or lengths is not None or max(left_window_size, ahead) >= 0:
        bias = _bias(queries, keys.shape[2], mask, lengths, past, left_window_size, ahead)
    scores = capped if bias is None else capped + bias
    require_shape(scores, "scores, with the mask added,", raw.shape)
    shares = _probabilities(scores, bias, dtype_of(softmax_precision, q.dtype))
    mixed = shares @ _share_heads(values, heads).cast(q.dtype)
    return [
        _join_heads(mixed) if q.rank == 3 else mixed,
        keys,
        values,
        (raw, capped, scores, shares)[qk_matmul_output_mode],
    ]


@lowers("RotaryEmbedding")
@widened
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _split_heads(x, num_heads)
    batch, _, length, width = heads.shape
    half = (rotary_embedding_dim or width) // 2
    require(x, 2 * half, "<=", width, "it rotates more features than a head has")
    if positions is not None:
        cos, sin = (table.apply(Gather(), positions) for table in (cos, sin))
    cos, sin = (table.expand([batch, length, 1]) for table in (cos, sin))
    for table in (cos, sin):
        require_shape(table, "table of angles", [batch, length, half])

    def element(index: list[Int], source: Buffer, cosines: Buffer, sines: Buffer) -> Scalar:
        feature, rotates = index[3], inside(index[3], 2 * half)
        pair, side = (feature // 2, feature % 2) if interleaved else (feature % half, feature // half)
        partner = source.load(with_item(index, 3, feature + (1 - 2 * side) * (1 if interleaved else half)), rotates)
        cosine, sine = (table.load([index[0], index[2], pair], rotates) for table in (cosines, sines))
        rotated = source[index] * cosine + select(as_scalar(side).eq(0), -partner, partner) * sine
        return select(rotates, rotated, source[index])

    rotated = tabulate("rotary", heads.shape, element, heads, cos, sin)
    return _join_heads(rotated) if x.rank == 3 else rotated
