"""Maps, reductions, scatters, scans, sorts and control flow, against NumPy and ONNX Runtime."""

import numpy as np
import pytest
from gpu_support import assert_close, assert_gpu_runs_to, on_a_real_gpu, optimized
from random_graphs import softmax

import workbench as wb
from support import assert_same, build, normal, onnx_model, relative_error, run_onnxruntime
from workbench.ops import ArgReduce, Norm, Scan, Softmax, Sort, Tensor, concat
from workbench.ops.control import Trip, branch, loop
from workbench.ops.scatter import ScatterElements
from workbench.transforms import MapThreads, SplitSerialStages, Teams

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def mapped(ws, teams):
    for name in list(ws.graph.nodes):
        ws.apply(MapThreads(name, teams))
    return ws.compile("gpu")


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, np.int64])
def test_a_map_at_every_remainder(gpu, dtype):
    inputs = {"x": (dtype, ["m", "n"]), "row": (dtype, ["n"])}
    program = optimized(build(lambda x, row: x * x + row, **inputs, sizes={"m": 512, "n": 1024}, machine=gpu.machine))
    for m, n in [(0, 4), (1, 1), (3, 7), (5, 64), (3, 1030)]:
        x, row = (normal(m, n) * 9).astype(dtype), (normal(n) * 9).astype(dtype)
        assert_same(program({"x": x, "row": row}), {"y": x * x + row}, 0, 0)


@pytest.mark.parametrize("dtype", [pytest.param(np.float32, marks=pytest.mark.sanitize), np.float64, np.bool_])
def test_transposes(gpu, dtype):
    inputs = {"x": (dtype, [2, "m", "n"]), "sizes": {"m": 512, "n": 512}}
    program = optimized(build(lambda x: x.transpose([0, 2, 1]), **inputs, machine=gpu.machine))
    for shape in [(2, 1, 1), (2, 64, 32), (2, 37, 130), (2, 3, 0)]:
        x = (np.abs(normal(*shape)) * 3 // 1).astype(dtype)
        assert_same(program({"x": x}), {"y": x.transpose(0, 2, 1)}, 0, 0)


@pytest.mark.parametrize("typical", [8, 4096])
@pytest.mark.parametrize("axes", [(0,), (2,), pytest.param((0, 2), marks=pytest.mark.sanitize), (0, 1, 2)])
def test_reductions_along_any_axes_keep_nan(gpu, axes, typical):
    inputs = {"x": ["a", 3, "c"], "sizes": {"a": typical, "c": typical}}
    program = optimized(build(lambda x: (x.sum(axes), x.reduce("max", axes)), **inputs, machine=gpu.machine))
    for rows, length in [(1, 1), (5, 15), (40, 64), (5, 1083)]:
        x = normal(rows, 3, length)
        x[-1, 1, -1] = np.nan if length == 15 else 0
        assert_same(program({"x": x}), {"y0": x.sum(axes), "y1": x.max(axes)}, atol=1e-4)


@pytest.mark.parametrize(("shape", "axes"), [((2_000_000,), (0,)), ((200_000, 16), (0,))])
def test_long_sums_do_not_drift(gpu, shape, axes):
    x = np.full(shape, 0.1, np.float32)
    program = optimized(build(lambda x: x.sum(axes), x=list(shape), machine=gpu.machine))
    assert relative_error(program({"x": x})["y"], x.sum(axes, np.float64)) < 2e-5


@pytest.mark.sanitize
@pytest.mark.parametrize("columns", [37, 768, 20_000, "n"])
def test_softmax_and_norm_at_the_extremes(gpu, columns):
    def both(x):
        return x.apply(Softmax((1,))), x.apply(Norm((1,), 1e-5))

    program = optimized(build(both, x=["rows", columns], machine=gpu.machine))
    for length in [31, 5001] if columns == "n" else [columns]:
        x = normal(6, length)
        x[0], x[1], x[2, :30], x[3] = x[0] + 300, 7.0, -np.inf, x[3] * 1e4
        wide, found = x.astype(np.float64), program({"x": x})
        assert_close(found["y0"], softmax(wide, 1), 1e-6)
        assert_close(found["y1"], (wide - wide.mean(1)[:, None]) / np.sqrt(wide.var(1)[:, None] + 1e-5), 3e-5)


def test_nan_and_then_the_first_of_equals_win_an_arg_reduction(gpu):
    def both(x):
        return x.apply(ArgReduce("max", 1)), x.apply(ArgReduce("min", 0))

    x = normal(70, 1037).round()
    x[3, 900], x[3, 1000], x[60, 900], x[5] = np.nan, np.nan, np.nan, -np.inf
    ws = build(both, x=list(x.shape), machine=gpu.machine)
    assert_gpu_runs_to(ws, ({"x": x}, {"y0": x.argmax(1), "y1": x.argmin(0)}))


@pytest.mark.parametrize(
    ("combine", "function", "dtype"),
    [
        pytest.param("add", np.add, np.float32, marks=pytest.mark.sanitize),
        ("add", np.add, np.int64),
        ("add", np.add, np.float16),
        ("max", np.maximum, np.float64),
        pytest.param("mul", np.multiply, np.int8, marks=pytest.mark.sanitize),
        (None, None, np.float32),
    ],
)
@pytest.mark.parametrize("teams", [Teams(32, 1), Teams(64, 1, blocks=3)], ids=["block", "grid"])
def test_scatters_with_repeated_indices(gpu, combine, function, dtype, teams):
    """With nothing to combine by, the last update wins, as in NumPy."""
    indices = np.random.default_rng(0).integers(-7, 7, (300, 5))
    x, updates = (normal(7, 5) * 3).round().astype(dtype), ((normal(300, 5) * 2).round() * 2 + 1).astype(dtype)
    expected, places = x.copy(), (indices, np.arange(5))
    if function:
        function.at(expected, places, updates)
    else:
        expected[places] = updates
    feed = {"x": x, "indices": indices, "updates": updates}
    inputs = {name: (array.dtype, array.shape) for name, array in feed.items()}

    def scatter(x, indices, updates):
        return x.apply(ScatterElements(0, combine), indices, updates)

    program = mapped(build(scatter, **inputs, machine=gpu.machine), teams)
    with pytest.raises(wb.WorkbenchError, match="index 7 is out of range for an axis of 7"):
        program(feed | {"indices": indices + 1})
    assert_same(program(feed), {"y": expected}, 0, 0)


@pytest.mark.sanitize
@pytest.mark.parametrize("axis", [0, 1])
def test_scans(gpu, axis):
    program = optimized(build(lambda x: x.apply(Scan("add", axis)), x=(np.int32, ["m", "n"]), machine=gpu.machine))
    for shape in [(1, 1), (3, 1500), (70, 33), (0, 2)]:
        x = (normal(*shape) * 9).astype(np.int32)
        assert_same(program({"x": x}), {"y": x.cumsum(axis, np.int32)})


@pytest.mark.parametrize("teams", [Teams(64, 2), Teams(8, 8, across=True)], ids=["within", "across"])
def test_a_team_shares_a_scan_that_is_exclusive_and_reversed(gpu, teams):
    text = "g (int64[m, n] x) => (y) { y = CumSum<exclusive=1, reverse=1>(x, axis) }"
    model = onnx_model(text, axis=np.array(1))
    program = mapped(wb.load(model, machine=gpu.machine), teams)
    for shape in [(1, 1), (3, 5), (11, 333), (2, 0)]:
        feed = {"x": (normal(*shape) * 1e12).astype(np.int64)}
        assert_same(program(feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize(
    ("length", "count", "descending", "teams"),
    [
        pytest.param(40, None, False, Teams(32, 2), marks=pytest.mark.sanitize),
        ("n", None, True, Teams(64, 1, blocks=3)),
        (300, 5, True, None),
        (2100, 8, True, None),
    ],
)
def test_sort_is_stable_like_numpys(gpu, length, count, descending, teams):
    def sort(x):
        return tuple(Tensor.all_of(x.graph, Sort(0, descending, count), x))

    x = normal(77 if length == "n" else length, 3).round(1)
    x[[3, 9, 20, 21], 1] = np.nan, np.inf, -np.inf, np.nan
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if descending else ranks, 0, kind="stable")[:count]
    ws = build(sort, x=[length, 3], machine=gpu.machine)
    found = (mapped(ws, teams) if teams else optimized(ws))({"x": x})
    assert_same(found, {"y0": np.take_along_axis(x, order, 0), "y1": order}, 0, 0)


def scattered(x, places):
    result = np.zeros_like(x)
    result[places] = x
    return result


@pytest.mark.parametrize(
    "function", [np.cumsum, np.argmax, np.sort, pytest.param(scattered, marks=pytest.mark.sanitize)]
)
def test_the_whole_gpu_shares_one_long_row(gpu, function):
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-99, 99, 1500).astype(np.int8), rng.integers(0, 1500, 1500)][: 1 + (function is scattered)]
    ws = wb.trace(lambda *operands: function(*operands), *arrays, machine=gpu.machine)
    ws.optimize("gpu", skip=["SplitSerialStages", "MapThreads"])
    ws.apply(SplitSerialStages(list(ws.graph.nodes)[-1], 4))
    np.testing.assert_array_equal(mapped(ws, Teams(64, 1, blocks=17))(*arrays), function(*arrays))


@pytest.mark.parametrize(
    "node",
    [
        "Conv<group=6, pads=[1,1,1,1]>(x, k)",
        "MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(x)",
        "GlobalAveragePool(x)",
        "NonZero(x)",
    ],
)
def test_operators_on_images(gpu, node):
    model = onnx_model(f"g (float[n,6,h,w] x) => (y) {{ y = {node} }}", k=normal(6, 1, 3, 3))
    feed = {"x": normal(2, 6, 11, 19).round()}
    assert_same(optimized(wb.load(model, machine=gpu.machine))(feed), run_onnxruntime(model, feed))


@pytest.mark.sanitize
def test_locals_that_outgrow_shared_memory(gpu):
    program = mapped(build(lambda x: x.apply(Softmax((1,))), x=["m", "n"], machine=gpu.machine), Teams(32, 2))
    for x in (normal(3, 70_001), normal(3, 5)):
        assert_close(program({"x": x})["y"], softmax(x.astype(np.float64), 1), 1e-6)


@pytest.mark.sanitize
def test_no_index_fits_an_empty_axis(gpu):
    model = onnx_model("g (float[n, 8] x, int64[m] i) => (y) { y = Gather(x, i) }")
    program = optimized(wb.load(model, machine=gpu.machine))
    with pytest.raises(wb.WorkbenchError, match="out of range"):
        program({"x": normal(0, 8), "i": [0]})
    assert program({"x": normal(0, 8), "i": np.zeros(0, int)})["y"].shape == (0, 8)


@on_a_real_gpu
def test_an_array_of_more_than_four_billion_elements(gpu):
    shape = (65_537, 65_540)
    if gpu.cupy.cuda.Device().mem_info[0] < 4 * shape[0] * shape[1]:
        pytest.skip("this GPU has too little free memory")
    program = optimized(build(lambda x: (x + x, x.reduce("max", [1])), x=(np.int8, ["m", "n"]), machine=gpu.machine))
    x = gpu.cupy.zeros(shape, np.int8)
    x[-1, -1], x[40_000, 7] = 5, 3
    doubled, peaks = program({"x": x}).values()
    assert (doubled[-1, -1], doubled[40_000, 7], doubled.sum()) == (10, 6, 16)
    assert (peaks[-1], peaks[40_000], peaks.sum()) == (5, 3, 8)


def test_a_loop_carries_stacks_and_captures(gpu):
    def powers(x):
        def step(body, trip, state):
            return Trip([state[0] * body.capture(x)], [state[0].sum()])

        return tuple(loop(x.graph, x.shape[0], [x], step))

    program = optimized(build(powers, x=["n"], machine=gpu.machine))
    for x in (normal(3), normal(0), normal(5)):
        sums = np.float32([np.sum(x ** (k + 1)) for k in range(len(x))])
        assert_same(program({"x": x}), {"y0": x ** (len(x) + 1), "y1": sums})


def test_a_carried_value_may_grow_until_a_condition_fails(gpu):
    def doubled(x):
        def step(body, trip, state):
            longer = concat([state[0], state[0]], 0)
            return Trip([longer], condition=longer.sum() < 20.0)

        return loop(x.graph, 100, [x], step)[0] + 1.0

    assert optimized(build(doubled, x=[2], machine=gpu.machine))({"x": [1, 2]})["y"].tolist() == [2, 3] * 8


def test_branches_may_differ_in_shape(gpu):
    def choose(x):
        (chosen,) = branch(x.sum() > 0.0, lambda b: [b.capture(x)], lambda b: [concat([b.capture(x)] * 2, 0)])
        return -chosen

    program = optimized(build(choose, x=[2], machine=gpu.machine))
    assert program({"x": [1, 2]})["y"].tolist() == [-1, -2]
    assert program({"x": [1, -2]})["y"].tolist() == [-1, 2, -1, 2]


def test_names_from_a_model_stay_text_in_generated_code(gpu):
    model = onnx_model("g (float[n,4] x) => (float[n,4] y) { y = Relu(x) }")
    model.graph.node[0].name = "*/ #error injected /* \\\n??/ é"
    for dimension, name in zip(model.graph.input[0].type.tensor_type.shape.dim, ["class", "in0; /*"], strict=True):
        dimension.dim_param = name
    x = normal(3, 5)
    assert_gpu_runs_to(wb.load(model, machine=gpu.machine), ({"x": x}, {"y": np.maximum(x, 0)}))
