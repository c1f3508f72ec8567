"""Each recogniser takes several exporters' spellings, and leaves look-alikes alone. ONNX Runtime gives the answers."""

import numpy as np
import pytest
from steps import assert_refuses, random_feed

import workbench as wb
from support import MACHINE, assert_same, labels, normal, onnx_model, run_onnxruntime
from workbench.transforms import Everywhere, RecognizeAttention, RecognizeGelu, RecognizeNorm

NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "root2": 2**0.5, "inverse_root2": 0.5**0.5, "cubic": 0.044715,
           "slope": (2 / np.pi) ** 0.5, "eps": 1e-3, "zero": 0, "lowest": -np.inf}  # fmt: skip


def loaded(body, inputs="float[n, 5, 24] x", outputs="float[] y"):
    weights = {name: np.float32(number) for name, number in NUMBERS.items()}
    weights |= {"gain": normal(24), "shift": normal(24, seed=1), "last": np.array([-1]), "middle": np.array([1])}
    model = onnx_model(f"g ({inputs}) => ({outputs}) {{ {body} }}", **weights)
    return model, wb.load(model, machine=MACHINE)


def assert_matches_onnxruntime(model, ws):
    feed = random_feed(ws, n=3, s=7, t=19)
    assert_same(ws.compile()(feed), run_onnxruntime(model, feed), atol=1e-4)


GELU = "a = Div(x, root2) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)"
TANH_TAIL = "c = Add(x, b) d = Mul(c, slope) e = Tanh(d) f = Add(e, one) h = Mul(x, half) y = Mul(h, f)"


@pytest.mark.parametrize(
    "body",
    [
        GELU,
        "a = Mul(x, inverse_root2) b = Erf(a) c = Add(one, b) d = Mul(half, x) y = Mul(d, c)",
        "a = Div(x, root2) b = Erf(a) c = Mul(b, x) d = Add(x, c) y = Div(d, two)",
        f"a = Pow(x, three) b = Mul(a, cubic) {TANH_TAIL}",
        f"p = Mul(x, cubic) q = Mul(p, x) b = Mul(q, x) {TANH_TAIL}",
    ],
)
def test_gelu_spellings(body):
    model, ws = loaded(body)
    ws.apply(Everywhere(RecognizeGelu))
    assert labels(ws) == ["gelu"]
    assert_matches_onnxruntime(model, ws)


@pytest.mark.parametrize(
    "body", [GELU.replace("root2", "two"), GELU.replace("Add", "Sub"), f"a = Pow(x, two) b = Mul(a, cubic) {TANH_TAIL}"]
)
def test_gelu_lookalikes(body):
    assert_refuses(loaded(body)[1], RecognizeGelu("y", "x"), "does not compute a Gelu of 'x'")


def test_gelu_keeps_an_intermediate_that_is_an_output():
    model, ws = loaded(GELU, outputs="float[] y, float[] b")
    ws.apply(Everywhere(RecognizeGelu))
    assert labels(ws) == ["div", "erf", "gelu"]
    assert_matches_onnxruntime(model, ws)


CENTRED = "m = ReduceMean(x, last) c = Sub(x, m)"
NORM = f"{CENTRED} p = Pow(c, two) v = ReduceMean(p, last) e = Add(v, eps) s = Sqrt(e) y = Div(c, s)"


@pytest.mark.parametrize(
    ("body", "label"),
    [
        (NORM, "layer_norm"),
        (NORM.replace("last", "middle"), "layer_norm"),
        (NORM.replace("y =", "z =") + " w = Mul(gain, z) y = Add(w, shift)", "layer_norm"),
        (f"{CENTRED} p = Mul(c, c) v = ReduceMean(p, last) e = Add(eps, v) s = Sqrt(e) r = Reciprocal(s) y = Mul(r, c)",
         "layer_norm"),
        (f"{CENTRED} p = Mul(x, x) q = ReduceMean(p, last) w = Mul(m, m) v = Sub(q, w) e = Add(v, eps) s = Sqrt(e) "
         "y = Div(c, s)", "layer_norm"),
        ("p = Pow(x, two) v = ReduceMean(p, last) e = Add(v, eps) s = Sqrt(e) r = Div(one, s) z = Mul(x, r) "
         "y = Mul(gain, z)", "rms_norm"),
    ],
)  # fmt: skip
def test_norm_spellings(body, label):
    model, ws = loaded(body)
    ws.apply(Everywhere(RecognizeNorm))
    assert labels(ws) == [label]
    assert_matches_onnxruntime(model, ws)


@pytest.mark.parametrize(
    "body",
    [
        NORM.replace("ReduceMean(p, last)", "ReduceMean(p, middle)"),
        NORM.replace("e = Add(v, eps) s = Sqrt(e)", "e = Sqrt(v) s = Add(e, eps)"),
        NORM.replace("Div(c, s)", "Div(x, s)"),
        NORM.replace("ReduceMean(p", "ReduceSum(p"),
    ],
)
def test_norm_lookalikes(body):
    model, ws = loaded(body)
    assert_refuses(ws, RecognizeNorm("y", "x"), "does not compute a Norm")
    ws.optimize()
    assert not any("layer_norm" in label for label in labels(ws))
    assert_matches_onnxruntime(model, ws)


QKV = "float[n, 2, s, 8] q, float[n, 2, t, 8] k, float[n, 2, t, 6] v, float[n, 1, s, t] mask"
KEYS = "kt = Transpose <perm = [0, 1, 3, 2]> (k)"
PLAIN = f"{KEYS} a = MatMul(q, kt) b = Div(a, three) c = Add(b, mask) p = Softmax(c) y = MatMul(p, v)"


@pytest.mark.parametrize(
    "body",
    [
        PLAIN,
        f"{KEYS} qs = Mul(q, half) ks = Mul(kt, half) a = MatMul(qs, ks) c = Add(a, mask) p = Softmax(c) "
        "nan = IsNaN(p) w = Where(nan, zero, p) y = MatMul(w, v)",
        f"{KEYS} a = MatMul(q, kt) off = Greater(mask, one) c = Where(off, lowest, a) p = Softmax(c) y = MatMul(p, v)",
        'a = Einsum <equation = "bhid,bhjd->bhij"> (q, k) b = Tanh(a) p = Softmax(b) '
        'y = Einsum <equation = "bhje,bhij->bihe"> (v, p)',
    ],
)
def test_attention_spellings(body):
    model, ws = loaded(body, QKV)
    ws.apply(Everywhere(RecognizeAttention))
    assert labels(ws).count("attention") == 1
    assert not {"matmul", "softmax"} & set(labels(ws))
    assert_matches_onnxruntime(model, ws)
    ws.optimize()
    assert_matches_onnxruntime(model, ws)


@pytest.mark.parametrize(
    ("body", "outputs", "reason"),
    [
        (PLAIN.replace("Softmax", "Softmax <axis = 2> "), "float[] y", "softmax over its last axis"),
        (PLAIN.replace("Softmax", "LogSoftmax"), "float[] y", "softmax over its last axis"),
        (PLAIN, "float[] y, float[] p", "'p' is needed outside"),
        (PLAIN.replace("MatMul(p, v)", 'Einsum <equation = "bhij,bhid->bhjd"> (p, q)'), "float[] y", "against values"),
    ],
)
def test_attention_lookalikes(body, outputs, reason):
    model, ws = loaded(body, QKV, outputs)
    assert_refuses(ws, RecognizeAttention("a"), reason)
    ws.optimize()
    assert_matches_onnxruntime(model, ws)
