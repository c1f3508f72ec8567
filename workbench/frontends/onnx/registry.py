"""Which function lowers which ONNX operator.

A lowering takes the node's inputs as positional tensors (None for an omitted one) and its attributes as keywords.
It may also ask for `graph` (the builder) or `output_count`.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from workbench.errors import ModelError
from workbench.ir import Int
from workbench.ops import Tensor
from workbench.ops.elements import known_array, known_integers

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Lowering:
    since: int
    function: Callable[..., Tensor | Sequence[Tensor]]

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)


_LOWERINGS: dict[tuple[str, str], dict[int, Lowering]] = {}


def lowers(*names: str, since: int = 1, domain: str = "") -> Callable[[Function], Function]:
    """Register a function as the meaning of these operators from opset `since`, until a later registration."""

    def register(function: Function) -> Function:
        for name in names:
            _LOWERINGS.setdefault((domain, name), {})[since] = Lowering(since, function)
        return function

    return register


def find_lowering(domain: str, name: str, opset: int) -> Lowering | None:
    versions = _LOWERINGS.get((domain, name), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


def sizes_in(given: Tensor | Sequence[int]) -> list[Int]:
    """Integers that an operator takes as an attribute in old opsets and as an input in new ones."""
    if not isinstance(given, Tensor):
        return list(given)
    if (found := known_integers(given)) is None:
        raise ModelError(f"{given.name!r} sets a shape, so it must follow from constants and sizes, but it is data")
    return found


def integers_in(given: Tensor | Sequence[int]) -> list[int]:
    found = sizes_in(given)
    if symbolic := [each for each in found if not isinstance(each, int)]:
        raise ModelError(f"an axis or a step must be a constant, but one is {symbolic[0]}")
    return [each for each in found if isinstance(each, int)]


def number_in(tensor: Tensor) -> Any:
    if (array := known_array(tensor)) is None:
        raise ModelError(f"{tensor.name!r} must be a constant")
    return array.item()
