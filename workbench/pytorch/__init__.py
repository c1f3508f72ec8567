"""PyTorch modules in and out. PyTorch itself is imported when one of these functions is first called."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from workbench.analysis.machine import Machine
from workbench.errors import WorkbenchError
from workbench.workspace import Workspace

if TYPE_CHECKING:
    import torch


def _require(*packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise WorkbenchError(
                f"this needs {package}: install the 'torch' extra, with pip install '.[torch]' in the checkout"
            )


def from_torch(
    module: torch.nn.Module,
    example_inputs: Any,
    *,
    dynamic: Mapping[str, Mapping[int, str]] | None = None,
    frozen: bool = False,
    machine: str | Machine | None = None,
    check: bool = True,
) -> Workspace:
    """Open a module, in the mode that it is in. `example_inputs` is a tensor, a tuple or a dict of keyword arguments.

    `dynamic` names the sizes that may vary, such as `{"x": {0: "batch"}}`; the example gives their typical values.
    Weights that require a gradient become parameters, unless they are `frozen` into constants, for inference.
    With `check`, an import that does not give the module's own results on the examples is refused.
    """
    _require("torch", "onnxscript")
    from workbench.pytorch.importing import open_module

    return open_module(module, example_inputs, dynamic or {}, frozen, machine, check=check)


def to_torch(ws: Workspace, weights: Sequence[str] | None = None, *, threads: int | None = None) -> torch.nn.Module:
    """The function behind `Workspace.to_torch`."""
    _require("torch")
    from workbench.pytorch.module import CompiledModule

    return CompiledModule(ws, weights, threads)


def compile_backend(module: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """The backend behind `torch.compile(model, backend="workbench")`."""
    _require("onnxscript")
    from workbench.pytorch.backend import CapturedGraph

    return CapturedGraph(module)
