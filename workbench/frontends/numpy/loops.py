"""A loop that stays a loop: its body is traced once, into a graph of its own."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.frontends.numpy.array import as_array, cast, computed
from workbench.frontends.numpy.dispatch import Traced, is_number
from workbench.frontends.numpy.elementwise import result_type
from workbench.frontends.numpy.recorder import Recorder, active, recorder
from workbench.frontends.numpy.source import TraceError
from workbench.frontends.numpy.storage import Storage
from workbench.ir import DType
from workbench.ir.regions import Loop
from workbench.ir.types import INT64
from workbench.ops import Tensor

_ENDLESS = 1 << 62


def next_state(returned: Any, dtypes: Sequence[DType]) -> list[Any]:
    """What a step returned, as one value for each part of the state, each of which its type can hold."""
    values = list(returned) if isinstance(returned, tuple) else [] if returned is None else [returned]
    if len(values) != len(dtypes):
        raise TraceError(f"the loop's state has {len(dtypes)} parts, but its step returns {len(values)}")
    for place, (value, dtype) in enumerate(zip(values, dtypes, strict=True)):
        found = result_type(dtype, value) if is_number(value) else np.result_type(getattr(value, "dtype", value))
        if not np.can_cast(found, dtype, "same_kind"):
            raise TraceError(f"part {place} of the loop's state starts as {dtype} but becomes {found}; start it so")
    return values


def returned_state(values: Sequence[Any]) -> Any:
    return tuple(values) if len(values) > 1 else values[0] if values else None


def loop(count: Any, step: Callable[..., Any], *state: Any, until: Callable[..., Any] | None = None) -> Any:
    """Repeat `state = step(i, *state)` for `i` in `range(count)`, stopping early once `until(*state)` holds.

    Unlike Python's `for`, it is not unrolled by a trace, and `count` (None for no limit) and `until` may depend on the
    data. The state is passed by value, and keeps its shapes and types. The step may also write to arrays around it.

    >>> import workbench as wb
    >>> wb.loop(3, lambda i, x: 2 * x + i, np.ones(2))
    array([12., 12.])
    """
    if count is None and until is None:
        raise TraceError("wb.loop needs a count or until=, or it would never end")
    if active() is None:
        return returned_state(_plain_loop(count, step, state, until))
    return returned_state(_traced_loop(_ENDLESS if count is None else count, step, state, until))


def _check_shape(place: int, first: tuple[Any, ...], found: tuple[Any, ...]) -> None:
    if found != first:
        raise TraceError(f"part {place} of the loop's state starts with shape {first} but gets {found}; start it so")


def _plain_loop(count: Any, step: Any, state: Sequence[Any], until: Any) -> list[Any]:
    values = [np.array(value)[()] for value in state]
    for number in itertools.count() if count is None else range(count):
        if until and until(*values):
            break
        following = next_state(step(number, *values), [value.dtype for value in values])
        for place, value in enumerate(following):
            _check_shape(place, values[place].shape, np.shape(value))
            values[place] = np.array(value, values[place].dtype)[()]
    return values


def _going(until: Any, values: Sequence[Tensor]) -> Tensor:
    stop = as_array(until(*map(computed, values)) if until else False)
    if stop.size != 1:
        raise TraceError(f"until= must give one boolean, not an array of shape {stop.shape}; use np.all, or wb.iterate")
    return as_array(np.logical_not(stop.reshape(()))).tensor


def _traced_loop(count: Any, step: Any, state: Sequence[Any], until: Any) -> list[Any]:
    outer = recorder()
    most = as_array(count if isinstance(count, Traced) else operator.index(count))
    if most.shape or most.dtype.kind not in "iu":
        raise TraceError(f"the count of a wb.loop must be one integer, not {most}")
    first = [as_array(value).tensor for value in state]
    first_going = _going(until, first)

    body = Recorder(outer.session, outer)
    with body.recording():
        number = computed(Tensor.input(body, "i", INT64, ()))
        number.form = "number"
        parts = [Tensor.input(body, f"state{place}", each.dtype, each.shape) for place, each in enumerate(first)]
        returned = next_state(step(number, *map(computed, parts)), [part.dtype for part in parts])
        following = [
            cast(as_array(value, part.dtype), part.dtype).tensor for value, part in zip(returned, parts, strict=True)
        ]
        for place, (part, value) in enumerate(zip(parts, following, strict=True)):
            _check_shape(place, part.shape, value.shape)
        going = _going(until, following)

        # The outer arrays that the step wrote to are carried like the state; those that it only read are captured.
        changed: list[Storage] = [each for each, (old, new) in body.borrowed.items() if old.name != new.name]
        outside = [*changed, *(each for each in body.borrowed if each not in changed)]
        body.inputs = ["i", *(part.name for part in parts), *(body.borrowed[each][0].name for each in outside)]
        carried = [*following, *(body.borrowed[each][1] for each in changed)]
        graph = body.close([("going", going), *(("next", tensor) for tensor in carried)])

    repeat = Loop(graph, len(carried), results=tuple(map(graph.type, graph.outputs[1:])))
    operands = [cast(most, INT64).tensor, first_going, *first, *(each.tensor() for each in outside)]
    results = Tensor.all_of(outer, repeat, *operands)
    for storage, tensor in zip(changed, results[len(first) :], strict=True):
        storage.assign(tensor)
    return list(map(computed, results[: len(first)]))
