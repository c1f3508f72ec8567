"""For tests of transformations: take steps, and hold the compiled result to an outside answer."""

import numpy as np
import pytest

from support import assert_same
from workbench.errors import NotApplicable


def random_feed(ws, **sizes):
    rng, graph = np.random.default_rng(0), ws.graph
    shapes = {name: [(ws.sizes | sizes).get(str(n), n) for n in graph.type(name).shape] for name in graph.inputs}
    return {name: rng.standard_normal(shape).astype(graph.type(name).dtype) for name, shape in shapes.items()}


def assert_computes(ws, function, *, rtol=1e-4, atol=1e-4, **sizes):
    """`function` is NumPy on the inputs, by name."""
    feed = random_feed(ws, **sizes)
    returned = function(**feed)
    arrays = returned if isinstance(returned, tuple) else (returned,)
    expected = {
        name: np.asarray(array, ws.graph.type(name).dtype) for name, array in zip(ws.graph.outputs, arrays, strict=True)
    }
    for target in ("reference", "cpu"):
        assert_same(ws.compile(target)(feed), expected, rtol=rtol, atol=atol)


def assert_refuses(ws, step, reason):
    graph = ws.graph
    with pytest.raises(NotApplicable, match=reason):
        ws.apply(step)
    assert ws.graph is graph


def only_node(ws):
    (node,) = ws.graph.nodes.values()
    return node


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)
