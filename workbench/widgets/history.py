"""The history as rows of a tree, with bars for each version's bytes and time."""

from dataclasses import dataclass

from workbench.analysis.cost import Cost
from workbench.history import Version
from workbench.workspace import Workspace


@dataclass(frozen=True)
class Row:
    """A version sits in a lane. `fork` is the lane of its parent, and `through` are the lanes that go on below it."""

    version: Version
    names: list[str]
    lane: int
    fork: int | None
    through: list[int]
    is_on_path: bool
    cost: Cost
    measured: float | None


def history_rows(workspace: Workspace) -> list[Row]:
    """Depth first. A version's newest child goes on in its lane, and the others come before it, one lane out."""
    history = workspace.history
    children: dict[Version | None, list[Version]] = {}
    for version in history:
        children.setdefault(version.parent, []).append(version)
    measured = {number: profile.seconds for (number, _), profile in workspace.profiles.items()}
    path, rows = set(history.path), []
    pending: list[tuple[Version, int, int | None]] = [(history[0], 0, None)]
    while pending:
        version, lane, fork = pending.pop()
        below = children.get(version, [])
        pending += [(child, lane if child is below[-1] else lane + 1, lane) for child in reversed(below)]
        through = list(range(lane + bool(below)))
        cost, names = workspace.cost(version), history.names_of(version)
        rows.append(Row(version, names, lane, fork, through, version in path, cost, measured.get(version.number)))
    return rows
