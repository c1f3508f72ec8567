"""Which function lowers which ONNX operator.

A lowering takes the node's inputs as positional tensors (None for an omitted one) and its attributes as keywords.
It may also ask for `graph` (the builder), `output_count`, `wants_more` (whether any output but the first has a name),
`site` (a `scope.Site`, to lower subgraphs), or `trip` (a number that differs on each trip of the loops around the
node; None outside any).
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from workbench.errors import ModelError
from workbench.ir import Int
from workbench.ir.regions import DYNAMIC
from workbench.ops import Tensor
from workbench.ops.elements import folded_array, known_array, known_integers
from workbench.signatures import signature_of


@dataclass(frozen=True)
class Lowering:
    since: int
    function: Callable[..., Tensor | Sequence[Tensor]]

    @cached_property
    def signature(self) -> inspect.Signature:
        return signature_of(self.function)

    def refusal(self, inputs: Sequence[Tensor | None], attributes: dict[str, Any]) -> str:
        """Why the function cannot be called with these, if it cannot."""
        try:
            self.signature.bind(*inputs, **attributes)
        except TypeError as error:
            return str(error)
        return ""


_LOWERINGS: dict[tuple[str, str], dict[int, Lowering]] = {}


def lowers[Function: Callable[..., Any]](
    *names: str, since: int = 1, domain: str = ""
) -> Callable[[Function], Function]:
    """Register a function as the meaning of these operators from opset `since`, until a later registration."""

    def register(function: Function) -> Function:
        for name in names:
            _LOWERINGS.setdefault((domain, name), {})[since] = Lowering(since, function)
        return function

    return register


def registered() -> dict[tuple[str, str], dict[int, Lowering]]:
    """For each domain and name, the lowerings by the opset from which they hold."""
    return {operator: dict(versions) for operator, versions in _LOWERINGS.items()}


def find_lowering(domain: str, name: str, opset: int) -> Lowering | None:
    versions = _LOWERINGS.get((domain, name), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


class NeedsValue(ModelError):
    """A lowering needs a value, or else a size, that is not known yet. The node is then lowered when it is."""

    def __init__(self, tensor: Tensor | None = None, reason: str = "") -> None:
        super().__init__(reason or f"{repr(tensor.name) if tensor else 'a size'} is not known before the model runs")
        self.tensor = tensor


def require_tensors(inputs: Sequence[Tensor | None]) -> None:
    """Wait until each of these is known to be a tensor of numbers, with a rank."""
    for tensor in inputs:
        if tensor is not None and tensor.type == DYNAMIC:
            raise NeedsValue(None, f"it takes tensors of numbers, and {tensor.name!r} is not one")


def sizes_in(given: Tensor | Sequence[Int]) -> list[Int]:
    """Integers that an operator takes as an attribute in old opsets and as an input in new ones."""
    if not isinstance(given, Tensor):
        return list(given)
    found = known_integers(given)
    return [int(each) for each in array_in(given).flat] if found is None else found


def integers_in(given: Tensor | Sequence[Int]) -> list[int]:
    """Like `sizes_in`, for a lowering that cannot work with symbols. `integers_in(x.shape)` asks for a fixed shape."""
    found = sizes_in(given)
    if not all(isinstance(each, int) for each in found):
        raise NeedsValue(given if isinstance(given, Tensor) else None)
    return [each for each in found if isinstance(each, int)]


def array_in(tensor: Tensor) -> np.ndarray:
    """The value of an input that decides what the node means. Callers must not write to it."""
    if (array := known_array(tensor)) is None and (array := folded_array(tensor)) is None:
        raise NeedsValue(tensor)
    return array


def number_in(tensor: Tensor) -> Any:
    if (array := array_in(tensor)).size != 1:
        raise ModelError(f"{tensor.name!r} must be one number, but it is {tensor.type}")
    return array.item()
