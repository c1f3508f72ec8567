"""What changed between two versions of a graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from workbench.analysis.cost import Cost
from workbench.ir import GraphView, Node
from workbench.units import format_bytes, format_seconds


def _alike(old: Node, new: Node) -> bool:
    return (old.op, old.inputs, old.outputs) == (new.op, new.inputs, new.outputs)


def _differing(before: Mapping[str, object], after: Mapping[str, object]) -> set[str]:
    """Versions share nearly all their entries, and `^` passes over those without running any Python."""
    return {name for name, _ in before.items() ^ after.items()}


def changed_nodes(before: GraphView, after: GraphView) -> tuple[list[Node], list[Node]]:
    """The nodes of each version that the other does not have as they are, layouts and weights included."""
    old, new = before.nodes, after.nodes
    names = {
        name for name in _differing(old, new) if not (name in old and name in new and _alike(old[name], new[name]))
    }
    for value in _differing(before.values, after.values) | _differing(before.constants, after.constants):
        names.update(node.name for node in (after.producer(value), *after.readers(value)) if node)
    gone, added = ([nodes[name] for name in filter(names.__contains__, nodes)] for nodes in (old, new))
    return gone, added


@dataclass(frozen=True, repr=False)
class Diff:
    """`before` and `after` are the two versions' costs. A node that keeps its name counts as changed."""

    before: Cost
    after: Cost
    title: str = ""

    @cached_property
    def _nodes(self) -> tuple[list[Node], list[Node]]:
        return changed_nodes(self.before.graph, self.after.graph)

    @property
    def removed(self) -> list[str]:
        return [node.name for node in self._nodes[0] if node.name not in self.after.nodes]

    @property
    def added(self) -> list[str]:
        return [node.name for node in self._nodes[1] if node.name not in self.before.nodes]

    @property
    def changed(self) -> list[str]:
        return [node.name for node in self._nodes[1] if node.name in self.before.nodes]

    @cached_property
    def became(self) -> dict[str, list[str]]:
        """For each added or changed node, the old nodes whose work it took over."""
        holders: dict[object, list[Node]] = {}
        for node in self._nodes[0]:
            for key in (node.name, *node.origins):
                holders.setdefault(key, []).append(node)
        return {
            new.name: list(
                dict.fromkeys(
                    old.name
                    for key in (*new.origins, new.name)
                    for old in holders.get(key, ())
                    if old.name == new.name or old.name not in self.after.nodes
                )
            )
            for new in self._nodes[1]
        }

    @property
    def bytes_saved(self) -> int:
        return self.before.bytes - self.after.bytes

    @property
    def seconds_saved(self) -> float:
        return self.before.seconds - self.after.seconds

    def __repr__(self) -> str:
        before, after = self.before, self.after
        counts = f"{len(self.removed)} removed, {len(self.added)} added, {len(self.changed)} changed"
        peaks = format_bytes(before.peak_bytes), format_bytes(after.peak_bytes)
        return (
            f"{self.title or 'Diff'}: {counts}\n"
            f"  kernels    {len(before.nodes)} -> {len(after.nodes)}\n"
            f"  bytes      {format_bytes(before.bytes)} -> {format_bytes(after.bytes)}\n"
            f"  peak       {peaks[0]} -> {peaks[1]}\n"
            f"  predicted  {format_seconds(before.seconds)} -> {format_seconds(after.seconds)}"
        )

    def _repr_html_(self) -> str:
        from workbench.widgets.display import diff_html

        return diff_html(self)
