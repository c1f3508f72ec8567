"""ONNX's node tests, run through `onnx.backend` and judged by ONNX's own comparison.

    python tests/node_tests.py reference            # all, as loaded
    python tests/node_tests.py cpu resize gemm      # those whose name holds one of the words, after `optimize`
    python tests/node_tests.py gpu --jobs 8         # on the GPU; with --emulated, on an emulated H100

It prints every result that differs from `node_failures.toml`, and fails if there is one.
"""

import argparse
import multiprocessing
import sys
import tomllib
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
from emulation import emulated
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from workbench import onnx_backend


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):  # generating them overflows on purpose
        return {case.name: case for case in sorted(load_model_tests(kind="node"), key=lambda case: case.name)}


@cache
def expected_failures(target):
    """The reason for each test that is known to fail."""
    groups = tomllib.loads(Path(__file__).with_name("node_failures.toml").read_text())["failure"]
    return {name: g["reason"] for g in groups if target in g.get("targets", [target]) for name in g["tests"]}


def _as_value(item):
    if isinstance(item, list):
        return list(map(_as_value, item))
    return onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item


def _compare(expected, found, case):
    # ONNX's comparison cannot take an empty optional, and reads only as much of a sequence as it is given.
    if expected is None or isinstance(expected, list):
        assert type(found) is type(expected) and len(found or ()) == len(expected or ())
        for pair in zip(expected or (), found or (), strict=True):
            _compare(*pair, case)
    else:
        Runner.assert_similar_outputs([np.asarray(expected)], [found], case.rtol, case.atol)


def failure(name, target):
    """Why a test fails, or None."""
    case, machine = cases()[name], "h100" if target == "gpu" else "avx512-2core"
    try:
        prepared = onnx_backend.prepare(
            case.model, target=target, optimize=target != "reference", threads=1, machine=machine
        )
        for inputs, outputs in case.data_sets:
            _compare(_as_value(list(outputs)), list(prepared.run(_as_value(list(inputs)))), case)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())}"
    return None


def surprise(name, target, found):
    """What is wrong with this result, given the list of failures; or None."""
    if (found is None) == (name not in expected_failures(target)):
        return None
    return f"{name}: {found[:400] if found else 'passes now; take it out of node_failures.toml'}"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target")
    parser.add_argument("words", nargs="*")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run one test in N")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="run in N processes")
    parser.add_argument("--emulated", action="store_true", help="emulate the GPU")
    options = parser.parse_args(arguments)
    names = [name for name in cases() if any(word in name for word in options.words or [""])][:: options.every]
    passed = surprises = 0
    # Forked workers inherit the cases, which are slow to generate, and the emulator.
    pool = ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork"))
    with emulated() if options.emulated else nullcontext(), pool:
        for name, found in zip(names, pool.map(partial(failure, target=options.target), names), strict=True):
            passed += found is None
            if message := surprise(name, options.target, found):
                surprises += 1
                print(message, flush=True)
    print(
        f"{passed} of {len(names)} pass on {options.target} ({passed / max(len(names), 1):.1%}); {surprises} unexpected"
    )
    return bool(surprises or not names)


if __name__ == "__main__":
    sys.exit(main())
