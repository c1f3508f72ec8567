"""Tracing functions written in plain NumPy."""

from workbench.frontends.numpy import functions
from workbench.frontends.numpy.dispatch import Traced
from workbench.frontends.numpy.elements import iterate, map_indices, reduce_indices
from workbench.frontends.numpy.loops import loop
from workbench.frontends.numpy.source import TraceError
from workbench.frontends.numpy.tracer import Tracer
from workbench.frontends.numpy.watch import Watch

__all__ = ["TraceError", "Traced", "Tracer", "Watch", "functions", "iterate", "loop", "map_indices", "reduce_indices"]
