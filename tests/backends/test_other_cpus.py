"""Code for the CPUs that the tests may not run on is at least compiled."""

import importlib.resources
import subprocess

import numpy as np
import pytest

import workbench as wb
from support import build, labels, normal
from workbench.analysis.planner import schedule_for
from workbench.backends.cpu.emitter import emit
from workbench.backends.cpu.program import _unit
from workbench.ops import Softmax
from workbench.transforms import LowerPrecision


def attention(x, w):
    y = x @ w
    return (y @ y.transpose([1, 0])).apply(Softmax((1,))) @ y


def elementwise(cells, x):
    return cells + np.roll(cells, 1, 1), cells.T.copy(), np.exp(np.exp(np.log(x) * np.tanh(x)))


@pytest.mark.parametrize(
    ("machine", "target", "cpu"),
    [("neon-8core", "aarch64-linux-gnu", "neoverse_n1"), ("avx512-2core", "x86_64-linux-gnu", "znver4")],
)
def test_kernels_compile(machine, target, cpu, tmp_path):
    model = build(attention, x=[96, 300], w=normal(300, 256), machine=machine)
    program = wb.trace(elementwise, np.zeros((200, 300), np.uint8), np.zeros(999), machine=machine)
    codes = {}
    for ws in (model, program):
        ws.optimize("cpu")
        if ws is model:
            ws.apply(LowerPrecision(list(ws.graph.nodes)[labels(ws).index("matmul")]))
        for node in ws.graph.nodes.values():
            schedule = schedule_for(node.kernel, layouts := ws.graph.layouts(node), ws.setting)
            codes[f"kernel_{len(codes)}"] = emit(node.kernel, layouts, schedule, ws.setting.machine.vector_bytes, True)
    (tmp_path / "kernels.c").write_text(_unit(codes))
    zig = importlib.resources.files("ziglang") / "zig"
    command = [zig, "cc", "-target", target, f"-mcpu={cpu}", "-O2", "-g0", "-c", "kernels.c", "-o", "kernels.o"]
    done = subprocess.run(command, cwd=tmp_path, env={"ZIG_GLOBAL_CACHE_DIR": str(tmp_path)}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
