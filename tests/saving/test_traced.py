import numpy as np
import onnx
import pytest

import workbench as wb
from programs import PROGRAMS, horizontal_diffusion, nearest_centre
from support import MACHINE, assert_same, run_onnxruntime

SHAPES = {horizontal_diffusion: [(9, 10, 3), (5, 6, 3), (5, 6, 3)], nearest_centre: [(9, 4), (5, 4)]}


def arguments(function):
    dtype, shapes = PROGRAMS[function]
    rng = np.random.default_rng(0)
    return [rng.random(shape).astype(dtype) for shape in SHAPES.get(function) or [[7] * len(each) for each in shapes]]


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_a_traced_program_reopens_verifies_and_exports(function, tmp_path):
    ws = wb.trace(function, *arguments(function), machine=MACHINE)
    ws.optimize()
    ws.save(tmp_path / "a.wbench")
    again, ours, numpys = wb.open(tmp_path / "a.wbench"), arguments(function), arguments(function)
    assert again.signature == ws.signature
    assert again.verify(tuple(ours), threads=1) and again.profile(tuple(ours), runs=1, threads=1).seconds > 0

    again.export(tmp_path / "a.onnx")
    onnx.checker.check_model(tmp_path / "a.onnx", full_check=True)
    feed = again.signature.feed(again.graph, *ours)
    assert_same(run_onnxruntime(tmp_path / "a.onnx", feed), again.compile("reference")(feed))

    found, expected = again.compile(threads=1)(*ours), function(*numpys)
    assert type(found) is type(expected)
    for pair in zip([*ours, found], [*numpys, expected], strict=True):
        if pair[1] is not None:
            np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-6)
