from dataclasses import replace

from steps import assert_computes, assert_refuses, only_node

import workbench as wb
from support import build, normal
from workbench.transforms import SetSchedule, Tile

WEIGHTS = normal(300, 520) / 16


def planned_for(rows):
    ws = build(lambda x, w: x @ w, x=["n", 300], w=WEIGHTS, sizes={"n": rows})
    ws.optimize("cpu")
    return ws, only_node(ws).kernel.schedule


def test_a_product_planned_for_one_row_has_a_schedule_for_many(tmp_path):
    (ws, schedule), (tall, for_many) = planned_for(1), planned_for(128)
    assert (schedule.alternative.schedule, for_many.alternative) == (for_many, None)
    for rows in (0, 1, 2, 3, 130):
        assert_computes(ws, lambda x: x @ WEIGHTS, n=rows)
    (code,) = (each for each in ws.compile("cpu").users if each.alternative)
    assert [code.for_sizes({"n": rows}) is code for rows in (2, 3)] == [True, False]
    ws.save(tmp_path / "one.wbench")
    assert only_node(wb.open(tmp_path / "one.wbench")).kernel.schedule == schedule
    ws.sizes = {"n": 128}
    assert ws.cost().seconds == tall.cost().seconds


def test_a_chosen_schedule_holds_at_all_sizes():
    ws, schedule = planned_for(1)
    name, other = only_node(ws).name, schedule.alternative
    assert_refuses(ws, SetSchedule(name, replace(schedule, alternative=replace(other, axes=("k",)))), "outer axes")
    ws.apply(Tile(name, other.axes[0], 5))
    assert only_node(ws).kernel.schedule.alternative is None


def test_rows_and_columns_that_may_both_grow():
    ws = build(lambda x, z: x @ z, x=["n", 40], z=[40, "m"], sizes={"n": 1, "m": 1})
    ws.optimize("cpu")
    assert_computes(ws, lambda x, z: x @ z, n=9, m=70)
