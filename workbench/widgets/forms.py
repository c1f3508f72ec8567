"""A form for any transformation, made from its dataclass fields, and the transformation that a filled form means."""

import ast
import dataclasses
import inspect
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from workbench.errors import InputError
from workbench.ir import Graph, Node
from workbench.saving.script import python_text
from workbench.transforms import Draft, EveryRepeat, Everywhere, Keeps, Repeated, Transform
from workbench.transforms.base import KINDS

_MOST_HINTS = 200


@dataclass(frozen=True)
class Field:
    """`control` is "text", "number", "choice" or "python". `options` are a choice's, or else hints."""

    name: str
    control: str
    text: str
    options: Sequence[str] = ()


def offered_kinds() -> dict[str, type[Transform]]:
    """All but those that wrap another transformation, which a form's scope stands for."""
    return {name: kind for name, kind in sorted(KINDS.items()) if Transform not in _dataclasses_in(kind)}


def _types(kind: type) -> dict[str, Any]:
    fields = [field for field in dataclasses.fields(kind) if field.init]
    try:
        hints = typing.get_type_hints(kind)
    except NameError:  # a class from a cell may name, in a string, a type that is gone
        hints = {}
    return {field.name: _unaliased(hints.get(field.name, field.type)) for field in fields}


def _unaliased(annotation: Any) -> Any:
    return _unaliased(annotation.__value__) if isinstance(annotation, typing.TypeAliasType) else annotation


def _choices(annotation: Any) -> dict[str, Any]:
    if annotation is bool:
        return {"False": False, "True": True}
    if typing.get_origin(annotation) is typing.Literal:
        return {str(each): each for each in typing.get_args(annotation)}
    return dict(annotation.__members__) if isinstance(annotation, type) and issubclass(annotation, Enum) else {}


def _text(value: Any, annotation: Any) -> str:
    if choices := _choices(annotation):
        return next((text for text, choice in choices.items() if choice == value), "")
    return value if annotation is str else python_text(value)


def _dataclasses_in(annotation: Any, seen: frozenset[Any] = frozenset()) -> Iterator[type]:
    if isinstance(annotation, typing.TypeAliasType) and annotation not in seen:
        yield from _dataclasses_in(annotation.__value__, seen | {annotation})
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation) and annotation not in seen:
        yield annotation
        for inner in _types(annotation).values():
            yield from _dataclasses_in(inner, seen | {annotation})
    for inner in typing.get_args(annotation):
        yield from _dataclasses_in(inner, seen)


def _evaluate(tree: ast.expr, classes: Mapping[str, type]) -> Any:
    """A literal, or a call of one of `classes` on such values. Nothing else in a form is ever run."""
    if isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name) and tree.func.id in classes:
        keywords = {str(keyword.arg): _evaluate(keyword.value, classes) for keyword in tree.keywords}
        return classes[tree.func.id](*(_evaluate(each, classes) for each in tree.args), **keywords)
    if isinstance(tree, ast.Tuple | ast.List):
        return tuple(_evaluate(each, classes) for each in tree.elts)
    return ast.literal_eval(tree)


def _value(name: str, text: str, annotation: Any) -> Any:
    try:
        if choices := _choices(annotation):
            return choices[text]
        if annotation in (str, int, float):
            return annotation(text)
        classes = {each.__name__: each for each in _dataclasses_in(annotation)}
        value = _evaluate(ast.parse(text.strip(), mode="eval").body, classes)
        expected = typing.get_origin(annotation) or annotation
        if (expected is tuple or dataclasses.is_dataclass(expected)) and type(value) is not expected:
            raise TypeError(f"it is {type(value).__name__}")
        return value
    except (KeyError, ValueError, TypeError, SyntaxError) as error:
        wanted = annotation.__name__ if isinstance(annotation, type) else str(annotation)
        raise InputError(f"{name} must be written as {wanted}, not {text!r}") from error


@dataclass
class Form:
    """The text of each field, and where to apply the result: "here", at all "repeats" or "everywhere".

    `source` is the step that filled the form. Fields that the user leaves alone keep its values, and while all are
    left alone, its repeats are those of the suggestion, `alike`.
    """

    kind: type[Transform]
    texts: dict[str, str]
    scope: str = "here"
    source: Transform | None = None
    alike: Repeated | None = None

    @classmethod
    def of(cls, step: Transform, alike: Repeated | None = None) -> "Form":
        texts = {name: _text(getattr(step, name), each) for name, each in _types(type(step)).items()}
        return cls(type(step), texts, "repeats" if alike else "here", step, alike)

    @classmethod
    def suggested(cls, step: Transform, graph: Graph, selected: Sequence[Node]) -> "Form":
        """Of a step at many places, the form shows the one that runs nearest to the selection."""
        if isinstance(step, Repeated):
            places = {name: place for place, name in enumerate(graph.nodes)}
            middle = places[selected[len(selected) // 2].name] if selected else 0
            names = {node.name for node in selected}

            def distance(each: Transform) -> tuple[bool, int]:
                named = [name for name in each.names() if name in places]
                return names.isdisjoint(named), min((abs(places[name] - middle) for name in named), default=0)

            return cls.of(min(step.steps, key=distance), step)
        if isinstance(step, Everywhere):
            return dataclasses.replace(cls.blank(step.kind), scope="everywhere")
        return cls.of(step)

    @classmethod
    def blank(cls, kind: type[Transform], node: str = "") -> "Form":
        types = _types(kind)
        texts = dict.fromkeys(types, "")
        texts.update((name, node) for name in list(types)[:1] if types[name] is str)
        for field in dataclasses.fields(kind):
            if field.init and field.default is not dataclasses.MISSING:
                texts[field.name] = _text(field.default, types[field.name])
        return cls(kind, texts)

    @classmethod
    def begun(cls, kind: type[Transform], draft: Draft, nodes: Sequence[Node]) -> "Form":
        """Filled with the first legal candidate at one of these nodes; else with a refused one, to show the reason."""
        refused = None
        for node in nodes:
            for candidate in kind.candidates(draft, node):
                if candidate.applies(draft):
                    return cls.of(candidate)
                refused = refused or candidate
        return cls.of(refused) if refused else cls.blank(kind, nodes[0].name if len(nodes) == 1 else "")

    @property
    def summary(self) -> str:
        doc = inspect.cleandoc(self.kind.__doc__ or "")
        return "" if doc.startswith(f"{self.kind.__name__}(") else doc.split("\n\n")[0].replace("`", "")

    @property
    def is_untouched(self) -> bool:
        return self.source is not None and self.texts == self.of(self.source).texts

    @property
    def keeps(self) -> Keeps:
        """For some kinds it depends on the parameters."""
        keeps = (self.source or self.kind).keeps
        return keeps if isinstance(keeps, Keeps) else Keeps.LOWER_PRECISION

    def is_for(self, step: Transform) -> bool:
        return self.is_untouched and step in (self.alike, self.source)

    @property
    def scopes(self) -> dict[str, str]:
        repeats = f"All {len(self.alike.steps)} places" if self.alike and self.is_untouched else "All repeats"
        return {"here": "Here", "repeats": repeats, "everywhere": "Everywhere"} if self.texts else {}

    def fields(self, graph: Draft) -> Iterator[Field]:
        named = [graph.nodes[text] for text in self.texts.values() if text in graph.nodes]
        axes = [axis.name for node in named for axis in node.kernel.all_axes]
        candidates = [each for node in named[:1] for each in self.kind.candidates(graph, node)]
        for name, annotation in _types(self.kind).items():
            text = self.texts[name]
            offered = list(dict.fromkeys(_text(getattr(each, name), annotation) for each in candidates))
            if choices := _choices(annotation):
                yield Field(name, "choice", text, list(choices))
            elif annotation is str:
                words = axes if set(offered) <= set(axes) else offered
                known = words if name in self.kind.plain_text else graph.values if name == "value" else graph.nodes
                yield Field(name, "text", text, list(known)[:_MOST_HINTS])
            else:
                yield Field(name, "number" if annotation in (int, float) else "python", text, offered)

    def transform(self) -> Transform:
        if self.scope == "everywhere":
            return Everywhere(self.kind)
        if self.scope == "repeats" and self.alike and self.is_untouched:
            return self.alike
        given = self.of(self.source).texts if self.source else {}
        if missing := [name for name, text in self.texts.items() if not text and given.get(name) != text]:
            raise InputError(f"Fill in {' and '.join(missing)}.")
        values = {
            name: getattr(self.source, name) if given.get(name) == text else _value(name, text, annotation)
            for (name, text), annotation in zip(self.texts.items(), _types(self.kind).values(), strict=True)
        }
        return EveryRepeat(self.kind(**values)) if self.scope == "repeats" else self.kind(**values)
