"""The plots of a profile."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from workbench.analysis.cost import Cost
from workbench.backends.profile import KernelTime, Profile
from workbench.units import format_bytes, format_flops, format_seconds
from workbench.widgets.axes import (
    BLUE,
    GREY,
    ORANGE,
    Figure,
    bars,
    figure_of,
    linear_axis,
    log_axis,
    names_axis,
    plot_text,
)
from workbench.widgets.markup import shortened

_LIMITS = {"compute": (BLUE, "circle"), "memory": (ORANGE, "diamond")}
_SLOWEST = 9


def _about(kernels: Sequence[KernelTime], *, measured: bool = True) -> dict[str, Any]:
    """What hovering over each kernel says, and the name that a click on it selects."""
    notes = [
        f"<b>{plot_text(each.label)}</b>{f', {each.calls} calls' if each.calls > 1 else ''}<br>"
        f"{plot_text(each.name)}<br>"
        f"{f'{format_seconds(each.seconds)} measured, ' * measured}"
        f"{format_seconds(each.predicted_seconds)} predicted<br>"
        f"{format_bytes(each.bytes)}, {format_flops(each.flops)}"
        for each in kernels
    ]
    return {"hovertext": notes, "customdata": [each.name for each in kernels]}


def _points(
    kernels: Sequence[KernelTime], at: Callable[[KernelTime], tuple[float, float]], *, measured: bool = True
) -> list[dict[str, Any]]:
    """The area of a point shows the kernel's share of the time."""
    slowest = max((each.seconds for each in kernels), default=0) or 1
    traces = []
    for limit, (colour, symbol) in _LIMITS.items():
        if chosen := [each for each in kernels if each.limit == limit]:
            x, y = zip(*map(at, chosen), strict=True)
            sizes = [8 + 14 * math.sqrt(each.seconds / slowest) for each in chosen]
            marker = {"color": colour, "symbol": symbol, "size": sizes, "opacity": 0.8, "line": {"width": 0}}
            about = _about(chosen, measured=measured)
            traces.append({"mode": "markers", "name": f"{limit}-bound", "x": x, "y": y, "marker": marker, **about})
    return traces


def _line(name: str, x: Sequence[float], y: Sequence[float], dash: str = "solid") -> dict[str, Any]:
    return {"mode": "lines", "name": name, "x": x, "y": y, "line": {"color": GREY, "dash": dash, "width": 1.5}}


def slowest_kernels(profile: Profile) -> Figure:
    kernels = profile.by_code[:_SLOWEST]
    labels = [shortened(each.label, 24) + (f" ({each.calls} calls)" if each.calls > 1 else "") for each in kernels]
    names = [f"{label}\n{shortened(each.name, 30)}" for label, each in zip(labels, kernels, strict=True)]
    measured, bounds = [each.seconds for each in kernels], [each.bound_seconds for each in kernels]
    traces = [bars("measured", measured, BLUE, **_about(kernels)), bars("bound", bounds, GREY, **_about(kernels))]
    return figure_of(traces, linear_axis("time", max(measured + bounds, default=0), format_seconds), names_axis(names))


def timeline(profile: Profile) -> Figure:
    """One row for each kind of kernel, the quickest kinds together in the last."""
    kernels = profile.kernels
    starts = dict(zip(kernels, itertools.accumulate((each.seconds for each in kernels), initial=0.0), strict=False))
    labels = list(dict.fromkeys(each.label for each in profile.by_code))
    rows = {label: min(row, _SLOWEST) for row, label in enumerate(labels)}
    traces = []
    for limit, (colour, _) in _LIMITS.items():
        if chosen := [each for each in kernels if each.limit == limit]:
            places = {"y": [rows[each.label] for each in chosen], "base": [starts[each] for each in chosen]}
            marker = {"color": colour, "line": {"color": colour, "width": 0.7}}  # keeps the briefest visible
            lengths = [each.seconds for each in chosen]
            traces.append(bars(f"{limit}-bound", lengths, colour, marker=marker, **places, **_about(chosen)))
    names = [shortened(label, 24) for label in labels[:_SLOWEST]] + ["all others"] * (len(labels) > _SLOWEST)
    x = linear_axis("time since the call began", sum(each.seconds for each in kernels), format_seconds)
    return figure_of(traces, x, names_axis(names), barmode="overlay")


def roofline(profile: Profile, *, measured: bool = True) -> Figure:
    """The roofs end at the fastest arithmetic that a kernel uses, such as the tensor cores'. Slower kinds are lines."""
    cost, machine = profile.cost, profile.cost.setting.machine
    kernels = [each for each in profile.by_code if each.flops and each.bytes and each.seconds]
    *lower, peak = sorted({machine.flops_per_second, *(machine.peak_for(cost.nodes[k.name].kernel) for k in kernels)})
    rates = {"memory roof": machine.memory_bytes_per_second, "cache roof": machine.cache_bytes_per_second}
    intensities = [each.flops / each.bytes for each in kernels] + [peak / rate * 3 for rate in rates.values()]
    low, high = min(intensities) / 10, max(intensities) * 10
    roofs = [
        _line(name, [low, peak / rate, high], [low * rate, peak, peak], dash)
        for (name, rate), dash in zip(rates.items(), ["solid", "dot"], strict=True)
    ]
    for speed in lower:
        name = "float32 multiply-adds" if speed == machine.flops_per_second else f"{format_flops(speed)}/s"
        roofs.append(_line(name, [speed / max(rates.values()), high], [speed, speed], "dash"))
    points = _points(kernels, lambda each: (each.flops / each.bytes, each.flops / each.seconds), measured=measured)
    speeds = [peak, *(each.flops / each.seconds for each in kernels)]
    x = log_axis("intensity (flop/B)", intensities, "{:g}".format)
    y = log_axis("speed" if measured else "predicted speed", speeds, lambda speed: f"{format_flops(speed)}/s")
    return figure_of(roofs + points, x, y)


def predicted_roofline(cost: Cost) -> Figure:
    """For a version that has not run, perhaps on a machine that is not here."""
    seconds = np.array([[each.seconds for each in cost.nodes.values()]])
    return roofline(Profile(cost, "", seconds, seconds.sum(axis=1)), measured=False)


def predicted_against_measured(profile: Profile) -> Figure:
    kernels = [each for each in profile.by_code if each.seconds and each.predicted_seconds]
    times = [seconds / each.calls for each in kernels for seconds in (each.seconds, each.predicted_seconds)] or [1e-6]
    ends = [min(times) / 2, max(times) * 2]
    points = _points(kernels, lambda each: (each.predicted_seconds / each.calls, each.seconds / each.calls))
    x, y = (log_axis(f"{kind} time of one call", times, format_seconds) for kind in ("predicted", "measured"))
    return figure_of([_line("as predicted", ends, ends, "dash"), *points], x, y)


def memory_over_time(cost: Cost, measured: Mapping[str, float]) -> Figure:
    """Along the measured time if there is one, and else along the predicted."""
    names = list(cost.nodes)
    starts = list(itertools.accumulate((measured.get(n, cost.nodes[n].seconds) for n in names), initial=0.0))
    live = [cost.live_bytes[name] - cost.weight_bytes for name in names]
    trace = {
        "mode": "lines",
        "name": f"inputs and activations, beside {format_bytes(cost.weight_bytes)} of weights",
        "x": starts,
        "y": live + live[-1:],
        "fill": "tozeroy",
        "line": {"shape": "hv", "color": BLUE, "width": 1.5},
        "hovertext": [f"{plot_text(name)}<br>{format_bytes(size)}" for name, size in zip(names, live, strict=True)],
        "customdata": names + names[-1:],
    }
    x = linear_axis(f"{'measured' if measured else 'predicted'} time", starts[-1], format_seconds)
    return figure_of([trace], x, linear_axis("memory in use", max(live, default=0), format_bytes), hovermode="x")


def comparison(profiles: Mapping[str, Profile]) -> Figure:
    """Whole calls, for each version and target that has been profiled."""
    measured, predicted = [each.seconds for each in profiles.values()], [p.cost.seconds for p in profiles.values()]
    traces = [
        bars(name, times, colour, text=list(map(format_seconds, times)), textposition="outside", cliponaxis=False)
        for name, times, colour in [("measured", measured, BLUE), ("predicted", predicted, GREY)]
    ]
    x = linear_axis("time of a call", longest := max(measured + predicted), format_seconds)
    y = names_axis(list(profiles)) | {"autorange": False, "range": [max(len(profiles), 4) - 0.5, -0.5]}
    return figure_of(traces, x | {"range": [0, longest * 1.15]}, y)


def profile_figure(profile: Profile) -> Any:
    """The slowest kernels against their bounds, above the roofline."""
    from plotly.graph_objects import Figure as PlotlyFigure

    top, bottom = slowest_kernels(profile), roofline(profile)
    below = [trace | {"xaxis": "x2", "yaxis": "y2", "legend": "legend2"} for trace in bottom["data"]]
    layout = top["layout"] | {
        "yaxis": top["layout"]["yaxis"] | {"domain": [0.57, 1]},
        "xaxis2": bottom["layout"]["xaxis"] | {"anchor": "y2"},
        "yaxis2": bottom["layout"]["yaxis"] | {"anchor": "x2", "domain": [0, 0.42]},
        "legend2": bottom["layout"]["legend"] | {"y": 0.42},
        "paper_bgcolor": "white",
        "template": "none",
        "height": 700,
    }
    return PlotlyFigure(top["data"] + below, layout)
