import numpy as np
import onnx
import pytest
from steps import assert_refuses

import workbench as wb
from support import MACHINE, build, labels, normal, run_onnxruntime
from workbench.ops import Sort, Tensor
from workbench.transforms import SortInVectors


def any_bits(dtype, shape):
    """Of floats: both signs of NaN, with payloads."""
    values = np.random.default_rng(0).integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]
    if values.dtype.kind == "f":
        values.flat[:6] = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan]
    return values


def sorting(dtype, shape, axis, part=0):
    return build(lambda x: Tensor.all_of(x.graph, Sort(axis), x)[part], x=(dtype, list(shape)))


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "in_blocks"),
    [
        (np.float32, (37, 100), 1, False),
        (np.float32, (2, 9), 0, False),
        (np.float32, (300,), 0, True),
        (np.float64, (1, 129, 2), 1, True),
        (np.int64, (40, 8), 1, False),
        (np.uint32, (3, 5), 1, False),
        (np.int8, (33, 70), 0, False),
        pytest.param(np.float32, (70_001,), 0, True, marks=pytest.mark.slow),
    ],
)
def test_a_network_sorts_like_numpy_and_keeps_every_bit(dtype, shape, axis, in_blocks):
    ws, x = sorting(dtype, shape, axis), any_bits(dtype, shape)
    ws.apply(SortInVectors("sort"))
    assert ("merge in blocks" in labels(ws)) == in_blocks
    ws.optimize("cpu")
    for target in ("cpu", "reference"):
        (found,) = ws.compile(target)({"x": x}).values()
        np.testing.assert_array_equal(found, np.sort(x, axis))
        bits = f"u{x.itemsize}"
        np.testing.assert_array_equal(np.sort(found.view(bits), axis), np.sort(x.view(bits), axis))


def test_any_number_of_rows_and_the_export(tmp_path):
    ws = build(lambda x: Tensor.all_of(x.graph, Sort(1), x)[0], x=["n", 50], sizes={"n": 100})
    ws.optimize("cpu")
    assert "Sort in vectors" in str(ws.history)
    for rows in (0, 1, 19):
        np.testing.assert_array_equal(ws.compile("cpu")({"x": (x := normal(rows, 50))})["y"], np.sort(x))
    ws.export(tmp_path / "sort.onnx")
    np.testing.assert_array_equal(run_onnxruntime(onnx.load(tmp_path / "sort.onnx"), {"x": x})["y"], np.sort(x))


def test_a_stable_sort_keeps_its_zeros_in_order():
    x = np.copysign(0, normal(100, 50))
    ws = wb.trace(lambda x: np.sort(x, stable=True), x, machine=MACHINE)
    ws.optimize("cpu")
    np.testing.assert_array_equal(np.signbit(ws.compile("cpu")(x)), np.signbit(x))


def test_a_gradient_is_taken_before_the_network():
    x, weights = normal(100, 50), np.arange(50, dtype=np.float32)
    ws = wb.trace(lambda x: (np.sort(x) * weights).sum(), x, machine=MACHINE)
    step = ws.gradient(of=ws.graph.outputs[0], wrt=["x"])
    step.optimize("cpu")
    np.testing.assert_array_equal(step.compile("cpu")({"x": x})["x_grad"], x.argsort().argsort())
    ws.optimize("cpu")
    with pytest.raises(wb.WorkbenchError, match="SortInVectors left no slope"):
        ws.gradient(of=ws.graph.outputs[0], wrt=["x"])


def test_refusals():
    assert_refuses(sorting(np.float32, [9], 0, part=1), SortInVectors("sort"), "positions")
    assert_refuses(sorting(np.float32, ["n"], 0), SortInVectors("sort"), "fixed length")
    assert_refuses(sorting(np.float16, [9], 0), SortInVectors("sort"), "float16")
