"""Random attributes and shapes, against ONNX Runtime. What it refuses is left out."""

import numpy as np
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from single_node import check_node, fed, node_model

from support import normal, run_onnxruntime

many = settings(max_examples=25, suppress_health_check=list(HealthCheck))


def integers(low, high, count):
    return st.lists(st.integers(low, high), min_size=count, max_size=count)


def agrees(op, *inputs, **options):
    try:
        answer = run_onnxruntime(*node_model(op, *inputs, **options))
    except Exception:
        assume(False)
    assume(all(array.size for array in answer.values()))
    check_node(op, *inputs, target="reference", expected=list(answer.values()), **options)


@st.composite
def windows(draw):
    """An input's shape, and the attributes of a window that fits it."""
    count = draw(st.integers(1, 2))
    window = {name: draw(integers(1, 3, count)) for name in ("kernel_shape", "strides")}
    if mode := draw(st.sampled_from([None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER"])):
        # Where the stride exceeds the window, ONNX Runtime's pools pad by a negative amount.
        window |= {"auto_pad": mode, "strides": list(map(min, window["kernel_shape"], window["strides"]))}
    else:
        pads = [draw(st.integers(0, size - 1)) for size in window["kernel_shape"] * 2]
        window |= {"pads": pads, "dilations": draw(integers(1, 3, count))}
    return (2, 4, *draw(integers(7, 11, count))), window


@many
@given(windows(), st.sampled_from([1, 2, 4]), st.booleans())
def test_convolutions(case, group, transposed):
    shape, window = case
    weights = normal(4, 4 // group, *window["kernel_shape"])
    agrees("ConvTranspose" if transposed else "Conv", fed(*shape), weights, normal(4), group=group, **window)


@many
@given(windows(), st.integers(0, 1), st.integers(0, 1))
def test_pools(case, ceil_mode, flag):
    shape, window = case
    ceil_mode *= "auto_pad" not in window
    agrees("AveragePool", fed(*shape), ceil_mode=ceil_mode, count_include_pad=flag, **window)
    agrees("MaxPool", fed(*shape), ceil_mode=ceil_mode, storage_order=flag, outputs=2, **window)


BOUNDS = st.integers(-9, 9) | st.sampled_from([-(2**63), -(2**31), 2**62])


@many
@given(BOUNDS, BOUNDS, st.sampled_from([-3, -1, 1, 2, 2**40]), st.integers(-2, 1))
def test_slices(start, end, step, axis):
    agrees("Slice", fed(5, 7), [start], [end], [axis], [step])


@many
@given(integers(-2, 3, 4), st.sampled_from(["constant", "edge", "reflect", "wrap"]))
def test_pads(pads, mode):
    agrees("Pad", fed(8, 9), pads, mode=mode)


@many
@given(
    integers(2, 12, 2),
    integers(1, 16, 2),
    st.sampled_from(["linear", "cubic"]),
    st.sampled_from(["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]),
    st.integers(0, 1),
    st.booleans(),
)
def test_resizes(old, new, mode, coordinates, exclude, by_scale):
    how = {"mode": mode, "coordinate_transformation_mode": coordinates, "exclude_outside": exclude * (mode == "cubic")}
    amounts = [np.float32([1, 1, *(n / 4 for n in new)])] if by_scale else [None, [1, 2, *new]]
    agrees("Resize", fed(1, 2, *old), None, *amounts, **how)
