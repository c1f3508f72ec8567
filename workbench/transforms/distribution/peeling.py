"""Taking out of a fused kernel the part that ranks do together: a reduction, or a read of a sharded table."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from workbench.errors import NotApplicable
from workbench.ir import Buffer, Kernel, Node, Scalar, TensorType
from workbench.ir.kernel import input_buffers, map_kernel
from workbench.ir.placement import Grid
from workbench.ir.scalar import TRUE, rewrite
from workbench.ir.types import is_integer
from workbench.ops.communication import Lookup
from workbench.transforms.draft import Draft


def _with_read_inputs(kernel: Kernel, inputs: Sequence[str]) -> tuple[Kernel, list[str]]:
    read = {load.data for stage in kernel.stages for load in stage.loads}
    kept = {buffer: value for buffer, value in zip(kernel.inputs, inputs, strict=True) if buffer in read}
    renamed = dict(zip(kept, input_buffers(kept), strict=True))
    stages = tuple(stage.rebind(renamed) for stage in kernel.stages)
    return Kernel(tuple(renamed.values()), kernel.outputs, kernel.axes, stages), list(kept.values())


def _read_instead(graph: Draft, node: Node, value: str, rule: Callable[[Scalar, Buffer], Scalar], label: str) -> Node:
    """Give the node one more input, which `rule` brings into its body."""
    kernel = node.kernel
    inputs = input_buffers([*kernel.inputs, graph.type(value)])
    stages = tuple(
        stage.map(lambda root: rewrite(root, lambda each: rule(each, inputs[-1]))) for stage in kernel.stages
    )
    changed = replace(kernel, inputs=inputs, stages=stages)
    return graph.replace(node, *_with_read_inputs(changed, [*node.inputs, value]), label=label)


def peel_reduction(graph: Draft, node: Node, reduction: Scalar) -> tuple[Node, Node]:
    """A node for the reduction alone, and one for what follows it. Terms must be combined before, say, a bias."""
    axes = [axis for axis in node.kernel.axes if axis in reduction.axes]
    alone = _with_read_inputs(map_kernel(node.kernel.inputs, axes, reduction), node.inputs)
    terms = graph.add(*alone, name=f"{node.name}/terms", label=f"terms of {node.label}", origins=node.origins)

    def rule(each: Scalar, combined: Buffer) -> Scalar:
        return combined[axes] if each is reduction else each

    return terms, _read_instead(graph, node, terms.outputs[0], rule, f"rest of {node.label}")


def row_indices(graph: Draft, node: Node, table: str) -> Scalar | None:
    """The read of indices by which the node picks rows of `table`, if that is all that it does with the table."""
    kernel = node.kernel
    if node.inputs.count(table) != 1 or not node.symbols.isdisjoint(graph.binders):
        return None
    buffer = kernel.inputs[node.inputs.index(table)]
    rows = {load.index[:1] for stage in kernel.stages for load in stage.loads if load.data == buffer}
    if len(rows) != 1 or not buffer.rank or (row := next(iter(rows))[0]).op != "checked" or row.guard is not TRUE:
        return None
    read = row.args[1].args[0] if row.args[1].op == "cast" else row.args[1]
    if read.op != "load" or read.data not in kernel.inputs or read.guard is not TRUE or not is_integer(read.dtype):
        return None
    # All indices will be looked up, so the node must read them all: another might be out of range.
    places = [position.integer for position in read.index]
    extents = [1 if place == 0 else getattr(place, "extent", None) for place in places]
    distinct = len(read.axes) == len(places) - places.count(0)
    return read if places and distinct and tuple(extents) == read.data.shape and row.data == buffer.shape[0] else None


def peel_lookup(graph: Draft, node: Node, table: str, grid: Grid, along: int) -> Node:
    """A node that fetches the rows which `node` reads of `table`."""
    if (read := row_indices(graph, node, table)) is None:
        raise NotApplicable(f"{node.name} does not just pick rows of {table!r}")
    whole = node.kernel.inputs[node.inputs.index(table)]
    rows = TensorType(whole.dtype, read.data.shape + whole.shape[1:])
    assert isinstance(whole.shape[0], int)
    lookup = graph.add(
        Lookup(grid, along, whole.shape[0], results=(rows,)),
        [table, node.inputs[node.kernel.inputs.index(read.data)]],
        name=f"{node.name}/lookup",
        origins=node.origins,
    )

    def rule(each: Scalar, fetched: Buffer) -> Scalar:
        is_row = each.op == "load" and each.data == whole
        return fetched.load([*read.index, *each.index[1:]], each.guard) if is_row else each

    _read_instead(graph, node, lookup.outputs[0], rule, node.label)
    return lookup
