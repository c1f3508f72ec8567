"""Choosing the machine that a version is judged on: the one that was asked for, or else what this computer has."""

from functools import cached_property

from workbench.analysis.machine import Gpu, Machine, stock_machine
from workbench.backends.gpu import device
from workbench.errors import DeviceError
from workbench.tuning.calibration import host_machine


def hardware_of(target: str | None) -> str | None:
    """Whether a target, as a step names it, runs on a "cpu" or a "gpu". None if either will do."""
    return None if target in (None, "reference") else "gpu" if str(target).partition(" ")[0] == "gpu" else "cpu"


def kind_of(machine: Machine) -> str:
    """As `hardware_of` names it, which is also the name of its target."""
    return "gpu" if isinstance(machine, Gpu) else "cpu"


class Machines:
    """`asked` is None for this computer, which is measured only when it is needed."""

    def __init__(self, machine: str | Machine | None) -> None:
        self.asked: Machine | None = None
        if machine not in (None, "host"):
            self.asked = machine if isinstance(machine, Machine) else stock_machine(str(machine))

    def for_hardware(self, hardware: str | None) -> Machine:
        """Steps for a GPU are judged on a GPU, and those for a CPU on a CPU, whichever kind was asked for."""
        if self.asked and hardware in (None, kind_of(self.asked)):
            return self.asked
        return self._attached_gpu if hardware == "gpu" else self._host

    @cached_property
    def _host(self) -> Machine:
        return host_machine()

    @cached_property
    def _attached_gpu(self) -> Machine:
        try:
            return device.current_device().machine
        except DeviceError:
            return stock_machine("h100")
