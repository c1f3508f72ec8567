"""Ufuncs and the other elementwise functions, with NumPy's rules for types."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from workbench.frontends.numpy.array import TracedArray, as_array, deliver
from workbench.frontends.numpy.dispatch import Formula, Traced, implements, is_number, kind_of
from workbench.frontends.numpy.formulas import COMPARISONS, FORMULAS
from workbench.frontends.numpy.recorder import check_dtype
from workbench.frontends.numpy.source import TraceError
from workbench.ir import DType, Scalar
from workbench.ir.scalar import apply, const, select
from workbench.ir.types import BOOL, FLOAT64

_ELEMENTWISE = {
    np.where, np.clip, np.round, np.around, np.isclose, np.nan_to_num, np.astype, np.select, np.sinc, np.result_type,
}  # fmt: skip


def is_elementwise(function: Any) -> bool:
    """Whether it can do without its operands' shapes, and so works on a single element or under a mask."""
    return function in _ELEMENTWISE or (isinstance(function, np.ufunc) and not function.signature)


def operand(value: Any) -> Any:
    as_it_is = (
        value.precedence > 0 if isinstance(value, Traced) else isinstance(value, np.generic | int | float | complex)
    )
    return value if as_it_is else as_array(value)


def _for_promotion(value: Any) -> Any:
    """A dtype, or a Python number where the operand's type yields to the others'."""
    if isinstance(value, Traced):
        return value.dtype.type().item() if value.form == "number" else value.dtype
    return value


@implements(np.result_type, view=True)
def result_type(*operands: Any) -> DType:
    return np.result_type(*map(_for_promotion, operands))


def record(name: str, formula: Formula, operands: Sequence[Any], dtypes: Sequence[DType]) -> Any:
    """Apply a formula to the operands, converted to `dtypes`. Numbers are written into it."""

    def prepared(value: Any, dtype: DType) -> Any:
        check_dtype(dtype)
        if isinstance(value, TracedArray) and not value.shape and (known := value.known) is not None:
            return const(known, dtype)
        # NumPy refuses a Python integer that the type cannot hold.
        return (
            value if isinstance(value, Traced) else const(np.array(value, dtype if is_number(value) else None), dtype)
        )

    def converted(*elements: Scalar) -> Scalar:
        return formula(*(element.cast(dtype) for element, dtype in zip(elements, dtypes, strict=True)))

    kind = kind_of(list(operands))
    kind = TracedArray if kind is Traced else kind
    return kind.pointwise(name, converted, list(map(prepared, operands, dtypes)))


def _loop_types(ufunc: np.ufunc, operands: list[Any], dtype: Any, casting: Any) -> list[DType]:
    def given(value: Any) -> Any:
        value = _for_promotion(value)
        return type(value) if type(value) in (int, float, complex) else np.result_type(value)

    fixed = {} if dtype is None else {"signature": (None,) * ufunc.nin + (np.dtype(dtype),)}
    return list(ufunc.resolve_dtypes((*map(given, operands), None), casting=casting, **fixed))[:-1]  # type: ignore[arg-type]


def _compare_across_signs(formula: Formula, a: Scalar, b: Scalar) -> Scalar:
    """An int64 with a uint64: no type holds both, but a negative number is below every unsigned one."""
    unsigned = np.dtype(np.uint64)
    negative = (a if a.dtype.kind == "i" else b) < 0
    return select(negative, formula(a.cast(FLOAT64), b.cast(FLOAT64)), formula(a.cast(unsigned), b.cast(unsigned)))


def _is_out_of_range(value: Any, dtype: DType) -> bool:
    return type(value) is int and dtype.kind in "iu" and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


@implements(np.ufunc)
def call_ufunc(
    ufunc: np.ufunc, *inputs: Any, out: Any = None, where: Any = True, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    name = ufunc.__name__
    if name not in FORMULAS:
        raise TraceError(f"the ufunc {name} cannot be traced: write it with others, or pass its result in")
    operands, formula = list(map(operand, inputs)), FORMULAS[name]
    dtypes = _loop_types(ufunc, operands, dtype, casting)
    if name in COMPARISONS and any(map(_is_out_of_range, operands, dtypes)):
        operands = [np.inf * (1 if x > 0 else -1) if type(x) is int else x for x in operands]
        dtypes = [FLOAT64] * 2
    elif name in COMPARISONS and dtypes[0] != dtypes[1]:
        formula = partial(_compare_across_signs, formula)
    result = record(name, formula, operands, dtypes)
    if out is None:
        # NumPy leaves the elements outside `where` undefined, so only its shape counts.
        return result if where is True else np.where(where, result, result)
    (target,) = out
    if isinstance(result, TracedArray) and result.ndim > getattr(target, "ndim", result.ndim):
        raise ValueError(f"an output of shape {target.shape} cannot hold a result of shape {result.shape}")
    if where is not True and np.can_cast(result.dtype, target.dtype, casting):
        result = record("where", select, [operand(where), result, operand(target)], [BOOL, target.dtype, target.dtype])
    return deliver(result, target, casting)


@implements(np.divmod)
def divide_with_remainder(a: Any, b: Any) -> Any:
    return np.floor_divide(a, b), np.remainder(a, b)


@implements(np.modf)
def fraction_and_whole(x: Any) -> Any:
    x = astype(x, np.result_type(x.dtype, np.float16), copy=False)
    return np.copysign(np.where(np.isinf(x), 0, x - np.trunc(x)), x), np.trunc(x)


@implements(np.ufunc.outer)
def outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    a, b = operand(a), operand(b)
    return ufunc(a[(..., *[None] * np.ndim(b))] if np.ndim(a) else a, b, **options)


def _as_array_result(result: Any) -> Any:
    if isinstance(result, TracedArray):
        result.form = "array"
    return result


@implements(np.where)
def where(condition: Any, *choices: Any) -> Any:
    if not choices:
        return np.nonzero(condition)
    dtype = result_type(*(operands := list(map(operand, choices))))
    # Unlike a ufunc, np.where wraps a Python integer that does not fit.
    operands = [np.array(x).astype(dtype)[()] if type(x) is int else x for x in operands]
    return _as_array_result(record("where", select, [operand(condition), *operands], [BOOL, dtype, dtype]))


@implements(np.select)
def select_first(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    dtype = result_type(*map(operand, choicelist), operand(default))
    result = default if isinstance(default, Traced) else np.array(default, dtype)[()]
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = record("where", select, list(map(operand, (condition, choice, result))), [BOOL, dtype, dtype])
    return result


@implements(np.astype)
def astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    if np.dtype(dtype) == x.dtype and isinstance(x, TracedArray) and x.form == "array":
        return x.snapshot() if copy else x
    result = record("cast", lambda element: element, [x], [np.dtype(dtype)])
    return _as_array_result(result) if x.form == "array" else result


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    a = operand(a)
    own = np.result_type(_for_promotion(a))
    sides = {"max": min if a_min is None else a_min, "min": max if a_max is None else a_max}
    # As in NumPy, a Python integer beyond the array's range is no limit.
    limits = {
        op: operand(limit)
        for op, limit in sides.items()
        if limit is not None and not (_is_out_of_range(limit, own) and (limit > 0) == (op == "min"))
    }

    def formula(x: Scalar, *bounds: Scalar) -> Scalar:
        for op, bound in zip(limits, bounds, strict=True):
            x = apply(op, x, bound)
        return x

    return record("clip", formula, [a, *limits.values()], [result_type(own, *limits.values())] * (len(limits) + 1))


@implements(np.round, np.around)
def round_to(a: Any, decimals: int = 0) -> Any:
    if a.dtype.kind != "f" and decimals >= 0:
        return astype(a, np.float16 if a.dtype == BOOL else a.dtype)
    scale = 10.0 ** abs(decimals)
    rounded = (
        np.rint(a) if decimals == 0 else np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale
    )
    return astype(rounded, a.dtype, copy=False)


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = operand(a), operand(b) * 1.0
    close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@implements(np.nan_to_num)
def nan_to_num(x: Any, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Any:
    if x.dtype.kind != "f":
        return astype(x, x.dtype)
    limits = np.finfo(x.dtype)

    def formula(x: Scalar, for_nan: Scalar, highest: Scalar, lowest: Scalar) -> Scalar:
        return select(x.ne(x), for_nan, select(x.eq(np.inf), highest, select(x.eq(-np.inf), lowest, x)))

    operands = [x, nan, limits.max if posinf is None else posinf, limits.min if neginf is None else neginf]
    return record("nan_to_num", formula, operands, [x.dtype] * 4)


@implements(np.sinc)
def sinc(x: Any) -> Any:
    angle = np.pi * x
    return np.where(angle == 0, 1, np.sin(angle) / angle)
