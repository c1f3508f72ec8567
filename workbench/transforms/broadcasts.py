"""Not storing what is only a repetition."""

from dataclasses import dataclass

from workbench.errors import NotApplicable
from workbench.ir import Axis, Node
from workbench.ir.integers import is_nonnegative
from workbench.ir.kernel import map_kernel
from workbench.ir.scalar import walk
from workbench.ops import Expand
from workbench.transforms.base import AtNode, Draft


def _repeating_axes(node: Node) -> list[Axis]:
    value = node.kernel.stages[0].stores[0].value
    # With nothing to repeat over, the original computes nothing, so it must not start to check indices.
    may_fail = any(part.op == "checked" for part in walk([value]))
    return [a for a in node.kernel.axes if a not in value.axes and (not may_fail or is_nonnegative(a.extent - 1))]


@dataclass(frozen=True)
class ShrinkBroadcast(AtNode):
    """Compute a result that is the same along an axis only once, and let its readers broadcast it."""

    def check(self, graph: Draft) -> None:
        node = graph[self.node]
        if not node.kernel.is_map or len(node.outputs) > 1 or node.kernel.is_view:
            raise NotApplicable(f"{node.name} is not a map that computes one result")
        if not _repeating_axes(node):
            raise NotApplicable(f"{node.name} differs along every one of its axes")

    def rewrite(self, graph: Draft) -> None:
        node = graph[self.node]
        (result,), repeating = node.kernel.stages[0].stores, _repeating_axes(node)
        index = [0 if axis is None or axis in repeating else axis for axis in result.dense_axes or ()]
        graph.remove(node)
        kernel = map_kernel(node.kernel.inputs, index, result.value)
        small = graph.add(kernel, node.inputs, name=node.name, label=node.label, origins=node.origins)
        graph.add(
            Expand(result.buffer.shape), small.outputs, node.outputs, name=f"{node.name}/expand", origins=node.origins
        )
