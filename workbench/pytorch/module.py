"""A workspace as a `torch.nn.Module`."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch

from workbench.backends.calling import Parameter, overlap
from workbench.backends.structure import Group, Leaf, Slot
from workbench.errors import InputError, NotApplicable
from workbench.frontends.torch.arrays import to_array, to_tensor
from workbench.ir import Graph
from workbench.ir.graph import close_match
from workbench.ir.types import is_float
from workbench.ops import BatchNorm
from workbench.pytorch.passes import Passes
from workbench.pytorch.signature import ModuleSignature, unflatten
from workbench.transforms.gradients.reverse import check_steps
from workbench.transforms.gradients.seeding import SEED, repeats_its_numbers, with_seed
from workbench.transforms.gradients.weights import as_parameters
from workbench.workspace import Workspace


class SharedMemory(InputError):
    """An argument that is written to overlaps another, and the graph takes them to be separate."""


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    near = first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    return near and overlap(to_array("an argument", first), to_array("an argument", second))


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, names: list[str], written: set[str], *tensors: torch.Tensor) -> Any:
        known = dict(zip(names, tensors, strict=True))
        feed = {name: to_array(name, known[name]) for name in passes.forward.graph.inputs}
        known |= {name: to_tensor(array) for name, array in passes.run_forward(feed).items()}
        ctx.passes, ctx.names = passes, names
        ctx.types = {name: (known[name].shape, known[name].dtype) for name in passes.differentiable}
        ctx.set_materialize_grads(False)
        # Autograd then notices if one of these is changed before the backward pass, as by an early optimiser step.
        ctx.save_for_backward(*(known[name].clone() if name in written else known[name] for name in passes.saved))
        ctx.mark_non_differentiable(*(known[name] for name in passes.outputs if name not in passes.differentiable))
        return tuple(known[name] for name in passes.outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise NotApplicable("a compiled module has no second derivative; take ws.gradient() twice instead")
        passes: Passes = ctx.passes
        given = {name: each for name, each in zip(passes.outputs, incoming, strict=True) if each is not None}
        if not given:
            return (None,) * (3 + len(ctx.names))
        backward = passes.backward_from(tuple(given))
        known = dict(zip(passes.saved, ctx.saved_tensors, strict=True))
        for name, cotangent in backward.cotangents.items():
            shape, dtype = ctx.types[name]
            known[cotangent] = given[name] if name in given else torch.zeros(shape, dtype=dtype)
        found = backward.run({name: to_array(name, known[name]) for name in backward.run.graph.inputs})
        gradients = {name: to_tensor(found[output]) for name, output in backward.gradients.items()}
        return None, None, None, *map(gradients.get, ctx.names)


def _plain_signature(ws: Workspace) -> ModuleSignature:
    """The graph's inputs as arguments, by position or by name."""
    graph, kind = ws.graph, int(inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = tuple(name for name in graph.inputs if name not in graph.defaults)
    leaves = tuple(map(Leaf, graph.outputs))
    result: Slot = leaves[0] if len(leaves) == 1 else Group("tuple", tuple(range(len(leaves))), leaves)
    return ModuleSignature(
        tuple(Parameter(name, kind, Leaf(name)) for name in names),
        ws.signature.result if ws.signature else result,
        ws.signature.updates if ws.signature else (),
        positions=names,
    )


def _trainable(ws: Workspace, written: set[str]) -> list[str]:
    """The parameters. A model file marks none, so there it is every floating-point weight but fixed statistics."""
    first = ws.history[0].graph
    if first.defaults or ws.signature:
        return [name for name in first.defaults if is_float(first.type(name).dtype) and name not in written]
    batch_norms = [node for node in first.nodes.values() if isinstance(node.op, BatchNorm)]
    statistics = {value for node in batch_norms for value in node.inputs[3:]}
    statistics |= {source for value in statistics if (view := first.producer(value)) for source in view.inputs}
    weights = [name for name, each in first.constants.items() if is_float(each.type.dtype) and each.type.size != 1]
    return [name for name in weights if name not in statistics]


def _prepared(ws: Workspace, weights: Sequence[str]) -> Graph:
    first = ws.history[0].graph
    known = {**first.constants, **ws.graph.constants, **ws.graph.defaults}
    for name in weights:
        if name not in known or not is_float(known[name].type.dtype):
            raise InputError(f"there is no floating-point weight {name!r}{close_match(name, known)}")
    if repeats_its_numbers(first) and ws.graph is not first:
        raise NotApplicable("the graph's random numbers can be drawn afresh only from its first version: checkout(0)")
    return with_seed(as_parameters(ws.graph, weights, first))


class CompiledModule(torch.nn.Module):
    """Runs the version that a workspace was at. Its own tensors are passed to the compiled code without a copy.

    `passes` holds what has been compiled so far, by the names of the inputs that needed a gradient.
    """

    def __init__(self, ws: Workspace, weights: Sequence[str] | None, threads: int | None) -> None:
        super().__init__()
        self._signature = ws.signature if isinstance(ws.signature, ModuleSignature) else _plain_signature(ws)
        self._written = {update.argument for update in self._signature.updates}
        trained = (
            _trainable(ws, self._written) if weights is None else [weights] if isinstance(weights, str) else weights
        )
        self._graph, self._steps, self._threads = _prepared(ws, trained), ws.recipe(), threads
        self._name, self._sizes, self._machine = ws.name, ws.sizes, ws.machine
        self._places: dict[str, tuple[list[str], str]] = {}
        self.passes: dict[tuple[str, ...], Passes] = {}
        for name, default in self._graph.defaults.items():
            if name != SEED:
                # A clone starts on a cache line, which NumPy's memory does not.
                self._hold(name, to_tensor(default.array().copy()).clone(), name in trained)
        self.train(self._signature.training is not False)

    def _hold(self, name: str, tensor: torch.Tensor, trained: bool) -> None:
        """Under its dotted name, so that `state_dict` has the keys of the original's."""
        owner: torch.nn.Module = self
        path: list[str] = []
        *parents, last = (part or "_" for part in name.split("."))
        for part in parents:
            while hasattr(owner, part) and part not in owner._modules:
                part += "_"
            if part not in owner._modules:
                owner.add_module(part, torch.nn.Module())
            owner, path = owner.get_submodule(part), [*path, part]
        while hasattr(owner, last):
            last += "_"
        setattr(owner, last, torch.nn.Parameter(tensor) if trained else torch.nn.Buffer(tensor))
        self._places[name] = path, last

    def _held(self, name: str) -> torch.Tensor:
        path, last = self._places[name]
        return getattr(self.get_submodule(".".join(path)), last)

    def _passes_for(self, wrt: tuple[str, ...]) -> Passes:
        if wrt not in self.passes:
            check_steps(self._steps if wrt else ())
            ws = Workspace(self._graph, self._name, sizes=self._sizes, machine=self._machine)
            self.passes[wrt] = Passes(ws, wrt, self._threads or torch.get_num_threads())
        return self.passes[wrt]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._signature.training not in (None, self.training):
            traced, wanted = ("training", "eval") if self._signature.training else ("evaluation", "train")
            raise InputError(
                f"{self._name} was traced in {traced} mode; for the other, call {wanted}() on the original, "
                "load this module's state_dict into it, and import it again"
            )
        given = {
            name: torch.as_tensor(each) for name, each in self._signature.feed(self._graph, *args, **kwargs).items()
        }
        tensors = given | {name: self._held(name) for name in self._places}
        for name in self._written.intersection(given):
            if other := next((n for n in given if n != name and _overlap(given[name], given[n])), None):
                raise SharedMemory(f"{self._name} writes to {name!r}, which overlaps {other!r}; pass a copy of one")
        if SEED in self._graph.defaults:
            tensors[SEED] = torch.randint(1 << 61, ())
        wrt = tuple(name for name, each in tensors.items() if each.requires_grad and torch.is_grad_enabled())
        results = _Step.apply(self._passes_for(wrt), list(tensors), self._written, *tensors.values())
        outputs = dict(zip(self._graph.outputs, results, strict=True))
        for update in self._signature.updates:
            new, old = outputs[update.output], tensors[update.argument]
            if update.argument in given and not (old.is_leaf and old.requires_grad):
                old.copy_(new)
            else:
                old.detach().copy_(new.detach())
        return unflatten(self._signature.result, outputs | tensors)

    def extra_repr(self) -> str:
        return f"{self._name}, {len(self._graph.nodes)} nodes"

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledModule":
        """The weights are copied, as for a moving average of them. The graph and its code never change."""
        shared = (self._graph, self._signature, self._steps, self.passes)
        memo.update({id(each): each for each in shared})
        twin = memo[id(self)] = object.__new__(CompiledModule)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin
