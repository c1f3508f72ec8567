"""Load a model into a live data-centric IR, transform it, JIT it and profile it."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

# `map` and `open` are left out, so that `import *` hides no builtin.
__all__ = [
    "TraceError", "WorkbenchError", "Workspace", "distributed", "example", "from_torch", "iterate", "jit", "load",
    "loop", "reduce", "seeded", "trace", "transforms",
]  # fmt: skip

# Each name is imported when it is first used. Type checkers and editors read the imports below in place of this table.
_HOMES = {
    "TraceError": "frontends.numpy:TraceError",
    "WorkbenchError": "errors:WorkbenchError",
    "Workspace": "workspace:Workspace",
    "distributed": "distributed:",
    "errors": "errors:",
    "example": "examples:example",
    "from_torch": "pytorch:from_torch",
    "iterate": "frontends.numpy:iterate",
    "jit": "tracing:jit",
    "load": "loading:load",
    "loop": "frontends.numpy:loop",
    "map": "frontends.numpy:map_indices",
    "open": "workspace:Workspace.open",
    "reduce": "frontends.numpy:reduce_indices",
    "seeded": "ops.random:seeded",
    "trace": "tracing:trace",
    "transforms": "transforms:",
    "units": "units:",
}

if TYPE_CHECKING:
    from workbench import distributed, errors, transforms, units  # noqa: F401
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
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, resolve_name(f"{__name__}.{_HOMES[name]}"))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
