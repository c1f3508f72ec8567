"""Branches and loops, against gradients worked out by hand."""

import numpy as np
import pytest

import workbench as wb
from support import assert_runs_to, build, normal
from workbench.ops import Gather, concat, primitive
from workbench.ops.control import Trip, branch, loop


@pytest.mark.parametrize("sign", [1, -1])
def test_only_the_branch_taken_has_a_gradient(sign):
    def function(x, w):
        def then(body):
            return [body.capture(x) * body.capture(w)]

        return branch(x.sum() > 0, then, lambda body: [primitive("exp", body.capture(x))])[0].sum()

    x, w = sign * np.abs(normal(4)), normal(4, seed=1)
    y, of_x, of_w = (x @ w, w, x) if sign > 0 else (np.exp(x).sum(), np.exp(x), 0 * w)
    backward = build(function, x=["n"], w=["n"]).gradient()
    assert_runs_to(backward, {"x": x, "w": w}, {"y": np.asarray(y), "x_grad": of_x, "w_grad": of_w})


@pytest.mark.parametrize("steps", [0, 1, 5])
def test_a_recurrence_of_any_length(steps):
    def function(h, w, xs):
        def step(body, trip, state):
            following = primitive("tanh", state[0] @ body.capture(w) + body.capture(xs).apply(Gather(0), trip))
            return Trip([following], stacked=[following])

        last, every = loop(h.graph, xs.shape[0], [h], step)
        return last.sum() + (every * every).sum()

    h, w, xs = normal(3), normal(3, 3), normal(steps, 3)
    states = [h]
    for x in xs:
        states.append(np.tanh(states[-1] @ w + x))
    of_h, of_w, of_xs = np.ones_like(h), np.zeros_like(w), np.zeros_like(xs)
    for t in reversed(range(steps)):
        of_xs[t] = (of_h + 2 * states[t + 1]) * (1 - states[t + 1] ** 2)
        of_h, of_w = w @ of_xs[t], of_w + np.outer(states[t], of_xs[t])
    y = np.asarray(states[-1].sum() + np.square(states[1:]).sum(), np.float32)
    backward = build(function, h=[3], w=[3, 3], xs=["steps", 3]).gradient()
    assert_runs_to(backward, {"h": h, "w": w, "xs": xs}, {"y": y, "h_grad": of_h, "w_grad": of_w, "xs_grad": of_xs})


def test_a_loop_that_stops_on_its_data():
    def function(x):
        def step(body, trip, state):
            grown = state[0] * body.capture(x)
            return Trip([grown], condition=grown < 10.0)

        return loop(x.graph, 100, [x], step)[0]

    program = build(function, x=[]).gradient().compile("cpu", threads=1)
    for x, power in [(2.0, 4), (3.0, 3)]:
        assert program({"x": x})["x_grad"] == power * x ** (power - 1)


def test_a_growing_value_is_refused():
    def function(x):
        return loop(x.graph, 3, [x], lambda body, trip, state: Trip([concat(state * 2, 0)]))[0].sum()

    with pytest.raises(wb.WorkbenchError, match="shape changes from trip to trip"):
        build(function, x=[2]).gradient()
