"""The results as Markdown. A ratio above 1 is in our favour."""

import statistics
from collections.abc import Sequence

from benchmarks.gpu.contest import OURS, Row


def _figures(rows: dict[str, Row], kind: str, runtime: str) -> dict[str, float]:
    return {name: getattr(row, kind)[runtime] for name, row in rows.items() if runtime in getattr(row, kind)}


def _column(title: str, rows: dict[str, Row], found: dict[str, float], style: str, last: str = "") -> list[str]:
    """Empty if no row has a figure."""
    return [title, "---", *(style.format(found[name]) if name in found else "" for name in rows), last] * bool(found)


def _ratios(title: str, rows: dict[str, Row], kind: str, peer: str) -> list[str]:
    ours, theirs = _figures(rows, kind, OURS), _figures(rows, kind, peer)
    if not (found := {name: theirs[name] / ours[name] for name in ours if name in theirs}):
        return []
    share = f" ({len(found)} of {len(rows)})" * (len(found) < len(rows))
    return _column(title, rows, found, "{:.2f}x", f"{statistics.geometric_mean(found.values()):.2f}x{share}")


def table(title: str, rows: dict[str, Row], peers: Sequence[str]) -> str:
    runtimes, columns = [OURS, *peers], [[title, "---", *rows, "Geometric mean"]]
    for each in runtimes:
        milliseconds = {name: 1e3 * seconds for name, seconds in _figures(rows, "seconds", each).items()}
        columns.append(_column(f"{each} (ms)", rows, milliseconds, "{:.4g}"))
    columns += [_ratios(f"Against {each}", rows, "seconds", each) for each in peers]
    columns += [_column(f"Error, {each}", rows, _figures(rows, "errors", each), "{:.1e}") for each in runtimes]
    columns += [
        _column(f"Build, {each} (s)", rows, _figures(rows, "build_seconds", each), "{:.1f}") for each in runtimes
    ]
    columns += [_ratios(f"Build against {each}", rows, "build_seconds", each) for each in peers]
    *lines, means = zip(*filter(None, columns), strict=True)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines + [means] * any(means[1:]))
