"""The readable text form of scalars, kernels and graphs."""

from collections import Counter
from collections.abc import Iterable, Mapping

from workbench.ir.graph import Graph, Node
from workbench.ir.integers import Atom, Axis
from workbench.ir.kernel import Kernel, Stage
from workbench.ir.primitives import PRIMITIVES
from workbench.ir.scalar import TRUE, Scalar, walk
from workbench.ir.schedule import Nest, Schedule
from workbench.ir.types import ROW_MAJOR, short_name

_REDUCTIONS = {"add": "sum", "mul": "prod", "min": "min", "max": "max"}


def _ranges(axes: Iterable[Axis]) -> str:
    return ", ".join(f"{axis.name} < {axis.extent}" for axis in axes)


def _node_text(node: Scalar, texts: Mapping[Scalar, str]) -> str:
    args = [texts[arg] for arg in node.args]
    if node.op == "const":
        return str(node.constant)
    if node.op == "index":
        return str(node.data)
    if node.op == "load":
        place = f"{node.data.name}[{', '.join(args[1:])}]" if node.index else node.data.name
        return place if node.guard is TRUE else f"({place} if {args[0]} else 0)"
    if node.op == "checked":
        return f"checked({args[1]}, {node.data})"
    if node.op == "reduce":
        return f"{_REDUCTIONS[node.data[0]]}({args[0]} for {_ranges(node.data[1])})"
    if node.op == "carried":
        return f"state{node.data}"
    if node.op == "item":
        return f"{args[0]}[{node.data}]"
    if node.op == "loop":
        stop, *values = args
        first, following = (
            ", ".join(f"state{place} = {text}" for place, text in enumerate(half))
            for half in (values[: len(values) // 2], values[len(values) // 2 :])
        )
        return f"iterate({first}; until {stop}; {following} for {_ranges([node.data])})"
    if node.op in ("cast", "bitcast"):
        return f"{'as_' if node.op == 'bitcast' else ''}{short_name(node.dtype)}({args[0]})"
    if infix := PRIMITIVES[node.op].infix:
        left, right = (f"({texts[arg]})" if _is_compound(arg, texts[arg]) else texts[arg] for arg in node.args)
        return f"{left} {infix} {right}"
    return f"{node.op}({', '.join(args)})"


def _is_compound(node: Scalar, text: str) -> bool:
    if node.op == "index":
        return not isinstance(node.data, Atom)
    return " " in text and node.op in PRIMITIVES and bool(PRIMITIVES[node.op].infix)


def _body_text(roots: list[Scalar]) -> tuple[dict[Scalar, str], list[str]]:
    """The text of every node, and definitions for those that are used twice and would make it grow exponentially."""
    body = walk(roots)
    uses = Counter(roots) + Counter(arg for node in body for arg in node.args)
    texts: dict[Scalar, str] = {}
    shared: list[str] = []
    for node in body:
        texts[node] = _node_text(node, texts)
        if uses[node] > 1 and node.args and node.op not in ("load", "carried"):
            shared.append(f"t{len(shared)} = {texts[node]}")
            texts[node] = f"t{len(shared) - 1}"
    return texts, shared


def scalar_text(root: Scalar) -> str:
    texts, shared = _body_text([root])
    return texts[root] + (f" where {'; '.join(shared)}" if shared else "")


def stage_lines(stage: Stage) -> list[str]:
    texts, lines = _body_text([root for store in stage.stores for root in store.roots])
    for store in stage.stores:
        place = store.buffer.name + (f"[{', '.join(texts[each] for each in store.index)}]" if store.index else "")
        value = texts[store.value]
        if store.combine:
            before = f"along {store.running.name}" if store.running else place
            value = f"{'running_' if store.running else ''}{_REDUCTIONS[store.combine]}({value}, {before})"
        lines.append(f"{place} = {value}")
    return [f"for {_ranges(stage.axes)}:", *_indent(lines)] if stage.axes else lines


def _indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _nest_text(nest: Nest) -> str:
    parts = [f"vectors along {nest.vector}" if nest.vector else "scalar"]
    if nest.rows * nest.vectors > 1:
        parts.append(f"{nest.rows} x {nest.vectors} accumulators" + (f", rows along {nest.row}" if nest.row else ""))
    elif nest.row:
        parts.append(f"rows along {nest.row}")
    parts += [f"{name} unrolled by {times}" for name, times in nest.unroll]
    return ", ".join(parts + ([f"order {' > '.join(nest.order)}"] if len(nest.order) > 1 else []))


def schedule_lines(schedule: Schedule) -> list[str]:
    loops = ", ".join(
        loop.name + (f" in tiles of {loop.tile}" if loop.tile > 1 else "") + ("" if loop.parallel else " (serial)")
        for loop in schedule.loops
    )
    head = f"{'threads' if schedule.threaded else 'one thread'} over {loops}" if loops else "one task"
    head += f"; bands of {schedule.band} tiles" if schedule.band > 1 else ""
    head += "; stages in a wavefront" * schedule.wavefront + "; reads ahead" * schedule.read_ahead
    head += f"; in place over {schedule.in_place}" if schedule.in_place else ""
    lines = [
        f"schedule: {head}" + (f"; prefetch {schedule.prefetch}" if schedule.prefetch else ""),
        *_indent(f"stage {number}: {_nest_text(nest)}" for number, nest in enumerate(schedule.nests)),
    ]
    if other := schedule.alternative:
        lines += [
            f"for over {other.points} points of {', '.join(other.axes)}:",
            *_indent(schedule_lines(other.schedule)),
        ]
    return lines


def kernel_text(kernel: Kernel) -> str:
    lines = [f"local {buffer.name}: {buffer.type}" for buffer in kernel.locals]
    lines += [line for stage in kernel.stages for line in stage_lines(stage)]
    if kernel.axes:
        lines = [f"parallel {_ranges(kernel.axes)}:", *_indent(lines)]
    lines += [f"mapping: {kernel.mapping.summary}"] if kernel.mapping else []
    return "\n".join(lines + (schedule_lines(kernel.schedule) if kernel.schedule else []))


def _declaration(graph: Graph, name: str) -> str:
    value = graph.values[name]
    return f"{name}: {value.type}" + ("" if value.layout == ROW_MAJOR else f" {value.layout}")


def node_text(graph: Graph, node: Node) -> str:
    arguments = [*node.inputs, *node.op.attribute_texts()]
    results = ", ".join(_declaration(graph, value) for value in node.outputs)
    head = f"{results} = {node.label}({', '.join(arguments)})  # {node.name}"
    lines = kernel_text(node.kernel).splitlines() if isinstance(node.op, Kernel) else []
    if sharing := node.op.sharing_text():
        lines = [f"{sharing}:", *_indent(kernel_text(node.kernel).splitlines())]
    for name, body in node.subgraphs.items():
        lines += [f"{name}:", *_indent(graph_text(body).splitlines())]
    return "\n".join([head, *_indent(lines)])


def graph_text(graph: Graph) -> str:
    lines = [
        f"{'parameter' if name in graph.defaults else 'input'} {_declaration(graph, name)}" for name in graph.inputs
    ]
    lines += [f"constant {_declaration(graph, name)}" for name in graph.constants]
    lines += [f"require {each.left} {each.relation} {each.right}" for each in graph.requirements]
    lines += [node_text(graph, node) for node in graph.nodes.values()]
    return "\n".join([*lines, f"return {', '.join(graph.outputs)}"])
