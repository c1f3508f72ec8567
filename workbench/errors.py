"""The errors that a user can cause."""

from collections.abc import Callable


class WorkbenchError(Exception):
    """The base of every error that a user can cause."""


class ModelError(WorkbenchError):
    """A model cannot be read, or does not mean anything."""


class InputError(WorkbenchError):
    """The arrays or sizes given do not suit the graph."""


class UnmetRequirement(InputError):
    """Sizes break an assumption of the graph. If `may_be_valid`, the model itself might still accept them."""

    def __init__(self, message: str, may_be_valid: bool = True) -> None:
        super().__init__(message)
        self.may_be_valid = may_be_valid


class NotApplicable(WorkbenchError):
    """A transformation refuses; the message says why."""

    def __init__(self, message: str = "", hint: Callable[[], str] = str) -> None:
        super().__init__(message)
        # Passes catch refusals by the thousand, so an ending that is dear to work out waits until it is read.
        self._hint = hint

    def __str__(self) -> str:
        return super().__str__() + self._hint()


class InvalidGraph(WorkbenchError):
    """A graph breaks a rule of the IR."""


class CompileError(WorkbenchError):
    """A graph cannot be turned into a program for the chosen target."""


class DeviceError(WorkbenchError):
    """There is no GPU that can be used, or it failed."""
