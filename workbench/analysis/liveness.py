"""When each computed value is needed."""

from collections.abc import Mapping
from functools import lru_cache

from workbench.ir import Graph, Kernel, Node


def lifetimes(graph: Graph) -> dict[str, range]:
    """The steps during which each node's output must be in memory. Outputs of the graph last to the end."""
    born: dict[str, int] = {}
    last: dict[str, int] = {}
    for step, node in enumerate(graph.nodes.values()):
        born.update(dict.fromkeys(node.outputs, step))
        last.update(dict.fromkeys(node.inputs + node.outputs, step))
    last.update(dict.fromkeys(graph.outputs, len(graph.nodes) - 1))
    return {value: range(step, last[value] + 1) for value, step in born.items()}


@lru_cache(maxsize=1 << 10)
def overwriting_fault(kernel: Kernel, name: str) -> str | None:
    """Why the kernel's first output cannot share its memory with the input `name`, if it cannot."""
    old = next((buffer for buffer in kernel.inputs if buffer.name == name), None)
    if old is None or old.type != kernel.outputs[0].type:
        return "gives a result of another type than that operand"
    *earlier, last = kernel.stages
    result, *others = last.stores
    written = [store.buffer for stage in earlier for store in stage.stores]
    if others or result.buffer != kernel.outputs[0] or result.buffer in written or result.dense_axes is None:
        return "does not write its result alone, once and last"
    outer = [d for d, axis in enumerate(result.dense_axes) if axis in kernel.axes]
    for stage in kernel.stages:
        dimensions = range(old.rank) if stage is last else outer
        if any(load.index[d] is not result.index[d] for load in stage.loads if load.data == old for d in dimensions):
            return "reads elements of that operand which it would have overwritten"
    return None


def _overwritable(graph: Graph, node: Node) -> str | None:
    name = node.kernel.schedule.in_place if node.kernel.schedule else None
    if name is None or overwriting_fault(node.kernel, name):
        return None
    old, new = node.inputs[[buffer.name for buffer in node.kernel.inputs].index(name)], node.outputs[0]
    private = old not in graph.outputs and new not in graph.outputs and node.inputs.count(old) == 1
    return old if private and graph.values[old] == graph.values[new] else None


def overwrites(graph: Graph, needed: Mapping[str, range]) -> dict[str, str]:
    """For each result that is written in place, the value that it overwrites. `needed` comes from `lifetimes`.

    A kernel that may work in place does so only if that is still safe in this version of the graph.
    """
    return {
        node.outputs[0]: old
        for step, node in enumerate(graph.nodes.values())
        if (old := _overwritable(graph, node)) and old in needed and needed[old][-1] == step
    }
