import numpy as np
import onnx
import pytest

import workbench as wb
from support import MACHINE, labels, normal, onnx_model, relative_error, run_onnxruntime
from workbench.errors import NotApplicable
from workbench.transforms import Everywhere, LowerPrecision, Winograd


def convolution(attributes, weights, shape="n,{},h,w", channels=None):
    x = f"float[{shape.format(channels or weights[1])}] x"
    text = f"g ({x}) => (float[a,b,c,d] y) {{ z = Conv<{attributes}>(x, k, bias)\n y = Relu(z) }}"
    return onnx_model(text, k=normal(*weights), bias=normal(weights[0]))


def optimize_with_winograd(ws):
    ws.optimize("cpu")
    ws.apply(Everywhere(Winograd))
    ws.optimize("cpu")


def first_conv(ws):
    return next(name for name, node in ws.graph.nodes.items() if node.label.startswith("conv"))


@pytest.mark.parametrize("pads", ["1,1,1,1", "0,2,1,0"])
def test_one_program_serves_odd_and_even_sizes(pads):
    model = convolution(f"pads=[{pads}]", (70, 64, 3, 3))
    ws = wb.load(model, machine=MACHINE, sizes={"n": 1, "h": 20, "w": 20})
    optimize_with_winograd(ws)
    assert labels(ws)[-3:] == ["to_winograd", "winograd matmul", "conv+relu"]
    assert ws.cost().flops < 0.55 * ws.cost(0).flops
    program = ws.compile("cpu")
    for shape in [(2, 64, 7, 10), (1, 64, 2, 1), (1, 64, 12, 5)]:
        feed = {"x": normal(*shape)}
        assert relative_error(program(feed)["y"], run_onnxruntime(model, feed)["y"]) < 2e-6


@pytest.mark.parametrize(("height", "width"), [(5, 6), (2, 3)])
def test_by_hand_nan_stays_within_its_windows(height, width):
    model = convolution("pads=[1,1,1,1]", (4, 3, 3, 3), f"1,{{}},{height},{width}")
    ws, x = wb.load(model, machine=MACHINE), normal(1, 3, height, width)
    ws.apply(Winograd(first_conv(ws)))
    x[0, 1, 1, 2] = np.nan
    expected = wb.load(model, machine=MACHINE).compile("reference")({"x": x})["y"]
    assert 0 < np.isnan(expected).sum() < expected.size
    for target in ("cpu", "reference"):
        np.testing.assert_allclose(ws.compile(target)({"x": x})["y"], expected, atol=1e-5)


def test_its_products_run_in_int16():
    model, feed = convolution("pads=[1,1,1,1]", (64, 64, 3, 3), "1,{},9,8"), {"x": normal(1, 64, 9, 8)}
    ws = wb.load(model, machine=MACHINE)
    optimize_with_winograd(ws)
    ws.apply(LowerPrecision(list(ws.graph.nodes)[labels(ws).index("winograd matmul")]))
    assert 1e-5 < relative_error(ws.compile("cpu")(feed)["y"], run_onnxruntime(model, feed)["y"]) < 4e-4


@pytest.mark.parametrize(
    ("attributes", "weights"),
    [
        ("strides=[2,1]", (8, 8, 3, 3)),
        ("dilations=[1,2]", (8, 8, 3, 3)),
        ("group=2", (8, 4, 3, 3)),
        ("group=8", (8, 1, 3, 3)),
        ("group=1", (8, 8, 3, 5)),
        ("group=1", (8, 8, 1, 1)),
    ],
)
def test_refusals(attributes, weights):
    ws = wb.load(convolution(attributes, weights, channels=8), machine=MACHINE)
    with pytest.raises(NotApplicable, match="3 x 3 convolution with stride 1"):
        ws.apply(Winograd(first_conv(ws)))


def test_it_is_saved_exported_and_verified(tmp_path):
    model, feed = convolution("pads=[1,1,1,1]", (64, 64, 3, 3), "1,{},9,8"), {"x": normal(1, 64, 9, 8)}
    ws, expected = wb.load(model, machine=MACHINE), run_onnxruntime(model, feed)["y"]
    optimize_with_winograd(ws)
    assert "winograd matmul" in labels(ws) and ws.verify(feed).ok
    ws.save(tmp_path / "conv.wbench")
    ws.export(tmp_path / "conv.onnx")
    assert relative_error(wb.open(tmp_path / "conv.wbench").compile("cpu")(feed)["y"], expected) < 2e-6
    assert [node.op_type for node in onnx.load(tmp_path / "conv.onnx").graph.node].count("Conv") == 1
    assert relative_error(run_onnxruntime(tmp_path / "conv.onnx", feed)["y"], expected) < 2e-6


def test_optimize_alone_keeps_infinities():
    model, x = convolution("pads=[1,1,1,1]", (64, 64, 3, 3), "1,{},9,8"), normal(1, 64, 9, 8)
    x[0, 5, 3, 4] = np.inf
    ws, expected = wb.load(model, machine=MACHINE), run_onnxruntime(model, {"x": x})["y"]
    ws.optimize("cpu")
    assert np.isinf(expected).any() and not np.isnan(expected).any()
    np.testing.assert_allclose(ws.compile("cpu")({"x": x})["y"], expected, atol=1e-3)
