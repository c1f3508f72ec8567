"""The stopwatch is replaced by the estimates, so that the search is the same on a busy machine."""

import pytest

import workbench as wb
from support import assert_same, build, normal
from workbench.analysis.cost import Cost
from workbench.ir import Loop, Nest, Schedule
from workbench.transforms import SetSchedule
from workbench.tuning import schedules


def badly_scheduled():
    ws = build(lambda a, b: a @ b, a=[24, 40], b=[40, 32])
    ws.apply(SetSchedule("matmul", Schedule((Loop(("m",)), Loop(("n",))), (Nest(),))))
    return ws


def test_a_faster_schedule_enters_the_history_and_is_remembered(monkeypatch, tmp_path):
    trials = []

    def predicted(programs, names, feed, setting, runs):
        trials.append(names)
        return [Cost(program.graph, setting).seconds for program in programs]

    monkeypatch.setattr(schedules, "seconds_of", predicted)
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    ws = badly_scheduled()
    diff = ws.tune(seconds=600)
    assert diff.after.seconds < diff.before.seconds / 4
    assert len(ws.history) == 3
    feed = {"a": normal(24, 40), "b": normal(40, 32)}
    assert_same(ws.compile("cpu")(feed), {"y": feed["a"] @ feed["b"]})

    assert trials
    trials.clear()
    again = badly_scheduled()
    again.tune(seconds=600)
    assert again.graph["matmul"].kernel == ws.graph["matmul"].kernel
    assert not trials


def test_the_time_must_be_positive():
    with pytest.raises(wb.WorkbenchError, match="positive"):
        badly_scheduled().tune(seconds=0)
