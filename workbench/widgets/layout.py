"""Placing boxes, frames and arrows with Graphviz.

Graphviz is given numbers and sizes only. So no name has to be escaped for it, the result does not depend on the
fonts of a machine, and a change of colours or sizes finds the layout in the cache.
"""

import json
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import batched

import pygraphviz

_MARGIN = 10
_POINTS_AN_INCH = 72
_HEAD_LENGTH = 8
_MOST_LABELLED = 150  # labels double the ranks, which large graphs pay for in seconds
_GRAPHVIZ = threading.Lock()  # it has global state

type Point = tuple[float, float]


@dataclass(frozen=True)
class Outline:
    """A box or, if it has members, a frame around them; then the size is that of its heading."""

    width: int
    height: int
    members: tuple["Outline", ...] = ()


@dataclass(frozen=True)
class Rectangle:
    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True)
class Route:
    """`curve` is an SVG path. The arrow's head lies between its `end` and the `tip`. `label` is a top left corner."""

    curve: str
    end: Point
    tip: Point
    label: Point | None

    def head(self, width: float) -> str:
        (x, y), (tip_x, tip_y) = self.end, self.tip
        scale = (width / 2 + 3.5) / (math.hypot(tip_x - x, tip_y - y) or _HEAD_LENGTH)
        across_x, across_y = (y - tip_y) * scale, (tip_x - x) * scale
        corners = [(x + across_x, y + across_y), self.tip, (x - across_x, y - across_y)]
        return " ".join(f"{x:.0f},{y:.0f}" for x, y in corners)


@dataclass(frozen=True)
class Placement:
    """`rectangles` are those of the outlines, each frame before its members."""

    width: int
    height: int
    rectangles: tuple[Rectangle, ...]
    routes: tuple[Route, ...]


def _blank(width: int, height: int) -> str:
    return f'<<TABLE BORDER="0" FIXEDSIZE="TRUE" WIDTH="{width}" HEIGHT="{height}"><TR><TD></TD></TR></TABLE>>'


def _statements(outlines: Sequence[Outline], names: list[str]) -> Iterator[str]:
    for outline in outlines:
        names.append(name := f"{'cluster' if outline.members else 'box'}{len(names)}")
        if outline.members:
            yield f"subgraph {name} {{ label={_blank(outline.width, outline.height)}; margin={_MARGIN}"
            yield from _statements(outline.members, names)
            yield "}"
        else:
            yield f"{name} [width={outline.width / _POINTS_AN_INCH:.4f}, height={outline.height / _POINTS_AN_INCH:.4f}]"


@lru_cache(maxsize=64)
def place(outlines: tuple[Outline, ...], arrows: tuple[tuple[int, int], ...], label: Outline) -> Placement:
    """An arrow joins two boxes, given by their positions in `Placement.rectangles`, and has room for a `label`."""
    labelled = len(arrows) <= _MOST_LABELLED
    names: list[str] = []
    lines = [
        f"digraph {{ ranksep={0.16 if labelled else 0.4}; nodesep=0.2; labeljust=l; newrank=true; nslimit=4",
        'node [shape=box, fixedsize=true, label=""]; edge [arrowsize=0.7]',
        f"edge [label={_blank(label.width, label.height)}]" if labelled else "",
        *_statements(outlines, names),
        *(f"box{tail} -> box{head} [id={number}]" for number, (tail, head) in enumerate(arrows)),
        "}",
    ]
    with _GRAPHVIZ:
        drawn = json.loads(pygraphviz.AGraph(string="\n".join(lines)).draw(format="json0", prog="dot"))
    width, height = map(float, drawn["bb"].split(",")[2:])

    def points(text: str) -> list[Point]:
        numbers = [float(each) for each in text.replace(",", " ").split()]
        return [(round(x + _MARGIN), round(height - y + _MARGIN)) for x, y in batched(numbers, 2)]

    def rectangle(entry: dict[str, str]) -> Rectangle:
        if "nodes" in entry:
            (left, bottom), (right, top) = points(entry["bb"])
            return Rectangle(int(left), int(top), int(right - left), int(bottom - top))
        ((x, y),) = points(entry["pos"])
        across, down = (round(float(entry[side]) * _POINTS_AN_INCH) for side in ("width", "height"))
        return Rectangle(int(x - across // 2), int(y - down // 2), across, down)

    def route(entry: dict[str, str]) -> Route:
        if "pos" not in entry:  # Graphviz gives up on an arrow now and then among nested frames
            tail, head = (rectangles[end] for end in arrows[int(entry["id"])])
            x, y = head.x + head.width // 2, head.y - _HEAD_LENGTH
            return Route(f"M{tail.x + tail.width // 2},{tail.y + tail.height} L{x},{y}", (x, y), (x, head.y), None)
        tip, *curve = points(entry["pos"].removeprefix("e,"))
        start, *controls = (f"{x},{y}" for x, y in curve)
        corners = [(x - label.width // 2, y - label.height // 2) for x, y in points(entry.get("lp", ""))]
        return Route(f"M{start} C{' '.join(controls)}", curve[-1], tip, corners[0] if corners else None)

    objects = {entry["name"]: entry for entry in drawn.get("objects", ())}
    rectangles = tuple(rectangle(objects[name]) for name in names)
    routes = tuple(map(route, sorted(drawn.get("edges", ()), key=lambda entry: int(entry["id"]))))
    return Placement(round(width) + 2 * _MARGIN, round(height) + 2 * _MARGIN, rectangles, routes)
