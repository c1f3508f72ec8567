import pytest

import workbench as wb
from support import assert_same, build, normal
from workbench.ops import Gelu
from workbench.transforms import Everywhere
from workbench.transforms.gradients import RecomputeActivation
from workbench.transforms.gradients.tape import is_recomputed

SHAPES = {"x": [512, 8], **{f"{side}{n}": s for n in range(3) for side, s in (("up", [8, 64]), ("down", [64, 8]))}}
FEED = {name: normal(*shape, seed=seed) / 4 for seed, (name, shape) in enumerate(SHAPES.items())}


@pytest.fixture
def step():
    def layers(x, **weights):
        for n in range(3):
            x = (x @ weights[f"up{n}"]).apply(Gelu()) @ weights[f"down{n}"]
        return x.mean()

    return build(layers, **SHAPES).gradient()


def test_the_preview_shows_less_memory_for_more_time(step):
    expected = step.compile("reference")(FEED)
    diff = step.preview(RecomputeActivation("gelu"))
    assert diff.before.peak_bytes - diff.after.peak_bytes == 512 * 64 * 4
    assert diff.after.seconds > diff.before.seconds
    assert "peak" in repr(diff) and "1 node again" in diff.title
    step.apply(RecomputeActivation("gelu"))
    assert_same(step.compile("cpu", threads=1)(FEED), expected)


def test_it_goes_back_as_far_as_what_is_kept(step):
    step.apply(RecomputeActivation("matmul"))
    assert "2 nodes again" in step.preview(RecomputeActivation("gelu")).title
    assert "1 node again" in step.preview(RecomputeActivation("gelu", keep=("matmul",))).title


def test_optimize_does_not_undo_it(step):
    expected, plain = step.compile("reference")(FEED), step.optimize("cpu").after
    step.checkout(0)
    step.apply(Everywhere(RecomputeActivation))
    assert {node.label for node in step.graph.nodes.values() if is_recomputed(node)} == {"gelu"}
    assert step.optimize("cpu").after.peak_bytes < 0.85 * plain.peak_bytes
    assert_same(step.compile("cpu", threads=1)(FEED), expected)


@pytest.mark.parametrize(
    ("value", "why"), [("x", "stays in memory"), ("matmul_5", "not passed from a forward"), ("gelo", "did you mean")]
)
def test_refusals(step, value, why):
    with pytest.raises(wb.WorkbenchError, match=why):
        step.apply(RecomputeActivation(value))
