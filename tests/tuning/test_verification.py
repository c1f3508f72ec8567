import math
from dataclasses import dataclass

import numpy as np
import pytest

import workbench as wb
from support import MACHINE, build, normal
from workbench.backends.reference import ReferenceProgram
from workbench.backends.targets import TARGETS
from workbench.ir import Stored
from workbench.ops import Copy, Pointwise, Softmax, primitive
from workbench.ops.elementwise import placeholder
from workbench.transforms import Everywhere, Expand, FuseElementwise, Transform
from workbench.tuning.verification import compare


@dataclass(frozen=True)
class Scale(Transform, abstract=True):
    """Wrong unless the node only multiplies by `factor`."""

    node: str
    factor: float = 1.0

    def rewrite(self, graph):
        node = graph[self.node]
        formula = placeholder(0, graph.type(node.inputs[0]).dtype) * self.factor
        graph.replace(node, Pointwise(formula, "scale"), node.inputs[:1])


@dataclass(frozen=True)
class Edit(Transform, abstract=True):
    change: object

    def rewrite(self, graph):
        self.change(graph)


def chain():
    def function(x, w):
        return (primitive("tanh", primitive("max", x, 0.0) @ w) * 2.0 + 1.0).apply(Softmax((1,)))

    return build(function, x=["rows", 5], w=normal(5, 7), sizes={"rows": 6})


def test_an_optimised_model_passes():
    ws = wb.example("encoder", sizes={"sequence_length": 9}, machine=MACHINE)
    ws.optimize()
    result = ws.verify(threads=1)
    assert result.ok and result and 0 < result.error < 1e-5 and result.step is None
    assert (
        repr(result) == f"Version {len(ws.history) - 1} on cpu matches the first: 1 output, relative error under 1e-05"
    )


@pytest.mark.parametrize("target", ["cpu", "reference"])
@pytest.mark.parametrize("good_steps", [0, 1, 3])
def test_a_wrong_step_is_found_with_its_value(good_steps, target):
    ws = chain()
    for name in ["matmul", "mul", "add"][:good_steps]:
        ws.apply(Expand(name))
    ws.apply(Scale("tanh"))
    ws.apply(Expand("softmax"))
    ws.optimize()
    current = ws.history.current
    result = ws.verify({"x": normal(3, 5)}, target)
    assert not result and result.error > 0.01
    assert result.step is ws.history[good_steps + 1]
    assert (result.value, result.node) == ("tanh", "tanh")
    assert f"version {good_steps + 1}, Scale: tanh at tanh\n  'tanh' of tanh has a relative error of" in repr(result)
    assert ws.history.current is current


def test_made_up_inputs_have_both_signs():
    ws = chain()
    ws.apply(Scale("max"))
    assert ws.verify(ws.example_inputs(), "reference").ok
    assert ws.verify(target="reference").value == "max"


def test_made_up_inputs_stay_in_the_domain():
    ws = build(lambda x: primitive("log", x).sum() * 2.0, x=[50])
    ws.apply(Scale("mul", 3.0))
    assert ws.verify(target="reference").error == pytest.approx(0.5)


def test_a_changed_weight_is_found_at_its_reader():
    ws = chain()
    ws.apply(Edit(lambda graph: graph.add_constant("w", Stored(normal(5, 7, seed=1)))))
    assert ws.verify(target="reference").node == "matmul"


def test_the_tolerance_decides():
    ws = build(lambda x: x * 2.0, x=[8])
    ws.apply(Scale("mul", 2.002))
    assert ws.verify(target="reference").error == pytest.approx(1e-3, rel=1e-2)
    assert not ws.verify(target="reference").ok
    assert ws.verify(target="reference", tolerance=2e-3).ok
    for wrong in (-1, math.nan, "1e-3"):
        with pytest.raises(wb.WorkbenchError, match="tolerance"):
            ws.verify(tolerance=wrong)


def test_a_lost_nan_is_a_fault():
    ws = build(lambda x: x / x * x, x=[3])
    ws.apply(Edit(lambda graph: graph.replace(graph["mul"], Copy(), ["x"])))
    assert ws.verify({"x": [1, 2, 3]}).ok
    result = ws.verify({"x": [1, 0, 3]})
    assert (result.error, result.fault) == (math.inf, "is 0.0 at [1], not nan (1 element of 3)")


@pytest.mark.parametrize(
    ("found", "expected", "passes"),
    [
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], True),
        ([np.nan, 1.0], [1.0, 1.0], False),
        ([np.inf], [-np.inf], False),
        ([np.inf, 2.0], [np.inf, 1.0], False),
        ([1e300, 2e300], [1e300, 1e300], False),
        ([2e-300], [1e-300], False),
        ([1e-9], [0.0], True),
        ([1.0], [0.0], False),
        ([], [], True),
        ([2**60 + 1], [2**60], False),
        ([True], [False], False),
        (["a"], ["b"], False),
        (np.float32([1]), [1.0], False),
        ([[1.0]], [1.0], False),
        (np.float16(1.001), np.float16(1), True),
        (np.float16(1.01), np.float16(1), False),
    ],
)
def test_compare(found, expected, passes):
    assert (not compare(np.asarray(found), np.asarray(expected)).fault) == passes


def test_dropped_outputs_are_reported_and_never_pass_alone():
    ws = build(lambda x: (x + 1.0, x * 2.0), x=[3])
    ws.apply(Edit(lambda graph: graph.outputs.remove("y1")))
    result = ws.verify(target="reference")
    assert result.ok and result.unchecked == ("y1",) and "not compared" in repr(result)
    ws.apply(Edit(lambda graph: setattr(graph, "outputs", ["y1"] if "y1" in graph.outputs else ["x"])))
    result = ws.verify(target="reference")
    assert result.step.number == 2 and result.error == math.inf


def test_a_faulty_backend_is_not_blamed_on_a_step(monkeypatch):
    class Off(ReferenceProgram):
        def run(self, inputs, timeline=None):
            return super().run({name: array + 1 for name, array in inputs.items()})

    monkeypatch.setitem(TARGETS, "off", lambda graph, setting, threads: Off(graph))
    ws = chain()
    ws.apply(Everywhere(FuseElementwise))
    result = ws.verify(target="off")
    assert (result.step.number, result.value) == (0, "max")
    assert "before any step" in repr(result)


def test_bad_inputs_are_errors_not_mismatches():
    ws = chain()
    for feed, message in [({}, "missing"), ({"x": normal(2, 4)}, "must be"), ([1], "mapping")]:
        with pytest.raises(wb.WorkbenchError, match=message):
            ws.verify(feed, "reference")
    with pytest.raises(wb.WorkbenchError, match="no target"):
        ws.verify(target="cpus")
