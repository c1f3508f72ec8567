"""Schedules and mappings that somebody chose, as opposed to the planner's own."""

from dataclasses import replace

from workbench.analysis.gpu.planner import mapping_for
from workbench.analysis.machine import Gpu, Setting
from workbench.analysis.planner import schedule_for
from workbench.ir import Graph, Node

DROPS = "; drops the schedule that was set for "
_MOST_NAMED = 3


def _is_chosen(graph: Graph, node: Node, setting: Setting) -> bool:
    kernel, layouts = node.kernel, graph.layouts(node)
    plain = replace(kernel, schedule=None, mapping=None)
    if isinstance(setting.machine, Gpu):
        return bool(kernel.mapping) and kernel.mapping != mapping_for(plain, layouts, setting)
    own = kernel.schedule and replace(kernel.schedule, in_place=None)
    return own is not None and own != schedule_for(plain, layouts, setting)


def _is_scheduled(node: Node | None) -> bool:
    return node is not None and bool(node.kernel.schedule or node.kernel.mapping)


def dropped_choices(before: Graph, after: Graph, setting: Setting) -> str:
    """A remark for the title of a step whose new kernels have lost the schedules of the old; or else nothing."""
    scheduled = filter(_is_scheduled, before.nodes.values())
    lost = (node for node in scheduled if not _is_scheduled(after.nodes.get(node.name)))
    names = [node.name for node in lost if _is_chosen(before, node, setting)]
    others = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return f"{DROPS}{', '.join(names[:_MOST_NAMED])}{others}" if names else ""
