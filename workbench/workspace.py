"""The workspace: a graph, its history, and everything that can be done with them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any, Self

from workbench.analysis.choices import DROPS
from workbench.analysis.cost import Cost
from workbench.analysis.diff import Diff
from workbench.analysis.machine import Machine, Setting
from workbench.analysis.sizes import typical_sizes
from workbench.backends.calling import Signature
from workbench.backends.gpu import emitter
from workbench.backends.profile import Comparison, Profile, profile
from workbench.backends.program import Arrays, Feed, Program, made_up_inputs
from workbench.backends.targets import TARGETS
from workbench.errors import InputError, WorkbenchError
from workbench.files import PathLike
from workbench.history import History, Version, VersionKey
from workbench.ir import Graph, Node, Sizes, verify
from workbench.ir.graph import close_match
from workbench.saving import archive
from workbench.saving.exporting import Export, export
from workbench.saving.recipes import Recipe, Replay, replay
from workbench.saving.script import Script, script
from workbench.transforms import EveryRepeat, Transform
from workbench.transforms.base import KINDS
from workbench.transforms.gradients import differentiate
from workbench.transforms.recipe import Passes, passes
from workbench.transforms.suggestions import Suggestion, Suggestions, suggest
from workbench.tuning.cutout import cut_out, select_nodes
from workbench.tuning.machines import Machines, hardware_of, kind_of
from workbench.tuning.optimizing import MPI, Goal, Skip, Step, allowed_error
from workbench.tuning.schedules import tune_schedules
from workbench.tuning.verification import Verification, verify_steps
from workbench.units import counted

_REMEMBERED = 32

type Arguments = Feed | tuple[Any, ...]  # a tuple holds the arguments of a traced function


def _as_transform(step: Transform | Suggestion) -> Transform:
    transform = step.transform if isinstance(step, Suggestion) else step
    if not isinstance(transform, Transform):
        hint = f"; Everywhere({step.__name__}) applies it wherever it helps" if isinstance(step, type) else ""
        raise InputError(f"expected a transformation or a suggestion, not {step!r}{hint}")
    return transform


def _backend(target: str, options: Mapping[str, Any]) -> Callable[[Graph, Setting, int | None], Program]:
    if target == MPI:
        from workbench.distributed import MpiProgram

        return partial(MpiProgram, **options)
    if target not in TARGETS:
        known = [*TARGETS, MPI]
        raise InputError(f"there is no target {target!r} (there are {', '.join(known)}){close_match(target, known)}")
    if options:
        raise InputError(f"the target {target!r} has no option {next(iter(options))!r}")
    return TARGETS[target]


class Workspace:
    """A graph under transformation. `sizes` are typical values for estimates and schedules; the graph stays symbolic.

    A version is given by its number, its name, or as `ws.history` holds it. A call that fails changes nothing.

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
        self.inputs: Arrays | None = None  # real ones, as a cutout has, for the calls that are given no feed
        self.profiles: dict[tuple[int, str], Profile] = {}  # the latest for each version number and target
        self._sizes = typical_sizes(graph, sizes or {})
        self._machines = Machines(machine)
        self._observers: list[Callable[[], None]] = []
        self._cost = lru_cache(_REMEMBERED)(Cost)
        # A class that a later cell defines changes the suggestions, so the classes are part of the key.
        self._suggest: Callable[..., list[Suggestion]] = lru_cache(_REMEMBERED)(
            lambda graph, setting, most, kinds: suggest(graph, setting, most)
        )
        self._compiled: tuple[object, Program] | None = None

    # What is being looked at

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
        self._sizes = typical_sizes(self.history[0].graph, sizes, self._sizes)
        self._notify()

    @property
    def machine(self) -> Machine:
        """That of the current version's estimates: the one that was asked for or saved, or else this one."""
        return self._machines.for_hardware(self.history.current.hardware)

    def _setting_for(self, hardware: str | None, threads: int | None = None) -> Setting:
        machine = self._machines.for_hardware(hardware)
        return Setting.of(self._sizes, machine.on_cores(threads) if threads else machine)

    @property
    def setting(self) -> Setting:
        return self._setting_for(self.history.current.hardware)

    def observe(self, callback: Callable[[], None]) -> None:
        """Call `callback` after each change of version, names or sizes, and each new profile."""
        self._observers.append(callback)

    def _notify(self) -> None:
        for callback in self._observers:
            callback()

    def _version(self, version: VersionKey | None) -> Version:
        return self.history.current if version is None else self.history[version]

    # Estimates

    def cost(self, version: VersionKey | None = None) -> Cost:
        """Bytes, flops, peak memory and predicted time of the current version, or of another."""
        chosen = self._version(version)
        return self._cost(chosen.graph, self._setting_for(chosen.hardware))

    def diff(self, before: VersionKey | None = None, after: VersionKey | None = None) -> Diff:
        """Between two versions; by default, what the last step did."""
        new = self._version(after)
        old = (new.parent or new) if before is None else self.history[before]
        title = new.title if old is new.parent else f"Version {old.number} to {new.number}"
        return Diff(self._cost(old.graph, self.cost(new).setting), self.cost(new), title)

    def suggest(self, most: int | None = 10) -> Suggestions:
        """The steps that are predicted to save the most time, best first."""
        return Suggestions(self._suggest(self.graph, self.setting, most, tuple(KINDS.values())))

    # Steps

    def _attempt(self, step: Transform | Suggestion, repeats: bool) -> Step:
        transform = _as_transform(step)
        return Step.taken(EveryRepeat(transform) if repeats else transform, self.graph, self.setting)

    def _commit(self, base: Version, steps: list[Step], title: str) -> Diff:
        """Add steps to the history. The costs come first, so that a step which has none changes nothing."""
        setting = self._setting_for(next((hardware_of(step.target) for step in steps if step.target), base.hardware))
        after = self._cost(steps[-1].graph if steps else base.graph, setting)
        diff = Diff(self._cost(self.graph, setting), after, title)
        self.history.move_to(base)
        for step in steps:
            self.history.add(step, self._sizes)
        self._notify()
        return diff

    def preview(self, step: Transform | Suggestion, *, repeats: bool = False) -> Diff:
        """What a step would do. Nothing changes."""
        made = self._attempt(step, repeats)
        return Diff(self.cost(), self._cost(made.graph, self.setting), made.title)

    def apply(self, step: Transform | Suggestion, *, repeats: bool = False) -> Diff:
        """Make a new version. With `repeats`, the step is taken at every repeat of its layer."""
        made = self._attempt(step, repeats)
        return self._commit(self.history.current, [made], made.title)

    def passes(self, target: str = "cpu") -> Passes:
        """What `optimize` tries, in order."""
        return passes(target)

    def optimize(
        self,
        target: str = "cpu",
        *,
        skip: Skip = (),
        tolerance: float | None = None,
        inputs: Arguments | list[Arguments] | None = None,
        ranks: int | None = None,
        cluster: Any = None,
    ) -> Diff:
        """Apply the automatic recipe, less the passes in `skip`, as ordinary steps in the history.

        With a `tolerance`, it lowers precision as far as that relative error allows on `inputs`: a feed, or a list
        of them. For `"mpi"`, it distributes the graph over `ranks` processes on `cluster`. After an `optimize` for
        another target, or with a tolerance, it branches from the last version that suits this one.
        """
        given = self.inputs if inputs is None and tolerance is not None else inputs
        feeds = [] if given is None else list(map(self._feed, given if isinstance(given, list) else [given]))
        goal = Goal(target, skip, tolerance, feeds, ranks, cluster)
        base = self.history.suiting(goal.local_target)
        steps = goal.steps(base.graph, self._setting_for(hardware_of(target)))
        branch = "" if base is self.history.current else f", from version {base.number}"
        mix = "".join(f"; {step.title}" for step in steps if allowed_error([step.transform]))
        dropped = "".join(DROPS + names for step in steps if (names := step.title.partition(DROPS)[2]))
        return self._commit(base, steps, f"Optimize for {target}{branch}{mix}{dropped}")

    def recipe(self, version: VersionKey | None = None) -> Recipe:
        """The steps from the first version to the current one (or to another), for `replay` on another model."""
        return Recipe(each.transform for each in self._version(version).path if each.transform)

    def replay(self, steps: Iterable[Transform | Suggestion]) -> Replay:
        """Take those of the steps that apply to this model, and report the others with their reasons."""
        if not isinstance(steps, Iterable):
            raise InputError(f"expected a list of steps, such as another workspace's recipe(), not {steps!r}")
        taken, skipped = replay(list(map(_as_transform, steps)), self.graph, self.setting)
        diff = self._commit(self.history.current, taken, "Replay")
        return Replay(tuple(step.transform for step in taken), tuple(skipped), diff)

    # The history

    def checkout(self, version: VersionKey) -> Diff:
        """Make another version the current one."""
        chosen = self.history[version]
        return self._commit(chosen, [], self.diff(self.history.current, chosen).title)

    def undo(self) -> Diff:
        if (parent := self.history.current.parent) is None:
            raise WorkbenchError("there is nothing to undo: this is the first version")
        return self.checkout(parent)

    def redo(self) -> Diff:
        if (child := self.history.redoable) is None:
            raise WorkbenchError("there is nothing to redo: no version was made from this one")
        return self.checkout(child)

    def name_version(self, name: str, version: VersionKey | None = None) -> None:
        """Name the current version, or another. A name that is in use moves."""
        self.history.name(name, self._version(version))
        self._notify()

    # Running

    def _program(self, graph: Graph, target: str, threads: int | None, **options: Any) -> Program:
        setting = self._setting_for(hardware_of(target))
        key, compiled = (graph, target, threads, setting, options), self._compiled
        if compiled is None or compiled[0] != key:
            compiled = self._compiled = key, _backend(target, options)(graph, setting, threads)
        return compiled[1]

    def compile(self, target: str = "cpu", *, threads: int | None = None, **options: Any) -> Program:
        """Exactly the current version, for all values of the symbolic sizes. By default it uses every core.

        `options` are those of the target `"mpi"`, such as its `launcher`.
        """
        program = self._program(self.graph, target, threads, **options)
        return self.signature.wrap(program) if self.signature else program

    def source(self, target: str = "cpu") -> str:
        """The code of the current version. For `"gpu"` nothing is compiled, so it needs no GPU."""
        if target == "gpu":
            return emitter.source(self.graph.with_subgraphs(), self._setting_for(target))
        return self.compile(target).source

    def _feed(self, given: Arguments) -> Feed:
        if isinstance(given, tuple) and self.signature:
            return self.signature.feed(self.history[0].graph, *given)
        if not isinstance(given, Mapping):
            names = ", ".join(name for name in self.graph.inputs if name not in self.graph.defaults)
            raise InputError(f"expected a mapping from input names ({names}) to arrays, not {type(given).__name__}")
        return given

    def _feed_or_example(self, given: Arguments | None, graph: Graph) -> Feed:
        return self._example_inputs(graph) if given is None else self._feed(given)

    def _example_inputs(self, graph: Graph) -> Arrays:
        if self.inputs is None:
            return made_up_inputs(graph, self._sizes)
        return {name: deepcopy(array) for name, array in self.inputs.items() if name in graph.inputs}

    def example_inputs(self) -> Arrays:
        """The real `inputs`, if there are any; or else valid ones of the typical sizes, good for timing."""
        return self._example_inputs(self.graph)

    def verify(
        self,
        feed: Arguments | None = None,
        target: str = "cpu",
        *,
        tolerance: float | None = None,
        threads: int | None = None,
    ) -> Verification:
        """Compare the current version, compiled for `target`, with the first on the reference evaluator.

        After a mismatch it bisects the history to the first step and the first value at fault. `tolerance` is a
        relative L2 error, by default 1e-4 or the one given to `optimize`. Without a `feed`, inputs are made up.
        """
        path, compile_ = self.history.path, partial(self._program, target=target, threads=threads)
        compile_(path[-1].graph)  # a wrong target or a missing compiler is no step's fault
        feed = self.inputs if feed is None else self._feed(feed)
        tolerance = allowed_error(self.recipe(path[-1])) if tolerance is None else tolerance
        return verify_steps(path, feed, self._sizes, compile_, target, tolerance)

    def _measure(
        self, versions: list[Version], feed: Arguments | None, target: str, threads: int | None, runs: int | None
    ) -> list[Profile]:
        programs = [self._program(version.graph, target, threads) for version in versions]
        feed = self._feed_or_example(feed, versions[-1].graph)
        measured = profile(programs, feed, self._setting_for(hardware_of(target), threads), runs)
        self.profiles |= {(version.number, target): each for version, each in zip(versions, measured, strict=True)}
        self._notify()
        return measured

    def profile(
        self, feed: Arguments | None = None, target: str = "cpu", *, threads: int | None = None, runs: int | None = None
    ) -> Profile:
        """Measure each kernel of the current version, on `feed` or on made-up inputs."""
        return self._measure([self.history.current], feed, target, threads, runs)[0]

    def compare(
        self,
        *versions: VersionKey,
        feed: Arguments | None = None,
        target: str = "cpu",
        threads: int | None = None,
        runs: int | None = None,
    ) -> Comparison:
        """Profile versions in turns, against the first one given. One version alone is compared with the current."""
        keys = versions if len(versions) > 1 else (*(versions or [0]), self.history.current)
        chosen = list(dict.fromkeys(self.history[key] for key in keys))
        titles = (f"{each.number}: {', '.join(self.history.names_of(each)) or each.title}" for each in chosen)
        return Comparison(zip(titles, self._measure(chosen, feed, target, threads, runs), strict=True))

    def tune(self, feed: Arguments | None = None, *, seconds: float = 30, threads: int | None = None) -> Diff:
        """Search for faster schedules by measuring, for about this long. What it finds is cached, and is a new step."""
        base, steps, target = self.history.current, list[Step](), kind_of(self.machine)
        self._program(base.graph, target, threads)  # refuses a wrong number of threads
        setting, feed = self._setting_for(hardware_of(target), threads), self._feed_or_example(feed, base.graph)
        for found in tune_schedules(base.graph, setting, feed, seconds, lambda g: TARGETS[target](g, setting, threads)):
            steps.append(Step.taken(found, steps[-1].graph if steps else base.graph, self.setting, target))
        return self._commit(base, steps, "Tune")

    def cutout(
        self, nodes: str | Node | Iterable[str | Node], feed: Arguments | None = None, target: str = "cpu"
    ) -> Self:
        """A workspace of just these nodes, or layers. Its `inputs` are the values that reach them from `feed`."""
        chosen = select_nodes(graph := self.graph, nodes)
        feed = self._feed_or_example(feed, graph)
        part, inputs, sizes = cut_out(graph, chosen, feed, partial(self._program, target=target, threads=None))
        cutout = type(self)(part, f"{self.name} cutout", sizes=sizes, machine=self._machines.asked)
        cutout.inputs = inputs
        return cutout

    # Training

    def gradient(self, of: str | Sequence[str] | None = None, wrt: str | Sequence[str] | None = None) -> "Workspace":
        """A new workspace that computes `of` and, as `NAME_grad`, its gradient for each input or weight in `wrt`.

        An output that is not a scalar takes a cotangent, the input `NAME_grad`. By default `of` is every
        floating-point output, and `wrt` every floating-point input and parameter.
        """
        graph = differentiate(self.graph, of, wrt, self.history[0].graph, self.recipe())
        sizes = {symbol.name: self._sizes[symbol.name] for symbol in graph.symbols if symbol.name in self._sizes}
        return Workspace(graph, f"gradient of {self.name}", sizes=sizes, machine=self._machines.asked)

    def to_torch(self, weights: Sequence[str] | None = None, *, threads: int | None = None) -> Any:
        """A `torch.nn.Module` that runs the compiled forward and backward passes under autograd.

        `weights` names those that become its parameters; by default, all that can be trained.
        """
        from workbench.pytorch import to_torch  # torch is optional, and slow to import

        return to_torch(self, weights, threads=threads)

    # Saved work

    def script(self, version: VersionKey | None = None) -> Script:
        """The steps from the first version to the current one (or to another), as Python that acts on `ws`."""
        return script(self._version(version).path[1:], self._sizes, self.history.names)

    def save(self, path: PathLike) -> None:
        """Write the whole history, with the weights, the sizes and the machine, as one file."""
        saved = archive.Saved(self.name, self.history, self.sizes, self.machine, self.signature, self.inputs)
        archive.write(path, saved)

    @classmethod
    def open(cls, path: PathLike, *, sizes: Sizes | None = None, machine: str | Machine | None = None) -> Self:
        """Reopen saved work, with the sizes and the machine that it records; `machine="host"` takes this one."""
        saved = archive.read(path)
        workspace = cls(saved.history[0].graph, saved.name, machine=machine or saved.machine, signature=saved.signature)
        workspace.history, workspace.inputs = saved.history, saved.inputs
        workspace._sizes = typical_sizes(saved.history[0].graph, sizes or {}, saved.sizes)
        return workspace

    def export(self, path: PathLike, *, external_data: bool = False) -> Export:
        """Write the current version as ONNX: its operators with their algebraic rewrites, and its symbolic sizes.

        The result says what ONNX cannot hold. Past 2 GB, or with `external_data`, the weights go in `path.data`.
        """
        return export(self.history.current, self.name, self.setting, path, external_data)

    # Display

    def report(self, path: PathLike) -> None:
        """Write the views as one self-contained HTML file."""
        from workbench.widgets.display import write_report

        write_report(self, path)

    def view(self, *parts: str) -> Any:
        """The live workbench, or some of its parts: graph, actions, inspector, diff, history, sizes, run."""
        from workbench.widgets.display import view

        return view(self, parts)

    def __repr__(self) -> str:
        sizes = "".join(f", {symbol} = {self._sizes[symbol.name]}" for symbol in self.graph.input_symbols)
        nodes = counted(len(self.graph.nodes), "node")
        return f"<Workspace {self.name}: version {self.history.current.number}, {nodes}{sizes}>"

    def _ipython_display_(self) -> None:
        from workbench.widgets.display import show_workspace

        show_workspace(self)
