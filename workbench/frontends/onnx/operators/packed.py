"""Weights in GGUF's block formats. Each is a formula for element `i` of a block, which fuses like any other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from workbench.frontends.onnx.operators.checks import one_of, require, require_shape
from workbench.frontends.onnx.operators.precision import dtype_of
from workbench.frontends.onnx.registry import lowers
from workbench.ir import Buffer, Int, Scalar
from workbench.ir.integers import product
from workbench.ir.scalar import as_scalar, select
from workbench.ir.types import FLOAT32, INT32
from workbench.ops import Tensor, tabulate
from workbench.ops.views import first_that_holds

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class _Block:
    """Little-endian fields of one block. Integers are int32."""

    payload: Buffer
    number: Int

    def byte(self, offset: Int) -> Scalar:
        return self.payload[self.number, offset].cast(INT32)

    def word(self, offset: int, size: int) -> Scalar:
        return sum((self.byte(offset + place) << 8 * place for place in range(1, size)), self.byte(offset))

    def signed(self, offset: Int) -> Scalar:
        return (self.byte(offset) ^ 128) - 128

    def half(self, offset: int) -> Scalar:
        return self.word(offset, 2).cast(np.dtype(np.uint16)).bitcast(np.dtype(np.float16)).cast(FLOAT32)

    def code(self, start: int, bits: int, run: int, i: Int) -> Scalar:
        """Each run of bytes holds a run of codes in its lowest bits, then the next run in the bits above, and so on."""
        planes = 8 // bits
        shift = as_scalar(i // run % planes * bits, INT32)
        return (self.byte(start + i // (run * planes) * run + i % run) >> shift) & ((1 << bits) - 1)


def _times(scale: Scalar, *codes: Scalar) -> Scalar:
    for code in codes:
        scale = scale * code.cast(FLOAT32)
    return scale


def _looked_up(table: Sequence[int], code: Scalar) -> Scalar:
    return first_that_holds([(code.eq(place), as_scalar(value, INT32)) for place, value in enumerate(table)])


def _five_bits(block: _Block, start: int, i: Int) -> Scalar:
    return block.code(start + 4, 4, 16, i) | block.code(start, 1, 1, i) << 4


def _q2_k(block: _Block, i: Int) -> Scalar:
    scales = block.byte(i // 16)
    return _times(block.half(80), scales & 15, block.code(16, 2, 32, i)) - _times(block.half(82), scales >> 4)


def _q3_k(block: _Block, i: Int) -> Scalar:
    scale = (block.code(96, 4, 8, i // 16) | block.code(104, 2, 4, i // 16) << 4) - 32
    return _times(block.half(108), scale, (block.code(32, 2, 32, i) | block.code(0, 1, 32, i) << 2) - 4)


def _with_minimum(block: _Block, i: Int, code: Scalar) -> Scalar:
    """Q4_K and Q5_K: twelve bytes hold a 6-bit scale and a 6-bit minimum for each run of 32."""
    early, place = as_scalar(i // 32) < 4, i // 32 % 4
    scale, minimum, shared = (block.byte(start + place) for start in (4, 8, 12))
    scale = select(early, scale & 63, shared & 15 | scale >> 6 << 4)
    minimum = select(early, minimum & 63, shared >> 4 | minimum >> 6 << 4)
    return _times(block.half(0), scale, code) - _times(block.half(2), minimum)


def _q6_k(block: _Block, i: Int) -> Scalar:
    code = (block.code(0, 4, 64, i) | block.code(128, 2, 32, i) << 4) - 32
    return _times(block.half(208), block.signed(192 + i // 16), code)


def _iq4_xs(block: _Block, i: Int) -> Scalar:
    scale = (block.code(4, 4, 1, i // 32) | block.code(2, 2, 1, i // 32) << 4) - 32
    return _times(block.half(0), scale, _looked_up(_NONLINEAR, block.code(8, 4, 16, i)))


def _tq1_0(block: _Block, i: Int) -> Scalar:
    """A byte is a fraction whose first five digits in base 3 are codes."""
    cases = []
    for first, stop, start, run in ((0, 160, 0, 32), (160, 240, 32, 16), (240, 256, 48, 4)):
        shifted = block.byte(start + i % run) * _looked_up((1, 3, 9, 27, 81), as_scalar((i - first) // run))
        cases.append((as_scalar(i) < stop, ((shifted & 255) * 3 >> 8) - 1))
    return _times(block.half(52), first_that_holds(cases))


def _mxfp4(block: _Block, i: Int) -> Scalar:
    exponent = block.byte(0)
    half_scale = select(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23).bitcast(FLOAT32)
    return _times(half_scale, _looked_up(_TWICE_FLOAT4, block.code(1, 4, 16, i)))


def _nvfp4(block: _Block, i: Int) -> Scalar:
    scale = block.byte(i // 16)
    normal = (((scale & 127) + (119 << 3)) << 20).bitcast(FLOAT32)
    half_scale = select(scale.eq(127), 0, select((scale & 127) < 8, (scale & 7).cast(FLOAT32) / 1024, normal))
    return _times(half_scale, _looked_up(_TWICE_FLOAT4, block.code(4, 4, 8, i)))


# Elements a block, bytes a block, and the formula. The IQ1, IQ2 and IQ3 formats need codebooks that are not shipped.
FORMATS: dict[str, tuple[int, int, Callable[[_Block, Int], Scalar]]] = {
    "q1_0": (128, 18, lambda b, i: _times(b.half(0), 2 * b.code(2, 1, 1, i) - 1)),
    "q2_0": (64, 18, lambda b, i: _times(b.half(0), b.code(2, 2, 1, i) - 1)),
    "q4_0": (32, 18, lambda b, i: _times(b.half(0), b.code(2, 4, 16, i) - 8)),
    "q4_1": (32, 20, lambda b, i: _times(b.half(0), b.code(4, 4, 16, i)) + b.half(2)),
    "q5_0": (32, 22, lambda b, i: _times(b.half(0), _five_bits(b, 2, i) - 16)),
    "q5_1": (32, 24, lambda b, i: _times(b.half(0), _five_bits(b, 4, i)) + b.half(2)),
    "q8_0": (32, 34, lambda b, i: _times(b.half(0), b.signed(2 + i))),
    "q8_1": (32, 36, lambda b, i: _times(b.half(0), b.signed(4 + i))),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b, i: _with_minimum(b, i, b.code(16, 4, 32, i))),
    "q5_k": (256, 176, lambda b, i: _with_minimum(b, i, b.code(48, 4, 32, i) | b.code(16, 1, 32, i) << 4)),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b, i: _times(b.word(0, 4).bitcast(FLOAT32), b.signed(4 + i))),
    "iq4_nl": (32, 18, lambda b, i: _times(b.half(0), _looked_up(_NONLINEAR, b.code(2, 4, 16, i)))),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b, i: _times(b.half(64), b.code(0, 2, 32, i) - 1)),
    "mxfp4": (32, 17, _mxfp4),
    "nvfp4": (64, 36, _nvfp4),
}


@lowers("DequantizePacked")
def dequantize_packed(x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Tensor:
    one_of("format", format, [f"gguf:{name}" for name in FORMATS])
    elements, size, decode = FORMATS[format.removeprefix("gguf:")]
    require(x, shape[-1] % elements if shape else 1, "==", 0, f"its rows must be whole blocks of {elements} elements")
    blocks = product(shape) // elements
    require_shape(x, "input", [blocks * size])

    def element(index: list[Int], payload: Buffer) -> Scalar:
        return decode(_Block(payload, index[0]), index[1]).cast(dtype_of(output_dtype))

    return tabulate("unpack", [blocks, elements], element, x.reshape([blocks, size])).reshape(shape)
