import threading
from dataclasses import dataclass
from enum import Enum
from typing import Literal

import pytest
from pages import Page

import workbench as wb
from support import MACHINE
from workbench.errors import InputError
from workbench.ir import Layout
from workbench.transforms import Draft, EveryRepeat, Everywhere, PackWeights, RecognizeGelu, Transform
from workbench.widgets import panels
from workbench.widgets.forms import Form, offered_kinds
from workbench.widgets.history import history_rows

UP = "layer.1/feed_forward/up/MatMul"


def pick(session, words):
    message = next(each for each in Page(panels.actions(session)).messages("pick") if words in each["title"])
    session.do(**message)
    assert session.notice is session.refusal is None


def test_picking_previews_and_applying_does_the_same(session, ws):
    pick(session, "gelu")
    previewed = session.preview
    assert (len(ws.history), session.tab) == (1, "diff")
    assert "5 kernels became gelu, at 2 places" in Page(panels.diff(session)).text
    session.do("apply")
    assert (ws.cost().bytes, session.diff.added) == (previewed.after.bytes, previewed.added)
    session.do("apply")  # a double click
    assert len(ws.history) == 2


@pytest.mark.parametrize(("scope", "layers"), [("here", [1]), ("repeats", [0, 1]), ("everywhere", [0, 1])])
def test_a_suggestion_applies_at_the_selection_or_at_all_places(session, ws, scope, layers):
    session.do("select", key=["layer", "layer.1", "feed_forward"])
    assert not any("attention" in each.title.partition(":")[0] for _, each in session.suggestions())
    pick(session, "gelu")
    session.do("edit", **{"the-scope": scope})
    session.do("apply")
    assert [int(node.name[6]) for node in ws.graph.nodes.values() if node.label == "gelu"] == layers


def test_a_stale_suggestion_is_refused(session, ws):
    (message, *_) = Page(panels.actions(session)).messages("pick")
    ws.optimize()
    session.do(**message)
    assert "another version" in session.notice.text
    assert session.preview is None


def test_an_edited_form_is_carried_to_the_repeats(session, ws):
    session.do("reveal", name=UP)
    session.do("begin", kind="PackWeights")
    session.do("edit", width="32", **{"the-scope": "repeats"})
    session.do("apply")
    assert ws.history.current.transform == EveryRepeat(PackWeights(UP, 32))
    assert len(session.diff.changed) == 2
    assert "row-major became Layout(order=(1, 0), block=(1, 32))" in Page(panels.diff(session)).text


def test_a_refusal_gives_its_reason_and_cannot_be_applied(session, ws):
    session.do("search", query="softmax")
    session.do("begin", kind="PackWeights")
    assert "is not one product" in Page(panels.actions(session)).text
    session.do("apply")
    assert len(ws.history) == 1


@pytest.mark.parametrize("kind", offered_kinds())
def test_every_kind_has_a_form_that_previews_or_gives_a_reason(session, kind):
    session.do("reveal", name=UP)
    session.do("begin", kind=kind)
    assert session.notice is None
    assert session.preview or not session.refusal.trace
    assert Page(panels.actions(session)).messages("edit")


def test_forms_come_from_fields_and_run_no_code(own_kinds, ws):
    class Side(Enum):
        LEFT, RIGHT = 1, 2

    type Mode = Literal["a", "b"]
    type Stored = Layout

    @dataclass(frozen=True)
    class Mine(Transform):
        node: str
        layout: Stored
        factor: float = 0.5
        fast: bool = False
        mode: Mode = "b"
        side: Side = Side.RIGHT
        order: tuple[int, ...] = ()

    form = Form.blank(Mine, UP)
    controls = [field.control for field in form.fields(Draft(ws.graph, ws.setting))]
    assert controls == ["text", "python", "number", "choice", "choice", "choice", "python"]
    with pytest.raises(InputError, match="Fill in layout"):
        form.transform()
    form.texts |= {"layout": "Layout(order=(1, 0))", "fast": "True", "order": "[2, 1]"}
    assert form.transform() == Mine(UP, Layout((1, 0)), 0.5, True, "b", Side.RIGHT, (2, 1))
    for field, text in [("layout", "print(1)"), ("layout", "3"), ("factor", "much"), ("order", "(1,")]:
        with pytest.raises(InputError, match=f"{field} must be written as"):
            Form(Mine, form.texts | {field: text}).transform()


def test_a_bug_in_a_transformation_shows_and_changes_nothing(own_kinds, session, ws):
    @dataclass(frozen=True)
    class Broken(Transform):
        def rewrite(self, graph):
            graph.outputs.clear()
            raise ZeroDivisionError("a slip")

    graph = ws.graph
    session.do("begin", kind="Broken")
    session.do("apply")
    assert "ZeroDivisionError: a slip" in Page(panels.notice(session)).text
    assert "in rewrite" in session.notice.trace
    assert (ws.graph, len(ws.history), ws.graph.outputs) == (graph, 1, ("output",))


@pytest.mark.parametrize("value", ["-1", "1.5", ""])
def test_a_bad_size_is_refused(session, ws, value):
    session.do("resize", name="batch_size", value=value)
    assert "whole number" in session.notice.text
    assert ws.sizes["batch_size"] == 1


def test_a_preview_follows_the_sizes_and_ends_with_its_version(session, ws):
    pick(session, "gelu")
    saved = session.preview.bytes_saved
    session.do("resize", name="batch_size", value="4")
    assert session.preview.bytes_saved == 4 * saved
    ws.optimize()
    session.follow()
    assert session.preview is session.form is None
    assert session.compared == (0, ws.history.current.number)


def test_the_selection_follows_a_node_into_what_it_became(session, ws):
    session.do("search", query="erf")
    ws.apply(Everywhere(RecognizeGelu))
    session.follow()
    assert session.selected.label == "gelu"


def test_a_whole_diff_accounts_for_every_node_and_second(session, ws):
    session.do("optimize")
    diff, changes = session.diff, session.changes(session.diff)
    assert sum(len(each.old) * each.places for each in changes) == len(diff.removed) + len(diff.changed)
    assert sum(len(each.new) * each.places for each in changes) == len(diff.added) + len(diff.changed)
    assert sum(each.seconds_saved for each in changes) == pytest.approx(diff.seconds_saved)
    for number, change in enumerate(changes):
        session.do("choose", change=str(number))
        assert change.sentence in Page(panels.diff(session)).text
        drawn = [box.tooltip for box, _ in change.after.boxes if box.kind != "port"] if change.new else []
        assert drawn == [node.name for node in change.new]


def test_the_code_diff_shows_what_fusion_brought_into_a_kernel(session):
    pick(session, "gelu")
    session.do("choose", show_code=True)
    text = Page(panels.diff(session)).text
    assert "-/* erf: " in text
    assert "+/* gelu: " in text


def test_the_history_is_a_tree_whose_python_repeats_the_clicks(session, ws):
    for words in ("gelu", "norm"):
        pick(session, words)
        session.do("apply")
    session.do("undo")
    pick(session, "Pack")
    session.do("apply")
    rows = [(row.version.number, row.lane, row.fork, row.is_on_path) for row in history_rows(ws)]
    assert rows == [(0, 0, None, True), (1, 0, 0, True), (2, 1, 0, False), (3, 0, 0, True)]
    assert " ".join(ws.script().split()) in Page(panels.history(session)).text
    exec(ws.script(), {"ws": (again := wb.example("encoder", machine=MACHINE))})
    assert str(again.graph) == str(ws.graph)
    session.do("compare", before="2", after="3")
    assert (session.diff.before.graph, session.diff.after.graph) == (ws.history[2].graph, ws.graph)


@pytest.mark.parametrize("job", ["compile", "verify", "profile"])
def test_a_job_runs_in_the_background_and_holds_edits_back(session, ws, job, monkeypatch):
    may_go_on, compile_ = threading.Event(), ws.compile
    monkeypatch.setattr(ws, "compile", lambda target: may_go_on.wait(60) and compile_(target))
    session.do("choose", target="reference")
    session.do("start", job=job)
    assert "Compiling… step 1" in Page(panels.run(session)).text
    session.do("optimize")
    assert "Wait" in session.notice.text
    may_go_on.set()
    session.job.thread.join()
    assert "Done." in Page(panels.run(session)).text
    assert (len(ws.history), list(ws.profiles)) == (1, [(0, "reference")] * (job == "profile"))


def test_mpi_is_offered_once_a_version_is_distributed(session, ws):
    assert ">mpi</option>" not in panels.run(session)
    ws.optimize("mpi", ranks=2)
    assert ">mpi</option>" in panels.run(session)


def test_a_job_that_fails_says_why(session):
    session.do("choose", target="abacus")
    session.do("start", job="profile")
    session.job.thread.join()
    assert "no target 'abacus'" in session.notice.text
    assert not session.is_busy
