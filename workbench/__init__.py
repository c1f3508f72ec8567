"""Load a model into a live data-centric IR, transform it, JIT it and profile it."""

from workbench import distributed, transforms
from workbench.errors import WorkbenchError
from workbench.examples import example
from workbench.frontends.numpy import TraceError, iterate, loop
from workbench.frontends.numpy import map_indices as map  # noqa: F401
from workbench.frontends.numpy import reduce_indices as reduce
from workbench.loading import load
from workbench.ops.random import seeded
from workbench.pytorch import from_torch
from workbench.tracing import jit, trace
from workbench.workspace import Workspace

open = Workspace.open

# `map` and `open` are left out, so that `import *` hides no builtin.
__all__ = [
    "TraceError", "WorkbenchError", "Workspace", "distributed", "example", "from_torch", "iterate", "jit", "load",
    "loop", "reduce", "seeded", "trace", "transforms",
]  # fmt: skip
