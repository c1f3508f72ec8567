import math
from dataclasses import dataclass

import numpy as np
import pytest

import workbench as wb
from support import MACHINE, build
from workbench.ir import Axis, Layout, Symbol
from workbench.ir.integers import maximum
from workbench.ops import Expand as ExpandOperator
from workbench.ops.elementwise import placeholder
from workbench.transforms import Expand, Keeps, Transform


@dataclass(frozen=True)
class Note(Transform, abstract=True):
    anything: object

    def describe(self, graph):
        return f"Note {self.anything}"

    def rewrite(self, graph):
        pass


def test_the_script_rebuilds_the_current_version():
    ws = wb.example("encoder", machine=MACHINE)
    ws.apply(ws.suggest()[1])
    ws.undo()
    ws.apply(ws.suggest()[0])
    ws.name_version("it's first")
    ws.sizes = {"sequence_length": 7}
    ws.optimize()
    again = wb.example("encoder", sizes={"sequence_length": 40}, machine=MACHINE)
    exec(ws.script(), {"ws": again})
    assert str(again.graph) == str(ws.graph)
    assert [each.transform for each in again.history.path] == [each.transform for each in ws.history.path]
    assert again.history["it's first"].number == 1


def test_the_script_reads_as_one_would_write_it():
    ws = build(lambda x: x + 1.0, x=[3])
    assert ws.script() == "# No steps have been applied."
    ws.apply(Expand("add"))
    assert repr(ws.script()).startswith("from workbench.transforms import Expand\n\nws.apply(Expand('add'))  # Expand")


n = Symbol("n")


@pytest.mark.parametrize(
    "parameter",
    [
        "x\nraise SystemExit\r'\"",
        (-math.inf, (1,), [2.5], {"a": None}, frozenset({1}), b"\0"),
        (np.dtype("bfloat16"), np.float32, Keeps.ROUNDING, Layout((1, 0))),
        maximum((n + 1) // 2, 3) * n - Axis("i", n) % 3,
        placeholder(0, np.dtype("float32")) * 2.0,
        (Expand("a"), ExpandOperator((n, 2))),
    ],
    ids=str,
)
def test_parameters_survive(parameter):
    ws, again = (build(lambda x: x + 1.0, x=[3]) for _ in range(2))
    ws.apply(Note(parameter))
    assert "to define first: Note" in ws.script()
    exec(ws.script(), {"ws": again, "Note": Note})
    assert again.history.current.transform == Note(parameter)
