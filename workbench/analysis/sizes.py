"""Typical values for symbolic sizes."""

from numbers import Integral

from workbench.errors import InputError
from workbench.ir import Graph, Sizes, Symbol
from workbench.ir.graph import close_match

_LARGEST_SIZE = 1 << 40
# Tried in turn for the sizes that were not given, until the model accepts one.
_DEFAULTS = (128, 224, 64, 32, 16, 8, 4, 3, 2, 1, 256, 512)


def _is_batch(graph: Graph, symbol: Symbol) -> bool:
    leads = any(graph.type(name).shape[:1] == (symbol,) and graph.type(name).rank > 2 for name in graph.inputs)
    return leads or "batch" in symbol.name.lower()


def typical_sizes(graph: Graph, given: Sizes) -> dict[str, int]:
    """A value for every symbolic size: the given one, else 1 for a batch and 128 for the rest, if the model allows."""
    names = [symbol.name for symbol in graph.symbols]
    for name, value in given.items():
        if name not in names:
            known = f"its sizes are {', '.join(names)}" if names else "all its shapes are fixed"
            raise InputError(f"the model has no size {name!r} ({known}){close_match(name, names)}")
        if not isinstance(value, Integral) or not 0 <= int(value) <= _LARGEST_SIZE:
            raise InputError(f"the size {name} must be a whole number from 0 to 2**40, not {value!r}")
    refusals = []
    for batch, other in [(1, default) for default in _DEFAULTS] + [(default, default) for default in _DEFAULTS]:
        sizes = {s.name: int(given.get(s.name, batch if _is_batch(graph, s) else other)) for s in graph.symbols}
        try:
            graph.check_sizes(sizes)
        except InputError as error:
            refusals.append(error)
        else:
            return sizes
    raise InputError(f"{refusals[0]}. Give sizes that the model accepts: sizes={{{names[0]!r}: ...}}")
