"""The one interface behind suggestions, previews, the history and `optimize`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, ClassVar, Self

import numpy as np

from workbench.analysis.choices import dropped_choices
from workbench.analysis.machine import Setting
from workbench.errors import NotApplicable
from workbench.ir import Graph, Node, TensorType, verify
from workbench.ir.regions import DriverOperator
from workbench.transforms.draft import Draft

_SPARE_ROUNDS = 16  # a kind may split what it has split, as often as the logarithm of a size


class Keeps(IntEnum):
    """How much of a result a transformation keeps."""

    EXACT = 0
    ROUNDING = 1
    LOWER_PRECISION = 2


def _plain(parameter: object) -> object:
    """Lists and NumPy's integers, as users write them, become data that can be hashed and saved."""
    if type(parameter) in (list, tuple):
        return tuple(map(_plain, parameter))  # type: ignore[call-overload]
    return int(parameter) if isinstance(parameter, np.integer) else parameter


def with_repeats(title: str, places: int) -> str:
    return f"{title}, and {places - 1} more like it" if places > 1 else title


def require_steps(*steps: object) -> None:
    for step in steps:
        if not isinstance(step, Transform):
            raise NotApplicable(f"expected a transformation with its parameters, not {step!r}")


KINDS: dict[str, type[Transform]] = {}  # by name, so that running a cell again replaces its class


@dataclass(frozen=True)
class Transform:
    """A frozen dataclass whose fields are its parameters.

    A subclass gives `rewrite`; `check`, if it can refuse; and `propose`, to appear among the suggestions.
    """

    keeps: ClassVar[Keeps] = Keeps.EXACT
    suggested: ClassVar[bool] = True  # false for a kind whose proposals never change the predicted cost
    benefit: ClassVar[str] = ""  # why it saves time, if not by saving bytes or flops
    differentiable: ClassVar[bool] = True  # false if the graph that it leaves no longer shows every slope
    plain_text: ClassVar[tuple[str, ...]] = ()  # the fields whose text is not the name of a node or a value

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, _plain(value))

    def __init_subclass__(cls, *, abstract: bool = False) -> None:
        if not abstract:
            KINDS[cls.__name__] = cls

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        """Instances that look worthwhile at this node. Those that `check` refuses are dropped."""
        return ()

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        """Instances to choose from at this node, worthwhile or not."""
        return cls.propose(graph, node)

    @classmethod
    def options(cls, graph: Draft, node: Node) -> list[Self]:
        """The candidates that are legal: a node's menu."""
        return [each for each in dict.fromkeys(cls.candidates(graph, node)) if each.applies(graph)]

    def check(self, graph: Draft) -> None:
        """Raise `NotApplicable`, saying why, unless the rewrite is legal."""

    def rewrite(self, graph: Draft) -> None:
        raise NotImplementedError

    @classmethod
    def title(cls) -> str:
        return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cls.__name__).capitalize()

    def describe(self, graph: Draft) -> str:
        """One line, in the model's own names."""
        nodes = self.named_nodes(graph)
        return (
            f"{self.title()}: {' into '.join(node.label for node in nodes)} at {nodes[0].name}"
            if nodes
            else self.title()
        )

    def names(self) -> list[str]:
        """The parameters that may name a node or a value."""
        given = (value for name, value in vars(self).items() if name not in self.plain_text)
        parts = (part for value in given for part in (value if isinstance(value, tuple) else (value,)))
        return [part for part in parts if isinstance(part, str)]

    def named_nodes(self, graph: Draft) -> list[Node]:
        return [graph.nodes[name] for name in self.names() if name in graph.nodes]

    def reach(self, graph: Draft) -> list[Node] | None:
        """All nodes whose time the step could save, if that is easy to say. It spares `suggest` hopeless trials."""
        return None

    def applies(self, graph: Draft) -> bool:
        try:
            self.check(graph)
        except NotApplicable:
            return False
        return True

    @classmethod
    def matches(cls, graph: Draft) -> Iterator[Self]:
        """Every worthwhile, legal instance. Each is found in the graph as it then is, so it may be edited between."""
        for name in list(graph.nodes):
            for proposal in cls.propose(graph, graph.nodes[name]) if name in graph.nodes else ():
                if proposal.applies(graph):
                    yield proposal

    def apply(self, graph: Graph, setting: Setting) -> Graph:
        """A new, verified version."""
        return self.attempt(graph, setting)[0]

    def attempt(self, graph: Graph, setting: Setting) -> tuple[Graph, str]:
        """A new, verified version, and the description of the step."""
        draft = Draft(graph, setting)
        self.check(draft)
        title = self.describe(draft)
        self.rewrite(draft)
        verify(result := draft.finish())
        for name in graph.outputs:
            if name in result.outputs and result.type(name) != self.output_type(graph.type(name)):
                raise NotApplicable(f"{self} would change the type of the output {name!r}")
        title += dropped_choices(graph, result, setting)
        # The source model may stand in for the graph only while no step can have changed what the graph means.
        return result if all_ours(self) else replace(result, fallback=None), title

    def output_type(self, before: TensorType) -> TensorType:
        return before


def is_ours(kind: Any) -> bool:
    """Whether a class or a function is part of this package, and not a user's own or a stand-in for one."""
    return str(kind.__module__).partition(".")[0] == "workbench" and not getattr(kind, "stands_in", False)


def kinds_in(step: Any) -> list[type[Transform]]:
    """The kind of a step, and those of all that it is made of."""
    if isinstance(step, tuple):
        return [kind for part in step for kind in kinds_in(part)]
    if isinstance(step, Transform):
        return [type(step), *kinds_in(tuple(vars(step).values()))]
    return [step] if isinstance(step, type) and issubclass(step, Transform) else []


def all_ours(step: Any) -> bool:
    """Whether a step, and all that it is made of, is one of ours. Those keep the meaning of every value."""
    return all(map(is_ours, kinds_in(step)))


def helps_a_body(step: Transform, graph: Draft) -> bool:
    """Whether the step applies within any If or Loop."""
    return any(step.applies(Draft(body, graph.setting)) for n in graph.nodes.values() for body in n.subgraphs.values())


def rewrite_bodies(step: Transform, graph: Draft) -> None:
    """Take the step within every If and Loop where it applies."""

    def change(body: Graph) -> Graph:
        return step.apply(body, graph.setting) if step.applies(Draft(body, graph.setting)) else body

    for node in list(graph.nodes.values()):
        if isinstance(node.op, DriverOperator) and node.subgraphs and (op := node.op.map_subgraphs(change)) != node.op:
            graph.update(node, op=op)


@dataclass(frozen=True)
class Everywhere(Transform):
    """Apply a kind of transformation wherever it is worthwhile, in If and Loop too, until it no longer is."""

    kind: type[Transform]

    @property
    def keeps(self) -> Keeps:  # type: ignore[override]
        return self.kind.keeps

    def describe(self, graph: Draft) -> str:
        return f"{self.kind.title()} everywhere"

    def check(self, graph: Draft) -> None:
        if not isinstance(self.kind, type) or not issubclass(self.kind, Transform):
            raise NotApplicable(
                f"Everywhere takes a class of transformations, such as FuseElementwise: not {self.kind!r}"
            )
        if next(self.kind.matches(graph), None) is None and not helps_a_body(self, graph):
            raise NotApplicable(f"{self.kind.__name__} finds nothing to do in this graph")

    def rewrite(self, graph: Draft) -> None:
        rewrite_bodies(self, graph)
        for _ in range(len(graph.nodes) + _SPARE_ROUNDS):
            settled = True
            for match in self.kind.matches(graph):
                match.rewrite(graph)
                settled = False
            if settled:
                return
        raise NotApplicable(f"{self.kind.__name__} never runs out of matches: it proposes what it has already done")

    def __repr__(self) -> str:
        return f"Everywhere({getattr(self.kind, '__name__', self.kind)})"


@dataclass(frozen=True)
class Repeated(Transform):
    """The same step at every repeat of a layer. A later one is skipped if an earlier one has taken its nodes."""

    steps: tuple[Transform, ...]

    @property
    def keeps(self) -> Keeps:  # type: ignore[override]
        return max(step.keeps for step in self.steps)

    def describe(self, graph: Draft) -> str:
        return with_repeats(self.steps[0].describe(graph), len(self.steps))

    def names(self) -> list[str]:
        return [name for step in self.steps for name in step.names()]

    def output_type(self, before: TensorType) -> TensorType:
        for step in self.steps:
            before = step.output_type(before)
        return before

    def check(self, graph: Draft) -> None:
        if not self.steps:
            raise NotApplicable("there are no steps to repeat")
        require_steps(*self.steps)
        self.steps[0].check(graph)

    def rewrite(self, graph: Draft) -> None:
        for step in self.steps:
            if step.applies(graph):
                step.rewrite(graph)


@dataclass(frozen=True)
class AtNode(Transform, abstract=True):
    """A transformation whose only required parameter is a node, and which is worthwhile wherever it is legal."""

    node: str

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls(node.name)]

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls(node.name)]


@dataclass(frozen=True)
class OfSiblings(Transform, abstract=True):
    """A transformation of several nodes that read one value. It is proposed once, at the first of them."""

    nodes: tuple[str, ...]

    @classmethod
    def siblings(cls, graph: Draft, node: Node) -> Iterable[Node]:
        """The nodes that `node` might be taken together with, itself included."""
        raise NotImplementedError

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        fitting = (s for s in cls.siblings(graph, node) if s is node or cls((node.name, s.name)).applies(graph))
        return [cls(tuple(each.name for each in fitting))]

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [each for each in cls.candidates(graph, node) if each.nodes[:1] == (node.name,)]

    def describe(self, graph: Draft) -> str:
        return f"{self.title()}: {', '.join(self.nodes)}"
