"""Keeping what only changes a gradient, which the ONNX exporter forgets: `detach`, `no_grad` and writes under them."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from workbench.errors import ModelError
from workbench.frontends.torch.respelling import respelled, without_slope

_DETACHES = (torch.detach, torch.Tensor.detach)
_DATA, _SET_DATA = torch.Tensor.data.__get__, torch.Tensor.data.__set__  # type: ignore[attr-defined]
_COPIES = (torch.tensor, torch.Tensor.new_tensor)  # given a tensor, these detach it too
_WRITES = re.compile(r"[^_].*_|__(setitem|iadd|isub|imul|itruediv|ifloordiv|imod|ipow)__")
_KEEPS_ELEMENTS = ("detach_", "requires_grad_", "squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_")


def _with_slope_of(x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return without_slope(x) + torch.where(other.isfinite(), other - without_slope(other), 0)


def _floats(values: Any) -> list[torch.Tensor]:
    return [each for each in pytree.tree_leaves(values) if isinstance(each, torch.Tensor) and each.is_floating_point()]


def _written(name: str, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """The tensor that a call changes in place."""
    found = args[0] if args and (_WRITES.fullmatch(name) or kwargs.get("inplace")) else kwargs.get("out")
    return found if isinstance(found, torch.Tensor) else None


def _memory(x: torch.Tensor) -> int:
    return id(x.untyped_storage())


class KeepTraining(TorchFunctionMode):
    """While a module is traced, spell these things out, and the calls that the exporter gets wrong.

    With `frozen` weights, a custom backward pass may be lost.
    """

    def __init__(self, frozen: bool, parameters: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.frozen, self._parameters = frozen, list(parameters)
        self._cut_off: dict[int, torch.Tensor] = {}  # by identity, as == compares elements
        self._slopes: dict[int, torch.Tensor] = {}  # for one that was then written to, a tensor with its new slope
        self._slopeless: set[int] = set()  # memory that only such tensors view
        self._marks: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func, kwargs = torch.Tensor.detach if func == _DATA else func, kwargs or {}
        name = getattr(func, "__name__", "")
        # The forward pass of a custom function, and nothing else, runs with both kinds of autograd off.
        custom = not torch._C._is_fwd_grad_enabled() or name == "autograd_function_apply"
        if (custom or name == "register_hook") and not self.frozen:
            what = "a custom torch.autograd.Function" if custom else "a hook on a tensor"
            raise ModelError(f"it uses {what}, whose backward pass cannot be imported; for inference, pass frozen=True")
        if func == _SET_DATA:
            raise ModelError("it assigns to a tensor's .data, which tracing does not see; use .data.copy_(value)")
        if (target := _written(name, args, kwargs)) is not None:
            return self._write(func, target, args, kwargs, custom)
        # A tensor without a slope is marked where it is read, as writing to it must still reach what it views.
        if torch.is_grad_enabled() and name != "__get__":
            args, kwargs = self.marked((args, kwargs))
        result = respelled(func, args, kwargs)
        copies = func in _COPIES and _floats((args[-1:], kwargs))
        if func in _DETACHES or copies or not (torch.is_grad_enabled() or custom):
            given = _floats((args, kwargs))
            made = [each for each in _floats(result) if not any(each is other for other in given)]
            self._cut_off |= {id(each): each for each in made}
            self._slopeless |= {_memory(each) for each in made} - {_memory(each) for each in given}
        return result

    def _write(self, func: Any, target: torch.Tensor, args: Any, kwargs: dict[str, Any], custom: bool) -> Any:
        """Under `no_grad`, or through a detached tensor, a write changes the values in memory but not their slope."""

        def call(into: torch.Tensor) -> Any:
            def operand(x: torch.Tensor) -> torch.Tensor:
                return into if x is target else self._mark(x) if torch.is_grad_enabled() else x

            new_args, new_kwargs = pytree.tree_map_only(torch.Tensor, operand, (args, kwargs))
            return func(*new_args, **new_kwargs)

        if func.__name__ == "detach_":
            self._cut_off |= {id(each): each for each in _floats(target)}
            self._slopes.pop(id(target), None)
            return target
        if _memory(target) in map(_memory, self._marks):
            raise ModelError(f"it calls {func.__name__} on a view of a detached tensor, which cannot be imported")
        if func.__name__ in _KEEPS_ELEMENTS:
            if id(target) in self._slopes:
                call(self._slopes[id(target)])
            return call(target)
        if _memory(target) in map(_memory, self._parameters):
            raise ModelError(f"it writes to a parameter, with {func.__name__}; do that outside forward")
        is_detached = id(target) in self._cut_off
        if custom or not target.is_floating_point() or (torch.is_grad_enabled() and not is_detached):
            return call(target)
        if torch.is_grad_enabled():
            call(sloped := self._mark(target).clone())
            self._slopes[id(target)] = sloped
        if _memory(target) in self._slopeless:
            return call(target)
        before, result = target.clone(), call(target)
        target.copy_(_with_slope_of(target, before))
        return result

    def _mark(self, x: torch.Tensor) -> torch.Tensor:
        if id(x) not in self._cut_off:
            return x
        self._marks.append(_with_slope_of(x, self._slopes[id(x)]) if id(x) in self._slopes else without_slope(x))
        return self._marks[-1]

    def marked(self, values: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, self._mark, values)
