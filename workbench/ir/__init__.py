"""The intermediate representation: integer expressions, scalar bodies, kernels and graphs."""

from workbench.ir.builder import GraphBuilder
from workbench.ir.constants import Constant, Derived, Stored
from workbench.ir.graph import Graph, GraphView, Node, Origin, Value
from workbench.ir.integers import Axis, Int, Sizes, Symbol
from workbench.ir.kernel import Kernel, Operator, Requirement, Stage, Store
from workbench.ir.scalar import Buffer, Scalar
from workbench.ir.schedule import Alternative, Loop, Nest, Schedule, Teams, Tiles
from workbench.ir.types import ROW_MAJOR, DType, Layout, Shape, TensorType
from workbench.ir.verifier import verify

__all__ = [
    "ROW_MAJOR", "Alternative", "Axis", "Buffer", "Constant", "DType", "Derived", "Graph", "GraphBuilder", "GraphView",
    "Int", "Kernel", "Layout", "Loop", "Nest", "Node", "Operator", "Origin", "Requirement", "Scalar", "Schedule",
    "Shape", "Sizes", "Stage", "Store", "Stored", "Symbol", "Teams", "TensorType", "Tiles", "Value", "verify",
]  # fmt: skip
