"""How long a core computes on a stage under a given nest, with its operands in cache."""

import math
from collections.abc import Sequence

from workbench.analysis.addressing import lane_stride, repeating_lanes, stride
from workbench.analysis.edges import edges_of, interior
from workbench.ir import Axis, Buffer, Nest, Scalar, Sizes, Stage
from workbench.ir.integers import evaluate
from workbench.ir.primitives import DOTS, LIBRARY_CALL_CYCLES, PRIMITIVES, QUICK_IN_FLOAT32
from workbench.ir.scalar import loads
from workbench.ir.types import FLOAT32

_ACCESS = 0.5
_ACCESS_BY_LANE = 0.9  # for each lane of a vector that is not contiguous
_ACCESS_BY_TRANSPOSE = 4.0
_ADD_LATENCY = 4.0
_ACROSS_LANES = 12.0  # folding a vector of partial results into one
# Rows of a product's wide operand that lie a page or more apart defeat the cache sets, the TLB and the prefetcher.
_FAR_ROWS, _FAR_ROWS_SLOWDOWN = 1024, 1.5


def by_locals(node: Scalar, axis: Axis, outer: Sequence[Axis], locals_: Sequence[Buffer]) -> bool:
    """Whether a value differs along the axis because it reads a local, which each outer point has its own of."""
    return axis in outer and any(load.data in locals_ for load in loads(node))


class StageTimer:
    """`outer` are the kernel's outer loops; `stage` comes from `addressed`; `locals_` are laid out to suit any nest."""

    def __init__(
        self, stage: Stage, outer: Sequence[Axis], locals_: Sequence[Buffer], nest: Nest, sizes: Sizes, lanes: int
    ) -> None:
        self.stage, self.outer, self.locals, self.nest, self.sizes, self.lanes = (
            stage,
            outer,
            locals_,
            nest,
            sizes,
            lanes,
        )
        self.loops = (*outer, *stage.axes)

    def vector_among(self, axes: Sequence[Axis]) -> Axis | None:
        return next((axis for axis in axes if axis.name == self.nest.vector), None)

    def trips(self, axes: Sequence[Axis]) -> int:
        vector = self.vector_among(axes)
        return math.prod(
            -(-evaluate(axis.extent, self.sizes) // (self.lanes if axis is vector else 1)) for axis in axes
        )

    def access(self, buffer: Buffer, index: tuple[Scalar, ...], vector: Axis | None) -> float:
        if vector is None or not index or (buffer in self.locals and vector in self.outer):
            return _ACCESS
        if buffer in self.locals:
            contiguous = stride(index[-1], vector) in (0, 1) and not any(vector in each.axes for each in index[:-1])
        else:
            gathered = by_locals(index[0], vector, self.outer, self.locals)
            contiguous = lane_stride(index[0], vector, self.lanes) in (0, 1) and not gathered
            if repeating_lanes(index[0], vector, self.lanes):
                return 2 * _ACCESS
            row = next((axis for axis in self.loops if axis.name == self.nest.row), None)
            if not contiguous and row and not self.stage.reductions and lane_stride(index[0], row, self.lanes) == 1:
                return _ACCESS_BY_TRANSPOSE * self.lanes / max(1, min(self.lanes, evaluate(row.extent, self.sizes)))
        return _ACCESS if contiguous else _ACCESS_BY_LANE * min(self.lanes, evaluate(vector.extent, self.sizes))

    def load(self, node: Scalar, around: tuple[Axis, ...]) -> float:
        vector = self.vector_among(self.loops + around)
        cycles = self.access(node.data, node.index, vector) + (1.0 if vector in node.guard.axes else 0.0)
        if not around or vector is None or vector not in self.loops:
            return cycles
        # In a register block, an operand is loaded once for all the accumulators that use it.
        if vector not in node.axes and not by_locals(node, vector, self.outer, self.locals):
            return cycles / self.nest.vectors
        step = stride(node.index[0], around[-1]) if node.data not in self.locals else 0
        if self.nest.rows > 1 and step is not None and evaluate(step, self.sizes) * node.dtype.itemsize >= _FAR_ROWS:
            cycles += _FAR_ROWS_SLOWDOWN * self.nest.rows * _ACCESS - _ACCESS
        return cycles / (self.nest.rows if self.nest.row not in {axis.name for axis in node.axes} else 1)

    def cycles(self) -> float:
        """Only the vectors at the two ends of a row pay for the edges."""
        vector = self.vector_among(self.loops)
        masked = self.cycles_of(self.stage)
        if vector is None or not any(vector in load.guard.axes for load in self.stage.loads):
            return masked
        inner = self.cycles_of(interior(self.stage, edges_of(self.stage, vector)))
        return inner + (masked - inner) * min(1.0, 2 / max(self.trips([vector]), 1))

    def cycles_of(self, stage: Stage) -> float:
        fused = {
            node.args[0] for node in stage.reductions if node.data[0] == "add" and node.args[0].op in ("mul", *DOTS)
        }
        vector = self.vector_among(self.loops)
        arithmetic = 0.0
        memory = self.trips(self.loops) * sum(self.access(s.buffer, s.index, vector) for s in stage.stores)
        for node, around in stage.scopes:
            trips = self.trips(self.loops + around)
            if node.op == "load":
                cycles = self.load(node, around) * trips
                # Outside a reduction, a slow access has nothing to hide behind.
                memory, arithmetic = (memory + cycles, arithmetic) if around else (memory, arithmetic + cycles)
            elif node.op == "reduce":
                steps = self.trips(self.loops + around + node.data[1])
                arithmetic += steps * max(0.5, _ADD_LATENCY / (self.nest.rows * self.nest.vectors))
                arithmetic += trips * (_ACROSS_LANES if self.vector_among(node.data[1]) else _ACCESS)
            elif node.op in PRIMITIVES and node not in fused:
                cycles = PRIMITIVES[node.op].cycles
                if node.op in QUICK_IN_FLOAT32 and node.dtype != FLOAT32:
                    cycles = LIBRARY_CALL_CYCLES
                arithmetic += trips * cycles
        return max(arithmetic, memory) + 0.1 * min(arithmetic, memory)
