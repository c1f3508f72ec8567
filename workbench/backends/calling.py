"""Calling a compiled graph as the Python function that it was traced from.

The graph is pure: an argument that the function writes to is an input, and its final value is one more output.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from workbench.analysis.liveness import overwriting_fault
from workbench.backends.program import Arrays, Feed, Program
from workbench.backends.structure import Fixed, Group, Leaf, Literal, Slot, assemble, contents, fingerprint
from workbench.errors import InputError
from workbench.ir import Graph
from workbench.ir.arrays import is_on_gpu, on_host

ARRAY_TYPES = (np.ndarray, np.memmap)  # other subclasses give the operators meanings of their own
_OVERLAP_EFFORT = 1 << 16


@dataclass(frozen=True)
class Parameter:
    """`kind` is that of `inspect.Parameter`. A call may leave out one that was `omitted` or has a `default`."""

    name: str
    kind: int
    slot: Slot
    omitted: bool = False
    default: Literal | None = None


@dataclass(frozen=True)
class Update:
    """The output that holds the final value of an argument."""

    argument: str
    output: str


@dataclass(frozen=True)
class Signature:
    parameters: tuple[Parameter, ...]
    result: Slot  # a leaf that names an input is that argument itself
    updates: tuple[Update, ...] = ()
    contiguous: tuple[str, ...] = ()  # arguments whose strides decide whether a reshape that is written to is a view

    def wrap(self, program: Program) -> TracedProgram:
        return TracedProgram(program, self)

    def feed(self, graph: Graph, /, *args: Any, **kwargs: Any) -> Arrays:
        """The graph's inputs among these arguments, not copied. They must be like those that were traced."""
        found: Arrays = {}
        for parameter, value in self._bound(args, kwargs):
            _collect(graph, parameter.name, parameter.slot, value, found)
        for name in self.contiguous:
            if not found[name].flags.c_contiguous:
                raise InputError(f"{name!r} must be C-contiguous, as it was when traced: a reshape is written to")
        return found

    @cached_property
    def _python(self) -> inspect.Signature:
        """Defaults are left to `_bound`, as some were never kept."""
        return inspect.Signature([inspect.Parameter(each.name, each.kind) for each in self.parameters])  # type: ignore[arg-type]

    @cached_property
    def _all_positional(self) -> bool:
        return all(each.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for each in self.parameters)

    def _bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterable[tuple[Parameter, Any]]:
        if self._all_positional and not kwargs and len(args) == len(self.parameters):
            return zip(self.parameters, args, strict=True)
        try:
            given = self._python.bind_partial(*args, **kwargs).arguments
        except TypeError as error:
            raise InputError(f"the program takes {self._python}: {error}") from None
        for each in self.parameters:
            if each.name not in given and not each.omitted:
                if each.default is None:
                    raise InputError(f"the program takes {self._python}: the argument {each.name!r} is missing")
                given[each.name] = each.default.value
        return [(each, given[each.name]) for each in self.parameters if each.name in given]


def _collect(graph: Graph, path: str, slot: Slot, value: Any, found: Arrays) -> None:
    if isinstance(slot, Leaf):
        found[slot.name] = _as_input(graph, slot, value)
    elif isinstance(slot, Group):
        kind, items = contents(value) or (type(value).__name__, {})
        if kind != slot.kind or tuple(items) != slot.keys:
            raise _unlike(path, f"a {slot.kind} of {list(slot.keys)}", f"a {kind} of {list(items)}")
        for key, item in zip(slot.keys, slot.items, strict=True):
            _collect(graph, f"{path}.{key}", item, items[key], found)
    elif isinstance(slot, Fixed) and (text := fingerprint(value)) != slot.text:
        raise _unlike(path, slot.text, text)


def _as_input(graph: Graph, leaf: Leaf, value: Any) -> np.ndarray:
    wanted = graph.values[leaf.name].type
    if leaf.form == "array":
        is_array = type(value) in ARRAY_TYPES or is_on_gpu(value)
        if is_array and value.shape == wanted.shape and value.dtype == wanted.dtype:
            return value
        expected = f"an array of {wanted.dtype} and shape {wanted.shape}"
    else:
        kind = float if leaf.form == "number" else wanted.dtype.type
        if type(value) is kind:
            return np.asarray(value)
        expected = f"a {kind.__name__}"
    details = f" of {value.dtype} and shape {value.shape}" if isinstance(value, np.ndarray) else ""
    raise _unlike(leaf.name, expected, type(value).__name__ + details)


def _unlike(path: str, traced: str, given: str) -> InputError:
    return InputError(
        f"{path!r} was traced as {traced}, but this call gives {given}; trace again, or let @wb.jit do it for you"
    )


def overlap(first: np.ndarray, second: np.ndarray) -> bool:
    if not isinstance(first, np.ndarray) or not isinstance(second, np.ndarray):  # on a GPU, by their bounds
        return type(first) is type(second) and np.may_share_memory(first, second)
    try:
        return np.shares_memory(first, second, _OVERLAP_EFFORT)
    except np.exceptions.TooHardError:
        return True


def check_writable(name: str, arrays: Mapping[str, np.ndarray]) -> None:
    """The graph takes its inputs to be separate, which matters once one of them is written to."""
    array = arrays[name]
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise InputError(f"the function writes to {name!r}, which is read-only")
    if 0 in array.strides and array.size and not array.flags.c_contiguous and not _has_own_elements(array):
        raise InputError(f"the function writes to {name!r}, whose elements share memory; pass a copy")
    for other in arrays:
        if other != name and overlap(array, arrays[other]):
            raise InputError(f"the function writes to {name!r}, which overlaps {other!r}; pass a copy of one of them")


def _has_own_elements(array: np.ndarray) -> bool:
    return all(stride or extent == 1 for stride, extent in zip(array.strides, array.shape, strict=True))


def _can_overwrite(graph: Graph, update: Update) -> bool:
    """Whether the output may be computed straight into the argument's memory: nothing needs what it replaces."""
    writer = graph.producer(update.output)
    if writer is None or writer.kernel.is_opaque or update.argument in graph.outputs:
        return False
    names = list(graph.nodes)
    later = set(names[names.index(writer.name) + 1 :])
    if any(reader.name in later for reader in graph.readers(update.argument)):
        return False
    # An operator that the driver runs may hand its operand on under another name.
    if any(reader.kernel.is_opaque for reader in graph.readers(update.argument)):
        return False
    kernel = writer.kernel
    reads = [buffer.name for buffer, name in zip(kernel.inputs, writer.inputs, strict=True) if name == update.argument]
    # The code was compiled for separate buffers. Only in a map does each store depend on every load that it could hit.
    return not reads or (kernel.is_map and not any(overwriting_fault(kernel, name) for name in reads))


class TracedProgram(Program):
    """`program(*arrays)` answers, and writes to its arguments, as the traced function does.

    `program(feed)` takes `{parameter name: array}`, leaves the arrays alone and gives `{output name: array}`.
    """

    def __init__(self, program: Program, signature: Signature) -> None:
        super().__init__(program.graph)
        self.program, self.signature, self.target = program, signature, program.target
        self._in_place = [update for update in signature.updates if _can_overwrite(self.graph, update)]

    @property
    def source(self) -> str:
        return self.program.source

    def take(self, feed: Feed) -> Arrays:
        return self.program.take(feed)

    def run(self, inputs: Arrays, timeline: np.ndarray | None = None, into: Arrays | None = None) -> Arrays:
        return self.program.run(inputs, timeline, into)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and type(args[0]) is not np.ndarray and self._is_feed(args[0]):
            return self.program(args[0])
        return self.call(self.signature.feed(self.graph, *args, **kwargs))

    def _is_feed(self, value: Any) -> bool:
        first = self.signature.parameters[0].slot if self.signature.parameters else None
        if isinstance(first, Group) and first.kind == "dict":
            return isinstance(value, Mapping) and bool(value) and set(value) <= set(self.graph.inputs)
        return isinstance(value, Mapping)

    def call(self, arguments: Arrays) -> Any:
        """Run on what `Signature.feed` gave."""
        for update in self.signature.updates:
            check_writable(update.argument, arguments)
            if self.target != "gpu" and is_on_gpu(arguments[update.argument]):
                raise InputError(f'the function writes to {update.argument!r}, which is on a GPU; compile it for "gpu"')
        inputs = self.take(arguments)
        into = {update.output: inputs[update.argument] for update in self._in_place}
        try:
            outputs = self.program.run(inputs, None, into)
        except MemoryError as error:
            raise InputError(f"these inputs need more memory than there is: {error}") from error
        for update in self.signature.updates:
            argument = arguments[update.argument]
            if (output := outputs[update.output]) is not argument:
                argument[...] = output if is_on_gpu(argument) else on_host(output)
        return _result(self.signature.result, outputs | arguments)


def _result(slot: Slot, arrays: Arrays) -> Any:
    if isinstance(slot, Leaf):
        array = arrays[slot.name]
        return array if slot.form == "array" else array[()] if slot.form == "scalar" else array.item()
    if isinstance(slot, Group):
        return assemble(slot, [_result(item, arrays) for item in slot.items])
    assert isinstance(slot, Literal)
    return slot.value
