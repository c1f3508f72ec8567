"""How a module is called, as plain data. Saved work holds one, so this file does without PyTorch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from workbench.backends.calling import Signature
from workbench.backends.program import Program
from workbench.backends.structure import Fixed, Group, Leaf, Literal, Slot, assemble, contents, fingerprint
from workbench.errors import InputError
from workbench.ir import Graph
from workbench.ir.kernel import unused_names


def is_tensor(value: Any) -> bool:
    return hasattr(value, "__dlpack__")


def flatten(value: Any, name: str, found: dict[str, Any], other: Callable[[str, Any], Slot]) -> Slot:
    """Put the tensors within `value` into `found`, under their paths. `other` describes whatever else is there."""
    if is_tensor(value):
        found[name := next(unused_names(name, found))] = value
        return Leaf(name)
    if (container := contents(value)) is None and not isinstance(value, Mapping):
        return other(name, value)
    # The results of Transformers' models are both dataclasses and mappings, which leave out the fields that are None.
    kind, items = container[0] if container else "dict", value if isinstance(value, Mapping) else container[1]  # type: ignore[index]
    paths = [key if isinstance(key, str) and name == "output" else f"{name}.{key}" for key in items]
    slots = [flatten(item, path, found, other) for path, item in zip(paths, items.values(), strict=True)]
    return Group(kind, tuple(items), tuple(slots))


def unflatten(slot: Slot, tensors: Mapping[str, Any]) -> Any:
    if isinstance(slot, Group):
        return assemble(slot, [unflatten(item, tensors) for item in slot.items])
    if isinstance(slot, Literal):
        return slot.value
    assert isinstance(slot, Leaf)
    return tensors[slot.name]


def fixed(name: str, value: Any) -> Slot:
    return Fixed(fingerprint(value))


@dataclass(frozen=True)
class ModuleSignature(Signature):
    """`parameters` are the arguments that were traced, and `positions` the names of all that may be positional.

    `training` is the mode that the module was traced in, or None if its mode changes nothing.
    """

    positions: tuple[str, ...] = ()
    training: bool | None = None

    def wrap(self, program: Program) -> Any:
        return program

    def feed(self, graph: Graph, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        given = dict(zip(self.positions, args, strict=False)) | kwargs
        if given.keys() != {each.name for each in self.parameters} or len(given) != len(args) + len(kwargs):
            wanted = ", ".join(each.name for each in self.parameters)
            raise InputError(
                f"the module takes the arguments ({wanted}), not {len(args)} by position and ({', '.join(kwargs)})"
            )
        found: dict[str, Any] = {}
        for each in self.parameters:
            if flatten(given[each.name], each.name, found, fixed) != each.slot:
                traced = each.slot.text if isinstance(each.slot, Fixed) else "its example"
                raise InputError(f"the argument {each.name!r} is unlike {traced}, with which the module was traced")
        return found
