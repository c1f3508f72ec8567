"""Fourier transforms, window functions and mel filters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from workbench.frontends.onnx.operators.checks import only, require, require_rank, require_shape
from workbench.frontends.onnx.operators.precision import dtype_of
from workbench.frontends.onnx.registry import integers_in, lowers, sizes_in
from workbench.ir import Buffer, GraphBuilder, Int, Scalar
from workbench.ir.integers import maximum, minimum
from workbench.ir.scalar import apply, as_scalar, select
from workbench.ir.types import FLOAT64
from workbench.ops import Pad, Tensor, pointwise, tabulate, with_item
from workbench.ops.broadcasting import normalize_axis

_LONGEST_DIRECT = 64  # a longer transform is split into factors, if its length has any


@dataclass(frozen=True)
class _Complex:
    """In float64, where the rounding of a long sum does not show in a float32 result."""

    real: Tensor
    imaginary: Tensor

    def arranged(self, shape: Sequence[Int], *, swap: bool = False) -> "_Complex":
        """Reshaped, and then perhaps with the last two dimensions swapped."""
        order = [*range(len(shape) - 2), *((-1, -2) if swap else (-2, -1))][-len(shape) :]
        return _Complex(*(part.reshape(shape).transpose(order) for part in (self.real, self.imaginary)))


def _roots(graph: GraphBuilder, rows: Int, columns: Int, length: Int, sign: int) -> _Complex:
    """exp(sign 2 pi i row column / length), as a view of one turn of the circle."""

    def part(function: str) -> Tensor:
        def value(index: list[Int]) -> Scalar:
            exact = apply(function, as_scalar(index[0], FLOAT64) * (sign * math.tau) / length)
            return select(abs(exact) < 1e-15, 0, exact)  # a quarter turn is exactly 0

        turn = tabulate("roots", [length], value, graph=graph)
        return tabulate("twiddles", [rows, columns], lambda index, table: table[index[0] * index[1] % length], turn)

    return _Complex(part("cos"), part("sin"))


def _transform(x: _Complex, length: Int, count: Int, sign: int) -> _Complex:
    """The first `count` frequencies along the last dimension, by Cooley and Tukey's recursion over matrix products."""
    graph, batch = x.real.graph, x.real.shape[:-1]
    factors = range(_LONGEST_DIRECT // 2, 1, -1) if isinstance(length, int) and length > _LONGEST_DIRECT else ()
    if (radix := next((factor for factor in factors if length % factor == 0), None)) is None:
        w = _roots(graph, length, count, length, sign)
        return _Complex(x.real @ w.real - x.imaginary @ w.imaginary, x.real @ w.imaginary + x.imaginary @ w.real)
    rest = length // radix
    inner = _transform(x.arranged([*batch, rest, radix], swap=True), rest, rest, sign)
    w = _roots(graph, radix, rest, length, sign)
    operands = inner.real, inner.imaginary, w.real, w.imaginary
    turned = _Complex(
        pointwise("twiddle", lambda a, b, c, d: a * c - b * d, *operands),
        pointwise("twiddle", lambda a, b, c, d: a * d + b * c, *operands),
    )
    outer = _transform(turned.arranged([*batch, radix, rest], swap=True), radix, radix, sign)
    joined = outer.arranged([*batch, rest, radix], swap=True).arranged([*batch, length])
    return _Complex(*(part.slice({-1: (0, count, 1)}) for part in (joined.real, joined.imaginary)))


def _fourier(x: Tensor, axis: int, length: Int | None, inverse: int, onesided: int) -> Tensor:
    """The last dimension of `x` holds a real part, and perhaps an imaginary one."""
    require_rank(x, "input", 2)
    axis = normalize_axis(axis, x.rank)
    require(x, axis, "<=", x.rank - 2, "its axis cannot be the last, which holds the real and imaginary parts")
    require(x, maximum(x.shape[-1], 2), "==", 2, f"the last dimension of {x.type} must be 1 (real) or 2 (complex)")
    to_real = inverse and onesided
    if length is None:
        length = 2 * (x.shape[axis] - 1) if to_real else x.shape[axis]
    require(x, 1, "<=", length, "its length must be positive")
    used = minimum(x.shape[axis], length // 2 + 1 if to_real else length)
    others = [d for d in range(x.rank - 1) if d != axis]
    moved = x.slice({axis: (0, used, 1)}).cast(FLOAT64).transpose([*others, axis, x.rank - 1])
    batch = moved.shape[:-2]
    padded = moved.apply(Pad((0,) * x.rank, (*[0] * len(batch), length - moved.shape[-2], 2 - x.shape[-1])))

    def part(which: int, index: list[Int], source: Buffer) -> Scalar:
        if not to_real:
            return source[[*index, which]]
        # Each frequency but the first and the middle one also stands for its mirror image.
        mirrored = (as_scalar(index[-1]) > 0) & (as_scalar(2 * index[-1]) < length)
        return source[[*index, which]] * select(mirrored, as_scalar(2, FLOAT64), 1)

    signal = _Complex(*(tabulate("part", (*batch, length), partial(part, which), padded) for which in (0, 1)))
    count = length // 2 + 1 if onesided and not inverse else length
    spectrum = _transform(signal, length, count, 1 if inverse else -1)

    def element(index: list[Int], real: Buffer, imaginary: Buffer) -> Scalar:
        place = [*(index[d] for d in others), index[axis]]
        value = select(as_scalar(index[-1]).eq(0), real[place], imaginary[place])
        return (value / length if inverse else value).cast(x.dtype)

    shape = (*with_item(x.shape[:-1], axis, count), 1 if to_real else 2)
    return tabulate("dft", shape, element, spectrum.real, spectrum.imaginary)


@lowers("DFT")
def dft(x: Tensor, length: Tensor | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0) -> Tensor:
    return _fourier(x, axis, None if length is None else only(sizes_in(length), "dft_length"), inverse, onesided)


@lowers("DFT", since=20)
def dft_along(
    x: Tensor, length: Tensor | None = None, axis: Tensor | None = None, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    along = -2 if axis is None else only(integers_in(axis), "axis")
    return dft(x, length, axis=along, inverse=inverse, onesided=onesided)


@lowers("STFT")
def stft(
    x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, *, onesided: int = 1
) -> Tensor:
    require_rank(x, "signal", 2, 3)
    x = x.unsqueeze([2]) if x.rank == 2 else x
    hop = only(integers_in(step), "frame_step")
    width = only(sizes_in(length), "frame_length") if length else window.type.size if window else x.shape[1]
    require_shape(window, "window", [width])
    require(x, 1, "<=", hop, "its frame_step must be positive")
    require(x, width, "<=", x.shape[1], "its frames are longer than the signal")

    def element(index: list[Int], signal: Buffer, weights: Buffer | None) -> Scalar:
        batch, frame, offset, part = index
        value = signal[batch, frame * hop + offset, part]
        return value if weights is None else value * weights[offset]

    frames = tabulate("frames", (x.shape[0], (x.shape[1] - width) // hop + 1, width, x.shape[2]), element, x, window)
    return _fourier(frames, 2, width, 0, onesided)


def cosine_window(
    coefficients: Sequence[float], size: Tensor, *, periodic: int = 1, output_datatype: int = 1
) -> Tensor:
    """The sum of `coefficients[k] cos(2 pi k n / period)`."""
    length = only(sizes_in(size), "size")

    def element(index: list[Int]) -> Scalar:
        angle = as_scalar(index[0], FLOAT64) * math.tau / (length if periodic else length - 1)
        waves = (weight * apply("cos", angle * k) for k, weight in enumerate(coefficients) if k)
        return sum(waves, as_scalar(coefficients[0], FLOAT64)).cast(dtype_of(output_datatype))

    return tabulate("window", [length], element, graph=size.graph)


lowers("HannWindow")(partial(cosine_window, (0.5, -0.5)))
lowers("BlackmanWindow")(partial(cosine_window, (0.42, -0.5, 0.08)))
lowers("HammingWindow")(partial(cosine_window, (25 / 46, -21 / 46)))


@lowers("HammingWindow", since=29)
def hamming_window(
    size: Tensor, *, alpha: float = 0.54, beta: float = 0.46, periodic: int = 1, output_datatype: int = 1
) -> Tensor:
    return cosine_window((alpha, -beta), size, periodic=periodic, output_datatype=output_datatype)


@lowers("MelWeightMatrix")
def mel_weights(
    bands: Tensor, dft_length: Tensor, sample_rate: Tensor, lowest: Tensor, highest: Tensor, *, output_datatype: int = 1
) -> Tensor:
    """Triangles between whole frequency bins, evenly spaced on the mel scale."""
    count, length = only(sizes_in(bands), "num_mel_bins"), only(sizes_in(dft_length), "dft_length")

    def edge(index: list[Int], *numbers: Buffer) -> Scalar:
        rate, *limits = (number[()].cast(FLOAT64) for number in numbers)
        low, high = (apply("log1p", hertz / 700) for hertz in limits)
        return apply("floor", 700 * apply("expm1", low + (high - low) / (count + 2) * index[0]) * (length + 1) / rate)

    def element(index: list[Int], edges: Buffer) -> Scalar:
        here, (left, centre, right) = as_scalar(index[0], FLOAT64), (edges[index[1] + d] for d in range(3))
        slope = select(here < centre, (here - left) / (centre - left), (right - here) / (right - centre))
        return select(here.eq(centre), 1, apply("max", slope, 0)).cast(dtype_of(output_datatype))

    edges = tabulate("mel_edges", [count + 2], edge, *(each.reshape([]) for each in (sample_rate, lowest, highest)))
    return tabulate("mel_weights", [length // 2 + 1, count], element, edges)
