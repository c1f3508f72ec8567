"""A node as text: its definition, its loop nest and its generated code, highlighted and compared."""

import difflib
from collections.abc import Sequence
from dataclasses import replace

from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from workbench.analysis.cost import Cost
from workbench.analysis.gpu.planner import mapping_for
from workbench.analysis.machine import Gpu
from workbench.analysis.planner import schedule_for
from workbench.backends.code import comment
from workbench.backends.cpu import emitter as cpu
from workbench.backends.gpu import emitter as gpu
from workbench.backends.gpu.function import NAME as GPU_NAME
from workbench.errors import CompileError
from workbench.ir import ROW_MAJOR, Graph, Layout, Node
from workbench.ir.integers import evaluate
from workbench.ir.text import kernel_text, node_text, schedule_lines
from workbench.units import counted, format_bytes

_DRIVEN = "The driver runs this node between native segments."


def definition(graph: Graph, node: Node) -> str:
    """The stages and their index expressions, or the graphs that a region holds."""
    if node.kernel.is_opaque:
        return node_text(graph, node)
    bare = replace(node.kernel, schedule=None, mapping=None)
    return "\n".join(filter(None, [node.op.sharing_text(), kernel_text(bare)]))


def layout_text(layout: Layout) -> str:
    return "row-major" if layout == ROW_MAJOR else repr(layout)


def is_for_gpu(cost: Cost) -> bool:
    return isinstance(cost.setting.machine, Gpu)


def _launch(cost: Cost, node: Node) -> str:
    """The mapping, and what it comes to at the typical sizes."""
    summary = mapping_for(node.kernel, cost.graph.layouts(node), cost.setting).summary
    try:
        code = gpu.node_code(cost.graph, node, cost.setting)
    except CompileError as error:
        return f"{summary}\n{error}"
    blocks, shared = (evaluate(each, cost.sizes) for each in (code.blocks, code.shared_bytes))
    return (
        f"{summary}\n{counted(blocks, 'block')} of {code.threads} threads, "
        f"for {cost.setting.machine.cores} multiprocessors\n{format_bytes(shared)} of shared memory a block"
    )


def loop_nest(cost: Cost, node: Node) -> str:
    """How the kernel runs on the machine of the estimates: its schedule, or its blocks and threads."""
    if node.kernel.is_opaque:
        return _DRIVEN
    if is_for_gpu(cost):
        return _launch(cost, node)
    return "\n".join(schedule_lines(schedule_for(node.kernel, cost.graph.layouts(node), cost.setting)))


def generated_code(cost: Cost, node: Node) -> str:
    """The C or CUDA function for the machine of the estimates. Nothing is compiled."""
    if node.kernel.is_opaque:
        return comment(_DRIVEN)
    layouts, setting = cost.graph.layouts(node), cost.setting
    try:
        if is_for_gpu(cost):
            return gpu.node_code(cost.graph, node, setting).text.replace(GPU_NAME, "kernel")
        code = cpu.emit(node.kernel, layouts, schedule_for(node.kernel, layouts, setting), setting.machine.vector_bytes)
    except CompileError as error:
        return comment(str(error))
    return code.text.replace(cpu.NAME, "kernel")


def highlighted(text: str, language: str) -> Markup:
    return Markup(highlight(text, get_lexer_by_name(language), HtmlFormatter(nowrap=True)).rstrip())


def code_diff(before: Cost, old: Sequence[Node], after: Cost, new: Sequence[Node]) -> str:
    """A unified diff of the functions of some nodes; empty if they are the same."""

    def lines(cost: Cost, nodes: Sequence[Node]) -> list[str]:
        functions = (f"{comment(f'{node.label}: {node.name}')}\n{generated_code(cost, node)}" for node in nodes)
        return "\n\n".join(functions).splitlines()

    return "\n".join(difflib.unified_diff(lines(before, old), lines(after, new), "before", "after", lineterm=""))
