from dataclasses import dataclass

import numpy as np
import pytest

import workbench as wb
from support import MACHINE, assert_same, build, labels, normal
from workbench.ops import Softmax, primitive
from workbench.transforms import AtNode, ChangeLayout, Everywhere, Expand, FuseElementwise, Keeps, Transform
from workbench.transforms.base import KINDS
from workbench.transforms.recipe import ANY_TARGET, RECIPES


def small():
    def function(x, w):
        return (primitive("tanh", x @ w) * 2.0).apply(Softmax((1,)))

    return build(function, x=["rows", 24], w=normal(24, 40), sizes={"rows": 8})


def encoder():
    return wb.example("encoder", sizes={"sequence_length": 16}, machine=MACHINE)


@dataclass(frozen=True)
class Broken(Transform, abstract=True):
    def rewrite(self, graph):
        graph.remove(next(iter(graph.nodes.values())))
        raise RuntimeError("half way")


def test_preview_changes_nothing_and_says_what_apply_does():
    ws, step = small(), FuseElementwise("tanh", "mul")
    first, preview = ws.graph, ws.preview(step)
    assert ws.graph is first and len(ws.history) == 1
    assert repr(ws.apply(step)) == repr(preview) == repr(ws.diff())
    assert preview.bytes_saved == 2 * 8 * 40 * 4


def test_undo_redo_and_checkout():
    ws = small()
    with pytest.raises(wb.WorkbenchError, match="nothing to undo"):
        ws.undo()
    saved = ws.apply(FuseElementwise("tanh", "mul")).bytes_saved
    ws.name_version("fused")
    fused = ws.graph
    with pytest.raises(wb.WorkbenchError, match="nothing to redo"):
        ws.redo()
    assert ws.undo().bytes_saved == -saved
    assert ws.redo().bytes_saved == saved and ws.graph is fused
    ws.checkout(0)
    ws.apply(Expand("softmax"))
    assert ws.checkout("fused").title == "Version 2 to 1" and ws.graph is fused
    assert ws.diff(0, "fused").bytes_saved == ws.cost(2).bytes - ws.cost("fused").bytes == saved


def test_a_call_that_fails_changes_nothing(monkeypatch):
    ws, calls = small(), []
    ws.observe(lambda: calls.append(ws.history.current.number))
    monkeypatch.setitem(RECIPES, "cpu", (*ANY_TARGET, Broken()))
    for call in (ws.optimize, lambda: ws.apply(Broken()), lambda: ws.replay([Expand("tanh"), Broken()])):
        with pytest.raises(RuntimeError, match="half way"):
            call()
    for step, message in [(Expand("tahn"), "did you mean 'tanh'"), (Expand, r"Everywhere\(Expand\)"), (1, "not 1")]:
        with pytest.raises(wb.WorkbenchError, match=message):
            ws.apply(step)
    assert (len(ws.history), len(ws.graph.nodes), calls) == (1, 4, [])
    ws.apply(Expand("tanh"))
    ws.undo()
    assert calls == [1, 0]


def test_sizes_change_estimates_but_not_the_graph():
    ws = small()
    graph, flops = ws.graph, ws.cost().flops
    ws.sizes = {"rows": 16}
    assert ws.graph is graph and ws.cost().flops == 2 * flops and ws.example_inputs()["x"].shape == (16, 24)
    for sizes, message in [({"row": 1}, "did you mean 'rows'"), ({"rows": -1}, "whole number"), ({"rows": 1.5}, "1.5")]:
        with pytest.raises(wb.WorkbenchError, match=message):
            ws.sizes = sizes
    assert repr(ws) == "<Workspace graph: version 0, 4 nodes, rows = 16>"


def test_compile_is_of_exactly_the_current_version():
    ws = small()
    before = ws.compile("reference")
    assert ws.compile("reference") is before
    ws.optimize()
    assert ws.compile("reference").graph is ws.graph is not before.graph
    assert_same(ws.compile(threads=1)(feed := {"x": normal(3, 24)}), before(feed))
    with pytest.raises(wb.WorkbenchError, match="did you mean 'cpu'"):
        ws.compile("cpus")
    with pytest.raises(wb.WorkbenchError, match="no option 'thread'"):
        ws.compile(thread=2)
    with pytest.raises(wb.WorkbenchError, match="for the target 'mpi'"):
        ws.optimize(ranks=2)


def test_optimize_can_skip_a_pass_that_it_lists():
    ws, skipping = encoder(), encoder()
    assert "RecognizeAttention" in [each.name for each in ws.passes()]
    ws.optimize()
    skipping.optimize(skip="RecognizeAttention")
    assert any("attention" in label for label in labels(ws))
    assert not any("attention" in label for label in labels(skipping))


def test_optimize_for_another_target_branches(monkeypatch):
    monkeypatch.setitem(RECIPES, "other", (*ANY_TARGET, ChangeLayout("x", (1, 0))))
    ws, neutral = small(), small()
    neutral.optimize("reference")
    ws.optimize("cpu")
    for_cpu, shared = ws.history.current, neutral.history.current.number
    assert for_cpu.number > shared
    diff = ws.optimize("other")
    assert (diff.title, diff.before.graph) == (f"Optimize for other, from version {shared}", for_cpu.graph)
    assert ws.history.current.parent is ws.history[shared]
    ws.optimize("cpu")
    assert str(ws.graph) == str(for_cpu.graph)
    count = len(ws.history)
    assert ws.optimize("cpu").title == "Optimize for cpu" and len(ws.history) == count


def test_apply_at_every_repeat():
    ws = encoder()
    step = FuseElementwise("layer.0/feed_forward/Gelu", "layer.0/feed_forward/Gelu_1")
    assert len(ws.preview(step).removed) == 1
    assert ws.apply(step, repeats=True).removed == [f"layer.{n}/feed_forward/Gelu" for n in (0, 1)]


def test_a_class_defined_later_is_suggested(monkeypatch):
    @dataclass(frozen=True)
    class Skip(AtNode, abstract=True):
        keeps = Keeps.LOWER_PRECISION

        @classmethod
        def propose(cls, graph, node):
            return [cls(node.name)] if node.label == "tanh" else []

        def rewrite(self, graph):
            node = graph[self.node]
            graph.redirect(*node.outputs, *node.inputs)
            graph.remove(node)

    ws = small()
    assert Skip("tanh") not in [each.transform for each in ws.suggest(None)]
    monkeypatch.setitem(KINDS, "Skip", Skip)
    assert Skip("tanh") in [each.transform for each in ws.suggest(None)]


def test_a_recipe_replays_on_another_model():
    ws = small()
    ws.apply(Expand("softmax"))
    ws.apply(wb.transforms.Repeated((Expand("tanh"), Expand("mul"))))
    ws.apply(Everywhere(FuseElementwise))
    other = build(lambda x: primitive("exp", x * 3.0), x=[5])
    result = other.replay(ws.recipe())
    assert [(each.place, each.transform) for each in result.skipped] == [(0, Expand("softmax")), (1, Expand("tanh"))]
    assert result.applied == tuple(other.recipe()) and len(result.applied) == 2 and labels(other) == ["mul+exp"]
    assert repr(result).startswith("2 steps applied, 2 skipped\n  [0] Expand: there is no node 'softmax'")
    assert repr(ws.recipe()).endswith("[2] Everywhere(FuseElementwise)")
    assert other.verify(target="reference")
    with pytest.raises(wb.WorkbenchError, match="recipe"):
        other.replay(ws)


def test_the_recipe_of_optimize_gives_the_same_graph():
    ws, again = encoder(), encoder()
    ws.optimize()
    assert not again.replay(ws.recipe()).skipped and str(again.graph) == str(ws.graph)


def test_a_tolerance_lasts_until_the_next_optimize():
    ws, feed = build(lambda x, w: x @ w, x=[96, 256], w=normal(256, 256)), {"x": normal(96, 256)}
    for wrong, message in [({"inputs": feed}, "need a tolerance"), ({"tolerance": 0.1}, "real inputs")]:
        with pytest.raises(wb.WorkbenchError, match=message):
            ws.optimize(**wrong)
    assert len(ws.history) == 1
    assert "allowed" in ws.optimize(tolerance=0.05, inputs=feed).title
    assert 1e-4 < ws.verify(feed).error < 0.05 and ws.verify(feed)
    assert ws.verify(feed, tolerance=1e-4).step.transform.keeps == Keeps.LOWER_PRECISION
    ws.optimize()
    assert ws.verify(feed).error < 1e-5


def test_a_program_takes_its_inputs_by_name_too():
    program, x = build(lambda x, z: x - z, x=[3], z=[3]).compile("reference"), np.float32([1, 2, 3])
    assert program(z=x, x=3 * x)["y"].tolist() == [2, 4, 6]
    with pytest.raises(wb.WorkbenchError, match=r"'z', .* is missing"):
        program(x=x)
    with pytest.raises(wb.WorkbenchError, match="move z into the feed"):
        program({"x": x}, z=x)
