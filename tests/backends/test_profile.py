import json

import numpy as np
import pytest

import workbench as wb
from support import build, normal
from workbench.backends.profile import Comparison, Profile
from workbench.ops import primitive
from workbench.transforms import Everywhere, FuseElementwise


def chain():
    return build(lambda x: primitive("tanh", primitive("tanh", x)) * 2.0, x=["n"], sizes={"n": 100})


def with_calls(*seconds):
    calls = np.array(seconds, float)
    return Profile(chain().cost(), "cpu", calls[:, None] * [0.2, 0.3, 0.1], calls)


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_a_profile_is_for_the_feed(target):
    ws = chain()
    measured = ws.profile({"x": normal(1000)}, target, threads=1, runs=7)
    assert measured.samples.shape == (7, 3) and ws.profiles[0, target] is measured
    assert (measured.samples > 0).all() and (measured.samples.sum(axis=1) <= measured.call_samples).all()
    assert [(each.name, each.bytes) for each in measured.kernels] == [("tanh", 8000), ("tanh_1", 8000), ("mul", 8000)]
    assert sorted((each.label, each.calls) for each in measured.by_code) == [("mul", 1), ("tanh", 2)]
    for runs in (0, 1.5):
        with pytest.raises(wb.WorkbenchError, match="runs must be"):
            ws.profile(target=target, runs=runs)


def test_spread_and_noise():
    steady, scattered = with_calls(10, 10.1, 50, 10, 9.9, 10, 10.1, 10), with_calls(8, 12, 10, 9, 11)
    assert not steady.noisy and "noisy" not in repr(steady)
    assert scattered.spread == pytest.approx(0.2) == scattered.kernels[0].spread and scattered.noisy
    assert "spread 20%; the machine was noisy" in repr(scattered)
    assert not with_calls(1).noisy


def test_versions_are_compared():
    ws = chain()
    ws.apply(Everywhere(FuseElementwise))
    ws.name_version("fused")
    comparison = ws.compare(runs=6, threads=1)
    assert {title: each.samples.shape for title, each in comparison.items()} == {
        "0: As loaded": (6, 3),
        "1: fused": (6, 1),
    }
    assert list(ws.compare("fused", 0, runs=1, threads=1)) == ["1: fused", "0: As loaded"]
    assert ws.history.current.number == 1


def test_a_difference_within_the_spread_is_said_to_be():
    runs = {"first": with_calls(9.8, 10, 10.2), "like": with_calls(9.7, 9.9, 10.1), "fast": with_calls(5, 5, 5)}
    comparison = Comparison(runs)
    assert comparison.speedups["fast"] == 2
    assert [line.endswith("(within the spread)") for line in repr(comparison).splitlines()[1:]] == [False, True, False]


def test_the_chrome_trace_nests_kernels_in_calls(tmp_path):
    with_calls(1e-3, 2e-3).chrome_trace(tmp_path / "trace.json")
    events = [each for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    assert [each["name"] for each in events[4:]] == ["run 1", "tanh", "tanh_1", "mul"]
    spans = [(1000, 2000), (1400, 400), (1800, 600), (2400, 200)]
    np.testing.assert_allclose([(each["ts"], each["dur"]) for each in events[4:]], spans)
    with pytest.raises(wb.WorkbenchError, match="cannot write"):
        with_calls(1).chrome_trace(tmp_path / "missing" / "trace.json")
