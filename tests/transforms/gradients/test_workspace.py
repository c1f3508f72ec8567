"""`Workspace.gradient`: names, weights, symbolic sizes, special values and refusals."""

import numpy as np
import pytest

import workbench as wb
from support import MACHINE, assert_runs_to, build, normal, onnx_model
from workbench.analysis.products import products
from workbench.ir.scalar import iterate
from workbench.ir.types import INT32
from workbench.ops import Conv, Pool, Slide, Softmax, pointwise, primitive, where

TIED = """m (float[n, 4] x) => (float loss) {
    h = MatMul(x, w)  back = Transpose(w)  y = MatMul(h, back)  loss = ReduceSum<keepdims = 0>(y)
}"""


def run(ws, **feed):
    return ws.compile("cpu", threads=1)(feed)


def test_a_scalar_needs_no_cotangent_and_sizes_stay_symbolic():
    ws = build(lambda x, w: (x.reshape([-1, 3]) @ w).mean(), x=["batch", "rows", 3], w=[3, 2])
    backward = ws.gradient(of="y", wrt=["w", "x"])
    assert (backward.graph.inputs, backward.graph.outputs) == (("x", "w"), ("y", "w_grad", "x_grad"))
    x, w = normal(2, 5, 3), normal(3, 2)
    expected = {
        "y": np.asarray((x @ w).mean()),
        "w_grad": np.tile(x.sum((0, 1))[:, None], 2) / 20,
        "x_grad": np.broadcast_to(w.sum(1) / 20, x.shape),
    }
    assert_runs_to(backward, {"x": x, "w": w}, expected)


def test_several_outputs_shared_gradients_and_an_unused_input():
    ws = build(lambda a, b, c, d: (a + b, (a + b) * 2.0, c), a=[3], b=[3], c=[3], d=[2])
    feed = {name: normal(2 if name == "d" else 3, seed=seed) for seed, name in enumerate("abcd")}
    g0, g1, g2 = normal(3, 3)
    found = run(ws.gradient(), **feed, y0_grad=g0, y1_grad=g1, y2_grad=g2)
    for name, expected in {"a": g0 + 2 * g1, "b": g0 + 2 * g1, "c": g2, "d": np.zeros(2)}.items():
        np.testing.assert_allclose(found[f"{name}_grad"], expected, rtol=1e-6)


def test_a_value_in_between_has_a_gradient():
    ws = wb.load(onnx_model(TIED, w=(w := normal(4, 3))), machine=MACHINE)
    np.testing.assert_allclose(run(ws.gradient(wrt="h"), x=normal(2, 4))["h_grad"], [w.sum(0)] * 2, rtol=1e-5)


@pytest.mark.parametrize("optimized", [False, True])
def test_a_constant_becomes_a_parameter_wherever_it_was_folded_or_packed(optimized):
    ws, x, other = wb.load(onnx_model(TIED, w=normal(4, 40)), machine=MACHINE), normal(5, 4), normal(4, 40, seed=1)
    if optimized:
        ws.optimize("cpu")
    ones = np.ones((5, 4))
    found = run(ws.gradient("loss", "w"), x=x, w=other)["w_grad"]
    np.testing.assert_allclose(found, x.T @ ones @ other + ones.T @ x @ other, rtol=1e-4, atol=1e-4)


def test_second_derivatives_even_where_the_first_is_zero():
    ws = build(lambda x: pointwise("f", lambda v: v * v, primitive("log", x)).sum(), x=[3])
    x, v = np.float32([0.5, 1, 2]), normal(3)
    second = ws.gradient().gradient("x_grad", "x")
    found = run(second, x=x, x_grad_grad=v)[second.graph.outputs[1]]
    np.testing.assert_allclose(found, v * 2 * (1 - np.log(x)) / x**2, rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: x.reduce("mul"), [2, 0, 3], [0, 6, 0]),
        (lambda x: x.reduce("mul"), [2, 0, 0], [0, 0, 0]),
        (lambda x: (1.0 / x * 0.0).sum(), [0, 1, 2], [0, 0, 0]),
        (lambda x: x.reduce("max"), [3, 1, 3], [0.5, 0, 0.5]),
        (lambda x: x.reshape([1, 1, 3]).apply(Pool("max", (Slide(3),))).sum(), [3, 1, 3], [1, 0, 0]),
        (lambda x: where(x > 0, primitive("log", x), 0).sum(), [-1, 0, 2], [0, 0, 0.5]),
        (lambda x: primitive("pow", x, 0).sum(), [0, 1, 2], [0, 0, 0]),
        (lambda x: (x.cast(INT32).cast(np.float32) * x).sum(), [0.5, 1.5, 2.5], [0, 1, 2]),
        (lambda x: where(x > -1e9, x.apply(Softmax((0,))), 0).sum(), [-np.inf] * 3, [0, 0, 0]),
    ],
    ids=[
        "one zero",
        "two zeros",
        "no cotangent",
        "tie",
        "pooled tie",
        "unused branch",
        "power 0",
        "integer",
        "masked row",
    ],
)
def test_special_points(function, x, expected):
    np.testing.assert_array_equal(run(build(function, x=[3]).gradient(), x=np.float32(x))["x_grad"], expected)


@pytest.mark.parametrize("stride", [1, 2])
def test_the_gradients_of_a_convolution_are_contractions_with_little_waste(stride):
    ws = build(lambda x, w: x.apply(Conv((Slide(3, stride, 1, 1, 1),) * 2), w), x=["n", 16, 32, 32], w=[16, 16, 3, 3])
    backward = ws.gradient()
    backward.optimize("cpu")
    kernels = [node.kernel for node in backward.graph.nodes.values()]
    assert sum(len(products(kernel)) for kernel in kernels) == 3
    assert not any(stage.sequential for kernel in kernels for stage in kernel.stages)
    assert backward.cost().flops < 4.2 * ws.cost().flops


def test_a_gradient_can_be_saved(tmp_path):
    backward = wb.load(onnx_model(TIED, w=normal(4, 3)), machine=MACHINE).gradient(wrt="w")
    backward.save(tmp_path / "g.wbench")
    x = normal(2, 4)
    assert_runs_to(wb.open(tmp_path / "g.wbench"), {"x": x}, run(backward, x=x))


def test_refusals_name_their_cause():
    ws = build(lambda x, n: (x * 2.0, n + 1), x=[3], n=(np.int64, [3]))
    for arguments, message in [
        ({"of": "y1"}, "'y1' cannot be differentiated: it is i64"),
        ({"wrt": "n"}, "'n' cannot be differentiated"),
        ({"of": "y"}, "no output 'y'; did you mean"),
        ({"wrt": [3]}, "no input or weight 3"),
        ({"wrt": []}, "at least one"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            ws.gradient(**arguments)

    def orbit(value):
        return iterate(5, [value], lambda _, state: [state * state], until=lambda state: state > 4)[0]

    def bits(value):
        return (value.bitcast(INT32) >> 1).bitcast(value.dtype)

    for formula, why in [(orbit, "repeats a step"), (bits, "from its bits")]:
        with pytest.raises(wb.WorkbenchError, match=f"the node odd .* cannot be differentiated: .*{why}"):
            build(lambda x, formula=formula: pointwise("odd", formula, x), x=[3]).gradient()

    listed = "m (float[2] x, int64 i) => (float[2] y) { s = SequenceConstruct(x, x)  y = SequenceAt(s, i) }"
    with pytest.raises(wb.WorkbenchError, match="cannot be differentiated: it runs between the compiled kernels"):
        wb.load(onnx_model(listed), machine=MACHINE).gradient()


def test_constants_that_may_have_lost_their_identity_are_refused():
    text = "m (float[3] x) => (float[3] y) { p = Mul(x, a)  q = Mul(x, b)  y = Add(p, q) }"
    ws = wb.load(onnx_model(text, a=np.ones(3, np.float32), b=np.ones(3, np.float32)), machine=MACHINE)
    x = normal(3)
    np.testing.assert_array_equal(run(ws.gradient(wrt="a"), x=x, y_grad=np.ones(3))["a_grad"], x)
    ws.optimize("cpu")
    with pytest.raises(wb.WorkbenchError, match="may have merged them"):
        ws.gradient(wrt="a")
