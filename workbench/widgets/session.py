"""What the views of one workspace share, and all that a click can do."""

import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from workbench.analysis.diff import Diff
from workbench.analysis.layers import Layer, nodes_of
from workbench.backends.profile import Profile
from workbench.errors import InputError, WorkbenchError
from workbench.ir import Node
from workbench.transforms import Draft
from workbench.transforms.base import KINDS
from workbench.transforms.suggestions import Suggestion
from workbench.tuning.machines import hardware_of, kind_of
from workbench.widgets.changes import changes_of
from workbench.widgets.forms import Form
from workbench.widgets.graph import Folding, Key, find
from workbench.widgets.jobs import Job
from workbench.workspace import Workspace

_ACTIONS: dict[str, Callable[..., None]] = {}
_CHOICES = ("tab", "side", "metric", "plot", "target", "change", "show_code", "detail")


def action[Method: Callable[..., None]](method: Method) -> Method:
    """Marks a method that the page may call."""
    _ACTIONS[method.__name__] = method
    return method


@dataclass(frozen=True)
class Notice:
    """An error as the page shows it. One that no user could have caused comes with its traceback."""

    text: str
    trace: str = ""

    @classmethod
    def of(cls, error: Exception) -> "Notice":
        if isinstance(error, WorkbenchError):
            return cls(str(error))
        return cls(f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))


class Session:
    """The selection, the folding, the step being previewed and so on. `redraw` is called when any of it may be new.

    >>> import workbench as wb
    >>> session = Session(ws := wb.example("encoder", machine="avx512-2core"))
    >>> session.do("pick", rank=0, title=ws.suggest()[0].title)
    >>> session.do("apply")
    >>> ws.history.current.number, session.tab
    (1, 'diff')
    """

    def __init__(self, workspace: Workspace, redraw: Callable[[], None] = lambda: None) -> None:
        self.workspace, self.redraw = workspace, redraw
        self.lock = threading.RLock()  # clicks, cells and jobs each have their own thread
        self.tab, self.side, self.metric, self.plot = "graph", "actions", "predicted", "slowest"
        self.target = kind_of(workspace.machine)
        self.change, self.show_code, self.detail = 0, False, "definition"
        self.folding = Folding()
        self.selection: Key | None = None
        self.query, self.hit = "", 0
        self.form: Form | None = None
        self.preview: Diff | None = None
        self.refusal: Notice | None = None
        self.notice: Notice | None = None
        self.compared: tuple[int, int] | None = None  # None stands for the last step
        self.job: Job | None = None
        self.changes = lru_cache(4)(changes_of)
        self._seen = workspace.history.current, workspace.sizes

    def do(self, action: str, **arguments: Any) -> None:
        with self.lock:
            self.notice = None
            try:
                self.follow()
                _ACTIONS[action](self, **arguments)
            except Exception as error:
                self.notice = Notice.of(error)
            self.follow()

    def follow(self) -> None:
        """Catch up with the workspace, whatever changed it."""
        (version, sizes), workspace = self._seen, self.workspace
        self._seen = workspace.history.current, workspace.sizes
        if (current := workspace.history.current) is not version:
            self.discard()
            if current.hardware and hardware_of(self.target) not in (None, current.hardware):
                self.target = current.hardware
            self.compared = (version.number, current.number) if version in current.path else None
            if self.selection and self.selection[0] == "node" and not self.selected:
                became = workspace.diff(version, current).became
                heirs = (("node", name) for name, sources in became.items() if self.selection[1] in sources)
                self.selection = next(heirs, None)
        elif workspace.sizes != sizes and self.form:
            self._try_form(self.form)

    @property
    def selected(self) -> Layer | Node | None:
        return find(self.workspace.graph, self.selection)

    @property
    def selected_nodes(self) -> Sequence[Node]:
        return nodes_of(member) if (member := self.selected) else ()

    @property
    def profile(self) -> Profile | None:
        """Of the current version: on the chosen target if there is one, else on any."""
        number, profiles = self.workspace.history.current.number, self.workspace.profiles
        others = (profile for (version, _), profile in list(profiles.items()) if version == number)
        return profiles.get((number, self.target)) or next(others, None)

    @property
    def measured(self) -> Mapping[str, float]:
        return {each.name: each.seconds for each in profile.kernels} if (profile := self.profile) else {}

    @property
    def other_sizes(self) -> Mapping[str, int]:
        """The sizes of the profile that are not those of the estimates."""
        sizes, measured_at = self.workspace.sizes, profile.cost.sizes if (profile := self.profile) else {}
        return {name: size for name, size in measured_at.items() if sizes.get(name, size) != size}

    @property
    def measured_as_estimated(self) -> Mapping[str, float]:
        """The times that can be set beside the estimates."""
        return {} if self.other_sizes else self.measured

    @property
    def diff(self) -> Diff:
        return self.preview or self.workspace.diff(*self.compared or ())

    @property
    def is_busy(self) -> bool:
        return self.job is not None and self.job.running

    def suggestions(self) -> list[tuple[int, Suggestion]]:
        """Those for the selection, or all, each with its rank among all."""
        names = {node.name for node in self.selected_nodes}
        ranked = enumerate(self.workspace.suggest(None))
        return [(rank, each) for rank, each in ranked if not names or names & each.nodes]

    def hits(self) -> list[Node]:
        """The nodes whose label, name, values or origins hold the query."""
        query = self.query.casefold()

        def texts(node: Node) -> list[str]:
            origins = [text for origin in node.origins for text in (origin.name, origin.op)]
            return [node.name, node.label, *node.inputs, *node.outputs, *origins]

        found = [
            node for node in self.workspace.graph.nodes.values() if any(query in t.casefold() for t in texts(node))
        ]
        return sorted(found, key=lambda node: query not in f"{node.name} {node.label}".casefold()) if query else []

    def _editable(self) -> Workspace:
        if self.job and self.job.running:
            raise WorkbenchError(f"Wait for the {self.job.kind} job to finish.")
        return self.workspace

    def _try_form(self, form: Form) -> None:
        self.form, self.preview, self.refusal, self.change = form, None, None, 0
        try:
            self.preview = self.workspace.preview(form.transform())
        except Exception as error:
            self.refusal = Notice.of(error)

    def _preview(self, form: Form) -> None:
        self._try_form(form)
        if self.preview:
            self.tab = "diff"

    @action
    def choose(self, **choices: Any) -> None:
        """Turn to a tab, a colour, a plot or the like."""
        for name in _CHOICES:
            setattr(self, name, choices.get(name, getattr(self, name)))

    @action
    def dismiss(self) -> None:
        self.notice = None

    @action
    def select(self, key: Sequence[str] | None) -> None:
        self.selection = tuple(key) if key else None
        self.side = "inspector" if key else "actions"

    @action
    def reveal(self, name: str) -> None:
        self.folding.reveal(self.workspace.graph, self.workspace.graph[name].name)
        self.select(("node", name))
        self.tab = "graph"

    @action
    def fold(self, key: Sequence[str], opened: bool) -> None:
        self.folding.opened[tuple(key)] = opened

    @action
    def refold(self) -> None:
        self.folding = Folding()

    @action
    def turn(self, key: Sequence[str], to: int) -> None:
        """Show another of a layer's repeats."""
        self.folding.shown[tuple(key)] = to

    @action
    def search(self, query: str) -> None:
        """The same query again goes on to the next hit."""
        self.hit, self.query = self.hit + 1 if query.strip() == self.query else 0, query.strip()
        if hits := self.hits():
            self.hit %= len(hits)
            self.reveal(hits[self.hit].name)

    @action
    def pick(self, rank: int, title: str) -> None:
        """Preview a suggestion. Its title guards against a page that is a step behind."""
        found = self.workspace.suggest(None)[rank : rank + 1]
        if not found or found[0].title != title:
            raise WorkbenchError("That suggestion was for another version or other sizes.")
        self._preview(Form.suggested(found[0].transform, self.workspace.graph, self.selected_nodes))

    @action
    def begin(self, kind: str) -> None:
        """Open the form of any kind of transformation."""
        graph = self.workspace.graph
        nodes = self.selected_nodes or list(graph.nodes.values())
        self._preview(Form.begun(KINDS[kind], Draft(graph, self.workspace.setting), nodes))

    @action
    def edit(self, **fields: str) -> None:
        """The form's own controls are named so that no field of a dataclass can be."""
        if self.form:
            old = self.form.texts
            texts = {name: fields.get(f"other-{name}") or fields.get(name, text) for name, text in old.items()}
            self._preview(replace(self.form, texts=texts, scope=fields.get("the-scope", self.form.scope)))

    @action
    def discard(self) -> None:
        self.form = self.preview = self.refusal = None
        self.change = 0

    @action
    def apply(self) -> None:
        if self.form is None:
            raise WorkbenchError("No step is being previewed.")
        step = self.form.transform()
        self._editable().apply(step)
        self.tab = "diff"

    @action
    def optimize(self) -> None:
        before = self.workspace.history.current
        self._editable().optimize(self.target)
        if self.workspace.history.current is before:
            raise WorkbenchError(f"The recipe for {self.target} finds nothing more to do.")
        self.follow()
        self.compare(before.number, self.workspace.history.current.number)  # even if the recipe began a branch

    @action
    def undo(self) -> None:
        self._editable().undo()

    @action
    def redo(self) -> None:
        self._editable().redo()

    @action
    def checkout(self, version: int) -> None:
        self._editable().checkout(version)

    @action
    def compare(self, before: int | str, after: int | str) -> None:
        self.discard()
        history = self.workspace.history
        self.compared, self.tab = (history[int(before)].number, history[int(after)].number), "diff"

    @action
    def resize(self, name: str, value: str) -> None:
        try:
            size = int(value)
        except ValueError:
            raise InputError(f"the size {name} must be a whole number, not {value!r}") from None
        self._editable().sizes = {name: size}

    @action
    def start(self, job: str) -> None:
        def failed(error: Exception) -> None:
            self.notice = Notice.of(error)

        self.job = Job(self._editable(), job, self.target, self.redraw, failed)
        self.job.thread.start()
