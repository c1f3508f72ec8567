"""Folding batch normalisation into the weights before it."""

from dataclasses import dataclass

from workbench.errors import NotApplicable
from workbench.ir import Node
from workbench.ir.builder import merged_origins
from workbench.ops import BatchNorm, Conv, Einsum, Pointwise, Tensor, primitive
from workbench.ops.broadcasting import stretches_to
from workbench.ops.elementwise import placeholder
from workbench.transforms.base import AtNode, Draft, Keeps
from workbench.transforms.cleanup import fold


def _constant_step(graph: Draft, node: Node) -> tuple[str, str, str | float] | None:
    """`(op, running value, constant)` if the node adds a constant to a value, or multiplies it by a number."""
    variable = [value for value in node.inputs if value not in graph.constants]
    if not isinstance(node.op, Pointwise) or node.op.formula.op not in ("add", "mul") or len(variable) != 1:
        return None
    formula, dtype = node.op.formula, node.op.formula.dtype
    operands = {placeholder(position, dtype): value for position, value in enumerate(node.inputs)}
    others = [arg for arg in formula.args if operands.get(arg) != variable[0]]
    if len(others) != 1 or graph.type(variable[0]) != graph.type(node.outputs[0]):
        return None
    if others[0].op == "const":
        return formula.op, variable[0], float(others[0].constant)
    return (formula.op, variable[0], operands[others[0]]) if formula.op == "add" and others[0] in operands else None


@dataclass(frozen=True)
class FoldBatchNorm(AtNode):
    """Scale the weights of the convolution or product before a batch normalisation, and shift its bias."""

    keeps = Keeps.ROUNDING

    def chain(self, graph: Draft) -> list[Node]:
        """From the normalisation back to the product."""
        chain = [graph[self.node]]
        if not isinstance(chain[0].op, BatchNorm) or not all(value in graph.constants for value in chain[0].inputs[1:]):
            raise NotApplicable(f"{self.node} is not a batch normalisation with constant statistics")
        value = chain[0].inputs[0]
        while (node := graph.producer(value)) and graph.sole_reader(value):
            chain.append(node)
            if isinstance(node.op, Conv | Einsum):
                return chain
            if (step := _constant_step(graph, node)) is None:
                break
            value = step[1]
        raise NotApplicable(f"{self.node} is not the only reader of a convolution or a product")

    def check(self, graph: Draft) -> None:
        norm, *_, product = self.chain(graph)
        if len(product.inputs) < 2 or not all(value in graph.constants for value in product.inputs[1:]):
            raise NotApplicable(f"the weights of {product.name} are not constants")
        result = graph.type(product.outputs[0])
        channels = (result.shape[1], *[1] * (result.rank - 2)) if result.rank > 1 else ()
        per_channel = channels and all(stretches_to(graph.type(value).shape, channels) for value in norm.inputs[1:])
        if not per_channel or (isinstance(product.op, Einsum) and self.channel_dimension(graph, product) is None):
            raise NotApplicable(f"the statistics of {norm.name} do not run along the weights' output channels")

    @staticmethod
    def channel_dimension(graph: Draft, product: Node) -> int | None:
        if not isinstance(product.op, Einsum):
            return 0
        place = product.op.operands[1].find(product.op.result[1])
        fits = place >= 0 and graph.type(product.inputs[1]).shape[place] == graph.type(product.outputs[0]).shape[1]
        return place if fits else None

    def rewrite(self, graph: Draft) -> None:
        norm, *steps, product = chain = self.chain(graph)
        assert isinstance(norm.op, BatchNorm)
        existing = len(graph.nodes)
        graph.origins, graph.stem = merged_origins(reversed(chain)), f"{norm.name}/folded"
        gain, bias, mean, variance = (Tensor(graph, value) for value in norm.inputs[1:])
        scale = gain / primitive("sqrt", variance + norm.op.epsilon)
        shift = bias - mean * scale
        for op, _, constant in filter(None, (_constant_step(graph, step) for step in steps)):
            operand = Tensor(graph, constant) if isinstance(constant, str) else constant
            scale, shift = (scale * operand, shift) if op == "mul" else (scale, shift + scale * operand)

        x, weights, *rest = (Tensor(graph, value) for value in product.inputs)
        shape = graph.type(product.outputs[0]).shape
        channels = (shape[1], *[1] * (len(shape) - 2))
        place = self.channel_dimension(graph, product)
        weights = weights * scale.reshape(-1 if d == place else 1 for d in range(weights.rank))
        if isinstance(product.op, Conv):
            shift = shift + scale * rest.pop().reshape(channels) if rest else shift
            rest = [shift.expand(channels).reshape([-1])] if stretches_to(shift.shape, channels) else []
        for node in graph.added_since(existing):
            fold(graph, node)

        for node in chain:
            graph.remove(node)
        graph.stem = product.name
        result = x.apply(product.op, weights, *rest)
        if not isinstance(product.op, Conv) or not rest:
            graph.stem = norm.name
            result = result + shift
        graph.rename(result.name, norm.outputs[0])
        graph.origins, graph.stem = (), ""
