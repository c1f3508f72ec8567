"""Giving a function traced stand-ins for the arrays that it finds in its globals and its closure.

A real array cannot be indexed by a traced one, as in `TABLE[tokens]`. The user's own function and namespaces stay
untouched: a copy of the function runs, which sees each name through `adapted`.
"""

import dis
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np

from workbench.frontends.numpy.array import foreign
from workbench.frontends.numpy.creation import WRAPPER_BY_ID
from workbench.frontends.numpy.recorder import active
from workbench.frontends.numpy.source import is_users


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of the code, and of the functions defined within it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def cell_value(cell: CellType, if_empty: Any = None) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return if_empty


def is_users_function(value: Any, package: str) -> bool:
    return type(value) is FunctionType and is_users(value.__code__.co_filename, value.__globals__, package)


class _Globals(dict[str, Any]):
    """The interpreter calls `__getitem__` on a subclass of dict. It reads `__name__` and the like directly."""

    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__(real)
        self.real = real

    def __getitem__(self, name: str) -> Any:
        return adapted(self.real[name])


def adapted(value: Any) -> Any:
    if (graph := active()) is None:
        return value
    session = graph.session
    if id(value) not in session.captured:
        if type(value) in (np.ndarray, np.memmap) and value.dtype.kind in "biuf":
            session.captured[id(value)] = value, foreign(value)
        elif is_users_function(value, session.package) and type(value.__globals__) is dict:
            _copy_function(value, session.captured)
        else:
            return WRAPPER_BY_ID.get(id(value), value)
    return session.captured[id(value)][1]


def _copy_function(function: FunctionType, captured: dict[int, Any]) -> None:
    code = function.__code__
    stores = [each for each in instructions(code) if each.opname.startswith(("STORE_", "DELETE_"))]
    # What the function rebinds must stay the real thing, for others to see.
    rebinds_global = any(each.opname.endswith("_GLOBAL") for each in stores)
    rebound = {each.argval for each in stores if each.opname.endswith("_DEREF")}
    real_cells = function.__closure__ or ()
    cells = tuple(
        CellType() if name not in rebound and _is_to_adapt(cell_value(cell)) else cell
        for name, cell in zip(code.co_freevars, real_cells, strict=True)
    )
    namespace = function.__globals__ if rebinds_global else _Globals(function.__globals__)
    copy = FunctionType(code, namespace, function.__name__, None, cells)
    copy.__dict__ = function.__dict__
    captured[id(function)] = function, copy  # before its cells, one of which may hold the function itself
    copy.__defaults__ = tuple(map(adapted, function.__defaults__ or ()))
    copy.__kwdefaults__ = {name: adapted(value) for name, value in (function.__kwdefaults__ or {}).items()}
    for cell, real in zip(cells, real_cells, strict=True):
        if cell is not real:
            cell.cell_contents = adapted(real.cell_contents)


def _is_to_adapt(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap, FunctionType) or id(value) in WRAPPER_BY_ID
