"""Whether a module computes anything else after `train()` or `eval()`. Any layer may read its flag, so both are run."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import BaseTorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.frontends.torch.exporter import Tensors

type Call = Callable[[torch.nn.Module, Tensors], Tensors]


class _Log(TorchDispatchMode):
    """Each operator that runs, with the shapes of its tensors and its other arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.entries.append(f"{func}{pytree.tree_map_only(torch.Tensor, torch.Tensor.size, (args, kwargs))}")
        return func(*args, **(kwargs or {}))


def run_on_copies(module: torch.nn.Module, call: Call, inputs: Tensors) -> tuple[list[str], Tensors]:
    """The operators that a call runs, and its results. The inputs are copied; the module should be a copy."""
    tensors = {name: each.detach().clone() for name, each in inputs.items()}
    # Under a function mode, PyTorch's own layers do not take their shortcuts for inference.
    with torch.random.fork_rng(devices=[]), torch.no_grad(), BaseTorchFunctionMode(), _Log() as log:
        results = call(module, tensors)
    return log.entries, results


def has_two_modes(module: torch.nn.Module, call: Call, inputs: Tensors) -> bool:
    """It runs copies, as a call may write to buffers and inputs."""
    try:
        operators, results = run_on_copies(copy.deepcopy(module), call, inputs)
        other_operators, others = run_on_copies(copy.deepcopy(module).train(not module.training), call, inputs)
        torch.testing.assert_close(results, others, rtol=0, atol=0, equal_nan=True)
    except Exception:  # the module's own code runs here; unless both modes are seen to agree, they may differ
        return True
    return operators != other_operators
