"""Random legal steps on random graphs, at awkward and symbolic sizes: compiled results stay equal to NumPy's."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from random_graphs import RandomGraph, random_step

import workbench as wb
from support import MACHINE, assert_same
from workbench.transforms import Specialize

CASES = sorted(path.parent for path in (Path(__file__).parents[1] / "cases").glob("*/model.onnx"))


def check(program, ws, feeds):
    compiled = ws.compile("cpu", threads=2)
    for sizes, feed in feeds:
        found, expected = compiled(feed), program.expected(sizes)
        assert list(found) == list(expected)
        for name, array in expected.items():
            scale = max(float(np.abs(array).max(initial=0)), 1)
            assert_same({name: found[name]}, {name: array.astype(found[name].dtype)}, rtol=1e-3, atol=2e-4 * scale)


def check_empty(program, ws):
    """NumPy refuses a maximum of nothing, so here the first version gives the answer."""
    feed = program.feed({"p": 0, "q": 3})
    try:
        expected = wb.Workspace(ws.history[0].graph, machine=MACHINE).compile("reference")(feed)
    except wb.WorkbenchError:
        return
    if all(np.isfinite(array).all() for array in expected.values()):
        assert_same(ws.compile("cpu", threads=2)(feed), expected, rtol=1e-2, atol=1e-2)


def run_sequence(seed, steps=8):
    program = RandomGraph(seed)
    ws, rng = program.workspace, np.random.default_rng([seed, 1])
    feeds = [(sizes, program.feed(sizes)) for sizes in program.size_choices]
    optimize_at = rng.integers(0, 2 * steps)
    for number in range(steps):
        if number == optimize_at:
            ws.optimize("cpu")
        if (step := random_step(ws, rng)) is not None:
            ws.apply(step)
            if isinstance(step, Specialize):
                feeds = feeds[:1]
    try:
        check(program, ws, feeds)
        if len(feeds) > 1:
            check_empty(program, ws)
        if seed % 2:
            ws.suggest()
            ws.optimize("cpu")
            check(program, ws, feeds)
    except Exception as error:
        error.add_note(str(ws.history))
        raise


@pytest.mark.parametrize("seed", range(12))
def test_random_steps_keep_results(seed):
    run_sequence(seed)


@pytest.mark.parametrize("seed", range(6))
def test_random_steps_are_saved_and_replayed(seed, tmp_path):
    ws, rng = RandomGraph(seed).workspace, np.random.default_rng(seed)
    for _ in range(10):
        ws.apply(random_step(ws, rng))
    ws.save(tmp_path / "steps.wbench")
    reopened = wb.open(tmp_path / "steps.wbench")
    assert list(reopened.recipe()) == list(ws.recipe())
    steps = reopened.recipe()
    reopened.checkout(0)
    reopened.replay(steps)
    assert str(reopened.graph) == str(ws.graph)


def tensors(folder, kind):
    stored = (onnx.load_tensor(path) for path in sorted(folder.glob(f"{kind}_*.pb")))
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in stored}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_random_steps_keep_the_cases_that_optimisers_get_wrong(case, seed):
    ws, rng = wb.load(case / "model.onnx", machine=MACHINE), np.random.default_rng(seed)
    for _ in range(12):
        if (step := random_step(ws, rng)) and not isinstance(step, Specialize):
            ws.apply(step)
    if seed:
        ws.optimize()
    for data in case.glob("*_data_set_*"):
        assert_same(ws.compile()(tensors(data, "input")), tensors(data, "output"), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12, 100))
def test_many_more_random_steps_keep_results(seed):
    run_sequence(seed, steps=4 + seed % 16)
