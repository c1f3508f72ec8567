"""One run of a function on traced arrays."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from workbench.frontends.numpy.array import TracedArray, as_array
from workbench.frontends.numpy.closures import adapted
from workbench.frontends.numpy.creation import constructors_wrapped
from workbench.frontends.numpy.recorder import Recorder, Session, check_dtype
from workbench.frontends.numpy.source import TraceError
from workbench.frontends.numpy.storage import Storage
from workbench.ir import Graph, Stored, TensorType
from workbench.ops import Tensor


class Tracer:
    """Within `running`: make the arguments, `call` the function, and `finish` with its results."""

    def __init__(self, package: str) -> None:
        self.graph = Recorder(Session(sys._getframe(1), package))
        self.arguments: dict[str, TracedArray] = {}
        self._row_major: list[str] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        with constructors_wrapped(), self.graph.recording():
            yield

    def argument(self, wish: str, example: Any, form: str) -> tuple[str, TracedArray]:
        """A new input, and its name. A scalar's example is its default, so that a feed may leave it out."""
        array, name = np.asarray(example), self.graph.fresh_value(wish)
        try:
            check_dtype(array.dtype)
        except TraceError as error:
            raise TraceError(f"the argument {name!r}: {error}") from None
        self.graph.add_input(name, TensorType(array.dtype, array.shape), None if form == "array" else Stored(array))
        reason = "" if array.flags.writeable or form != "array" else f"this writes to {name!r}, which is read-only"
        traced = self.arguments[name] = TracedArray(Storage(Tensor(self.graph, name), read_only=reason))
        traced.form, traced.storage.row_major = form, array.flags.c_contiguous
        self._row_major += [name] * array.flags.c_contiguous
        return name, traced

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        session = self.graph.session
        session.frame = sys._getframe()
        result = adapted(function)(*args, **kwargs)
        if session.refusal is not None:
            raise session.refusal
        return result

    @property
    def updated(self) -> list[str]:
        """The arguments that were written to."""
        return [name for name, array in self.arguments.items() if array.tensor.name != name]

    @property
    def must_be_contiguous(self) -> tuple[str, ...]:
        """The arguments whose strides, were they otherwise, could turn a view that is written to into a copy."""
        return tuple(self._row_major) if self.graph.session.layout_matters else ()

    def finish(self, results: Sequence[tuple[str, Any]]) -> Graph:
        """The graph, whose outputs are these arrays in order, named as wished where no input has the name."""
        return self.graph.close([(wish, as_array(value).tensor) for wish, value in results])
