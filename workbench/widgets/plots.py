"""Plotly figures, as plain dictionaries: the widget and the report draw them without importing plotly."""

import html
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workbench.analysis.cost import Cost
from workbench.backends.profile import KernelTime, Profile
from workbench.units import format_bytes, format_flops, format_seconds
from workbench.widgets.markup import printable, shortened

Figure = dict[str, Any]

# From Okabe and Ito's palette, which stays distinct under every common colour blindness, on light and on dark.
_BLUE, _ORANGE, _GREY = "#2b8ccb", "#e69f00", "#8a919c"
_GRID = "rgba(138, 145, 156, 0.25)"
_LIMITS = {"compute": (_BLUE, "circle"), "memory": (_ORANGE, "diamond")}
_SLOWEST = 9


def _text(text: str) -> str:
    """Plotly reads tags in any text, and TeX between dollars."""
    return html.escape(printable(text), quote=False).replace("$", "&#36;")


def _axis(title: str, **settings: Any) -> dict[str, Any]:
    return {
        "title": {"text": title, "standoff": 8},
        "gridcolor": _GRID,
        "zeroline": False,
        "ticklabelstandoff": 5,
        "automargin": True,
        **settings,
    }


def _linear_axis(title: str, largest: float, format_value: Callable[[float], str]) -> dict[str, Any]:
    power = 10.0 ** math.floor(math.log10((largest or 1) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 6 >= largest)
    ticks = [step * count for count in range(8)]
    return _axis(title, tickvals=ticks, ticktext=["0", *map(format_value, ticks[1:])], rangemode="tozero")


def _log_axis(title: str, values: Sequence[float], format_value: Callable[[float], str]) -> dict[str, Any]:
    powers = [math.log10(value) for value in values if value > 0] or [0]
    low, high = min(powers) - 0.2, max(powers) + 0.2
    factors = (1,) if high - low > 2.5 else (1, 2, 5)
    ticks = [factor * 10.0**power for power in range(math.floor(low), math.ceil(high) + 1) for factor in factors]
    return _axis(title, type="log", range=[low, high], tickvals=ticks, ticktext=list(map(format_value, ticks)))


def _row_label(title: str, note: str = "") -> str:
    return _text(title) + (f'<br><span style="font-size: 9.5px">{_text(note)}</span>' if note else "")


def _names_axis(names: Sequence[str]) -> dict[str, Any]:
    places = list(range(len(names)))
    return _axis(
        "",
        tickvals=places,
        ticktext=[_row_label(*name.split("\n", 1)) for name in names],
        autorange="reversed",
        showgrid=False,
    )


def _figure(traces: Sequence[dict[str, Any]], x: dict[str, Any], y: dict[str, Any], **layout: Any) -> Figure:
    legend = {"orientation": "h", "x": 0, "y": 1.0, "yanchor": "bottom"}
    margin = {"l": 10, "r": 24, "t": 34, "b": 10}
    clear = dict.fromkeys(["paper_bgcolor", "plot_bgcolor"], "rgba(0, 0, 0, 0)")
    return {
        "data": [{"hoverinfo": "text" if "hovertext" in trace else "skip", **trace} for trace in traces],
        "layout": {"xaxis": x, "yaxis": y, "legend": legend, "margin": margin, "showlegend": True, **clear, **layout},
    }


def _about(kernels: Sequence[KernelTime]) -> dict[str, Any]:
    """What hovering over each kernel says, and the name that a click on it selects."""
    notes = [
        f"<b>{_text(each.label)}</b>{f', {each.calls} calls' if each.calls > 1 else ''}<br>{_text(each.name)}<br>"
        f"{format_seconds(each.seconds)} measured, {format_seconds(each.predicted_seconds)} predicted<br>"
        f"{format_bytes(each.bytes)}, {format_flops(each.flops)}"
        for each in kernels
    ]
    return {"hovertext": notes, "customdata": [each.name for each in kernels]}


def _points(kernels: Sequence[KernelTime], at: Callable[[KernelTime], tuple[float, float]]) -> list[dict[str, Any]]:
    """The area of a point shows the kernel's share of the time."""
    slowest = max((each.seconds for each in kernels), default=0) or 1
    traces = []
    for limit, (colour, symbol) in _LIMITS.items():
        if chosen := [each for each in kernels if each.limit == limit]:
            x, y = zip(*map(at, chosen), strict=True)
            sizes = [8 + 14 * math.sqrt(each.seconds / slowest) for each in chosen]
            marker = {"color": colour, "symbol": symbol, "size": sizes, "opacity": 0.8, "line": {"width": 0}}
            traces.append(
                {"mode": "markers", "name": f"{limit}-bound", "x": x, "y": y, "marker": marker, **_about(chosen)}
            )
    return traces


def _line(name: str, x: Sequence[float], y: Sequence[float], dash: str = "solid") -> dict[str, Any]:
    return {"mode": "lines", "name": name, "x": x, "y": y, "line": {"color": _GREY, "dash": dash, "width": 1.5}}


def _bars(name: str, lengths: Sequence[float], colour: str, **more: Any) -> dict[str, Any]:
    rows = list(range(len(lengths)))
    return {
        "type": "bar",
        "orientation": "h",
        "name": name,
        "x": lengths,
        "y": rows,
        "marker": {"color": colour},
    } | more


def slowest_kernels(profile: Profile) -> Figure:
    kernels = profile.by_code[:_SLOWEST]
    labels = [shortened(each.label, 24) + (f" ({each.calls} calls)" if each.calls > 1 else "") for each in kernels]
    names = [f"{label}\n{shortened(each.name, 30)}" for label, each in zip(labels, kernels, strict=True)]
    measured, bounds = [each.seconds for each in kernels], [each.bound_seconds for each in kernels]
    traces = [_bars("measured", measured, _BLUE, **_about(kernels)), _bars("bound", bounds, _GREY, **_about(kernels))]
    return _figure(traces, _linear_axis("time", max(measured + bounds, default=0), format_seconds), _names_axis(names))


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
            traces.append(_bars(f"{limit}-bound", lengths, colour, marker=marker, **places, **_about(chosen)))
    names = [shortened(label, 24) for label in labels[:_SLOWEST]] + ["all others"] * (len(labels) > _SLOWEST)
    x = _linear_axis("time since the call began", sum(each.seconds for each in kernels), format_seconds)
    return _figure(traces, x, _names_axis(names), barmode="overlay")


def roofline(profile: Profile) -> Figure:
    machine = profile.cost.setting.machine
    peak = machine.flops_per_second
    kernels = [each for each in profile.by_code if each.flops and each.bytes and each.seconds]
    rates = {"memory roof": machine.memory_bytes_per_second, "cache roof": machine.cache_bytes_per_second}
    intensities = [each.flops / each.bytes for each in kernels] + [peak / rate * 3 for rate in rates.values()]
    low, high = min(intensities) / 10, max(intensities) * 10
    roofs = [
        _line(name, [low, peak / rate, high], [low * rate, peak, peak], dash)
        for (name, rate), dash in zip(rates.items(), ["solid", "dot"], strict=True)
    ]
    points = _points(kernels, lambda each: (each.flops / each.bytes, each.flops / each.seconds))
    speeds = [peak, *(each.flops / each.seconds for each in kernels)]
    x = _log_axis("intensity (flop/B)", intensities, "{:g}".format)
    return _figure(roofs + points, x, _log_axis("speed", speeds, lambda speed: f"{format_flops(speed)}/s"))


def predicted_against_measured(profile: Profile) -> Figure:
    kernels = [each for each in profile.by_code if each.seconds and each.predicted_seconds]
    times = [seconds / each.calls for each in kernels for seconds in (each.seconds, each.predicted_seconds)] or [1e-6]
    ends = [min(times) / 2, max(times) * 2]
    points = _points(kernels, lambda each: (each.predicted_seconds / each.calls, each.seconds / each.calls))
    x, y = (_log_axis(f"{kind} time of one call", times, format_seconds) for kind in ("predicted", "measured"))
    return _figure([_line("as predicted", ends, ends, "dash"), *points], x, y)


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
        "line": {"shape": "hv", "color": _BLUE, "width": 1.5},
        "hovertext": [f"{_text(name)}<br>{format_bytes(size)}" for name, size in zip(names, live, strict=True)],
        "customdata": names + names[-1:],
    }
    x = _linear_axis(f"{'measured' if measured else 'predicted'} time", starts[-1], format_seconds)
    return _figure([trace], x, _linear_axis("memory in use", max(live, default=0), format_bytes), hovermode="x")


def comparison(profiles: Mapping[str, Profile]) -> Figure:
    """Whole calls, for each version and target that has been profiled."""
    measured, predicted = [each.seconds for each in profiles.values()], [p.cost.seconds for p in profiles.values()]
    traces = [
        _bars(name, times, colour, text=list(map(format_seconds, times)), textposition="outside", cliponaxis=False)
        for name, times, colour in [("measured", measured, _BLUE), ("predicted", predicted, _GREY)]
    ]
    x = _linear_axis("time of a call", longest := max(measured + predicted), format_seconds)
    y = _names_axis(list(profiles)) | {"autorange": False, "range": [max(len(profiles), 4) - 0.5, -0.5]}
    return _figure(traces, x | {"range": [0, longest * 1.15]}, y)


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
