import math

import numpy as np
import onnxruntime
import pytest
from single_node import Fed, fed, run_node

import workbench as wb
from support import MACHINE, onnx_model

COUNT = 20_000


def distance_from(distribution, samples):
    """Kolmogorov and Smirnov's statistic, scaled so that chance exceeds 1.95 once in a thousand times."""
    cumulative = np.array([distribution(value) for value in np.sort(samples.ravel())])
    return abs(cumulative - np.linspace(0, 1, samples.size)).max() * math.sqrt(samples.size)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_distributions(target, dtype):
    like = fed(COUNT // 50, 50, dtype=dtype)
    (uniform,) = run_node("RandomUniformLike", like, low=-1.0, high=3.0, seed=1.0, target=target)
    (normal,) = run_node("RandomNormalLike", like, mean=2.0, scale=3.0, seed=2.0, target=target)
    assert uniform.dtype == normal.dtype == dtype
    assert distance_from(lambda v: (v + 1) / 4, uniform) < 1.95
    assert distance_from(lambda v: (1 + math.erf((v - 2) / 3 / math.sqrt(2))) / 2, normal) < 1.95
    assert abs(np.corrcoef(normal.ravel()[1:], normal.ravel()[:-1])[0, 1]) < 0.03


def test_a_seed_fixes_the_values_on_every_target():
    def draw(seed, target):
        return run_node("RandomUniformLike", fed(5, 7), seed=seed, symbolic=True, target=target)[0]

    assert (draw(3.0, "reference") == draw(3.0, "cpu")).all()
    assert (draw(3.0, "reference") != draw(3.5, "reference")).all()


def test_nodes_without_a_seed_are_independent_after_optimisation():
    text = "g (float[n] x) => (float[n] y) { a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b) }"
    ws = wb.load(onnx_model(text), machine=MACHINE)
    ws.optimize("cpu")
    assert ws.compile("reference")({"x": np.zeros(COUNT)})["y"].var() == pytest.approx(2, rel=0.05)


def noisy():
    text = "g (float[n, 8] x) => (float[n, 8] y) { noise = RandomNormalLike(x) y = Mul(x, noise) }"
    return wb.load(onnx_model(text), machine=MACHINE), {"x": np.ones((4, 8), np.float32)}


def test_without_a_seed_every_run_draws_afresh(target):
    ws, feed = noisy()
    ws.optimize("cpu")
    program = ws.compile(target)
    assert len(np.unique([program(feed)["y"] for _ in range(3)])) > 90
    with wb.seeded(7):
        first, second = program(feed)["y"], ws.compile("reference")(feed)["y"]
    np.testing.assert_allclose(first, second, atol=1e-5)
    with wb.seeded(8):
        assert (program(feed)["y"] != first).all()
    assert ws.verify(feed, target=target).ok
    with pytest.raises(wb.WorkbenchError, match="a seed is a whole number"), wb.seeded(-1):
        program(feed)


def test_fresh_draws_outlast_saving_and_export(tmp_path):
    ws, feed = noisy()
    ws.optimize("cpu")
    ws.save(tmp_path / "study.wbench")
    program = wb.open(tmp_path / "study.wbench").compile("reference")
    assert (program(feed)["y"] != program(feed)["y"]).all()
    ws.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert (session.run(None, feed)[0] != session.run(None, feed)[0]).all()


def test_a_backward_pass_sees_the_numbers_that_the_forward_pass_drew():
    text = """g (float[8] x, int64 trips) => (float loss) {
        y = Loop(trips, "", x) <body = step (int64 i, bool going, float[8] v) => (bool again, float[8] w) {
            again = Identity(going)
            noise = RandomUniformLike <low = 1.0, high = 2.0> (v)
            w = Mul(v, noise)
        }>
        loss = ReduceSum <keepdims = 0> (y)
    }"""
    program = wb.load(onnx_model(text), machine=MACHINE).gradient(of="loss", wrt=["x"]).compile("reference")
    found = program({"x": np.ones(8, np.float32), "trips": 3})
    assert found["x_grad"].sum() == pytest.approx(found["loss"], rel=1e-5)


def test_each_trip_of_a_loop_draws_afresh():
    text = """g (int64 trips) => (float[n, 8] y) {
        y = Loop(trips, "") <body = step (int64 i, bool going) => (bool again, float[8] noise) {
            again = Identity(going)
            noise = RandomNormal <shape = [8], seed = 1.0> ()
        }>
    }"""
    ws = wb.load(onnx_model(text), machine=MACHINE)
    ws.optimize("cpu")
    assert len(np.unique(ws.compile("reference")({"trips": 5})["y"])) == 5 * 8


def test_bernoulli_and_multinomial(target):
    chances = np.float32([0, 0.2, 0.8, 0])
    (coins,) = run_node("Bernoulli", Fed(np.tile(chances, (COUNT, 1))), seed=0.0, target=target)
    with np.errstate(divide="ignore"):
        (classes,) = run_node("Multinomial", Fed(np.log(chances)[None] + 5), sample_size=COUNT, seed=0.0, target=target)
    for shares in (coins.mean(0), np.bincount(classes[0], minlength=4) / COUNT):
        np.testing.assert_allclose(shares, chances, rtol=0.05)


def test_dropout_in_training(target):
    x = fed(COUNT)
    y, kept = run_node("Dropout", x, Fed(np.float32(0.75)), Fed(True), seed=1, outputs=2, target=target)
    assert kept.mean() == pytest.approx(0.25, abs=0.01)
    np.testing.assert_array_equal(y, 4 * x.array * kept)
    y, kept = run_node("Dropout", x, Fed(np.float32(0.75)), Fed(False), outputs=2, target=target)
    assert kept.all() and (y == x.array).all()
