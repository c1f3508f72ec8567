import math

import numpy as np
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
