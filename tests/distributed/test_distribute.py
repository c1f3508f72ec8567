"""Distributed graphs on ranks that are threads, so that these need no MPI."""

import itertools

import numpy as np
import pytest
from ranks import CASES, algorithms, assert_distributed, example_case, product_case, tokens

import workbench as wb
from support import MACHINE, assert_same, build, labels, normal, onnx_model, run_onnxruntime
from workbench.analysis.machine import stock_machine
from workbench.analysis.sharding import splittable_axes
from workbench.distributed import (
    Algorithm,
    ByBatch,
    Cluster,
    Distribute,
    Link,
    LowerCollective,
    ShardEmbedding,
    Spatial,
    Split,
    TensorParallel,
    holdings,
    predict,
    scaling,
    schedule_of,
)
from workbench.errors import InputError, NotApplicable
from workbench.ops import Gather, Reduce, Softmax
from workbench.ops.communication import Collective
from workbench.transforms import Draft, Expand


def moves(ws):
    return [node.label for node in ws.graph.nodes.values() if node.kernel.is_opaque]


def first(ws, label=""):
    return next(node for node in ws.graph.nodes.values() if label in node.label and not node.kernel.is_opaque)


@pytest.mark.parametrize("count", [3, *(pytest.param(count, marks=pytest.mark.slow) for count in (1, 6))])
@pytest.mark.parametrize("case", CASES)
def test_matches_one_process_and_sends_the_predicted_bytes(case, count):
    assert_distributed(*CASES[case](count), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("encoder", [ByBatch((2, 2)), TensorParallel((2, 2), 1)]),
        ("encoder", [ShardEmbedding((2, 2), 1), TensorParallel((2, 2), 0)]),
        ("encoder", [Spatial(2, dimension=-1)]),
        ("convnet", [Spatial((2, 2), 1), Spatial((2, 2), 0, -1)]),
        ("convnet", [TensorParallel(3)]),
    ],
)
def test_recipes_combine(name, steps):
    assert_distributed(*example_case(name, *steps), atol=1e-4)


def test_a_distributed_version_still_runs_in_one_process():
    ws, feeds, expected = example_case("encoder", ShardEmbedding((2, 2)), TensorParallel((2, 2), 1))
    assert_same(ws.compile("cpu", threads=1)(feeds[0]), expected(feeds[0]), atol=1e-4)


def test_by_batch_talks_only_at_the_ends():
    assert moves(CASES["batch"](4)[0]) == ["scatter to ranks"] * 2 + ["gather from ranks"]


def test_tensor_parallel_has_two_all_reduces_a_layer_and_each_rank_a_share_of_the_weights():
    ws, feeds, expected = CASES["tensor-parallel"](4)
    assert moves(ws)[2:-1] == ["all-reduce"] * 4
    for program in assert_distributed(ws, feeds[:1], expected, "cpu", atol=1e-4):
        matrices = {each.type.shape for each in program.graph.constants.values() if each.type.rank == 2}
        assert matrices == {(1000, 128), (128, 32), (32, 128), (128, 128)}
        assert any(value.layout.block for value in program.graph.values.values()), "its share is packed"


def test_a_halo_is_only_the_missing_rows():
    ws, _, _ = CASES["spatial"](2)
    ws.sizes = {"batch_size": 1, "height": 32, "width": 32}
    sent = predict(ws).traffic.nodes
    assert sent["block.0/first/Conv/halo"] == 2 * 64 * 8 * 4
    window = holdings(ws, "block.0/first/Conv/halo")
    assert [window.part(rank) for rank in (0, 1)] == ["[0:1, 0:64, 0:5, 0:8]", "[0:1, 0:64, 3:8, 0:8]"]


def test_halos_travel_with_channels_last():
    ws, feeds, expected = CASES["spatial"](2)
    for program in assert_distributed(ws, feeds, expected, atol=1e-4):
        halos = [
            node.outputs[0] for node in program.graph.nodes.values() if node.label == "halo exchange" and node.op.starts
        ]
        assert [program.graph.type(value).shape[-1] for value in halos] == [64] * 5


@pytest.mark.parametrize("axes", list(itertools.permutations(["m", "n", "k", None], 2)))
def test_any_axes_of_a_product_in_any_order(axes):
    assert_distributed(*product_case((2, 3), axes))


@pytest.mark.parametrize("combiner", ["max", "min", "mul", "add"])
def test_any_reduction_with_empty_ranks(combiner):
    ws = build(lambda x: x.apply(Reduce(combiner, (1,))), x=[3, "n"])
    ws.apply(Distribute(first(ws).name, list(splittable_axes(first(ws).kernel))[-1], 4))
    feeds = [{"x": -np.abs(normal(3, n))} for n in (2, 9)]
    feeds[1]["x"][0, 8] = np.nan
    ufunc = {"max": np.maximum, "min": np.minimum, "mul": np.multiply, "add": np.add}[combiner]
    shape = ws.graph.type("y").shape
    assert_distributed(ws, feeds, lambda feed: {"y": ufunc.reduce(feed["x"], 1).reshape(shape)}, "cpu")


def test_values_move_between_ranks_without_returning_to_the_first():
    ws = build(lambda x: (x * 2.0).apply(Softmax((0,))), x=[5, 4, 7])
    double, softmax = ws.graph.nodes
    single = ws.compile("reference")
    ws.apply(Distribute(double, ("i1", "i2"), (2, 3), propagate=False))
    diff = ws.apply(Distribute(softmax, list(splittable_axes(ws.graph[softmax].kernel))[1::-1], (2, 3), False))
    assert moves(ws) == ["scatter to ranks", "redistribute", "gather from ranks"]
    assert f"{double}/redistribute" in diff.added
    before = np.add.outer(3 * np.repeat([0, 1], 2), np.repeat([0, 1, 2], [3, 2, 2]))
    after = np.add.outer(np.repeat([0, 1, 2], [2, 1, 1]), 3 * np.repeat([0, 1], [4, 3]))
    assert diff.after.nodes[f"{double}/redistribute"].bytes == (before != after).sum() * 5 * 4
    assert_distributed(ws, [{"x": normal(5, 4, 7)}], single)


@pytest.mark.parametrize("seed", [0, 1, 2, 3, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 12))])
def test_random_splits_are_always_right(seed):
    rng = np.random.default_rng(seed)
    ws, feeds, expected = example_case(["encoder", "convnet"][seed % 2])
    grid = (2, int(rng.integers(1, 4)))
    for name in rng.choice(list(ws.graph.nodes), 6, replace=False).tolist():
        axes = [*splittable_axes(ws.graph[name].kernel), None]
        step = Distribute(name, rng.choice(axes, 2, replace=False).tolist(), grid, bool(rng.integers(2)))
        if any(step.axes) and step.applies(Draft(ws.graph, ws.setting)):
            ws.apply(step)
    assert_distributed(ws, feeds, expected, atol=1e-4)


def test_the_text_shows_a_split_kernel_and_its_collective():
    ws = build(lambda x, w: x @ w, x=[6, 12], w=normal(12, 5))
    ws.apply(Distribute(next(iter(ws.graph.nodes)), (Split("k", 4), None), (3, 2)))
    ws.apply(LowerCollective(Algorithm("mesh", (3, 1), barrier=True)))
    assert """subscripts='mk,kn->mn')  # matmul
  on 3 x 2 ranks (k in 3 blocks at multiples of 4; 2 replicas):
    parallel m < 6, n < 5:
      out0[m, n] = sum(in0[m, k] * in1[k, n] for k < 12)
""" in str(ws.graph)
    assert "algorithm=[staged mesh of 3 x 1 after a barrier]" in str(ws.graph)


def test_a_cluster_of_gpus_is_predicted_to_compute_faster():
    ws = build(lambda x, w: x @ w, x=[4096, 512], w=normal(512, 512))
    ws.apply(ByBatch(2))
    on_cpus, on_gpus = (predict(ws, Cluster((2, 1), machine=stock_machine(name))) for name in (MACHINE, "h100"))
    assert 0 < 10 * on_gpus.timeline.spent["compute"].max() < on_cpus.timeline.spent["compute"].max()
    np.testing.assert_array_equal(on_gpus.traffic.matrix, on_cpus.traffic.matrix)


def test_other_work_runs_while_rows_are_in_flight():
    def function(table, ids, dense, weights):
        return table.apply(Gather(), ids) * (dense @ weights)

    table, weights = normal(300, 4), normal(3, 4)
    ws = build(function, table=table, ids=(np.int64, ["n"]), dense=["n", 3], weights=weights)
    ws.apply(ShardEmbedding(3))
    feed = {"ids": np.array([299, 0, 150, -1, 7]), "dense": normal(5, 3)}
    expected = {"y": table[feed["ids"]] * (feed["dense"] @ weights)}
    for program in assert_distributed(ws, [feed], lambda _: expected, "cpu"):
        order = [node.label for node in program.graph.nodes.values() if node.label in ("sharded lookup", "matmul")]
        assert order == ["sharded lookup", "matmul", "sharded lookup"]


def test_control_flow_and_computed_extents_run_on_every_rank():
    model = onnx_model("""g (float[n, 3] x, bool flag) => (float[k, 3] head, int64[2, m] places, float[n, 3] y) {
        z = Relu(x)
        places = NonZero(z)
        count = Shape<start = 1>(places)
        zero = Constant<value_ints = [0]>()
        part = Slice(z, zero, count)
        head = Neg(part)
        chosen = If(flag) <then_branch = a () => (float[n, 3] t) { t = Exp(z) },
                           else_branch = b () => (float[n, 3] e) { e = Sin(z) }>
        y = Add(chosen, x)
    }""")
    ws = wb.load(model, machine=MACHINE)
    ws.apply(ByBatch(3))
    feeds = [{"x": normal(7, 3) - shift, "flag": np.array(bool(shift))} for shift in (0, 1)]
    assert_distributed(ws, feeds, lambda feed: run_onnxruntime(model, feed))


def test_an_algorithm_outlasts_later_steps():
    ws, _, _ = example_case("encoder", TensorParallel((2, 2), 1), LowerCollective("line"), ByBatch((2, 2)))
    assert {node.op.algorithm.kind for node in ws.graph.nodes.values() if isinstance(node.op, Collective)} == {"line"}
    name = "layer.0/attention/output/MatMul/terms/all-reduce"
    assert schedule_of(ws, name).traffic.sum() == predict(ws).traffic.nodes[name] > 0


def test_another_transformation_cannot_break_a_distributed_version():
    ws, feeds, expected = CASES["tensor-parallel"](2)
    ws.apply(Expand(first(ws, "attention").name))
    assert_distributed(ws, feeds, expected, atol=1e-4)


def test_every_algorithm_in_a_graph(monkeypatch):
    ws, feeds, expected = product_case((6,), ["k"])
    monkeypatch.setattr("ranks.schedule_collectives", lambda ws: None)
    for algorithm in algorithms((3, 1, 2)):
        ws.apply(LowerCollective(algorithm))
        assert_distributed(ws, feeds[:1], expected)


def test_saved_work_keeps_its_distribution(tmp_path):
    ws, feeds, expected = example_case("convnet", Spatial(2), LowerCollective("line"))
    ws.save(tmp_path / "study.wbench")
    opened = wb.Workspace.open(tmp_path / "study.wbench")
    assert labels(opened) == labels(ws)
    assert_distributed(opened, feeds, expected, atol=1e-4)


def test_the_search_follows_sizes_and_memory():
    ws = wb.example("encoder", machine=MACHINE, sizes={"batch_size": 64, "sequence_length": 8})
    ws.optimize("mpi", ranks=2)
    assert ws.history.current.title == "By batch over 2 ranks"
    ws.sizes = {"batch_size": 1}
    ws.optimize("mpi", ranks=4, cluster=Cluster(memory_bytes=1_200_000))
    assert ws.history.current.title == "Tensor parallel over 4 ranks"
    with pytest.raises(NotApplicable, match="no distribution fits 1 kB"):
        ws.optimize("mpi", ranks=4, cluster=Cluster(memory_bytes=1000))


def test_predictions_follow_the_network_and_scale_to_a_thousand_ranks():
    ws, _, _ = CASES["tensor-parallel"](4)
    fast, slow = (predict(ws, Cluster(4, between=Link(1e-6, rate))).timeline.spent for rate in (1e10, 1e8))
    assert slow["communication"].min() > 5 * fast["communication"].max()
    np.testing.assert_allclose(slow["compute"], fast["compute"])
    ws.sizes = {"batch_size": 1024}
    curve = scaling(ws, [1, 1024], Cluster((32, 32)), ByBatch).reports
    assert curve[1024].timeline.spent["compute"].max() < curve[1].seconds / 500
    assert curve[1024].traffic.matrix[1023, 0] == 128 * 128 * 4


def test_a_lookup_is_exact_only_given_its_indices():
    ws, _, _ = CASES["embedding"](2)
    assert not predict(ws).traffic.exact
    feed = tokens(2, 3) | {"input_ids": np.array([[0, 999, 999], [500, 1, 2]])}
    assert predict(ws, feed=feed).traffic.nodes["embeddings/Gather/lookup"] == 2 * 8 + 3 * (8 + 128 * 4)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (Distribute("layer.0/attention/query/MatMul", "i9", 2), "no axis 'i9'"),
        (Distribute("layer.0/attention/query/MatMul", ["i0", "i0"], (2, 2)), "same dimension"),
        (Distribute("layer.0/attention/query/MatMul", "i0", (2, 2)), "needs 2 axes"),
        (Distribute("layer.0/attention/query/MatMul", Split("i2", 48), 2), "not a multiple"),
        (ByBatch(2, along=1), "no axis 1"),
        (ShardEmbedding(2, tables=("words",)), "no table 'words'"),
        (Spatial(2, dimension=5), "nothing to split"),
        (LowerCollective("ring"), "has no all-gather"),
    ],
)
def test_refusals(step, message):
    with pytest.raises(NotApplicable, match=message):
        example_case("encoder", step)


def test_refusals_of_whole_requests():
    ws, _, _ = example_case("encoder")
    with pytest.raises(NotApplicable, match="not distributed"):
        ws.compile("mpi")
    for ranks in (None, 0, 2.5, 10**6):
        with pytest.raises(InputError, match="ranks"):
            ws.optimize("mpi", ranks=ranks)
    ws.apply(ByBatch(64 * 64))
    with pytest.raises(NotApplicable, match="on the grid"):
        ws.apply(TensorParallel(2))
    with pytest.raises(InputError, match="run on this machine"):
        ws.compile("mpi")
    with pytest.raises(InputError, match="no option 'hosts'"):
        ws.compile("mpi", hosts="a")
