"""The CPU target: generated, vectorised, threaded C."""

from workbench.backends.cpu.program import CpuProgram

__all__ = ["CpuProgram"]
