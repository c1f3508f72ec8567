import numpy as np
import onnx
import pytest
from steps import assert_refuses

import workbench as wb
from support import MACHINE, assert_same, build, normal, onnx_model, run_onnxruntime
from workbench.transforms import ShortenGelu


@pytest.mark.parametrize(("form", "function"), [("none", "one_plus_erf"), ("tanh", "one_plus_tanh")])
def test_an_epilogue_is_shortened_and_still_exports(form, function, tmp_path):
    text = f'g (float[9,8] x) => (float[9,40] y) {{ p = MatMul(x, w)\n y = Gelu<approximate="{form}">(p) }}'
    ws = wb.load(model := onnx_model(text, w=normal(8, 40)), machine=MACHINE)
    ws.optimize("cpu")
    assert function in ws.compile("cpu").source
    feed = {"x": normal(9, 8)}
    feed["x"][0], feed["x"][1, 0] = feed["x"][0] * 1e6, np.nan
    ws.export(tmp_path / "out.onnx")
    exported = run_onnxruntime(onnx.load(tmp_path / "out.onnx"), feed)
    for found in (ws.compile("cpu")(feed), ws.compile("reference")(feed), exported):
        assert_same(found, run_onnxruntime(model, feed))


def test_other_sums_are_refused():
    ws = build(lambda x: x + 1.0, x=[8])
    assert_refuses(ws, ShortenGelu("add"), "does not add 1 to a float32 erf")
