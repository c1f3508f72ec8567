"""Templates and static files. Templates escape every value, so a name from a model is always text."""

import base64
import json
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from workbench.analysis.machine import Gpu
from workbench.units import counted, format_bytes, format_flops, format_seconds


def printable(text: str) -> str:
    """Control characters have no glyph, and make an SVG image unreadable."""
    return text if text.isprintable() else "".join(c if c.isprintable() or c == "\n" else "\ufffd" for c in text)


def shortened(text: str, length: int) -> str:
    """The end of a name is what tells it from its neighbours."""
    if len(text) <= length:
        return text
    end = text[1 - length :]
    return "…" + (end[end.index("/") :] if "/" in end[:-1] else end)


def _breakable(text: str) -> Markup:
    """A long name wraps after its slashes, not within its words."""
    return Markup("/<wbr>").join(printable(text).split("/"))


def _brief(title: str) -> Markup:
    """A step's title without its count of places. Paths lose what comes before their first numbered layer."""
    return _breakable(re.sub(r"(?<!\S)[^\s\d]+/(?=[^\s/]*\d/)", "", re.sub(r", and \d+ more like it$", "", title)))


def _formula(expression: object) -> str:
    """With squares, and with room to wrap between factors."""
    return re.sub(r"\b(\w+)\*\1\b", r"\1²", str(expression)).replace("*", " · ")


def sizes_text(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in sizes.items())


def _does(action: str, **arguments: Any) -> Markup:
    """The attribute by which an element names the method of `Session` that it calls."""
    return Markup('data-do="{}"').format(json.dumps({"action": action, **arguments}))


def _relative_change(before: float, after: float) -> str:
    if not before or before == after:
        return "" if after != before else "no change"
    share = after / before - 1
    return f"{share:+.{0 if abs(share) >= 0.1 else 1}%}".replace("-", "\N{MINUS SIGN}")


@cache
def asset(*names: str) -> Markup:
    return Markup("\n".join(files(__package__).joinpath("static", name).read_text("utf-8") for name in names))


def _image_source(svg: str) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


_ENVIRONMENT = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
    finalize=lambda value: printable(value) if type(value) is str else value,
)
_FORMATS = {"bytes": format_bytes, "flops": format_flops, "seconds": format_seconds}
_ENVIRONMENT.globals.update(formats=_FORMATS, does=_does, asset=asset, relative_change=_relative_change)
_ENVIRONMENT.tests["gpu"] = lambda machine: isinstance(machine, Gpu)
_ENVIRONMENT.filters.update(
    _FORMATS,
    brief=_brief,
    breakable=_breakable,
    formula=_formula,
    sizes=sizes_text,
    counted=counted,
    shortened=shortened,
    image_source=_image_source,
)


def render(template: str, **values: Any) -> Markup:
    return Markup(_ENVIRONMENT.get_template(f"{template}.html").render(values).strip())
