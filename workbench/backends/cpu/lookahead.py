"""Fetching what the next task touches while this one computes, so that memory never idles between its stages."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from workbench.analysis.edges import edges_of, interior
from workbench.backends.cpu.vectors import VectorPrinter
from workbench.ir import Axis, Buffer, Int, Stage
from workbench.ir.integers import axes_of, evaluate, product, substitute

_GAPS = 1.25  # a run that is longer than so many times its points is not worth fetching whole


def roughly(value: Int) -> int:
    """For a ratio that bears on speed alone."""
    return evaluate(value, defaultdict(lambda: 1 << 10))


def _runs(stage: Stage, following: Mapping[Axis, Int], own: set[Axis]) -> Iterator[tuple[Buffer, Int, int]]:
    """Where each dense access will start, and its length. What only a stencil's border reads is left out."""
    reads = (interior(stage, edges_of(stage, stage.axes[-1])) if stage.axes else stage).loads
    for load in [*reads, *(store.buffer.load(store.index) for store in stage.stores)]:
        position, inner = load.index[0].integer, load.axes & own.union(stage.bound_axes)
        if position is not None and not axes_of(position).isdisjoint(following):
            first, last = (substitute(position, {a: end * (a.extent - 1) for a in inner}) for end in (0, 1))
            length = last - first + 1
            if not axes_of(length) and 0 < roughly(length) <= _GAPS * _points(inner):
                yield load.data, substitute(first, following), roughly(length)


def _points(axes: Iterable[Axis]) -> int:
    return roughly(product(axis.extent for axis in axes))


def start_reading_ahead(
    out: VectorPrinter, stages: Iterable[tuple[Stage, Mapping[Axis, Int]]], operands: set[str], tile: set[Axis]
) -> None:
    """Each stage comes with where its outer axes will stand next. `tile` has the outer axes within a task."""
    runs: dict[Buffer, tuple[Int, int]] = {}
    points = 0
    for stage, following in stages:
        own = tile.union(stage.axes).difference(following)
        points += _points(own) * max(sum(_points(node.bound_axes) for node in stage.outermost_reductions), 1)
        for buffer, start, length in _runs(stage, following, own):
            lead = start - runs[buffer][0] if buffer in runs else 1
            if buffer.name in operands and isinstance(lead, int) and lead > 0 and length > out.lanes:
                runs[buffer] = start, length * buffer.dtype.itemsize
    for buffer, (start, length) in runs.items():
        pointer = out.code.name(f"{buffer.name}_ahead")
        out.code.line(f"const char *{pointer} = (const char *)({out.names[buffer]} + {out.integer(start)});")
        out.ahead[pointer] = length / max(points, 1)
