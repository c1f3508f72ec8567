"""A trace follows one side of each `if` on a size. The exporter forgets the conditions; here they are kept."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod

from workbench.errors import ModelError
from workbench.ir import Int, Requirement, Symbol
from workbench.ir.integers import maximum, minimum, product, total


def _power(base: Int, exponent: int) -> Int:
    return product([base] * exponent)


_FUNCTIONS: dict[str, Callable[..., Int]] = {
    "Add": lambda *terms: total(terms),
    "Mul": lambda *factors: product(factors),
    "Pow": _power,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": lambda *values: reduce(minimum, values),
    "Max": lambda *values: reduce(maximum, values),
}
_RELATIONS: dict[str, Callable[[Int, Int], tuple[Int, str, Int]]] = {
    "==": lambda a, b: (a, "==", b),
    "!=": lambda a, b: (1, "<=", maximum(a - b, b - a)),
    "<=": lambda a, b: (a, "<=", b),
    "<": lambda a, b: (a + 1, "<=", b),
    ">=": lambda a, b: (b, "<=", a),
    ">": lambda a, b: (b + 1, "<=", a),
}
_NOT_THE_MODULE = (Path(torch.__file__).parent, Path(__file__).parent)


def _shapes_the_trace(condition: Any) -> bool:
    """Of PyTorch's own tests, those that fix a size, a count or a remainder do, as in `split`.

    Its others check what our operators check too, or look at strides and at sizes of 0 or 1 to choose a layout.
    """
    if condition.is_Equality or condition.has(Mod, PythonMod):
        return True
    is_bound = condition.is_Relational and condition.rel_op != "!="
    return is_bound and condition.has(FloorDiv) and not any(side in (0, 1) for side in condition.args)


def _integer(expression: Any, symbols: Mapping[Any, Symbol]) -> Int:
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return symbols[expression]
    return _FUNCTIONS[type(expression).__name__](*(_integer(arg, symbols) for arg in expression.args))


def size_requirements(
    traced: torch.export.ExportedProgram, dynamic: Sequence[Mapping[int, str]]
) -> Iterator[Requirement]:
    """What the trace assumed of the sizes. `dynamic` names them, for each input in turn."""
    placeholders = {node.name: node.meta["val"] for node in traced.graph.find_nodes(op="placeholder")}
    examples = [placeholders[name] for name in traced.graph_signature.user_inputs]
    extents = [(x.shape[d], name) for x, names in zip(examples, dynamic, strict=True) for d, name in names.items()]
    # `_expr` is the symbol as it was made, before any guard equated it with another.
    symbols = {extent.node._expr: Symbol(name) for extent, name in extents}
    for guard in extents[0][0].node.shape_env.guards if extents else ():
        frame = guard.sloc.framework_loc
        is_own = not any(Path(frame.filename).is_relative_to(folder) for folder in _NOT_THE_MODULE)
        if not (is_own or _shapes_the_trace(guard.expr)):
            continue
        where = f"{Path(frame.filename).name}:{frame.lineno}" if is_own else f"PyTorch's {frame.name}"
        try:
            sides = _RELATIONS[guard.expr.rel_op](*(_integer(side, symbols) for side in guard.expr.args))
        except (AttributeError, KeyError):
            if not is_own:
                continue
            raise ModelError(f"{where} branches on a dynamic size, in a way that cannot be checked later") from None
        yield Requirement(*sides, f"{where} takes another branch than it was traced with")
