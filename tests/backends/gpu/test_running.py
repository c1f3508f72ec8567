"""Calling a GPU program: arrays on either side, streams and threads, errors, and the workspace's tools."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu_support import on_a_real_gpu, optimized

import workbench as wb
from support import assert_same, build, normal, onnx_model
from workbench.ops import Softmax, primitive

TABLE = normal(10, 8)
LOOKUP = "g (int64[n] ids, float[n, 8] x) => (float[n, 8] y) { rows = Gather(table, ids) y = Add(rows, x) }"
IDS, X = np.array([1, 9, -10, 4, 4]), normal(5, 8)
EXPECTED = {"y": TABLE[IDS] + X}


@pytest.fixture
def lookup(gpu):
    return optimized(wb.load(onnx_model(LOOKUP, table=TABLE), machine=gpu.machine))


def downloaded(gpu, outputs):
    assert not any(isinstance(array, np.ndarray) for array in outputs.values())
    return {name: gpu.download(array) for name, array in outputs.items()}


def test_numpy_in_gives_numpy_out(lookup):
    found = lookup({"ids": IDS.tolist(), "x": np.asfortranarray(X, np.float64)})
    assert type(found["y"]) is np.ndarray
    assert_same(found, EXPECTED)


FORMS = {
    "plain": lambda gpu, a: gpu.upload(a),
    "strided": lambda gpu, a: gpu.upload(np.stack([a, a], -1))[..., 0],
    "reversed": lambda gpu, a: gpu.upload(a[::-1].copy())[::-1],
    "transposed": lambda gpu, a: gpu.upload(a.T.copy()).T,
    "offset": lambda gpu, a: gpu.upload(np.insert(a, 0, 0))[1:].reshape(a.shape),
    "other width": lambda gpu, a: gpu.upload(a.astype(np.int32 if a.dtype.kind == "i" else np.float64)),
    "partly on the host": lambda gpu, a: a if a.dtype.kind == "i" else gpu.upload(a),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("form", FORMS)
def test_device_arrays_stay_on_the_device(gpu, lookup, form):
    found = lookup({"ids": FORMS[form](gpu, IDS), "x": FORMS[form](gpu, X)})
    assert_same(downloaded(gpu, found), EXPECTED)


def test_later_calls_overwrite_no_output(gpu, lookup):
    ids = gpu.upload(IDS)
    results = [lookup({"ids": ids, "x": gpu.upload(X + step)}) for step in range(4)]
    for step, found in enumerate(results):
        assert_same(downloaded(gpu, found), {"y": EXPECTED["y"] + step})


def test_an_output_shares_no_memory_with_an_input_or_a_weight(gpu):
    text = "g (float[5, 8] x) => (float[40] y, float[10, 8] z) { y = Reshape(x, flat) z = Identity(table) }"
    program, x = optimized(wb.load(onnx_model(text, table=TABLE, flat=[40]), machine=gpu.machine)), gpu.upload(X)
    for _ in range(2):
        found = program({"x": x})
        assert_same(downloaded(gpu, found), {"y": X.ravel(), "z": TABLE})
        found["y"][...], found["z"][...] = 0, 0


def test_a_parameter_that_changes_on_the_device_is_read_again(gpu):
    text = "g (float[n, 64] x, float[64, 64] w) => (float[n, 64] y) { e = Tanh(w) y = MatMul(x, e) }"
    default, own, x = normal(64, 64), normal(64, 64, seed=1), normal(3, 64)
    program, w = optimized(wb.load(onnx_model(text, w=default), machine=gpu.machine)), gpu.upload(own)
    for values in (own, own, -own):
        w[...] = gpu.upload(values)
        assert_same(downloaded(gpu, program({"x": gpu.upload(x), "w": w})), {"y": x @ np.tanh(values)})
    assert_same(program({"x": x}), {"y": x @ np.tanh(default)})


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    ("feed", "message"),
    [
        pytest.param(
            {"ids": IDS + 1, "x": X}, "index 10 is out of range for an axis of 10", marks=pytest.mark.sanitize
        ),
        ({"ids": IDS - 2**40, "x": X}, "out of range"),
        ({"ids": IDS + 0.5, "x": X}, "'ids'"),
        ({"ids": IDS, "x": X[:4]}, "n is 5 in 'ids'"),
        ({"ids": IDS}, "is missing"),
    ],
)
def test_bad_input_is_named_and_the_program_lives_on(gpu, lookup, feed, message, on_device):
    with pytest.raises(wb.WorkbenchError, match=message):
        lookup({name: gpu.upload(array) if on_device else array for name, array in feed.items()})
    assert_same(lookup({"ids": IDS, "x": X}), EXPECTED)


def test_too_little_device_memory(gpu):
    program = optimized(build(lambda x: x.unsqueeze([1]) * x, x=["n"], machine=gpu.machine))
    for length, message in [(1 << 18, "too little free memory"), (1 << 22, "blocks at these sizes")]:
        with pytest.raises(wb.WorkbenchError, match=message):
            program({"x": np.ones(length, np.float32)})
    assert program({"x": [1, 2]})["y"].tolist() == [[1, 2], [2, 4]]


def test_without_cupy_nothing_runs_on_the_cpu_instead(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    ws = wb.load(onnx_model(LOOKUP, table=TABLE), machine="h100")
    ws.optimize("gpu")
    with pytest.raises(wb.WorkbenchError, match=r"needs cupy.*pip install"):
        ws.compile("gpu")
    assert "KERNEL(" in ws.source("gpu")


def test_threads_may_share_a_program(gpu):
    def function(x):
        return (x - x.mean([0], keepdims=True)).apply(Softmax((1,)))

    ws = build(function, x=["n", 40], machine=gpu.machine)
    feeds = [{"x": normal(3 + seed % 2, 40, seed=seed)} for seed in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(ws.compile("gpu"), feeds))
    for feed, found in zip(feeds, results, strict=True):
        assert_same(found, ws.compile("reference")(feed))


@on_a_real_gpu
def test_work_is_ordered_on_the_callers_stream(gpu):
    """The input is still being computed when the program is called, and the two streams share its arena."""
    cupy, ws = gpu.cupy, build(lambda x: (x + 1.0) * 2.0 - x, x=[1 << 22], machine=gpu.machine)
    program, results = ws.compile("gpu"), []
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    for number in range(8):
        with streams[number % 2]:
            x = cupy.full(1 << 22, number, np.float32)
            for _ in range(30):
                x += 1
            results.append((program({"x": x})["y"] == number + 32).all())
    cupy.cuda.Device().synchronize()
    assert all(results)


@on_a_real_gpu
def test_torch_tensors_arrive_by_dlpack(gpu, lookup):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, device="cuda", requires_grad=True)
    found = lookup({"ids": torch.tensor(IDS, device="cuda"), "x": x})
    assert_same({"y": torch.from_dlpack(found["y"]).cpu().numpy()}, EXPECTED)


def smooth(a, b):
    b[1:-1] = a[:-2] + a[2:]
    a += b
    return a, b.sum()


@pytest.mark.parametrize("form", ["plain", "strided", "offset"])
def test_a_traced_function_writes_to_its_device_arguments(gpu, form):
    a, b = normal(70), normal(70, seed=1)
    program, given = optimized(wb.trace(smooth, a, b, machine=gpu.machine)), [FORMS[form](gpu, each) for each in (a, b)]
    for _ in range(2):
        (same, total), (_, expected) = program(*given), smooth(a, b)
        assert same is given[0] and total.item() == pytest.approx(expected, 1e-5)
        assert_same(downloaded(gpu, dict(enumerate(given))), {0: a, 1: b})


def test_device_arguments_that_overlap_are_refused(gpu):
    program, both = optimized(wb.trace(smooth, normal(70), normal(70), machine=gpu.machine)), gpu.upload(normal(140))
    with pytest.raises(wb.WorkbenchError, match="overlaps"):
        program(both[:70], both[4:74])
    assert program(first := both[:70], both[70:])[0] is first


def test_a_call_that_fails_leaves_its_device_arguments_alone(gpu):
    def add_some(a, places):
        a += a[places].sum()

    ws, a = wb.trace(add_some, X, IDS, machine=gpu.machine), gpu.upload(X)
    with pytest.raises(wb.WorkbenchError, match="out of range"):
        optimized(ws)(a, gpu.upload(IDS))
    with pytest.raises(wb.WorkbenchError, match='is on a GPU; compile it for "gpu"'):
        ws.compile("reference")(a, IDS % 5)
    np.testing.assert_array_equal(gpu.download(a), X)


def test_jit_takes_device_arrays(gpu):
    a, b = normal(70), normal(70, seed=1)
    same, _ = wb.jit(target="gpu")(smooth)(given := gpu.upload(a), gpu.upload(b))
    assert same is given
    assert_same(downloaded(gpu, {"a": given}), {"a": smooth(a, b)[0]})


def chain(gpu):
    return build(lambda x: primitive("tanh", x).sum([1]) * 2.0, x=["n", 50], sizes={"n": 100}, machine=gpu.machine)


def test_a_profile_times_each_kernel(gpu):
    measured = chain(gpu).profile({"x": normal(30, 50)}, "gpu", runs=3)
    assert measured.samples.shape == (3, 3) and (measured.samples > 0).all()
    assert measured.call_samples.shape == (3,) and (measured.call_samples > 0).all()


def test_verify(gpu):
    (ws := chain(gpu)).optimize("gpu")
    assert ws.verify(target="gpu").ok
    assert not ws.verify(target="gpu", tolerance=1e-12).ok


def test_every_tool_takes_a_feed_on_the_device(gpu):
    x, w = normal(128, 256), normal(256, 256)
    ws, feed = build(lambda x, w: x @ w, x=list(x.shape), w=w, machine=gpu.machine), {"x": gpu.upload(x)}
    assert_same(ws.cutout("matmul", feed, "gpu").inputs, {"x": x})
    ws.optimize("gpu", tolerance=1e-2, inputs=feed)
    assert 1e-5 < ws.verify(feed, "gpu").error < 1e-2
    assert ws.profile(feed, "gpu", runs=1).copy_seconds == 0


def test_tuning_keeps_results(gpu):
    (ws := chain(gpu)).optimize("gpu")
    ws.tune(seconds=1)
    x = normal(30, 50)
    assert_same(ws.compile("gpu")({"x": x}), {"y": 2 * np.tanh(x).sum(1)})


def test_saved_work_gives_the_same_code_and_results(gpu, tmp_path):
    ws = build(lambda x, w: (x @ w).apply(Softmax((1,))), x=["n", 64], w=normal(64, 96), machine=gpu.machine)
    program, feed = optimized(ws), {"x": normal(33, 64)}
    ws.save(tmp_path / "study.wbench")
    again = wb.open(tmp_path / "study.wbench")
    assert again.machine == ws.machine and again.compile("gpu").source == program.source
    assert_same(again.compile("gpu")(feed), program(feed), 0, 0)
    assert_same(again.compile("reference")(feed), program(feed))
