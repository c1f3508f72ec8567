"""The shape of a model's graph: the order of its nodes, what its subgraphs capture, and the limits on both."""

import graphlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx

from workbench.errors import ModelError
from workbench.frontends.onnx.names import origin_of

OLDEST_OPSET = 7
MOST_NODES = 500_000  # with subgraphs, and with each call of a function counted in full
MOST_NESTING = 24  # of subgraphs and function calls

type Functions = Mapping[tuple[str, str, str], onnx.FunctionProto]


def domain_of(entry: onnx.NodeProto | onnx.OperatorSetIdProto | onnx.FunctionProto) -> str:
    return "" if entry.domain == "ai.onnx" else entry.domain


def opsets_of(holder: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in holder.opset_import}


def functions_of(model: onnx.ModelProto) -> Functions:
    return {(domain_of(function), function.name, function.overload): function for function in model.functions}


def function_key(node: onnx.NodeProto) -> tuple[str, str, str]:
    return domain_of(node), node.op_type, node.overload


def subgraphs_of(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs_of(node):
            yield from all_nodes(graph.node)


def names_read(node: onnx.NodeProto) -> list[str]:
    """Its inputs, then the outer values that its subgraphs capture; each once."""
    names = [name for name in node.input if name]
    for graph in subgraphs_of(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(each.values.name for each in graph.sparse_initializer)
        own.update(name for inner in graph.node for name in inner.output)
        read = [*(name for inner in graph.node for name in names_read(inner)), *(each.name for each in graph.output)]
        names += [name for name in read if name not in own]
    return list(dict.fromkeys(names))


def in_running_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    producers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    sources = {place: [producers[n] for n in names_read(node) if n in producers] for place, node in enumerate(nodes)}
    if all(source < place for place, before in sources.items() for source in before):
        return list(nodes)
    try:
        return [nodes[place] for place in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        cycle = " -> ".join(origin_of(nodes[place]).name for place in error.args[1])
        raise ModelError(f"the model has a cycle: {cycle}") from None


def _changed_since(node: onnx.NodeProto, opset: int) -> bool:
    """Whether the node meant something else in this opset than in the oldest that has lowerings."""
    known = not domain_of(node) and onnx.defs.has(node.op_type, OLDEST_OPSET)
    return known and onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version > opset


def _names(graph: onnx.GraphProto) -> Iterator[str | bytes]:
    """Protobuf gives bytes for one that is not UTF-8."""
    for info in (*graph.input, *graph.output):
        yield from (info.name, *(dim.dim_param for dim in info.type.tensor_type.shape.dim))
    yield from (tensor.name for tensor in graph.initializer)
    for node in graph.node:
        yield from (node.name, node.op_type, node.domain, *node.output)


def check_model(model: onnx.ModelProto, name: str) -> None:
    """Refuse what is no model, or is past a limit, before any work is spent on it."""
    opsets, functions = opsets_of(model), functions_of(model)
    if not model.graph.output:
        raise ModelError(f"{name} has no outputs; it may be cut short, or not be an ONNX model")
    if not opsets:
        raise ModelError(f"{name} names no opset; it may be cut short")
    if garbled := next((each for each in _names(model.graph) if isinstance(each, bytes)), None):
        raise ModelError(f"{name} is damaged: the name {garbled!r} is not UTF-8")
    if (opset := opsets.get("", OLDEST_OPSET)) > onnx.defs.onnx_opset_version():
        raise ModelError(f"opset {opset} is newer than {onnx.defs.onnx_opset_version()}, the last that onnx knows")
    if opset < OLDEST_OPSET and any(_changed_since(node, opset) for node in all_nodes(model.graph.node)):
        raise ModelError(f"opset {opset} is older than {OLDEST_OPSET}; upgrade it with onnx.version_converter")
    counted: dict[tuple[tuple[str, str, str], int], int] = {}

    def count(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        if depth > MOST_NESTING:
            raise ModelError(
                f"{name} nests subgraphs and functions more than {MOST_NESTING} deep, or a function calls itself"
            )
        total = len(nodes)
        for node in nodes:
            if total > MOST_NODES:
                break
            total += sum(count(graph.node, depth + 1) for graph in subgraphs_of(node))
            if functions and (key := function_key(node)) in functions:
                if (key, depth) not in counted:
                    counted[key, depth] = count(functions[key].node, depth + 1)
                total += counted[key, depth]
        if total > MOST_NODES:
            raise ModelError(f"{name} has more than {MOST_NODES:,} nodes, with its subgraphs and function calls")
        return total

    count(model.graph.node, 0)
