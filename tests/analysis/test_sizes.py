from dataclasses import replace

import pytest

import workbench as wb
from support import MACHINE, build
from workbench.ir import Requirement, Symbol

n, c, h, w = map(Symbol, "nchw")


def requiring(*conditions, sizes=None):
    graph = build(lambda x: x + 1.0, x=[n, c, h, w]).graph
    requirements = tuple(Requirement(*each, "the model says so") for each in conditions)
    return wb.Workspace(replace(graph, requirements=requirements), sizes=sizes, machine=MACHINE)


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ([], (1, 128, 128, 128)),
        ([(h // 16, "==", 14)], (1, 224, 224, 224)),
        ([(c, "==", 6)], (1, 6, 128, 128)),
        ([(c, "==", 50257), (h // 7, "==", 11), (w, "<=", 100)], (1, 50257, 77, 64)),
        ([(c * 49, "==", 25039), (h, "==", w), (n, "==", 5)], (5, 511, 128, 128)),
    ],
)
def test_defaults_yield_to_the_model(conditions, expected):
    assert tuple(requiring(*conditions).sizes.values()) == expected


def test_only_given_sizes_are_refused(tmp_path):
    ws = requiring((c * 2, "==", 7))
    ws.save(tmp_path / "a")
    ws.sizes = {"n": 2}
    assert wb.Workspace.open(tmp_path / "a", sizes={"n": 2}).sizes == ws.sizes == {"n": 2, "c": 128, "h": 128, "w": 128}
    with pytest.raises(wb.WorkbenchError, match=r"the model says so.*c = 3"):
        requiring((c, "==", 6), sizes={"c": 3})
    with pytest.raises(wb.WorkbenchError, match="must be a mapping"):
        requiring(sizes=[1])


def test_a_size_follows_one_that_it_must_equal():
    ws = requiring((h, "==", w), sizes={"c": 3})
    ws.sizes = {"h": 45}
    assert ws.sizes == {"n": 1, "c": 3, "h": 45, "w": 45}
