"""Letting NumPy judge a call's arguments, so that what it rejects is rejected in a trace, and in its own words."""

import threading
import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from workbench.frontends.numpy.dispatch import Traced

_LENGTHS = (4, 64, 1024)  # an argument such as a position may suit only longer arrays, and at last the real ones
_filters_lock = threading.RLock()  # the filters of warnings are global


def _dummy(value: Any, longest: int | None) -> Any:
    """A real array of its own in place of any array, with no dimension above `longest`. Unknown elements are 0."""
    if type(value) in (tuple, list):
        return type(value)(_dummy(item, longest) for item in value)
    if isinstance(value, Traced):
        array = np.broadcast_to(np.zeros((), value.dtype), value.shape) if (known := value.known) is None else known
        value = array if value.form == "array" else array[()]
    return value[(*[slice(longest)] * value.ndim, ...)].copy() if isinstance(value, np.ndarray) else value


def rehearse(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise what NumPy would for these arguments, whatever the data. Unequal long dimensions may pass."""

    def attempt(longest: int | None) -> None:
        with suppress(ArithmeticError, np.linalg.LinAlgError):  # the zeros' own fault
            function(*_dummy(args, longest), **{name: _dummy(value, longest) for name, value in kwargs.items()})

    with _filters_lock, warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for longest in _LENGTHS:
            with suppress(TypeError, ValueError, IndexError):
                attempt(longest)
                return
        attempt(None)
