from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import node_tests
import numpy as np
import onnx
import pytest
from random_graphs import RandomGraph, random_step

import workbench as wb
from support import MACHINE, assert_same, build, normal, onnx_model, run_onnxruntime
from workbench import ops
from workbench.ir import Stored, Symbol
from workbench.ir.primitives import DOTS, PRIMITIVES
from workbench.ir.regions import DriverOperator
from workbench.ir.scalar import const, iterate
from workbench.ir.types import INT64
from workbench.ops import Slide, Tensor, pointwise, primitive
from workbench.ops.control import Trip, branch, computed_extents, loop
from workbench.ops.update import UpdateSlice
from workbench.saving import archive, exporting
from workbench.transforms import Everywhere, FuseElementwise, Specialize, Transform
from workbench.transforms.precision import LowerPrecision

CASES = sorted(path.parent for path in (Path(__file__).parents[2] / "cases").glob("*/model.onnx"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "exported.onnx"


def exported(ws, path):
    """The count of each operator in the file, once the checker has passed it."""
    ws.export(path)
    onnx.checker.check_model(path, full_check=True)
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def assert_exports(ws, path, feed, **tolerances):
    operators = exported(ws, path)
    assert_same(run_onnxruntime(path, feed), ws.compile("reference")(feed), **tolerances)
    return operators


def tensors(folder, stem):
    files = sorted(folder.glob(f"{stem}_*.pb"), key=lambda file: int(file.stem.rpartition("_")[2]))
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in map(onnx.load_tensor, files)}


@pytest.mark.parametrize("optimized", [False, True], ids=["loaded", "optimized"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_cases_survive_export_and_reload(case, optimized, path):
    ws = wb.load(case / "model.onnx", machine=MACHINE)
    if optimized:
        ws.optimize()
    exported(ws, path)
    reloaded = wb.load(path, machine=MACHINE).compile("reference")
    for data in case.glob("*_data_set_*"):
        feed, expected = tensors(data, "input"), tensors(data, "output")
        assert_same(reloaded(feed), expected, rtol=1e-3, atol=1e-4)
        assert_same(run_onnxruntime(path, feed), expected, rtol=1e-3, atol=1e-4)


def test_an_optimised_encoder_keeps_its_rewrites_and_its_sizes(path):
    ws = wb.example("encoder", machine=MACHINE)
    ws.optimize()
    for shape in [(1, 5), (3, 18)]:
        ids = np.random.default_rng(0).integers(0, 1000, shape)
        operators = assert_exports(ws, path, {"input_ids": ids, "attention_mask": np.int64(ids % 4 > 0)})
    assert [operators[name] for name in ("LayerNormalization", "Gelu", "Softmax", "Erf", "Range")] == [4, 2, 2, 0, 0]
    reloaded = wb.load(path)
    assert str(reloaded.graph.type("output")) == "f32[batch_size, sequence_length, 128]"
    assert {node.origins[0].scope[0] for node in reloaded.graph.nodes.values()} == {"embeddings", "layer.0", "layer.1"}
    report = repr(ws.export(path))
    assert all(f"ONNX holds no {what}" in report for what in ("fused kernels", "schedules", "layouts"))
    assert "index arithmetic" not in report


def test_folded_batch_norms_stay_folded(path):
    ws = wb.example("convnet", machine=MACHINE)
    feed = {"image": normal(2, 3, 21, 30)}
    assert assert_exports(ws, path, feed)["BatchNormalization"] == 5
    ws.optimize()
    operators = assert_exports(ws, path, feed)
    assert (operators["BatchNormalization"], operators["Conv"], operators["Relu"]) == (0, 5, 5)


def test_sizes_fixed_after_fusion_are_fixed_in_the_file(path):
    ws = wb.example("encoder", machine=MACHINE)
    ws.optimize("reference")
    ws.apply(Specialize({"batch_size": 2, "sequence_length": 7}))
    operators = assert_exports(ws, path, ws.example_inputs())
    assert (operators["Shape"], operators["LayerNormalization"]) == (0, 4)


@pytest.mark.parametrize("seed", [*range(40), *(pytest.param(n, marks=pytest.mark.slow) for n in range(40, 200))])
def test_random_steps_on_random_graphs(seed, path):
    case = RandomGraph(seed)
    ws, rng = case.workspace, np.random.default_rng(seed)
    for _ in range(seed % 8):
        if step := random_step(ws, rng):
            ws.apply(step)
    if seed % 3 == 0:
        ws.optimize()
    if seed % 4 == 0:  # with no history, each kernel is written from its maps
        ws = wb.Workspace(ws.graph)
    exported(ws, path)
    fixed = len(ws.graph.symbols) < len(case.workspace.history[0].graph.symbols)
    for sizes in case.size_choices[: 1 if fixed else 2]:
        try:
            found = run_onnxruntime(path, case.feed(sizes))
        except Exception as error:
            if case.dtype == np.float64 and "NOT_IMPLEMENTED" in str(error):
                found = wb.load(path).compile("reference")(case.feed(sizes))
            else:
                raise
        for name, expected in case.expected(sizes).items():
            assert found[name].shape == expected.shape
            np.testing.assert_allclose(
                found[name], expected, rtol=1e-3, atol=1e-4 * (1 + np.abs(expected).max(initial=0))
            )


FLOATS = np.float32([-np.inf, -7.5, -2, -0.75, -1e-6, -0.0, 0, 1e-7, 0.3, 1, 2.5, 40, np.inf, np.nan])
INTEGER_ONLY = {"and", "or", "xor", "not", "shl", "shr"}
ON_INTEGERS = {"add", "sub", "mul", "div", "floordiv", "mod", "rem", "min", "max", "neg", "abs", "lt", "le", "eq", "ne"}
ON_BOOLEANS = {"add", "mul", "min", "max", "lt", "eq", "ne", "and", "or", "xor", "not"}


@pytest.mark.parametrize("dtype", ["float32", "int64", "int8", "uint8", "bool"])
def test_every_primitive(dtype, path):
    values = FLOATS if dtype == "float32" else np.array([-128, -7, -1, 0, 1, 2, 5, 70, 127]).astype(dtype)
    names = {"float32": set(PRIMITIVES) - INTEGER_ONLY - set(DOTS), "bool": ON_BOOLEANS}.get(
        dtype, ON_INTEGERS | INTEGER_ONLY
    )
    names = sorted(names | {"select"})
    values = np.array([False, True]) if dtype == "bool" else values

    def all_of_them(x, y):
        operands = {name: (x < y, x, y) if name == "select" else (x, y, x)[: PRIMITIVES[name].arity] for name in names}
        return tuple(primitive(name, *each) for name, each in operands.items())

    ws = build(all_of_them, x=(dtype, [len(values), 1]), y=(dtype, [len(values)]))
    exported(ws, path)
    feed = {"x": values[:, None], "y": values}
    found, expected = run_onnxruntime(path, feed), ws.compile("reference")(feed)
    assert_same(*(dict(zip(names, each.values(), strict=True)) for each in (found, expected)), rtol=2e-5, atol=1e-12)


n = Symbol("n")
INDICES = np.array([[2, -1], [0, 1]])
FORMS = {
    "scatter": (
        lambda x, i: x.apply(ops.ScatterElements(1, "add"), i, x.slice({0: (0, 2, 1), 1: (0, 2, 1)})),
        "ScatterElements",
    ),
    "scatter_nd": (lambda x, i: x.apply(ops.ScatterND(), i, x.sum([0]).slice({0: (0, 2, 1)})), "ScatterND"),
    "gather_nd": (lambda x, i: x.apply(ops.GatherND(), i), "GatherND"),
    "argmax": (lambda x, i: x.apply(ops.ArgReduce("max", 0, last=True)), "ArgMax"),
    "sort": (lambda x, i: tuple(Tensor.all_of(x.graph, ops.Sort(0, True), x)), "TopK"),
    "sum": (lambda x, i: x.apply(ops.Scan("add", 0, True, True)), "CumSum"),
    "product": (lambda x, i: x.apply(ops.Scan("mul", 0, True, True)), "Scan"),
    "assign": (lambda x, i: x.apply(UpdateSlice((1, 5), (1, -2), (2, 2)), i.cast(np.float32)), "Where"),
    "random": (lambda x, i: x + Tensor.of(x.graph, ops.Random((n, 6), 3)), "BitShift"),
    "reflect": (lambda x, i: x.apply(ops.Pad((1, 2), (0, 1), "reflect")), "Pad"),
    "far_wrap": (lambda x, i: x.apply(ops.Pad((0, 9), (-1, 1), "wrap")), "Gather"),
    "rms_norm": (lambda x, i: x.apply(ops.Norm((1,), centred=False)), "Sqrt"),
    "trace": (lambda x, i: (x @ x.T).apply(ops.Einsum("ii->")), "Einsum"),
    "stretched": (lambda x, i: x.apply(ops.Einsum("ab,ab->b"), x.sum([0], True)), "ReduceSum"),
    "sigmoid": (lambda x, i: pointwise("s", lambda v: 1.0 / (1.0 + ops.tensor.apply("exp", -v)), x), "Sigmoid"),
    "same_conv": (
        lambda x, i: x.T.unsqueeze([0]).apply(
            ops.Conv((Slide(2, 2, 1, n % 2, 0),), 2), Tensor.constant(x.graph, normal(4, 3, 2))
        ),
        "Conv",
    ),
    "same_pool": (lambda x, i: x.T.unsqueeze([0]).apply(ops.Pool("mean", (Slide(2, 2, 1, n % 2, 0),))), "ReduceSum"),
    "unused_operand": (lambda x, i: pointwise("first", lambda a, b: a, x.sum([0]), x), "Expand"),
}


@pytest.mark.parametrize("name", FORMS)
def test_operators_and_their_maps(name, path):
    function, operator = FORMS[name]
    ws = build(function, x=["n", 6], i=INDICES)
    for rows in (3, 4):
        assert operator in assert_exports(ws, path, {"x": normal(rows, 6)})
    if name != "sort":  # its maps look at the bits of floats
        ws.apply(wb.transforms.ExpandAll())
        assert_exports(wb.Workspace(ws.graph), path, {"x": normal(5, 6)})


def test_regions_and_computed_extents(path):
    def function(x, w, count):
        def step(body, trip, state):
            state = primitive("tanh", state[0] @ body.capture(w) + 1.0)
            return Trip([state], [state.sum([1])])

        last, sums = loop(x.graph, count, [x], step)
        (chosen,) = branch(x.sum() > 0.0, lambda b: [b.capture(last) * 2.0 + 1.0], lambda b: [b.capture(x)])
        return chosen, sums, Tensor.of(x.graph, ops.Iota(*computed_extents(count)))

    ws = build(function, x=["n", 20], w=normal(20, 20), count=(np.int64, []))
    for _ in range(2):
        for sign, count in [(1, 3), (-1, 1)]:
            operators = assert_exports(ws, path, {"x": sign * np.abs(normal(count + 1, 20)), "count": np.array(count)})
            assert operators["Loop"] == operators["If"] == 1
        ws.optimize()
    assert "index arithmetic" not in repr(ws.export(path))


@dataclass(frozen=True)
class Negate(Transform, abstract=True):
    def rewrite(self, graph):
        (node,) = graph.nodes.values()
        stages = tuple(
            stage.map(lambda root: -root if root.dtype == np.float32 else root) for stage in node.kernel.stages
        )
        graph.replace(
            node, type(node.kernel)(node.kernel.inputs, node.kernel.outputs, node.kernel.axes, stages), node.inputs
        )


def test_a_kernel_that_a_user_changed_is_written_as_it_now_is(path):
    ws, feed = build(lambda x: x * x + 1.0, x=[4]), {"x": normal(4)}
    ws.apply(Everywhere(FuseElementwise))
    ws.apply(Negate())
    ws.optimize()
    exported(ws, path)
    assert_same(run_onnxruntime(path, feed), {"y": -(feed["x"] ** 2 + 1)})


def test_loops_for_each_element(path):
    def halvings(value):
        def step(i, size, count):
            (inner,) = iterate(2, [count], lambda j, total: [total + j + i])
            return size * 0.5, inner

        return iterate(9, [abs(value) * 20.0, const(0, INT64)], step, until=lambda size, count: size < 1.0)[1]

    ws = build(lambda x: pointwise("halvings", halvings, x) + 1, x=["n", 4])
    for _ in range(2):
        assert assert_exports(ws, path, {"x": normal(5, 4)})["Loop"] == 1
        ws.optimize()


@dataclass(frozen=True)
class Printed(DriverOperator):
    def run(self, driver, operands):
        return operands


def test_nodes_with_no_form_are_refused_by_name(path, monkeypatch):
    def function(x):
        shown = (x + 1.0).apply(Printed(results=(x.type,)))
        return shown * 2.0, pointwise("bits", lambda v: v.bitcast(np.dtype("int32")), x)

    monkeypatch.setattr(onnx.defs, "onnx_opset_version", lambda: 24)
    path.write_bytes(b"before")
    ws = build(function, x=[4])
    for _ in range(2):
        with pytest.raises(wb.WorkbenchError, match=r"(?s)2 parts.*printed.*no operator like.*bits.*needs opset 26"):
            ws.export(path)
        ws.optimize()
    assert path.read_bytes() == b"before" and list(path.parent.iterdir()) == [path]


def test_outputs_may_be_inputs_weights_or_each_other(path):
    model = onnx_model(
        "g (float[2] x) => (float[2] x, float[300] w, float[2] a, float[2] b) { a = Neg(x) b = Neg(x) }", w=normal(300)
    )
    assert_exports(wb.load(model), path, {"x": normal(2)})


@pytest.mark.parametrize("asked", [False, True])
def test_large_weights_go_in_a_side_file(asked, path, monkeypatch):
    if not asked:
        monkeypatch.setattr(exporting, "_LARGEST_PROTOBUF", 20_000)
    ws = build(lambda x, v, w: x @ v @ w + x @ v, x=[2, 70], v=normal(70, 70), w=normal(70, 70, seed=1))
    report = ws.export(path, external_data=asked)
    assert report.weight_bytes == 2 * 70 * 70 * 4 <= report.data_path.stat().st_size and path.stat().st_size < 2000
    onnx.checker.check_model(path, full_check=True)
    feed = {"x": normal(2, 70)}
    expected = ws.compile("reference")(feed)
    assert_same(run_onnxruntime(path, feed), expected, atol=1e-3)
    loaded = wb.load(path)
    loaded.export(path, external_data=True)  # over its own source
    assert_same(wb.load(path).compile("reference")(feed), expected)
    assert sorted(each.name for each in path.parent.iterdir()) == ["exported.onnx", "exported.onnx.data"]


@pytest.mark.parametrize(("dtype", "opset"), [("int4", 21), ("bfloat16", 20), ("float8_e4m3fn", 20), ("float16", 20)])
def test_narrow_weights_keep_their_type(dtype, opset, path):
    def function(x):
        weights = Tensor(x.graph, x.graph.add_constant("w", Stored((normal(40, 41) * 2).astype(dtype))))
        return x @ weights.cast(np.float32)

    ws = build(function, x=[2, 40])
    assert_exports(ws, path, {"x": normal(2, 40)})
    assert ws.export(path, external_data=True).opset == opset
    assert wb.load(path).graph.constants["w"].array().tobytes() == ws.graph.constants["w"].array().tobytes()


def test_an_unknown_operator_is_written_back_as_it_came(path):
    model = onnx_model(
        """g (float[n, 4] x) => (float[n, 4] y) <float[n, 4] a> {
            twice = Add(x, x)  a = com.microsoft.QuickGelu<alpha = 1.5>(twice)  y = Mul(a, x) }"""
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    ws, feed = wb.load(model, machine=MACHINE), {"x": normal(3, 4)}
    ws.optimize()
    ws.save(path)
    assert exported(wb.Workspace.open(path), path)["QuickGelu"] == 1
    assert_same(run_onnxruntime(path, feed), run_onnxruntime(model, feed))


def test_sequences_keep_their_declared_types(path):
    model = onnx_model(
        "g (seq(float[2]) items, float[2] x) => (seq(float[2]) more) { more = SequenceInsert(items, x) }"
    )
    exported(wb.load(model), path)
    assert [each.type for each in onnx.load(path).graph.output] == [model.graph.output[0].type]
    assert len(run_onnxruntime(path, {"items": [normal(2)], "x": normal(2)})["more"]) == 2


def test_kept_nodes_of_an_old_opset_keep_their_meaning(path):
    model = onnx_model(
        """g (float[24] x, int64[k] shape, string[2] words) => (float[a, b, c] y, string[4] both) {
            cube = Reshape(x, shape)  y = Softmax(cube)  both = Concat<axis = 0>(words, words) }""",
        opset=11,
    )
    feed = {"x": normal(24), "shape": np.array([2, 3, 4]), "words": np.array(["a", "bc"], object)}
    exported(wb.load(model), path)
    assert_same(run_onnxruntime(path, feed), run_onnxruntime(model, feed))


def test_lowered_precision_is_written_in_full(path):
    ws, feed = build(lambda x, w: x @ w + 1.0, x=["n", 64], w=normal(64, 32)), {"x": normal(3, 64)}
    expected = ws.compile("reference")(feed)
    ws.optimize()
    ws.apply(LowerPrecision("matmul", "int8"))
    ws.apply(Specialize({"n": 3}))
    assert "written at full precision" in repr(ws.export(path))
    assert_same(run_onnxruntime(path, feed), expected)
    assert not wb.load(path).graph.symbols


@pytest.mark.slow
def test_onnxs_node_tests_survive_saving_export_and_reload(path, monkeypatch):
    """Exported models take the place of the originals, and ONNX's own answers judge them."""
    names = [name for name in node_tests.cases() if name not in node_tests.expected_failures("reference")]
    failures = {}
    for name in (name for name in names if "_expanded" not in name):
        case = node_tests.cases()[name]
        wb.Workspace(archive.loads(archive.dumps(wb.load(case.model).graph)), machine=MACHINE).export(path)
        monkeypatch.setattr(case, "model", onnx.load(path))
        onnx.checker.check_model(case.model, full_check=True)
        if failure := node_tests.failure(name, "reference"):
            failures[name] = failure
    assert not failures


def upsampler():
    return onnx_model(
        """g (float[n, 4, h, w] x) => (float[n, 3, a, b] y) {
            step = Constant<value = float {0.05}>()
            small = QuantizeLinear(x, step)  back = DequantizeLinear(small, step)
            shape = Shape(x)  factors = Constant<value = int64[4] {1, 1, 2, 3}>()  sizes = Mul(shape, factors)
            large = Resize<mode = "linear">(back, , , sizes)  gated = HardSwish(large)
            y = ConvTranspose<strides = [2, 2]>(gated, weights) }""",
        opset=14,
        weights=normal(4, 3, 2, 2),
    )


def test_operators_that_were_taken_apart_are_written_whole(path):
    ws, feed = wb.load(upsampler(), machine=MACHINE), {"x": normal(2, 4, 5, 3)}
    for _ in range(2):
        assert exported(ws, path) == Counter(node.op_type for node in upsampler().graph.node)
        assert_same(run_onnxruntime(path, feed), run_onnxruntime(upsampler(), feed))
        ws.optimize()
    assert "index arithmetic" not in repr(ws.export(path))


@dataclass(frozen=True)
class Reweigh(Transform, abstract=True):
    def rewrite(self, graph):
        graph.add_constant("weights", Stored(normal(4, 3, 2, 2, seed=1)))


def test_nothing_is_restored_after_a_step_that_is_not_ours(path):
    ws = wb.load(upsampler(), machine=MACHINE)
    ws.apply(Reweigh())
    assert "ConvTranspose" not in assert_exports(ws, path, {"x": normal(2, 4, 5, 3)})
    assert "index arithmetic" in repr(ws.export(path))


@pytest.mark.parametrize("name", ["encoder", "convnet"])
def test_gradients_export(name, path):
    sizes = {"encoder": {"sequence_length": 5}, "convnet": {"height": 17, "width": 12}}[name]
    forward = wb.example(name, sizes=sizes, machine=MACHINE)
    ws = forward.gradient(wrt=list(forward.graph.constants)[:3])
    ws.optimize("reference")
    assert_exports(ws, path, ws.example_inputs(), rtol=1e-3, atol=1e-3)
