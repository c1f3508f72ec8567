"""The graph as a transformation sees and edits it."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from workbench.analysis.machine import Setting
from workbench.errors import NotApplicable
from workbench.ir import Graph, GraphBuilder, Node
from workbench.ir.builder import merged_origins
from workbench.ir.graph import close_match
from workbench.ops import Copy, Tensor

_RANK_GAP = 1 << 20


def _ranked(names: Iterable[str]) -> dict[str, int]:
    return dict(zip(names, itertools.count(0, _RANK_GAP)))


class Draft(GraphBuilder):
    """A graph under edit, with the typical `sizes` and the `machine`."""

    def __init__(self, graph: Graph, setting: Setting) -> None:
        super().__init__(graph)
        self.setting, self.sizes, self.machine = setting, setting.sizes, setting.machine
        self._ranks: dict[str, int] = {}  # each node's is above those of all that it depends on
        self._unranked: list[str] = []

    def computed(self, name: str) -> Node:
        """The node, which must be one that a kernel defines."""
        node = self[name]
        if node.kernel.is_opaque:
            raise NotApplicable(f"{name} ({node.label}) runs between the compiled kernels, and has no loops of its own")
        return node

    def tensor(self, value: str) -> Tensor:
        if value not in self.values:
            raise NotApplicable(f"there is no value {value!r}", partial(close_match, value, self.values))
        return Tensor(self, value)

    def operands(self, node: Node) -> list[Tensor]:
        return [Tensor(self, value) for value in node.inputs]

    def with_readers(self, node: Node) -> list[Node]:
        return [node, *(reader for value in node.outputs for reader in self.readers(value))]

    def is_exposed(self, value: str) -> bool:
        """Whether a caller or the driver handles this value as an array, so that it must be row-major."""
        nodes = [*self.readers(value), self.producer(value)]
        return value in self.outputs or any(node and node.kernel.is_opaque for node in nodes)

    @contextmanager
    def standing_for(self, nodes: Sequence[Node], stem: str = "") -> Iterator[None]:
        """Nodes added meanwhile take their origins from `nodes`, and their name from the last of them."""
        saved = self.origins, self.stem
        self.origins, self.stem = merged_origins(nodes), stem or nodes[-1].name
        try:
            yield
        finally:
            self.origins, self.stem = saved

    def supersede(self, node: Node, *results: Tensor) -> None:
        """Let tensors take the place of a node's outputs, and drop whatever only the node needed."""
        found, wanted = [result.type for result in results], [self.type(value) for value in node.outputs]
        if found != wanted:
            raise NotApplicable(f"{node.name} gives {wanted}, but what should replace it gives {found}")
        self.remove(node)
        renamed: dict[str, str] = {}
        for value, result in zip(node.outputs, results, strict=True):
            new, layout = renamed.get(result.name, result.name), self.values[value].layout
            if self.producer(new) and not self.is_used(new) and not self.is_exposed(new) and new not in node.outputs:
                self.rename(new, value)
                self.set_layout(value, layout)
                renamed[new] = value
            elif value in self.outputs or (self.is_exposed(value) and self.values[new].layout != layout):
                self.add(Copy(), [new], [value], name=node.name, origins=node.origins)
            else:
                self.redirect(value, new)
        self.prune(node.inputs)

    def _link(self, node: Node) -> Node:
        self._unranked.append(node.name)
        return super()._link(node)

    def _successors(self, node: Node) -> list[Node]:
        _, *readers = self.with_readers(node)
        sized = (other for other in self.nodes.values() if other is not node and other.symbols & {*node.binds})
        return [*readers, *sized] if node.binds else readers

    def _current_ranks(self) -> dict[str, int]:
        """Mended around each edit, so that a pass which asks at every node stays linear."""
        ranks = self._ranks = self._ranks or _ranked(self._source.nodes)
        pending, self._unranked = self._unranked[::-1], []
        for _ in range(len(self.nodes)):
            if not pending:
                return ranks
            if (node := self.nodes.get(pending.pop())) is not None:
                rank = ranks[node.name] = 1 + max((ranks.get(source, 0) for source in self.sources(node)), default=0)
                pending += [later.name for later in self._successors(node) if ranks.get(later.name, 0) <= rank]
        self._ranks = _ranked(node.name for node in self.ordered())
        return self._ranks

    def first_leading_to(self, starts: Iterable[Node], goal: Node) -> Node | None:
        """The first of `starts` that is `goal`, or that `goal` depends on."""
        seen: set[Node] = set()
        for start in starts:
            ranks, pending = self._current_ranks(), [start]
            while pending:
                if (node := pending.pop()) is goal:
                    return start
                if node not in seen and ranks[node.name] < ranks[goal.name]:
                    seen.add(node)
                    pending += self._successors(node)
        return None
