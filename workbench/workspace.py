"""The workspace: a graph, its history, and everything that can be done with them."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache, partial
from typing import Any, Protocol

import numpy as np

from workbench.analysis.cost import Cost
from workbench.analysis.diff import Diff
from workbench.analysis.machine import Machine, Setting, stock_machine
from workbench.analysis.sizes import typical_sizes
from workbench.backends.profile import Profile, profile
from workbench.backends.program import Feed, Program, made_up_inputs
from workbench.backends.targets import TARGETS
from workbench.errors import InputError, WorkbenchError
from workbench.history import History, Version, VersionKey
from workbench.ir import Graph, Sizes, verify
from workbench.ir.graph import close_match
from workbench.saving.script import Script, script
from workbench.transforms import Draft, Transform
from workbench.transforms.recipe import RECIPES
from workbench.transforms.suggestions import Suggestion, Suggestions, suggest
from workbench.tuning.calibration import host_machine
from workbench.tuning.verification import Verification, verify_steps
from workbench.units import counted

_REMEMBERED = 32


def _for_target(table: Mapping[str, Any], target: str) -> Any:
    if target not in table:
        raise InputError(f"there is no target {target!r} (there are {', '.join(table)}){close_match(target, table)}")
    return table[target]


class Signature(Protocol):
    def wrap(self, program: Program) -> Program: ...


class Workspace:
    """A graph under transformation. `sizes` are typical values for estimates and schedules; the graph stays symbolic.

    >>> import workbench as wb
    >>> ws = wb.example("encoder", machine="avx512-2core")
    >>> diff = ws.apply(ws.suggest()[0])
    >>> diff.after.seconds < diff.before.seconds
    True
    >>> ws.undo().after.bytes == diff.before.bytes
    True
    """

    def __init__(
        self,
        graph: Graph,
        name: str = "graph",
        *,
        sizes: Sizes | None = None,
        machine: str | Machine | None = None,
        signature: Signature | None = None,
    ) -> None:
        verify(graph)
        self.name = name
        self.signature = signature  # how a traced function is called
        self.history = History(graph)
        self._sizes = typical_sizes(graph, sizes or {})
        self._machine = stock_machine(machine) if isinstance(machine, str) else machine
        self.profiles: dict[tuple[int, str], Profile] = {}  # the latest for each version number and target
        self._observers: list[Callable[[], None]] = []
        self._cost = lru_cache(_REMEMBERED)(Cost)
        self._suggest = lru_cache(_REMEMBERED)(suggest)
        self._compiled: tuple[object, Program] | None = None

    @property
    def graph(self) -> Graph:
        """The current version."""
        return self.history.current.graph

    @property
    def sizes(self) -> dict[str, int]:
        """The typical value of each symbolic size. Assign a mapping to change some of them."""
        return dict(self._sizes)

    @sizes.setter
    def sizes(self, sizes: Sizes) -> None:
        self._sizes = typical_sizes(self.history[0].graph, {**self._sizes, **sizes})
        self._notify()

    @cached_property
    def machine(self) -> Machine:
        """The stock machine that was asked for, or else this one, measured on first use."""
        return self._machine or host_machine()

    @property
    def setting(self) -> Setting:
        return Setting.of(self._sizes, self.machine)

    def observe(self, callback: Callable[[], None]) -> None:
        """Call `callback` after each change of version or sizes, and each new profile."""
        self._observers.append(callback)

    def _notify(self) -> None:
        for callback in self._observers:
            callback()

    def _version(self, version: VersionKey | None) -> Version:
        return self.history.current if version is None else self.history[version]

    def cost(self, version: VersionKey | None = None) -> Cost:
        """Bytes, flops, peak memory and predicted time of the current version, or of another."""
        return self._cost(self._version(version).graph, self.setting)

    def diff(self, before: VersionKey | None = None, after: VersionKey | None = None) -> Diff:
        """Between two versions; by default, what the last step did."""
        new = self._version(after)
        old = (new.parent or new) if before is None else self.history[before]
        title = new.title if old is new.parent else f"Version {old.number} to {new.number}"
        return Diff(self.cost(old), self.cost(new), title)

    def suggest(self, most: int | None = 10) -> Suggestions:
        """The steps that are predicted to save the most time, best first."""
        return Suggestions(self._suggest(self.graph, self.setting)[:most])

    def _step(self, step: Transform | Suggestion) -> tuple[Graph, Transform, str]:
        transform = step.transform if isinstance(step, Suggestion) else step
        if not isinstance(transform, Transform):
            hint = f"; Everywhere({step.__name__}) applies it wherever it helps" if isinstance(step, type) else ""
            raise InputError(f"expected a transformation or a suggestion, not {step!r}{hint}")
        graph = transform.apply(self.graph, self.setting)
        return graph, transform, transform.describe(Draft(self.graph, self.setting))

    def preview(self, step: Transform | Suggestion) -> Diff:
        """What a step would do. Nothing changes."""
        graph, _, title = self._step(step)
        return Diff(self.cost(), self._cost(graph, self.setting), title)

    def apply(self, step: Transform | Suggestion) -> Diff:
        """Make a new version. If the step refuses or fails, nothing changes."""
        self.history.add(*self._step(step), self._sizes)
        self._notify()
        return self.diff()

    def optimize(self, target: str = "cpu") -> Diff:
        """Apply the automatic recipe, as ordinary steps in the history."""
        start = self.history.current
        for transform in _for_target(RECIPES, target):
            if transform.applies(Draft(self.graph, self.setting)):
                self.history.add(*self._step(transform), self._sizes)
        self._notify()
        return Diff(self.cost(start), self.cost(), f"Optimize for {target}")

    def checkout(self, version: VersionKey) -> Diff:
        """Make another version the current one."""
        start = self.history.current
        self.history.move_to(self.history[version])
        self._notify()
        return self.diff(start)

    def undo(self) -> Diff:
        if (parent := self.history.current.parent) is None:
            raise WorkbenchError("there is nothing to undo: this is the first version")
        return self.checkout(parent)

    def redo(self) -> Diff:
        if (child := self.history.redoable) is None:
            raise WorkbenchError("there is nothing to redo: no version was made from this one")
        return self.checkout(child)

    def name_version(self, name: str, version: VersionKey | None = None) -> None:
        """Name the current version, or another. The name then serves wherever a version's number does."""
        self.history.name(name, self._version(version))
        self._notify()

    def script(self, version: VersionKey | None = None) -> Script:
        """The steps from the first version to the current one (or to another), as Python that acts on `ws`."""
        return script(self._version(version).path[1:], self._sizes, self.history.names)

    def _program(self, graph: Graph, target: str, threads: int | None) -> Program:
        key = (graph, target, threads, self.setting)
        if self._compiled is None or self._compiled[0] != key:
            self._compiled = key, _for_target(TARGETS, target)(graph, self.setting, threads)
        return self._compiled[1]

    def compile(self, target: str = "cpu", *, threads: int | None = None) -> Program:
        """Exactly the current version, for all values of the symbolic sizes. By default it uses every core."""
        program = self._program(self.graph, target, threads)
        return self.signature.wrap(program) if self.signature else program

    def verify(
        self,
        feed: Feed | None = None,
        target: str = "cpu",
        *,
        tolerance: float | None = None,
        threads: int | None = None,
    ) -> Verification:
        """Compare the current version, compiled for `target`, with the first on the reference evaluator.

        After a mismatch it bisects the history to the first step and the first value at fault. `tolerance` is a
        relative L2 error, by default 1e-4. Without a `feed`, inputs of the typical sizes are made up.
        """
        self._program(self.graph, target, threads)  # a wrong target or a missing compiler is no step's fault
        compile_ = partial(self._program, target=target, threads=threads)
        return verify_steps(self.history.path, feed, self._sizes, compile_, target, tolerance)

    def example_inputs(self) -> dict[str, np.ndarray]:
        """Valid inputs of the typical sizes, good for timing."""
        return made_up_inputs(self.graph, self._sizes)

    def profile(
        self, feed: Feed | None = None, target: str = "cpu", *, threads: int | None = None, runs: int | None = None
    ) -> Profile:
        """Measure each kernel of the current version, on `feed` or on made-up inputs."""
        program = self._program(self.graph, target, threads)
        setting = Setting.of(self._sizes, self.machine.on_cores(threads) if threads else self.machine)
        measured = profile(program, self.example_inputs() if feed is None else feed, setting, runs)
        self.profiles[self.history.current.number, target] = measured
        self._notify()
        return measured

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write the views as one self-contained HTML file."""
        from workbench.widgets.display import write_report

        write_report(self, path)

    def __repr__(self) -> str:
        sizes = "".join(f", {name} = {value}" for name, value in self._sizes.items())
        nodes = counted(len(self.graph.nodes), "node")
        return f"<Workspace {self.name}: version {self.history.current.number}, {nodes}{sizes}>"

    def _ipython_display_(self) -> None:
        from workbench.widgets.display import show_workspace

        show_workspace(self)
