import itertools

import pytest
from pages import Page

from workbench.widgets import panels
from workbench.widgets.graph import Folding
from workbench.widgets.metrics import METRICS, SHADES, Scale
from workbench.widgets.session import Session

REPEATS = ["layer", "layer.0", "/repeats"]


def leaves(session):
    return [(box, at) for box, at in panels.folded_graph(session).picture.boxes if not box.members]


def test_repeats_are_one_box_that_holds_the_cost_of_all(session, ws):
    session.folding = Folding(budget=0)
    session.do("choose", metric="bytes")
    (box,) = [box for box, _ in leaves(session) if box.kind == "repeats"]
    moved = sum(cost.bytes for name, cost in ws.cost().nodes.items() if name.startswith("layer."))
    assert (box.title, box.figure) == ("layer \N{MULTIPLICATION SIGN} 2", METRICS["bytes"].format(moved))


@pytest.mark.parametrize("shown", [0, 1])
def test_unfolded_repeats_show_one_layer_between_the_same_neighbours(session, shown):
    session.folding = Folding(budget=1000)
    first_arrows = len(panels.folded_graph(session).picture.arrows)
    session.do("turn", key=REPEATS, to=shown)
    picture = panels.folded_graph(session).picture
    names = [box.key[1] for box, _ in picture.boxes if box.kind == "node"]
    assert {name.split("/")[0] for name in names} == {"embeddings", f"layer.{shown}"}
    assert len(picture.arrows) == first_arrows
    assert all(arrow.route.tip[1] > int(arrow.route.curve.split()[0].split(",")[1]) for arrow in picture.arrows)


def test_no_boxes_overlap_and_all_lie_in_the_picture(session):
    session.folding = Folding(budget=1000)
    picture = panels.folded_graph(session).picture
    places = [at for _, at in leaves(session)]
    assert all(0 <= at.x <= picture.width - at.width and 0 <= at.y <= picture.height - at.height for at in places)
    for a, b in itertools.combinations(places, 2):
        assert a.x + a.width <= b.x or b.x + b.width <= a.x or a.y + a.height <= b.y or b.y + b.height <= a.y


def test_arrows_carry_bytes_that_follow_the_sizes(session):
    for length in (16, 64):
        session.do("resize", name="sequence_length", value=str(length))
        arrows = sorted(panels.folded_graph(session).picture.arrows, key=lambda arrow: arrow.bytes)
        assert {length * 8, length * 128 * 4} <= {arrow.bytes for arrow in arrows}  # tokens, and hidden states
        assert [arrow.width for arrow in arrows] == sorted(arrow.width for arrow in arrows)
        assert arrows[0].width < arrows[-1].width


def test_search_steps_through_hits_and_unfolds_to_them(session):
    for layer in ("layer.0", "layer.1", "layer.0"):
        session.do("search", query="SOFTMAX")
        (selected,) = [box for box, _ in leaves(session) if box.selected]
        assert selected.title == "softmax"
        assert selected.key[1].startswith(layer)
    session.do("search", query="no such thing")
    assert "none" in Page(panels.graph(session)).text


def test_a_node_unfolds_to_its_stages(session):
    session.do("search", query="softmax")
    assert "exp(" not in Page(panels.graph(session)).text
    session.do("fold", key=session.selection, opened=True)
    assert "exp(in0[i0, i1, i2, i3] - peak)" in Page(panels.graph(session)).text


@pytest.mark.parametrize(
    ("detail", "expected"), [("definition", "sum(in0["), ("loops", "schedule: "), ("code", "restrict out0")]
)
def test_the_inspector_shows_shapes_formulas_origin_and_code(session, detail, expected):
    session.do("reveal", name="layer.1/feed_forward/up/MatMul")
    session.do("choose", detail=detail)
    text = Page(panels.inspector(session)).text
    assert f"= {2 * 128 * 512} · batch_size · sequence_length" in text
    assert "f32[batch_size, sequence_length, 512], row-major" in text
    assert "In the source model MatMul" in text
    assert expected in text


def test_measured_colours_wait_for_a_profile(ws):
    session = Session(ws)
    session.do("choose", metric="measured")
    assert panels.folded_graph(session).metric is METRICS["predicted"]
    ws.profile(target="reference", runs=1)
    assert panels.folded_graph(session).metric is METRICS["measured"]
    session.do("resize", name="sequence_length", value="32")
    assert "at sequence_length = 16" in Page(panels.graph(session)).text


def test_the_scale_spans_its_values():
    scale = Scale.over([0, 1, 10, 1000])
    assert [scale.shade(value) for value in (0, 1, 200, 1000)] == [0, 0, 2, SHADES - 1]
    assert Scale.over([0, 0]).shade(0) == Scale.over([]).shade(0) == 0
