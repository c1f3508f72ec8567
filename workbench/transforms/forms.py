"""A normal form for formulas over real numbers, so that patterns are recognised by meaning and not by spelling.

A form is a sum of products of atoms to powers. `x * 0.5 * (1 + erf(x / 1.414))` and `(x + erf(0.707 * x) * x) / 2`
have the same form, up to the rounding of their constants.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from workbench.ir import GraphView, Scalar
from workbench.ir.scalar import walk
from workbench.ir.types import is_float
from workbench.ops import Elementwise, Reduce
from workbench.ops.elementwise import placeholder

_MOST_TERMS = 24
_CONSTANT_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Atom:
    """The variable, a function of a form, or a form itself as the base of a power."""

    kind: str
    argument: Form | None = None
    axes: tuple[int, ...] = ()


type Product = frozenset[tuple[Atom, float]]


@dataclass(frozen=True)
class Form:
    terms: frozenset[tuple[Product, float]]

    @classmethod
    def sum(cls, terms: list[tuple[Product, float]]) -> Form:
        added: dict[Product, float] = {}
        for factors, coefficient in terms:
            added[factors] = added.get(factors, 0.0) + coefficient
        return cls(frozenset(term for term in added.items() if term[1]))

    @classmethod
    def number(cls, value: float) -> Form:
        return cls.sum([(frozenset(), value)])

    @classmethod
    def atom(cls, kind: str, argument: Form | None = None, axes: tuple[int, ...] = (), power: float = 1) -> Form:
        return cls.sum([(frozenset({(Atom(kind, argument, axes), power)}), 1.0)])

    def __add__(self, other: Form) -> Form:
        return Form.sum([*self.terms, *other.terms])

    def __sub__(self, other: Form) -> Form:
        return self + other * Form.number(-1)

    def __mul__(self, other: Form) -> Form:
        def joined(left: Product, right: Product) -> Product:
            mine, theirs = dict(left), dict(right)
            return frozenset((atom, mine.get(atom, 0) + theirs.get(atom, 0)) for atom in mine | theirs)

        return Form.sum([(joined(left, right), a * b) for left, a in self.terms for right, b in other.terms])

    def __pow__(self, power: float) -> Form:
        if len(self.terms) == 1:
            ((factors, coefficient),) = self.terms
            if power == -1 or (not factors and coefficient > 0):
                return Form.sum([(frozenset((atom, own * power) for atom, own in factors), coefficient**power)])
        return Form.atom("base", self, power=power)

    @property
    def constant(self) -> float:
        return dict(self.terms).get(frozenset(), 0.0)

    def atoms(self) -> Iterator[Atom]:
        return (atom for factors, _ in self.terms for atom, _ in factors)

    @cached_property
    def _outline(self) -> tuple[str, list[float]]:
        """The structure as text, and the coefficients in its order."""

        def factor(atom: Atom, power: float) -> tuple[str, list[float]]:
            text, numbers = atom.argument._outline if atom.argument else ("", [])
            return f"{atom.kind}{atom.axes}({text})^{power:g}", numbers

        def term(factors: Product, coefficient: float) -> tuple[str, list[float]]:
            parts = sorted(factor(*each) for each in factors)
            return "*".join(text for text, _ in parts), [coefficient, *(n for _, numbers in parts for n in numbers)]

        parts = sorted(term(*each) for each in self.terms)
        return "+".join(text for text, _ in parts), [number for _, numbers in parts for number in numbers]

    def means(self, other: Form) -> bool:
        (text, numbers), (other_text, other_numbers) = self._outline, other._outline
        pairs = zip(numbers, other_numbers, strict=True)
        return text == other_text and all(math.isclose(a, b, rel_tol=_CONSTANT_TOLERANCE) for a, b in pairs)


VARIABLE = Form.atom("x")


def form_of(formula: Scalar, operands: dict[Scalar, Form]) -> Form | None:
    """None if the formula is more than arithmetic, roots, erf and tanh, or if terms cancel in it.

    Cancelling would hide an operation such as x - x, which matters where x is infinite.
    """
    forms = dict(operands)
    for node in walk([formula], lambda node: node not in operands):
        if node in forms:
            continue
        args = [forms[arg] for arg in node.args]
        if node.op == "const" and is_float(node.dtype) and math.isfinite(node.constant):
            form = Form.number(float(node.constant))
        elif node.op in ("add", "sub"):
            form = args[0] + args[1] if node.op == "add" else args[0] - args[1]
            if len(form.terms) < len({factors for arg in args for factors, _ in arg.terms}):
                return None
        elif node.op in ("mul", "div", "neg"):
            form = args[0] * (Form.number(-1) if node.op == "neg" else args[1] if node.op == "mul" else args[1] ** -1)
        elif node.op == "sqrt" or (node.op == "pow" and node.args[1].op == "const"):
            form = args[0] ** (0.5 if node.op == "sqrt" else args[1].constant)
        elif node.op in ("erf", "tanh"):
            form = Form.atom(node.op, args[0])
        else:
            return None
        if len(form.terms) > _MOST_TERMS or (not form.terms and node.op != "const"):
            return None
        forms[node] = form
    return forms[formula]


def forms_from(graph: GraphView, source: str, most: int = 16) -> dict[str, Form]:
    """The values that depend on `source` alone, through elementwise nodes and means, as forms in it."""
    forms = {source: VARIABLE}
    pending = [source]
    while pending and len(forms) <= most:
        for node in graph.readers(pending.pop(0)):
            if len(node.outputs) != 1 or node.outputs[0] in forms or not all(value in forms for value in node.inputs):
                continue
            (result,) = node.outputs
            form = None
            if isinstance(node.op, Elementwise):
                operands = {placeholder(place, graph.type(v).dtype): forms[v] for place, v in enumerate(node.inputs)}
                form = form_of(node.op.element(*operands), operands)
            elif isinstance(node.op, Reduce) and node.op.kind == "mean" and node.op.keepdims:
                form = Form.atom("mean", forms[node.inputs[0]], node.op.axes)
            if form is not None:
                forms[result] = form
                pending.append(result)
    return forms
