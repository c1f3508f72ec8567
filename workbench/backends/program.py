"""What all compiled programs share: taking a caller's arrays, and finding the sizes in them."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import InputError
from workbench.ir import DType, Graph, Symbol
from workbench.ir.arrays import as_array
from workbench.ir.graph import close_match
from workbench.ir.integers import evaluate
from workbench.ir.regions import DYNAMIC
from workbench.ir.types import INT64, is_float
from workbench.units import format_bytes

type Feed = Mapping[str, Any]
type Arrays = dict[str, np.ndarray]
type Conversion = Callable[[str, Any, DType], Any]

_MOST_THREADS = 1024
# What a tokenizer may return beyond a model's inputs, and the one value with which it can be left out, if it matters.
_TOKENIZER_EXTRAS = {"attention_mask": 1, "token_type_ids": 0} | dict.fromkeys(
    ("offset_mapping", "special_tokens_mask", "overflow_to_sample_mapping", "length")
)


def _check_unknown_input(graph: Graph, name: str, feed: Feed, convert: Conversion) -> None:
    known = ", ".join(each for each in graph.inputs if each not in graph.defaults)
    refusal = f"there is no input {name!r} (there are {known})"
    if name not in _TOKENIZER_EXTRAS or "input_ids" not in feed:
        raise InputError(refusal + close_match(name, graph.inputs))
    if (neutral := _TOKENIZER_EXTRAS[name]) is not None and (convert(name, feed[name], INT64) != neutral).any():
        raise InputError(f"{refusal}, and it cannot be ignored, because it is not all {neutral}")


def take_inputs(graph: Graph, feed: Feed, convert: Conversion = as_array) -> Arrays:
    if not isinstance(feed, Mapping):
        raise InputError(
            f"expected a mapping from input names ({', '.join(graph.inputs)}) to arrays, not {type(feed).__name__}"
        )
    for name in feed:
        if name not in graph.inputs:
            _check_unknown_input(graph, name, feed, convert)
    arrays: dict[str, Any] = {}
    for name in graph.inputs:
        found, default = graph.type(name), graph.defaults.get(name)
        given = feed[name] if name in feed else default and default.array()
        if found == DYNAMIC:  # the node that reads it knows what the model declares, and whether it is optional
            arrays[name] = given
        elif name in feed or default:
            arrays[name] = convert(name, given, found.dtype)
        else:
            raise InputError(f"the input {name!r}, {found}, is missing")
    return arrays


def find_sizes(graph: Graph, arrays: Arrays) -> dict[str, int]:
    """The symbolic sizes that these inputs give, checked against all that the graph requires of them."""
    sizes: dict[str, int] = {}
    givers: dict[Any, str] = {}
    arrays = {name: array for name, array in arrays.items() if graph.type(name) != DYNAMIC}
    for name, array in arrays.items():
        if array.ndim != graph.type(name).rank:
            raise InputError(f"the input {name!r} must be {graph.type(name)}, but its shape is {list(array.shape)}")
        for extent, found in zip(graph.type(name).shape, array.shape, strict=True):
            if isinstance(extent, Symbol) and extent not in givers:
                sizes[extent.name], givers[extent] = found, name
    for name, array in arrays.items():
        for extent, found in zip(graph.type(name).shape, array.shape, strict=True):
            if evaluate(extent, sizes) != found:
                why = f", and {extent} is {evaluate(extent, sizes)} in {givers[extent]!r}" if extent in givers else ""
                raise InputError(
                    f"the input {name!r} must be {graph.type(name)}{why}, but its shape is {list(array.shape)}"
                )
    graph.check_sizes(sizes)
    return sizes


@cache
def _memory_limit() -> int:
    """The machine's memory, or a container's share of it."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def check_memory(needed: int) -> None:
    """Refuse ahead: the system would grant the memory, and kill the process when it is used."""
    if needed > _memory_limit():
        raise InputError(
            f"these inputs need {format_bytes(needed)} of memory, and there is {format_bytes(_memory_limit())}"
        )


def checked_threads(threads: object) -> int:
    if not isinstance(threads, int | np.integer) or not 1 <= int(threads) <= _MOST_THREADS:
        raise InputError(f"threads must be a whole number from 1 to {_MOST_THREADS}, not {threads!r}")
    return int(threads)


def made_up_inputs(graph: Graph, sizes: Mapping[str, int]) -> Arrays:
    """Inputs for timing. Integers are 1, which is a valid token, a mask that hides nothing and a safe divisor."""
    rng = np.random.default_rng(0)
    feed = {}
    for name in graph.inputs:
        if name not in graph.defaults:
            if (found := graph.type(name)) == DYNAMIC:
                raise InputError(f"the input {name!r} has no fixed rank or is no tensor, so give inputs of your own")
            shape = [evaluate(extent, sizes) for extent in found.shape]
            feed[name] = np.asarray(
                rng.random(shape, np.float32) if is_float(found.dtype) else np.ones(shape), found.dtype
            )
    return feed


class Program:
    """One version of a graph, ready to run: `program(feed)` gives `{output name: array}`, in the model's order.

    It takes any values of the symbolic sizes. Outputs are fresh arrays, which later calls never overwrite.
    """

    target: str

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @property
    def source(self) -> str:
        """The generated code."""
        raise NotImplementedError

    def take(self, feed: Feed) -> Arrays:
        """A caller's inputs, as the arrays that `run` wants."""
        return take_inputs(self.graph, feed)

    def run(self, inputs: Arrays, timeline: np.ndarray | None = None, into: Arrays | None = None) -> Arrays:
        """Run on what `take` gave. `timeline` receives the clock, in seconds, before and after each node.

        `into` offers contiguous memory for some outputs, which a target may use in place of fresh arrays.
        """
        raise NotImplementedError

    def time(self, inputs: Arrays, timeline: np.ndarray) -> float:
        """The seconds of one whole run, and its `timeline`."""
        start = time.perf_counter()
        self.run(inputs, timeline)
        return time.perf_counter() - start

    def copy_seconds(self, inputs: Arrays) -> float:
        """What it takes to copy these inputs to where the kernels run, and the outputs back."""
        return 0.0

    def sizes_for(self, inputs: Arrays) -> dict[str, int]:
        """The sizes of a run on these inputs. If the graph computes some from data, this runs it."""
        return find_sizes(self.graph, inputs)

    def __call__(self, /, feed: Feed | None = None, **arrays: Any) -> Arrays:
        """Run on a feed, or on arrays given by name, as in `program(**batch)`."""
        if feed is not None and "feed" in self.graph.inputs and not isinstance(feed, Mapping):
            feed, arrays = None, {"feed": feed, **arrays}
        if feed is not None and arrays:
            raise InputError(f"give the inputs as a feed or by name, not both: move {', '.join(arrays)} into the feed")
        return self._answer(arrays if feed is None else feed)

    def _answer(self, feed: Feed) -> Arrays:
        try:
            return self.run(self.take(feed))
        except (MemoryError, OverflowError) as error:
            raise InputError(f"these inputs need more memory than there is: {error}") from error

    def __repr__(self) -> str:
        signature = f"({', '.join(self.graph.inputs)}) -> ({', '.join(self.graph.outputs)})"
        return f"<{self.target} program: {len(self.graph.nodes)} kernels, {signature}>"
