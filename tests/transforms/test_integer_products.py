import numpy as np
import pytest

from support import assert_runs_to, build, labels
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
