"""Running equal products on the same operand as one kernel."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from workbench.analysis.products import products
from workbench.errors import NotApplicable
from workbench.ir import ROW_MAJOR, Axis, Buffer, Kernel, Node
from workbench.ir.kernel import unused_names
from workbench.ops import Tensor, concat
from workbench.transforms.base import Draft, Keeps, OfSiblings
from workbench.transforms.cleanup import folded
from workbench.transforms.surgery import moved


@dataclass(frozen=True)
class StackProducts(OfSiblings):
    """Run products that differ only in their weights, as for Q, K and V, as one kernel with one more axis.

    Unlike `MergeProducts`, it takes products that have been fused with their epilogues.
    """

    keeps = Keeps.ROUNDING
    suggested = False

    @classmethod
    def siblings(cls, graph: Draft, node: Node) -> Iterable[Node]:
        shared = [value for value in node.inputs if value not in graph.constants]
        return graph.readers(shared[0]) if shared and products(node.kernel) else []

    def differing(self, graph: Draft) -> list[int]:
        operands = zip(*(graph[name].inputs for name in self.nodes), strict=True)
        return [place for place, values in enumerate(operands) if len(set(values)) > 1]

    def check(self, graph: Draft) -> None:
        if len(set(self.nodes)) < max(len(self.nodes), 2):
            raise NotApplicable("stacking takes two or more different products")
        first, *others = nodes = [graph.computed(name) for name in self.nodes]
        if not first.kernel.is_map or not products(first.kernel) or len(first.outputs) > 1:
            raise NotApplicable(f"{first.name} is not a product with one result")
        if any(node.kernel != first.kernel or graph.layouts(node) != graph.layouts(first) for node in others):
            raise NotApplicable(f"{', '.join(self.nodes)} do not all do the same")
        if not (places := self.differing(graph)):
            raise NotApplicable(f"{', '.join(self.nodes)} are duplicates; try MergeDuplicates")
        for node in nodes:
            if graph.is_exposed(node.outputs[0]):
                raise NotApplicable(f"the result of {node.name} leaves the compiled kernels, and would need a copy")
            for value in (node.inputs[place] for place in places):
                if value not in graph.constants or graph.values[value].layout != ROW_MAJOR:
                    raise NotApplicable(f"{node.name} has {value!r} to itself, which is not a row-major constant")
                if graph.type(value).rank > 1 and graph.sole_reader(value) is None:
                    raise NotApplicable(f"other nodes share the weights of {node.name}, which stacking would duplicate")

    def rewrite(self, graph: Draft) -> None:
        nodes, places = [graph[name] for name in self.nodes], self.differing(graph)
        old, operands = nodes[0].kernel, list(nodes[0].inputs)
        part = Axis(next(unused_names("part", {axis.name for axis in old.all_axes})), len(nodes))
        stages, grown = list(old.stages), dict[Buffer, Buffer]()
        for buffer in (*(old.inputs[place] for place in places), *old.outputs):
            grown[buffer] = replace(buffer, shape=(len(nodes), *buffer.shape))
            stages = moved(stages, buffer, grown[buffer], [part], range(buffer.rank))
        for place in places:
            with graph.standing_for(nodes, f"{nodes[0].name}/stacked"):
                parts = [folded(graph, graph.tensor(node.inputs[place]).unsqueeze([0])) for node in nodes]
                operands[place] = folded(graph, concat(parts, 0)).name
        inputs, outputs = (tuple(grown.get(each, each) for each in buffers) for buffers in (old.inputs, old.outputs))
        with graph.standing_for(nodes, f"{nodes[0].name}/stacked"):
            kernel = Kernel(inputs, outputs, (part, *old.axes), tuple(stages))
            whole = Tensor(graph, graph.add(kernel, operands, label=f"stacked {nodes[0].label}").outputs[0])
        for number, node in enumerate(nodes):
            with graph.standing_for([node], f"{node.name}/part"):
                graph.supersede(node, whole.slice({0: (number, number + 1, 1)}).reshape(old.outputs[0].shape))
