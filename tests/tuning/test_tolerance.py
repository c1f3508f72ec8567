import numpy as np
import pytest

import workbench as wb
from support import build, labels, normal, relative_error
from workbench.analysis.cost import Cost
from workbench.backends.reference import ReferenceProgram
from workbench.ops import primitive
from workbench.transforms import MixPrecisions
from workbench.tuning.tolerance import CPU_LADDER, GPU_LADDER, Search


def chain(x, first, second, third):
    return primitive("tanh", primitive("tanh", x @ first) @ second) @ third


def network(machine="avx512-2core"):
    weights = {name: normal(512, 512, seed=seed) / 512**0.5 for seed, name in enumerate(["first", "second", "third"])}
    return build(chain, x=["rows", 512], sizes={"rows": 96}, machine=machine, **weights), weights


def formats(ws):
    return [label.split()[0] for label in labels(ws) if "matmul" in label]


@pytest.mark.parametrize(
    ("tolerance", "expected"), [(1e-6, {"matmul"}), (1e-3, {"int16"}), (0.1, {"int8"})], ids=["tight", "usual", "loose"]
)
def test_the_error_on_other_inputs_is_within_the_tolerance(tolerance, expected):
    ws, weights = network()
    ws.optimize("cpu", tolerance=tolerance, inputs={"x": normal(96, 512, seed=7)})
    assert {name.split("+")[0] for name in formats(ws)} == expected
    x = normal(33, 512, seed=8)
    exact = np.tanh(np.tanh(x.astype(np.float64) @ weights["first"]) @ weights["second"]) @ weights["third"]
    assert relative_error(ws.compile("cpu")({"x": x})["y"], exact) < tolerance
    assert ws.verify({"x": x}).ok


def test_a_sensitive_product_keeps_its_precision():
    """The second output is a small difference of large sums."""
    w = normal(512, 256)
    ws = build(lambda x, z, a, b: (x @ a, z @ b), x=[96, 512], z=[96, 512], a=w, b=w - w.mean(axis=0))
    ws.optimize("cpu", tolerance=1e-3, inputs={"x": normal(96, 512, seed=1), "z": normal(96, 512, seed=2) + 100})
    assert formats(ws) == ["int16", "matmul"]


def test_only_formats_that_the_machine_runs_faster_are_chosen():
    ws, _ = network("neon-8core")
    ws.optimize("cpu", tolerance=0.1, inputs={"x": normal(96, 512)})
    assert all(name.startswith("matmul") for name in formats(ws))


@pytest.mark.parametrize(
    ("target", "machine", "rung"), [("cpu", "avx512-2core", CPU_LADDER[0]), ("gpu", "h100", GPU_LADDER[0])]
)
def test_the_steps_of_a_rung_save_what_the_model_predicts_for_all_of_them(target, machine, rung):
    ws = wb.example("encoder", sizes={"batch_size": 8}, machine=machine)
    ws.optimize(target)
    savings = Search(ws.graph, ws.setting, [], ReferenceProgram).predict(rung)
    lowered = Cost(MixPrecisions(tuple(savings), 0, 0).apply(ws.graph, ws.setting), ws.setting)
    assert sum(savings.values()) == pytest.approx(ws.cost().seconds - lowered.seconds)
    assert lowered.seconds < ws.cost().seconds


def test_without_a_tolerance_precision_comes_back():
    ws, _ = network()
    ws.optimize("cpu", tolerance=1e-3, inputs={"x": normal(96, 512)})
    ws.optimize("cpu")
    assert all(name.startswith("matmul") for name in formats(ws))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [({"tolerance": 1e-3}, "real inputs"), ({"tolerance": 5, "inputs": {}}, "between 0 and 1")],
)
def test_refusals(arguments, complaint):
    ws, _ = network()
    with pytest.raises(wb.WorkbenchError, match=complaint):
        ws.optimize("cpu", **arguments)
    assert len(ws.history) == 1
