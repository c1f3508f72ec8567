"""The scalar operations, each with its meaning as a NumPy function."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.ir.types import BOOL, FLOAT32, INT32, DType, is_float, named_type, value_range, working_type


@dataclass(frozen=True)
class Primitive:
    arity: int
    compute: Callable[..., Any]
    cycles: float = 0.35  # per vector, on a core with two multiply-add units
    infix: str = ""
    result: DType | None = None  # where it is not the operands' type

    @property
    def compares(self) -> bool:
        return self.result is BOOL


@dataclass(frozen=True)
class Dot:
    """The dot product of the narrow elements that two int32 words hold."""

    left_name: str
    right_name: str
    result: DType

    @property
    def left(self) -> DType:
        return named_type(self.left_name)

    @property
    def right(self) -> DType:
        return named_type(self.right_name)

    @property
    def length(self) -> int:
        return 4 // self.left.itemsize

    def unpacked(self, left: np.ndarray, right: np.ndarray) -> list[np.ndarray]:
        """The elements along a new last dimension, as float64, in which their sums are exact."""
        pairs = ((left, self.left), (right, self.right))
        return [np.ascontiguousarray(words[..., None]).view(dtype).astype(np.float64) for words, dtype in pairs]

    def narrowed(self, sums: np.ndarray) -> np.ndarray:
        return (sums if is_float(self.result) else sums.astype(np.int64)).astype(self.result)

    def __call__(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return self.narrowed(np.asarray(np.multiply(*self.unpacked(left, right)).sum(-1)))


DOTS = {
    "dot_i16": Dot("int16", "int16", INT32),
    "dot_u8_i8": Dot("uint8", "int8", INT32),
    "dot_bf16": Dot("bfloat16", "bfloat16", FLOAT32),
}


def _divide(left: Any, right: Any) -> Any:
    """Integers round toward zero, and give 0 for a zero divisor."""
    if is_float(left.dtype):
        return left / right
    return np.floor_divide(left - np.fmod(left, right), right)


def _power(base: Any, exponent: Any) -> Any:
    if is_float(base.dtype):
        return np.power(base, exponent)
    magnitude = np.power(base, np.abs(exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), np.zeros_like(magnitude), magnitude)


def _erf(values: Any) -> Any:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(np.asarray(values, np.float64)), np.float64)


LIBRARY_CALL_CYCLES = 200.0
_TRIGONOMETRIC = ("sin", "cos", "tan", "asin", "acos", "atan")
_THROUGH_FLOAT64 = ("log2", "log10", "exp2", "cbrt", "sinh", "cosh", "asinh", "atanh")
QUICK_IN_FLOAT32 = frozenset(("erf", "pow", *_THROUGH_FLOAT64))  # in other types, each takes a call to the C library

PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive(2, np.add, infix="+"),
    "sub": Primitive(2, np.subtract, infix="-"),
    "mul": Primitive(2, np.multiply, infix="*"),
    "fma": Primitive(3, lambda a, b, c: a * b + c, 0.5),  # rounds once or twice, as the target likes
    "div": Primitive(2, _divide, 3, infix="/"),
    "floordiv": Primitive(2, np.floor_divide, 60),
    "mod": Primitive(2, np.mod, 60),  # the sign of the divisor
    "rem": Primitive(2, np.fmod, 60),  # the sign of the dividend
    "pow": Primitive(2, _power, 110),
    "min": Primitive(2, np.minimum, 0.8),  # NaN wins, from either side
    "max": Primitive(2, np.maximum, 0.8),
    "neg": Primitive(1, np.negative),
    "abs": Primitive(1, np.abs),
    "floor": Primitive(1, np.floor),
    "ceil": Primitive(1, np.ceil),
    "round": Primitive(1, np.rint),  # ties go to even
    "sqrt": Primitive(1, np.sqrt, 5),
    "exp": Primitive(1, np.exp, 6),
    "exp_to_one": Primitive(1, np.exp, 4),  # of at most 0, as in a softmax; a subnormal result may become 0
    "expm1": Primitive(1, np.expm1, 9),
    "log": Primitive(1, np.log, 10),
    "log1p": Primitive(1, np.log1p, 14),
    "erf": Primitive(1, _erf, 9),
    "tanh": Primitive(1, np.tanh, 9),
    "one_plus_erf": Primitive(1, lambda x: 1 + _erf(x), 6),  # float32 only, to an absolute error
    "one_plus_tanh": Primitive(1, lambda x: 1 + np.tanh(x), 6),
    **{name: Primitive(1, getattr(np, name), 15) for name in _TRIGONOMETRIC},
    **{name: Primitive(1, getattr(np, name), 55) for name in _THROUGH_FLOAT64},
    "atan2": Primitive(2, np.atan2, 20),
    "acosh": Primitive(1, np.acosh, LIBRARY_CALL_CYCLES),
    "hypot": Primitive(2, np.hypot, LIBRARY_CALL_CYCLES),
    "lt": Primitive(2, np.less, infix="<", result=BOOL),
    "le": Primitive(2, np.less_equal, infix="<=", result=BOOL),
    "eq": Primitive(2, np.equal, infix="==", result=BOOL),
    "ne": Primitive(2, np.not_equal, infix="!=", result=BOOL),
    "and": Primitive(2, np.bitwise_and, infix="&"),
    "or": Primitive(2, np.bitwise_or, infix="|"),
    "xor": Primitive(2, np.bitwise_xor, infix="^"),
    "not": Primitive(1, np.invert),
    "shl": Primitive(2, np.left_shift, infix="<<"),
    "shr": Primitive(2, np.right_shift, infix=">>"),
    **{name: Primitive(2, dot, 0.5, result=dot.result) for name, dot in DOTS.items()},
    "select": Primitive(3, np.where),
}

COMBINERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def identity_of(combiner: str, dtype: DType) -> Any:
    """What a reduction over nothing gives."""
    least, greatest = value_range(dtype)
    return {"add": 0, "mul": 1, "min": greatest, "max": least}[combiner]


def compute(op: str, dtype: DType, operands: list[Any]) -> np.ndarray:
    """Apply a primitive, `cast` or `bitcast` to arrays. Overflow and invalid operations are results, not warnings."""
    arrays = [np.asarray(operand) for operand in operands]
    with np.errstate(all="ignore"):
        if op == "bitcast":
            return arrays[0].view(dtype)
        arrays = [array.astype(working_type(array.dtype), copy=False) for array in arrays]
        return np.asarray(arrays[0] if op == "cast" else PRIMITIVES[op].compute(*arrays)).astype(dtype, copy=False)
