"""The time and memory of every public call and widget action, on a small input and on one ten times its size.

python -m benchmarks.calls [INPUT...] [--cpu] [--profile CALL]

Each input gets a new process with an empty kernel cache, and each call is timed once, as a user first meets it; only
the imports are done beforehand. A widget action includes drawing its HTML, and `benchmarks.widgets` adds the browser.
Memory is how far the process's resident size rose during the call, which leaves out compilers and ranks.
"""

import argparse
import cProfile
import gc
import multiprocessing
import os
import pstats
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import workbench as wb
from benchmarks import strangers
from workbench import distributed as dist
from workbench.units import format_bytes, format_seconds
from workbench.widgets.graph import key_of
from workbench.widgets.jobs import PHASES
from workbench.widgets.panels import folded_graph

MACHINE = "avx512-2core"
SIZES = {"batch": 2, "steps": 32}
GROWTH = 10
# A call is marked if it grows this much more than its input, and takes long enough for that to be more than noise.
_SLACK, _NOTICEABLE_SECONDS = 1.5, 0.1


def _resident_bytes(figure: str) -> int:
    return 1024 * int(re.findall(rf"{figure}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


@dataclass
class Meter:
    """`meter(name, function, *arguments)` makes a call, and keeps its seconds and bytes."""

    clock: Callable[[], float] = time.perf_counter
    profiled: str | None = None
    figures: dict[str, tuple[float, int]] = field(default_factory=dict)

    def __call__(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call, profiler = partial(function, *args, **kwargs), cProfile.Profile(time.process_time)
        gc.collect(1)
        Path("/proc/self/clear_refs").write_text("5")  # brings the peak down to the present size
        resident, start = _resident_bytes("VmRSS"), self.clock()
        result = profiler.runcall(call) if name == self.profiled else call()
        self.figures[name] = self.clock() - start, max(_resident_bytes("VmHWM") - resident, 0)
        if name == self.profiled:
            pstats.Stats(profiler).sort_stats("cumulative").print_stats(40)
        return result


def editing(meter: Meter, ws: wb.Workspace) -> None:
    meter("ws.cost", lambda: repr(ws.cost()))
    best = meter("ws.suggest", ws.suggest)[0]
    meter("ws.preview", lambda: repr(ws.preview(best)))
    diff = meter("ws.apply", ws.apply, best)
    meter("ws.suggest, after a step", ws.suggest)
    meter("ws.diff, shown", diff._repr_html_)
    meter("ws.undo", ws.undo)
    meter("ws.redo", ws.redo)
    meter("ws.name_version", ws.name_version, "by hand")
    meter("ws.checkout", ws.checkout, 0)
    meter("ws.passes", ws.passes)
    meter("ws.optimize", ws.optimize)
    recipe = meter("ws.recipe", ws.recipe)
    ws.checkout(0)
    meter("ws.replay", ws.replay, recipe)
    meter("ws.observe", ws.observe, lambda: None)


def running(meter: Meter, ws: wb.Workspace) -> None:
    feed = meter("ws.example_inputs", ws.example_inputs)
    program = meter("ws.compile", ws.compile)
    meter("ws.source", ws.source)
    meter("program", program, feed)
    meter("program, again", program, feed)
    meter("ws.verify", ws.verify)
    meter("ws.profile", ws.profile, runs=5)
    meter("ws.compare", ws.compare, runs=5)
    meter("ws.cutout", ws.cutout, list(ws.graph.nodes)[len(ws.graph.nodes) // 2 :])


def saving(meter: Meter, ws: wb.Workspace) -> None:
    meter("ws.script", ws.script)
    meter("ws.save", ws.save, "study.wbench")
    meter("wb.open", wb.open, "study.wbench")
    meter("ws.export", ws.export, "exported.onnx")
    meter("ws.report", ws.report, "report.html")


def searching(meter: Meter, ws: wb.Workspace) -> None:
    meter("ws.tune, for a second", ws.tune, seconds=1)
    meter("ws.optimize, with a tolerance", ws.optimize, tolerance=1e-2, inputs=ws.example_inputs())
    meter("ws.optimize, for a GPU", ws.optimize, "gpu")
    meter("ws.source, for a GPU", ws.source, "gpu")
    ws.checkout(0)
    step = meter("ws.gradient", ws.gradient)
    meter("ws.optimize, of a gradient", step.optimize)


def distributing(meter: Meter, ws: wb.Workspace) -> None:
    ws.checkout(0)
    meter("ws.optimize, for ranks", ws.optimize, "mpi", ranks=2)
    meter("dist.predict", dist.predict, ws)
    meter("dist.holdings", dist.holdings, ws, ws.graph.outputs[0])
    meter("dist.scaling", dist.scaling, ws, [1, 2], how=dist.ByBatch)
    if find_spec("mpi4py"):
        program = meter("ws.compile, for ranks", ws.compile, "mpi")
        meter("dist.measure", dist.measure, program, ws.example_inputs())


def clicking(meter: Meter, ws: wb.Workspace, jobs: Sequence[str] = ()) -> None:
    widget = meter("ws.view", ws.view)
    session = widget.session

    def click(action: str, note: str = "", /, **arguments: Any) -> None:
        def send() -> None:
            widget.views.click({"action": action, **arguments})
            if session.is_busy:
                session.job.thread.join()

        meter(f"click {action}" + f", {note}" * bool(note), send)
        assert not session.notice, session.notice

    layer = key_of(max(folded_graph(session).members.values(), key=lambda each: len(getattr(each, "nodes", ()))))
    middle = list(ws.graph.nodes)[len(ws.graph.nodes) // 2]
    click("fold", key=layer, opened=True)
    click("turn", key=layer, to=1)
    click("select", "a layer", key=layer)
    click("reveal", name=middle)
    click("search", query="mul")
    click("refold")
    click("select", "nothing", key=None)
    click("begin", kind="Tile")
    click("edit", size="24")
    click("discard")
    click("pick", rank=0, title=ws.suggest(None)[0].title)
    click("apply")
    click("undo")
    click("redo")
    for name, size in list(ws.sizes.items())[:1]:
        click("resize", name=name, value=str(2 * size))
    click("optimize")
    click("compare", before=0, after=ws.history.current.number)
    for tab in ("history", "run"):
        click("choose", tab, tab=tab)
    for job in jobs:
        click("start", job, job=job)
    click("checkout", version=0)
    click("dismiss")


def loaded(model: object) -> wb.Workspace:
    return wb.load(model, sizes=SIZES, machine=MACHINE)


def gated(meter: Meter, blocks: int) -> None:
    ws = meter("wb.load", loaded, model := strangers.gated_network(blocks))
    for calls in (editing, running, saving, searching, distributing):
        calls(meter, ws)
    clicking(meter, loaded(model), list(PHASES))


def tangle(meter: Meter, nodes: int) -> None:
    ws = meter("wb.load", loaded, model := strangers.tangle(nodes))
    for calls in (editing, saving):
        calls(meter, ws)
    clicking(meter, loaded(model))


def compiled_tangle(meter: Meter, nodes: int) -> None:
    """Smaller, since hardly two of its fused kernels are alike, and each goes through the C compiler."""
    (ws := loaded(strangers.tangle(nodes))).optimize()
    running(meter, ws)


def traced(meter: Meter, steps: int) -> None:
    arguments = *np.random.default_rng(0).random((2, 1000)) / 2, steps
    ws = meter("wb.trace", wb.trace, strangers.reaction_diffusion, *arguments, machine=MACHINE)
    for calls in (editing, running, saving):
        calls(meter, ws)
    fast = wb.jit(strangers.reaction_diffusion, machine=MACHINE)
    meter("wb.jit", fast, *arguments)
    meter("wb.jit, again", fast, *arguments)


def module(meter: Meter, layers: int) -> None:
    import torch

    parts = (part for _ in range(layers) for part in (torch.nn.Linear(48, 48), torch.nn.Mish(), torch.nn.RMSNorm(48)))
    model, x = torch.nn.Sequential(*parts), torch.ones(8, 48)
    wb.from_torch(torch.nn.Tanh(), x)  # the exporter's imports
    ws = meter("wb.from_torch", wb.from_torch, model, x, machine=MACHINE)
    fast = meter("ws.to_torch", ws.to_torch)
    for name in ("a training step", "a training step, again"):
        meter(name, lambda: fast(x).sum().backward())


def network(meter: Meter, width: int) -> None:
    """A ring's messages grow with the square of its ranks, and so may these."""
    cluster, ranks = dist.Cluster((width, 4)), 4 * width
    schedule = meter(
        "dist.collective", dist.collective, "all-reduce", dist.Algorithm("torus", (width, 4)), nbytes=2**20
    )
    meter("cluster.simulate", cluster.simulate, schedule)
    meter("schedule.figure", schedule.figure)
    ws = wb.trace(lambda a, b: np.tanh(a @ b), np.ones((8, 4096)), np.ones((4096, 64)), machine=MACHINE)
    meter("ws.apply, Distribute", ws.apply, dist.Distribute("matmul", ["k"], ranks))
    ws.apply(dist.LowerCollective(dist.Algorithm("torus", (width, 4))))
    meter("dist.schedule_of", dist.schedule_of, ws, "matmul/all-reduce")
    meter("dist.predict", dist.predict, ws, cluster)


# The calls, the small size, and what it counts.
INPUTS = {
    "gated": (gated, 6, "blocks of 22 nodes"),
    "tangle": (tangle, 200, "nodes"),
    "compiled-tangle": (compiled_tangle, 20, "nodes"),
    "traced": (traced, 8, "unrolled steps"),
    "network": (network, 4, "columns of 4 ranks"),
    **({"module": (module, 3, "layers")} if find_spec("torch") else {}),
}


def measure(name: str, size: int, meter: Meter) -> dict[str, tuple[float, int]]:
    for lazy in ("frontends.onnx", "widgets.display", "widgets.report", "transforms.gradients"):
        import_module(f"workbench.{lazy}")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["WORKBENCH_CACHE"] = folder
        meter("wb.example", wb.example, machine=MACHINE)
        INPUTS[name][0](meter, size)
    return meter.figures


def in_a_new_process(name: str, size: int, meter: Meter) -> dict[str, tuple[float, int]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, name, size, meter).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("inputs", nargs="*", choices=list(INPUTS), default=list(INPUTS))
    parser.add_argument("--cpu", action="store_true", help="count this process's CPU time, as on a busy machine")
    parser.add_argument("--profile", metavar="CALL", help="print where this call spends its time on the large input")
    options = parser.parse_args()
    clock = time.process_time if options.cpu else time.perf_counter
    for name in options.inputs:
        _, size, unit = INPUTS[name]
        small = in_a_new_process(name, size, Meter(clock))
        large = in_a_new_process(name, GROWTH * size, Meter(clock, options.profile))
        print(f"\n{name}: {size} and {GROWTH * size} {unit}")
        print(f"{'':32}{'small':>10}{'large':>10}{'growth':>8}{'small':>10}{'large':>10}")
        for call, (seconds, peak) in large.items():
            growth = seconds / small[call][0]
            times = f"{format_seconds(small[call][0]):>10}{format_seconds(seconds):>10}{growth:7.1f}x"
            mark = "  grows faster than its input" * (growth > _SLACK * GROWTH and seconds > _NOTICEABLE_SECONDS)
            print(f"{call:32}{times}{format_bytes(small[call][1]):>10}{format_bytes(peak):>10}{mark}", flush=True)


if __name__ == "__main__":
    main()
