"""Each part of the workbench as HTML, from the state of a session."""

import json
from collections.abc import Callable, Collection
from functools import partial

from markupsafe import Markup

from workbench.backends.profile import Profile
from workbench.backends.targets import TARGETS
from workbench.errors import InputError
from workbench.transforms import Draft
from workbench.tuning.optimizing import MPI
from workbench.widgets import plots
from workbench.widgets.axes import Figure
from workbench.widgets.code import highlighted
from workbench.widgets.forms import offered_kinds
from workbench.widgets.graph import FoldedGraph
from workbench.widgets.history import history_rows
from workbench.widgets.inspector import inspect_member
from workbench.widgets.markup import render, sizes_text
from workbench.widgets.metrics import METRICS, SHADES
from workbench.widgets.session import Notice, Session
from workbench.workspace import Workspace

PLOT_TITLES = {
    "slowest": "Slowest",
    "timeline": "Timeline",
    "roofline": "Roofline",
    "accuracy": "Predicted against measured",
    "memory": "Memory",
    "comparison": "Versions and targets",
}
_MOST_SUGGESTIONS = 30
_SLIDER_STOPS = sorted({*(2**power for power in range(13)), *(3 * 2**power for power in range(11))})


def header(session: Session, *, live: bool = True) -> Markup:
    workspace = session.workspace
    return render(
        "header",
        session=session,
        history=workspace.history,
        cost=workspace.cost(),
        first=workspace.diff(0).before,  # on the same machine as the current version
        live=live,
    )


def notice(session: Session) -> Markup:
    return render("notice", notice=session.notice, dismissable=True)


def _slider_stops(workspace: Workspace, name: str) -> list[int]:
    """Round values that the model accepts, and the present one."""

    def accepted(value: int) -> bool:
        try:
            for graph in {workspace.history[0].graph, workspace.graph}:
                graph.check_sizes(workspace.sizes | {name: value})
        except InputError:
            return False
        return True

    return sorted({workspace.sizes[name], *filter(accepted, _SLIDER_STOPS)})


def sizes(session: Session) -> Markup:
    workspace = session.workspace
    symbolic = [symbol.name for symbol in workspace.graph.symbols if symbol.name in workspace.sizes]
    sliders = [(name, workspace.sizes[name], _slider_stops(workspace, name)) for name in symbolic]
    return render("sizes", sliders=sliders, session=session)


def folded_graph(session: Session) -> FoldedGraph:
    measured = session.measured
    metric = METRICS["predicted" if session.metric == "measured" and not measured else session.metric]
    return FoldedGraph(session.workspace.cost(), session.folding, metric, measured, session.selection)


def graph(session: Session, *, live: bool = True) -> Markup:
    return render(
        "graph",
        session=session,
        live=live,
        folded=folded_graph(session),
        metrics=METRICS,
        shades=SHADES,
        hits=len(session.hits()) if session.query else 0,
    )


def inspector(session: Session) -> Markup:
    if (member := session.selected) is None:
        return Markup('<p class="wb-empty">Click a box in the graph to inspect it.</p>')
    return inspect_member(session.workspace.cost(), member, session.measured_as_estimated, [session.detail])


def actions(session: Session) -> Markup:
    form, workspace = session.form, session.workspace
    return render(
        "actions",
        session=session,
        suggestions=session.suggestions()[:_MOST_SUGGESTIONS],
        kinds=offered_kinds(),
        fields=list(form.fields(Draft(workspace.graph, workspace.setting))) if form else [],
    )


def diff(session: Session) -> Markup:
    shown, history = session.diff, session.workspace.history
    changes = session.changes(shown)
    chosen = changes[min(int(session.change), len(changes) - 1)] if changes else None
    return render(
        "diff",
        session=session,
        diff=shown,
        history=history,
        compared=session.compared or ((history.current.parent or history.current).number, history.current.number),
        changes=changes,
        chosen=chosen,
        code=highlighted(chosen.code, "diff") if chosen and session.show_code else None,
    )


def history(session: Session, *, live: bool = True) -> Markup:
    script = highlighted(session.workspace.script(), "python")
    return render("history", session=session, rows=history_rows(session.workspace), script=script, live=live)


def _named_profiles(workspace: Workspace) -> dict[str, Profile]:
    """Sizes are named only if they tell the profiles apart."""
    profiles = sorted(workspace.profiles.items())
    mixed = len({profile.cost.setting.size_items for _, profile in profiles}) > 1
    return {
        f"version {number} on {target}" + (f"\n{sizes_text(profile.cost.sizes)}" if mixed else ""): profile
        for (number, target), profile in profiles
    }


def figures(session: Session) -> dict[str, Callable[[], Figure]]:
    """The plots that can be drawn now, by their keys in `PLOT_TITLES`."""
    workspace, profile = session.workspace, session.profile
    found: dict[str, Callable[[], Figure]] = {}
    if profile:
        found["slowest"] = partial(plots.slowest_kernels, profile)
        found["timeline"] = partial(plots.timeline, profile)
        found["roofline"] = partial(plots.roofline, profile)
        found["accuracy"] = partial(plots.predicted_against_measured, profile)
    else:
        found["roofline"] = partial(plots.predicted_roofline, workspace.cost())
    found["memory"] = partial(plots.memory_over_time, profile.cost if profile else workspace.cost(), session.measured)
    if workspace.profiles:
        found["comparison"] = partial(plots.comparison, _named_profiles(workspace))
    return found


def run(session: Session) -> Markup:
    available = figures(session)
    plot = session.plot if session.plot in available else "memory"
    return render(
        "run",
        session=session,
        targets=[*TARGETS, *{each.target for each in session.workspace.history} & {MPI}],
        titles=PLOT_TITLES,
        available=available,
        plot=plot,
        figure=json.dumps(available[plot]()),
    )


def tabs(session: Session) -> Markup:
    titles = {"graph": "Graph", "diff": "Preview" if session.preview else "Diff", "history": "History", "run": "Run"}
    return render("tabs", choice="tab", titles=titles, chosen=session.tab)


def side_tabs(session: Session) -> Markup:
    return render("tabs", choice="side", titles={"actions": "Actions", "inspector": "Inspector"}, chosen=session.side)


def snapshot(session: Session, parts: Collection[str], plot_svg: str = "") -> Markup:
    """What a saved notebook keeps of these parts. Only the page can draw a plot, so it gives the picture of that."""
    return render(
        "output",
        kind="snapshot",
        workspace=session.workspace,
        folded=folded_graph(session) if "graph" in parts else None,
        diff=(shown := session.diff),
        changes=session.changes(shown) if "diff" in parts else [],
        profile=session.profile if "run" in parts else None,
        plot_svg=plot_svg if "run" in parts else "",
    )


PANELS: dict[str, Callable[[Session], Markup]] = {
    panel.__name__: panel
    for panel in (notice, header, sizes, graph, diff, history, run, tabs, side_tabs, inspector, actions)
}


def panel_html(name: str, session: Session) -> Markup:
    """A part that cannot be drawn says why, and leaves the others working."""
    try:
        return PANELS[name](session)
    except Exception as error:
        return render("notice", notice=Notice.of(error), dismissable=False)
