"""Comparing an import with the module itself, since PyTorch's exporter gets some calls wrong without a word."""

import torch

from workbench.backends.reference import ReferenceProgram
from workbench.errors import CompileError, ModelError
from workbench.frontends.torch.arrays import to_array, to_tensor
from workbench.frontends.torch.exporter import Tensors
from workbench.ir import Graph
from workbench.ir.types import is_float

# Relative and absolute, by the bytes of the narrowest float that is computed with.
_TOLERANCES = {2: (0.1, 1e-5), 4: (1e-3, 1e-5), 8: (1e-9, 1e-11)}
_STRAY_SHARE = 0.01  # rounding may put so many elements on the other side of a threshold


class WrongImport(ModelError):
    """The imported graph does not compute what the module does."""


def _fault(found: torch.Tensor, expected: torch.Tensor, tolerance: float, noise: float) -> str:
    """Integers are left out, as they may be positions among equal values."""
    if found.shape != expected.shape:
        return f"has the shape {list(found.shape)}, not {list(expected.shape)}"
    if not expected.is_floating_point() or not expected.numel():
        return ""
    found, expected = found.double(), expected.double()
    typical = float(expected.nan_to_num(0, 0, 0).abs().median())
    differs = ~torch.isclose(found, expected, tolerance, tolerance * typical + noise, equal_nan=True)
    if differs.double().mean() <= _STRAY_SHARE:
        return ""
    first = differs.nonzero()[0].tolist()
    return f"is {found[*first]:.6g} at {first}, not {expected[*first]:.6g}"


def check_import(graph: Graph, inputs: Tensors, expected: Tensors) -> None:
    """Against the module's own results for the examples."""
    try:
        program = ReferenceProgram(graph)
    except CompileError:  # it can still be looked at, and compiling says what is missing
        return
    found = program({name: to_array(name, each.cpu()) for name, each in inputs.items()})
    types = (value.type for value in graph.values.values())
    widths = (each.dtype.itemsize for each in types if is_float(each.dtype) and each.rank)
    tolerances = _TOLERANCES[min(_TOLERANCES.keys() & widths, default=4)]
    for (name, wanted), array in zip(expected.items(), found.values(), strict=False):
        if fault := _fault(to_tensor(array), wanted.cpu(), *tolerances):
            raise WrongImport(
                f"the import differs from the module on the examples: {name!r} {fault}. PyTorch's exporter may have "
                "got a call wrong. If the result depends that much on rounding, pass other examples or check=False"
            )
