"""Small built-in models with random weights, spelled as exporters spell them. They need no network."""

from collections.abc import Callable

import numpy as np

from workbench.analysis.machine import Machine
from workbench.errors import InputError
from workbench.ir import GraphBuilder, Origin, Sizes
from workbench.ir.types import FLOAT32, concrete
from workbench.ops import BatchNorm, Conv, Gather, Pool, Slide, Softmax, Tensor, primitive
from workbench.workspace import Workspace


class _Model:
    def __init__(self) -> None:
        self.graph, self.rng = GraphBuilder(), np.random.default_rng(0)

    def enter(self, path: str) -> None:
        *scope, op = path.split("/")
        self.graph.stem, self.graph.origins = path, (Origin(path, op, tuple(scope)),)

    def weight(self, *shape: int, spread: float = 0.1, mean: float = 0.0) -> Tensor:
        return Tensor.constant(self.graph, self.rng.normal(mean, spread, shape), FLOAT32)

    def linear(self, path: str, x: Tensor, width: int) -> Tensor:
        (depth,) = concrete(x.shape[-1:], {})
        self.enter(f"{path}/MatMul")
        product = x @ self.weight(depth, width, spread=depth**-0.5)
        self.enter(f"{path}/Add")
        return product + self.weight(width)

    def add_and_norm(self, path: str, x: Tensor, residual: Tensor) -> Tensor:
        self.enter(f"{path}/Add")
        x = x + residual
        self.enter(f"{path}/norm/LayerNorm")
        centred, width = x - x.mean([-1], keepdims=True), concrete(x.shape[-1:], {})
        deviation = primitive("sqrt", (centred * centred).mean([-1], keepdims=True) + 1e-12)
        return centred / deviation * self.weight(*width, mean=1) + self.weight(*width)

    def conv(self, path: str, x: Tensor, channels: int, size: int, stride: int = 1) -> Tensor:
        (depth,) = concrete(x.shape[1:2], {})
        self.enter(f"{path}/Conv")
        slide = Slide(size, stride, before=size // 2, after=size // 2)
        x = x.apply(Conv((slide, slide)), self.weight(channels, depth, size, size, spread=depth**-0.5 / size))
        self.enter(f"{path}/BatchNorm")
        return x.apply(BatchNorm(), *(self.weight(channels, 1, 1, mean=mean) for mean in (1, 0, 0, 1)))

    def relu(self, path: str, x: Tensor) -> Tensor:
        self.enter(f"{path}/Relu")
        return primitive("max", x, 0.0)


def _encoder(model: _Model, width: int = 128, heads: int = 4) -> Tensor:
    tokens, mask = (
        Tensor.input(model.graph, name, np.int64, ["batch_size", "sequence_length"])
        for name in ("input_ids", "attention_mask")
    )
    model.enter("embeddings/Gather")
    x = model.weight(1000, width, spread=1).apply(Gather(), tokens)
    model.enter("embeddings/Mask")
    hidden = (1.0 - mask.unsqueeze([1, 2]).cast(FLOAT32)) * float(np.finfo(FLOAT32).min)
    for layer in ("layer.0", "layer.1"):
        projected = [model.linear(f"{layer}/attention/{name}", x, width) for name in ("query", "key", "value")]
        model.enter(f"{layer}/attention/Heads")
        query, key, value = (each.reshape([*x.shape[:2], heads, -1]).transpose([0, 2, 1, 3]) for each in projected)
        model.enter(f"{layer}/attention/Scores")
        scores = query @ key.transpose([0, 1, 3, 2]) / (width / heads) ** 0.5 + hidden
        model.enter(f"{layer}/attention/Mix")
        mixed = (scores.apply(Softmax((3,))) @ value).transpose([0, 2, 1, 3]).reshape(x.shape)
        x = model.add_and_norm(f"{layer}/attention", model.linear(f"{layer}/attention/output", mixed, width), x)
        wide = model.linear(f"{layer}/feed_forward/up", x, 4 * width)
        model.enter(f"{layer}/feed_forward/Gelu")
        wide = wide * (primitive("erf", wide / 2**0.5) + 1.0) * 0.5
        x = model.add_and_norm(f"{layer}/feed_forward", model.linear(f"{layer}/feed_forward/down", wide, width), x)
    return x


def _convnet(model: _Model) -> Tensor:
    image = Tensor.input(model.graph, "image", FLOAT32, ["batch_size", 3, "height", "width"])
    x = model.relu("stem", model.conv("stem", image, 64, 7, stride=2))
    model.enter("stem/MaxPool")
    x = x.apply(Pool("max", (Slide(3, 2, before=1, after=1),) * 2))
    for block in ("block.0", "block.1"):
        inner = model.relu(f"{block}/first", model.conv(f"{block}/first", x, 64, 3))
        inner = model.conv(f"{block}/second", inner, 64, 3)
        model.enter(f"{block}/Add")
        x = model.relu(block, inner + x)
    model.enter("head/Mean")
    return model.linear("head", x.mean([2, 3]), 10)


_EXAMPLES: dict[str, Callable[[_Model], Tensor]] = {"encoder": _encoder, "convnet": _convnet}


def example(name: str = "encoder", *, sizes: Sizes | None = None, machine: str | Machine | None = None) -> Workspace:
    """`"encoder"`, two transformer layers over 1,000 tokens, or `"convnet"`, two residual blocks."""
    if name not in _EXAMPLES:
        raise InputError(f"there is no example {name!r}; there are {', '.join(_EXAMPLES)}")
    model = _Model()
    model.graph.rename(_EXAMPLES[name](model).name, "output")
    model.graph.outputs.append("output")
    return Workspace(model.graph.finish(), name, sizes=sizes, machine=machine)
