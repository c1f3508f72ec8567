import itertools

import numpy as np
import pytest
from single_node import Fed, fed

COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
IMAGE = fed(2, 3, 5, 8)


def scales(*spatial):
    return np.float32([1, 1, *spatial])


@pytest.mark.parametrize(("coordinates", "rounding"), list(itertools.product(COORDINATES, ROUNDINGS)))
def test_nearest(check, coordinates, rounding):
    how = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    check("Resize", IMAGE, None, scales(3, 0.5), **how)
    check("Resize", IMAGE, None, None, [2, 3, 1, 13], **how)


@pytest.mark.parametrize(("coordinates", "mode"), list(itertools.product(COORDINATES, ["linear", "cubic"])))
def test_interpolation(check, coordinates, mode):
    check("Resize", IMAGE, None, scales(1.7, 0.7), mode=mode, coordinate_transformation_mode=coordinates)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiasing(check, mode):
    check("Resize", fed(2, 3, 21, 16), None, None, [2, 3, 5, 7], mode=mode, antialias=1, exclude_outside=1)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_aspect_ratio(check, policy):
    check("Resize", IMAGE, None, None, [7, 7], axes=[2, 3], mode="linear", keep_aspect_ratio_policy=policy)


def test_crop_with_a_region_that_is_data(check):
    region = Fed(np.float32([0, 0, -0.2, 0.3, 1, 1, 0.9, 1.3]))
    how = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    check("Resize", fed(2, 3, 5, 9), region, None, [2, 3, 4, 6], mode="linear", **how)


def test_a_scale_that_float32_cannot_hold(check):
    check("Resize", fed(1, 2, 10, 30), None, scales(0.7, 0.7), mode="linear")


def test_integers_are_repeated_exactly(check):
    check("Resize", fed(1, 2, 3, 4, dtype=np.int32, scale=1e8), None, scales(2, 1.5))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets(check, mode):
    check("Resize", IMAGE, scales(2.5, 0.6), mode=mode, opset=10)
    check("Upsample", IMAGE, scales(2, 1.5), mode=mode, opset=9)
    check("Upsample", IMAGE, scales=[1.0, 1.0, 3.0, 2.0], mode=mode, opset=7)
    check("Resize", IMAGE, np.float32([]), np.float32([]), [2, 3, 7, 7], mode=mode, opset=11)
