"""Substitution in scalar bodies, and the rewrites that keep every bit of a result, NaN and signed zero included."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

from workbench.ir import integers
from workbench.ir.integers import Axis, Int, axes_of, is_nonnegative, is_within
from workbench.ir.primitives import PRIMITIVES, compute
from workbench.ir.scalar import FALSE, TRUE, Scalar, apply, as_scalar, const, reduce, rewrite
from workbench.ir.types import BOOL, is_float

_INTEGER_FORMS: dict[str, Callable[..., Int]] = {
    "add": lambda a, b: integers.recombine(a + b),
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "neg": lambda a: -a,
    "abs": lambda a: integers.maximum(a, -a),
    "min": integers.minimum,
    "max": integers.maximum,
}
_SCALAR_CALLS: dict[str, Callable[[Any, Any], Scalar]] = {
    kind: partial(apply, "floordiv" if kind == "div" else kind) for kind in integers.CALLS
}
# Larger constants are data, such as hash multipliers, whose products must wrap around.
_LARGEST_INDEX_FACTOR = 1 << 31


def simplify(root: Scalar) -> Scalar:
    return rewrite(root, simplify_node)


@lru_cache(maxsize=1 << 16)
def simplify_node(node: Scalar) -> Scalar:
    """Simplify a node whose operands are simple already."""
    if node.op == "load":
        return const(0, node.dtype) if node.guard is FALSE else node
    if node.op == "checked":
        return _unchecked(node)
    if node.op not in PRIMITIVES and node.op not in ("cast", "bitcast"):
        return node
    if all(arg.op == "const" for arg in node.args):
        return const(compute(node.op, node.dtype, [arg.constant for arg in node.args]), node.dtype)
    operands = [arg.integer for arg in node.args if arg.integer is not None]
    if len(operands) == len(node.args) and (folded := _as_integers(node.op, operands)) is not None:
        return folded
    return _without_identities(node)


def _unchecked(node: Scalar) -> Scalar:
    position = node.args[1].integer
    if node.guard is FALSE:
        return as_scalar(0)
    if position is not None:
        for candidate in (position, position + node.data):
            if is_within(candidate, node.data):
                return as_scalar(candidate)
    return node


def _as_integers(op: str, operands: list[Int]) -> Scalar | None:
    if op in _INTEGER_FORMS:
        result = _INTEGER_FORMS[op](*operands)
        fits = all(abs(c) < _LARGEST_INDEX_FACTOR for c in integers.terms_of(result).values())
        return as_scalar(result) if fits else None
    if len(operands) != 2:
        return None
    left, right = operands
    if op in ("floordiv", "mod", "div", "rem"):
        is_size = is_nonnegative(right) and not axes_of(right)
        if is_size and (op in ("floordiv", "mod") or is_nonnegative(left) or left % right == 0):
            return as_scalar(left // right if op in ("floordiv", "div") else left % right)
    elif op in ("lt", "le"):
        margin = right - left - int(op == "lt")
        return TRUE if is_nonnegative(margin) else FALSE if is_nonnegative(-1 - margin) else None
    elif op in ("eq", "ne"):
        decided = left == right or is_nonnegative(left - right - 1) or is_nonnegative(right - left - 1)
        return const((left == right) == (op == "eq"), BOOL) if decided else None
    return None


def _without_identities(node: Scalar) -> Scalar:
    if node.op == "select":
        condition, chosen, otherwise = node.args
        zero_outside = chosen.op == "load" and chosen.guard is condition and otherwise is const(0, node.dtype)
        if condition is TRUE or chosen is otherwise or zero_outside:
            return chosen
        return otherwise if condition is FALSE else node
    if len(node.args) != 2:
        return node
    left, right = node.args
    if node.dtype == BOOL and node.op in ("and", "or"):
        neutral, decisive = (TRUE, FALSE) if node.op == "and" else (FALSE, TRUE)
        if decisive in node.args:
            return decisive
        return right if left in (neutral, right) else left if right is neutral else node
    # x + 0.0 would turn -0.0 into 0.0.
    neutrals = {"mul": 1, "div": 1, "sub": 0, "add": -0.0 if is_float(node.dtype) else 0}
    if node.op in neutrals:
        neutral = const(neutrals[node.op], node.dtype)
        return left if right is neutral else right if left is neutral and node.op in ("mul", "add") else node
    return node


def substitute(root: Scalar, replacements: Mapping[Any, Int | Scalar]) -> Scalar:
    """Replace axes and symbols, and simplify. An axis that a reduction binds may be replaced by an axis or by 0."""
    affine: dict[Any, Int] = {}
    indirect: dict[Any, Scalar] = {}
    for variable, value in replacements.items():
        if not isinstance(value, Scalar):
            affine[variable] = value
        elif value.integer is not None:
            affine[variable] = value.integer
        else:
            indirect[variable] = value

    def variable_as_scalar(variable: Any) -> Scalar:
        return indirect.get(variable) or as_scalar(integers.substitute(variable, affine))

    def rule(node: Scalar) -> Scalar:
        if node.op == "index":
            if node.axes.isdisjoint(indirect):
                return as_scalar(integers.substitute(node.data, affine))
            return simplify(integers.fold(node.data, variable_as_scalar, _SCALAR_CALLS))
        if node.op == "reduce":
            combiner, axes = node.data
            bound = [integers.substitute(axis, affine) for axis in axes]
            return reduce(combiner, [axis for axis in bound if isinstance(axis, Axis)], node.args[0])
        if node.op in ("checked", "loop"):
            node = Scalar(node.op, node.dtype, node.args, integers.substitute(node.data, affine))
        return simplify_node(node)

    return rewrite(root, rule)
