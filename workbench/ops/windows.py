"""Sliding windows over the dimensions after batch and channel: convolution and pooling."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from workbench.errors import InvalidGraph
from workbench.ir import Buffer, Int, Kernel, Operator, Requirement, Scalar, Shape
from workbench.ir.integers import Call, ceil_div, maximum, minimum, product
from workbench.ir.kernel import loop_over, map_kernel
from workbench.ir.primitives import identity_of
from workbench.ir.scalar import all_of, as_scalar, const, inside, reduce, select, widened


@dataclass(frozen=True)
class Slide:
    """How a window moves along one dimension. With `ceil`, a last window may hang over the padded end."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: Int = 0
    after: Int = 0
    ceil: bool = False

    def __post_init__(self) -> None:
        if min(self.size, self.stride, self.dilation) < 1:
            raise InvalidGraph("a window's size, stride and dilation must be at least 1")

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def count(self, extent: Int) -> Int:
        if isinstance(extent, Call) and (extent.kind, extent.right) == ("max", 0) and self.count(0) == 0:
            return self.count(extent.left)  # so that a stack of layers gives one clamp, not one within another
        room = extent + self.before + self.after - self.span
        if not self.ceil:
            return maximum(room // self.stride + 1, 0)
        # No window starts in the padding at the end.
        return maximum(minimum(ceil_div(room, self.stride) + 1, ceil_div(extent + self.before, self.stride)), 0)

    def position(self, place: Int, tap: Int) -> Int:
        return place * self.stride + tap * self.dilation - self.before

    def taps_between(self, place: Int, start: Int, stop: Int) -> Int:
        first, last = (ceil_div(edge - self.position(place, 0), self.dilation) for edge in (start, stop))
        return minimum(last, self.size) - maximum(first, 0)

    def __repr__(self) -> str:
        plain = vars(Slide(self.size))
        return f"Slide({', '.join([str(self.size), *(f'{k}={v}' for k, v in vars(self).items() if v != plain[k])])})"


class Window:
    """The axes of a sliding window: `places` in the result, `taps` within a window, and what they read."""

    def __init__(self, slides: Sequence[Slide], extents: Shape) -> None:
        if len(slides) != len(extents):
            raise InvalidGraph(f"a window of {len(slides)} dimensions cannot slide over {len(extents)}")
        names = list("zyx"[-len(slides) :]) if len(slides) <= 3 else [f"x{d}" for d in range(len(slides))]
        self.places = [loop_over(n, s.count(extent)) for n, s, extent in zip(names, slides, extents, strict=True)]
        self.taps = [loop_over(f"k{name}", slide.size) for name, slide in zip(names, slides, strict=True)]
        self.positions = [s.position(p, tap) for s, p, tap in zip(slides, self.places, self.taps, strict=True)]
        self.inside = all_of(map(inside, self.positions, extents))

    def read(self, x: Buffer, *leading: Int) -> Scalar:
        return x.load([*leading, *self.positions], self.inside)


def _window_fits(slides: Sequence[Slide], x: Buffer) -> Iterator[Requirement]:
    for slide, extent in zip(slides, x.shape[2:], strict=False):
        yield Requirement(1, "<=", slide.count(extent), f"the window is larger than the padded input {x.type}")


@dataclass(frozen=True)
class Conv(Operator):
    """Cross-correlation of x[n, c, ...] with weights[o, c / groups, ...], plus an optional bias[o]."""

    slides: tuple[Slide, ...]
    groups: int = 1

    def define(self, *inputs: Buffer) -> Kernel:
        x, weights, *bias = inputs
        window = Window(self.slides, x.shape[2:])
        n, o, c = loop_over("n", x.shape[0]), loop_over("o", weights.shape[0]), loop_over("c", weights.shape[1])
        channel = o // (weights.shape[0] // self.groups) * weights.shape[1] + c
        value = reduce("add", [*window.taps, c], window.read(x, n, channel) * weights[[o, c, *window.taps]])
        return map_kernel(inputs, [n, o, *window.places], value + bias[0][o] if bias else value)

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        x, weights, *bias = inputs
        reason = f"weights {weights.type} in {self.groups} groups do not fit the input {x.type}"
        if x.rank != weights.rank or weights.shape[2:] != tuple(slide.size for slide in self.slides) or self.groups < 1:
            raise InvalidGraph(reason)
        yield Requirement(x.shape[1], "==", weights.shape[1] * self.groups, reason)
        yield Requirement(weights.shape[0] % self.groups, "==", 0, reason)
        yield from (
            Requirement(b.type.size, "==", weights.shape[0], "the bias needs one value a channel") for b in bias
        )
        yield from _window_fits(self.slides, x)


@dataclass(frozen=True)
class Pool(Operator):
    """The `max`, `sum` or `mean` of each window. A mean counts declared padding only with `count_padding`."""

    kind: str
    slides: tuple[Slide, ...]
    count_padding: bool = False

    @property
    def label(self) -> str:
        return f"{self.kind}pool"

    def define(self, *inputs: Buffer) -> Kernel:
        (x,) = inputs
        window = Window(self.slides, x.shape[2:])
        n, c = loop_over("n", x.shape[0]), loop_over("c", x.shape[1])
        element = window.read(x, n, c)
        if self.kind == "max":
            value = reduce(
                "max", window.taps, select(window.inside, element, const(identity_of("max", x.dtype), x.dtype))
            )
        else:
            value = reduce("add", window.taps, widened(element))
        if self.kind == "mean":
            counts = (
                s.taps_between(place, -s.before, extent + s.after)
                if self.count_padding
                else s.taps_between(place, 0, extent)
                for s, place, extent in zip(self.slides, window.places, x.shape[2:], strict=True)
            )
            value = value / as_scalar(product(counts), value.dtype)
        return map_kernel(inputs, [n, c, *window.places], value.cast(x.dtype))

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        return _window_fits(self.slides, inputs[0])
