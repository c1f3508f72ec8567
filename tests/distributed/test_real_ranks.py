"""On MPI itself. Starting ranks costs more than any test here, so most share one group."""

import contextlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest
from ranks import CASES, algorithms, product_case, schedule_collectives

import workbench as wb
from benchmarks.models import model_path, tokens
from support import MACHINE, assert_same, build, labels, normal, onnx_model, relative_error, run_onnxruntime
from workbench.analysis.sharding import splittable_axes
from workbench.backends.mpi.channel import RUNNING
from workbench.backends.mpi.launch import launch_command, rank_environment
from workbench.distributed import (
    Algorithm,
    ByBatch,
    Distribute,
    LowerCollective,
    RankError,
    Ranks,
    Spatial,
    TensorParallel,
    measure,
    predict,
)
from workbench.errors import InputError
from workbench.ops import Reduce

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("mpi4py"), reason="needs the `mpi` extra")


@pytest.fixture(scope="module")
def eight():
    with Ranks(8) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def two():
    with Ranks(2) as ranks:
        yield ranks


def assert_gone(pids):
    def alive(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + 30
    while any(map(alive, pids)):
        assert time.monotonic() < deadline, "a rank was left running"
        time.sleep(0.05)


def pids_of(ranks):
    return [each["pid"] for each in ranks.start().processes]


@pytest.mark.parametrize("count", [4, *(pytest.param(count, marks=pytest.mark.slow) for count in (1, 2, 3, 6))])
@pytest.mark.parametrize("case", CASES)
def test_matches_one_process_and_sends_the_predicted_bytes(eight, case, count):
    ws, feeds, expected = CASES[case](count)
    schedule_collectives(ws, "two-way ring")
    program = ws.compile("mpi", on=eight)
    for feed in feeds:
        assert_same(program(feed), expected(feed), atol=1e-4)
        measured, predicted = measure(program, feed).traffic, predict(ws, feed=feed).traffic
        np.testing.assert_array_equal(measured.matrix, predicted.matrix)
        assert measured.nodes == predicted.nodes


def three_collectives(count, combiner, dtype):
    """Reduces the middle dimension three times: for all, in blocks, and then gathers the blocks."""

    def function(x):
        everywhere, in_blocks = (x.apply(Reduce(combiner, (1,))) for _ in range(2))
        negated = -in_blocks
        return everywhere, -negated + everywhere

    ws = build(function, x=(dtype, [3, "n", 13]))
    *sums, negate, _, _ = ws.graph.nodes.values()
    for node in (*sums, negate):
        ws.apply(Distribute(node.name, list(splittable_axes(node.kernel))[-1], count, propagate=False))
    return ws


@pytest.mark.parametrize(
    "shape", [(2, 2, 2), *(pytest.param(shape, marks=pytest.mark.slow) for shape in [(2, 1), (5, 1), (3, 2), (2, 4)])]
)
def test_every_collective_variant(eight, shape):
    ws = three_collectives(int(np.prod(shape)), "add", np.int64)
    assert {"all-reduce", "reduce-scatter", "all-gather"} <= set(labels(ws))
    feed = {"x": np.random.default_rng(0).integers(-1000, 1000, (3, 11, 13))}
    total = feed["x"].sum(axis=1).reshape(ws.graph.type("y0").shape)
    for algorithm in [Algorithm(), Algorithm("line", barrier=True), *algorithms(shape)]:
        ws.apply(LowerCollective(algorithm))
        program = ws.compile("mpi", on=eight, backend="reference")
        assert_same(program(feed), {"y0": total, "y1": 2 * total})
        counted = measure(program, feed).traffic
        assert counted.exact == (algorithm.kind != "native")
        np.testing.assert_array_equal(counted.matrix, predict(ws, feed=feed).traffic.matrix)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_the_native_maximum_keeps_nan(eight, dtype):
    ws, x = three_collectives(3, "max", dtype), normal(3, 5, 13).astype(dtype)
    x[0, 0, 0] = x[1, 4, 12] = np.nan
    most = x.astype(np.float32).max(axis=1).astype(dtype).reshape(ws.graph.type("y0").shape)
    assert_same(ws.compile("mpi", on=eight, backend="reference")({"x": x}), {"y0": most, "y1": most + most})


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2, 3, 4, 6])
@pytest.mark.parametrize("recipe", [ByBatch, TensorParallel])
def test_minilm(eight, recipe, count):
    ws, feed = wb.load(model_path("minilm"), machine=MACHINE), tokens(5, 19)
    ws.optimize("reference")
    ws.apply(recipe(count))
    found = ws.compile("mpi", on=eight)(feed)["last_hidden_state"]
    assert relative_error(found, run_onnxruntime(model_path("minilm"), feed)["last_hidden_state"]) < 1e-5


def test_a_large_stencil_is_cut_into_interior_and_borders(two):
    text = "g (float[1, 4, h, 128] x) => (float[1, 4, h, 128] y) { z = Relu(x) y = Conv<pads = [1, 1, 1, 1]>(z, w) }"
    model, feed = onnx_model(text, w=normal(4, 4, 3, 3)), {"x": normal(1, 4, 301, 128)}
    ws = wb.load(model, sizes={"h": 512}, machine=MACHINE)
    ws.apply(Spatial(2))
    program = ws.compile("mpi", on=two)
    assert "<interior>" in program.source and "<border>" in program.source
    assert_same(program(feed), run_onnxruntime(model, feed), atol=1e-4)
    np.testing.assert_array_equal(measure(program, feed).traffic.matrix, predict(ws, feed=feed).traffic.matrix)


def test_ranks_agree_on_random_numbers_that_differ_from_run_to_run(two):
    text = "g (float[6, 1] x) => (float[6, 8] y) { noise = RandomNormal<shape = [8]>() y = Add(x, noise) }"
    ws = wb.load(onnx_model(text), machine=MACHINE)
    ws.apply(ByBatch(2))
    program = ws.compile("mpi", on=two, backend="reference")
    first, second = (program({"x": np.zeros((6, 1), np.float32)})["y"] for _ in range(2))
    assert (first == first[0]).all() and (first != second).all()


def test_a_replaced_parameter_reaches_the_ranks(two):
    text = "g (float[2, 6] x, float[6, 4] w) => (float[2, 4] y) { y = MatMul(x, w) }"
    model = onnx_model(text, w=normal(6, 4))
    ws = wb.load(model, machine=MACHINE)
    ws.apply(TensorParallel(2))
    program, x, other = ws.compile("mpi", on=two), normal(2, 6), normal(6, 4, seed=1)
    for feed in ({"x": x}, {"x": x, "w": other}, {"x": x, "w": other}, {"x": x}):
        assert_same(program(feed), run_onnxruntime(model, feed))
        other += 1


def test_threads_may_be_a_numpy_integer(two):
    ws, x = build(lambda x: x * 2.0, x=[8, 4]), normal(8, 4)
    ws.apply(ByBatch(2))
    assert_same(ws.compile("mpi", on=two, threads=np.int64(1))({"x": x}), {"y": 2 * x})


def test_the_tools_of_the_workspace(two):
    ws, feeds, _ = product_case((2,), ["k"])
    program = ws.compile("mpi", on=two)
    assert "kernel_0" in program.source
    timeline = measure(program, feeds[0]).timeline
    assert (timeline.starts <= timeline.ready).all() and (timeline.ready <= timeline.ends).all()
    assert (timeline.spent["compute"] > 0).all()
    assert ws.verify(feeds[0], target="mpi").ok
    assert ws.profile(feeds[0], target="mpi", runs=2).seconds > 0
    assert two.calibrate().inside.latency > 0


def test_ranks_open_no_port_to_other_machines(two):
    ranks = list(map(psutil.Process, pids_of(two)))
    sockets = [each for process in (*ranks, ranks[0].parent()) for each in process.net_connections("inet")]
    assert {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::1"}
    assert not Path(ranks[0].cmdline()[-1]).parent.exists(), "nobody else can connect to the control channel"


def test_a_rank_that_raises(two):
    ws, (feed, _), expected = CASES["embedding"](2)
    program, pids = ws.compile("mpi", on=two, backend="reference"), pids_of(two)
    wrong = feed["input_ids"].copy()
    wrong[-1, -1] = 1234
    with pytest.raises(InputError, match="index 1234 is out of range"):
        program(feed | {"input_ids": wrong})
    assert_gone(pids)
    assert_same(program(feed), expected(feed), atol=1e-4)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_killed(two, victim):
    ws, (feed, _), expected = product_case((2,), ["k"])
    program, pids = ws.compile("mpi", on=two, backend="reference"), pids_of(two)
    os.kill(pids[victim], signal.SIGKILL)
    with pytest.raises(RankError, match="killed"):
        program(feed)
    assert_gone(pids)
    assert_same(program(feed), expected(feed))


def test_an_interrupt(two):
    ws, (feed, _), expected = product_case((2,), ["k"])
    program, pids = ws.compile("mpi", on=two, backend="reference"), pids_of(two)
    os.kill(pids[1], signal.SIGSTOP)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.5, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        program(feed)
    signal.signal(signal.SIGINT, previous)
    assert_gone(pids)
    assert_same(program(feed), expected(feed))


def test_ranks_end_with_their_caller():
    script = (
        "import os, workbench.distributed as d; ranks = d.Ranks(2).start();"
        "print(*(each['pid'] for each in ranks.processes), flush=True); os.kill(os.getpid(), 9)"
    )
    pids = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert len(pids) == 2
    assert_gone(list(map(int, pids)))


# Starts a process in a session of its own, as MPICH's launcher does, and then stalls. Neither ends when asked to.
STALLING = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
rank = subprocess.Popen(["sleep", "300"], start_new_session=True)
with open(sys.argv[1], "w") as record:
    print(os.getppid(), os.getpid(), rank.pid, sys.argv[-1], file=record)
time.sleep(300)
"""


def test_a_caller_that_is_killed_while_it_launches(tmp_path):
    os.mkfifo(record := tmp_path / "record")
    script = "import sys, workbench.distributed as d; d.Ranks(2, sys.argv[1:]).start()"
    command = [sys.executable, "-c", script, sys.executable, "-c", STALLING, record]
    with subprocess.Popen(command) as caller:
        *pids, address = record.read_text().split()
        assert Path(address).exists()
        caller.kill()
    assert_gone(list(map(int, pids)))
    assert not Path(address).parent.exists()


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        ("print('queued behind 7 jobs', flush=True)", "the launcher had started 0 of 1 .*said:\nqueued behind 7 jobs"),
        (f"print({RUNNING!r}, flush=True)", "MPI had not connected them"),
        ("(caller := socket.socket(socket.AF_UNIX)).connect(sys.argv[-1])", "start_timeout=seconds"),
    ],
)
def test_a_launch_that_stalls_is_given_up(tmp_path, monkeypatch, before, cause):
    stalled = tmp_path / "stalled"
    monkeypatch.setattr("workbench.backends.mpi.launch.monotonic", lambda: 121 * stalled.exists())
    script = f"import socket, sys, time; {before}; open(sys.argv[1], 'w'); time.sleep(300)"
    with pytest.raises(RankError, match=f"did not start within 120 s: .*{cause}"):
        Ranks(1, [sys.executable, "-c", script, stalled]).start()


def test_a_launcher_that_outlasts_a_fatal_error():
    with pytest.raises(RankError, match=r"(?s)could not start.*Fatal error in internal_Init_thread"):
        Ranks(2, ["sh", "-c", "echo 'Abort(1): Fatal error in internal_Init_thread'; sleep 300"]).start()


@pytest.mark.slow
def test_a_run_across_two_network_namespaces():
    probe = "command -v nsenter && unshare --user --map-root-user --net ip link add wire type veth peer name other"
    if subprocess.run(["sh", "-c", probe], capture_output=True).returncode:
        pytest.skip("needs ip, nsenter and the right to make network namespaces")
    command = [sys.executable, "-m", "benchmarks.namespaces"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0 and "2 namespaces" in done.stdout, done.stderr


def test_a_launch_must_have_a_time_limit():
    with pytest.raises(InputError, match="positive number of seconds"):
        Ranks(2, start_timeout=None)


def test_ranks_end_with_their_launcher(two):
    pids = pids_of(two)
    psutil.Process(pids[0]).parent().kill()
    assert_gone(pids)
    with pytest.raises(RankError, match="killed"):
        two.calibrate()
    assert two.calibrate().inside.latency > 0


def test_a_launcher_that_fails():
    with pytest.raises(RankError, match="no such queue"):
        Ranks(2, [sys.executable, "-c", "raise SystemExit('no such queue')"]).start()
    with pytest.raises(wb.WorkbenchError, match="cannot find the launcher 'not-a-launcher'"):
        Ranks(2, "not-a-launcher --flag").start()


def test_the_manual_runs():
    text = (Path(__file__).parents[2] / "docs" / "distribution.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names := {})
    names["program"].ranks.close()
    assert names["outputs"]["output"].shape == (8, 32, 128)


def test_saved_work_runs_as_a_batch_job(tmp_path):
    ws, (feed, _), expected = product_case((2,), ["k"])
    ws.save(tmp_path / "study.wbench")
    np.savez(tmp_path / "in.npz", **feed)
    script = "import sys, workbench.cli; sys.exit(workbench.cli.main())"
    command = [sys.executable, "-c", script, "run", "study.wbench", "--inputs", "in.npz", "--outputs", "out.npz"]
    environment = rank_environment(2, local=True)
    subprocess.run([*launch_command(()), "-n", "2", *command], cwd=tmp_path, env=environment, check=True, timeout=120)
    assert_same(dict(np.load(tmp_path / "out.npz")), expected(feed))
    alone = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    assert alone.returncode == 1 and "use mpiexec -n 2" in alone.stderr
