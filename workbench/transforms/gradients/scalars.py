"""Reverse-mode differentiation within one scalar body."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from workbench.errors import NotApplicable
from workbench.ir import Scalar
from workbench.ir.scalar import TRUE, all_of, apply, conjuncts, loads, select, walk
from workbench.ir.simplify import simplify
from workbench.ir.types import is_float

_STEPS = ("floor", "ceil", "round", "floordiv")
_FINITE_SLOPES = ("add", "sub", "mul", "fma", "neg", "abs", "cast", "erf", "tanh", "sin", "cos", "atan")


def _forgiven(cotangent: Scalar, share: Scalar) -> Scalar:
    """A cotangent of zero wins over an infinite or undefined slope.

    So `where(x > 0, sqrt(x), 0)` has a gradient, and so has `1 / (1 + exp(-x))` where the exponential overflows.
    """
    return select(cotangent.eq(0) & share.ne(share), 0, share)


def times(cotangent: Scalar, slope: Scalar) -> Scalar:
    return _forgiven(cotangent, cotangent * slope)


def detached(value: Scalar) -> Scalar:
    """The same number, without a slope. The detour through its bits costs nothing, and survives fusion."""
    return value.bitcast(np.dtype(f"u{value.dtype.itemsize}")).bitcast(value.dtype)


def is_detached(value: Scalar) -> bool:
    return value.op == "bitcast" and value.args[0].op == "bitcast" and value.args[0].args[0].dtype == value.dtype


def _power_by_base(g: Scalar, base: Scalar, exponent: Scalar) -> Scalar:
    lower = simplify(exponent - 1)
    if lower.op == "const" and lower.constant in (1, 2):
        return g * exponent * (base if lower.constant == 1 else base * base)
    return select(exponent.eq(0), 0, g * exponent * apply("pow", base, lower))


# From the cotangent g, the result y and the operands, to the cotangent of each operand.
PARTIALS: dict[str, Callable[..., tuple[Scalar, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, a * g),
    "fma": lambda g, y, a, b, c: (g * b, a * g, g),
    "div": lambda g, y, a, b: (g / b, -(g / b) * y),
    "mod": lambda g, y, a, b: (g, g * apply("round", (y - a) / b)),
    "rem": lambda g, y, a, b: (g, g * apply("round", (y - a) / b)),
    "pow": lambda g, y, a, b: (_power_by_base(g, a, b), select(a.eq(0) & (b >= 0), 0, g * y * apply("log", a))),
    "neg": lambda g, y, x: (-g,),
    "abs": lambda g, y, x: (select(x.eq(0), 0, select(x < 0, -g, g)),),
    "cast": lambda g, y, x: (g.cast(x.dtype),),
    "sqrt": lambda g, y, x: (g * 0.5 / y,),
    "cbrt": lambda g, y, x: (g / (3 * y * y),),
    "exp": lambda g, y, x: (g * y,),
    "exp_to_one": lambda g, y, x: (g * y,),
    "exp2": lambda g, y, x: (g * y * math.log(2),),
    "expm1": lambda g, y, x: (g * apply("exp", x),),
    **dict.fromkeys(("erf", "one_plus_erf"), lambda g, y, x: (g * (2 / math.sqrt(math.pi)) * apply("exp", -(x * x)),)),
    "one_plus_tanh": lambda g, y, x: (g * y * (2 - y),),
    "log": lambda g, y, x: (g / x,),
    "log2": lambda g, y, x: (g / (x * math.log(2)),),
    "log10": lambda g, y, x: (g / (x * math.log(10)),),
    "log1p": lambda g, y, x: (g / (1 + x),),
    "sin": lambda g, y, x: (g * apply("cos", x),),
    "cos": lambda g, y, x: (-g * apply("sin", x),),
    "tan": lambda g, y, x: (g * (1 + y * y),),
    "asin": lambda g, y, x: (g / apply("sqrt", (1 - x) * (1 + x)),),
    "acos": lambda g, y, x: (-g / apply("sqrt", (1 - x) * (1 + x)),),
    "atan": lambda g, y, x: (g / (1 + x * x),),
    "sinh": lambda g, y, x: (g * apply("cosh", x),),
    "cosh": lambda g, y, x: (g * apply("sinh", x),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "asinh": lambda g, y, x: (g / apply("sqrt", x * x + 1),),
    "acosh": lambda g, y, x: (g / apply("sqrt", (x - 1) * (x + 1)),),
    "atanh": lambda g, y, x: (g / ((1 - x) * (1 + x)),),
    "atan2": lambda g, y, a, b: (g * b / (a * a + b * b), -g * a / (a * a + b * b)),
    "hypot": lambda g, y, a, b: (g * a / y, g * b / y),
}


@dataclass(frozen=True)
class Cotangent:
    """`value` where `condition` holds, and zero elsewhere.

    The condition travels beside the value, so an infinite slope in a branch that was not taken never makes a NaN.
    """

    value: Scalar
    condition: Scalar = TRUE

    @property
    def total(self) -> Scalar:
        return self.value if self.condition is TRUE else select(self.condition, self.value, 0)

    def only_if(self, condition: Scalar) -> "Cotangent":
        return Cotangent(self.value, all_of(dict.fromkeys([*conjuncts(self.condition), *conjuncts(condition)])))

    def __add__(self, other: "Cotangent") -> "Cotangent":
        if self.condition is other.condition:
            return Cotangent(self.value + other.value, self.condition)
        return Cotangent(self.total + other.total, simplify(self.condition | other.condition))


def _extreme(node: Scalar, g: Cotangent, smooth: set[Scalar]) -> Iterator[tuple[Scalar, Cotangent]]:
    """Equal operands share the cotangent, but a constant wins a tie, as in ReLU."""
    for mine, other in (node.args, node.args[::-1]):
        if other.op == "const" and mine not in smooth:
            # Asking the result lets the operand be dropped once the forward pass has used it.
            yield mine, g.only_if(node.ne(other))
        else:
            loses = mine < other if node.op == "max" else mine > other
            yield mine, Cotangent(select(mine.eq(other), g.value * 0.5, g.value), g.condition).only_if(~loses)


def _passed_on(node: Scalar, g: Cotangent, smooth: set[Scalar]) -> Iterator[tuple[Scalar, Cotangent]]:
    if node.op == "select":
        condition, chosen, otherwise = node.args
        yield from ((chosen, g.only_if(condition)), (otherwise, g.only_if(~condition)))
    elif node.op in ("min", "max"):
        yield from _extreme(node, g, smooth)
    elif node.op in PARTIALS:
        partials = PARTIALS[node.op](g.value, node, *node.args)
        finite = node.op in _FINITE_SLOPES or (node.op == "div" and not loads(node.args[1]))
        for arg, partial in zip(node.args, partials, strict=True):
            yield arg, Cotangent(partial if finite else _forgiven(g.value, partial), g.condition)
    elif node.op not in _STEPS and not is_detached(node):
        what = {"bitcast": "makes a number from its bits", "item": "repeats a step until a condition holds"}
        raise NotApplicable(f"it {what.get(node.op, f'uses {node.op}')}")


def pull_back(root: Scalar, cotangent: Cotangent, wanted: Callable[[Scalar], bool]) -> dict[Scalar, Cotangent]:
    """The cotangent of each `wanted` load, given that of `root`, in which no reduction depends on such a load.

    >>> from workbench.ir.types import FLOAT32
    >>> from workbench.ops.elementwise import placeholder
    >>> x, g = placeholder(0, FLOAT32), placeholder(1, FLOAT32)
    >>> pull_back(apply("sin", x), Cotangent(g), lambda load: True)[x].total is g * apply("cos", x)
    True
    """
    order = walk([root], lambda node: node.op != "load")
    active: set[Scalar] = set()
    for node in order:
        if wanted(node) if node.op == "load" else not active.isdisjoint(node.args):
            active.add(node)
    # In max(x, 0) + log1p(exp(-|x|)) the two kinks cancel, provided that each takes the middle of its slopes.
    under_abs = [node.args[0] for node in order if node.op == "abs"]
    smooth = {*under_abs, *(part for each in under_abs if each.op in ("sub", "neg") for part in each.args)}

    found = {root: cotangent} if root in active else {}
    for node in reversed(order):
        if node.op != "load" and node in found and is_float(node.dtype):
            for arg, share in _passed_on(node, found[node], smooth):
                if arg in active:
                    found[arg] = found[arg] + share if arg in found else share
    return {node: found[node] for node in order if node.op == "load" and node in found and is_float(node.dtype)}
