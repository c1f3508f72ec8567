"""Inputs of any size that are unlike the models on which the package was tuned. Their weights are random and small."""

from typing import Any

import numpy as np
import onnx

WIDTH = 48


class _Writer:
    def __init__(self) -> None:
        self.rng, self.scope = np.random.default_rng(0), ""
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def constant(self, value: object) -> str:
        self.weights.append(onnx.numpy_helper.from_array(np.asarray(value), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape: int) -> str:
        return self.constant(self.rng.standard_normal(shape, np.float32) / WIDTH**0.5)

    def __call__(self, op: str, *inputs: str, **attributes: Any) -> str:
        value = f"v{len(self.nodes)}"
        name = self.scope and f"{self.scope}/{op}_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op, inputs, [value], name, **attributes))
        return value

    def linear(self, x: str) -> str:
        """With the weights transposed in the graph, as PyTorch's exporter leaves them when it does not optimise."""
        return self("MatMul", x, self("Transpose", self.weight(WIDTH, WIDTH)))

    def model(self, output: str) -> onnx.ModelProto:
        shape = ["batch", "steps", WIDTH]
        ends = ([onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)] for name in ("x", output))
        graph = onnx.helper.make_graph(self.nodes, "stranger", *ends, self.weights)
        return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)])


def gated_network(blocks: int) -> onnx.ModelProto:
    """Named blocks of 22 nodes, as in a speech model: a norm, a gated depthwise convolution, and channel attention."""
    node, x = _Writer(), "x"
    for block in range(blocks):
        node.scope = f"/blocks.{block}/norm"
        power = node("Add", node("ReduceMean", node("Mul", x, x), axes=[-1]), node.constant(np.float32(1e-6)))
        normed = node("Mul", node("Div", x, node("Sqrt", power)), node.weight(WIDTH))
        node.scope = f"/blocks.{block}/mixer"
        gate, signal = node.linear(normed), node.linear(normed)
        signal = node("Transpose", signal, perm=[0, 2, 1])
        signal = node("Conv", signal, node.weight(WIDTH, 1, 5), group=WIDTH, pads=[4, 0])
        mixed = node("Mul", node("Transpose", signal, perm=[0, 2, 1]), node("Mul", gate, node("Sigmoid", gate)))
        node.scope = f"/blocks.{block}/excite"
        pooled = node.linear(node("ReduceMean", mixed, axes=[1]))
        x = node("Add", x, node("Mul", mixed, node("Sigmoid", pooled)))
    return node.model(x)


def tangle(count: int) -> onnx.ModelProto:
    """A random graph with skip connections, no names and no repeats."""
    node, values = _Writer(), ["x"]
    for _ in range(count):
        op = str(node.rng.choice(["Add", "Sub", "Mul", "MatMul", "Tanh", "Tanh", "Sigmoid", "Softmax"]))
        if op in ("Add", "Sub", "Mul"):
            values.append(node(op, values[-1], str(node.rng.choice(values[-12:]))))
        else:
            values.append(node(op, values[-1], *([node.weight(WIDTH, WIDTH)] if op == "MatMul" else [])))
    return node.model(values[-1])


def reaction_diffusion(u: np.ndarray, v: np.ndarray, steps: int) -> None:
    """Gray and Scott's model on a ring. A trace unrolls its steps."""
    for _ in range(steps):
        reacted = u * v * v
        u += 0.16 * (np.roll(u, 1) + np.roll(u, -1) - 2 * u) - reacted + 0.035 * (1 - u)
        v += 0.08 * (np.roll(v, 1) + np.roll(v, -1) - 2 * v) + reacted - 0.1 * v
