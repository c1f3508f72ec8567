"""What many tests need: small graphs and models, and outside answers to compare with."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import workbench as wb
from workbench.ir import GraphBuilder, Stored
from workbench.ops import Copy, Tensor

MACHINE = "avx512-2core"


def relative_error(found, expected):
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(np.asarray(found, np.float64) - expected) / max(np.linalg.norm(expected), 1e-300)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def build(function, *, sizes=None, machine=MACHINE, **inputs):
    """A workspace of `function` over tracing tensors. An input is a float32 shape, `(dtype, shape)` or a constant.

    The outputs are named `y`, or `y0`, `y1`...
    """
    graph = GraphBuilder()

    def declare(name, given):
        if isinstance(given, np.ndarray):
            return Tensor(graph, graph.add_constant(name, Stored(given.copy())))
        return Tensor.input(graph, name, *(given if isinstance(given, tuple) else (np.float32, given)))

    returned = function(**{name: declare(name, given) for name, given in inputs.items()})
    results = {f"y{n}": each for n, each in enumerate(returned)} if isinstance(returned, tuple) else {"y": returned}
    for name, result in results.items():
        if result.name in graph.values and graph.producer(result.name):
            graph.rename(result.name, name)
            result.name = name
        else:
            graph.add(Copy(), [result.name], [name])
        graph.outputs.append(name)
    return wb.Workspace(graph.finish(), sizes=sizes, machine=machine)


def onnx_model(text, opset=20, **weights):
    """A model from a graph in ONNX's text syntax, with `weights` as initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items())
    return model


def run_onnxruntime(model, feed):
    """Its own optimiser is off, so that its answer is the model's."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feed), strict=True))


def assert_same(found, expected, rtol=1e-4, atol=1e-5):
    """Names, order, shapes and types exactly; so too integers, NaN positions and infinities."""
    assert list(found) == list(expected)
    for name, array in expected.items():
        exact = "float" not in np.asarray(array).dtype.name
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        if exact:
            np.testing.assert_array_equal(found[name], array, err_msg=name)
        else:
            wide = [each.astype(np.float64) for each in (found[name], array)]
            np.testing.assert_allclose(*wide, rtol=rtol, atol=atol, err_msg=name)


def assert_runs_to(ws, feed, expected, **tolerances):
    """On the reference and the CPU, as it stands and after `optimize`."""
    for optimized in (False, True):
        if optimized:
            ws.optimize("cpu")
        for target in ("reference", "cpu"):
            assert_same(ws.compile(target)(feed), expected, **tolerances)


def labels(ws):
    return [node.label for node in ws.graph.nodes.values()]
