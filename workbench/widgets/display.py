"""How the package's objects show themselves. It is the one module here that the rest of the package imports."""

import os
from collections.abc import Sequence
from typing import Any

from workbench.analysis.cost import Cost
from workbench.analysis.diff import Diff
from workbench.backends.profile import Profile
from workbench.files import replacing
from workbench.transforms.suggestions import Suggestion
from workbench.widgets import plots
from workbench.widgets.changes import changes_of
from workbench.widgets.markup import render
from workbench.widgets.ranks import distributed_figure as distributed_figure
from workbench.workspace import Workspace

profile_figure = plots.profile_figure


def _output(kind: str, **values: Any) -> str:
    """HTML that still reads well when Jupyter strips an untrusted notebook of its styles and inline SVG."""
    return str(render("output", kind=kind, **values))


def cost_html(cost: Cost) -> str:
    return _output("cost", cost=cost)


def diff_html(diff: Diff) -> str:
    return _output("diff", diff=diff, changes=changes_of(diff))


def suggestions_html(suggestions: Sequence[Suggestion]) -> str:
    return _output("suggestions", suggestions=suggestions)


def profile_html(profile: Profile) -> str:
    return _output("profile", profile=profile)


def view(workspace: Workspace, parts: Sequence[str] = ()) -> Any:
    """The widget, to show as it is or to place among other ipywidgets."""
    from workbench.widgets.live import views_of  # imports ipywidgets and IPython

    return views_of(workspace).widget(parts)


def show_workspace(workspace: Workspace) -> None:
    from IPython import get_ipython
    from IPython.display import display

    if not hasattr(get_ipython(), "kernel"):
        print(workspace)
        return
    from workbench.widgets.live import views_of

    # The first paint does not wait for the suggestions, which are drawn once it is on its way.
    display(views_of(workspace).widget((), without=["actions"]))


def write_report(workspace: Workspace, path: str | os.PathLike[str]) -> None:
    from workbench.widgets.report import report_html

    html = report_html(workspace)
    with replacing(path) as file:
        file.write(html.encode())
