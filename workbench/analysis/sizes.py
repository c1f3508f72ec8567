"""Typical values for symbolic sizes."""

from collections.abc import Iterable, Mapping
from numbers import Integral

from workbench.errors import InputError
from workbench.ir import Graph, Requirement, Sizes, Symbol
from workbench.ir.graph import check_requirements, close_match
from workbench.ir.integers import evaluate

_LARGEST_SIZE = 1 << 40
# Tried in turn for the sizes that were not given, until the model accepts one.
_DEFAULTS = (128, 224, 64, 32, 16, 8, 4, 3, 2, 1, 256, 512)
_SEARCHED = range(1, 4097)


def _is_batch(graph: Graph, symbol: Symbol) -> bool:
    leads = any(graph.type(name).shape[:1] == (symbol,) and graph.type(name).rank > 2 for name in graph.inputs)
    return leads or "batch" in symbol.name.lower()


def _unmet(requirements: Iterable[Requirement], sizes: Sizes) -> list[Requirement]:
    return [each for each in requirements if not each.holds(sizes)]


def _repaired(requirements: list[Requirement], sizes: dict[str, int], free: list[Symbol]) -> dict[str, int] | None:
    """The sizes with one of the `free` ones changed, so that one more requirement holds and none breaks."""
    unmet = _unmet(requirements, sizes)
    for wanted in unmet:
        sides = [value for side in (wanted.left, wanted.right) if (value := evaluate(side, sizes)) > 0]
        for symbol in (each for each in reversed(free) if each in wanted.symbols):
            kept = [wanted, *(each for each in requirements if symbol in each.symbols and each not in unmet)]
            for value in (*_DEFAULTS, *sides, *_SEARCHED):
                changed = {**sizes, symbol.name: value}
                if all(each.holds(changed) for each in kept):
                    return changed
    return None


def _check_given(graph: Graph, given: Sizes) -> None:
    if not isinstance(given, Mapping):
        raise InputError(f"sizes must be a mapping from names to whole numbers, not {given!r}")
    names = [symbol.name for symbol in graph.symbols]
    for name, value in given.items():
        if name not in names:
            known = f"its sizes are {', '.join(names)}" if names else "all its shapes are fixed"
            raise InputError(f"the model has no size {name!r} ({known}){close_match(name, names)}")
        if not isinstance(value, Integral) or not 0 <= int(value) <= _LARGEST_SIZE:
            raise InputError(f"the size {name} must be a whole number from 0 to 2**40, not {value!r}")


def typical_sizes(graph: Graph, given: Sizes, previous: Sizes | None = None) -> dict[str, int]:
    """A value for every symbolic size: the given one, else the previous one, else 1 for a batch and 128 for the rest.

    Those that were not given yield to what the model requires, as far as a search finds values that it accepts.
    Only given sizes are ever refused.
    """
    _check_given(graph, given)
    chosen = {**(previous or {}), **given}
    # The typical value of a size that the graph computes is only a guess, which need not agree with the others.
    requirements = [each for each in graph.requirements if each.symbols.isdisjoint(graph.binders)]
    check_requirements((each for each in requirements if all(s.name in given for s in each.symbols)), given)
    batches = {symbol for symbol in graph.symbols if _is_batch(graph, symbol)}
    tries = [
        {symbol.name: int(chosen.get(symbol.name, batch if symbol in batches else other)) for symbol in graph.symbols}
        for batch, other in [(1, default) for default in _DEFAULTS] + [(default, default) for default in _DEFAULTS]
    ]
    free = [symbol for symbol in graph.symbols if symbol.name not in given]
    # A requirement on several sizes, such as equal height and width, is met soonest by one default for all.
    if (sizes := next((each for each in tries if not _unmet(requirements, each)), None)) is not None:
        return sizes
    sizes = tries[0]
    while better := _repaired(requirements, sizes, free):
        sizes = better
    return sizes
