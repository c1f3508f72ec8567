"""The state of a backward pass that is being built."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from workbench.ir import Buffer, Graph, GraphBuilder, Node, Origin
from workbench.ops import Tensor
from workbench.transforms.gradients.maps import Maps, value_of

type Shares = Iterable[tuple[Buffer, Buffer]]  # an operand, and one term of its cotangent

BACKWARD = "backward"  # the outermost scope of every node of a backward pass
RECOMPUTED = "recomputed"  # the next scope, for the forward nodes that it runs again


@dataclass(frozen=True)
class Reversed:
    """A graph with its backward pass, and the names that were given to the new inputs and outputs."""

    graph: Graph
    cotangents: dict[str, str]  # by output
    gradients: dict[str, str]  # by input; one that no output depends on has none


def backward_origins(node: Node, *scope: str) -> tuple[Origin, ...]:
    own = node.origins or (Origin(node.name, node.label),)
    return tuple(Origin(each.name, each.op, (BACKWARD, *scope, *each.scope)) for each in own)


def is_backward(node: Node) -> bool:
    return any(origin.scope[:1] == (BACKWARD,) for origin in node.origins)


def is_recomputed(node: Node) -> bool:
    return any(origin.scope[:2] == (BACKWARD, RECOMPUTED) for origin in node.origins)


class Tape:
    """The cotangents found so far. `active` holds the values that depend on what is being differentiated for."""

    def __init__(self, graph: GraphBuilder, active: set[str]) -> None:
        self.graph, self.active = graph, active
        self.maps = Maps(graph, "gradient")
        self._sums: dict[str, Tensor] = {}

    def wants(self, buffer: Buffer) -> bool:
        return value_of(buffer) in self.active

    def add(self, shares: Shares) -> None:
        for operand, share in shares:
            name, term = value_of(operand), Tensor(self.graph, value_of(share))
            self._sums[name] = self._sums[name] + term if name in self._sums else term

    def cotangent(self, value: str) -> Buffer | None:
        return self.maps.buffer(self._sums[value].name) if value in self._sums else None

    def turn_to(self, node: Node) -> None:
        """Nodes that are added from now on belong to the gradient of this one."""
        self.graph.origins, self.graph.stem = backward_origins(node), f"{BACKWARD}/{node.name}"
        self.maps.label = f"{node.label}_grad"

    @contextmanager
    def in_forward_pass(self, node: Node) -> Iterator[None]:
        self.graph.origins, self.graph.stem = node.origins, node.name
        yield
        self.turn_to(node)
