"""Steps within the bodies of `If` and `Loop`."""

from dataclasses import dataclass, replace
from typing import Any

from workbench.errors import NotApplicable
from workbench.ir import Graph
from workbench.transforms.base import Draft, Keeps, Transform, require_steps


def _interface(graph: Graph) -> list[Any]:
    return [[graph.type(value) for value in side] for side in (graph.inputs, graph.outputs)]


@dataclass(frozen=True)
class Inside(Transform):
    """Take a step within the `body` of a Loop, or the `then` or `otherwise` of an If."""

    node: str
    step: Transform
    part: str = "body"

    plain_text = ("step", "part")

    @property
    def keeps(self) -> Keeps:  # type: ignore[override]
        return self.step.keeps

    def body(self, graph: Draft) -> Graph:
        bodies = graph[self.node].subgraphs
        if self.part not in bodies:
            raise NotApplicable(f"{self.node} has no {self.part}; it holds {' and '.join(bodies) or 'no graph'}")
        return bodies[self.part]

    def describe(self, graph: Draft) -> str:
        return f"{self.step.describe(Draft(self.body(graph), graph.setting))}, in the {self.part} of {self.node}"

    def check(self, graph: Draft) -> None:
        require_steps(self.step)
        self.step.check(Draft(self.body(graph), graph.setting))

    def rewrite(self, graph: Draft) -> None:
        node, body = graph[self.node], self.body(graph)
        changed: dict[str, Any] = {self.part: self.step.apply(body, graph.setting)}
        if _interface(changed[self.part]) != _interface(body):
            raise NotApplicable(f"{self.step} would change the inputs or the outputs of the {self.part} of {node.name}")
        graph.update(node, op=replace(node.op, **changed))  # type: ignore[type-var]
