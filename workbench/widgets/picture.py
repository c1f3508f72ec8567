"""A drawing of some of a graph: boxes, the frames around them, and the data that moves between them."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from workbench.analysis.cost import Cost
from workbench.ir.integers import evaluate
from workbench.ir.types import short_name
from workbench.units import counted
from workbench.widgets.layout import Outline, Rectangle, Route, place
from workbench.widgets.markup import shortened

TIMES = "\N{MULTIPLICATION SIGN}"
_LONGEST_TITLE, _LONGEST_SHAPE = 30, 15
_LETTER, _SMALL_LETTER, _CODE_LETTER = 7.6, 6.3, 6.7  # in pixels, generous for the fonts of picture.css
_FIGURE_WIDTH, _BUTTON_WIDTH, _PADDING = 62, 24, 20
_LINE_HEIGHT = 15
_LABEL_WITH_SHAPE, _LABEL = Outline(96, 26), Outline(56, 14)
_THINNEST, _THICKEST = 1.0, 8.0


def _letters(text: str) -> float:
    """The width of a text, in average letters."""

    def width(letter: str) -> float:
        if unicodedata.east_asian_width(letter) in "WF":
            return 1.8
        return 1.35 if letter in "mw+…" or letter.isupper() else 0.7 if letter in "ijl./ " else 1

    return sum(map(width, text))


@dataclass(eq=False)
class Box:
    """With `members` it is drawn as a frame. `key` is what a click on it selects, `opened` whether it is unfolded."""

    kind: str
    title: str
    subtitle: str = ""
    key: tuple[str, ...] | None = None
    tooltip: str = ""
    opened: bool | None = None
    lines: Sequence[str] = ()
    members: list[Box] = field(default_factory=list)
    repeat: tuple[int, int] | None = None  # which repeat a frame shows, and of how many
    figure: str = ""
    shade: int = 0
    selected: bool = False

    def __post_init__(self) -> None:
        self.title, self.subtitle = shortened(self.title, _LONGEST_TITLE), shortened(self.subtitle, _LONGEST_TITLE)

    def walk(self) -> Iterator[Box]:
        yield self
        for member in self.members:
            yield from member.walk()

    @property
    def title_width(self) -> int:
        return math.ceil(_letters(self.title) * _LETTER)

    @property
    def outline(self) -> Outline:
        title = self.title_width + (0 if self.opened is None else _BUTTON_WIDTH)
        if self.members:
            members = tuple(member.outline for member in self.members)
            return Outline(title + (100 if self.repeat else 6), 16, members)
        if not self.subtitle:
            return Outline(title + _PADDING, 24)
        subtitle = _letters(self.subtitle) * _SMALL_LETTER + _FIGURE_WIDTH
        width = max(title, subtitle, *(len(line) * _CODE_LETTER for line in self.lines))
        return Outline(math.ceil(width) + _PADDING, 42 + (len(self.lines) * _LINE_HEIGHT + 10 if self.lines else 0))


@dataclass(frozen=True)
class Arrow:
    bytes: int
    shape: str
    tooltip: str
    width: float
    route: Route


@dataclass(frozen=True)
class Picture:
    width: int
    height: int
    boxes: list[tuple[Box, Rectangle]]
    arrows: list[Arrow]
    shows_shapes: bool


type Flows = dict[tuple[Box, Box], dict[str, int]]  # the bytes of each value that goes from one box to another


def shape_text(cost: Cost, value: str) -> str:
    """The shape at the typical sizes."""
    found = cost.graph.type(value)
    return TIMES.join(str(evaluate(extent, cost.sizes)) for extent in found.shape) or short_name(found.dtype)


def flows_between(
    cost: Cost,
    boxes: Mapping[str, Box],
    sources: Mapping[str, Box],
    sinks: Mapping[str, Box],
    hidden: Callable[[str, str], bool] = lambda producer, reader: False,
) -> Flows:
    """`boxes` is by node name. `sources` and `sinks` are by value name, for values that enter or leave the drawing."""
    graph = cost.graph
    flows: Flows = {}

    def add(value: str, reader: str, head: Box, moved: int) -> None:
        producer = graph.producer(value)
        tail = boxes[producer.name] if producer and producer.name in boxes else sources.get(value)
        if tail and tail is not head and not (producer and hidden(producer.name, reader)):
            values = flows.setdefault((tail, head), {})
            values[value] = max(values.get(value, 0), moved)

    for name, box in boxes.items():
        for value, moved in zip(graph.nodes[name].inputs, cost.nodes[name].operand_bytes, strict=False):
            add(value, name, box, moved)
    for value, box in sinks.items():
        add(value, "", box, evaluate(graph.type(value).nbytes, cost.sizes))
    return flows


def _arrow(cost: Cost, values: Mapping[str, int], route: Route, most_bytes: int) -> Arrow:
    moved, names = sum(values.values()), list(values)
    shape = shape_text(cost, names[0]) if len(names) == 1 else counted(len(names), "tensor")
    tooltip = "\n".join(f"{name}: {cost.graph.type(name)}" for name in names[:8])
    width = _THINNEST + (_THICKEST - _THINNEST) * math.sqrt(moved / max(most_bytes, 1))
    return Arrow(moved, shortened(shape, _LONGEST_SHAPE), tooltip, round(width, 1), route)


def draw(cost: Cost, top: Sequence[Box], flows: Flows, *, shapes: bool) -> Picture:
    boxes = [box for each in top for box in each.walk()]
    numbers = {box: number for number, box in enumerate(boxes)}
    ends = tuple((numbers[tail], numbers[head]) for tail, head in flows)
    placed = place(tuple(box.outline for box in top), ends, _LABEL_WITH_SHAPE if shapes else _LABEL)
    most_bytes = max((sum(values.values()) for values in flows.values()), default=0)
    arrows = [_arrow(cost, v, route, most_bytes) for v, route in zip(flows.values(), placed.routes, strict=True)]
    return Picture(placed.width, placed.height, list(zip(boxes, placed.rectangles, strict=True)), arrows, shapes)
