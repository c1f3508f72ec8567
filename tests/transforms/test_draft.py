"""What keeps a draft cheap must not show in its results."""

import difflib

import pytest

from support import build, normal
from workbench.analysis.diff import changed_nodes
from workbench.ir import Layout
from workbench.ops import primitive
from workbench.transforms import Draft, FuseElementwise, MergeDuplicates, NotApplicable


@pytest.fixture
def ws():
    return build(lambda x: primitive("tanh", primitive("exp", x)) + x, x=[4, 8])


def test_a_refusal_looks_for_a_close_name_only_when_it_is_read(ws, monkeypatch):
    searches, search = [], difflib.get_close_matches
    monkeypatch.setattr(difflib, "get_close_matches", lambda *a, **k: searches.append(a) or search(*a, **k))
    assert not FuseElementwise("exq", "tanh").applies(Draft(ws.graph, ws.setting))
    assert not searches
    with pytest.raises(NotApplicable, match="there is no node 'exq'; did you mean 'exp'"):
        ws.apply(FuseElementwise("exq", "tanh"))


def test_edits_reach_neither_the_graph_nor_another_draft(ws):
    def readers(graph):
        return {value: [node.name for node in graph.readers(value)] for value in ws.graph.values}

    before, (edited, other) = readers(ws.graph), (Draft(ws.graph, ws.setting) for _ in range(2))
    FuseElementwise("exp", "tanh").rewrite(edited)
    assert readers(ws.graph) == readers(other) == before != readers(edited)


def test_a_new_layout_changes_the_nodes_on_both_sides_of_it(ws):
    draft = Draft(ws.graph, ws.setting)
    draft.update(draft["add"], label="the same work")
    draft.set_layout("exp", Layout((1, 0)))
    assert [[node.name for node in side] for side in changed_nodes(ws.graph, draft)] == [["exp", "tanh"]] * 2


def test_nodes_on_constants_are_compared_only_with_their_twins():
    weights = {"a": normal(8, 8), "same": normal(8, 8), "other": normal(8, 8, seed=1), "large": normal(64, 64)}
    ws = build(lambda a, same, other, large: (a.T, same.T, other.T, large.T, large.T), **weights)
    draft = Draft(ws.graph, ws.setting)
    proposed = [len(MergeDuplicates.propose(draft, node)) for node in draft.nodes.values()]
    assert proposed == [1, 1, 0, 1, 1]
