"""What all plots share. A figure is a plain dictionary, so the widget and the report need not import plotly."""

import html
import math
from collections.abc import Callable, Sequence
from typing import Any

from workbench.widgets.markup import printable

type Figure = dict[str, Any]

# Blue against orange stays distinct under the common kinds of colour blindness, and these read on light and on dark.
BLUE, ORANGE, GREY = "#2b8ccb", "#e69f00", "#8a919c"
_GRID = "rgba(138, 145, 156, 0.25)"


def plot_text(text: str) -> str:
    """Plotly reads tags in any text, and TeX between dollars."""
    return html.escape(printable(text), quote=False).replace("$", "&#36;")


def axis(title: str, **settings: Any) -> dict[str, Any]:
    return {
        "title": {"text": title, "standoff": 8},
        "gridcolor": _GRID,
        "zeroline": False,
        "ticklabelstandoff": 5,
        "automargin": True,
        **settings,
    }


def linear_axis(title: str, largest: float, format_value: Callable[[float], str]) -> dict[str, Any]:
    power = 10.0 ** math.floor(math.log10((largest or 1) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 6 >= largest)
    ticks = [step * count for count in range(8)]
    return axis(title, tickvals=ticks, ticktext=["0", *map(format_value, ticks[1:])], rangemode="tozero")


def log_axis(title: str, values: Sequence[float], format_value: Callable[[float], str]) -> dict[str, Any]:
    powers = [math.log10(value) for value in values if value > 0] or [0]
    low, high = min(powers) - 0.2, max(powers) + 0.2
    factors = (1,) if high - low > 2.5 else (1, 2, 5)
    ticks = [factor * 10.0**power for power in range(math.floor(low), math.ceil(high) + 1) for factor in factors]
    return axis(title, type="log", range=[low, high], tickvals=ticks, ticktext=list(map(format_value, ticks)))


def _row_label(title: str, note: str = "") -> str:
    return plot_text(title) + (f'<br><span style="font-size: 9.5px">{plot_text(note)}</span>' if note else "")


def names_axis(names: Sequence[str]) -> dict[str, Any]:
    places = list(range(len(names)))
    return axis(
        "",
        tickvals=places,
        ticktext=[_row_label(*name.split("\n", 1)) for name in names],
        autorange="reversed",
        showgrid=False,
    )


def bars(name: str, lengths: Sequence[float], colour: str, **more: Any) -> dict[str, Any]:
    rows = list(range(len(lengths)))
    return {
        "type": "bar",
        "orientation": "h",
        "name": name,
        "x": lengths,
        "y": rows,
        "marker": {"color": colour},
    } | more


def figure_of(traces: Sequence[dict[str, Any]], x: dict[str, Any], y: dict[str, Any], **layout: Any) -> Figure:
    legend = {"orientation": "h", "x": 0, "y": 1.0, "yanchor": "bottom"}
    margin = {"l": 10, "r": 24, "t": 34, "b": 10}
    clear = dict.fromkeys(["paper_bgcolor", "plot_bgcolor"], "rgba(0, 0, 0, 0)")
    return {
        "data": [{"hoverinfo": "text" if "hovertext" in trace else "skip", **trace} for trace in traces],
        "layout": {"xaxis": x, "yaxis": y, "legend": legend, "margin": margin, "showlegend": True, **clear, **layout},
    }
