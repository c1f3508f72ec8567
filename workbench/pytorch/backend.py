"""Running the graphs that `torch.compile` captures."""

from collections.abc import Callable
from typing import Any

import torch

from workbench.pytorch.importing import open_module
from workbench.pytorch.module import CompiledModule


class _Captured(torch.nn.Module):
    """A captured graph takes sizes and numbers beside its tensors; this takes the tensors alone."""

    def __init__(self, module: torch.fx.GraphModule, arguments: Callable[..., list[Any]]) -> None:
        super().__init__()
        self.captured, self.arguments = module, arguments

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.captured(*self.arguments(*tensors))


class CapturedGraph:
    """Weights and buffers arrive as arguments, so they are shared with the model.

    The graph is imported at its first call, as the exporter cannot trace while `torch.compile` is tracing.
    """

    def __init__(self, module: torch.fx.GraphModule) -> None:
        self.module = module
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
        self.compiled: dict[tuple[Any, ...], CompiledModule] = {}

    def _compile(self, args: tuple[Any, ...], frozen: bool) -> CompiledModule:
        numbers = {place: args[place] for place in self.numbers}

        def arguments(*tensors: torch.Tensor) -> list[Any]:
            found = numbers | dict(zip(self.tensors, tensors, strict=True))
            found |= {place: tensors[number].shape[d] for place, (number, d) in self.sizes.items()}
            return [found[place] for place in sorted(found)]

        examples = tuple(args[place] for place in self.tensors)
        ws = open_module(_Captured(self.module, arguments), examples, self.dynamic, frozen, None, any_mode=True)
        return CompiledModule(ws, None, None)

    def __call__(self, *args: Any) -> Any:
        key = (not torch.is_grad_enabled(), *(args[place] for place in self.numbers))
        if key not in self.compiled:
            self.compiled[key] = self._compile(args, frozen=key[0])
        return self.compiled[key](*(args[place] for place in self.tensors))
