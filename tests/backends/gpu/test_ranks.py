"""Ranks that use the GPU backend."""

import numpy as np
import pytest
from ranks import CASES, assert_distributed, schedule_collectives

from support import assert_same
from workbench.backends.mpi.launch import launch_command
from workbench.distributed import measure, predict
from workbench.errors import CompileError
from workbench.transforms.distribution import stencils


@pytest.mark.parametrize("case", ["product", "jacobi", pytest.param("tensor-parallel", marks=pytest.mark.slow)])
def test_ranks_that_are_threads(gpu, case, monkeypatch):
    monkeypatch.setattr(stencils, "LEAST_BLOCK_BYTES", 0)
    programs = assert_distributed(*CASES[case](4), "gpu", atol=1e-4)
    assert all(each.program.target == "gpu" for each in programs)


@pytest.mark.parametrize("gpu", ["real"], indirect=True)
@pytest.mark.parametrize("case", ["tensor-parallel", "spatial"])
def test_real_ranks(gpu, case):
    try:
        launch_command(())
    except CompileError as error:
        pytest.skip(str(error))
    ws, feeds, expected = CASES[case](2)
    schedule_collectives(ws)
    program = ws.compile("mpi", backend="gpu")
    assert "__global__" in program.source
    for feed in feeds:
        assert_same(program(feed), expected(feed), atol=1e-4)
        np.testing.assert_array_equal(measure(program, feed).traffic.matrix, predict(ws, feed=feed).traffic.matrix)
