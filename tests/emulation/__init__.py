"""Runs generated CUDA on the CPU, and fails where a GPU might: on races, deadlocks, stray or misaligned accesses."""

from emulation.arrays import DeviceArray
from emulation.device import EmulatedDevice, KernelFault, emulated

__all__ = ["DeviceArray", "EmulatedDevice", "KernelFault", "emulated"]
