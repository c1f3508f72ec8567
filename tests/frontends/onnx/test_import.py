"""Functions, unknown operators, kinds of weights, and models that are refused."""

import huggingface_hub
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import workbench as wb
from support import MACHINE, assert_runs_to, labels, normal, onnx_model, run_onnxruntime
from workbench.frontends.onnx import lowers, registry, structure

HEADER = '<ir_version: 10, opset_import: ["": 20, "my": 1]>'
FUNCTION = '<domain: "my", opset_import: ["": 20, "my": 1]>'
ADD = "g (float[300] x) => (float[300] y) { y = Add(x, w) }"


def load(model):
    return wb.load(model, machine=MACHINE)


def test_functions_nest_and_take_attributes_defaults_and_omitted_inputs():
    model = onnx.parser.parse_model(f"""{HEADER} g (float[n] x, float top) => (float[n] y) {{
            a = my.Outer<slope = 0.5>(x, top)
            y = my.Outer(a)
        }}
        {FUNCTION} Outer <slope: float = 0.1> (x, top) => (y) {{
            a = my.Inner<alpha: float = @slope>(x) y = Clip(a, "", top) }}
        {FUNCTION} Inner <alpha> (x) => (y) {{ y = LeakyRelu<alpha: float = @alpha>(x) }}""")
    feed = {"x": normal(9), "top": np.array(0.3, np.float32)}
    ws = load(model)
    assert {origin.scope for node in ws.graph.nodes.values() for origin in node.origins} >= {("a", "a"), ("y",)}
    assert_runs_to(ws, feed, run_onnxruntime(model, feed))


def test_a_standard_function_body_stands_in_for_a_missing_lowering(monkeypatch):
    monkeypatch.delitem(registry._LOWERINGS, ("", "HardSigmoid"))
    model = onnx_model("g (float[n] x) => (float[n] y) { y = HardSigmoid<alpha = 0.4>(x) }")
    assert_runs_to(load(model), {"x": normal(9)}, run_onnxruntime(model, {"x": normal(9)}))


def test_unknown_operators_load_are_all_named_and_can_be_registered_afterwards(monkeypatch):
    monkeypatch.setattr(registry, "_LOWERINGS", registry.registered())
    model = onnx.parser.parse_model(f"""{HEADER} g (float[n] x, bool c) => (float[n] y) {{
        a = my.Scale<by = 3.0>(x)
        b = my.Scale<by = 2.0>(a)
        r = Relu(b)
        y = If(c) <then_branch = p () => (float[n] s) {{ s = my.Twice(r) }},
                   else_branch = q () => (float[n] s) {{ s = Neg(x) }}>
    }}""")
    ws = load(model)
    ws.optimize("cpu")
    assert labels(ws)[:3] == ["Scale", "Scale", "Relu"]
    assert next(iter(ws.graph.nodes.values())).op.node == model.graph.node[0]
    with pytest.raises(
        wb.WorkbenchError, match=r"(?s)my\.Scale \(2\), my\.Twice \(1\).*lowers\('Scale', domain='my'\)"
    ):
        ws.compile("cpu")
    lowers("Scale", domain="my")(lambda x, *, by: x * by)
    lowers("Twice", domain="my")(lambda x: x + x)
    assert ws.compile("cpu")({"x": [1, -1], "c": True})["y"].tolist() == [12, 0]


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initializer(indices):
    model = onnx_model("g (float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }")
    values = numpy_helper.from_array(np.float32([7, 9]), "w")
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])
    )
    assert load(model).compile("reference")({"x": np.zeros((2, 3))})["y"].tolist() == [[0, 7, 0], [0, 0, 9]]
    model.graph.sparse_initializer[0].dims[:] = [1, 2]
    with pytest.raises(wb.WorkbenchError, match="the sparse tensor 'w' is damaged"):
        load(model)


@pytest.mark.slow
def test_weights_past_two_gigabytes(tmp_path):
    model = onnx_model("g (int64[n] i) => (uint8[n] y) { y = Gather(w, i) }")
    size = (1 << 31) + 16
    with (tmp_path / "weights").open("wb") as file:
        file.seek(size - 1)
        file.write(b"\x07")
    weight = model.graph.initializer.add(name="w", data_type=onnx.TensorProto.UINT8, dims=[size], data_location=1)
    weight.external_data.add(key="location", value="weights")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    ws = load(tmp_path / "model.onnx")
    ws.optimize("cpu")
    assert ws.compile("cpu")({"i": [0, size - 1]})["y"].tolist() == [0, 7]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (onnx_model(ADD, w=normal(300)).SerializeToString()[:700], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "web page"),
        (b"PK\x03\x04", "zip archive"),
        (None, "No such file"),
    ],
    ids=["empty", "cut", "lfs", "html", "zip", "missing"],
)
def test_a_file_that_is_no_model(tmp_path, content, message):
    if content is not None:
        (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(wb.WorkbenchError, match=message):
        load(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("absent", "is missing"),
        ("short", "but that file has 8"),
        ("../outside", "outside the model's folder"),
        ("{folder}/outside", "outside the model's folder"),
        ("link", "a link to outside"),
    ],
)
def test_external_data_is_checked_on_loading(tmp_path, location, message):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "outside").write_bytes(bytes(1200))
    (folder / "short").write_bytes(bytes(8))
    (folder / "link").symlink_to(tmp_path / "outside")
    model = onnx_model(ADD)
    weight = model.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, dims=[300], data_location=1)
    weight.external_data.add(key="location", value=location.format(folder=tmp_path))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(wb.WorkbenchError, match=message):
        load(folder / "model.onnx")


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Add(x, y) y = Neg(a)", "cycle: "),
        ("y = Neg(nowhere)", "nothing in the model produces 'nowhere'"),
        ("y = Neg(x) y = Abs(x)", "produced twice"),
        ('y = Add(x, "")', "the Add node 'y'"),
        ("y = Softmax<axis = 7>(x)", "axis 7 does not exist"),
        ("y = Softmax<colour = 1>(x)", "colour"),
        ("y = Cast<to = 99>(x)", "the Cast node 'y'"),
    ],
)
def test_a_graph_that_means_nothing(nodes, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        load(onnx_model(f"g (float[2] x) => (float[2] y) {{ {nodes} }}"))


def test_opsets_outside_the_range():
    text = "g (float[2] x) => (float[2] y) { y = Add(x, x) }"
    for opset, message in [(6, "older than 7"), (999, "newer than")]:
        with pytest.raises(wb.WorkbenchError, match=message):
            load(onnx_model(text, opset))


def chain_of_functions(depth, calls):
    def function(level):
        body = " ".join(f"v{k + 1} = my.F{level + 1}(v{k})" for k in range(calls))
        return f"{FUNCTION} F{level} (v0) => (v{calls}) {{ {body} }}"

    last = f"{FUNCTION} F{depth} (x) => (y) {{ y = Neg(x) }}"
    main = "g (float[2] x) => (float[2] y) { y = my.F0(x) }"
    return onnx.parser.parse_model(" ".join([HEADER, main, *map(function, range(depth)), last]))


def test_limits_are_checked_before_any_node_is_lowered(monkeypatch):
    assert labels(load(chain_of_functions(structure.MOST_NESTING - 1, 1))) == ["neg"]
    monkeypatch.setattr("workbench.frontends.onnx.scope.Scope.lower", pytest.fail)
    with pytest.raises(wb.WorkbenchError, match="more than 500,000 nodes"):
        load(chain_of_functions(20, 10))
    with pytest.raises(wb.WorkbenchError, match="more than 24 deep"):
        load(chain_of_functions(structure.MOST_NESTING, 1))
    endless = chain_of_functions(1, 1)
    endless.functions[0].node[0].op_type = "F0"
    with pytest.raises(wb.WorkbenchError, match="calls itself"):
        load(endless)


def test_a_huge_constant_is_neither_folded_nor_allocated():
    model = onnx_model("""g (float[1] x) => (float[1000000, 10000000] y) {
        shape = Constant<value_ints = [1000000, 10000000]>()
        zeros = ConstantOfShape(shape)
        y = Add(zeros, x)
    }""")
    ws = load(model)
    ws.optimize("cpu")
    for target in ("reference", "cpu"):
        with pytest.raises(wb.WorkbenchError, match="of memory, and there is"):
            ws.compile(target)({"x": [1]})


@pytest.mark.parametrize("failing", ["get_hf_file_metadata", "hf_hub_download"])
@pytest.mark.parametrize("error", [ConnectionError("no route"), RuntimeError(), ValueError("404\nmore")], ids=repr)
def test_any_failure_of_the_hub_is_one_clear_error(monkeypatch, failing, error):
    def fail(*arguments, **keywords):
        raise error

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda url: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", pytest.fail)  # it would retry
    monkeypatch.setattr(huggingface_hub, failing, fail)
    with pytest.raises(wb.WorkbenchError, match=r"cannot fetch model.onnx from some/repo on the Hugging Face hub: \w"):
        load("hf://some/repo/model.onnx")


def test_the_hub_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(wb.WorkbenchError, match="offline mode"):
        load("hf://some/repo/model.onnx")
    with pytest.raises(wb.WorkbenchError, match="should have the form"):
        load("hf://model.onnx")


def test_a_name_that_is_not_text():
    data = onnx_model("g (float[2] x) => (float[2] QQ) { QQ = Relu(x) }").SerializeToString()
    with pytest.raises(wb.WorkbenchError, match="not UTF-8"):
        wb.load(data.replace(b"QQ", b"\xff\xfe"), machine=MACHINE)


def test_a_path_that_starts_with_a_tilde_or_holds_a_null(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = onnx_model("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    wb.load(model, machine=MACHINE).export("~draft.onnx")
    assert (tmp_path / "~draft.onnx").is_file() and wb.load("~draft.onnx", machine=MACHINE).graph.outputs == ("y",)
    with pytest.raises(wb.WorkbenchError, match="path of a file"):
        wb.load("a\0b")
