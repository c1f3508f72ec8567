"""Integer expressions for sizes and indices: polynomials over symbols, axes, //, %, min and max.

Expressions are canonical and interned, so `==` is identity, and a constant is always a plain `int`.
Symbols are never negative, an axis lies in `[0, extent)`, and a divisor is positive wherever its quotient is used.

>>> rows = Symbol("rows")
>>> i, j = Axis("i", 8), Axis("j", rows)
>>> (i * rows + j) // rows, (i * rows + j) % rows
(i, j)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from workbench.ir import interning

type Monomial = tuple[Atom, ...]
type Sizes = Mapping[str, int]

_remember = lru_cache(maxsize=1 << 16)


class Expr:
    """A sum of products of atoms. Build one with arithmetic on a `Symbol` or an `Axis`."""

    terms: dict[Monomial, int]
    axes: frozenset[Axis]
    symbols: frozenset[Symbol]
    order: str  # sorts the same in every process, unlike a hash

    def __add__(self, other: Int) -> Int:
        return _add(self, other) if isinstance(other, int | Expr) else NotImplemented

    def __mul__(self, other: Int) -> Int:
        return _multiply(self, other) if isinstance(other, int | Expr) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Int:
        return self * -1

    def __sub__(self, other: Int) -> Int:
        return self + -other

    def __rsub__(self, other: Int) -> Int:
        return -self + other

    def __floordiv__(self, other: Int) -> Int:
        return _divmod(self, other)[0]

    def __rfloordiv__(self, other: Int) -> Int:
        return _divmod(other, self)[0]

    def __mod__(self, other: Int) -> Int:
        return _divmod(self, other)[1]

    def __rmod__(self, other: Int) -> Int:
        return _divmod(other, self)[1]

    def __repr__(self) -> str:
        return render(self, lambda variable: variable.name, _render_call)


type Int = int | Expr


class Atom(Expr):
    nonnegative: bool

    @classmethod
    def _intern(cls, identity: tuple[object, ...], **fields: object) -> Any:
        if (atom := interning.find((cls, identity))) is None:
            atom = object.__new__(cls)
            vars(atom).update(fields, terms={(atom,): 1}, identity=identity)
            atom._complete()
            atom = interning.share((cls, identity), atom)
        return atom

    def _complete(self) -> None:
        raise NotImplementedError


class Symbol(Atom):
    """A size that is known only at run time."""

    name: str

    def __new__(cls, name: str) -> Symbol:
        return cls._intern((name,), name=name, nonnegative=True, order=f"s{name!r}")

    def _complete(self) -> None:
        self.axes, self.symbols = frozenset(), frozenset({self})


class Axis(Atom):
    """A loop variable. It carries its extent, so index arithmetic simplifies as it is built."""

    name: str
    extent: Int

    def __new__(cls, name: str, extent: Int) -> Axis:
        return cls._intern((name, extent), name=name, extent=extent, nonnegative=True)

    def _complete(self) -> None:
        self.axes, self.symbols = frozenset({self}), symbols_of(self.extent)
        self.order = f"x{self.name}<{_order(self.extent)}>"


class Call(Atom):
    """`div`, `mod`, `min` or `max` of two expressions, where nothing simpler was found."""

    kind: str
    left: Int
    right: Int

    def __new__(cls, kind: str, left: Int, right: Int) -> Call:
        return cls._intern((kind, left, right), kind=kind, left=left, right=right)

    def _complete(self) -> None:
        self.axes = axes_of(self.left) | axes_of(self.right)
        self.symbols = symbols_of(self.left) | symbols_of(self.right)
        self.order = f"t{self.kind}({_order(self.left)},{_order(self.right)})"
        left, right = is_nonnegative(self.left), is_nonnegative(self.right)
        self.nonnegative = {"div": left, "mod": True, "min": left and right, "max": left or right}[self.kind]


def terms_of(value: Int) -> Mapping[Monomial, int]:
    return value.terms if isinstance(value, Expr) else {(): value} if value else {}


def axes_of(value: Int) -> frozenset[Axis]:
    return value.axes if isinstance(value, Expr) else frozenset()


def symbols_of(value: Int) -> frozenset[Symbol]:
    return value.symbols if isinstance(value, Expr) else frozenset()


def calls_of(value: Int) -> list[Call]:
    """The distinct calls that stand directly in the terms of `value`."""
    return list(dict.fromkeys(atom for monomial in terms_of(value) for atom in monomial if isinstance(atom, Call)))


def product(factors: Iterable[Int]) -> Int:
    return math.prod(factors)


def total(addends: Iterable[Int]) -> Int:
    terms: dict[Monomial, int] = {}
    for addend in addends:
        for monomial, coefficient in terms_of(addend).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
    return _polynomial(terms)


def ceil_div(value: Int, divisor: Int) -> Int:
    return (value + divisor - 1) // divisor


def _order(value: Int) -> str:
    return value.order if isinstance(value, Expr) else str(value)


def _rank(monomial: Monomial) -> tuple[int, list[str]]:
    return len(monomial), [atom.order for atom in monomial]


def _polynomial(terms: Mapping[Monomial, int]) -> Int:
    kept = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    if not any(kept):
        return kept.get((), 0)
    if len(kept) == 1:
        ((monomial, coefficient),) = kept.items()
        if len(monomial) == coefficient == 1:
            return monomial[0]
    identity = frozenset(kept.items())
    if (expr := interning.find(identity)) is None:
        expr = Expr()
        expr.terms = dict(sorted(kept.items(), key=lambda term: (-len(term[0]), _rank(term[0]))))
        expr.axes = frozenset().union(*(atom.axes for monomial in kept for atom in monomial))
        expr.symbols = frozenset().union(*(atom.symbols for monomial in kept for atom in monomial))
        expr.order = "+".join(f"{c}*{'*'.join(_rank(monomial)[1])}" for monomial, c in expr.terms.items())
        expr = interning.share(identity, expr)
    return expr


@_remember
def _add(left: Int, right: Int) -> Int:
    return total((left, right))


@_remember
def _multiply(left: Int, right: Int) -> Int:
    terms: dict[Monomial, int] = {}
    for first, a in terms_of(left).items():
        for second, b in terms_of(right).items():
            monomial = tuple(sorted(first + second, key=lambda atom: atom.order))
            terms[monomial] = terms.get(monomial, 0) + a * b
    return _polynomial(terms)


def split_linear(value: Int, atom: Atom) -> tuple[Int, Int]:
    """`(slope, rest)` with `value == slope * atom + rest`. Either may still hold the atom, inside a call or squared."""
    slope = {m[: m.index(atom)] + m[m.index(atom) + 1 :]: c for m, c in terms_of(value).items() if atom in m}
    return _polynomial(slope), _polynomial({m: c for m, c in terms_of(value).items() if atom not in m})


def _long_division(value: Int, divisor: Int) -> tuple[Int, Int]:
    """`(quotient, rest)` with `value == quotient * divisor + rest`, taking out only whole multiples."""
    leading, scale = max(terms_of(divisor).items(), key=lambda term: _rank(term[0]))
    quotient: Int = 0
    while fitting := [
        (monomial, coefficient)
        for monomial, coefficient in terms_of(value).items()
        if coefficient % scale == 0 and all(monomial.count(atom) >= leading.count(atom) for atom in leading)
    ]:
        monomial, coefficient = max(fitting, key=lambda term: _rank(term[0]))
        left_over = list(monomial)
        for atom in leading:
            left_over.remove(atom)
        step = _polynomial({tuple(left_over): coefficient // scale})
        quotient, value = quotient + step, value - step * divisor
    return quotient, value


@_remember
def _divmod(value: Int, divisor: Int) -> tuple[Int, Int]:
    if divisor == 0:
        return 0, 0
    if isinstance(divisor, int) and isinstance(value, int):
        return divmod(value, divisor)
    if isinstance(divisor, int) and divisor < 0:
        quotient, remainder = _divmod(-value, -divisor)
        return quotient, -remainder
    value = recombine(value)
    if is_within(value, divisor):
        return 0, value
    whole, rest = _long_division(value, divisor)
    if isinstance(divisor, int):
        carried = terms_of(rest).get((), 0) // divisor
        whole, rest = whole + carried, rest - carried * divisor
    if rest == 0 or is_within(rest, divisor):
        return whole, rest
    if rest == -1 or is_within(rest + divisor, divisor):
        return whole - 1, rest + divisor
    quotient, remainder = _irreducible_divmod(rest, divisor)
    return whole + quotient, remainder


def _irreducible_divmod(value: Int, divisor: Int) -> tuple[Int, Int]:
    terms = terms_of(value)
    if not axes_of(value):
        # A size that was rounded to a multiple, as `n + -n % 8` is, divides exactly.
        quotient, rest = _long_division(_without_remainders(value), divisor)
        if rest == 0:
            return quotient, 0
        if isinstance(divisor, int) and is_nonnegative(-value):
            return -ceil_div(-value, divisor), Call("mod", value, divisor)
    if isinstance(divisor, int):
        # Digits below a common factor cannot carry: (16 t + lane) // 64 is t // 4.
        for factor in sorted({math.gcd(coefficient, divisor) for coefficient in terms.values()} - {1}, reverse=True):
            high, low = _long_division(value, factor)
            carried = terms_of(low).get((), 0) // factor
            if is_within(low := low - carried * factor, factor):
                quotient, remainder = _divmod(high + carried, divisor // factor)
                return quotient, remainder * factor + low
    remainder = Call("mod", value, divisor)
    for call in calls_of(value):
        slope, rest = split_linear(value, call)
        if call.kind == "div" and slope == 1 and (isinstance(rest, int) or not axes_of(value)):
            return (call.left + rest * call.right) // (call.right * divisor), remainder
        if call.kind == "mod" and call is value:
            times, left_over = _long_division(call.right, divisor)
            if left_over == 0:
                return call.left // divisor % times, call.left % divisor
    return Call("div", value, divisor), remainder


def _by_quotient(value: Int, remainder: Call) -> Int:
    slope, rest = split_linear(value, remainder)
    return rest + slope * (remainder.left - remainder.left // remainder.right * remainder.right)


def _without_remainders(value: Int) -> Int:
    remainder = next((call for call in calls_of(value) if call.kind == "mod"), None)
    return value if remainder is None else _without_remainders(_by_quotient(value, remainder))


@_remember
def recombine(value: Int) -> Int:
    """Undo a split into digits: `x // d * d + x % d` becomes `x`."""
    for call in calls_of(value):
        if call.kind == "mod" and _count_calls(joined := _by_quotient(value, call)) < _count_calls(value):
            return recombine(joined)
    return value


def _count_calls(value: Int) -> int:
    return sum(1 + _count_calls(call.left) for call in calls_of(value) if call.axes)


@_remember
def minimum(left: Int, right: Int) -> Int:
    return _extreme("min", left, right)


@_remember
def maximum(left: Int, right: Int) -> Int:
    return _extreme("max", left, right)


def _extreme(kind: str, left: Int, right: Int) -> Int:
    sign = 1 if kind == "max" else -1
    for first, second in ((left, right), (right, left)):
        if is_nonnegative(sign * (first - second)):
            return first
    for first, second in ((left, right), (right, left)):
        for call in calls_of(first):
            slope, rest = split_linear(first, call)
            if call.kind == kind and slope == 1:
                for beaten, other in ((call.left, call.right), (call.right, call.left)):
                    if is_nonnegative(sign * (second - beaten - rest)):
                        return _extreme(kind, other + rest, second)
    return Call(kind, *sorted((left, right), key=_order, reverse=True))


CALLS: dict[str, Callable[[Any, Any], Any]] = {
    "div": lambda left, right: _divmod(left, right)[0],
    "mod": lambda left, right: _divmod(left, right)[1],
    "min": minimum,
    "max": maximum,
}
ARRAY_CALLS: dict[str, Any] = {"div": np.floor_divide, "mod": np.mod, "min": np.minimum, "max": np.maximum}


def is_within(value: Int, extent: Int) -> bool:
    """Whether `0 <= value < extent` can be proved."""
    return is_nonnegative(value) and is_nonnegative(extent - 1 - value)


@_remember
def is_nonnegative(value: Int) -> bool:
    """Whether `value >= 0` can be proved, for all sizes and all points of the axes."""
    if isinstance(value, int):
        return value >= 0
    if all(c > 0 and all(atom.nonnegative for atom in monomial) for monomial, c in value.terms.items()):
        return True
    if value.axes and (low := bounds(value)[0]) is not None and is_nonnegative(low):
        return True
    # A case split that every case must pass loses nothing, so those go first.
    cases = [(call, *split_linear(value, call)) for call in calls_of(value)]
    linear = [(call, slope, rest) for call, slope, rest in cases if isinstance(slope, int)]
    linear.sort(key=lambda case: case[0].kind != ("min" if case[1] > 0 else "max"))
    return bool(linear) and _is_nonnegative_by_cases(*linear[0])


def _is_nonnegative_by_cases(call: Call, slope: int, rest: Int) -> bool:
    if call.kind == "mod":
        return is_nonnegative(rest if slope > 0 else rest + slope * (call.right - 1))
    if call.kind == "div":
        if slope > 0 and call.nonnegative and is_nonnegative(rest):
            return True
        if not isinstance(call.right, int):
            return False
        slack = call.right - 1
        return is_nonnegative(rest * call.right + slope * (call.left - slack if slope > 0 else call.left) + slack)
    needed = all if (call.kind == "min") == (slope > 0) else any
    return needed(is_nonnegative(rest + slope * side) for side in (call.left, call.right))


@_remember
def bounds(value: Int) -> tuple[Int | None, Int | None]:
    """A lower and an upper bound over all points of the axes, in sizes alone; None where none was found."""
    if not axes_of(value):
        return value, value
    groups: dict[Monomial, Int] = {}
    for monomial, coefficient in terms_of(value).items():
        varying = tuple(atom for atom in monomial if atom.axes)
        groups[varying] = groups.get(varying, 0) + coefficient * product(a for a in monomial if not a.axes)
    low = high = groups.pop((), 0)
    for varying, scale in groups.items():
        ranges = [_atom_bounds(atom) for atom in varying]
        known = [(least, most) for least, most in ranges if least is not None and most is not None]
        if len(known) < len(ranges) or (len(varying) > 1 and not all(atom.nonnegative for atom in varying)):
            return None, None
        least = product(least for least, _ in known) if len(known) == 1 else 0
        most = product(most for _, most in known)
        if is_nonnegative(-scale):
            least, most = most, least
        elif not is_nonnegative(scale):
            return None, None
        low, high = low + scale * least, high + scale * most
    return low, high


def _atom_bounds(atom: Atom) -> tuple[Int | None, Int | None]:
    if isinstance(atom, Axis):
        return 0, atom.extent - 1
    assert isinstance(atom, Call)
    if atom.kind in ("div", "mod") and axes_of(atom.right):
        return None, None
    if atom.kind == "mod":
        return 0, atom.right - 1
    low, high = (
        None if left is None or right is None else CALLS[atom.kind](left, right)
        for left, right in zip(bounds(atom.left), bounds(atom.right), strict=True)
    )
    return low, high


def fold(value: Int, variable: Callable[[Any], Any], calls: Mapping[str, Callable[[Any, Any], Any]] = CALLS) -> Any:
    """Compute `value` in any arithmetic, given what each symbol or axis and each call means there."""
    if isinstance(value, int):
        return value
    result: Any = None
    for monomial, coefficient in value.terms.items():
        term: Any = coefficient if coefficient != 1 or not monomial else None
        for atom in monomial:
            if isinstance(atom, Call):
                factor = calls[atom.kind](fold(atom.left, variable, calls), fold(atom.right, variable, calls))
            else:
                factor = variable(atom)
            term = factor if term is None else factor * term
        result = term if result is None else result + term
    return result


def evaluate(value: Int, sizes: Sizes) -> int:
    return value if isinstance(value, int) else fold(value, lambda symbol: sizes[symbol.name])


def substitute(value: Int, replacements: Mapping[Any, Int]) -> Int:
    """Replace symbols and axes. An axis whose extent holds a replaced symbol gets the new extent."""
    if isinstance(value, int) or (value.axes.isdisjoint(replacements) and value.symbols.isdisjoint(replacements)):
        return value

    def replace(variable: Symbol | Axis) -> Int:
        if variable in replacements:
            return replacements[variable]
        return (
            Axis(variable.name, substitute(variable.extent, replacements)) if isinstance(variable, Axis) else variable
        )

    return recombine(fold(value, replace))


def render(value: Int, variable: Callable[[Any], str], call: Callable[[Call], str]) -> str:
    """Infix text. `call` must give text that binds as tightly as a name."""
    text = ""
    for monomial, coefficient in terms_of(value).items():
        factors = [call(atom) if isinstance(atom, Call) else variable(atom) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        text += ((" - " if text else "-") if coefficient < 0 else " + " if text else "") + "*".join(factors)
    return text or "0"


def _render_call(call: Call) -> str:
    if call.kind in ("min", "max"):
        return f"{call.kind}({call.left}, {call.right})"
    left, right = (side if isinstance(side, int | Atom) else f"({side})" for side in (call.left, call.right))
    return f"({left} {'//' if call.kind == 'div' else '%'} {right})"
