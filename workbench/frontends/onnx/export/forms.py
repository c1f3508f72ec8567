"""The ONNX operators for library operators. A form raises `NoForm` to have the node written as its maps instead."""

import dataclasses
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench import ops
from workbench.frontends.onnx.export.maps import REDUCTIONS
from workbench.frontends.onnx.export.scalars import arithmetic_type, formula
from workbench.frontends.onnx.export.writer import NoForm, Wire, Writer
from workbench.ir import Kernel, Operator, Scalar, Shape
from workbench.ir.integers import is_nonnegative
from workbench.ir.scalar import loads
from workbench.ir.types import FLOAT64, INT64, is_float
from workbench.ops.broadcasting import broadcast_shape
from workbench.ops.elementwise import placeholder

_BEFORE_THE_FIRST = np.iinfo(np.int64).min
_FORMS: dict[type, tuple[Callable[..., Any], set[str]]] = {}


def form[Form: Callable[..., Wire | Sequence[Wire]]](kind: type, fields: str = "") -> Callable[[Form], Form]:
    """Register `function(writer, op, kernel, *operands)`, which takes account of these fields of the operator."""

    def register(function: Form) -> Form:
        _FORMS[kind] = function, set(fields.split())
        return function

    return register


def _need(condition: object) -> None:
    if not condition:
        raise NoForm("its attributes have no counterpart")


def _only(record: Any, fields: set[str]) -> None:
    """A field that a form does not know of must not be dropped in silence."""
    others = (each for each in dataclasses.fields(record) if each.name not in fields and each.compare)
    _need(all(getattr(record, each.name) == each.default for each in others))


def write_operator(writer: Writer, op: Operator, kernel: Kernel, operands: Sequence[Wire]) -> Sequence[Wire]:
    if type(op) in _FORMS:
        function, fields = _FORMS[type(op)]
        _only(op, fields)
    elif isinstance(op, ops.Elementwise) and type(op).define is ops.Elementwise.define:
        function = _elementwise
    else:
        raise NoForm(f"ONNX has no operator like {op.label}")
    written = function(writer, op, kernel, *operands)
    return [written] if isinstance(written, Wire) else list(written)


def _used_shapes(root: Scalar, shapes: Sequence[Shape], operands: Sequence[Wire]) -> list[Shape]:
    used = set(loads(root))
    return [shape for place, shape in enumerate(shapes) if placeholder(place, operands[place].dtype) in used]


def _broadcast_formula(writer: Writer, root: Scalar, shapes: Sequence[Shape], operands: Sequence[Wire]) -> Wire:
    """With the shape of all the operands, even if the formula leaves some out."""
    wire, shape = formula(writer, root, operands), broadcast_shape(*shapes)
    return wire if broadcast_shape(*_used_shapes(root, shapes, operands)) == shape else writer.expand(wire, shape)


def _elementwise(writer: Writer, op: ops.Elementwise, kernel: Kernel, *operands: Wire) -> Wire:
    root = op.element(*(placeholder(position, wire.dtype) for position, wire in enumerate(operands)))
    return _broadcast_formula(writer, root, [buffer.shape for buffer in kernel.inputs], operands)


@form(ops.Gelu, "approximate")
def _gelu(writer: Writer, op: ops.Gelu, kernel: Kernel, x: Wire) -> Wire:
    return writer.op("Gelu", x, approximate="tanh" if op.approximate else "none")


@form(ops.BatchNorm, "epsilon")
def _batch_norm(writer: Writer, op: ops.BatchNorm, kernel: Kernel, x: Wire, *statistics: Wire) -> Wire:
    shape = kernel.inputs[0].shape
    channels = (*shape[1:2], *[1] * (len(shape) - 2))
    if len(shape) < 2 or x.dtype == FLOAT64 or any(buffer.shape != channels for buffer in kernel.inputs[1:]):
        return _elementwise(writer, op, kernel, x, *statistics)
    flat = (writer.squeeze(each, range(1, len(channels))) for each in statistics)
    return writer.op("BatchNormalization", x, *flat, epsilon=float(op.epsilon))


@form(ops.Copy)
def _copy(writer: Writer, op: ops.Copy, kernel: Kernel, x: Wire) -> Wire:
    return x


@form(ops.Reshape, "shape")
def _reshape(writer: Writer, op: ops.Reshape, kernel: Kernel, x: Wire) -> Wire:
    return writer.reshape(x, op.shape)


@form(ops.Transpose, "order")
def _transpose(writer: Writer, op: ops.Transpose, kernel: Kernel, x: Wire) -> Wire:
    return writer.transpose(x, op.order)


@form(ops.Expand, "shape")
def _expand(writer: Writer, op: ops.Expand, kernel: Kernel, x: Wire) -> Wire:
    return writer.expand(x, op.shape)


@form(ops.Concat, "axis")
def _concat(writer: Writer, op: ops.Concat, kernel: Kernel, *operands: Wire) -> Wire:
    return writer.op("Concat", *operands, axis=op.axis)


@form(ops.Slice, "starts steps shape")
def _slice(writer: Writer, op: ops.Slice, kernel: Kernel, x: Wire) -> Wire:
    """A backward slice is a forward one and a reversal, as no ONNX bound means "before the first, or empty"."""
    cuts = []
    for d, (start, step, count) in enumerate(zip(op.starts, op.steps, op.shape, strict=True)):
        if (start, step, count) != (0, 1, kernel.inputs[0].shape[d]):
            first = start if step > 0 else start + step * (count - 1)
            cuts.append((first, first + abs(step) * count, d, abs(step)))
    if cuts:
        x = writer.op("Slice", x, *map(writer.sizes, zip(*cuts, strict=True)))
    if reversals := [(-1, _BEFORE_THE_FIRST, d, -1) for d, step in enumerate(op.steps) if step < 0]:
        x = writer.op("Slice", x, *map(writer.sizes, zip(*reversals, strict=True)))
    return x


@form(ops.Pad, "before after mode")
def _pad(writer: Writer, op: ops.Pad, kernel: Kernel, x: Wire, fill: Wire | None = None) -> Wire:
    for pad, extent in zip(op.before + op.after, kernel.inputs[0].shape * 2, strict=True):
        # Runtimes disagree on cropping and repeating at once, and refuse to mirror more than there is.
        too_far = op.mode != "edge" and isinstance(room := extent - pad, int) and room < 1 and pad != 0
        _need(op.mode == "constant" or (is_nonnegative(pad) and not too_far))
    value = fill and writer.squeeze(fill, range(kernel.inputs[1].rank))
    return writer.op("Pad", x, writer.sizes(op.before + op.after), value, mode=op.mode)


@form(ops.SizeTable, "elements shape")
def _size_table(writer: Writer, op: ops.SizeTable, kernel: Kernel) -> Wire:
    table = writer.sizes(op.elements)
    return table if len(op.shape) == 1 else writer.reshape(table, op.shape)


@form(ops.Iota, "count")
def _iota(writer: Writer, op: ops.Iota, kernel: Kernel) -> Wire:
    return writer.range(op.count)


@form(ops.Fill, "value shape")
def _fill(writer: Writer, op: ops.Fill, kernel: Kernel) -> Wire:
    return writer.expand(formula(writer, op.value, ()), op.shape)


@form(ops.Gather, "axis")
@form(ops.GatherElements, "axis")
@form(ops.GatherND, "batch_dims")
def _gather(writer: Writer, op: Operator, kernel: Kernel, data: Wire, indices: Wire) -> Wire:
    where = {name: value for name, value in vars(op).items() if name in ("axis", "batch_dims")}
    return writer.op(type(op).__name__, data, writer.cast(indices, INT64), **where)


@form(ops.ScatterElements, "axis combine")
@form(ops.ScatterND, "combine")
def _scatter(writer: Writer, op: Any, kernel: Kernel, data: Wire, indices: Wire, updates: Wire) -> Wire:
    where: dict[str, Any] = {"axis": op.axis} if isinstance(op, ops.ScatterElements) else {}
    operands = data, writer.cast(indices, INT64), updates
    return writer.op(type(op).__name__, *operands, reduction=op.combine or "none", **where)


def _plain_arithmetic(x: Wire) -> None:
    _need(arithmetic_type(x.dtype) == x.dtype)


@form(ops.Einsum, "subscripts")
def _einsum(writer: Writer, op: ops.Einsum, kernel: Kernel, *operands: Wire) -> Wire:
    _plain_arithmetic(operands[0])
    extents = op.extents(kernel.inputs)
    stretched = {letter for letter, found in extents.items() if 1 in found and set(found) != {1}}
    ranks = [buffer.rank for buffer in kernel.inputs]
    is_product = len(ranks) == 2 and min(ranks) and _pattern(op) == _pattern(ops.Einsum.matmul(*ranks))
    if is_product and stretched.isdisjoint(op.summed):
        return writer.op("MatMul", *operands)
    _need(not stretched and all(ranks) and len(extents) <= len(string.ascii_lowercase))
    return writer.op("Einsum", *operands, equation=_pattern(op))


def _pattern(op: ops.Einsum) -> str:
    """The subscripts, with letters from `a` on in the order in which they appear."""
    return ops.Einsum.lettered(op.operands, op.result).subscripts


@form(ops.Reduce, "kind axes keepdims")
def _reduce(writer: Writer, op: ops.Reduce, kernel: Kernel, x: Wire) -> Wire:
    _plain_arithmetic(x)
    return writer.op(REDUCTIONS[op.kind], x, writer.literal(op.axes), keepdims=int(op.keepdims)) if op.axes else x


@form(ops.ArgReduce, "kind axis keepdims last")
def _arg_reduce(writer: Writer, op: ops.ArgReduce, kernel: Kernel, x: Wire) -> Wire:
    how = {"axis": op.axis, "keepdims": int(op.keepdims), "select_last_index": int(op.last)}
    return writer.op(f"Arg{op.kind.capitalize()}", writer.cast(x, arithmetic_type(x.dtype)), dtype=INT64, **how)


@form(ops.Sort, "axis descending count")
def _sort(writer: Writer, op: ops.Sort, kernel: Kernel, x: Wire) -> list[Wire]:
    wide, count = writer.cast(x, arithmetic_type(x.dtype)), writer.sizes([kernel.outputs[0].shape[op.axis]])
    values, places = writer.many("TopK", [wide, count], [wide.dtype, INT64], axis=op.axis, largest=int(op.descending))
    return [writer.cast(values, x.dtype), places]


@form(ops.Scan, "kind axis exclusive reverse")
def _scan(writer: Writer, op: ops.Scan, kernel: Kernel, x: Wire) -> Wire:
    _need(op.kind == "add")
    return writer.op("CumSum", x, writer.literal(op.axis), exclusive=int(op.exclusive), reverse=int(op.reverse))


@form(ops.Softmax, "axes log")
def _softmax(writer: Writer, op: ops.Softmax, kernel: Kernel, x: Wire) -> Wire:
    name, shape = "LogSoftmax" if op.log else "Softmax", kernel.inputs[0].shape
    if len(op.axes) == 1:
        return writer.op(name, x, axis=op.axes[0])
    _need(op.axes and op.axes == tuple(range(op.axes[0], len(shape))))
    rows = writer.op("Flatten", x, axis=op.axes[0])
    return writer.reshape(writer.op(name, rows, axis=1), shape)


@form(ops.Norm, "axes epsilon centred")
def _norm(writer: Writer, op: ops.Norm, kernel: Kernel, x: Wire, *affine: Wire) -> Wire:
    shape = kernel.inputs[0].shape
    # LayerNormalization would compute float64 in float32.
    _need(op.centred and op.axes and op.axes == tuple(range(op.axes[0], len(shape))) and x.dtype != FLOAT64)
    row = shape[op.axes[0] :]
    fits = affine and all(buffer.shape == row for buffer in kernel.inputs[1:])
    own = affine if fits else [writer.expand(writer.literal(1, x.dtype), row)]
    x = writer.op("LayerNormalization", x, *own, axis=op.axes[0], epsilon=float(op.epsilon))
    for name, operand in zip(("Mul", "Add"), () if fits else affine, strict=False):
        x = writer.op(name, x, operand)
    return x


@form(ops.Attention, "score weight")
def _attention(writer: Writer, op: ops.Attention, kernel: Kernel, *operands: Wire) -> Wire:
    queries, keys, values, *further = operands
    query_shape, key_shape, _, *further_shapes = (buffer.shape for buffer in kernel.inputs)
    raw_shape = broadcast_shape((*query_shape[:-1], 1), (*key_shape[:-2], 1, key_shape[-1]))
    shapes = [raw_shape, *further_shapes]
    scores = _broadcast_formula(writer, op.score, shapes, [writer.op("MatMul", queries, keys), *further])
    shapes[0] = broadcast_shape(*shapes)
    shares = _broadcast_formula(writer, op.weight, shapes, [writer.op("Softmax", scores, axis=-1), *further])
    return writer.op("MatMul", shares, values)


def _window(writer: Writer, slides: Sequence[ops.Slide]) -> tuple[dict[str, Any], list[Any]]:
    """The attributes that convolution and pooling share, and the padding before and after."""
    for slide in slides:
        _only(slide, {"size", "stride", "dilation", "before", "after", "ceil"})
    names = {"kernel_shape": "size", "strides": "stride", "dilations": "dilation"}
    attributes = {name: [getattr(slide, field) for slide in slides] for name, field in names.items()}
    return attributes, [writer.known(getattr(slide, side)) for side in ("before", "after") for slide in slides]


def _is_plain_padding(pads: Sequence[Any]) -> bool:
    return all(isinstance(pad, int) and pad >= 0 for pad in pads)


@form(ops.Conv, "slides groups")
def _conv(writer: Writer, op: ops.Conv, kernel: Kernel, x: Wire, *weights: Wire) -> Wire:
    _need(op.slides and not any(slide.ceil for slide in op.slides))
    attributes, pads = _window(writer, op.slides)
    if not _is_plain_padding(pads):
        count = len(op.slides)
        x, pads = writer.op("Pad", x, writer.sizes([0, 0, *pads[:count], 0, 0, *pads[count:]])), [0] * len(pads)
    return writer.op("Conv", x, *weights, pads=pads, group=op.groups, **attributes)


@form(ops.Pool, "kind slides count_padding")
def _pool(writer: Writer, op: ops.Pool, kernel: Kernel, x: Wire) -> Wire:
    attributes, pads = _window(writer, op.slides)
    ceil = {slide.ceil for slide in op.slides}
    _need(op.kind in ("max", "mean") and len(ceil) == 1 and _is_plain_padding(pads) and is_float(x.dtype))
    _need(all(pad < slide.size for pad, slide in zip(pads, op.slides * 2, strict=True)))
    if ceil == {True}:
        writer.needs_opset(22)  # before it, a last window may start in the padding
    attributes |= {"pads": pads, "ceil_mode": int(ceil.pop())}
    if op.kind == "max":
        return writer.op("MaxPool", x, **attributes)
    return writer.op("AveragePool", x, count_include_pad=int(op.count_padding), **attributes)
