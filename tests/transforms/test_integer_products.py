import numpy as np
import pytest

import workbench as wb
from support import MACHINE, assert_runs_to, build, labels, onnx_model
from workbench.errors import NotApplicable
from workbench.transforms.integer_products import NarrowIntegers


def extremes(dtype, *shape):
    info = np.iinfo(dtype)
    return np.random.default_rng(0).choice([info.min, info.max, 0, 1, 77], shape).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "zero_point", "machine", "format"),
    [
        (np.uint8, 0, "avx512-2core", "int8"),
        (np.uint8, 0, "avx2-8core", "int16"),
        (np.uint8, 3, "avx512-2core", "int16"),
        (np.int16, 0, "avx512-2core", "int16"),
    ],
)
def test_the_narrowest_instruction_that_is_exact(dtype, zero_point, machine, format):
    x, w = extremes(dtype, 9, 1031), extremes(np.int8, 1031, 70)

    def product(x, w):
        return (x.cast(np.int32) - zero_point) @ w.cast(np.int32)

    ws = build(product, x=(dtype, ["rows", 1031]), w=w, machine=machine)
    ws.optimize("reference")
    ws.apply(NarrowIntegers("matmul"))
    assert labels(ws)[-1] == f"{format} matmul"
    assert ws.cost().weight_bytes < 4.1 * w.nbytes
    assert_runs_to(ws, {"x": x}, {"y": (x.astype(np.int32) - zero_point) @ w.astype(np.int32)})


@pytest.mark.parametrize("dtype", [np.int32, np.uint16])
def test_operands_that_might_not_fit_are_refused(dtype):
    ws = build(lambda x, w: x.cast(np.int32) @ w.cast(np.int32), x=(dtype, [4, 8]), w=extremes(np.int8, 8, 4))
    with pytest.raises(NotApplicable, match="may not fit"):
        ws.apply(NarrowIntegers("matmul"))


def test_the_weights_part_of_a_zero_point_is_summed_at_compile_time():
    text = "g (uint8[n,300] x, uint8 zero) => (int32[n,70] y) { y = MatMulInteger(x, w, zero) }"
    w, feed = extremes(np.int8, 300, 70), {"x": extremes(np.uint8, 9, 300), "zero": np.array(3, np.uint8)}
    ws = wb.load(onnx_model(text, w=w), machine=MACHINE)
    assert_runs_to(ws, feed, {"y": (feed["x"].astype(np.int32) - 3) @ w})
    assert ws.cost().weight_bytes < 2 * w.nbytes  # as int32, for the sums, they would be four times that
