import numpy as np
import onnx
import pytest
from node_tests import cases, expected_failures, failure, surprise

import workbench as wb
from support import onnx_model
from workbench import onnx_backend

LEAST_SHARES = {"reference": 0.97, "cpu": 0.95}
PARTS = 16


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("target", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_exactly_the_listed_node_tests_fail(target, part):
    names = list(cases())[part::PARTS]
    surprises = [surprise(name, target, failure(name, target)) for name in names]
    assert names and not any(surprises), "\n".join(filter(None, surprises))


@pytest.mark.parametrize("target", LEAST_SHARES)
def test_the_list_of_failures_is_short_and_names_real_tests(target):
    assert set(expected_failures(target)) <= set(cases())
    assert 1 - len(expected_failures(target)) / len(cases()) >= LEAST_SHARES[target]


def test_the_backend_takes_inputs_by_place_or_by_name():
    model = onnx_model("g (float[n] a, float[n] b) => (float[n] sum, float[n] gap) { sum = Add(a, b) gap = Sub(a, b) }")
    prepared = onnx_backend.prepare(model, target="reference")
    assert prepared.run([[1, 2], [5, 7]])[1].tolist() == [-4, -5]
    assert prepared.run({"b": [1], "a": [3]})["gap"].tolist() == [2]
    assert onnx_backend.run_model(model, [[1], [2]], target="reference").sum.tolist() == [3]
    with pytest.raises(wb.WorkbenchError, match="1 were given"):
        prepared.run(np.zeros(2))
    with pytest.raises(wb.WorkbenchError, match="no device 'TPU'"):
        onnx_backend.prepare(model, "TPU")


def test_the_backend_runs_a_node_in_the_opset_that_is_asked_for():
    node, x = onnx.helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 4), np.float32)
    assert (onnx_backend.run_node(node, [x], target="reference").y == 1 / 4).all()
    assert (onnx_backend.run_node(node, [x], target="reference", opset_version=11).y == 1 / 8).all()
    assert onnx_backend.run_node(node, x, target="reference").y.shape == x.shape
