"""Whole passes: the recipe, repeats, suggestions, bodies and a user's own steps."""

import cProfile
import pstats
from dataclasses import dataclass

import numpy as np
import pytest
from steps import assert_computes, assert_refuses

import programs
import workbench as wb
from benchmarks.editing import SIZES, encoder
from support import MACHINE, build, labels, normal
from workbench.ops import primitive
from workbench.ops.control import Trip, branch, computed_extents, loop
from workbench.transforms import (
    AtNode,
    ChangeLayout,
    Draft,
    EveryRepeat,
    Everywhere,
    FuseElementwise,
    FuseEpilogue,
    FuseStages,
    Inside,
    Keeps,
    MergeDuplicates,
    Specialize,
    Tile,
    Transform,
)
from workbench.transforms.base import KINDS
from workbench.transforms.suggestions import suggest


@pytest.fixture
def ws():
    return wb.example("encoder", machine=MACHINE)


def test_the_encoder_comes_out_as_products_attention_and_norms(ws):
    ws.optimize()
    layer = ["matmul+add"] * 3 + ["attention", "matmul+add+add", "layer_norm", "matmul+add+gelu", "matmul+add+add"]
    assert labels(ws)[-18:] == [*layer, "layer_norm"] * 2
    assert_refuses(ws, Everywhere(FuseElementwise), "nothing to do")


def test_passes_are_listed_and_can_be_skipped(ws):
    assert "RecognizeAttention" in [each.name for each in ws.passes()]
    with pytest.raises(wb.WorkbenchError, match="did you mean 'RecognizeAttention'"):
        ws.optimize(skip="RecognizeAtention")
    ws.optimize(skip=["RecognizeAttention", FuseEpilogue])
    assert not any("attention" in label or "matmul+" in label for label in labels(ws))


@pytest.mark.slow
def test_optimize_makes_calls_in_proportion_to_the_layers():
    def calls(layers):
        ws, profile = wb.load(encoder(layers), sizes=SIZES, machine=MACHINE), cProfile.Profile()
        profile.runcall(ws.optimize)
        return pstats.Stats(profile).total_calls

    calls(2)  # fills the caches, which would hide the growth
    assert calls(30) < 11 * calls(3)


def test_a_step_repeats_at_the_same_place_in_each_layer(ws):
    query = "layer.{}/attention/query/{}"
    assert ws.preview(Tile(query.format(1, "MatMul"), "m", 8), repeats=True).changed == [
        query.format(layer, "MatMul") for layer in (0, 1)
    ]
    diff = ws.preview(FuseEpilogue(query.format(0, "MatMul"), query.format(0, "Add")), repeats=True)
    assert diff.removed == [query.format(layer, "Add") for layer in (0, 1)]
    assert_refuses(ws, EveryRepeat(Tile), "with its parameters")
    assert_refuses(ws, Everywhere(Tile("a", "m")), "takes a class")
    ws.apply(EveryRepeat(ChangeLayout(query.format(0, "MatMul"), [0, np.int64(2), 1])))
    assert [name for name, value in ws.graph.values.items() if value.layout.order] == [
        query.format(layer, "MatMul") for layer in (0, 1)
    ]


def test_without_layers_equal_kernels_are_the_repeats():
    ws = build(lambda a, b, c: (a @ b @ b, a @ c), a=[40, 40], b=[40, 40], c=[40, 20])
    assert ws.apply(Tile("matmul", "m", 8), repeats=True).changed == ["matmul", "matmul_1"]


def test_suggestions_are_ranked_and_save_what_they_say(ws):
    everything = suggest(ws.graph, ws.setting)
    savings = [each.seconds_saved for each in everything]
    assert savings == pytest.approx(sorted(savings, reverse=True))
    assert suggest(ws.graph, ws.setting, 5) == everything[:5] == ws.suggest(5)
    for each in everything:
        diff = ws.preview(each)
        assert (diff.bytes_saved, diff.seconds_saved) == (each.bytes_saved, pytest.approx(each.seconds_saved))
    assert [each.places for each in everything if each.title.startswith("Recognize norm")] == [4]


def test_a_suggestion_says_what_a_transpose_copies():
    ws = build(lambda x: x.T.sum([0]), x=[8000, 8000])
    assert "Absorb view: transpose at transpose (this transpose copies 256 MB)" in repr(ws.suggest())


def test_every_option_of_every_node_applies():
    ws = build(lambda x, w: primitive("tanh", x.T @ w).sum([1]), x=[9, "n"], w=normal(9, 20))
    draft = Draft(ws.graph, ws.setting)
    steps = [step for kind in KINDS.values() for node in ws.graph.nodes.values() for step in kind.options(draft, node)]
    assert {"Tile", "Vectorize", "Expand", "FuseEpilogue", "Specialize"} <= {type(step).__name__ for step in steps}
    for step in steps:
        assert ws.preview(step).after.graph is not ws.graph


@pytest.mark.usefixtures("own_kinds")
def test_a_users_transformation_is_suggested_and_recorded():
    @dataclass(frozen=True)
    class CancelLogOfExp(AtNode):
        keeps = Keeps.ROUNDING

        def check(self, graph):
            node = graph[self.node]
            before = graph.producer(node.inputs[0]) if node.label == "log" else None
            if before is None or before.label != "exp":
                raise wb.transforms.NotApplicable(f"{node.name} is not the logarithm of an exponential")

        def rewrite(self, graph):
            node = graph[self.node]
            graph.supersede(node, *graph.operands(graph.producer(node.inputs[0])))

    ws = build(lambda x: primitive("log", primitive("exp", x)) + 1.0, x=[1000])
    ws.apply(ws.suggest()[0])
    assert (labels(ws), ws.history.current.title) == (["add"], "Cancel log of exp: log at log")
    assert_computes(ws, lambda x: x + 1)


@pytest.mark.usefixtures("own_kinds")
def test_a_broken_transformation_leaves_the_other_suggestions(ws):
    @dataclass(frozen=True)
    class Unfinished(Transform):
        @classmethod
        def propose(cls, graph, node):
            return [][0]

    with pytest.warns(UserWarning, match="Unfinished is left out"):
        assert len(ws.suggest()) == 10


def recurrence(x, w):
    def step(body, trip, state):
        return Trip([primitive("tanh", state[0] @ body.capture(w) + 1.0)])

    return loop(x.graph, 3, [-(x * 2.0).T], step)[0].T * 3.0


def test_optimize_reaches_into_a_loop():
    w = normal(20, 20) / 4
    ws = build(recurrence, x=[20, "n"], w=w)
    ws.optimize()
    body = ws.graph["loop"].subgraphs["body"]
    assert [node.label for node in body.nodes.values()] == ["matmul+add+tanh"]
    assert any(value.layout.block for value in body.values.values())

    def expected(x):
        state = -2 * x.T
        for _ in range(3):
            state = np.tanh(state @ w + 1)
        return state.T * 3

    assert_computes(ws, expected, n=7)
    ws.apply(Inside("loop", Tile("matmul", "k", 5)))
    assert_refuses(ws, Inside("loop", Tile("matmul", "m"), "then"), "it holds body")
    assert_refuses(ws, Inside("loop", Specialize(n=7)), "would change the inputs or the outputs")
    assert_refuses(ws, Tile("loop", "m"), "no loops of its own")
    ws.apply(Specialize(n=7))
    assert_computes(ws, expected)


def test_branches_of_equal_types_are_not_duplicates():
    def either(x, name):
        return branch(x.sum() < 1e9, lambda body: [primitive(name, body.capture(x))], lambda body: [body.capture(x)])[0]

    ws = build(lambda x: either(x, "exp") + either(x, "tanh"), x=[5])
    ws.optimize()
    assert labels(ws).count("if") == 2
    assert_refuses(ws, MergeDuplicates("if_1", "if"), "no loops of its own")
    assert_computes(ws, lambda x: np.exp(x) + np.tanh(x))


def test_fusion_sees_a_dependency_through_a_computed_size():
    def function(x):
        doubled = x * 2.0
        (count,) = computed_extents((doubled > 0.0).cast("int64").sum())
        return doubled.unsqueeze([1]).expand([5, count])

    ws = build(function, x=[5])
    ws.apply(wb.transforms.AbsorbView("reshape_1"))
    assert_refuses(ws, FuseStages("mul", "expand"), "must run after mul and before expand")
    ws.optimize()
    assert_computes(ws, lambda x: np.repeat(2 * x[:, None], (x > 0).sum(), 1))


def test_steps_within_a_body_are_suggested():
    ws = build(recurrence, x=[200, 300], w=normal(200, 200))
    inner = next(each for each in ws.suggest() if each.title.endswith("in the body of loop"))
    assert ws.apply(inner).seconds_saved == pytest.approx(inner.seconds_saved)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [("jacobi2d", 100), ("heat3d", 50), ("softmax", 1), ("residual_layernorm", 1), ("horizontal_diffusion", 1),
     ("atax", 2), ("nearest_centre", 1)],
)  # fmt: skip
def test_array_programs_fuse(name, kernels):
    function = getattr(programs, name)
    dtype, shapes = programs.PROGRAMS[function]
    ws = wb.trace(function, *(np.empty(shape, dtype) for shape in shapes), machine=MACHINE)
    ws.optimize("reference")
    assert len(ws.graph.nodes) == kernels


def test_a_small_stencil_fuses_into_its_assignment():
    ws = wb.trace(programs.jacobi2d, np.ones((6, 7)), np.ones((6, 7)), machine=MACHINE)
    ws.optimize("reference")
    assert len(ws.graph.nodes) == 100


def test_an_operand_that_is_read_again_and_again_gets_a_local_copy():
    points, centres = normal(2000, 32), normal(256, 32)
    ws = wb.trace(programs.nearest_centre, points, centres, machine=MACHINE)
    ws.optimize()
    assert "Local buffer everywhere" in [version.title for version in ws.history]
    np.testing.assert_array_equal(ws.compile()(points, centres), programs.nearest_centre(points, centres))
