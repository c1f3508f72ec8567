"""The targets that a graph can be compiled for."""

from collections.abc import Callable

from workbench.analysis.machine import Setting
from workbench.backends.cpu import CpuProgram
from workbench.backends.gpu.program import GpuProgram
from workbench.backends.program import Program
from workbench.backends.reference import ReferenceProgram
from workbench.ir import Graph

TARGETS: dict[str, Callable[[Graph, Setting, int | None], Program]] = {
    "cpu": CpuProgram,
    "gpu": GpuProgram,
    "reference": lambda graph, setting, threads: ReferenceProgram(graph),
}
