"""The user's own code: telling it from libraries, and pointing at its lines."""

import linecache
import os
import re
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from workbench.errors import WorkbenchError
from workbench.ir import Origin

_OURS = f"{Path(__file__).parents[2]}{os.sep}"
_LIBRARIES = (
    *(f"{path}{os.sep}" for path in (sysconfig.get_path("stdlib"), *site.getsitepackages())),
    f"{site.getusersitepackages()}{os.sep}",
    "<frozen ",
)


class TraceError(WorkbenchError):
    """A function does something that cannot be traced."""


class NeedsValue(TraceError):
    """Python asked for a value that depends on the graph's `inputs`."""

    def __init__(self, message: str, inputs: frozenset[str] = frozenset()) -> None:
        super().__init__(message)
        self.inputs = inputs


def is_users(filename: str, namespace: Mapping[str, Any], package: str) -> bool:
    """Whether code is the user's. An installed `package` is, when the traced function comes from it."""
    own = str(namespace.get("__name__")).partition(".")[0]
    if filename.startswith(_OURS) or own == "numpy":  # on a cluster, NumPy often comes through PYTHONPATH
        return False
    return not filename.startswith(_LIBRARIES) or own == package


def is_users_frame(frame: FrameType, package: str) -> bool:
    return is_users(frame.f_code.co_filename, frame.f_globals, package)


@cache
def _short_name(filename: str) -> str:
    """A notebook cell's file is named after the process, so it would differ from run to run."""
    return "cell" if re.search(r"ipykernel_\d+|^<ipython-input", filename) else os.path.basename(filename)


def _users_frames(outermost: FrameType, package: str) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not outermost:
        if is_users_frame(frame, package):
            yield frame
        frame = frame.f_back


def current_origin(op: str, outermost: FrameType, package: str) -> Origin:
    """The line that is running, within the user's functions that `outermost` has called."""
    frames = list(_users_frames(outermost, package))
    if not frames:
        return Origin("result", op)
    calls = tuple(frame.f_code.co_name for frame in reversed(frames[:-1]))
    return Origin(f"{_short_name(frames[0].f_code.co_filename)}:{frames[0].f_lineno}", op, calls)


def refusal_behind(error: BaseException) -> TraceError | None:
    """NumPy replaces some errors that a conversion raises by its own."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, TraceError):
        cause = cause.__cause__
    return cause


def located(error: BaseException, package: str) -> TraceError:
    """The error, told at the last line of the user's that led to it."""
    refusal = refusal_behind(error)
    message = (
        str(refusal or error) if refusal or isinstance(error, WorkbenchError) else f"{type(error).__name__}: {error}"
    )
    places = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users_frame(frame, package)]
    if not places:
        return TraceError(message)
    frame, line = places[-1]
    filename = frame.f_code.co_filename
    text = linecache.getline(filename, line).strip()
    quoted = f"\n    {text}" if text else ""
    return TraceError(f"{_short_name(filename)}:{line}, in {frame.f_code.co_name}: {message}{quoted}")
