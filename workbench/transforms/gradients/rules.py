"""Gradients written out, for the operators whose derived gradient is slow or keeps too much in memory.

A rule gives the shares of a node's operands, or None to leave the node to the derivation.
"""

from collections.abc import Callable, Sequence
from typing import Any

from workbench.ir import Buffer, Int, Node, Scalar, Stage
from workbench.ir.integers import ceil_div, product
from workbench.ir.kernel import extents, grid, loop_over, stage, store
from workbench.ir.scalar import all_of, apply, as_scalar, inside, reduce
from workbench.ops import Attention, Conv, Norm, Softmax
from workbench.ops.broadcasting import broadcast_read, broadcast_shape
from workbench.ops.elementwise import fill_in, placeholder
from workbench.ops.reductions import Stages, mean
from workbench.ops.windows import Window
from workbench.transforms.gradients.maps import Maps
from workbench.transforms.gradients.scalars import Cotangent, pull_back, times
from workbench.transforms.gradients.tape import Shares, Tape

# An index, those of its axes that the stage loops over, and a value.
type Result = tuple[Sequence[Int], Sequence[Int], Scalar]


def _row_kernel(maps: Maps, outer: Sequence[Int], stages: Stages, *results: Result) -> list[Buffer]:
    outputs = [Buffer(f"out{place}", value.dtype, extents(index)) for place, (index, _, value) in enumerate(results)]
    writes: list[Stage] = [
        stage(row, store(output, index, value)) for output, (index, row, value) in zip(outputs, results, strict=True)
    ]
    return maps.kernel(outer, [*stages.stages, *writes], outputs)


def _row_and_rest(index: Sequence[Int], dimensions: Sequence[int]) -> tuple[list[Int], list[Int]]:
    return [index[d] for d in dimensions], [position for d, position in enumerate(index) if d not in dimensions]


def softmax(tape: Tape, node: Node, op: Softmax, g: Buffer) -> Shares:
    """From the result alone, in one pass over each row."""
    (x,), y = tape.maps.operands(node), tape.maps.buffer(node.outputs[0])
    index, stages = grid(x.shape), Stages()
    row, outer = _row_and_rest(index, op.axes)
    if op.log:
        value = g[index] - times(stages.keep("total", reduce("add", row, g[index])), apply("exp", y[index]))
    else:
        # A fully masked row is NaN, which models replace by 0 afterwards. Its cotangent is then 0, and must stay so.
        value = times(g[index] - stages.keep("expected", reduce("add", row, times(g[index], y[index]))), y[index])
    yield x, _row_kernel(tape.maps, outer, stages, (index, row, value))[0]


def norm(tape: Tape, node: Node, op: Norm, g: Buffer) -> Shares:
    """Each row's statistics are computed again while the row is in cache, so only the operand is kept."""
    maps, (x, *affine) = tape.maps, tape.maps.operands(node)
    index, stages = grid(x.shape), Stages()
    row, outer = _row_and_rest(index, op.axes)
    first = [0 if d in op.axes else position for d, position in enumerate(index)]
    shifted = x[index] - x.load(first, inside(0, product(extents(row)))) if op.centred else x[index]
    centre = stages.keep("mean", mean(row, shifted)) if op.centred else None
    deviation = shifted if centre is None else shifted - centre
    inverse = stages.keep("inverse_deviation", 1.0 / apply("sqrt", mean(row, deviation * deviation) + op.epsilon))

    scaled = g[index] * broadcast_read(affine[0], index) if affine else g[index]
    along = stages.keep("along", mean(row, scaled * deviation) * inverse * inverse)
    across = scaled - stages.keep("level", mean(row, scaled)) if op.centred else scaled
    statistics: list[Result] = [(outer, (), each) for each in (inverse, centre) if each is not None and affine]
    of_x, *kept = _row_kernel(maps, outer, stages, (index, row, (across - deviation * along) * inverse), *statistics)
    yield x, of_x
    if affine:
        normalised = (shifted - kept[1][outer] if op.centred else shifted) * kept[0][outer]
        for operand, share in zip(affine, (g[index] * normalised, g[index]), strict=False):
            if tape.wants(operand):
                yield operand, maps.sum_into(broadcast_read(operand, index), index, Cotangent(share))


def convolution(tape: Tape, node: Node, op: Conv, g: Buffer) -> Shares | None:
    """With a stride, most taps miss any given input element. So each phase of the input gets a dense convolution."""
    strided = any(slide.stride > 1 for slide in op.slides) and all(slide.dilation == 1 for slide in op.slides)
    return _by_phases(tape, node, op, g) if strided else None


def _by_phases(tape: Tape, node: Node, op: Conv, g: Buffer) -> Shares:
    maps, (x, weights, *bias) = tape.maps, tape.maps.operands(node)
    window = Window(op.slides, x.shape[2:])
    n, o, c = loop_over("n", x.shape[0]), loop_over("o", weights.shape[0]), loop_over("c", weights.shape[1])
    channel = o // (weights.shape[0] // op.groups) * weights.shape[1] + c
    result = [n, o, *window.places]
    if bias and tape.wants(bias[0]):
        yield bias[0], maps.sum_into(bias[0][o], result, Cotangent(g[result]))
    if tape.wants(weights):
        share = Cotangent(window.read(x, n, channel) * g[result])
        yield weights, maps.sum_into(weights[[o, c, *window.taps]], [*result, c, *window.taps], share)
    if not tape.wants(x):
        return

    phases = [loop_over(f"phase{d}", min(slide.stride, slide.size)) for d, slide in enumerate(op.slides)]
    hops = [loop_over(f"hop{d}", ceil_div(slide.size, slide.stride)) for d, slide in enumerate(op.slides)]
    taps = [hop * slide.stride + phase for slide, hop, phase in zip(op.slides, hops, phases, strict=True)]
    by_phase = [*phases, o, c, *hops]
    sorted_taps = maps.tabulate(by_phase, weights.load([o, c, *taps], all_of(map(inside, taps, weights.shape[2:]))))
    cells = [place + hop for place, hop in zip(window.places, hops, strict=True)]
    cell_counts = [places + count - 1 for places, count in zip(extents(window.places), extents(hops), strict=True)]
    phased = Buffer("phased", x.dtype, (*extents(phases), *x.shape[:2], *cell_counts))
    share = Cotangent(g[result] * sorted_taps[by_phase])
    phased = maps.sum_into(phased[[*phases, n, channel, *cells]], [*phases, *result, *hops, c], share)

    index = grid(x.shape)
    padded = [(place + slide.before, slide.stride) for place, slide in zip(index[2:], op.slides, strict=True)]
    source = [*(at % stride for at, stride in padded), *index[:2], *(at // stride for at, stride in padded)]
    yield x, maps.tabulate(index, phased.load(source, all_of(map(inside, source, phased.shape))))


def attention(tape: Tape, node: Node, op: Attention, g: Buffer) -> Shares | None:
    """The scores are computed again, once by rows for the queries and once by columns for the keys and values."""
    further = tape.maps.operands(node)[3:]
    return None if any(map(tape.wants, further)) else _by_rows_and_columns(tape, node, op, g)


def _slope(formula: Scalar, operands: Sequence[Scalar], g: Scalar) -> Scalar:
    """The cotangent of a formula's first operand, given that of its result."""
    variable, incoming = placeholder(0, operands[0].dtype), placeholder(len(operands), g.dtype)
    found = pull_back(formula, Cotangent(incoming), lambda load: load is variable)
    return fill_in(found[variable].total, [*operands, g]) if found else as_scalar(0, variable.dtype)


def _by_rows_and_columns(tape: Tape, node: Node, op: Attention, g: Buffer) -> Shares:
    maps, (queries, keys, values, *further) = tape.maps, tape.maps.operands(node)
    batch = grid(g.shape[:-2], "b")
    columns = broadcast_shape(keys.shape[-1:], *(buffer.shape[-1:] for buffer in further))[0]
    i, j = loop_over("i", g.shape[-2]), loop_over("j", columns)
    d, e = loop_over("d", queries.shape[-1]), loop_over("e", values.shape[-1])
    query, key = broadcast_read(queries, [*batch, i, d]), broadcast_read(keys, [*batch, d, j])
    value, incoming = broadcast_read(values, [*batch, j, e]), g[[*batch, i, e]]
    extras = [broadcast_read(buffer, [*batch, i, j]) for buffer in further]

    stages = Stages()
    raw = stages.keep("raw", reduce("add", [d], stages.keep("query", query, [d]) * key), [j])
    score = fill_in(op.score, [raw, *extras])
    peak = stages.keep("peak", reduce("max", [j], score))
    weights = stages.keep("weights", apply("exp", score - peak), [j])
    inverse_sum = stages.keep("inverse_sum", 1.0 / reduce("add", [j], weights))
    share = weights * inverse_sum
    of_weight = reduce("add", [e], stages.keep("incoming", incoming, [e]) * value)
    of_share = stages.keep("of_shares", _slope(op.weight, [share, *extras], of_weight), [j])
    expected = stages.keep("expected", reduce("add", [j], times(of_share, share)))
    of_raw = stages.keep("of_raw", _slope(op.score, [raw, *extras], times(of_share - expected, share)), [j])
    row = [*batch, i]
    statistics: list[Result] = [(row, (), each) for each in (peak, inverse_sum, expected)]
    of_query, *kept = _row_kernel(maps, row, stages, ([*row, d], [d], reduce("add", [j], of_raw * key)), *statistics)
    peak, inverse_sum, expected = (buffer[row] for buffer in kept)

    stages = Stages()
    raw = stages.keep("raw", reduce("add", [d], stages.keep("key", key, [d]) * query), [i])
    share = stages.keep("shares", apply("exp", fill_in(op.score, [raw, *extras]) - peak) * inverse_sum, [i])
    of_weight = reduce("add", [e], stages.keep("value", value, [e]) * incoming)
    of_score = times(_slope(op.weight, [share, *extras], of_weight) - expected, share)
    of_raw = stages.keep("of_raw", _slope(op.score, [raw, *extras], of_score), [i])
    weight = fill_in(op.weight, [share, *extras])
    weight = share if weight is share else stages.keep("weights", weight, [i])
    of_key, of_value = _row_kernel(
        maps,
        [*batch, j],
        stages,
        ([*batch, d, j], [d], reduce("add", [i], of_raw * query)),
        ([*batch, j, e], [e], reduce("add", [i], weight * incoming)),
    )
    for load, found, last in ((query, of_query, [i, d]), (key, of_key, [d, j]), (value, of_value, [j, e])):
        if tape.wants(load.data):
            yield load.data, maps.sum_into(load, [*batch, *last], Cotangent(found[[*batch, *last]]))


RULES: dict[type, Callable[[Tape, Node, Any, Buffer], Shares | None]] = {
    Softmax: softmax,
    Norm: norm,
    Conv: convolution,
    Attention: attention,
}
