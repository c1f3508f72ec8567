"""Whether a module computes anything else after `train()` or `eval()`. Any layer may read its flag, so both are run."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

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


class Run(NamedTuple):
    operators: list[str]
    results: Tensors


def run_a_copy(module: torch.nn.Module, call: Call, inputs: Tensors, *, other_mode: bool = False) -> Run | None:
    """A copy, as a call may write to buffers and inputs. None if the module cannot be copied or run."""
    tensors = {name: each.detach().clone() for name, each in inputs.items()}
    try:
        copied = copy.deepcopy(module)
        if other_mode:
            copied.train(not module.training)
        # Under a function mode, PyTorch's own layers do not take their shortcuts for inference.
        with torch.random.fork_rng(devices=[]), torch.no_grad(), BaseTorchFunctionMode(), _Log() as log:
            return Run(log.entries, call(copied, tensors))
    except Exception:  # the module's own code runs here, on examples of which only the shapes had to be valid
        return None


def has_two_modes(own: Run | None, module: torch.nn.Module, call: Call, inputs: Tensors) -> bool:
    """`own` is the run in the mode that it is in. Unless both modes are seen to agree, they may differ."""
    if own is None or (other := run_a_copy(module, call, inputs, other_mode=True)) is None:
        return True
    try:
        torch.testing.assert_close(own.results, other.results, rtol=0, atol=0, equal_nan=True)
    except Exception:  # results of another structure do not raise an AssertionError
        return True
    return own.operators != other.operators
