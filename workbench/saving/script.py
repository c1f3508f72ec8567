"""Steps as Python source."""

import dataclasses
import enum
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from workbench import transforms
from workbench.history import Version
from workbench.ir import Axis, Scalar, Symbol
from workbench.ir.integers import Call, Expr, maximum, minimum, render
from workbench.saving.plain import Unsaved, fields_of
from workbench.transforms.base import is_ours


class Script(str):
    """Python source, which shows as itself in a notebook."""

    def __repr__(self) -> str:
        return str(self)


def _comment(text: str) -> str:
    return "# " + "".join(each if each.isprintable() else " " for each in text)


class _Writer:
    """Expressions that rebuild values, and the imports that they need."""

    def __init__(self) -> None:
        self.imports: dict[str, str] = {}  # name -> module
        self.modules: set[str] = set()
        self.users_own: set[str] = set()

    def name(self, thing: Any, public: str = "") -> str:
        name, module = thing.__name__, public or thing.__module__
        if not public and not is_ours(thing):
            self.users_own.add(name)
            return name
        if getattr(transforms, name, None) is thing:
            module = transforms.__name__
        if self.imports.setdefault(name, module) == module:
            return name
        self.modules.add(module)
        return f"{module}.{name}"

    def call(self, kind: type, *arguments: object) -> str:
        return f"{self.name(kind)}({', '.join(map(self.text, arguments))})"

    def integer_call(self, call: Call) -> str:
        left, right = self.text(call.left), self.text(call.right)
        if call.kind in ("min", "max"):
            return f"{self.name(minimum if call.kind == 'min' else maximum, Call.__module__)}({left}, {right})"
        return f"(({left}) {'//' if call.kind == 'div' else '%'} ({right}))"

    def record(self, value: object) -> str:
        """Required fields by position, and the others by name unless they have their defaults."""
        declared = {each.name: each for each in dataclasses.fields(value)}  # type: ignore[arg-type]
        arguments = []
        for name, given in fields_of(value).items():
            field = declared.get(name)
            if field and field.default is field.default_factory is dataclasses.MISSING and not field.kw_only:
                arguments.append(self.text(given))
            elif field is None or type(given) is not type(field.default) or repr(given) != repr(field.default):
                arguments.append(f"{name}={self.text(given)}")
        return f"{self.name(type(value))}({', '.join(arguments)})"

    def text(self, value: object) -> str:
        match value:
            case enum.Enum():
                return f"{self.name(type(value))}.{value.name}"
            case np.dtype():
                self.modules |= {"numpy", value.type.__module__}  # ml_dtypes teaches NumPy the names of its types
                return f"numpy.dtype({value.name if value.kind not in 'SU' else value.str!r})"
            case np.ndarray():
                return f"numpy.array({self.text(value.tolist())}, {self.text(value.dtype)})"
            case np.generic():
                return self.text(value.item())
            case float() if not math.isfinite(value):
                return f"float({str(value)!r})"
            case tuple():
                return f"({', '.join(map(self.text, value))}{',' * (len(value) == 1)})"
            case list():
                return f"[{', '.join(map(self.text, value))}]"
            case frozenset():
                return f"frozenset([{', '.join(sorted(map(self.text, value)))}])"
            case Mapping():
                return f"{{{', '.join(f'{self.text(key)}: {self.text(each)}' for key, each in value.items())}}}"
            case Symbol():
                return self.call(Symbol, value.name)
            case Axis():
                return self.call(Axis, value.name, value.extent)
            case Expr():
                return render(value, self.text, self.integer_call)
            case Scalar():
                return self.call(Scalar, value.op, value.dtype, value.args, value.data)
            case type() if issubclass(value, np.generic):
                return f"{self.text(np.dtype(value))}.type"
            case _ if isinstance(value, type) or (callable(value) and hasattr(value, "__name__")):
                return self.name(value)
            case _ if dataclasses.is_dataclass(value) and not isinstance(value, Unsaved):
                return self.record(value)
        return " ".join(repr(value).splitlines())

    def heading(self) -> list[str]:
        lines = [f"import {module}" for module in sorted(self.modules)]
        for module in sorted(set(self.imports.values())):
            names = sorted(name for name, source in self.imports.items() if source == module)
            line = f"from {module} import {', '.join(names)}"
            lines.append(line if len(line) <= 120 else f"from {module} import (\n    " + ",\n    ".join(names) + ",\n)")
        if self.users_own:
            lines.append(_comment(f"Your own, to define first: {', '.join(sorted(self.users_own))}"))
        return lines


def python_text(value: object) -> str:
    """The expression that rebuilds a step, or a parameter of one."""
    return _Writer().text(value)


def script(steps: Iterable[Version], sizes: Mapping[str, int], names: Mapping[str, Version]) -> Script:
    """Source that repeats `steps` on a workspace `ws` at its first version."""
    writer, lines, typical = _Writer(), [], None
    for version in steps:
        # What a step decides can depend on the typical sizes at the time.
        if (wanted := dict(version.sizes) or sizes) != typical and wanted:
            lines.append(f"ws.sizes = {writer.text(typical := wanted)}")
        lines.append(f"ws.apply({writer.text(version.transform)})  {_comment(version.title)}")
        lines += [f"ws.name_version({name!r})" for name, named in names.items() if named is version]
    heading = writer.heading()
    return Script("\n".join([*heading, *[""] * bool(heading), *lines]) or "# No steps have been applied.")
