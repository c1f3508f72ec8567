"""The widgets. Python draws each part as HTML; the page puts it in place and reports what is clicked."""

import threading
import weakref
from collections.abc import Collection, Sequence
from importlib.resources import files
from typing import Any

import anywidget
import traitlets
from IPython import get_ipython
from IPython.display import DisplayHandle, display

from workbench.errors import InputError, WorkbenchError
from workbench.ir.graph import close_match
from workbench.widgets.markup import asset, render
from workbench.widgets.panels import PANELS, panel_html, snapshot
from workbench.widgets.session import Session
from workbench.workspace import Workspace

PARTS = ("graph", "actions", "inspector", "diff", "history", "sizes", "run")
_MOST_RANKED_WHILE_DRAGGING = 1000  # nodes; past it, the suggestions wait until a slider is let go
_TABS_WITH_A_SIDE = ("graph", "diff")


def plotly_script() -> bytes:
    return files("plotly").joinpath("package_data", "plotly.min.js").read_bytes()


class Workbench(anywidget.AnyWidget):
    """The whole workbench or, with `parts`, only those. It has a trait for the HTML of each panel.

    ipywidgets keeps every open widget. So one that has left the page lets go of its workspace, and ends with it.
    """

    _esm = str(asset("morph.js", "viewport.js", "page.js", "widget.js"))
    _css = str(asset("picture.css", "content.css", "workbench.css"))
    frame = traitlets.Unicode().tag(sync=True)
    showing = traitlets.List(traitlets.Unicode()).tag(sync=True)

    def __init__(self, views: "Views", parts: Sequence[str]) -> None:
        super().__init__(frame=str(render("frame", parts=parts)), _view_count=0)
        self.add_traits(**{f"{name}_html": traitlets.Unicode().tag(sync=True) for name in PANELS})
        self.parts = parts
        self._views, self._held = weakref.ref(views), [views]
        weakref.finalize(views, self.close).atexit = False
        self._saved: DisplayHandle | None = None
        self._saved_html = self._plot_svg = ""
        self.on_msg(self._receive)

    @traitlets.observe("_view_count")
    def _hold_while_shown(self, change: Any) -> None:
        self._held = [views] if change.new and (views := self._views()) else []

    @property
    def views(self) -> "Views":
        if (views := self._views()) is None:
            raise WorkbenchError("the workspace of this widget is gone")
        return views

    @property
    def session(self) -> Session:
        return self.views.session

    def redraw(self, without: Collection[str] = ()) -> None:
        """Each panel that can be seen is sent as soon as it is drawn, and the slowest to draw come last."""
        with (session := self.session).lock:
            side = ["side_tabs", session.side] if session.tab in _TABS_WITH_A_SIDE else []
            visible = ["notice", *(self.parts or ["header", "sizes", "tabs", session.tab, *side])]
            for name in (name for name in PANELS if name in visible and name not in without):
                with self.hold_sync():
                    setattr(self, f"{name}_html", str(panel_html(name, session)))
                    if name in ("tabs", *self.parts):
                        self.showing = visible

    def _snapshot(self) -> str:
        with self.session.lock:
            return str(snapshot(self.session, self.parts or ["graph", self.session.tab], self._plot_svg))

    def _ipython_display_(self) -> None:
        """The widget, then a picture that it hides: a reopened notebook has the picture but not the widget."""
        bundle, metadata = self._repr_mimebundle_() or ({}, {})
        display(bundle, metadata=metadata, raw=True)
        self.redraw()
        self._saved_html = self._snapshot()
        self._saved = display({"text/html": self._saved_html}, raw=True, display_id=True)

    def _receive(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        if message["action"] == "plotly":
            # As a message it is no part of the widget's state, so a saved notebook does not hold it.
            self.send({"kind": "plotly"}, [plotly_script()])
            return
        try:
            if message["action"] == "plotted":
                self._plot_svg = message["svg"]
            else:
                self.views.click(message)
            if self._saved and (html := self._snapshot()) != self._saved_html:
                self._saved.update({"text/html": html}, raw=True)
                self._saved_html = html
        finally:
            self.send({"kind": "done"})

    def __repr__(self) -> str:
        return repr(views.session.workspace) if (views := self._views()) else "<a closed workbench>"


class Views:
    """The widgets of one workspace. While a cell or a click is changing it, they wait, and are then drawn once."""

    def __init__(self, workspace: Workspace) -> None:
        self.session = Session(workspace, self.redraw)
        self._widgets: dict[tuple[str, ...], Workbench] = {}
        self._stale = self._clicking = False
        workspace.observe(self._changed)

    def widget(self, parts: Sequence[str], without: Collection[str] = ()) -> Workbench:
        """Showing the same parts again shares one widget, so a cell that is run many times adds no work."""
        for part in parts:
            if part not in PARTS:
                raise InputError(f"there is no part {part!r} (there are {', '.join(PARTS)}){close_match(part, PARTS)}")
        if (key := tuple(dict.fromkeys(parts))) not in self._widgets or self._widgets[key].comm is None:
            self._widgets[key] = Workbench(self, key)
        with self.session.lock:
            self.session.follow()
            self._widgets[key].redraw(without)
        return self._widgets[key]

    def click(self, message: dict[str, Any]) -> None:
        with self.session.lock:
            is_dragging = message.pop("dragging", False)
            self._clicking = True
            try:
                self.session.do(**message)
            finally:
                self._clicking = False
            is_large = len(self.session.workspace.graph.nodes) > _MOST_RANKED_WHILE_DRAGGING
            self.redraw(without=["actions"] if is_dragging and is_large else [])

    def redraw(self, without: Collection[str] = ()) -> None:
        with self.session.lock:
            self.session.follow()
            for widget in self._widgets.values():
                if widget.comm:
                    widget.redraw(without)

    def _changed(self) -> None:
        with self.session.lock:
            if self._clicking or self._stale:
                return
            if _cell_is_running():
                self._stale = True
                get_ipython().events.register("post_run_cell", self._after_cell)
            else:
                self.redraw()

    def _after_cell(self, _result: object) -> None:
        get_ipython().events.unregister("post_run_cell", self._after_cell)
        self._stale = False
        self.redraw()


# A workspace keeps its own alive, as an observer.
_VIEWS: weakref.WeakValueDictionary[int, Views] = weakref.WeakValueDictionary()


def views_of(workspace: Workspace) -> Views:
    return _VIEWS.get(id(workspace)) or _VIEWS.setdefault(id(workspace), Views(workspace))


def _cell_is_running() -> bool:
    shell = get_ipython()
    in_cell = shell is not None and shell.displayhook.exec_result is not None
    return in_cell and threading.current_thread() is threading.main_thread()
