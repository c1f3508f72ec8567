"""Running a graph: one native call for each static segment, and Python for what changes shape between them."""

import copy
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.backends.program import Arrays, Program, find_sizes
from workbench.backends.segments import Piece, Segment, Values, split
from workbench.errors import CompileError, InputError, ModelError, UnmetRequirement
from workbench.ir import Graph, Node, Sizes, TensorType
from workbench.ir.arrays import as_bytes
from workbench.ir.graph import check_requirements
from workbench.ir.integers import evaluate
from workbench.ir.regions import DYNAMIC, DriverOperator
from workbench.ops.random import seed_for_a_run

_REMEMBERED = 256  # input shapes, and graphs that were lowered during a run


def _fitted(name: str, value: Any, declared: TensorType, sizes: dict[str, int], binds: Collection[Any]) -> Any:
    """Bind sizes from a value, and check the rest of its type, on which compiled code relies for its bounds."""
    if declared == DYNAMIC:
        return value
    if not isinstance(value, np.ndarray | np.generic):
        raise InputError(f"{name!r} should be {declared}, but it is {'empty' if value is None else 'a sequence'}")
    fits = value.dtype == declared.dtype and value.ndim == declared.rank
    for extent, found in zip(declared.shape, value.shape, strict=False):
        if extent in binds:
            sizes.setdefault(str(extent), found)
        fits = fits and evaluate(extent, sizes) == found
    if not fits:
        raise UnmetRequirement(f"{name!r} should be {declared}, but it is {TensorType(value.dtype, value.shape)}")
    return np.asarray(value, order="C")


class Prepared:
    """A segment on parameters, whose results are kept until one of them changes."""

    def __init__(self, segment: Segment, names: Sequence[str], graph: Graph) -> None:
        self.segment = segment
        self.defaults = {name: graph.defaults[name].array() for name in names}
        self.last: tuple[Arrays, Values] | None = None

    def run(self, values: Any, sizes: Sizes, timeline: np.ndarray | None, into: Values | None = None) -> Values:
        last = self.last
        if last is None or not all(
            values[name] is old or np.array_equal(as_bytes(values[name]), as_bytes(old))
            for name, old in last[0].items()
        ):
            # A caller may write to its own array between two calls, so a copy of it is what gets compared.
            seen = {name: each if values[name] is each else values[name].copy() for name, each in self.defaults.items()}
            last = self.last = seen, self.segment.run(seen, sizes, timeline)
        return last[1]


class Routine:
    """One graph, as its pieces."""

    def __init__(self, graph: Graph, pieces: list[Piece], segments: dict[Graph, Segment]) -> None:
        self.graph, self.pieces = graph, pieces
        self.segments = [self._segment(piece, segments) for piece in pieces]
        self.places = {name: place for place, name in enumerate(graph.nodes)}
        driven = [value for piece in pieces if piece.graph is None for value in piece.nodes[0].inputs]
        self.constants = {v: graph.constants[v].array() for v in (*driven, *graph.outputs) if v in graph.constants}
        self.own_sizes = frozenset(graph.input_symbols).difference(graph.given)

    def _segment(self, piece: Piece, segments: dict[Graph, Segment]) -> Segment | None:
        if piece.graph is None:
            return None
        segment = segments[piece.graph]
        return Prepared(segment, piece.graph.inputs, self.graph) if piece.prepared else segment

    def run(self, scope: "Scope", inputs: Values, seconds: np.ndarray | None = None) -> Values:
        """All values that remain, the outputs among them. `seconds` receives each node's time."""
        values = inputs | self.constants
        for piece, segment in zip(self.pieces, self.segments, strict=True):
            clock = None if seconds is None else np.zeros(len(piece.nodes) + 1)
            if segment is None:
                values.update(scope.run_node(piece.nodes[0], values, clock))
                check_requirements(piece.requirements, scope.sizes)
            else:
                values.update(segment.run(values, scope.sizes, clock))
            if seconds is not None and clock is not None:
                seconds[[self.places[node.name] for node in piece.nodes]] = np.diff(clock)
            for name in piece.expired:
                del values[name]
        return values


@dataclass
class Scope:
    """One run of one graph, as a driver operator sees it."""

    program: "DrivenProgram"
    sizes: dict[str, int]
    seed: int = field(default_factory=seed_for_a_run)

    def call(self, graph: Graph, operands: Sequence[Any]) -> list[Any]:
        routine = self.program.routine(graph)
        sizes = {symbol.name: self.sizes[symbol.name] for symbol in graph.given}
        inputs = {
            name: _fitted(name, operand, graph.type(name), sizes, routine.own_sizes)
            for name, operand in zip(graph.inputs, operands, strict=True)
        }
        graph.check_sizes(sizes)
        values = routine.run(Scope(self.program, sizes, self.seed), inputs)
        return [values[name] for name in graph.outputs]

    def run_node(self, node: Node, values: Values, clock: np.ndarray | None) -> Values:
        op, start = node.op, time.perf_counter()
        assert isinstance(op, DriverOperator)
        try:
            results = op.run(self, [values[name] for name in node.inputs])
            outputs = {
                name: _fitted(name, result, declared, self.sizes, op.binds)
                for name, result, declared in zip(node.outputs, results, op.results, strict=True)
            }
        except InputError as error:
            error.args = (f"{node.name}: {error}",)
            raise
        if clock is not None:
            clock[1] = time.perf_counter() - start
        return outputs


def _check_defined(graph: Graph) -> None:
    ops = (node.op for each in graph.with_subgraphs() for node in each.nodes.values())
    if missing := Counter(name for op in ops if isinstance(op, DriverOperator) for name in op.undefined()):
        listed = ", ".join(f"{name} ({count})" for name, count in sorted(missing.items()))
        domain, _, name = min(missing).rpartition(".")
        raise CompileError(
            f"these operators have no definition: {listed}. Register each as a function of tensors, then compile "
            f"again:\n\n    @workbench.frontends.onnx.lowers({name!r}, domain={domain!r})\n"
            "    def lower(x, *, attribute=1.0):\n        return x * attribute"
        )


class DrivenProgram(Program):
    """A program for a target that can compile static segments."""

    prepares = True  # whether what depends on parameters alone is kept until one of them changes

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._routines = self._compile(graph)
        self._lowered: dict[Graph, Routine] = {}
        self._main = self._routines[graph]
        self._sizes: dict[tuple[Any, ...], dict[str, int]] = {}
        self._shaped = [name for name in graph.inputs if graph.type(name) != DYNAMIC]
        static = {name for piece in self._main.pieces if piece.graph for name in piece.graph.outputs}
        self._borrowed = frozenset(graph.outputs) - static
        is_one_call = len(self._main.pieces) == 1 and self._main.pieces[0].graph and not self._borrowed
        self._only = self._main.segments[0] if is_one_call and not self._main.pieces[0].prepared else None

    def compile_segments(self, graphs: Sequence[Graph]) -> Sequence[Segment]:
        raise NotImplementedError

    def _compile(self, graph: Graph) -> dict[Graph, Routine]:
        _check_defined(graph)
        pieces = {each: split(each, prepare=self.prepares) for each in graph.with_subgraphs()}
        static = [piece.graph for parts in pieces.values() for piece in parts if piece.graph]
        segments = dict(zip(static, self.compile_segments(static), strict=True))
        return {each: Routine(each, parts, segments) for each, parts in pieces.items()}

    def routine(self, graph: Graph) -> Routine:
        # No lock, which a fork could leave held: at worst two threads compile the same graph.
        if (found := self._routines.get(graph) or self._lowered.get(graph)) is None:
            if len(self._lowered) > _REMEMBERED + 4 * len(self.graph.nodes):
                self._lowered = {}
            self._lowered.update(routines := self._compile(graph))
            found = routines[graph]
        return found

    def _input_sizes(self, inputs: Arrays) -> dict[str, int]:
        shapes = tuple([inputs[name].shape for name in self._shaped])
        if (sizes := self._sizes.get(shapes)) is None:
            if len(self._sizes) >= _REMEMBERED:
                self._sizes.clear()
            sizes = self._sizes[shapes] = find_sizes(self.graph, inputs)
        return sizes

    def sizes_for(self, inputs: Arrays) -> dict[str, int]:
        scope = Scope(self, dict(self._input_sizes(inputs)))
        if self.graph.binders:
            self._main.run(scope, inputs)
        return scope.sizes

    def run(self, inputs: Arrays, timeline: np.ndarray | None = None, into: Arrays | None = None) -> Arrays:
        try:
            sizes = self._input_sizes(inputs)
            if self._only is not None:
                values = self._only.run(inputs, sizes, timeline, into)
                return {name: values[name] for name in self.graph.outputs}
            seconds = None if timeline is None else np.zeros(len(timeline) - 1)
            values = self._main.run(Scope(self, dict(sizes)), inputs, seconds)
            if timeline is not None and seconds is not None:
                timeline[:] = np.cumsum([0, *seconds])
        except UnmetRequirement as unmet:
            values = self.fall_back(inputs, unmet)
        return {
            name: copy.deepcopy(values[name]) if name in self._borrowed else values[name] for name in self.graph.outputs
        }

    def fall_back(self, inputs: Arrays, unmet: UnmetRequirement) -> Values:
        if not isinstance(fallback := self.graph.fallback, DriverOperator) or not unmet.may_be_valid:
            raise unmet
        try:
            results = fallback.run(Scope(self, {}), [inputs[name] for name in self.graph.inputs])
        except (InputError, ModelError):
            raise unmet from None
        return dict(zip(self.graph.outputs, map(copy.deepcopy, results), strict=True))
