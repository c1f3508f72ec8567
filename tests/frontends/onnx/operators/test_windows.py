import numpy as np
import pytest
from single_node import Fed, fed, node_model

import workbench as wb
from support import MACHINE, normal
from workbench.analysis.products import products


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"strides": [2, 3]},
        {"strides": [2, 2], "pads": [1, 0, 2, 1], "output_padding": [1, 1]},
        {"dilations": [2, 3], "pads": [3, 0, 0, 2]},
        {"strides": [2, 3], "dilations": [2, 2], "group": 2},
        {"strides": [5, 4], "group": 4},
        {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 2], "auto_pad": "SAME_LOWER"},
        {"strides": [4, 5], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 2], "auto_pad": "VALID"},
        {"strides": [2, 2], "output_shape": [8, 12]},
        {"strides": [3, 2], "output_shape": [16, 15]},
    ],
    ids=str,
)
def test_conv_transpose(check, attributes):
    check("ConvTranspose", fed(2, 4, 5, 6), normal(4, 3, 3, 4), normal(3 * attributes.get("group", 1)), **attributes)


def test_conv_transpose_in_one_and_three_dimensions(check):
    check("ConvTranspose", fed(1, 16, 9), normal(16, 8, 16), strides=[8], pads=[4, 4], opset=7)
    check("ConvTranspose", fed(1, 2, 3, 4, 5), normal(2, 3, 2, 3, 2), strides=[2, 1, 2])


def test_conv_transpose_is_one_product_that_skips_the_zeros_between_inputs():
    model, _ = node_model("ConvTranspose", fed(1, 32, 100), normal(32, 16, 16), strides=[8], pads=[4, 4])
    ws = wb.load(model, machine=MACHINE)
    ws.optimize("cpu")
    assert sum(len(products(node.kernel)) for node in ws.graph.nodes.values()) == 1
    assert ws.cost().flops < 1.05 * (2 * 100 * 32 * 16 * 16)


@pytest.mark.parametrize("storage_order", [0, 1])
@pytest.mark.parametrize("shape", [(7,), (7, 6), (5, 6, 4)], ids=str)
def test_max_pool_indices_take_the_first_of_equal_elements(check, shape, storage_order):
    x, n = Fed(normal(2, 3, *shape).round()), len(shape)
    window = {"kernel_shape": [3] * n, "strides": [2] * n, "pads": [1] * 2 * n, "ceil_mode": 1}
    check("MaxPool", x, outputs=2, storage_order=storage_order, **window)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_pools(check, op):
    check(op, fed(2, 3, 9, 8), kernel_shape=[3, 2], strides=[2, 3], auto_pad="SAME_LOWER", opset=7)
    check(op, fed(2, 3, 9, 8), kernel_shape=[3, 2], dilations=[2, 1], pads=[1, 0, 2, 1])


def test_global_lp_pool(check):
    check("GlobalLpPool", fed(2, 3, 9, 8), p=3)


def test_max_unpool(check):
    places = Fed(np.random.default_rng(0).permutation(2 * 3 * 6 * 8)[: 2 * 3 * 3 * 4].reshape(2, 3, 3, 4))
    check("MaxUnpool", fed(2, 3, 3, 4), places, kernel_shape=[2, 2], strides=[2, 2], opset=9)


def test_col2im(check):
    check("Col2Im", fed(2, 12, 20), [7, 6], [3, 2], strides=[2, 1], dilations=[1, 2], pads=[1, 0, 1, 1])
