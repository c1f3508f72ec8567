"""Convolution and its transposes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from workbench.errors import ModelError
from workbench.frontends.onnx.operators.activations import swish
from workbench.frontends.onnx.operators.checks import one_of, require, require_rank, require_shape
from workbench.frontends.onnx.operators.precision import widened
from workbench.frontends.onnx.operators.windows import extent_before, slides
from workbench.frontends.onnx.registry import integers_in, lowers, sizes_in
from workbench.ir import ROW_MAJOR, Buffer, Int, Scalar
from workbench.ir.integers import ceil_div, maximum, product
from workbench.ir.kernel import grid
from workbench.ir.scalar import all_of, as_scalar, inside, reduce
from workbench.ops import Conv, Pad, Slide, Tensor, concat, pointwise, tabulate
from workbench.ops.views import unflatten


@lowers("Conv")
def conv(x: Tensor, weights: Tensor, bias: Tensor | None = None, *, group: int = 1, **window: Any) -> Tensor:
    return x.apply(Conv(slides(x.shape[2:], **{"kernel_shape": weights.shape[2:], **window}), group), weights, bias)


@dataclass(frozen=True)
class _Phases:
    """One dimension of a transposed convolution. Results a stride apart are an ordinary convolution of the input."""

    slide: Slide
    extent: Int  # of the result

    @property
    def spacing(self) -> int:
        """Without a stride, the ordinary convolution can keep the dilation, and the weights need no zeros."""
        return self.slide.dilation if self.slide.stride == 1 else 1

    @property
    def taps(self) -> int:
        return -(-self.slide.span // (self.slide.stride * self.spacing))

    def source(self, position: Int) -> tuple[Int, Int]:
        """The place in the ordinary convolution's result, and the phase."""
        padded, stride = position + self.slide.before, self.slide.stride
        return padded // stride - self.slide.before // stride, padded % stride

    def ordinary(self, input_extent: Int) -> Slide:
        slide = Slide(self.taps, dilation=self.spacing)
        before = slide.span - 1 - self.slide.before // self.slide.stride
        return replace(slide, before=before, after=self.source(self.extent - 1)[0] + slide.span - input_extent - before)

    def weight(self, phase: Int, tap: Int) -> tuple[Int, Scalar]:
        """The tap of the model's weights, and whether there is one."""
        reach = phase + (self.taps - 1 - tap) * self.slide.stride * self.spacing
        exists = as_scalar(reach % self.slide.dilation).eq(0) & (as_scalar(reach) < self.slide.span)
        return reach // self.slide.dilation, exists


def _transposed_phases(
    x: Tensor,
    output_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    **window: Any,
) -> list[_Phases]:
    one_of("auto_pad", auto_pad, ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"))
    given = slides(x.shape[2:], auto_pad="VALID" if auto_pad == "VALID" else "NOTSET", **window)
    if len(output_padding) not in (0, len(given)) or len(output_shape) not in (0, len(given), x.rank):
        raise ModelError(f"its output_shape or output_padding does not fit {x.type}")
    result = []
    for d, (slide, count) in enumerate(zip(given, x.shape[2:], strict=True)):
        extent = extent_before(slide, count) + (output_padding[d] if output_padding else 0)
        if output_shape or auto_pad.startswith("SAME"):
            full = extent + slide.before + slide.after
            wanted = output_shape[d - len(given)] if output_shape else count * slide.stride
            cropped = maximum(full - wanted, 0)
            slide = replace(slide, before=cropped // 2 if auto_pad == "SAME_UPPER" else ceil_div(cropped, 2))
            extent = wanted if output_shape else full - cropped
        result.append(_Phases(slide, extent))
    return result


@lowers("ConvTranspose")
def conv_transpose(x: Tensor, weights: Tensor, bias: Tensor | None = None, *, group: int = 1, **window: Any) -> Tensor:
    """An ordinary convolution with a channel for each phase of the stride, whose results are then interleaved.

    So no multiplication is spent on the zeros between inputs, and it runs on the same micro-kernel as `Conv`.
    """
    phases = _transposed_phases(x, **{"kernel_shape": weights.shape[2:], **window})
    require(x, 1, "<=", group, "it needs at least one group")
    require_shape(weights, "weights", [x.shape[1], None, *(each.slide.size for each in phases)])
    require(x, weights.shape[0] % group, "==", 0, f"the channels of {x.type} do not make {group} groups")
    inputs, outputs = weights.shape[0] // group, weights.shape[1]
    require_shape(bias, "bias", [group * outputs])
    channels = (group, *(each.slide.stride for each in phases), outputs)

    def weight(index: list[Int], given: Buffer) -> Scalar:
        member, *offsets, output = unflatten(index[0], channels)
        taps, exist = zip(*map(_Phases.weight, phases, offsets, index[2:]), strict=True)
        return given.load([member * inputs + index[1], output, *taps], all_of(exist))

    def repeated(index: list[Int], given: Buffer) -> Scalar:
        member, *_, output = unflatten(index[0], channels)
        return given[member * outputs + output]

    def interleaved(index: list[Int], planes: Buffer) -> Scalar:
        places, offsets = zip(*map(_Phases.source, phases, index[2:]), strict=True)
        member, output = unflatten(index[1], (group, outputs))
        return planes[[index[0], ROW_MAJOR.offset(channels, [member, *offsets, output]), *places]]

    filters = tabulate("phase_weights", (product(channels), inputs, *(each.taps for each in phases)), weight, weights)
    shifts = bias and tabulate("phase_bias", [product(channels)], repeated, bias)
    planes = x.apply(Conv(tuple(map(_Phases.ordinary, phases, x.shape[2:])), group), filters, shifts)
    shape = (x.shape[0], group * outputs, *(each.extent for each in phases))
    return tabulate("interleave", shape, interleaved, planes)


@lowers("Col2Im")
def columns_to_image(x: Tensor, image_shape: Tensor, block_shape: Tensor, **attributes: Any) -> Tensor:
    """Each pixel adds up the blocks that cover it, so no two write to one place."""
    extents, block = tuple(sizes_in(image_shape)), tuple(integers_in(block_shape))
    window = slides(extents, kernel_shape=block, **attributes)
    counts = tuple(map(Slide.count, window, extents))
    require_shape(x, "input", [None, None, product(counts)])
    require(x, x.shape[1] % product(block), "==", 0, f"{x.type} does not hold whole blocks of {list(block)}")

    def element(index: list[Int], columns: Buffer) -> Scalar:
        taps, places, covers = grid(block, "k"), [], []
        for slide, position, tap, count in zip(window, index[2:], taps, counts, strict=True):
            start = position - slide.position(0, tap)
            places.append(start // slide.stride)
            covers += [as_scalar(start % slide.stride).eq(0), inside(places[-1], count)]
        row = index[1] * product(block) + ROW_MAJOR.offset(block, taps)
        return reduce("add", taps, columns.load([index[0], row, ROW_MAJOR.offset(counts, places)], all_of(covers)))

    return tabulate("col2im", (x.shape[0], x.shape[1] // product(block), *extents), element, x)


@lowers("CausalConvWithState")
@widened
def causal_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Tensor]:
    one_of("activation", activation, ("none", "silu", "swish"))
    require_rank(x, "input", 3, 3)
    require_shape(weights, "weight", [x.shape[1], 1, None])
    (slide,) = slides(x.shape[2:], kernel_shape=weights.shape[2:], dilations=[dilation])
    require_shape(state, "past_state", [*x.shape[:2], slide.span - 1])
    history = x.apply(Pad((0, 0, slide.span - 1), (0, 0, 0))) if state is None else concat([state, x], 2)

    def element(index: list[Int], samples: Buffer, filters: Buffer, shifts: Buffer | None) -> Scalar:
        (batch, channel, time), (tap,) = index, grid((slide.size,), "k")
        total = reduce("add", [tap], samples[batch, channel, slide.position(time, tap)] * filters[channel, 0, tap])
        return total if shifts is None else total + shifts[channel]

    require_shape(bias, "bias", [x.shape[1]])
    result = tabulate("causal_conv", x.shape, element, history, weights, bias)
    activated = result if activation == "none" else pointwise("swish", swish, result)
    return [activated, history.slice({2: (x.shape[2], None, 1)})]
