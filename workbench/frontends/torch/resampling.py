"""Adaptive pools and `interpolate`, spelled to hold for every size and to pick the elements that PyTorch does."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from workbench.frontends.onnx import lowers
from workbench.frontends.onnx.operators.resize import Method, Stretch
from workbench.ir.integers import maximum, minimum
from workbench.ops import Tensor

DOMAIN = "workbench"  # of the ONNX operators that only this frontend writes

_OFFSETS = {"nearest": 0.0, "nearest-exact": 0.5}


def _each(given: Any, count: int) -> list[Any]:
    return list(given) if isinstance(given, Sequence) else [given] * count


def _pool_last(x: torch.Tensor, count: int, largest: bool) -> torch.Tensor:
    extent, places = x.shape[-1], torch.arange(count).unsqueeze(1)
    starts, stops = places * extent // count, ((places + 1) * extent + count - 1) // count
    positions = starts + torch.arange((extent + count - 1) // count + 1)
    windows = x[..., torch.minimum(positions, stops - 1)]
    if largest:
        return windows.amax(-1)
    wide = windows.to(torch.promote_types(x.dtype, torch.float32))
    return (torch.where(positions < stops, wide, 0).sum(-1) / (stops - starts).squeeze(1)).to(x.dtype)


def _adaptive_pool(original: Callable[..., Any], rank: int, *, largest: bool) -> Callable[..., Any]:
    """The exporter keeps the window that suits the example, whatever the size. Asking for indices is another call."""

    def pool(input: torch.Tensor, output_size: Any, return_indices: bool = False) -> Any:
        counts = _each(output_size, rank)
        sides = zip(input.shape[-rank:], counts, strict=True)
        is_even = all(type(extent) is type(count) is int and extent % count == 0 for extent, count in sides)
        if counts == [1] * rank or (is_even and not largest):
            return original(input, output_size)
        for axis, count in zip(range(-1, -rank - 1, -1), reversed(counts), strict=True):
            if count is not None:
                input = _pool_last(input.movedim(axis, -1), count, largest).movedim(-1, axis)
        return input.contiguous()

    return pool


ADAPTIVE_POOLS = {
    (original := getattr(functional, f"adaptive_{kind}_pool{rank}d")): _adaptive_pool(
        original, rank, largest=kind == "max"
    )
    for kind in ("avg", "max")
    for rank in (1, 2, 3)
}


def _nearest(x: torch.Tensor, axis: int, count: int, scale: float | None, offset: float) -> torch.Tensor:
    """Where a position falls just between two elements, the rounding of PyTorch's own formula decides."""
    step = torch.full((), x.shape[axis] / count if scale is None else 1 / scale, dtype=torch.float32)
    sources = ((torch.arange(count, dtype=torch.float32) + offset) * step).floor().long()
    return x.index_select(axis, sources.clamp(max=x.shape[axis] - 1))


@lowers("Interpolate", domain=DOMAIN)
def _lowered(
    x: Tensor, like: Tensor, *, ratios: Sequence[int] = (), cubic: int, align_corners: int, antialias: int
) -> Tensor:
    """Resize to the shape of `like`. `ratios` holds a numerator and a denominator for each scale, if any is given."""
    stretches = []
    for d, (new, old) in enumerate(zip(like.shape, x.shape[2:], strict=True)):
        top, bottom = ratios[2 * d : 2 * d + 2] or (new, old)
        if ratios and not (cubic or antialias) and 1 < ratios[2 * d] / ratios[2 * d + 1] < 2:
            top = bottom + (top - bottom) * minimum(maximum(new - old, 0), 1)  # a side that does not grow is copied
        stretches.append(Stretch(2 + d, old, new, top, bottom))
    return Method(
        "cubic" if cubic else "linear",
        "align_corners" if align_corners else "half_pixel",
        cubic_coeff_a=-0.5 if antialias else -0.75,
        exclude_outside=antialias,
        antialias=antialias,
    ).apply(x, stretches)


def _scaled(extent: int, scale: float) -> int:
    """In integers where that is exact, so that the result stays a formula of the size."""
    ratio = Fraction(scale)
    return extent * ratio.numerator // ratio.denominator if ratio.denominator <= 256 else math.floor(extent * scale)


def interpolate(call: dict[str, Any]) -> torch.Tensor:
    """The exporter rounds a scale to 32 bits, in which `90 * 0.7` is 63 and not 62, and with `antialias` drops it."""
    x, mode = call["input"], call["mode"]
    extents = x.shape[2:]
    scales = _each(call["scale_factor"], len(extents))
    counts = _each(call["size"], len(extents)) if call["size"] is not None else list(map(_scaled, extents, scales))
    by_scale = call["size"] is None and not call["recompute_scale_factor"]
    if mode == "area":
        return ADAPTIVE_POOLS[getattr(functional, f"adaptive_avg_pool{len(extents)}d")](x, counts)
    plain = functional.interpolate(**call)  # PyTorch judges the arguments
    if mode in _OFFSETS:
        if all(
            any(statically_known_true(n == old * times) for times in range(1, 9))
            for n, old in zip(counts, extents, strict=True)
        ):
            return plain  # these steps round upwards if at all, and repeating elements needs no table
        for d in reversed(range(len(extents))):
            x = _nearest(x, 2 + d, counts[d], scales[d] if by_scale else None, _OFFSETS[mode])
        return x
    if mode not in ("linear", "bilinear", "trilinear", "bicubic"):
        return plain
    options = {"cubic": mode == "bicubic", "align_corners": call["align_corners"], "antialias": call["antialias"]}
    attributes: dict[str, Any] = {name: int(bool(value)) for name, value in options.items()}
    if by_scale and not call["align_corners"]:
        ratios = (Fraction(scale).limit_denominator(1 << 20) for scale in scales)
        attributes["ratios"] = [part for ratio in ratios for part in ratio.as_integer_ratio()]
    operands, shape = [x, x.new_empty(counts)], (*x.shape[:2], *counts)
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::Interpolate", operands, attributes, dtype=x.dtype, shape=shape, version=1
    )
