"""Whichever blocks and threads a user chooses, the results stay the same."""

import ml_dtypes
import numpy as np
import pytest
from gpu_support import assert_close, on_every_generation
from random_graphs import softmax

import workbench as wb
from support import build, normal
from workbench.backends.gpu import function
from workbench.ops import Norm, Scan, Softmax
from workbench.transforms import MapThreads, Teams, Tiles

ERRORS = {np.float32: 4e-6, np.float16: 2e-3, ml_dtypes.bfloat16: 1e-2}


def attend(q, k, v):
    return (q @ k.transpose([0, 2, 1]) * 0.25).apply(Softmax((2,))) @ v


# Each is one kernel: the function, its meaning in NumPy, and its inputs' shapes, in which a size is named by its value.
KERNELS = {
    "map": (lambda a, b: a * b + a, lambda a, b: a * b + a, {"a": ["n67", 48], "b": [48]}),
    "rows": (lambda x: x.sum([1]), lambda x: x.sum(1), {"x": [44, "n301"]}),
    "columns": (lambda x: x.sum([0]), lambda x: x.sum(0), {"x": ["n301", 48]}),
    "softmax": (lambda x: x.apply(Softmax((1,))), lambda x: softmax(x, 1), {"x": ["n37", 200]}),
    "norm": (
        lambda x: x.apply(Norm((1,), 0.5)),
        lambda x: (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 0.5),
        {"x": [5, "n1001"]},
    ),
    "scan": (lambda x: x.apply(Scan("add", 1)), lambda x: x.cumsum(1), {"x": [5, "n1001"]}),
    "product": (lambda a, b: a @ b, np.matmul, {"a": ["n131", 328], "b": [328, 140]}),
    "attention": (
        attend,
        lambda q, k, v: softmax(q @ k.transpose(0, 2, 1) * 0.25, 2) @ v,
        {"q": [2, "n70", 40], "k": [2, "n261", 40], "v": [2, "n261", 72]},
    ),
}


def mapped(gpu, kernel, mapping, dtype=np.float32):
    traced, _, shapes = KERNELS[kernel]
    ws = build(traced, **{name: (dtype, shape) for name, shape in shapes.items()}, machine=gpu.machine)
    ws.optimize("gpu", skip=["MapThreads", "SplitReduction"])
    (name,) = ws.graph.nodes
    ws.apply(MapThreads(name, mapping))
    return ws


def check(gpu, kernel, mapping, dtype=np.float32):
    _, meaning, shapes = KERNELS[kernel]
    feed = {
        name: normal(*(int(str(extent).lstrip("n")) for extent in shape), dtype=dtype, seed=ord(name))
        for name, shape in shapes.items()
    }
    found = mapped(gpu, kernel, mapping, dtype).compile("gpu")(feed)["y"]
    assert_close(found, meaning(*(array.astype(np.float64) for array in feed.values())), ERRORS[dtype])


@pytest.mark.parametrize("kernel", ["map", "columns", "softmax", "scan"])
@pytest.mark.parametrize(
    "teams",
    [
        Teams(1, 32, 16, True, 8),
        Teams(4, 64, 2),
        pytest.param(Teams(96, 2, 4), marks=pytest.mark.sanitize),
        Teams(1024, 1, 1),
        pytest.param(Teams(16, 8, 4, True), marks=pytest.mark.sanitize),
        Teams(2, 64, 8, True),
    ],
    ids=str,
)
def test_teams(gpu, kernel, teams):
    check(gpu, kernel, teams)


@pytest.mark.parametrize("kernel", ["rows", "norm", "product", "attention"])
def test_teams_serve_any_kernel(gpu, kernel):
    check(gpu, kernel, Teams(8, 4))


@on_every_generation
@pytest.mark.parametrize(
    ("kernel", "tiles", "dtype"),
    [
        ("product", Tiles(64, 32, 2), np.float32),
        ("product", Tiles(128, 96, 4), np.float32),
        ("product", Tiles(128, 256, 3), np.float16),
        ("product", Tiles(64, 64, 8), ml_dtypes.bfloat16),
        ("attention", Tiles(128, 32, 3), np.float32),
        ("attention", Tiles(64, 128, 2), np.float16),
        ("attention", Tiles(128, 96, 3), ml_dtypes.bfloat16),
    ],
    ids=str,
)
def test_tiles(gpu, kernel, tiles, dtype):
    check(gpu, kernel, tiles, dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize(("tiles", "dtype"), [(Tiles(128, 64, 3, 2), np.float32), (Tiles(64, 96, 4, 8), np.float16)])
def test_tiles_that_a_cluster_shares(gpu, tiles, dtype):
    if gpu.machine.capability < 90:
        pytest.skip("this GPU has no clusters")
    check(gpu, "product", tiles, dtype)


@pytest.mark.parametrize(
    ("kernel", "mapping"), [("softmax", Teams(32, 4)), ("product", Tiles(64, 64)), ("attention", Tiles(64, 32))]
)
def test_indices_of_64_bits(gpu, monkeypatch, kernel, mapping):
    monkeypatch.setattr(function, "_NARROW_LIMIT", 0)
    check(gpu, kernel, mapping)


@pytest.mark.parametrize("gpu", ["a100"], indirect=True)
@pytest.mark.parametrize(
    ("kernel", "mapping", "message"),
    [
        ("map", Teams(1, 16), "32 to 1024 threads"),
        ("map", Teams(vector=3), "vector must be one of"),
        ("map", Tiles(), "tiles are for one product"),
        ("product", Tiles(stages=12), "of shared memory"),
        ("product", Tiles(split=2), "only on a GPU with clusters"),
    ],
)
def test_a_mapping_that_cannot_run_is_refused(gpu, kernel, mapping, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        mapped(gpu, kernel, mapping)
