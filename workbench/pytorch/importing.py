"""A workspace for a module: which tensors it takes and gives, and which of their sizes may vary."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from workbench.analysis.machine import Machine
from workbench.backends.calling import Parameter, Update
from workbench.backends.structure import Group, Leaf, Literal, Slot, assemble, contents, refilled, renamed
from workbench.errors import InputError, ModelError
from workbench.frontends.torch import import_module
from workbench.frontends.torch.exporter import Dynamic, Tensors
from workbench.ir.graph import close_match
from workbench.pytorch.checking import check_import
from workbench.pytorch.modes import has_two_modes, run_a_copy
from workbench.pytorch.signature import ModuleSignature, fixed, flatten
from workbench.signatures import signature_of
from workbench.transforms.gradients.seeding import SEED, with_seed
from workbench.workspace import Workspace


def _positions(module: torch.nn.Module, count: int) -> tuple[str, ...]:
    names = []
    for each in signature_of(module.forward).parameters.values():
        if each.kind <= each.POSITIONAL_OR_KEYWORD:
            names.append(each.name)
        elif each.kind == each.VAR_POSITIONAL:
            names += [f"{each.name}.{place}" for place in range(count - len(names))]
    if count > len(names):
        raise InputError(f"{type(module).__name__} takes at most {len(names)} arguments by position, not {count}")
    return tuple(names)


def _with_tensors(example: Any, slot: Slot, tensors: Tensors) -> Any:
    """The example of an argument, with other tensors in it."""
    if not isinstance(slot, Group):
        return tensors[slot.name] if isinstance(slot, Leaf) else example
    kind = contents(example)
    old = example if kind is None or isinstance(example, Mapping) else kind[1]
    items = [_with_tensors(old[key], item, tensors) for key, item in zip(slot.keys, slot.items, strict=True)]
    if isinstance(example, Mapping):
        return assemble(slot, items)
    return refilled(example, dict(zip(slot.keys, items, strict=True)))


def _literal(name: str, value: Any) -> Slot:
    if value is None or isinstance(value, bool | int | float | str):
        return Literal(value)
    raise ModelError(f"its result {name!r} is a {type(value).__name__}, not a tensor or a container of tensors")


def _typical_sizes(dynamic: Dynamic, inputs: Tensors) -> dict[str, int]:
    if not isinstance(dynamic, Mapping) or not all(isinstance(each, Mapping) for each in dynamic.values()):
        raise InputError(f'dynamic must have the form {{"x": {{0: "batch"}}}}, not {dynamic!r}')
    sizes: dict[str, int] = {}
    for name, dimensions in dynamic.items():
        if name not in inputs:
            raise InputError(f"there is no input {name!r} (there are {', '.join(inputs)}){close_match(name, inputs)}")
        for d, size in dimensions.items():
            if d not in range(inputs[name].ndim) or not isinstance(size, str) or not size.isidentifier():
                raise InputError(f"{name!r} has {inputs[name].ndim} dimensions, so {d!r}: {size!r} names none of them")
            if sizes.setdefault(size, extent := inputs[name].shape[d]) != extent:
                raise InputError(f"the size {size} is {extent} in the example of {name!r}, but {sizes[size]} before")
    return sizes


def open_module(
    module: torch.nn.Module,
    examples: Any,
    dynamic: Dynamic,
    frozen: bool,
    machine: str | Machine | None,
    *,
    any_mode: bool = False,
    check: bool = True,
) -> Workspace:
    """`any_mode` says that `train()` and `eval()` are known to change nothing."""
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"expected a torch.nn.Module, not {type(module).__name__}")
    by_keyword = isinstance(examples, Mapping)
    args = () if by_keyword else examples if type(examples) in (tuple, list) else (examples,)
    positions = _positions(module, len(args))
    arguments = dict(examples) if by_keyword else dict(zip(positions, args, strict=False))
    inputs: Tensors = {}
    slots = {name: flatten(value, name, inputs, fixed) for name, value in arguments.items()}
    for name, example in inputs.items():
        if not isinstance(example, torch.Tensor):
            raise InputError(f"the example of {name!r} must be a torch.Tensor, not {type(example).__name__}")
    sizes = _typical_sizes(dynamic, inputs)
    returned: list[tuple[Slot, list[str]]] = []

    def call(called: torch.nn.Module, tensors: Tensors) -> Tensors:
        given = {name: _with_tensors(example, slots[name], tensors) for name, example in arguments.items()}
        results: Tensors = {}
        slot = flatten(called(**given) if by_keyword else called(*given.values()), "output", results, _literal)
        returned.append((slot, list(results)))
        return results

    exported = import_module(module, partial(call, module), inputs, dynamic, frozen=frozen)
    graph, (result, names) = with_seed(exported.graph), returned[-1]
    is_random = SEED in graph.inputs
    own = None if is_random else run_a_copy(module, call, inputs)
    if check and own:
        check_import(graph, inputs, own.results)
    bound_to_mode = is_random or (not any_mode and has_two_modes(own, module, call, inputs))
    signature = ModuleSignature(
        tuple(Parameter(name, int(inspect.Parameter.POSITIONAL_OR_KEYWORD), slot) for name, slot in slots.items()),
        renamed(result, dict(zip(names, graph.outputs, strict=False))),
        tuple(Update(*update) for update in exported.updates.items()),
        positions=positions,
        training=module.training if bound_to_mode else None,
    )
    return Workspace(graph, type(module).__name__, sizes=sizes, machine=machine, signature=signature)
