"""A model's own arithmetic on sizes, brought to the formulas that our operators give.

After a convolution, we say `max(n // 5 - 1, 0)` and an exporter says `(n - 10) / 5 + 1`. Were they taken for two
sizes, a later reshape would leave even the number of heads unknown. All that is assumed here becomes a requirement.
"""

from collections.abc import Sequence

import numpy as np

from workbench.frontends.onnx.operators.checks import require
from workbench.frontends.onnx.registry import lowers
from workbench.ir import GraphBuilder, Int, Symbol
from workbench.ir.integers import ARRAY_CALLS, CALLS, calls_of, fold, is_nonnegative, substitute, symbols_of
from workbench.ops import Tensor, primitive
from workbench.ops.elements import known_integers

_SEARCHED_SIZES = np.arange(1, 1 << 13)

_UNCLAMPED = CALLS | {
    "max": lambda left, right: left if right == 0 else CALLS["max"](left, right),
    "min": lambda left, right: right if isinstance(right, int) else CALLS["min"](left, right),
}


def _unclamped(extent: Int) -> Int:
    return fold(extent, lambda symbol: symbol, _UNCLAMPED)


def _follows_inputs(graph: GraphBuilder, size: Int) -> bool:
    """A count that data gives is often 0, so nothing is assumed of it."""
    return symbols_of(size).isdisjoint(graph.binders)


def one_if_long_enough(x: Tensor, count: Int) -> Int:
    """`x[:1]` has `min(n, 1)` elements, but only the constant 1 broadcasts."""
    if _unclamped(count) != 1 or not _follows_inputs(x.graph, count):
        return count
    require(x, count, "==", 1, f"its slice of {x.type} is taken to have one element")
    return 1


def spelled_like(x: Tensor, extents: Sequence[Int]) -> list[Int]:
    """`extents`, in terms of those of `x` from which they differ only where a size is too small to matter."""
    factors = dict.fromkeys(part for extent in x.shape for part in (extent, *calls_of(extent)))
    plain = {factor: _unclamped(factor) for factor in factors}
    clamped = {factor: each for factor, each in plain.items() if each != factor and not isinstance(each, int)}

    def respelled(extent: Int) -> Int:
        for factor, unclamped in clamped.items():
            if extent not in (0, *x.shape) and extent % unclamped == 0:
                require(x, unclamped, "==", factor, f"a size is too small for {x.type}")
                return factor * respelled(extent // unclamped)
        return extent

    return list(map(respelled, extents))


def _least(graph: GraphBuilder, symbol: Symbol) -> int:
    """No smaller size above zero meets the requirements so far."""
    allowed = np.ones(_SEARCHED_SIZES.shape, bool)
    for each in graph.requirements.values():
        if each.symbols == {symbol}:
            allowed &= fold(each.right - each.left, lambda _: _SEARCHED_SIZES, ARRAY_CALLS) >= 0
    return int(_SEARCHED_SIZES[allowed.argmax()])


def _never_negative(graph: GraphBuilder, size: Int) -> bool:
    shifts = {symbol: symbol + _least(graph, symbol) for symbol in symbols_of(size)}
    return _follows_inputs(graph, size) and is_nonnegative(substitute(size, shifts))


@lowers("Div")
def divide(dividend: Tensor, divisor: Tensor) -> Tensor:
    """It rounds towards zero, which is a formula of the sizes only if the dividend is not negative."""
    doubtful = [size for size in known_integers(dividend) or () if not is_nonnegative(size)]
    if doubtful and all(_never_negative(dividend.graph, size) for size in doubtful):
        divisors = known_integers(divisor)
        if divisors is not None and all(map(is_nonnegative, divisors)):
            for size in doubtful:
                require(dividend, 0, "<=", size, "a size that is divided is negative")
            return primitive("floordiv", dividend, divisor)
    return primitive("div", dividend, divisor)
