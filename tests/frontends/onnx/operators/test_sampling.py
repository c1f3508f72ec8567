import itertools

import numpy as np
import pytest
from single_node import Fed, fed, run_node

from support import normal

IMAGES = fed(2, 3, 9, 11)
BOXES = np.float32([[0, 0, 10, 8], [2.3, 1.1, 4.2, 7.7], [-20, -13, 40, 30], [5, 5, 5, 5], [30, 30, 45, 45]])


@pytest.mark.parametrize(
    ("mode", "padding", "corners"),
    list(itertools.product(["linear", "nearest", "cubic"], ["zeros", "border", "reflection"], [0, 1])),
)
def test_grid_sample(check, mode, padding, corners):
    check("GridSample", IMAGES, fed(2, 4, 5, 2, scale=1.5), mode=mode, padding_mode=padding, align_corners=corners)


def test_grid_sample_in_a_volume_and_in_opset_16(check):
    check("GridSample", fed(1, 2, 4, 5, 6), fed(1, 2, 4, 5, 3))
    check("GridSample", IMAGES, fed(2, 4, 5, 2), mode="bicubic", opset=16)


def test_wild_coordinates_read_nothing_outside(target):
    grid = np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e10]).repeat(2).reshape(1, 1, 6, 2)
    ones = Fed(np.ones((1, 1, 3, 3), np.float32))
    (result,) = run_node("GridSample", ones, Fed(grid), mode="nearest", padding_mode="border", target=target)
    assert (result == 1).all()


@pytest.mark.parametrize(("mode", "ratio", "opset"), list(itertools.product(["avg", "max"], [0, 2], [10, 16])))
def test_roi_align(check, mode, ratio, opset):
    how = {"mode": mode, "sampling_ratio": ratio, "output_height": 3, "output_width": 2, "spatial_scale": 0.9}
    check("RoiAlign", IMAGES, Fed(BOXES), Fed([0, 1, 1, 0, 1]), opset=opset, **how)


def test_max_roi_pool(check):
    boxes = Fed(np.column_stack([np.float32([0, 1, 1, 0, 1]), BOXES]))
    check("MaxRoiPool", IMAGES, boxes, pooled_shape=[3, 2], spatial_scale=0.5)


def test_deformable_convolution(check):
    offsets, mask = fed(2, 2 * 6 * 2, 4, 5, scale=2), fed(2, 2 * 6, 4, 5)
    how = {"group": 2, "offset_group": 2, "strides": [2, 1], "pads": [1, 0, 1, 0]}
    check("DeformConv", fed(2, 4, 7, 6), normal(6, 2, 3, 2), offsets, normal(6), mask, opset=19, **how)
