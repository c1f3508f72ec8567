"""Recognising GELU and normalisations that an exporter has spelled out."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Self

from workbench.errors import NotApplicable
from workbench.ir import Node, Operator
from workbench.ir.types import FLOAT64, is_float
from workbench.ops import Elementwise, Gelu, Norm, Pointwise, Reduce
from workbench.ops.broadcasting import stretches_to
from workbench.ops.elementwise import placeholder
from workbench.transforms.base import Draft, Keeps, Transform
from workbench.transforms.forms import VARIABLE, Form, form_of, forms_from


@dataclass(frozen=True)
class Recognize(Transform, abstract=True):
    """Replace all that leads from the value `source` to the result of `node` by one operator.

    Nodes in between stay if something else reads them.
    """

    node: str
    source: str

    keeps = Keeps.ROUNDING

    @classmethod
    def operator_for(cls, form: Form) -> Operator | None:
        raise NotImplementedError

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        """Every pattern reads its source at least twice, so look downstream of values that fork."""
        forks = [value for value in node.inputs if len(readers := graph.readers(value)) > 1 and readers[0] is node]
        return [
            cls(producer.name, source)
            for source in forks
            for value, form in forms_from(graph, source).items()
            if value != source and (producer := graph.producer(value)) and isinstance(producer.op, Pointwise)
            if cls.operator_for(form)
        ]

    def operator(self, graph: Draft) -> Operator:
        result = graph[self.node].outputs[0]
        form = forms_from(graph, self.source).get(result) if self.source in graph.values else None
        operator = None if form is None else self.operator_for(form)
        if operator is None or graph.type(result) != graph.type(self.source) or not is_float(graph.type(result).dtype):
            what = type(self).__name__.removeprefix("Recognize")
            raise NotApplicable(f"{self.node} does not compute a {what} of {self.source!r}")
        return operator

    def check(self, graph: Draft) -> None:
        self.operator(graph)

    def between(self, graph: Draft) -> list[Node]:
        found: dict[Node, None] = {}
        pending = list(graph[self.node].inputs)
        while pending:
            value = pending.pop()
            if value != self.source and (node := graph.producer(value)) and node not in found:
                assert isinstance(node.op, Elementwise | Reduce)
                found[node] = None
                pending += node.inputs
        return list(reversed(found))

    def describe(self, graph: Draft) -> str:
        return f"{self.title()}: {len(self.between(graph)) + 1} nodes up to {self.node}"


def combined_with(graph: Draft, value: str, op: str) -> tuple[Node, str] | None:
    """The sole reader of a value and its other operand, if all that it does is the primitive `op`."""
    reader = graph.sole_reader(value)
    if reader is None or not isinstance(reader.op, Pointwise) or len(set(reader.inputs)) != 2:
        return None
    formula, (other,) = reader.op.formula, set(reader.inputs) - {value}
    plain = formula.op == op and set(formula.args) == {placeholder(place, graph.type(value).dtype) for place in (0, 1)}
    return (reader, other) if plain else None


def name_beside(node: Node, operator: Operator) -> str:
    """A name for `operator` in the layer that holds `node`."""
    return "/".join([*node.name.split("/")[:-1], type(operator).__name__])


@cache
def _gelu_form(gelu: Gelu) -> Form:
    x = placeholder(0, FLOAT64)
    form = form_of(gelu.element(x), {x: VARIABLE})
    assert form is not None
    return form


@dataclass(frozen=True)
class RecognizeGelu(Recognize):
    """Turn any spelling of GELU, exact or by tanh, into one node."""

    @classmethod
    def operator_for(cls, form: Form) -> Operator | None:
        return next((gelu for gelu in (Gelu(False), Gelu(True)) if form.means(_gelu_form(gelu))), None)

    def rewrite(self, graph: Draft) -> None:
        node, gelu = graph[self.node], self.operator(graph)
        graph.replace(node, gelu, [self.source], absorbed=self.between(graph), name=name_beside(node, gelu))


@dataclass(frozen=True)
class RecognizeNorm(Recognize):
    """Turn any spelling of layer or RMS normalisation, with the scale and bias after it, into one node."""

    @classmethod
    def operator_for(cls, form: Form) -> Operator | None:
        radicand = next((atom.argument for atom in form.atoms() if atom.kind == "base"), None)
        axes = next((atom.axes for atom in radicand.atoms() if atom.kind == "mean"), None) if radicand else None
        if radicand is None or axes is None:
            return None
        x, mean = VARIABLE, lambda of: Form.atom("mean", of, axes)
        centred = x - mean(x)
        spellings = [
            (centred, mean(centred * centred)),
            (centred, mean(x * x) - mean(x) * mean(x)),
            (x, mean(x * x)),
        ]
        for numerator, variance in spellings:
            if form.means(numerator * (variance + Form.number(radicand.constant)) ** -0.5):
                return Norm(axes, radicand.constant, centred=numerator is centred)
        return None

    def rewrite(self, graph: Draft) -> None:
        node, norm = graph[self.node], self.operator(graph)
        absorbed, operands, name = self.between(graph), [self.source], name_beside(node, norm)
        for op in ("mul", "add"):
            found = combined_with(graph, node.outputs[0], op)
            if found is None or not stretches_to(graph.type(found[1]).shape, graph.type(self.source).shape):
                break
            reader, other = found
            absorbed, operands, node = [*absorbed, node], [*operands, other], reader
        graph.replace(node, norm, operands, absorbed=absorbed, name=name)
