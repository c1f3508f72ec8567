import numpy as np
import pytest

import workbench as wb
from support import MACHINE, assert_runs_to, normal, onnx_model, run_onnxruntime


@pytest.mark.parametrize(
    "attributes", ["strides=[2,3], pads=[1,0,0,1]", "strides=[2,3], dilations=[2,2]", "strides=[4,1], dilations=[1,3]"]
)
def test_an_infinity_or_a_nan_reaches_only_the_outputs_under_the_kernel(attributes):
    text = f"g (float[1,2,h,w] x) => (float[1,3,a,b] y) {{ y = ConvTranspose<{attributes}>(x, k, bias) }}"
    model, x = onnx_model(text, k=normal(2, 3, 3, 4), bias=normal(3)), normal(1, 2, 6, 7)
    x[0, 0, 1, 1], x[0, 1, 4, 5] = np.inf, np.nan
    assert_runs_to(wb.load(model, machine=MACHINE), {"x": x}, run_onnxruntime(model, {"x": x}))
