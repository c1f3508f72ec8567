"""The models in `tests/cases`, each of which stands for a kind of fault that optimisers have shipped."""

import pytest
from case_files import CASES, TOLERANCES, data_sets

import workbench as wb
from support import MACHINE, assert_same, run_onnxruntime


def check(ws, case, *targets):
    for target in targets:
        program = ws.compile(target, threads=1)
        for feed, expected in data_sets(case):
            assert_same(program(feed), expected, **TOLERANCES)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_case_holds_as_loaded_optimised_and_exported(case, tmp_path):
    ws = wb.load(case / "model.onnx", machine=MACHINE)
    for stage in ("loaded", "optimised"):
        if stage == "optimised":
            ws.optimize("cpu")
        check(ws, case, "reference", "cpu")
        ws.export(path := tmp_path / f"{stage}.onnx")
        check(wb.load(path, machine=MACHINE), case, "reference")


@pytest.mark.parametrize("name", ["subgraph_captures_outer_values", "initializer_is_also_input"])
def test_another_runtime_agrees_with_the_export(name, tmp_path):
    case = CASES[0].with_name(name)
    ws = wb.load(case / "model.onnx", machine=MACHINE)
    ws.optimize("cpu")
    ws.export(tmp_path / "model.onnx")
    for feed, expected in data_sets(case):
        assert_same(run_onnxruntime(tmp_path / "model.onnx", feed), expected, **TOLERANCES)
