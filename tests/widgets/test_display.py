import base64
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import nbformat
import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from nbclient import NotebookClient
from pages import ODD_NAME, Page, oddly_named_model

import workbench as wb
from support import MACHINE, build, onnx_model
from workbench.ops import primitive
from workbench.widgets import panels
from workbench.widgets.graph import Folding
from workbench.widgets.live import PARTS
from workbench.widgets.session import Session

CASES = Path(__file__).parent.parent / "cases"


def every_view(ws):
    """All panels, with each node selected in turn, and all cell outputs, before and after optimising."""
    session = Session(ws)
    for _ in range(2):
        session.folding, session.show_code = Folding(budget=100), True
        for name in ws.graph.nodes:
            session.do("reveal", name=name)
            assert session.notice is None
            session.do("fold", key=session.selection, opened=True)
            yield panels.inspector(session)
        for suggestion in ws.suggest(1):
            session.do("pick", rank=0, title=suggestion.title)
        yield from (panel(session) for panel in panels.PANELS.values())
        yield panels.snapshot(session, PARTS)
        yield from (each._repr_html_() for each in (ws.cost(), ws.suggest(), ws.diff(0), *ws.profiles.values()))
        session.do("optimize")


def test_names_from_a_model_are_always_text(tmp_path):
    ws = wb.load(oddly_named_model(), machine=MACHINE)
    ws.name = ODD_NAME
    ws.name_version(ODD_NAME)
    ws.profile(target="reference", runs=1)
    pages = list(map(Page, every_view(ws)))
    ws.profile(target="reference", runs=1)
    ws.report(tmp_path / "report.html")
    pages.append(Page((tmp_path / "report.html").read_text()))
    assert sum("<injected onload=" in page.text for page in pages) > 10
    for page in pages:
        assert not any(tag == "injected" or "onload" in attributes for tag, attributes in page.elements)
        for source in page.attributes("src"):
            image = ElementTree.fromstring(base64.b64decode(source.partition(",")[2]))
            assert not any("injected" in element.tag for element in image.iter())
    traces = [trace for figure in pages[-1].attributes("data-figure") for trace in json.loads(figure)["data"]]
    notes = "".join(note for trace in traces for note in trace.get("hovertext", ()))
    assert "&lt;injected" in notes
    assert "<injected" not in notes
    assert "$" not in notes


@pytest.mark.parametrize("case", ["subgraph_captures_outer_values", "zero_size_tensors", "initializer_is_also_input"])
def test_unusual_models_can_be_shown(case):
    ws = wb.load(CASES / case / "model.onnx", machine=MACHINE)
    texts = [Page(html).text for html in every_view(ws)]
    assert not any("Traceback" in text for text in texts)
    assert all(any(node.label in text for text in texts) for node in ws.graph.nodes.values())


@pytest.mark.parametrize(
    "text",
    [
        "g (float[n] x) => (int64[1, m] y) { found = NonZero(x) y = Neg(found) }",
        "g (float[3] x) => (float[3] x) {}",
    ],
)
def test_computed_extents_and_empty_graphs_can_be_shown_and_reported(text, tmp_path):
    ws = wb.load(onnx_model(text), machine=MACHINE)
    ws.profile(target="reference", runs=1)
    assert any("input x: f32[" in Page(html).text for html in list(every_view(ws)))
    ws.report(tmp_path / "report.html")


def test_a_traced_function_shows_its_source_lines_and_runs_from_the_buttons():
    def smooth(field):
        field[1:-1] = np.tanh(field[:-2] + field[2:]) / 2

    ws = wb.trace(smooth, np.ones(32), machine=MACHINE)
    assert any("test_display.py:" in Page(html).text for html in list(every_view(ws)))
    session = Session(ws)
    for job in ("verify", "profile"):
        session.do("start", job=job)
        session.job.thread.join()
        assert session.job.outcome.ok


def test_a_gradient_can_be_shown():
    ws = build(lambda x, w: primitive("tanh", x @ w).mean([0, 1]), x=["n", 8], w=[8, 4]).gradient(of="y", wrt=["w"])
    assert any("w_grad" in Page(html).text for html in list(every_view(ws)))


def test_the_profile_is_a_table_and_a_figure(ws):
    ws.optimize()
    profile = ws.profile(target="reference", runs=2)
    assert profile.by_code[0].name in Page(profile._repr_html_()).attributes("title")
    measured, bound, *roofline = profile.figure().data
    assert list(measured.x) == [each.seconds for each in profile.by_code[:9]]
    assert list(bound.x) == [each.bound_seconds for each in profile.by_code[:9]]
    assert max(roofline[0].y) == ws.machine.flops_per_second
    timeline = panels.figures(Session(ws))["timeline"]()["data"]
    assert sorted(name for trace in timeline for name in trace["customdata"]) == sorted(ws.graph.nodes)


def test_a_report_that_cannot_be_written_says_why(ws, tmp_path):
    with pytest.raises(wb.WorkbenchError, match="cannot write"):
        ws.report(tmp_path / "missing" / "report.html")


def test_parts_display_alone_and_follow_the_workspace(ws):
    graph, history = ws.view("graph"), ws.view("history", "sizes")
    assert ws.view("graph") is graph
    as_loaded = graph.graph_html
    ws.optimize()
    ws.sizes = {"batch_size": 7}
    assert graph.graph_html != as_loaded
    assert graph.graph_html == panels.graph(Session(ws))
    assert "Recognize gelu" in history.history_html
    assert 'value="7"' in history.sizes_html
    assert history.graph_html == ""
    assert "Suggested" in ws.view().actions_html
    with pytest.raises(wb.WorkbenchError, match="did you mean 'history'"):
        ws.view("histroy")


def test_a_cell_of_many_steps_draws_once_at_its_end(ws, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # a shell replaces it
    shell = InteractiveShell.instance(user_ns={"ws": ws})
    try:
        drawn = []
        ws.view("sizes").observe(drawn.append, "sizes_html")
        shell.run_cell("for size in range(2, 10): ws.sizes = {'batch_size': size}").raise_error()
    finally:
        InteractiveShell.clear_instance()
    assert ['value="9"' in change.new for change in drawn] == [True]


def test_outside_a_notebook_a_workspace_prints_and_no_widget_library_loads():
    code = "import sys, workbench; workbench.example(machine='avx2-8core')._ipython_display_(); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.startswith("<Workspace encoder")
    assert not {"anywidget", "ipywidgets", "plotly"} & set(printed.split())


@pytest.mark.slow
def test_without_a_network_the_first_notebook_says_so_and_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    notebook = nbformat.read(CASES.parent.parent / "notebooks" / "01_first_model.ipynb", as_version=4)
    NotebookClient(notebook).execute()
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    assert 'Going on with wb.example("encoder")' in printed
    assert "Comparing sentences needs MiniLM" in printed
