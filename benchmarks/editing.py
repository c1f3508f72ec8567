"""How long editing takes on BERT-base, and how `optimize` grows with the number of layers.

python -m benchmarks.editing
"""

import os
import statistics
import tempfile

import numpy as np
import onnx

import workbench as wb
from benchmarks.measuring import seconds
from benchmarks.models import model_path
from workbench.analysis.products import products
from workbench.transforms import Tile

SIZES = {"batch_size": 1, "sequence_length": 128}


def report(what: str, times: list[float], target: float) -> None:
    first, median, worst = (1000 * each for each in (times[0], statistics.median(times), max(times)))
    print(f"{what:34} first {first:6.1f} ms, median {median:6.1f} ms, worst {worst:6.1f} ms (target {target:g} ms)")


def encoder(layers: int, width: int = 64, heads: int = 4) -> bytes:
    """A transformer encoder, spelled as exporters spell it, with weights that are too small to matter."""
    nodes, weights, rng = [], [], np.random.default_rng(0)

    def constant(value: object) -> str:
        weights.append(onnx.numpy_helper.from_array(np.asarray(value), f"weight{len(weights)}"))
        return weights[-1].name

    def weight(*shape: int) -> str:
        return constant(rng.standard_normal(shape, np.float32))

    def node(op: str, *inputs: str, **attributes: object) -> str:
        name = f"/layer.{layer}/{op}_{len(nodes)}"
        nodes.append(onnx.helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def linear(x: str, rows: int, columns: int) -> str:
        return node("Add", node("MatMul", x, weight(rows, columns)), weight(columns))

    def norm(x: str) -> str:
        centred = node("Sub", x, node("ReduceMean", x, axes=[-1]))
        variance = node("ReduceMean", node("Pow", centred, constant(np.float32(2))), axes=[-1])
        scaled = node("Div", centred, node("Sqrt", node("Add", variance, constant(np.float32(1e-12)))))
        return node("Add", node("Mul", scaled, weight(width)), weight(width))

    x = "x"
    for layer in range(layers):  # noqa: B007
        query, key, value = (
            node("Transpose", node("Reshape", linear(x, width, width), constant([0, 0, heads, -1])), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = node("Add", node("Div", node("MatMul", query, key), constant(np.float32(4))), "mask")
        mixed = node("Transpose", node("MatMul", node("Softmax", scores), value), perm=[0, 2, 1, 3])
        x = norm(node("Add", linear(node("Reshape", mixed, constant([0, 0, width])), width, width), x))
        wide = linear(x, width, 4 * width)
        step = node("Add", node("Erf", node("Div", wide, constant(np.float32(2**0.5)))), constant(np.float32(1)))
        x = norm(
            node("Add", linear(node("Mul", node("Mul", wide, step), constant(np.float32(0.5))), 4 * width, width), x)
        )
    batch, length = SIZES
    shapes = {"x": [batch, length, width], "mask": [batch, 1, 1, length], x: [batch, length, width]}
    *inputs, output = (onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in shapes.items())
    graph = onnx.helper.make_graph(nodes, "encoder", inputs, [output], weights)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)]).SerializeToString()


def editing() -> None:
    ws = wb.load(model_path("bert"), sizes=SIZES)
    ws.cost()
    suggesting, stepping = [], []
    for _ in range(10):
        suggesting.append(seconds(ws.suggest))
        best = ws.suggest()[0]
        stepping.append(seconds(lambda best=best: repr(ws.apply(best))))
    report("suggest", suggesting, 200)
    report("a step, with its cost and diff", stepping, 50)

    ws.optimize("cpu")
    ws.compile("cpu")
    names = [node.name for node in ws.graph.nodes.values() if products(node.kernel) and len(node.kernel.stages) == 1]
    compiling = []
    for number, name in enumerate(names[:5], 1):
        ws.apply(Tile(name, ws.graph[name].kernel.schedule.loops[-2].name, 12 * number + 1))
        compiling.append(seconds(ws.compile))
    report("recompile after changing a kernel", compiling, 1000)


def growth() -> None:
    """With warm caches, which is the harder case: nothing is left but the work that grows."""
    times = {}
    for layers in (12, 120):
        model = encoder(layers)
        times[layers] = min(seconds(lambda model=model: wb.load(model, sizes=SIZES).optimize()) for _ in range(4))
        print(f"load and optimize, {layers:3} layers      {times[layers]:.3f} s")
    print(f"ten times the layers take {times[120] / times[12]:.1f} times as long (target 12)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["WORKBENCH_CACHE"] = cache
        editing()
        growth()
