"""Load a model into a live data-centric IR, transform it, JIT it and profile it."""

from workbench import transforms
from workbench.errors import WorkbenchError
from workbench.examples import example
from workbench.loading import load
from workbench.workspace import Workspace

__all__ = ["WorkbenchError", "Workspace", "example", "load", "transforms"]
