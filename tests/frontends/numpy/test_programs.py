import numpy as np
import pytest
from tracing_support import assert_alike, trace

import programs

# Odd, and no multiple of a vector; then the smallest that leave something to do.
SHAPES = {
    programs.jacobi2d: [[(13, 37)] * 2, [(3, 3)] * 2],
    programs.heat3d: [[(5, 7, 19)] * 2],
    programs.softmax: [[(7, 67)], [(1, 1)]],
    programs.residual_layernorm: [[(5, 35)] * 2 + [(35,)] * 3],
    programs.horizontal_diffusion: [[(9, 11, 19), (5, 7, 19), (5, 7, 19)], [(5, 5, 1), (1, 1, 1), (1, 1, 1)]],
    programs.atax: [[(21, 37), (37,)]],
    programs.nearest_centre: [[(41, 5), (19, 5)]],
}


def arguments(function, shapes):
    rng = np.random.default_rng(0)
    return [rng.random(shape, programs.PROGRAMS[function][0]) for shape in shapes]


@pytest.mark.parametrize(
    ("function", "shapes"), [(function, shapes) for function in programs.PROGRAMS for shapes in SHAPES[function]]
)
def test_matches_numpy_before_and_after_optimize(function, shapes):
    expected_args = arguments(function, shapes)
    expected = function(*expected_args)
    ws = trace(function, *arguments(function, shapes))
    for optimized in (False, True):
        if optimized:
            ws.optimize("cpu")
        given = arguments(function, shapes)
        found = ws.compile("cpu", threads=2)(*given)
        assert_alike(found, expected)
        assert_alike(given, expected_args)
        assert [found is each for each in given] == [expected is each for each in expected_args]


def at_full_size(function):
    dtype, shapes = programs.PROGRAMS[function]
    ws = trace(function, *(np.empty(shape, dtype) for shape in shapes))
    ws.optimize("cpu")
    return ws


@pytest.mark.parametrize(("function", "sweeps"), [(programs.jacobi2d, 100), (programs.heat3d, 50)])
def test_a_sweep_is_at_most_one_kernel(function, sweeps):
    assert len(at_full_size(function).graph.nodes) <= sweeps


def test_origins_are_the_users_lines():
    ws = trace(programs.softmax, np.empty((4, 5)))
    first = programs.softmax.__code__.co_firstlineno
    origins = [(origin.op, origin.name) for node in ws.graph.nodes.values() for origin in node.origins]
    lines = {"max": 1, "subtract": 1, "exp": 1, "sum": 2, "divide": 2}
    assert origins == [(op, f"programs.py:{first + line}") for op, line in lines.items()]
