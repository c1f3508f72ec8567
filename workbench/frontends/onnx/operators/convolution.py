"""Convolution and its transposes."""

import itertools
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
from workbench.ir.scalar import TRUE, all_of, as_scalar, const, inside, reduce
from workbench.ir.simplify import simplify
from workbench.ops import Conv, Pad, Slide, Tensor, concat, pointwise, tabulate
from workbench.ops.views import first_that_holds, unflatten


@lowers("Conv")
def conv(x: Tensor, weights: Tensor, bias: Tensor | None = None, *, group: int = 1, **window: Any) -> Tensor:
    return x.apply(Conv(slides(x.shape[2:], **{"kernel_shape": weights.shape[2:], **window}), group), weights, bias)


@dataclass(frozen=True)
class _Phases:
    """One dimension of a transposed convolution. Results a stride apart are an ordinary convolution of the input."""

    slide: Slide
    extent: Int  # of the result

    def runs(self) -> list["_Run"]:
        """Phases in a row that use the same inputs. Padding the others' weights with zeros would spread NaN."""
        slide, runs = self.slide, []

        def distances(phase: int) -> tuple[int, ...]:
            reaches = range(phase, slide.span, slide.stride)
            return tuple(reach // slide.stride for reach in reaches if reach % slide.dilation == 0)

        for used, alike in itertools.groupby(range(slide.stride), distances):
            phases = list(alike)
            runs.append(_Run(self, phases[0], len(phases), used))
        return runs

    def source(self, position: Int) -> tuple[Int, Int]:
        """The place in the ordinary convolution's result, and the phase."""
        padded, stride = position + self.slide.before, self.slide.stride
        return padded // stride - self.slide.before // stride, padded % stride


@dataclass(frozen=True)
class _Run:
    """`count` phases from `first`, which read the inputs that lie `distances` before their place."""

    phases: _Phases
    first: int
    count: int
    distances: tuple[int, ...]

    @property
    def spacing(self) -> int:
        return self.distances[1] - self.distances[0] if len(self.distances) > 1 else 1

    def ordinary(self, input_extent: Int) -> Slide:
        whole, slide = self.phases.slide, Slide(len(self.distances), dilation=self.spacing)
        before = self.distances[-1] - whole.before // whole.stride
        last = self.phases.source(self.phases.extent - 1)[0]
        return replace(slide, before=before, after=last + slide.span - input_extent - before)

    def model_tap(self, offset: Int, tap: Int) -> Int:
        slide = self.phases.slide
        return (self.first + offset + (self.distances[-1] - tap * self.spacing) * slide.stride) // slide.dilation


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
    outputs = weights.shape[1]
    require_shape(bias, "bias", [group * outputs])
    combinations = [
        runs for runs in itertools.product(*map(_Phases.runs, phases)) if all(run.distances for run in runs)
    ]
    untouched = sum(product(run.count for run in runs) for runs in combinations) != product(
        p.slide.stride for p in phases
    )

    def interleaved(index: list[Int], *buffers: Buffer) -> Scalar:
        places, remainders = zip(*map(_Phases.source, phases, index[2:]), strict=True)
        member, output = unflatten(index[1], (group, outputs))
        cases = []
        for runs, planes in zip(combinations, buffers, strict=False):
            offsets, counts = (
                [r - run.first for r, run in zip(remainders, runs, strict=True)],
                [run.count for run in runs],
            )
            channel = ROW_MAJOR.offset((group, *counts, outputs), [member, *offsets, output])
            chosen = simplify(all_of(map(inside, offsets, counts)))
            cases.append((chosen, planes.load([index[0], channel, *places], chosen)))
        if untouched:  # a phase that no tap reaches holds just the bias
            cases.append((TRUE, buffers[-1][index[1]] if bias else const(0, x.dtype)))
        return first_that_holds(cases)

    planes = [_phase_planes(x, weights, bias, group, runs) for runs in combinations]
    shape = (x.shape[0], group * outputs, *(each.extent for each in phases))
    return tabulate("interleave", shape, interleaved, *planes, *([bias] if bias and untouched else []))


def _phase_planes(x: Tensor, weights: Tensor, bias: Tensor | None, group: int, runs: Sequence[_Run]) -> Tensor:
    inputs, outputs = weights.shape[0] // group, weights.shape[1]
    channels = (group, *(run.count for run in runs), outputs)

    def weight(index: list[Int], given: Buffer) -> Scalar:
        member, *offsets, output = unflatten(index[0], channels)
        return given[[member * inputs + index[1], output, *map(_Run.model_tap, runs, offsets, index[2:])]]

    def repeated(index: list[Int], given: Buffer) -> Scalar:
        member, *_, output = unflatten(index[0], channels)
        return given[member * outputs + output]

    shape = (product(channels), inputs, *(len(run.distances) for run in runs))
    filters, shifts = (
        tabulate("phase_weights", shape, weight, weights),
        bias and tabulate("phase_bias", shape[:1], repeated, bias),
    )
    return x.apply(Conv(tuple(map(_Run.ordinary, runs, x.shape[2:])), group), filters, shifts)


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
