"""The versions of a workspace, as a tree: undoing and then applying something else loses nothing."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from workbench.errors import WorkbenchError
from workbench.ir import Graph
from workbench.transforms import Transform
from workbench.units import counted


@dataclass(frozen=True, eq=False)
class Version:
    number: int
    graph: Graph = field(repr=False)
    title: str
    parent: "Version | None" = field(default=None, repr=False)
    transform: Transform | None = field(default=None, repr=False)


class History:
    """Versions in the order of their making. `history[number]` is one of them."""

    def __init__(self, graph: Graph) -> None:
        self.current = Version(0, graph, "As loaded")
        self._versions = [self.current]
        self._last_child: dict[Version, Version] = {}

    def __len__(self) -> int:
        return len(self._versions)

    def __iter__(self) -> Iterator[Version]:
        return iter(self._versions)

    def __getitem__(self, number: "int | Version") -> Version:
        if isinstance(number, Version) and number in self._versions:
            return number
        if isinstance(number, int) and -len(self) <= number < len(self):
            return self._versions[number]
        raise WorkbenchError(f"there is no version {number!r}; this history has 0 to {len(self) - 1}")

    @property
    def path(self) -> list[Version]:
        """From the first version to the current one."""
        path = [self.current]
        while path[-1].parent:
            path.append(path[-1].parent)
        return path[::-1]

    @property
    def redoable(self) -> Version | None:
        """The child of the current version that was visited last."""
        return self._last_child.get(self.current)

    def add(self, graph: Graph, transform: Transform, title: str) -> None:
        self._versions.append(Version(len(self), graph, title, self.current, transform))
        self.move_to(self._versions[-1])

    def move_to(self, version: Version) -> None:
        self.current = version
        self._last_child.update({each.parent: each for each in self.path if each.parent})

    def __repr__(self) -> str:
        def line(version: Version) -> str:
            parent = version.parent
            branch = f" (from {parent.number})" if parent and parent.number != version.number - 1 else ""
            mark = "*" if version is self.current else " "
            return f"{mark}{version.number:3}  {version.title}{branch}: {counted(len(version.graph.nodes), 'node')}"

        return "\n".join(map(line, self))
