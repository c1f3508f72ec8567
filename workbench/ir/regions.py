"""Operators that the driver runs between native segments, and the two of them that hold graphs: `If` and `Loop`.

`workbench.ops.control` builds both from Python functions.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Protocol, Self

import numpy as np

from workbench.errors import InputError
from workbench.ir.graph import Graph
from workbench.ir.integers import Sizes, Symbol, symbols_of
from workbench.ir.kernel import Kernel, Operator
from workbench.ir.scalar import Buffer
from workbench.ir.types import DType, TensorType, concrete

# The type of a value that only the driver handles: a list of arrays, None for an empty optional, an array of
# strings, or an array whose rank is not known before the run.
DYNAMIC = TensorType(np.dtype("V0"), ())


class Driver(Protocol):
    """What a running operator may use."""

    @property
    def sizes(self) -> Sizes: ...

    @property
    def seed(self) -> int:
        """For random numbers. It lasts a whole run, so that a backward pass which draws again gets the same."""

    def call(self, graph: Graph, operands: Sequence[Any]) -> list[Any]:
        """Run a graph on the same target. It is compiled once."""


@dataclass(frozen=True)
class DriverOperator(Operator):
    """An operator with an opaque kernel. `results` are the types of its outputs.

    `binds` are the symbols that get their values here, from the shapes of those outputs. A node that uses one of
    them depends on this node, even if it reads none of its outputs.
    """

    results: tuple[TensorType, ...] = field(kw_only=True, repr=False)
    binds: tuple[Symbol, ...] = field(default=(), kw_only=True, repr=False)

    def define(self, *inputs: Buffer) -> Kernel:
        outputs = (Buffer(f"out{position}", each.dtype, each.shape) for position, each in enumerate(self.results))
        return Kernel(inputs, tuple(outputs), (), ())

    def run(self, driver: Driver, operands: Sequence[Any]) -> Sequence[Any]:
        """The outputs. They may share memory with the operands, which must not be written to."""
        raise NotImplementedError

    def undefined(self) -> Iterable[str]:
        """The names of the operators in this one that nothing defines, so that it cannot run."""
        return ()

    @property
    def subgraphs(self) -> dict[str, Graph]:
        """The fields that hold graphs."""
        return {each.name: value for each in fields(self) if isinstance(value := getattr(self, each.name), Graph)}

    def map_subgraphs(self, change: Callable[[Graph], Graph]) -> Self:
        """This operator with each graph replaced by one that has the same inputs and outputs."""
        changes: dict[str, Any] = {name: change(graph) for name, graph in self.subgraphs.items()}
        return replace(self, **changes)


def _only(value: Any, role: str, kinds: str) -> Any:
    """The one element of an operand whose type may not have been known before the run."""
    if not isinstance(value, np.ndarray | np.generic) or value.size != 1 or value.dtype.kind not in kinds:
        raise InputError(f"{role} must be one {'boolean' if kinds == 'b' else 'integer'}, not {value!r}")
    return value.item()


@dataclass(frozen=True)
class If(DriverOperator):
    """Operands: a boolean, the inputs of `then`, and the inputs of `otherwise`."""

    then: Graph = field(repr=False)
    otherwise: Graph = field(repr=False)

    def run(self, driver: Driver, operands: Sequence[Any]) -> Sequence[Any]:
        divide = 1 + len(self.then.inputs)
        if _only(operands[0], "a branch's condition", "b"):
            return driver.call(self.then, operands[1:divide])
        return driver.call(self.otherwise, operands[divide:])


@dataclass(frozen=True)
class Loop(DriverOperator):
    """Run `body` while a condition holds, at most some number of times.

    ============ ===========================================================================
    operands     most trips (int64), first condition (bool), `carried` values, captured ones
    body inputs  the trip's number (int64), the carried values, the captured ones
    body outputs the next condition, the next carried values, values to stack
    outputs      the last carried values, then the stacks, whose first axis is the trip
    ============ ===========================================================================
    """

    body: Graph = field(repr=False)
    carried: int
    stacked_dtypes: tuple[DType | None, ...] = field(default=(), repr=False)  # for a dynamic stack of no trips

    def run(self, driver: Driver, operands: Sequence[Any]) -> Sequence[Any]:
        most, going, *rest = operands
        state, captured = rest[: self.carried], rest[self.carried :]
        stacks: list[list[np.ndarray]] = [[] for _ in self.results[self.carried :]]
        for trip in range(_only(most, "a loop's number of trips", "iu")):
            if not _only(going, "a loop's condition", "b"):
                break
            going, *rest = driver.call(self.body, [np.array(trip, np.int64), *state, *captured])
            state = rest[: self.carried]
            for stack, value in zip(stacks, rest[self.carried :], strict=True):
                stack.append(value)
        types = self.results[self.carried :]
        described = itertools.zip_longest(stacks, types, self.stacked_dtypes)
        return [*state, *(_stacked(stack, found, dtype, driver.sizes) for stack, found, dtype in described)]


def _stacked(values: list[np.ndarray], result: TensorType, dtype: DType | None, sizes: Sizes) -> np.ndarray:
    if len(shapes := {value.shape for value in values}) > 1:
        raise InputError(f"a value that the loop stacks changes its shape: {' and '.join(map(str, sorted(shapes)))}")
    if values:
        return np.stack(values)
    if result == DYNAMIC:
        return np.empty(0, np.float32 if dtype is None else dtype)
    unbound = {symbol.name: 0 for extent in result.shape for symbol in symbols_of(extent)}
    return np.empty(concrete(result.shape, {**unbound, **sizes}), result.dtype)


@dataclass(frozen=True)
class Extents(DriverOperator):
    """Turn data into sizes. For each element `n` of an int64 vector, one output: an empty tensor of shape `[n, 0]`."""

    def run(self, driver: Driver, operands: Sequence[Any]) -> Sequence[Any]:
        if (operands[0] < 0).any():
            raise InputError(f"an extent cannot be {operands[0].min()}")
        return [np.empty((extent, 0), bool) for extent in operands[0].tolist()]


@dataclass(frozen=True)
class Forward(DriverOperator):
    """The operand itself, under another name, or under a type that says more or less about it."""

    def run(self, driver: Driver, operands: Sequence[Any]) -> Sequence[Any]:
        return operands
