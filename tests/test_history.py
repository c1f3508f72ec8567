import pytest

import workbench as wb
from support import build
from workbench.history import History
from workbench.transforms import Expand
from workbench.tuning.optimizing import Step

GRAPH = build(lambda x: x + 1.0, x=[2]).graph


def grown(*parents, targets=()):
    """Version n + 1 is a child of `parents[n]`."""
    history = History(GRAPH)
    for number, parent in enumerate(parents, 1):
        history.move_to(history[parent])
        history.add(Step(GRAPH, Expand("add"), f"Step {number}", dict(targets).get(number)), {})
    return history


def test_branches_are_kept_and_shown():
    history = grown(0, 1, 0)
    history.name("best", history[2])
    assert [version.number for version in history.path] == [0, 3]
    assert repr(history).splitlines() == [
        "   0  As loaded: 1 node",
        "   1  Step 1: 1 node",
        "   2  Step 2 [best]: 1 node",
        "*  3  Step 3 (from 0): 1 node",
    ]


def test_redo_follows_the_branch_that_was_visited_last():
    history = grown(0, 1, 0)
    history.move_to(history[0])
    assert history.redoable is history[3]
    history.move_to(history[2])
    assert history.redoable is None
    history.move_to(history[0])
    assert history.redoable is history[1]


def test_versions_are_found_by_number_name_or_themselves():
    history = grown(0, 1)
    history.name("best", history[1])
    assert history["best"] is history[1] is history[-2] is history[history[1]]
    history.name("best", history[2])
    assert (history.names_of(history[1]), history.names_of(history[2])) == ([], ["best"])
    for wrong in (3, -4, 1.0, None, "1", grown(0)[1]):
        with pytest.raises(wb.WorkbenchError, match="no version"):
            history[wrong]
    with pytest.raises(wb.WorkbenchError, match="did you mean 'best'"):
        history["bets"]
    for wrong in ("", " ", 2):
        with pytest.raises(wb.WorkbenchError, match="must be some text"):
            history.name(wrong, history[0])


def test_the_version_that_suits_a_target():
    history = grown(0, 1, 2, 3, targets={2: "cpu", 3: "cpu"})
    assert (history.suiting("cpu").number, history.suiting("gpu").number) == (4, 1)
