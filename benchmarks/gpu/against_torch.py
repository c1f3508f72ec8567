"""A model against `torch.compile` with CUDA graphs. Both are judged by the model in float64."""

from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.contest import OURS, Contest, Row
from benchmarks.gpu.networks import CASES, SPECS, locked, network, workspace
from benchmarks.models import Feed

PEER = "torch.compile"
ALLOWED_ERROR = {"float32": 1e-4, "float16": 5e-3}
_PEERS_ALLOWED_ERROR = {"float32": 1e-4, "float16": 5e-2}  # `.half()` promises no bound


def _on_device(model: Any, feed: Feed, precision: str) -> tuple[Any, dict[str, Any]]:
    """cuDNN is fastest with channels last on tensor cores, and with channels first off them."""
    import torch

    dtype = getattr(torch, precision)
    layout = torch.channels_last if precision == "float16" else torch.contiguous_format
    inputs = {name: torch.from_numpy(array).cuda() for name, array in feed.items()}
    inputs |= {name: each.to(dtype, memory_format=layout) for name, each in inputs.items() if each.is_floating_point()}
    return deepcopy(model).cuda().to(dtype, memory_format=layout), inputs


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    if found.shape != expected.shape:
        return np.inf
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _compile_peer(contest: Contest, model: Any, inputs: dict[str, Any], precision: str, folder: Path) -> Any:
    import torch
    from torch._dynamo.utils import counters
    from torch._inductor import config

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    config.layout_optimization = precision == "float16"  # it would force channels last
    if "pixel_values" in inputs:
        with locked(folder / "cudnn.lock"):  # cuDNN chooses its algorithms by timing them once
            model(**inputs)
            torch.cuda.synchronize()
    with contest.compiling(PEER):
        compiled = torch.compile(model, mode="reduce-overhead")
        for _ in range(3):  # compile, record, replay
            compiled(**inputs)
    if counters["inductor"]["cudagraph_skips"] or counters["graph_break"]:
        contest.row.failures.append(f"{contest.name}, {PEER}: it is not one CUDA graph, so it is not at its best")
    return compiled


def prepare(name: str, precision: str, folder: Path, alone: bool, profile: bool) -> Callable[[], Row]:
    import cupy
    import torch

    torch.set_grad_enabled(False)
    case, contest = CASES[name], Contest(f"{name} {precision}")
    model, output = network(case.model), SPECS[case.model].output
    sample, feed = case.feed(seed=0), case.feed(seed=1)

    exact, inputs = _on_device(model, feed, "float64")
    expected = exact(**inputs)[output].cpu().numpy()
    del exact
    torch.cuda.empty_cache()

    if not alone:  # the peer comes first, since it need not wait for the export
        with contest.attempt(PEER):
            model, inputs = _on_device(model, feed, precision)
            compiled = _compile_peer(contest, model, inputs, precision, folder)
            error = _error(compiled(**inputs)[output].cpu().numpy(), expected)
            contest.enter(PEER, lambda: compiled(**inputs), error, _PEERS_ALLOWED_ERROR[precision])

    with contest.attempt(OURS):
        ws = workspace(name, folder)
        first, arrays = ({key: cupy.asarray(array) for key, array in each.items()} for each in (sample, feed))
        lowering = {"tolerance": ALLOWED_ERROR[precision], "inputs": sample} if precision == "float16" else {}
        with contest.compiling(OURS):
            ws.optimize("gpu", **lowering)
            program = ws.compile("gpu")
            program(first)
        error = _error(program(arrays)[output].get(), expected)
        contest.enter(OURS, lambda: program(arrays), error, ALLOWED_ERROR[precision])
        if profile:
            contest.profile(ws, feed)
    return contest.run
