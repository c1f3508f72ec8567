"""Figures of a distributed program: who holds what, who sends what, and when."""

import math
from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import numpy as np

from workbench.analysis.network.collectives import CollectiveSchedule
from workbench.analysis.network.records import Holdings, Report, Scaling, Timeline, Traffic
from workbench.units import counted, format_bytes, format_seconds
from workbench.widgets.axes import (
    BLUE,
    GREY,
    ORANGE,
    Figure,
    axis,
    bars,
    figure_of,
    linear_axis,
    log_axis,
    names_axis,
    plot_text,
)

_COLOURS = {"compute": BLUE, "communication": ORANGE, "waiting": GREY}
_VERMILION = "#d55e00"  # green would pass for blue with tritanopia
_FILLS = ("43, 140, 203", "230, 159, 0", "0, 158, 115", "204, 121, 167", "213, 94, 0", "86, 180, 233")
# Beyond these a picture says no more, and only makes a notebook heavy.
_MOST_CELLS, _MOST_ROWS, _MOST_ARROWS, _MOST_LABELS = 64, 16, 10_000, 64


@singledispatch
def distributed_figure(subject: object) -> Figure:
    raise TypeError(f"{type(subject).__name__} has no figure")


def _title(text: str) -> dict[str, Any]:
    return {"text": plot_text(text), "x": 0, "xref": "paper", "font": {"size": 13}}


def _spread(count: int, most: int) -> list[int]:
    """All of `range(count)`, or `most` of it from first to last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def _rank_axis(title: str, count: int, **settings: Any) -> dict[str, Any]:
    return axis(title, dtick=2 ** max(0, math.ceil(math.log2(count / 16))), showgrid=False, **settings)


@distributed_figure.register
def _holdings(held: Holdings) -> Figure:
    """The two dimensions that are cut, or else the last ones. Halos show as overlaps."""
    cut = sorted(each.dimension for each in held.placement.cuts.values())
    down, across = [*sorted([*cut, *(d for d in reversed(range(held.type.rank)) if d not in cut)][:2]), None, None][:2]
    sharers: dict[tuple[int, ...], list[int]] = {}
    for rank in np.flatnonzero(held.placement.holders).tolist():
        if (held.stops[rank] > held.starts[rank]).all():
            spans = [(0, 1) if d is None else (held.starts[rank, d], held.stops[rank, d]) for d in (down, across)]
            sharers.setdefault(tuple(int(edge) for span in spans for edge in span), []).append(rank)
    shapes = [
        {"type": "rect", "y0": top, "y1": bottom, "x0": left, "x1": right, "layer": "below"}
        | {"fillcolor": f"rgba({_FILLS[place % len(_FILLS)]}, 0.35)", "line": {"width": 1, "color": GREY}}
        for place, (top, bottom, left, right) in enumerate(sharers)
    ]
    names = [", ".join(map(str, ranks[:6])) + "…" * (len(ranks) > 6) for ranks in sharers.values()]
    labels = {
        "type": "scatter",
        "mode": "text" if len(sharers) <= _MOST_LABELS else "markers",
        "x": [(left + right) / 2 for *_, left, right in sharers],
        "y": [(top + bottom) / 2 for top, bottom, *_ in sharers],
        "text": [f"rank{'s' * (len(ranks) > 1)} {name}" for name, ranks in zip(names, sharers.values(), strict=True)],
        "hovertext": [f"{name}: {held.part(ranks[0])}" for name, ranks in zip(names, sharers.values(), strict=True)],
    }
    x, y = (axis(f"dimension {d}", showgrid=False, visible=d is not None) for d in (across, down))
    title = _title(f"{held.value}: {held.placement}")
    return figure_of(
        [labels], x, y | {"autorange": "reversed"}, shapes=shapes, title=title, showlegend=False, height=360
    )


@distributed_figure.register
def _traffic(traffic: Traffic) -> Figure:
    ranks = len(traffic.matrix)
    firsts = list(range(0, ranks, together := -(-ranks // _MOST_CELLS)))
    cells = np.add.reduceat(np.add.reduceat(traffic.matrix, firsts, axis=0), firsts, axis=1)
    names = [f"{first}-{min(first + together, ranks) - 1}" if together > 1 else str(first) for first in firsts]
    ticks = np.linspace(0, max(cells.max(), 4), 5).tolist()
    heatmap = {
        "type": "heatmap",
        "x": firsts,
        "y": firsts,
        "z": cells.tolist(),
        "hovertext": [
            [f"{source} to {to}: {format_bytes(sent)}" for to, sent in zip(names, row, strict=True)]
            for source, row in zip(names, cells.tolist(), strict=True)
        ],
        "colorscale": [[0, f"rgba({_FILLS[0]}, 0.06)"], [1, f"rgba({_FILLS[0]}, 1)"]],
        "colorbar": {"tickvals": ticks, "ticktext": list(map(format_bytes, ticks)), "thickness": 12, "outlinewidth": 0},
        "zmin": 0,
        "zmax": ticks[-1],
        "xgap": 1,
        "ygap": 1,
    }
    x = _rank_axis("to rank", ranks, constrain="domain")
    y = _rank_axis("from rank", ranks, autorange="reversed", scaleanchor="x", constrain="domain")
    return figure_of([heatmap], x, y, title=_title(repr(traffic)), showlegend=False, height=400)


@distributed_figure.register
def _timeline(timeline: Timeline) -> Figure:
    ranks = _spread(len(timeline.starts), _MOST_ROWS)
    spans = {
        "compute": (timeline.ready, timeline.ends, ~timeline.communicates),
        "communication": (timeline.ready, timeline.ends, timeline.communicates),
        "waiting": (timeline.starts, timeline.ready, timeline.communicates),
    }
    traces = []
    for kind, (starts, ends, counts) in spans.items():
        rows, nodes = np.nonzero(counts & (ends > starts)[ranks])
        begins, lengths = (each[ranks][rows, nodes].round(8).tolist() for each in (starts, ends - starts))
        notes = [
            f"{plot_text(timeline.nodes[n])}<br>{kind}, {format_seconds(s)}"
            for n, s in zip(nodes, lengths, strict=True)
        ]
        marker = {"color": _COLOURS[kind], "line": {"width": 0}}
        traces.append(bars(kind, lengths, _COLOURS[kind], marker=marker, y=rows.tolist(), base=begins, hovertext=notes))
    y = names_axis([f"rank {rank}" for rank in ranks])
    x = linear_axis("time", timeline.seconds, format_seconds)
    return figure_of(traces, x, y, barmode="overlay", height=130 + 26 * len(ranks))


@distributed_figure.register
def _report(report: Report) -> Figure:
    figure = _timeline(report.timeline)
    summary = f"{'measured' if report.measured else 'predicted'} {format_seconds(report.seconds)}; {report.traffic}"
    figure["layout"]["xaxis"]["title"]["text"] = summary
    return figure


@distributed_figure.register
def _scaling(scaling: Scaling) -> Figure:
    ranks, reports = sorted(scaling.reports), scaling.reports

    def curve(name: str, seconds: Sequence[float], colour: str, dash: str = "solid") -> dict[str, Any]:
        notes = [f"{scaling.titles[n]}<br>{name}: {format_seconds(s)}" for n, s in zip(ranks, seconds, strict=True)]
        line = {"type": "scatter", "mode": "lines+markers", "name": name, "line": {"color": colour, "dash": dash}}
        return line | {"x": ranks, "y": [each or None for each in seconds], "hovertext": notes}

    traces = [curve("predicted", [reports[n].seconds for n in ranks], _VERMILION)]
    traces.append(curve("ideal", [reports[ranks[0]].seconds * ranks[0] / n for n in ranks], GREY, "dash"))
    for kind in ("compute", "communication"):
        traces.append(curve(kind, [float(reports[n].timeline.spent[kind].max()) for n in ranks], _COLOURS[kind], "dot"))
    y = log_axis("time", [each for trace in traces for each in trace["y"] if each], format_seconds)
    return figure_of(traces, axis("ranks", type="log", tickvals=ranks), y, height=380)


def _positions(schedule: CollectiveSchedule) -> np.ndarray:
    """Of each rank: around a ring, along a line, or at its node of the grid."""
    width, _, concentration = schedule.shape
    ranks = np.arange(schedule.ranks)
    if not schedule.algorithm.shape and schedule.algorithm.kind in ("native", "ring", "two-way ring"):
        return -1j * np.exp(2j * np.pi * ranks / schedule.ranks) * schedule.ranks / 6
    node, seat = np.divmod(ranks, concentration)
    return node % width + 1j * (node // width) + 0.7 * (1 + 1j) * seat / concentration


def _arrows(schedule: CollectiveSchedule, number: int, positions: np.ndarray) -> dict[str, Any]:
    """Each bends to its right, the further the longer it is, so that none hides another."""
    step = schedule.steps[number]
    start, end = positions[step.sources], positions[step.destinations]
    span = end - start
    margin = span / abs(span) * np.minimum(0.1, abs(span) / 4)
    points = np.stack([start + margin, (start + end) / 2 + span * 0.09j, end - margin], axis=1).round(3).tolist()
    solid = {"opacity": 1, "line": {"width": 0}}
    verb = "combine" if step.combine else "copy"
    notes = zip(step.sources.tolist(), step.destinations.tolist(), step.sizes.tolist(), strict=True)
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "name": verb,
        "x": [value for arrow in points for value in (*(point.real for point in arrow), None)],
        "y": [value for arrow in points for value in (*(point.imag for point in arrow), None)],
        "line": {"color": ORANGE if step.combine else BLUE, "width": 1.5, "shape": "spline"},
        "marker": {"symbol": "arrow", "angleref": "previous", "size": [0, 0, 11, 0] * len(points), **solid},
        "hovertext": [f"{a} to {b}: {verb} {format_bytes(size)}" for a, b, size in notes for _ in range(4)],
    }


@distributed_figure.register
def _schedule(schedule: CollectiveSchedule) -> Figure:
    positions = _positions(schedule)
    widest = max((len(step.sizes) for step in schedule.steps), default=1)
    shown = _spread(len(schedule.steps), max(2, _MOST_ARROWS // max(widest, 1)))
    arrows = [_arrows(schedule, number, positions) | {"visible": number == 0} for number in shown]
    few = schedule.ranks <= _MOST_LABELS
    ranks: Figure = {
        "type": "scatter",
        "mode": "markers+text" if few else "markers",
        "text": list(range(schedule.ranks)),
    }
    ranks |= {"x": positions.real.round(3).tolist(), "y": positions.imag.round(3).tolist()}
    ranks["marker"] = {"size": 20 if few else 4, "color": "rgba(138, 145, 156, 0.35)"}

    def stop(number: int) -> dict[str, Any]:
        step = schedule.steps[number]
        stage = " \N{DOUBLE VERTICAL LINE} ".join(name for name, _ in schedule.stages[step.stage])
        messages = counted(len(step.sizes), "message")
        label = f"{number + 1}: {'combine' if step.combine else 'copy'} ({stage}), {messages}"
        return {"label": label, "method": "restyle", "args": [{"visible": [True, *(each == number for each in shown)]}]}

    slider = {"steps": list(map(stop, shown)), "font": {"color": "rgba(0, 0, 0, 0)", "size": 1}, "pad": {"b": 10}}
    slider["currentvalue"] = {"prefix": "step ", "font": {"color": GREY, "size": 13}}
    low, high = (complex(pick(positions.real), pick(positions.imag)) for pick in (np.min, np.max))
    room = 0.3 + 0.1 * abs(high - low)
    x = {"visible": False, "range": [low.real - room, high.real + room]}
    y = {"visible": False, "range": [high.imag + room, low.imag - room], "scaleanchor": "x"}
    title = _title(repr(schedule).strip("<>"))
    return figure_of([ranks, *arrows], x, y, sliders=[slider], title=title, showlegend=False, height=480)
