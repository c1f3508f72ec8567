import json

import numpy as np
import pytest
from plotly.graph_objects import Figure
from ranks import CASES

from support import build
from workbench.distributed import Algorithm, ByBatch, Cluster, collective, holdings, predict, scaling
from workbench.errors import InputError


def drawn(subject):
    """Plotly checks every property."""
    return Figure(json.loads(json.dumps(subject.figure(), allow_nan=False)))


@pytest.fixture(scope="module")
def ws():
    return CASES["product"](6)[0]


def test_holdings_draw_a_block_for_each_rank(ws):
    ws.sizes = {"rows": 7}
    figure = drawn(holdings(ws, "x/scatter"))
    blocks = [(each.y0, each.y1, each.x0, each.x1) for each in figure.layout.shapes]
    assert blocks == [(*rows, *columns) for rows in [(0, 3), (3, 5), (5, 7)] for columns in [(0, 6), (6, 11)]]
    assert drawn(holdings(ws, "w")).data[0].text == ("ranks 0, 2, 4", "ranks 1, 3, 5")
    with pytest.raises(InputError, match="no value or node 'nothing'"):
        holdings(ws, "nothing")


def test_traffic_and_timeline_show_the_report(ws):
    report = predict(ws)
    np.testing.assert_array_equal(drawn(report.traffic).data[0].z, report.traffic.matrix)
    for bars in drawn(report).data:
        np.testing.assert_allclose(np.bincount(bars.y, bars.x, 6), report.timeline.spent[bars.name], atol=1e-7)


def test_scaling_has_a_point_for_each_count(ws):
    curve = scaling(ws, [1, 4, 100], Cluster((10, 10)), ByBatch)
    assert drawn(curve).data[0].y == tuple(report.seconds for report in curve.reports.values())
    assert np.sum(drawn(curve.reports[100].traffic).data[0].z) == curve.reports[100].traffic.bytes


@pytest.mark.parametrize("algorithm", [Algorithm("ring"), Algorithm("line"), Algorithm("mesh", (3, 2, 2))])
def test_the_slider_has_every_message_of_every_step(algorithm):
    schedule = collective("all-reduce", algorithm, ranks=12, nbytes=1200)
    figure = drawn(schedule)
    assert len(figure.layout.sliders[0].steps) == len(schedule.steps)
    for number, arrows in enumerate(figure.data[1:]):
        pairs = [f"{each.source} to {each.destination}" for each in schedule.messages(number)]
        assert [note.partition(":")[0] for note in arrows.hovertext[::4]] == pairs


def test_names_stay_text():
    ws = build(lambda **inputs: inputs["<b>x"] + 1.0, **{"<b>x": [4]})
    ws.apply(ByBatch(2))
    for subject in (holdings(ws, "<b>x"), predict(ws)):
        assert "<b>x" not in json.dumps(subject.figure())
