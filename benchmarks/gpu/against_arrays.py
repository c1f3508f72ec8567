"""NumPy programs against plain CuPy, which runs the same source, and JAX."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

import workbench as wb
from benchmarks.gpu.contest import OURS, Contest, Row
from benchmarks.idioms import IDIOMS
from benchmarks.measuring import ALLOWED_ERROR, relative_error
from tests.programs import PROGRAMS

FUNCTIONS = {function.__name__: function for function in PROGRAMS}
PEERS = ("CuPy", "JAX")


def prepare(name: str, alone: bool, profile: bool) -> Callable[[], Row]:
    """One of `tests/programs.py`. CuPy judges the others."""
    import cupy
    import jax

    from benchmarks.program_data import LARGEST_ERROR, arguments, error_of
    from benchmarks.program_peers import JAX

    function, contest = FUNCTIONS[name], Contest(name)
    sample, given = arguments(function, seed=0), arguments(function, seed=1)

    def outcome(program: Callable[..., Any]) -> tuple[Callable[[], Any], list[np.ndarray]]:
        """A call to time; and the result, followed by the arguments as the program leaves them."""
        arrays = [cupy.asarray(array) for array in given]
        return partial(program, *arrays), [array.get() for array in (program(*arrays), *arrays)]

    plain, expected = outcome(function)
    allowed = 2e-4 if expected[0].dtype.kind == "i" else LARGEST_ERROR[expected[0].dtype.name]

    if not alone:
        contest.calls["CuPy"] = plain
        with contest.attempt("JAX"):
            jax.config.update("jax_default_matmul_precision", "highest")
            call = partial(JAX[name], *jax.device_put(given, jax.devices("gpu")[0]))
            contest.enter("JAX", call, error_of(np.asarray(call()), expected[0]), allowed)

    with contest.attempt(OURS):
        first = [cupy.asarray(array) for array in sample]
        with contest.compiling(OURS):
            ws = wb.trace(function, *sample)
            ws.optimize("gpu")
            program = ws.compile("gpu")
            program(*first)
        call, found = outcome(program)
        errors = [error_of(*pair) for pair in zip(found, expected, strict=True)]
        contest.enter(OURS, call, float(np.max(errors)), allowed)
        if profile:
            contest.profile(ws, tuple(sample))
    return contest.run


def prepare_idiom(name: str, alone: bool, profile: bool) -> Callable[[], Row]:
    """One of `benchmarks.idioms`. NumPy judges it."""
    import cupy

    (function, make), contest = IDIOMS[name], Contest(name)
    given = make()
    arrays, expected = [cupy.asarray(array) for array in given], np.float64(function(*given))

    def enter(runtime: str, program: Callable[..., Any]) -> None:
        error = relative_error(np.float64(cupy.asnumpy(program(*arrays))), expected)
        contest.enter(runtime, partial(program, *arrays), error, ALLOWED_ERROR)

    if not alone:
        with contest.attempt("CuPy"):
            enter("CuPy", FunctionType(function.__code__, function.__globals__ | {"np": cupy}))
    with contest.attempt(OURS):
        with contest.compiling(OURS):
            ws = wb.trace(function, *given)
            ws.optimize("gpu")
            enter(OURS, ws.compile("gpu"))
        if profile:
            contest.profile(ws, tuple(given))
    return contest.run
