"""From a library operator down to simpler ones, or to its kernel."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from workbench.errors import NotApplicable
from workbench.ir import Kernel, Node, Operator
from workbench.ir.builder import EMPTY
from workbench.ir.graph import close_match
from workbench.ops import Tensor
from workbench.transforms.base import AtNode, Draft, Keeps, Transform

DEFINITION = "definition"


@dataclass(frozen=True)
class Expander:
    function: Callable[..., Tensor | Sequence[Tensor]]
    target: str


EXPANDERS: dict[tuple[type[Operator], str], Expander] = {}


def expander[Function: Callable[..., Tensor | Sequence[Tensor]]](
    operator: type[Operator], name: str, target: str = ""
) -> Callable[[Function], Function]:
    """Register `function(op, *operands)`, which builds an operator's results from tensors or raises `NotApplicable`.

    `ExpandAll(target=...)` prefers the expanders that were registered for its target.
    """

    def register(function: Function) -> Function:
        EXPANDERS[operator, name] = Expander(function, target)
        return function

    return register


def expanders_of(op: Operator) -> dict[str, Expander]:
    return {name: each for (kind, name), each in EXPANDERS.items() if isinstance(op, kind)}


def _built(graph: Draft, node: Node, name: str) -> list[Tensor]:
    with graph.standing_for([node], f"{node.name}/{name}"):
        results = expanders_of(node.op)[name].function(node.op, *graph.operands(node))
    return [results] if isinstance(results, Tensor) else list(results)


def _alone(graph: Draft, node: Node) -> Draft:
    """A draft that holds only the node's operands, in which to try an expander."""
    trial = Draft(EMPTY, graph.setting)
    for value in dict.fromkeys(node.inputs):
        if value in graph.constants:
            trial.add_constant(value, graph.constants[value])
        else:
            trial.add_input(value, graph.type(value))
    return trial


@dataclass(frozen=True)
class Expand(AtNode):
    """Replace a library node by the maps that define it, or by another of its expansions."""

    expansion: str = DEFINITION

    keeps = Keeps.ROUNDING
    suggested = False
    plain_text = ("expansion",)

    @classmethod
    def candidates(cls, graph: Draft, node: Node) -> Iterable[Self]:
        return [cls(node.name, name) for name in (DEFINITION, *expanders_of(node.op))]

    def describe(self, graph: Draft) -> str:
        return super().describe(graph) + ("" if self.expansion == DEFINITION else f", as {self.expansion}")

    def check(self, graph: Draft) -> None:
        node = graph[self.node]
        if self.expansion == DEFINITION:
            if isinstance(graph.computed(self.node).op, Kernel):
                raise NotApplicable(f"{self.node} is a kernel already")
        elif self.expansion not in (known := [DEFINITION, *expanders_of(node.op)]):
            hint = close_match(self.expansion, known)
            raise NotApplicable(f"{node.name} has no expansion {self.expansion!r} (it has {', '.join(known)}){hint}")
        else:
            found = [result.type for result in _built(_alone(graph, node), node, self.expansion)]
            if found != (wanted := [graph.type(value) for value in node.outputs]):
                raise NotApplicable(f"{node.name} gives {wanted}, but its expansion {self.expansion!r} gives {found}")

    def expand(self, graph: Draft) -> list[str]:
        """Rewrite, and give the names of the new nodes."""
        node = graph[self.node]
        if self.expansion == DEFINITION:
            graph.update(node, op=node.kernel)
            return []
        before = len(graph.nodes)
        results = _built(graph, node, self.expansion)
        new = graph.added_since(before)
        graph.supersede(node, *results)
        return [each.name for each in new if each.name in graph.nodes]

    def rewrite(self, graph: Draft) -> None:
        self.expand(graph)


@dataclass(frozen=True)
class Outcome:
    """What became of one node, `depth` expansions down: the `expansion` taken, and why any other was not."""

    node: str
    label: str
    depth: int
    expansion: str | None
    refusals: tuple[str, ...]

    def __repr__(self) -> str:
        done = f"expanded as {self.expansion}" if self.expansion else "kept"
        return "; ".join([f"{'  ' * self.depth}{self.node} ({self.label}): {done}", *self.refusals])


class Report(list[Outcome]):
    def __repr__(self) -> str:
        return "\n".join(map(repr, self))


@dataclass(frozen=True, init=False)
class ExpandAll(Transform):
    """Expand every library node, and those that come of that, until only kernels are left.

    `choices` maps a node's name or label to an expansion, as in `{"softmax": "online"}`, or to `"keep"`. Where there is
    no choice, or it is refused, the expanders for `target` are tried, and then the operator's definition.
    """

    choices: tuple[tuple[str, str], ...]
    target: str

    keeps = Keeps.ROUNDING
    suggested = False
    plain_text = ("target",)

    def __init__(self, choices: Mapping[str, str] | Iterable[tuple[str, str]] = (), target: str = "") -> None:
        object.__setattr__(self, "choices", tuple(sorted(dict(choices).items())))
        object.__setattr__(self, "target", target)

    def check(self, graph: Draft) -> None:
        known = dict.fromkeys([DEFINITION, "keep", *(name for _, name in EXPANDERS)])
        for _, name in self.choices:
            if name not in known:
                raise NotApplicable(f"there is no expansion {name!r} (there are {', '.join(known)})")
        if all(isinstance(node.op, Kernel) for node in graph.nodes.values()):
            raise NotApplicable("every node is a kernel already")

    def expand(self, graph: Draft, node: Node, above: tuple[tuple[type, str], ...], report: Report) -> None:
        """`above` are the expansions that led to this node. One that has run already would never end."""
        choices, refusals = dict(self.choices), []
        chosen = choices.get(node.name) or choices.get(node.label)
        for_target = [name for name, each in expanders_of(node.op).items() if each.target == self.target != ""]
        for name in () if chosen == "keep" else dict.fromkeys(filter(None, [chosen, *for_target[::-1], DEFINITION])):
            try:
                if (type(node.op), name) in above:
                    raise NotApplicable("it gave this node")
                Expand(node.name, name).check(graph)
            except NotApplicable as refusal:
                refusals.append(f"not as {name}: {refusal}")
                continue
            report.append(Outcome(node.name, node.label, len(above), name, tuple(refusals)))
            for new in Expand(node.name, name).expand(graph):
                if new in graph.nodes and not isinstance(graph[new].op, Kernel):
                    self.expand(graph, graph[new], (*above, (type(node.op), name)), report)
            return
        report.append(Outcome(node.name, node.label, len(above), None, tuple(refusals or ["as asked"])))

    def run(self, graph: Draft) -> Report:
        report = Report()
        for name in list(graph.nodes):
            if name in graph.nodes:
                self.expand(graph, graph[name], (), report)
        return report

    def rewrite(self, graph: Draft) -> None:
        self.run(graph)

    def report(self, workspace: Any) -> Report:
        """What this step would do to each node of a workspace's current version, or why not. Nothing changes."""
        self.check(draft := Draft(workspace.graph, workspace.setting))
        return self.run(draft)
