import math
from fractions import Fraction

import numpy as np
import pytest
from single_node import Fed, fed, node_model

import workbench as wb
from support import MACHINE, assert_same, normal, run_onnxruntime

REDUCTIONS = ["Sum", "Mean", "Prod", "Min", "Max", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(check, name):
    x = Fed(abs(normal(3, 4, 5)))
    check(f"Reduce{name}", x, axes=[0, 2], keepdims=0, opset=7)
    check(f"Reduce{name}", x, noop_with_empty_axes=1, opset=18)


@pytest.mark.parametrize("name", ["Mean", "L1", "L2"])
def test_integer_reductions(check, name):
    check(f"Reduce{name}", fed(3, 7, dtype=np.int32, scale=50), [1])


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
def test_softmax_flattens_before_opset_13(check, op):
    check(op, fed(3, 4, 5), opset=11)
    check(op, fed(3, 4, 5), axis=1, opset=13)


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
def test_ties(check, op):
    for last in (0, 1):
        check(op, fed(3, 40, 5, dtype=np.int32), axis=1, keepdims=last, select_last_index=last)


def test_top_k_in_each_opset(check):
    x = Fed(normal(3, 300).round(1))
    check("TopK", x, k=4, outputs=2, opset=9)
    check("TopK", x, [2], axis=0, largest=0, outputs=2, opset=11)


def test_normalisations(check):
    x, scale, bias = fed(2, 6, 4, 5), normal(6), normal(6, seed=1)
    check("InstanceNormalization", x, scale, bias, epsilon=0.1, opset=7)
    check("GroupNormalization", x, scale, bias, num_groups=3, opset=21)
    check("GroupNormalization", x, scale[:3], bias[:3], num_groups=3, opset=18)
    check("LRN", x, size=3, alpha=0.5, beta=0.6, opset=7)
    check("LpNormalization", x, p=1, axis=1, opset=7)
    check("MeanVarianceNormalization", x, axes=[1, 3], opset=9)


def test_batch_normalization(check):
    check("BatchNormalization", fed(2, 3, 4), *abs(normal(4, 3, 4)), spatial=0, opset=7)
    check("BatchNormalization", fed(2, 3, 4), *abs(normal(4, 3)), training_mode=1, momentum=0.7, outputs=3, opset=15)


def test_losses(check):
    labels = Fed(np.int64([[0, 3, -100, 1], [2, -100, 4, 4]]))
    check("SoftmaxCrossEntropyLoss", fed(2, 5, 4), labels, Fed(abs(normal(5))), ignore_index=-100, outputs=2, opset=13)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64])
def test_the_mean_of_integers_whose_sum_overflows(check, dtype):
    least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    rows = [[most, most - 1, most - 3], [least, least + 1, least + 3], [least, most, 0], [1, 2, 4]]
    exact = np.array([math.trunc(Fraction(sum(row), 3)) for row in rows], dtype)
    check("ReduceMean", Fed(np.array(rows, dtype)), [1], keepdims=0, expected=[exact], rtol=0, atol=0)


def test_outputs_without_names_do_not_put_an_old_batch_norm_in_training_mode():
    model, feed = node_model("BatchNormalization", fed(2, 3, 2), *[np.ones(3, np.float32)] * 4, opset=9)
    expected = run_onnxruntime(model, feed)
    model.graph.node[0].output.extend([""] * 4)
    assert_same(wb.load(model, machine=MACHINE).compile("reference")(feed), expected)
