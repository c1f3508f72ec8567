"""The versions of a workspace, as a tree: undoing and then applying something else loses nothing."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from types import MappingProxyType

from workbench.errors import InputError
from workbench.ir import Graph, Sizes
from workbench.ir.graph import close_match
from workbench.transforms import Transform
from workbench.tuning.machines import hardware_of
from workbench.tuning.optimizing import Step
from workbench.units import counted


@dataclass(frozen=True, eq=False)
class Version:
    """A graph, and the step that made it from its parent."""

    number: int
    graph: Graph = field(repr=False)
    title: str
    parent: "Version | None" = field(default=None, repr=False)
    transform: Transform | None = field(default=None, repr=False)
    sizes: tuple[tuple[str, int], ...] = field(default=(), repr=False)  # the typical sizes that the step saw
    target: str | None = field(default=None, repr=False)  # set if `optimize` took the step for one target alone

    @cached_property
    def hardware(self) -> str | None:
        """What the steps that led here were chosen for."""
        return next((hardware_of(version.target) for version in reversed(self.path) if version.target), None)

    @property
    def path(self) -> "list[Version]":
        """From the first version to this one."""
        path = [self]
        while path[-1].parent:
            path.append(path[-1].parent)
        return path[::-1]


type VersionKey = int | str | Version


class History:
    """Versions in the order of their making. `history[number]` or `history[name]` is one of them."""

    def __init__(self, graph: Graph) -> None:
        self.current = Version(0, graph, "As loaded")
        self._versions = [self.current]
        self._names: dict[str, Version] = {}
        self.last_child: dict[Version, Version] = {}  # where `redo` goes

    def __len__(self) -> int:
        return len(self._versions)

    def __iter__(self) -> Iterator[Version]:
        return iter(self._versions)

    def __getitem__(self, key: VersionKey) -> Version:
        if isinstance(key, Version) and key in self._versions[key.number : key.number + 1]:
            return key
        if isinstance(key, Integral) and -len(self) <= int(key) < len(self):
            return self._versions[int(key)]
        if isinstance(key, str) and key in self._names:
            return self._names[key]
        names = "".join(f", {name!r}" for name in self._names)
        hint = close_match(key, self._names) if isinstance(key, str) else ""
        raise InputError(f"there is no version {key!r}; this history has 0 to {len(self) - 1}{names}{hint}")

    @property
    def path(self) -> list[Version]:
        """From the first version to the current one."""
        return self.current.path

    @property
    def redoable(self) -> Version | None:
        """The child of the current version that was visited last."""
        return self.last_child.get(self.current)

    @property
    def names(self) -> Mapping[str, Version]:
        return MappingProxyType(self._names)

    def names_of(self, version: Version) -> list[str]:
        return [name for name, named in self._names.items() if named is version]

    def name(self, name: str, version: Version) -> None:
        """A name that is in use moves to this version."""
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"a version's name must be some text, not {name!r}")
        self._names[name] = version

    def suiting(self, target: str) -> Version:
        """The last version on the way to the current one that holds no step for another target."""
        for version in self.path:
            if version.parent and version.target not in (None, target):
                return version.parent
        return self.current

    def add(self, step: Step, sizes: Sizes) -> None:
        """Make a child of the current version, and move to it."""
        version = Version(
            len(self), step.graph, step.title, self.current, step.transform, tuple(sizes.items()), step.target
        )
        self._versions.append(version)
        self.last_child[self.current] = version
        self.current = version

    def move_to(self, version: Version) -> None:
        self.current = version
        self.last_child.update({each.parent: each for each in self.path if each.parent})

    def __repr__(self) -> str:
        def line(version: Version) -> str:
            parent = version.parent
            branch = f" (from {parent.number})" if parent and parent.number != version.number - 1 else ""
            mark = "*" if version is self.current else " "
            names = "".join(f" [{name}]" for name in self.names_of(version))
            nodes = counted(len(version.graph.nodes), "node")
            return f"{mark}{version.number:3}  {version.title}{branch}{names}: {nodes}"

        return "\n".join(map(line, self))
