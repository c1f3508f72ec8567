import numpy as np
import pytest

import workbench as wb
from support import build, normal
from workbench.ops import Iota, Tensor, concat
from workbench.ops.control import Trip, branch, computed_extents, loop

pytestmark = pytest.mark.parametrize("target", ["reference", "cpu"])


def test_a_loop_carries_stacks_and_captures(target):
    def powers(x):
        def step(body, trip, state):
            return Trip([state[0] * body.capture(x)], [state[0].sum()])

        return tuple(loop(x.graph, x.shape[0], [x], step))

    program = build(powers, x=["n"]).compile(target)
    for x in (normal(3), normal(0), normal(5)):
        found = program({"x": x})
        np.testing.assert_allclose(found["y0"], x ** (len(x) + 1), rtol=1e-5)
        np.testing.assert_allclose(found["y1"], [np.sum(x ** (k + 1)) for k in range(len(x))], rtol=1e-4)


def test_a_carried_value_may_grow_until_a_condition_fails(target):
    def doubled(x):
        def step(body, trip, state):
            longer = concat([state[0], state[0]], 0)
            return Trip([longer], condition=longer.sum() < 20.0)

        return loop(x.graph, 100, [x], step)[0] + 1.0

    found = build(doubled, x=[2]).compile(target)({"x": [1, 2]})["y"]
    np.testing.assert_array_equal(found, [2, 3] * 8)


def test_branches_may_differ_in_shape(target):
    def choose(x):
        (chosen,) = branch(x.sum() > 0.0, lambda b: [b.capture(x)], lambda b: [concat([b.capture(x)] * 2, 0)])
        return -chosen

    program = build(choose, x=[2]).compile(target)
    assert program({"x": [1, 2]})["y"].tolist() == [-1, -2]
    assert program({"x": [1, -2]})["y"].tolist() == [-1, 2, -1, 2]


def test_a_computed_extent_is_bound_before_its_first_use(target):
    ws = build(lambda n: Tensor.of(n.graph, Iota(*computed_extents(n * 2))), n=(np.int64, []))
    program = ws.compile(target)
    assert [program({"n": n})["y"].tolist() for n in (2, 0)] == [[0, 1, 2, 3], []]
    with pytest.raises(wb.WorkbenchError, match="an extent cannot be -2"):
        program({"n": -1})
    timeline = np.zeros(len(ws.graph.nodes) + 1)
    program.run({"n": np.array(3)}, timeline)
    assert (np.diff(timeline) > 0).all()
