"""The names under which classes are saved, and finding a class again after it has moved or changed.

A change to a saved class needs nothing here if it adds a field with a default, or moves the class within its
layer. Any other change needs a line in `RENAMED` or `UPGRADES`, or else old files stop opening.
"""

import dataclasses
import enum
import importlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

PACKAGE = "workbench"

# Old name -> present name.
RENAMED: dict[str, str] = {}
# Present name -> a function from the fields of any older release to the present ones.
UPGRADES: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {}

# A file can name classes of these layers only, and only those that are plain data.
_LAYERS = ("ir", "ops", "analysis", "transforms", "frontends", "backends", "pytorch")


def saved_name(kind: type) -> str:
    return f"{kind.__module__.removeprefix(f'{PACKAGE}.')}.{kind.__qualname__}"


def is_plain(kind: object) -> bool:
    """Whether this is a frozen dataclass or an enumeration, so that making one does nothing else."""
    if not isinstance(kind, type):
        return False
    frozen = dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen  # type: ignore[attr-defined]
    return frozen or issubclass(kind, enum.Enum)


def _defined_in(module: str, name: str) -> type | None:
    try:
        kind = vars(importlib.import_module(module)).get(name)
    except ImportError:
        return None
    return kind if is_plain(kind) and kind.__module__ == module else None


def _modules_of(layer: str) -> Iterator[str]:
    package = importlib.import_module(f"{PACKAGE}.{layer}")
    found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.", onerror=lambda _: None)
    return (module.name for module in found if "__" not in module.name)


def find_class(name: str) -> type | None:
    """The class that was saved under `name`, if this release has it."""
    while name in RENAMED:
        name = RENAMED[name]
    *modules, own = name.split(".")
    if (
        not modules
        or modules[0] not in _LAYERS
        or not all(part.isidentifier() and "__" not in part for part in modules)
    ):
        return None
    if kind := _defined_in(".".join([PACKAGE, *modules]), own):
        return kind
    moved = [kind for module in _modules_of(modules[0]) if (kind := _defined_in(module, own))]
    return moved[0] if len(moved) == 1 else None


def construct(kind: type, fields: dict[str, Any]) -> Any:
    """An instance from saved fields. Those that the file lacks take their defaults."""
    upgrade = UPGRADES.get(saved_name(kind))
    return kind(**(upgrade(fields) if upgrade else fields))
