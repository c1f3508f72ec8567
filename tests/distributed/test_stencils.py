"""Stencils whose interior runs while their halo is in flight."""

import numpy as np
import pytest
from ranks import CASES, assert_distributed, jacobi_case

import workbench as wb
from support import MACHINE, normal, onnx_model, run_onnxruntime
from workbench.backends.mpi.rank import RankProgram
from workbench.distributed import Cluster, Link, Spatial, predict
from workbench.ops.communication import Patch
from workbench.transforms.distribution import rank_graph, stencils
from workbench.transforms.distribution.plan import connected


@pytest.fixture
def small_blocks_too(monkeypatch):
    """With memory that nothing has written poisoned, so that a row which is missed or read too early shows."""
    empty = np.empty

    def poisoned(*arguments, **options):
        array = empty(*arguments, **options)
        if array.dtype.kind == "f":
            array.fill(np.nan)
        return array

    monkeypatch.setattr(np, "empty", poisoned)
    monkeypatch.setattr(stencils, "_is_worth_cutting", lambda *_: True)


def patches(program):
    return sum(isinstance(node.op, Patch) for node in program.graph.nodes.values())


@pytest.mark.parametrize(
    ("case", "count", "backend"),
    [
        ("jacobi", 4, "reference"),
        ("spatial", 3, "reference"),
        pytest.param("spatial", 3, "cpu", marks=pytest.mark.slow),
    ],
)
def test_whole_programs(small_blocks_too, case, count, backend):
    assert all(patches(each) >= 5 for each in assert_distributed(*CASES[case](count), backend, atol=1e-4))


@pytest.mark.parametrize(
    ("attributes", "backend"),
    [
        ("pads = [2, 2]", "cpu"),
        ("pads = [0, 0]", "reference"),
        ("pads = [4, 0], dilations = [2]", "reference"),
        ("pads = [1, 3], strides = [2]", "cpu"),
        ("pads = [3, 0], strides = [7]", "reference"),
    ],
)
def test_every_length_from_empty_blocks_to_wide_interiors(small_blocks_too, attributes, backend):
    text = f"g (float[1, 2, n] x) => (float[1, 3, m] y) {{ z = Relu(x) y = Conv<{attributes}>(z, w) }}"
    model = onnx_model(text, w=normal(3, 2, 5))
    ws = wb.load(model, machine=MACHINE)
    ws.apply(Spatial(3, dimension=-1))
    feeds = [{"x": normal(1, 2, length)} for length in (*range(5, 26), 64, 101)]
    assert all(map(patches, assert_distributed(ws, feeds, lambda feed: run_onnxruntime(model, feed), backend)))


def test_the_interior_runs_between_the_start_and_the_arrival(small_blocks_too):
    ws, _, _ = jacobi_case(Spatial(3))
    graph, grid = connected(ws.graph, ws.setting)
    names = list(RankProgram(rank_graph(graph, ws.setting, grid, 1), ws.setting, None).graph.nodes)
    start = names.index("assign/halo")
    assert [name.removeprefix("assign").rstrip("_1") for name in names[start : start + 5]] == [
        "/halo", "_1/<interior>", "/halo/<arrival>", "_1/<border>", "_1/<border>",
    ]  # fmt: skip


def convolution(rows):
    text = f"g (float[1, 16, {rows}, 256] x) => (float[1, 16, {rows}, 256] y)"
    model = onnx_model(text + "{ z = Relu(x) y = Conv<pads = [1, 1, 1, 1]>(z, w) }", w=normal(16, 16, 3, 3))
    ws = wb.load(model, machine=MACHINE)
    ws.apply(Spatial(2))
    return ws


@pytest.mark.parametrize(("rows", "is_cut"), [(8, False), (256, True)])
def test_only_a_large_block_is_cut_and_its_exchange_is_predicted_to_be_hidden(rows, is_cut):
    ws = convolution(rows)
    graph, _ = connected(ws.graph, ws.setting)
    assert bool(stencils.stencils(graph, ws.setting.sizes)) == is_cut

    def at_the_halo(latency):
        timeline = predict(ws, Cluster(inside=Link(latency, 1e15))).timeline
        (place,) = (place for place, name in enumerate(timeline.nodes) if name.endswith("/halo"))
        return (timeline.ends - timeline.ready)[:, place].max()

    assert at_the_halo(1e-4) - at_the_halo(1e-9) == pytest.approx(0 if is_cut else 1e-4, abs=1e-6)
    assert at_the_halo(1) > 0.9
