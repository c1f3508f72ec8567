"""Writes `docs/catalogue.md` from the transformations' classes, and by running the examples of `docs/catalogue.py`."""

import inspect
import re
from dataclasses import MISSING, dataclass, fields
from functools import cache
from pathlib import Path

import workbench as wb
from workbench.ir.text import graph_text
from workbench.transforms import Keeps
from workbench.units import format_bytes

PAGE = Path(__file__).parents[1] / "docs" / "catalogue.md"
KEEPS = {Keeps.EXACT: "exact", Keeps.ROUNDING: "up to rounding", Keeps.LOWER_PRECISION: "lower precision"}

TEMPLATE = """\
# Catalogue of transformations

<!-- Written by `python tests/write_docs.py`, from the classes and docs/catalogue.py. Edit those, not this. -->

Every transformation, with a graph before and after it. [Transformations](transformations.md) says how to apply them
and how to write your own, and [Architecture](architecture.md#the-ir) how to read a kernel.

| Group | Transformations |
| --- | --- |
{contents}

Each example runs after this:

```python
{preamble}
```

{sections}
"""

ENTRY = """\
### {name}

`{name}({parameters})` · results: {keeps}

{doc}

```python
{code}
```

Before: {bytes_before} moved

```text
{before}
```

After: {bytes_after} moved

```text
{after}
```"""


@dataclass(frozen=True)
class Example:
    code: str
    ws: wb.Workspace

    @property
    def kind(self):
        return type(self.ws.history.current.transform)


@cache
def _source():
    """The preamble, and the paragraphs under each `# %%` heading."""
    preamble, *parts = re.split(r"^# %% (.*)$", PAGE.with_suffix(".py").read_text(), flags=re.MULTILINE)
    groups = {title: text.strip().split("\n\n") for title, text in zip(parts[::2], parts[1::2], strict=True)}
    return preamble[preamble.index("import ") :].strip(), groups


@cache
def examples():
    preamble, groups = _source()
    exec(preamble, shared := {"__name__": "catalogue"})

    def run(code):
        exec(code, names := dict(shared))
        return Example(code, names["ws"])

    return {title: list(map(run, paragraphs)) for title, paragraphs in groups.items()}


def _entry(example):
    kind, diff = example.kind, example.ws.diff()
    parameters = (each.name + ("" if each.default is MISSING else f"={each.default!r}") for each in fields(kind))
    return ENTRY.format(
        name=kind.__name__,
        parameters=", ".join(parameters),
        keeps=KEEPS.get(kind.keeps, "depends on its parameters"),
        doc=inspect.getdoc(kind),
        code=example.code,
        bytes_before=format_bytes(diff.before.bytes),
        bytes_after=format_bytes(diff.after.bytes),
        before=graph_text(diff.before.graph),
        after=graph_text(diff.after.graph),
    )


def page():
    contents, sections = [], []
    for title, group in examples().items():
        links = (f"[{each.kind.__name__}](#{each.kind.__name__.lower()})" for each in group)
        contents.append(f"| {title} | {', '.join(links)} |")
        sections += [f"## {title}", *map(_entry, group)]
    return TEMPLATE.format(contents="\n".join(contents), preamble=_source()[0], sections="\n\n".join(sections))
