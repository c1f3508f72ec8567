"""Interrupts, threads, forks, and the cache that processes share."""

import errno
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from support import MACHINE, build, normal, onnx_model
from workbench.backends import cache
from workbench.ir.scalar import apply
from workbench.ops import Iota, Tensor, pointwise

COUNT = onnx_model("""g (int64 trips, float[n] x) => (float[n] y) {
    y = Loop(trips, "", x) <body = b (int64 i, bool c, float[n] v) => (bool d, float[n] w) {
        d = Identity(c) w = Add(v, x) }>
}""")


@pytest.fixture
def interrupt_soon():
    """Like Ctrl-C, after a tenth of a second of work."""
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    yield lambda: signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, before)


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_an_endless_loop_can_be_interrupted(target, interrupt_soon):
    program = wb.load(COUNT, machine=MACHINE).compile(target)
    with pytest.raises(KeyboardInterrupt):
        interrupt_soon()
        program({"trips": 1 << 62, "x": [1]})
    assert program({"trips": 2, "x": [1]})["y"].tolist() == [3]


def long_sums(threads):
    """For each row, a sum over as many terms as `width` has rows. It needs no memory, however long it takes."""

    def sums(x, width):
        terms = Tensor.of(x.graph, Iota(width.shape[0]))
        return pointwise("term", lambda a, i: apply("mod", a * i, 7), x.unsqueeze([1]), terms).sum([1])

    ws = build(sums, x=(np.int64, ["rows"]), width=["terms", 0])
    ws.optimize("cpu")
    assert len(ws.graph.nodes) == 1
    program = ws.compile("cpu", threads=threads)
    return lambda rows, terms: program({"x": np.arange(rows), "width": np.empty((terms, 0))})["y"]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_long_kernel_can_be_interrupted_and_one_that_pauses_is_right(threads, interrupt_soon):
    run = long_sums(threads)
    with pytest.raises(KeyboardInterrupt):
        interrupt_soon()
        run(1 << 22, 1 << 20)  # hours
    np.testing.assert_array_equal(run(2100, 70_000), [0, *[210_000] * 6] * 300)


def test_threads_share_a_program():
    w = normal(96, 96)
    programs = (
        build(lambda x, w: x @ w, x=["n", 96], w=w).compile("cpu", threads=2),
        wb.load(COUNT, machine=MACHINE).compile("cpu"),
    )

    def work(seed):
        x = normal(1 + seed % 7 * 40, 96, seed=seed)
        np.testing.assert_allclose(programs[0]({"x": x})["y"], x @ w, rtol=1e-3, atol=1e-3)
        np.testing.assert_allclose(programs[1]({"trips": seed % 5, "x": x[:, 0]})["y"], x[:, 0] * (1 + seed % 5), 1e-5)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(120)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_and_compiles():
    x = normal(200, 200)
    program = build(lambda x: x @ x, x=["n", "n"]).compile("cpu", threads=2)
    expected = program({"x": x})["y"]

    def child():
        np.testing.assert_array_equal(program({"x": x})["y"], expected)
        np.testing.assert_array_equal(build(lambda x: -x, x=["n", "n"]).compile("cpu", threads=2)({"x": x})["y"], -x)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    np.testing.assert_array_equal(program({"x": x})["y"], expected)


SCRIPT = """
import os, pathlib, signal, sys
import workbench as wb
from workbench.ir import GraphBuilder
from workbench.ops import Tensor

if "die" in sys.argv:
    pathlib.Path.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
graph = GraphBuilder()
graph.outputs.append((Tensor.input(graph, "x", "float32", [2]) * 3.0).name)
print(*wb.Workspace(graph.finish(), machine="avx512-2core").compile("cpu")({"x": [1, 2]}).values())
"""


def start(folder, *arguments):
    environment = os.environ | {"WORKBENCH_CACHE": str(folder)}
    return subprocess.Popen([sys.executable, "-c", SCRIPT, *arguments], env=environment, stdout=subprocess.PIPE)


def succeeds(process):
    return process.communicate()[0].strip() == b"[3. 6.]"


@pytest.mark.slow
def test_the_cache_survives_a_killed_writer_concurrent_compiles_and_damage(tmp_path):
    killed = start(tmp_path, "die")
    assert not succeeds(killed) and killed.returncode == -signal.SIGKILL
    assert all(map(succeeds, [start(tmp_path) for _ in range(3)]))
    libraries = list(tmp_path.glob("files/*.so"))
    assert libraries
    for library in libraries:
        library.write_bytes(library.read_bytes()[:200])
    assert succeeds(start(tmp_path))
    for entry in tmp_path.glob("entries/*"):
        entry.write_bytes(b"\xff\x00")
    assert succeeds(start(tmp_path))


def test_a_full_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    write, full = Path.write_bytes, [tmp_path]

    def write_unless_full(path, data):
        if any(path.is_relative_to(folder) for folder in full):
            write(path, data[:10])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_unless_full)
    with pytest.warns(UserWarning, match="No space left on device. Set WORKBENCH_CACHE"):
        assert build(lambda x: x * 11.5, x=[1]).compile("cpu")({"x": [2]})["y"].tolist() == [23]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    full.append(Path(cache._spare_folder().name))
    with pytest.raises(wb.WorkbenchError, match="No space left on device"):
        build(lambda x: x * 12.5, x=[1]).compile("cpu")


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(wb.WorkbenchError, match="cannot run the C compiler no-such-compiler"):
        build(lambda x: -x, x=[1]).compile("cpu")
