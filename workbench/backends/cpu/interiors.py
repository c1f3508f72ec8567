"""Rows with edges, as in a stencil: whole vectors with no masks in the middle, and single elements around them."""

from collections.abc import Sequence
from dataclasses import replace

from workbench.analysis.addressing import stride
from workbench.analysis.edges import Edge, edges_of, interior
from workbench.backends.cpu.vectors import VectorPrinter
from workbench.ir import Axis, Int, Stage, Store
from workbench.ir.integers import ceil_div, is_nonnegative, maximum, minimum, split_linear
from workbench.ir.scalar import loads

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


def _vector_at(out: VectorPrinter, stage: Stage, axis: Axis, point: str) -> None:
    start = Axis(f"({axis.name} start)", axis.extent)
    out.define(start, point)
    for store in stage.substitute({axis: start + out.lane}).stores:
        out.write(store)


def _overlapping_vectors(out: VectorPrinter, stage: Stage, axis: Axis, first: str, stop: str) -> None:
    """A vector at each end, and between them vectors whose stores are aligned, which some cores do far faster."""
    lanes, result, point = out.lanes, stage.stores[0], out.names[axis]
    place = f"(u64)({out.names[result.buffer]} + {out.address(result.index[0])}) / {result.buffer.dtype.itemsize}"
    with out.block(f"for ({point} += {lanes} - {place} % {lanes}; {point} + {lanes} < {stop}; {point} += {lanes})"):
        _vector_at(out, stage, axis, point)
    end = Axis("(end)", 2)
    with out.loop(end, 2, hint="ROLLED "):
        _vector_at(out, stage, axis, f"{out.names[end]} ? {stop} - {lanes} : {first}")
    out.code.line(f"{point} = {stop};")


def _write_by_cases(out: VectorPrinter, store: Store) -> None:
    """A border is most often a copy, so a branch spares it the interior's whole formula."""
    if store.value.op != "select" or loads(store.value.args[0]):
        return out.write(store)
    condition, *values = store.value.args
    for opening, value in zip((f"if ({out.value(condition)})", "else"), values, strict=True):
        with out.block(opening):
            _write_by_cases(out, replace(store, value=value))
    return None


def emit_peeled(out: VectorPrinter, stage: Stage, edges: list[Edge], axis: Axis, limit: Int) -> None:
    """Vectors overlap at the ends of the interior, unless computing a point twice would change it."""
    inner, lanes = interior(stage, edges), out.lanes
    *ends, margins = _run(edges, axis, limit)
    first, stop = (
        out.declare(name, "i64", out.integer(end)) for name, end in zip(("first", "stop"), ends, strict=True)
    )
    tests = [f"{stop} - {first} >= {lanes}", *(f"{out.integer(margin)} >= 0" for margin in margins)]
    entry = out.declare("interior", "i64", f"{' && '.join(tests)} ? {first} : -1")
    with out.loop(axis, limit):
        point = out.names[axis]
        with out.block(f"if ({point} == {entry})"):
            if _may_overwrite_what_it_reads(inner):
                with out.block(f"for (; {point} + {lanes} <= {stop}; {point} += {lanes})"):
                    _vector_at(out, inner, axis, point)
            else:
                _overlapping_vectors(out, inner, axis, first, stop)
            out.code.line(f"{point}--;")
            out.code.line("continue;")
        for store in stage.stores:
            _write_by_cases(out, store)
