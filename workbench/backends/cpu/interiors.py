"""Rows with edges, as in a stencil: whole vectors with no masks in the middle, and single elements around them."""

from collections.abc import Sequence

from workbench.analysis.addressing import stride
from workbench.analysis.edges import Edge, edges_of, interior
from workbench.backends.cpu.vectors import VectorPrinter
from workbench.ir import Axis, Int, Stage
from workbench.ir.integers import ceil_div, is_nonnegative, maximum, minimum, split_linear

_LEAST_VECTORS = 2


def edges_to_peel(stage: Stage, axis: Axis, lanes: int) -> list[Edge]:
    """None unless a long row crosses one, and a vector can start anywhere in it, which a blocked layout forbids."""
    positions = [load.index[0] for load in stage.loads] + [store.index[0] for store in stage.stores]
    linear = all(position.integer is None or stride(position, axis) is not None for position in positions)
    edges = edges_of(stage, axis) if linear and not is_nonnegative(_LEAST_VECTORS * lanes - axis.extent) else []
    return edges if any(axis in edge.comparison.axes for edge in edges) else []


def _may_overwrite_what_it_reads(stage: Stage) -> bool:
    """An operand can share a result's memory only if all reads of it are where the result is written."""
    written = {store.index for store in stage.stores}
    return bool({load.data for load in stage.loads} - {load.data for load in stage.loads if load.index not in written})


def _run(edges: Sequence[Edge], axis: Axis, limit: Int) -> tuple[Int, Int, list[Int]]:
    """Where the interior starts and stops along the axis, and the margins that decide whether the row has one."""
    first: Int = 0
    stop, of_the_row = limit, []
    for edge in edges:
        slope, rest = split_linear(edge.margin, axis)
        assert isinstance(slope, int)
        if slope > 0:
            first = maximum(first, ceil_div(-rest, slope))
        elif slope < 0:
            stop = minimum(stop, rest // -slope + 1)
        else:
            of_the_row.append(rest)
    return first, stop, list(dict.fromkeys(of_the_row))


def emit_peeled(out: VectorPrinter, stage: Stage, edges: list[Edge], axis: Axis, limit: Int) -> None:
    """The last vector moves back to end with the interior, unless computing a point twice would change it."""
    inner, lanes = interior(stage, edges), out.lanes
    *ends, margins = _run(edges, axis, limit)
    first, stop = (
        out.declare(name, "i64", out.integer(end)) for name, end in zip(("first", "stop"), ends, strict=True)
    )
    tests = [f"{stop} - {first} >= {lanes}", *(f"{out.integer(margin)} >= 0" for margin in margins)]
    entry = out.declare("interior", "i64", f"{' && '.join(tests)} ? {first} : -1")
    overlaps = not _may_overwrite_what_it_reads(inner)
    with out.loop(axis, limit):
        point = out.names[axis]
        with out.block(f"if ({point} == {entry})"):
            with out.block(f"for (; {point} + {1 if overlaps else lanes} <= {stop}; {point} += {lanes})"):
                start = Axis(f"({axis.name} start)", axis.extent)
                out.define(start, f"index_min({point}, {stop} - {lanes})" if overlaps else point)
                for store in inner.substitute({axis: start + out.lane}).stores:
                    out.write(store)
            out.code.line(f"{point} = index_min({point}, {stop}) - 1;")
            out.code.line("continue;")
        for store in stage.stores:
            out.write(store)
