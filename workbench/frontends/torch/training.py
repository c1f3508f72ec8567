"""What the ONNX exporter would lose, because it is made for inference.

It exports batch normalisation with its running statistics even in training mode, drops the dropout within attention,
and forgets whatever only changes a gradient: `detach`, `no_grad` and an embedding's padding row.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from workbench.errors import ModelError
from workbench.frontends.onnx import lowers
from workbench.ops import Tensor, pointwise
from workbench.transforms.gradients.scalars import detached

_DOMAIN = "workbench"
_DETACHES = (torch.detach, torch.Tensor.detach)
_DATA = torch.Tensor.data.__get__  # type: ignore[attr-defined]
_AUGMENTED = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


@lowers("Detach", domain=_DOMAIN)
def detach(x: Tensor) -> Tensor:
    return pointwise("detach", detached, x)


def _without_slope(x: torch.Tensor) -> torch.Tensor:
    return torch.onnx.ops.symbolic(f"{_DOMAIN}::Detach", [x.detach()], dtype=x.dtype, shape=x.shape, version=1)


def _share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def _batch_norm(call: dict[str, Any]) -> torch.Tensor | None:
    if not call["training"]:
        return None
    x, momentum = call["input"], call["momentum"]
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    axes, by_channel = [0, *range(2, x.ndim)], [-1, *[1] * (x.ndim - 2)]
    mean = wide.mean(axes, keepdim=True)
    centred = wide - mean
    variance = (centred * centred).mean(axes, keepdim=True)
    count = x.numel() // x.shape[1]
    for running, measured in ((call["running_mean"], mean), (call["running_var"], variance * count / (count - 1))):
        if running is not None:
            running.copy_(running * (1 - momentum) + _without_slope(measured).reshape(-1) * momentum)
    result = centred / torch.sqrt(variance + call["eps"])
    if call["weight"] is not None:
        result = result * call["weight"].reshape(by_channel)
    return (result if call["bias"] is None else result + call["bias"].reshape(by_channel)).to(x.dtype)


def _instance_norm(call: dict[str, Any]) -> None:
    if call["use_input_stats"] and call["running_mean"] is not None:
        raise ModelError("instance normalisation that tracks running statistics can be imported only after eval()")


def _embedding(call: dict[str, Any]) -> torch.Tensor | None:
    if call["scale_grad_by_freq"] or call["max_norm"] is not None:
        raise ModelError("an embedding with scale_grad_by_freq or max_norm cannot be imported")
    if call["padding_idx"] is None or not call["weight"].requires_grad:
        return None
    rows = functional.embedding(call["input"], call["weight"])
    is_padding = call["input"] == call["padding_idx"] % len(call["weight"])
    return torch.where(is_padding.unsqueeze(-1), _without_slope(rows), rows)


# Each takes a call's arguments by name, and gives its result, or None if the exporter does it justice.
_RESPELLED: dict[Callable[..., Any], Callable[[dict[str, Any]], torch.Tensor | None]] = {
    functional.batch_norm: _batch_norm,
    functional.instance_norm: _instance_norm,
    functional.embedding: _embedding,
}


class KeepTraining(TorchFunctionMode):
    """While a module is traced, spell these things out. With `frozen` weights, a custom backward pass may be lost."""

    def __init__(self, frozen: bool) -> None:
        super().__init__()
        self.frozen = frozen
        self._cut_off: dict[int, torch.Tensor] = {}  # by identity, as == compares elements
        self._marks: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func, kwargs = torch.Tensor.detach if func == _DATA else func, kwargs or {}
        # The forward pass of a custom function, and nothing else, runs with both kinds of autograd off.
        custom = not torch._C._is_fwd_grad_enabled() or getattr(func, "__name__", "") == "autograd_function_apply"
        if custom and not self.frozen:
            raise ModelError(
                "it uses a custom torch.autograd.Function, whose backward pass cannot be imported; "
                "for inference, pass frozen=True"
            )
        args, kwargs = self._resolved(func, args, kwargs)
        result = None
        if func in _RESPELLED:
            call = inspect.signature(func).bind(*args, **kwargs)
            call.apply_defaults()
            result = _RESPELLED[func](call.arguments)
        result = func(*args, **kwargs) if result is None else result
        if func in _DETACHES or not (torch.is_grad_enabled() or custom):
            given = {id(each) for each in pytree.tree_leaves((args, kwargs))}
            results = [each for each in pytree.tree_leaves(result) if isinstance(each, torch.Tensor)]
            self._cut_off |= {id(each): each for each in results if id(each) not in given}
        return result

    def _resolved(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """A tensor without a slope is marked where it is read, as writing to it must still reach what it views."""
        name = getattr(func, "__name__", "")
        if not torch.is_grad_enabled() or name == "__get__":
            return args, kwargs
        if name not in _AUGMENTED and (not name.endswith("_") or name.endswith("__")):
            return self.marked(args), self.marked(kwargs)
        if isinstance(args[0], torch.Tensor) and any(_share_memory(args[0], mark) for mark in self._marks):
            raise ModelError(f"it calls {name} on a view of a detached tensor, which cannot be imported")
        return (args[0], *self.marked(args[1:])), self.marked(kwargs)

    def _mark(self, x: torch.Tensor) -> torch.Tensor:
        if id(x) not in self._cut_off or not x.is_floating_point():
            return x
        self._marks.append(_without_slope(x))
        return self._marks[-1]

    def marked(self, values: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, self._mark, values)


def restore_attention_dropout(graph: onnx_ir.Graph) -> None:
    """It is exported with a ratio, but without the flag that turns it on."""
    for node in list(graph):
        if node.op_type == "Dropout" and (len(node.inputs) == 2 or (len(node.inputs) == 3 and node.inputs[2] is None)):
            flag = onnx_ir.node("Constant", [], {"value": onnx_ir.tensor(np.array(True))})
            graph.insert_before(node, flag)
            flag.outputs[0].name = f"{node.outputs[0].name}_training"
            node.resize_inputs(3)
            node.replace_input_with(2, flag.outputs[0])
