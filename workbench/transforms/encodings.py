"""Narrow encodings of a product's operands: several elements to a 32-bit word, as dot-product instructions take them.

The summed axis is cut into blocks, and each block of an operand has a scale of its own. Word `p` of a block holds its
elements `p`, `p + words`..., so packing reads whole vectors. Both operands pair up alike, as a sum needs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from workbench.ir import Axis, Int, Scalar
from workbench.ir.integers import ceil_div
from workbench.ir.kernel import loop_over
from workbench.ir.scalar import apply, const, inside, reduce, select
from workbench.ir.simplify import substitute
from workbench.ir.types import FLOAT32, INT32, named_type
from workbench.ops.reductions import Stages

LONGEST_BLOCK = 1 << 14
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits, and NaN is harmless
_LEAST_PEAK = 1e-30  # keeps the reciprocal of a block of zeros finite
_LEAST_FRACTION = 1e-12  # likewise, and far above where squares underflow


@dataclass(frozen=True)
class Encoding:
    """`largest` bounds an integer element, and `longest` the L2 norm of a block; without them it has no scales."""

    dot: str
    per_word: int
    largest: float = 0.0
    longest: float = 0.0
    offset: int = 0  # added to the first operand, if the instruction takes that one unsigned


ENCODINGS = {
    # By Cauchy-Schwarz, two blocks of norm 46,000 have a product that fits int32, with room for their rounding.
    "int16": Encoding("dot_i16", 2, largest=32767, longest=46000),
    "bfloat16": Encoding("dot_bf16", 2),
    "int8": Encoding("dot_u8_i8", 4, largest=127, offset=128),
}
# For integers that fit as they are, fastest first.
EXACT_ENCODINGS = {"int8": Encoding("dot_u8_i8", 4), "int16": Encoding("dot_i16", 2)}


@dataclass(frozen=True)
class Cut:
    """A summed axis of `depth` elements as equally long blocks."""

    encoding: Encoding
    depth: Int
    longest_block: int

    @property
    def blocks(self) -> Int:
        return ceil_div(self.depth, self.longest_block) if self.encoding.largest else 1

    @property
    def words(self) -> Int:
        return ceil_div(self.depth, self.encoding.per_word * self.blocks)

    @property
    def block(self) -> Int:
        return loop_over("block", self.blocks)

    @property
    def word(self) -> Int:
        return loop_over("word", self.words)

    @property
    def place(self) -> Axis:
        return Axis("place", self.words * self.encoding.per_word)

    @property
    def position(self) -> Int:
        return self.place.extent * self.block + self.place

    def packed(self, code: Scalar) -> Scalar:
        """The word that holds the low bits of `code`, a formula in `place`."""
        word, bits = const(0, INT32), 32 // self.encoding.per_word
        for part in range(self.encoding.per_word):
            piece = substitute(code, {self.place: self.word + part * self.words}) & ((1 << bits) - 1)
            word = word | (piece << (bits * part)) if part else piece
        return word


@dataclass(frozen=True)
class Encoded:
    """`word` is a formula in `Cut.word`. `per_block` is the scale, then what corrects for the other's offset."""

    word: Scalar
    per_block: tuple[Scalar, ...]


def magnitude_bits(value: Scalar) -> Scalar:
    """Magnitudes order as their bits do, with NaN above infinity, and an integer maximum is one instruction."""
    return abs(value).bitcast(np.dtype(f"i{value.dtype.itemsize}"))


def encode(
    cut: Cut,
    element: Callable[[Int, Scalar], Scalar],
    stages: Stages,
    over: Sequence[Int],
    *,
    first: bool,
    weights: bool,
) -> Encoded:
    """Add the stages that encode one block. `element(position, guard)` reads the operand along the summed axis."""
    encoding, place, packed = cut.encoding, cut.place, cut.packed
    value = element(cut.position, inside(cut.position, cut.depth))
    if value.dtype == INT32:
        return Encoded(packed(value), ())
    if not encoding.largest:
        return Encoded(packed(value.cast(named_type("bfloat16")).bitcast(np.dtype(np.uint16)).cast(INT32)), ())

    peak = stages.keep("peak_bits", reduce("max", [place], magnitude_bits(value)), over).bitcast(FLOAT32)
    peak = apply("max", peak, _LEAST_PEAK)
    inverse = stages.keep("inverse_peak", 1.0 / peak, over)
    # Beside an infinity everything else becomes 0, and the infinity lives on in the scale.
    unit = select(abs(value).eq(np.inf), select(value < 0, const(-1, FLOAT32), 1.0), value * inverse)
    unit = stages.keep("unit", unit, [*over, place])
    squares = stages.keep("squares", reduce("add", [place], unit * unit), over)
    factor = const(encoding.largest, FLOAT32)
    if encoding.longest:
        factor = stages.keep("factor", apply("min", factor, encoding.longest / apply("sqrt", squares)), over)
    # One sum cannot tell whether several infinities would cancel, so they count as if they did.
    scale = select(peak.eq(np.inf) & (squares > 1.5), np.nan, peak / factor)

    scaled = unit * factor
    if weights:  # none may become 0, which would turn an infinite activation into NaN
        scaled = select(
            value.ne(0) & (abs(scaled) < 1.0) & peak.ne(np.inf), select(value < 0, const(-1, FLOAT32), 1.0), scaled
        )
    code = (scaled + _ROUNDER).bitcast(INT32) - const(_ROUNDER, FLOAT32).bitcast(INT32)
    if first or not encoding.offset:
        return Encoded(packed(code + encoding.offset), (scale,))
    return Encoded(packed(code), (scale, reduce("add", [place], code) * -encoding.offset))


def encode_fractions(
    cut: Cut, element: Callable[[Int, Scalar], Scalar], stages: Stages, over: Sequence[Int]
) -> Encoded:
    """As `encode`, for elements from 0 to 1 in a row whose largest is 1."""
    value, encoding = element(cut.position, inside(cut.position, cut.depth)), cut.encoding
    norm = apply("sqrt", reduce("add", [cut.place], value * value))
    # No element is above the norm, nor above 1.
    peak = apply("max", apply("min", norm, 1.0), _LEAST_FRACTION)
    factor = stages.keep("factor", apply("min", encoding.largest / peak, encoding.longest / norm), over)
    return Encoded(cut.packed(apply("fma", value, factor, _ROUNDER).bitcast(INT32)), (1.0 / factor,))


def encoded_product(cut: Cut, summed: Sequence[Axis], first: Encoded, second: Encoded) -> Scalar:
    """The sum over `summed` and the cut axis, from reads of two encoded operands."""
    dot = apply(cut.encoding.dot, first.word, second.word)
    if not cut.encoding.largest:
        return reduce("add", [*summed, cut.word], dot)
    exact = sum(second.per_block[1:], start=reduce("add", [cut.word], dot))
    return reduce("add", [*summed, cut.block], exact.cast(FLOAT32) * second.per_block[0] * first.per_block[0])
