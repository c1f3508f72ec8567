"""Models of one ONNX node, and holding them to outside answers."""

import numpy as np
from onnx import helper, numpy_helper

import workbench as wb
from support import MACHINE, assert_same, run_onnxruntime


class Fed:
    """An input that is fed at run time. A plain array or list is an initializer, and None is an omitted input."""

    def __init__(self, array):
        self.array = np.asarray(array)


def fed(*shape, seed=0, dtype=np.float32, scale=1.0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape) * scale
    return Fed((abs(values) if np.dtype(dtype).kind == "u" else values).astype(dtype))


def node_model(op, *inputs, opset=20, outputs=1, symbolic=False, **attributes):
    """The model and its feed. With `symbolic`, each extent of a fed input but 1 is a symbol, named after its value."""
    names = ["" if given is None else f"x{place}" for place, given in enumerate(inputs)]
    named = dict(zip(names, inputs, strict=True))
    feed = {name: given.array for name, given in named.items() if isinstance(given, Fed)}
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            [f"n{extent}" if symbolic and extent != 1 else extent for extent in array.shape],
        )
        for name, array in feed.items()
    ]
    weights = [numpy_helper.from_array(np.asarray(named[name]), name) for name in names if name and name not in feed]
    results = [f"y{place}" for place in range(outputs)]
    node = helper.make_node(op, names, results, **attributes)
    graph = helper.make_graph([node], op, declared, list(map(helper.make_empty_tensor_value_info, results)), weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), feed


def _load(model):
    names = {dim.dim_param for info in model.graph.input for dim in info.type.tensor_type.shape.dim}
    return wb.load(model, sizes={name: int(name[1:]) for name in names if name}, machine=MACHINE)


def run_node(op, *inputs, target="reference", **options):
    model, feed = node_model(op, *inputs, **options)
    ws = _load(model)
    if target == "cpu":
        ws.optimize("cpu")
    return list(ws.compile(target, threads=1)(feed).values())


def check_node(op, *inputs, target, expected=None, deferred=False, rtol=1e-4, atol=1e-5, **options):
    """Against ONNX Runtime, or `expected`: with fixed sizes, and with symbolic ones, which must stay symbolic."""
    model, feed = node_model(op, *inputs, **options)
    answer = run_onnxruntime(model, feed) if expected is None else {f"y{n}": each for n, each in enumerate(expected)}
    for symbolic in (False, True):
        ws = _load(node_model(op, *inputs, symbolic=symbolic, **options)[0])
        assert any(node.kernel.is_opaque for node in ws.graph.nodes.values()) == (symbolic and deferred)
        # Compiling is what costs time, so the CPU gets one of the two, by a fixed lot.
        if target == "reference" or symbolic == (len(model.SerializeToString()) % 2 == 0):
            if target == "cpu":
                ws.optimize("cpu")
            assert_same(ws.compile(target, threads=1)(feed), answer, rtol, atol)
