import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper
from single_node import Fed, fed

from support import normal

EXTREMES = np.float32([0, -0.0, 1e-30, -1e-30, 0.3, -0.3, 1, -1, 3, -3, 20, -20, 100, -100, 1e30, -1e30])


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        *((op, {}) for op in ("Softplus", "Softsign", "Mish", "HardSwish", "Sign", "Selu", "Sigmoid")),
        *((op, {"alpha": 0.7}) for op in ("Elu", "Celu", "HardSigmoid", "ThresholdedRelu", "LeakyRelu")),
        ("Shrink", {"bias": 0.2, "lambd": 0.9}),
    ],
)
def test_activations_at_extremes(check, op, attributes):
    check(op, Fed(EXTREMES), **attributes)


def test_old_opsets(check):
    x = fed(3, 4, 5)
    check("PRelu", x, normal(4, 1), opset=7)
    check("Clip", x, min=-0.3, opset=7)
    check("Mean", x, fed(5), fed(4, 1), opset=8)
    check("Dropout", x, ratio=0.3, opset=7)
    check("Pad", x, pads=[0, 1, -1, 0, 2, 3], value=2.0, opset=7)
    check("Slice", x, starts=[1, -3], ends=[9, -1], axes=[0, 2], opset=9)
    check("Split", x, split=[1, 3], axis=1, outputs=2, opset=7)
    check("Unsqueeze", x, axes=[4, 0], opset=7)
    check("DepthToSpace", fed(2, 8, 3, 5), blocksize=2, opset=7)
    check("SpaceToDepth", fed(2, 3, 4, 6), blocksize=2, opset=7)


def test_rearranging(check):
    x = fed(3, 4, 5)
    check("Tile", x, [2, 1, 3])
    check("Tile", x, [2, 0, 3])
    check("Trilu", x, Fed(np.int64(-1)), upper=0)
    check("ReverseSequence", x, Fed([1, 3, 2, 3]), opset=10)
    check("CenterCropPad", x, [7, 2], axes=[1, 2])
    check("EyeLike", fed(3, 5), k=1)
    check("OneHot", Fed([[0, -1, 7], [-9, 2, 3]]), np.int64(4), np.float32([-1, 2]), axis=1)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "min", "max"])
def test_scatters_with_repeated_and_negative_indices(check, reduction):
    indices = Fed(np.random.default_rng(0).integers(-4, 4, (3, 6, 2)))
    check("ScatterElements", fed(3, 4, 5), indices, fed(3, 6, 2), axis=1, reduction=reduction)
    check("ScatterND", fed(3, 4, 5), np.int64([[0, -1], [2, 1], [0, 3]]), fed(3, 5), reduction=reduction)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"])
def test_every_half_saturates_into_float8(check, name):
    x, dtype = np.arange(1 << 16, dtype=np.uint16).view(np.float16), np.dtype(getattr(ml_dtypes, name))
    with np.errstate(all="ignore"):
        expected = numpy_helper.saturate_cast(x, dtype)
    check("Cast", Fed(x), to=helper.np_dtype_to_tensor_dtype(dtype), expected=[expected], rtol=0, atol=0)


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_casts_to_a_bare_exponent(check, mode, saturate):
    x = np.float32([0, 1e-45, 1e-38, 0.74, 0.75, 1, 1.01, 1.5, 3, 3e38, np.inf, np.nan])
    expected = numpy_helper.to_float8e8m0(x, bool(saturate), mode)
    to = helper.np_dtype_to_tensor_dtype(expected.dtype)
    check("Cast", Fed(x), to=to, round_mode=mode, saturate=saturate, opset=24, expected=[expected], rtol=0, atol=0)
