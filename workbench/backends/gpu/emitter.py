"""A graph's kernels as CUDA, for one GPU. Nothing here needs that GPU."""

from collections.abc import Iterable
from functools import lru_cache

from workbench.analysis.gpu.patterns import FusedAttention, tiled_form
from workbench.analysis.gpu.planner import gpu_of, mapping_for
from workbench.analysis.machine import Gpu, Setting
from workbench.backends.code import heading, packaged_source
from workbench.backends.gpu.function import KernelCode, unit
from workbench.backends.gpu.phases import PhasedFunction
from workbench.backends.gpu.teams import TeamFunction
from workbench.backends.gpu.tiles import AttentionFunction, ProductFunction
from workbench.errors import CompileError
from workbench.ir import Graph, Kernel, Layout, Node, Teams, Tiles


@lru_cache(maxsize=1 << 10)
def emit(
    kernel: Kernel,
    layouts: tuple[Layout, ...],
    constants: tuple[bool, ...],
    mapping: Teams | Tiles,
    machine: Gpu,
    spilled: bool,
) -> KernelCode:
    if isinstance(mapping, Teams) and mapping.blocks > 1:
        return PhasedFunction(kernel, layouts, constants, mapping).function()
    if isinstance(mapping, Teams):
        return TeamFunction(kernel, layouts, constants, mapping, spilled=spilled).function()
    found = tiled_form(kernel, layouts)
    assert found is not None
    kind = AttentionFunction if isinstance(found, FusedAttention) else ProductFunction
    return kind(kernel, constants, found, mapping, machine).function()


def node_code(graph: Graph, node: Node, setting: Setting, *, spilled: bool = False) -> KernelCode:
    """If `spilled`, for sizes at which the locals do not fit shared memory."""
    layouts, constants = graph.layouts(node), tuple(value in graph.constants for value in node.inputs)
    setting = setting.knowing(graph.given)
    try:
        mapping = mapping_for(node.kernel, layouts, setting)
        return emit(node.kernel, layouts, constants, mapping, gpu_of(setting), spilled)
    except CompileError as error:
        raise CompileError(f"{node.name}: {error}") from None


def source(graphs: Iterable[Graph], setting: Setting) -> str:
    """One file that holds every kernel of these graphs."""
    users: dict[KernelCode, list[Node]] = {}
    for graph in graphs:
        for node in graph.nodes.values():
            if not node.kernel.is_opaque:
                users.setdefault(node_code(graph, node, setting), []).append(node)
    codes = {f"kernel_{number}": code for number, code in enumerate(users)}
    headings = {name: heading(users[code]) for name, code in codes.items()}
    return f"{packaged_source('gpu/hardware.cuh')}\n{unit(codes, headings=headings)}"
