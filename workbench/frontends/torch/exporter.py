"""From a module to a graph, in which every tensor that the module trains or writes to is an input."""

import logging
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import onnx_ir
import torch

from workbench.errors import ModelError, WorkbenchError
from workbench.frontends.onnx import import_model
from workbench.frontends.torch.arithmetic import SIZE_TRANSLATIONS
from workbench.frontends.torch.arrays import to_array
from workbench.frontends.torch.formulas import FORMULA_TRANSLATIONS
from workbench.frontends.torch.guards import size_requirements
from workbench.frontends.torch.respelling import (
    refuse_ignored_arguments,
    restore_attention_dropout,
    restore_float64_literals,
)
from workbench.frontends.torch.training import KeepTraining
from workbench.ir import Graph, GraphBuilder, Requirement, Stored
from workbench.ir.kernel import unused_names

type Tensors = dict[str, torch.Tensor]
type Dynamic = Mapping[str, Mapping[int, str]]  # for an input, the name of the size along some of its dimensions
type Traced = tuple[torch.onnx.ONNXProgram, list[Requirement]]

_SCOPES = "pkg.torch.onnx.name_scopes"
_HELD = "module"  # the attribute of the wrapper, which the exporter puts before every name


@dataclass(frozen=True)
class Exported:
    graph: Graph
    updates: dict[str, str]  # for each input or buffer that is written to, the output with its final value


class _Flat(torch.nn.Module):
    """Takes and gives plain tensors. The exporter drops writes, so all that could be written to is returned too."""

    def __init__(self, module: torch.nn.Module, call: Callable[[Tensors], Tensors], names: list[str], frozen: bool):
        super().__init__()
        self.add_module(_HELD, module)
        self.call, self.names, self.frozen = call, names, frozen
        self.seen: Callable[[list[str]], None] = (results := list[str]()).extend
        self.results = lambda: list(dict.fromkeys(results))  # a closure, as tracing restores the attributes
        self.note_assigned: Callable[[Iterable[str]], None] = (assigned := set[str]()).update
        self.assigned = assigned.copy  # the buffers that `forward` replaces by other tensors

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        before = dict(self.named_buffers())
        with (mode := KeepTraining(self.frozen, self.parameters())):
            results = self.call(dict(zip(self.names, tensors, strict=True)))
        self.seen(list(results))
        self.note_assigned(name for name, each in self.named_buffers() if each is not before.get(name))
        return tuple(each.clone() for each in (*mode.marked(list(results.values())), *tensors, *self.buffers()))


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of training mode, which is dealt with here, and of packages that it could do without."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def _export(flat: _Flat, inputs: Tensors, dynamic: Dynamic) -> Traced:
    shapes = tuple(dict.fromkeys(dynamic.get(name, ()), torch.export.Dim.DYNAMIC) for name in inputs)
    # Copies, as tracing takes tensors that share memory to be one input. A `view` may rely on their strides.
    examples = tuple(each.detach().clone() for each in inputs.values())
    # Otherwise an example with a batch of 1 would fix that size.
    any_size = torch.fx.experimental._config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    try:
        with _quietly(), torch.enable_grad(), any_size:
            traced = torch.export.export(flat, examples, dynamic_shapes=(shapes,) if dynamic else None, strict=False)
            refuse_ignored_arguments(traced)
            ours = SIZE_TRANSLATIONS | FORMULA_TRANSLATIONS
            program = torch.onnx.export(traced, optimize=False, verbose=False, custom_translation_table=ours)
            # Only now, as the exporter traces its decompositions too.
            assumed = list(size_requirements(traced, [dynamic.get(name, {}) for name in inputs]))
    except WorkbenchError as error:
        raise ModelError(f"the module cannot be imported: {error}") from None
    except Exception as error:  # the module's own code runs here, and may raise anything
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = " ".join(str(cause).strip().splitlines()[:3])
        raise ModelError(f"PyTorch cannot export the module: {type(cause).__name__}: {reason}") from error
    assert program is not None
    return program, assumed


def _export_for_any_size(flat: _Flat, inputs: Tensors, dynamic: Dynamic) -> Traced:
    """PyTorch may build on a size of 1, if only to spare a copy. A trace of examples twice as large holds for both."""
    sizes = {size: inputs[name].shape[d] for name, dimensions in dynamic.items() for d, size in dimensions.items()}
    first = _export(flat, inputs, dynamic)
    ones = [size for size, extent in sizes.items() if extent == 1]
    if not (stuck := {size for size in ones if not all(each.holds(sizes | {size: 2}) for each in first[1])}):
        return first
    doubled = {
        name: x.repeat([2 if dynamic.get(name, {}).get(d) in stuck else 1 for d in range(x.ndim)])
        for name, x in inputs.items()
    }
    try:
        second = _export(flat, doubled, dynamic)
    except ModelError:  # then the size is tied to another, and stays 1
        return first
    return second if all(each.holds(sizes) for each in second[1]) else first


def _written(flat: _Flat, program: torch.onnx.ONNXProgram) -> list[bool]:
    """For each argument and then each buffer, whether the module changes it."""
    signature = program.exported_program.graph_signature  # type: ignore[union-attr]
    buffers = {id(flat.get_buffer(name)) for name in (*signature.buffers_to_mutate.values(), *flat.assigned())}
    arguments = [name in signature.user_inputs_to_mutate.values() for name in signature.user_inputs]
    return arguments + [id(each) in buffers for each in flat.buffers()]


def _weights(graph: onnx_ir.Graph, module: torch.nn.Module) -> dict[str, onnx_ir.Value]:
    """By the module's own names. Tied weights become one, under the name that `named_parameters` gives."""
    everything = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    first_names = {id(tensor): name for name, tensor in reversed(everything)}
    found: dict[str, onnx_ir.Value] = {}
    for name, tensor in everything:
        value = graph.initializers.get(f"{_HELD}.{name}")
        if value is not None and (first := found.setdefault(first_names[id(tensor)], value)) is not value:
            value.replace_all_uses_with(first)
            del graph.initializers[f"{_HELD}.{name}"]
    return found


def _rename(graph: onnx_ir.Graph, named: dict[str, onnx_ir.Value]) -> None:
    values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    taken = {*named, *(value.name for value in values)}
    for value in values:
        if value.name in named:
            taken.add(name := next(unused_names(str(value.name), taken)))
            value.name = name
    for name, value in named.items():
        value.name = name
    for node in graph.all_nodes():
        if _SCOPES in node.metadata_props:
            node.metadata_props[_SCOPES] = re.sub(rf"'{_HELD}(\.|(?='))", "'", node.metadata_props[_SCOPES])


def import_module(
    module: torch.nn.Module, call: Callable[[Tensors], Tensors], inputs: Tensors, dynamic: Dynamic, *, frozen: bool
) -> Exported:
    """Trace `call`, which runs `module` on named tensors. Weights that require a gradient become parameters."""
    flat = _Flat(module, call, list(inputs), frozen)
    program, assumed = _export_for_any_size(flat, inputs, dynamic)
    graph, results = program.model.graph, flat.results()
    restore_attention_dropout(graph)
    restore_float64_literals(graph)
    weights, buffers = _weights(graph, module), dict(module.named_buffers())
    named = dict(zip(inputs, graph.inputs, strict=True))
    for name, value in named.items():
        value.shape = onnx_ir.Shape([dynamic.get(name, {}).get(d, n) for d, n in enumerate(inputs[name].shape)])
    if shared := named.keys() & weights.keys():
        raise ModelError(f"{min(shared)!r} is the name of both an argument and a weight of the module")
    named |= weights

    outputs: dict[str, onnx_ir.Value] = {}
    for name, value in zip(results, graph.outputs, strict=False):
        outputs[next(unused_names(name, named.keys() | outputs.keys()))] = value
    updates = {}
    finals = list(graph.outputs)[len(results) :]
    for name, value, is_written in zip([*inputs, *buffers], finals, _written(flat, program), strict=True):
        if is_written:
            updates[name] = next(unused_names(f"{name}_updated", named.keys() | outputs.keys()))
            outputs[updates[name]] = value
    graph.outputs.clear()
    graph.outputs.extend(outputs.values())
    _rename(graph, named | outputs)

    state: Tensors = {name: each for name, each in module.named_parameters() if each.requires_grad and not frozen}
    state |= {name: each for name, each in buffers.items() if name in updates}
    for name in state.keys() & weights.keys():
        del graph.initializers[name]
    graph.inputs.extend(weights[name] for name in state if name in weights)
    builder = GraphBuilder(import_model(onnx_ir.to_proto(program.model))[0])
    builder.prune(list(builder.values))
    for requirement in assumed:
        builder.require(requirement)
    defaults = {name: Stored(to_array(name, each).copy()) for name, each in state.items()}
    for name, default in defaults.items():
        if name not in weights:  # the module never uses it
            builder.add_input(name, default.type)
    # The ONNX model cannot stand in for sizes that break a requirement: it holds only the branches that were traced.
    return Exported(replace(builder.finish(), inputs=(*inputs, *state), defaults=defaults, fallback=None), updates)
