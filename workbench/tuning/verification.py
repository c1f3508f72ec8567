"""Checking a version against the first, and finding the step and the value at fault."""

import bisect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache
from numbers import Real
from typing import Any, Protocol

import numpy as np

from workbench.analysis.diff import changed_nodes
from workbench.backends.program import Arrays, Feed, Program, find_sizes, made_up_inputs, take_inputs
from workbench.backends.reference import ReferenceProgram
from workbench.errors import InputError, UnmetRequirement, WorkbenchError
from workbench.ir import DType, Graph, Sizes
from workbench.ir.arrays import on_host
from workbench.ir.types import is_float, is_integer, number_info
from workbench.ops.random import seeded
from workbench.tuning.cutout import exposing
from workbench.units import counted

TOLERANCE = 1e-4
_ROUNDINGS_OF_A_NARROW_TYPE = 2


class Numbered(Protocol):
    """A version of the history."""

    @property
    def number(self) -> int: ...
    @property
    def title(self) -> str: ...
    @property
    def graph(self) -> Graph: ...


@dataclass(frozen=True)
class Comparison:
    """One value against what it should be. `fault` says how it differs, and is empty if it passes."""

    error: float
    fault: str = ""


def _relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    """Of finite float64 arrays. Where zeros are expected, there is nothing to be relative to, and it is absolute."""
    scale = float(np.abs(expected).max(initial=0))
    with np.errstate(over="ignore"):
        if not scale:
            return float(np.linalg.norm(found))
        return float(np.linalg.norm(found / scale - expected / scale) / np.linalg.norm(expected / scale))


def _first_difference(differs: np.ndarray, found: np.ndarray, expected: np.ndarray) -> str:
    index = np.unravel_index(np.argmax(differs), differs.shape)
    count = counted(int(differs.sum()), "element")
    return f"is {found[index]} at {list(map(int, index))}, not {expected[index]} ({count} of {differs.size:,})"


def _default_tolerance(dtype: DType) -> float:
    return max(TOLERANCE, _ROUNDINGS_OF_A_NARROW_TYPE * float(number_info(dtype).eps)) if is_float(dtype) else 0.0


def _compare_sequences(found: Any, expected: Any, tolerance: float | None) -> Comparison:
    """Lists of arrays, or None for an empty optional."""
    if type(found) is not type(expected) or len(found or ()) != len(expected or ()):
        return Comparison(math.inf, "is a sequence or an optional of another length")
    parts = [compare(*pair, tolerance) for pair in zip(found or (), expected or (), strict=True)]
    return max(parts, key=lambda each: (bool(each.fault), each.error), default=Comparison(0.0))


def compare(found: Any, expected: Any, tolerance: float | None = None) -> Comparison:
    """Types, shapes, NaNs and infinities must match. So must integers, unless there is a `tolerance`.

    >>> compare(np.array([3.0, 4.5]), np.array([3.0, 4.0]))
    Comparison(error=0.1, fault='has a relative error of 0.1, where 0.0001 is allowed')
    """
    if not isinstance(found, np.ndarray) or not isinstance(expected, np.ndarray):
        return _compare_sequences(found, expected, tolerance)
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return Comparison(math.inf, f"is {found.dtype}{list(found.shape)}, not {expected.dtype}{list(expected.shape)}")
    if not is_float(found.dtype) and not (differs := np.asarray(found != expected)).any():
        return Comparison(0.0)
    if found.dtype.kind in "OSU":
        return Comparison(math.inf, _first_difference(differs, found, expected))
    with np.errstate(invalid="ignore"):
        wide, wanted = found.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(wide) & np.isfinite(wanted)
    if (special := ~(finite | (wide == wanted) | (np.isnan(wide) & np.isnan(wanted)))).any():
        return Comparison(math.inf, _first_difference(special, found, expected))
    error = _relative_error(wide[finite], wanted[finite])
    if tolerance is None and not is_float(found.dtype):
        return Comparison(error, _first_difference(differs, found, expected))
    allowed = _default_tolerance(found.dtype) if tolerance is None else tolerance
    fault = f"has a relative error of {error:.2g}, where {allowed:.2g} is allowed"
    return Comparison(error, "" if error <= allowed else fault)


@dataclass(frozen=True, repr=False)
class Verification:
    """Whether a version computes what the first does. It is true if it is `ok`.

    `errors` has the relative L2 error of each output. After a mismatch, `step` is the first version that is wrong,
    `value` the first value that is wrong there, `node` the node that writes it, and `fault` says how it is wrong.
    """

    version: int
    target: str
    errors: dict[str, float]
    unchecked: tuple[str, ...] = ()  # outputs that only one of the two versions has
    step: Numbered | None = None
    value: str | None = None
    node: str | None = None
    fault: str = ""

    @property
    def ok(self) -> bool:
        return self.step is None

    @property
    def error(self) -> float:
        """Of the worst output. It is infinite if a type, a shape, a NaN or an infinity differs."""
        return max(self.errors.values(), default=math.inf)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        subject = f"Version {self.version} on {self.target}"
        unchecked = f"\n  not compared, as one of the two lacks them: {', '.join(self.unchecked)}"
        if self.step is None:
            # Rounding differs between machines; this text should not.
            bound = max(10.0 ** math.ceil(math.log10(self.error)), 1e-5) if self.error else 1e-5
            text = f"{subject} matches the first: {counted(len(self.errors), 'output')}, relative error under {bound:g}"
            return text + unchecked * bool(self.unchecked)
        step = f"version {self.step.number}, {self.step.title}"
        cause = step if self.step.number else f"none; {self.target} disagrees with the reference before any step"
        value = f"{self.value!r}{f' of {self.node}' if self.node else ''} " if self.value is not None else ""
        text = f"{subject} does NOT match the first\n  step at fault: {cause}\n  {value}{self.fault}"
        return text + unchecked * bool(self.unchecked)


def _searching_inputs(plain: Arrays) -> Arrays:
    """Both signs, and integers that differ: positive inputs would hide a dropped ReLU, and ones a dropped mask."""
    rng = np.random.default_rng(0)

    def varied(array: np.ndarray) -> np.ndarray:
        if is_float(array.dtype):
            return np.asarray(rng.standard_normal(array.shape), array.dtype)
        if array.size > 1 and (is_integer(array.dtype) or array.dtype == bool):
            return np.where(rng.random(array.shape) < 0.75, array, np.zeros_like(array))
        return array

    return {name: varied(array) for name, array in plain.items()}


def _run(program: Program, inputs: Arrays) -> Arrays:
    """On copies, of only those inputs that the version still has."""
    return program({name: deepcopy(array) for name, array in inputs.items() if name in program.graph.inputs})


def _has_nan(value: Any) -> bool:
    return isinstance(value, np.ndarray) and is_float(value.dtype) and bool(np.isnan(value).any())


def _made_up_case(first: Graph, last: Graph, sizes: Sizes) -> tuple[Arrays, Arrays]:
    """Inputs, and the first version's outputs. The last version has the say on shapes, as it may have fixed some."""
    plain, program = made_up_inputs(first, sizes) | made_up_inputs(last, sizes), ReferenceProgram(first)
    try:
        expected = _run(program, inputs := _searching_inputs(plain))
        if not any(map(_has_nan, expected.values())):
            return inputs, expected
    except InputError:
        pass
    return plain, _run(program, plain)


def _first_wrong_value(
    good: Graph, bad: Graph, inputs: Arrays, compile_: Callable[[Graph], Program], tolerance: float | None
) -> tuple[str, str] | None:
    """Of the values that the nodes of a step write, the first that differs from its namesake, and how."""
    nodes = bad.nodes.values() if good is bad else changed_nodes(good, bad)[1]
    values = [
        value
        for node in nodes
        for value in node.outputs
        if good.producer(value) and good.type(value) == bad.type(value)
    ]
    expected = list(_run(ReferenceProgram(exposing(good, values)), inputs).values())[len(good.outputs) :]
    found = list(_run(compile_(exposing(bad, values)), inputs).values())[len(bad.outputs) :]
    faults = (compare(*pair, tolerance).fault for pair in zip(found, expected, strict=True))
    return next(((value, fault) for value, fault in zip(values, faults, strict=True) if fault), None)


@seeded(0)
def verify_steps(
    steps: Sequence[Numbered],
    feed: Feed | None,
    sizes: Sizes,
    compile_: Callable[[Graph], Program],
    target: str,
    tolerance: float | None = None,
) -> Verification:
    """Compare the last of `steps`, as `compile_` builds it, with the first on the reference evaluator."""
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
        raise InputError(f"the tolerance must be a finite number of at least 0, not {tolerance!r}")
    first, last = steps[0].graph, steps[-1].graph
    if feed is None:
        inputs, expected = _made_up_case(first, last, sizes)
    else:
        own = {name: feed[name] for name in last.inputs if name not in first.inputs and name in feed}
        shared = {name: given for name, given in feed.items() if name not in own} if own else feed
        inputs = take_inputs(first, shared) | {name: np.asarray(on_host(given)) for name, given in own.items()}
        expected = _run(ReferenceProgram(first), inputs)
    # Sizes that the last version has fixed otherwise are the caller's mistake, not a step's.
    with suppress(UnmetRequirement):
        find_sizes(last, take_inputs(last, {name: array for name, array in inputs.items() if name in last.inputs}))

    @cache
    def outcome(place: int) -> Verification:
        step = steps[place]
        unchecked = tuple(sorted(set(expected).symmetric_difference(step.graph.outputs)))
        result = Verification(step.number, target, {}, unchecked)
        try:
            found = _run(compile_(step.graph), inputs)
        except WorkbenchError as error:
            if place == 0:
                raise
            return replace(result, step=step, fault=f"it does not run: {error}")
        compared = {name: compare(found[name], array, tolerance) for name, array in expected.items() if name in found}
        if not compared:
            return replace(result, step=step, fault="it has none of the first version's outputs")
        result = replace(result, errors={name: each.error for name, each in compared.items()})
        wrong = next((name for name, each in compared.items() if each.fault), None)
        return result if wrong is None else replace(result, step=step, value=wrong, fault=compared[wrong].fault)

    if (result := outcome(len(steps) - 1)).ok:
        return result
    place = bisect.bisect_left(range(len(steps) - 1), True, key=lambda place: not outcome(place).ok)
    culprit, before, after = outcome(place), steps[max(place - 1, 0)].graph, steps[place].graph
    if culprit.value is None:
        return replace(result, step=culprit.step, value=None, fault=culprit.fault)
    value, fault = _first_wrong_value(before, after, inputs, compile_, tolerance) or (culprit.value, culprit.fault)
    node = after.producer(value)
    return replace(result, step=culprit.step, value=value, node=node.name if node else None, fault=fault)
