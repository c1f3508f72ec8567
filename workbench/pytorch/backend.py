"""Running the graphs that `torch.compile` captures."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch

from workbench.errors import UnmetRequirement
from workbench.pytorch.checking import WrongImport
from workbench.pytorch.importing import open_module
from workbench.pytorch.module import CompiledModule, SharedMemory


class _Result:
    """A compiled module gives fresh row-major tensors. This carries one of a captured graph's results as such."""

    def __init__(self, node: Any, arguments: list[Any]) -> None:
        example = node.meta.get("example_value") if isinstance(node, torch.fx.Node) else None
        # As after `self.steps += 1`.
        self.argument = next((place for place, each in enumerate(arguments) if each is example), None)
        self.is_size = isinstance(example, torch.SymInt)
        order = example.dim_order() if isinstance(example, torch.Tensor) else ()
        self.order = None if list(order) == sorted(order) else order  # a later `view` relies on it

    def packed(self, value: Any) -> Any:
        return torch.full((), value) if self.is_size else value.permute(self.order) if self.order else value

    def unpacked(self, value: Any, args: tuple[Any, ...]) -> Any:
        if self.argument is not None:
            return args[self.argument]
        if self.order:
            return value.movedim(tuple(range(value.ndim)), self.order)
        return int(value) if self.is_size else value


class _Captured(torch.nn.Module):
    """A captured graph takes sizes and numbers beside its tensors; this takes the tensors alone."""

    def __init__(
        self, module: torch.fx.GraphModule, arguments: Callable[..., list[Any]], results: list[_Result]
    ) -> None:
        super().__init__()
        self.captured, self.arguments, self.results = module, arguments, results

    def forward(self, *tensors: torch.Tensor) -> Any:
        return tuple(map(_Result.packed, self.results, self.captured(*self.arguments(*tensors))))


def _tensors_of(nodes: Iterable[torch.fx.Node]) -> list[torch.Tensor]:
    return [each for node in nodes if isinstance(each := node.meta.get("example_value"), torch.Tensor)]


def _returns_a_view(graph: torch.fx.Graph) -> bool:
    """Whether a result shares its memory with an argument or another result. Later code may write through it."""
    arguments = _tensors_of(graph.find_nodes(op="placeholder"))
    results = [each for each in _tensors_of(graph.output_node().all_input_nodes) if id(each) not in map(id, arguments)]
    sharers = Counter(id(each.untyped_storage()) for each in (*results, *arguments))
    return any(sharers[id(each.untyped_storage())] > 1 for each in results)


class CapturedGraph:
    """Weights and buffers arrive as arguments, so they are shared with the model.

    The graph is imported at its first call, as the exporter cannot trace while `torch.compile` is tracing.
    """

    def __init__(self, module: torch.fx.GraphModule) -> None:
        self.module, self.returns_a_view = module, _returns_a_view(module.graph)
        examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
        self.tensors = [place for place, each in enumerate(examples) if isinstance(each, torch.Tensor)]
        self.dynamic: dict[str, dict[int, str]] = {}
        holders: dict[str, tuple[int, int]] = {}  # the tensor and the dimension that give each size
        for number, place in enumerate(self.tensors):
            for d, extent in enumerate(examples[place].shape):
                if isinstance(extent, torch.SymInt) and not extent.node.expr.is_number:
                    first = holders.setdefault(str(extent), (number, d))
                    self.dynamic.setdefault(f"tensors.{number}", {})[d] = f"size{list(holders.values()).index(first)}"
        numbers = {place: str(each) for place, each in enumerate(examples) if place not in self.tensors}
        self.sizes = {place: holders[text] for place, text in numbers.items() if text in holders}
        self.numbers = [place for place in numbers if place not in self.sizes]
        returned: Any = module.graph.output_node().args[0]
        self.results = [_Result(node, examples) for node in returned]
        self.compiled: dict[tuple[Any, ...], CompiledModule | None] = {}

    def _compile(self, args: tuple[Any, ...], frozen: bool) -> CompiledModule | None:
        numbers = {place: args[place] for place in self.numbers}

        def arguments(*tensors: torch.Tensor) -> list[Any]:
            found = numbers | dict(zip(self.tensors, tensors, strict=True))
            found |= {place: tensors[number].shape[d] for place, (number, d) in self.sizes.items()}
            return [found[place] for place in sorted(found)]

        examples = tuple(args[place] for place in self.tensors)
        captured = _Captured(self.module, arguments, self.results)
        try:
            ws = open_module(captured, examples, self.dynamic, frozen, None, any_mode=True)
        except WrongImport:
            return None
        return CompiledModule(ws, None, None)

    def _left_to_pytorch(self, reason: str, args: tuple[Any, ...]) -> Any:
        warnings.warn(f"workbench leaves a captured graph to PyTorch, as {reason}", RuntimeWarning, stacklevel=2)
        return self.module(*args)

    def __call__(self, *args: Any) -> Any:
        if self.returns_a_view:
            return self._left_to_pytorch("it returns a view of an argument or of another result", args)
        key = (not torch.is_grad_enabled(), *(args[place] for place in self.numbers))
        if key not in self.compiled:
            self.compiled[key] = self._compile(args, frozen=key[0])
        if (compiled := self.compiled[key]) is None:
            return self._left_to_pytorch("its import gives other results", args)
        try:
            results = compiled(*(args[place] for place in self.tensors))
        except SharedMemory:
            return self._left_to_pytorch("it writes to an argument that overlaps another", args)
        except UnmetRequirement as unmet:
            return self._left_to_pytorch(f"its import does not suit these sizes ({unmet})", args)
        return tuple(each.unpacked(value, args) for each, value in zip(self.results, results, strict=True))
