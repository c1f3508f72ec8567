"""The views as one HTML file that needs no kernel and no network."""

import json

from markupsafe import Markup

from workbench.widgets import panels
from workbench.widgets.changes import changes_of
from workbench.widgets.code import highlighted
from workbench.widgets.graph import Folding
from workbench.widgets.inspector import DETAILS, inspect_member
from workbench.widgets.live import plotly_script
from workbench.widgets.markup import render
from workbench.widgets.session import Session
from workbench.workspace import Workspace

_MOST_BOXES, _MOST_CHANGES, _MOST_SUGGESTIONS = 80, 8, 10


def report_html(workspace: Workspace) -> str:
    session = Session(workspace)
    session.folding, session.metric = Folding(_MOST_BOXES), "measured"
    folded = panels.folded_graph(session)
    cost, measured = workspace.cost(), session.measured_as_estimated
    diff = workspace.diff(0, workspace.history.current)
    changes = changes_of(diff)
    return render(
        "report",
        session=session,
        header=panels.header(session, live=False),
        graph=panels.graph(session, live=False),
        inspectors=[(box.key, inspect_member(cost, m, measured, list(DETAILS))) for box, m in folded.members.items()],
        box_keys={name: box.key for name, box in folded.box_of.items()},
        diff=diff,
        changes=[(change, highlighted(change.code, "diff")) for change in changes[:_MOST_CHANGES]],
        more_changes=changes[_MOST_CHANGES:],
        suggestions=workspace.suggest(_MOST_SUGGESTIONS),
        history=panels.history(session, live=False),
        figures={panels.PLOT_TITLES[key]: json.dumps(figure()) for key, figure in panels.figures(session).items()},
        plotly=Markup(plotly_script().decode()),
    )
