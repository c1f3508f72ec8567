"""Starting a workspace from an ONNX model."""

from typing import TYPE_CHECKING

from workbench.analysis.machine import Machine
from workbench.ir import Sizes
from workbench.workspace import Workspace

if TYPE_CHECKING:
    from workbench.frontends.onnx import Source


def load(model: "Source", *, sizes: Sizes | None = None, machine: str | Machine | None = None) -> Workspace:
    """Open an ONNX model: a path, `"hf://org/repo/path.onnx"`, bytes or a `ModelProto`.

    `sizes` gives typical values for its symbolic sizes. `machine` names a stock machine to estimate for, in place
    of this one.
    """
    from workbench.frontends.onnx import import_model  # onnx takes a while to import

    return Workspace(*import_model(model), sizes=sizes, machine=machine)
