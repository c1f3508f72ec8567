"""Inputs as people pass them, right and wrong."""

from collections import UserDict

import numpy as np
import pytest

import workbench as wb
from support import MACHINE, assert_same, normal, onnx_model, run_onnxruntime

MODEL = onnx_model(
    """g (int64[batch, length] input_ids, float[batch, length] weight, float scale) => (float[batch, length, 4] y) {
        zero = Constant<value_ints = [0]>()
        two = Constant<value_ints = [2]>()
        length = Shape<start = 1>(input_ids)
        places = Slice(positions, zero, length, zero)
        words = Gather(table, input_ids)
        both = Add(words, places)
        scaled = Mul(weight, scale)
        column = Unsqueeze(scaled, two)
        y = Mul(both, column)
    }""",
    table=normal(10, 4),
    positions=normal(6, 4),
)
CLEAN = {"input_ids": np.array([[1, 2, 3], [4, 5, 9]]), "weight": normal(2, 3), "scale": np.array(2, np.float32)}


@pytest.fixture(scope="module", params=["reference", "cpu"])
def program(request):
    ws = wb.load(MODEL, machine=MACHINE)
    ws.optimize("cpu")
    return ws.compile(request.param, threads=1)


def read_only(array):
    (copy := array.copy()).flags.writeable = False
    return copy


def from_torch(array):
    tensor = pytest.importorskip("torch").tensor(array)
    return tensor.requires_grad_(tensor.is_floating_point())


FORMS = {
    "lists": np.ndarray.tolist,
    "read-only": read_only,
    "strided": lambda a: np.stack([a, a], -1)[..., 0],
    "fortran": lambda a: np.array(a, order="F"),
    "other width": lambda a: a.astype(np.int32 if a.dtype.kind == "i" else np.float64),
    "other byte order": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": lambda a: np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
    "torch": from_torch,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_result(program, form):
    assert_same(program(CLEAN), run_onnxruntime(MODEL, CLEAN))
    assert_same(program({name: FORMS[form](array) for name, array in CLEAN.items()}), program(CLEAN), rtol=0, atol=0)


def test_a_tokenizers_extras_are_ignored_only_where_that_changes_nothing(program):
    ones = np.ones((2, 3), int)
    feed = UserDict(CLEAN, attention_mask=ones.tolist(), token_type_ids=0 * ones, offset_mapping=[[(0, 1)]])
    assert_same(program(feed), program(CLEAN))
    with pytest.raises(wb.WorkbenchError, match=r"no input 'attention_mask'.*cannot be ignored"):
        program(feed | {"attention_mask": [[1, 1, 1], [1, 1, 0]]})


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({name: CLEAN[name] for name in ("input_ids", "scale")}, r"'weight', f32\[batch, length\], is missing"),
        (CLEAN | {"wieght": 1}, "did you mean 'weight'"),
        (CLEAN | {"weight": normal(6)}, r"'weight' must be f32\[batch, length\], but its shape is \[6\]"),
        (CLEAN | {"weight": normal(2, 4)}, "length is 3 in 'input_ids'"),
        (CLEAN | {"input_ids": [[1, 2, 3], [4, 5, 10]]}, "index 10 is out of range for an axis of 10"),
        (CLEAN | {"input_ids": [[1, 2, 3], [4, 5, 6.5]]}, "cannot hold its value 6.5"),
        (CLEAN | {"input_ids": [[1, 2, 3], [4]]}, "'input_ids' is not an array"),
        (CLEAN | {"scale": "2"}, "'scale' is not an array"),
        (CLEAN | {"scale": None}, "'scale' is not an array"),
        (CLEAN | {"input_ids": [[1] * 7], "weight": [[1] * 7]}, "length = 7 these are"),
        (CLEAN["weight"], "expected a mapping"),
    ],
)
def test_bad_input_is_named_and_the_program_lives_on(program, feed, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        program(feed)
    assert_same(program(CLEAN), run_onnxruntime(MODEL, CLEAN))


@pytest.mark.parametrize("element", ["int32", "int64", "uint8"])
def test_integer_division_never_traps(element):
    model = onnx_model(f"""g ({element}[n] a, {element}[n] b) => ({element}[n] q, {element}[n] m, {element}[n] r) {{
        q = Div(a, b) m = Mod(a, b) r = Mod<fmod = 1>(a, b) }}""")
    ws = wb.load(model, machine=MACHINE)
    feed = {"a": np.array([7, np.iinfo(element).min] * 20, element), "b": np.array([0, -1] * 20).astype(element)}
    found = ws.compile("cpu")(feed)
    assert_same(found, ws.compile("reference")(feed))
    assert found["q"][0] == 0


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_what_derives_from_a_parameter_is_computed_when_it_changes(target):
    text = "g (float[n, 64] x, float[64, 64] w) => (float[n, 64] y) { e = Exp(w) y = MatMul(x, e) }"
    ws = wb.load(onnx_model(text, w=normal(64, 64)), machine=MACHINE)
    ws.optimize("cpu")
    program, x, own = ws.compile(target, threads=1), normal(3, 64), normal(64, 64, seed=1)

    def recomputes(w):
        timeline = np.zeros(len(ws.graph.nodes) + 1)
        found = program.run({"x": x, "w": w}, timeline)["y"]
        np.testing.assert_allclose(found, x @ np.exp(w), rtol=1e-3, atol=1e-3)
        return np.diff(timeline)[0] > 0

    default = ws.graph.defaults["w"].array()
    assert [recomputes(w) for w in (default, default, own, own.copy())] == [True, False, True, False]
    own[0, 0] += 1
    assert [recomputes(w) for w in (own, own, default)] == [True, False, True]
