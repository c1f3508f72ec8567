"""The built-in alternatives to the operators' own definitions."""

from workbench.errors import NotApplicable
from workbench.ir import Axis, Buffer, Kernel, Scalar
from workbench.ir.integers import product
from workbench.ir.kernel import grid, input_buffers, loop_over, map_kernel, stage, store
from workbench.ir.scalar import apply, const, iterate, select, widened
from workbench.ir.types import working_type
from workbench.ops import Attention, Conv, Einsum, Norm, Softmax, Tensor, pointwise, primitive
from workbench.ops.elementwise import fill_in, placeholder
from workbench.ops.reductions import Stages
from workbench.ops.views import unflatten
from workbench.ops.windows import Window
from workbench.transforms.contractions import contract_pairwise
from workbench.transforms.draft import Draft
from workbench.transforms.expansion import expander


def _kernel_node(kernel: Kernel, label: str, *operands: Tensor) -> Tensor:
    graph = operands[0].graph
    return Tensor(graph, graph.add(kernel, [each.name for each in operands], label=label).outputs[0])


@expander(Softmax, "three-pass")
def softmax_in_three_passes(op: Softmax, x: Tensor) -> Tensor:
    """One kernel that reads a row for its maximum, for its sum and for its result: the definition."""
    return _kernel_node(op.define(*input_buffers([x.type])), op.label, x)


@expander(Softmax, "online")
def softmax_online(op: Softmax, x: Tensor) -> Tensor:
    """One pass for the maximum and the sum together, which is rescaled whenever the maximum grows. No row is kept."""
    (buffer,) = inputs = input_buffers([x.type])
    index, extents = grid(x.shape), tuple(x.shape[d] for d in op.axes)
    dtype = working_type(x.dtype)

    def step(position: Axis, peak: Scalar, total: Scalar) -> list[Scalar]:
        within = dict(zip(op.axes, unflatten(position, extents), strict=True))
        element = widened(buffer[[within.get(d, place) for d, place in enumerate(index)]])
        higher = apply("max", peak, element)
        # While all elements so far are -inf, they add nothing; subtracting -inf from them would give NaN.
        origin = select(higher.eq(float("-inf")), const(0, dtype), higher)
        return [higher, total * apply("exp", peak - origin) + apply("exp", element - origin)]

    state = iterate(product(extents), [const(float("-inf"), dtype), const(0, dtype)], step)
    peak, total = Buffer("peak", dtype, ()), Buffer("total", dtype, ())
    stages = Stages()
    stages.stages.append(stage((), store(peak, (), state[0]), store(total, (), state[1])))
    shifted = widened(buffer[index]) - peak[()]
    value = shifted - apply("log", total[()]) if op.log else apply("exp", shifted) / total[()]
    return _kernel_node(stages.kernel(inputs, index, [index[d] for d in op.axes], value.cast(x.dtype)), op.label, x)


@expander(Softmax, "operators")
def softmax_as_operators(op: Softmax, x: Tensor) -> Tensor:
    wide = x.cast(working_type(x.dtype))
    shifted = wide - wide.reduce("max", op.axes, keepdims=True)
    weights = primitive("exp", shifted)
    total = weights.sum(op.axes, keepdims=True)
    return (shifted - primitive("log", total) if op.log else weights / total).cast(x.dtype)


@expander(Norm, "operators")
def norm_as_operators(op: Norm, x: Tensor, *affine: Tensor) -> Tensor:
    value = x.cast(working_type(x.dtype))
    # The second round takes out what rounding left of a large mean.
    for _ in range(2 * op.centred):
        value = value - value.mean(op.axes, keepdims=True)
    value = value / primitive("sqrt", (value * value).mean(op.axes, keepdims=True) + op.epsilon)
    for name, operand in zip(("mul", "add"), affine, strict=False):
        value = primitive(name, value, operand.cast(value.dtype))
    return value.cast(x.dtype)


@expander(Attention, "operators")
def attention_as_operators(op: Attention, queries: Tensor, keys: Tensor, values: Tensor, *further: Tensor) -> Tensor:
    def through(formula: Scalar, name: str, first: Tensor) -> Tensor:
        if formula is placeholder(0, first.dtype):
            return first
        return pointwise(name, lambda *elements: fill_in(formula, elements), first, *further)

    scores = through(op.score, "score", queries @ keys)
    return through(op.weight, "weight", scores.apply(Softmax((scores.rank - 1,)))) @ values


@expander(Conv, "direct")
def direct_convolution(op: Conv, *operands: Tensor) -> Tensor:
    """One kernel that reads each window where it lies: the definition."""
    return _kernel_node(op.define(*input_buffers(each.type for each in operands)), op.label, *operands)


@expander(Conv, "im2col")
def convolution_by_columns(op: Conv, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """Copy each window into a row of a matrix, and multiply that by the weights."""
    (buffer,), window = input_buffers([x.type]), Window(op.slides, x.shape[2:])
    (batch, *_), (channels, depth, *_) = x.shape, weights.shape
    n, group, c = loop_over("n", batch), loop_over("g", op.groups), loop_over("c", depth)
    gather = map_kernel(
        [buffer], [n, group, *window.places, c, *window.taps], window.read(buffer, n, group * depth + c)
    )
    windows = _kernel_node(gather, "im2col", x)
    places, row = windows.shape[2 : x.rank], product(weights.shape[1:])
    rows = windows.reshape([batch, op.groups, product(places), row])
    result = rows.apply(Einsum("ngpk,gok->ngop"), weights.reshape([op.groups, channels // op.groups, row]))
    result = result.reshape([batch, channels, *places])
    return result if bias is None else result + bias.reshape([channels, *[1] * len(places)])


@expander(Einsum, "pairwise")
def einsum_in_pairs(op: Einsum, *operands: Tensor) -> Tensor:
    if len(operands) < 3:
        raise NotApplicable("it has no more than two operands")
    graph = operands[0].graph
    assert isinstance(graph, Draft)
    return contract_pairwise(graph, op, operands)
