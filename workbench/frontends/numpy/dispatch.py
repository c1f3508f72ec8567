"""What stands in for an array while a function is traced, and how NumPy's calls on it reach their handlers."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NoReturn

import numpy as np

from workbench.frontends.numpy.recorder import active
from workbench.frontends.numpy.source import NeedsValue, TraceError
from workbench.ir import DType, Scalar

type Formula = Callable[..., Scalar]

HANDLERS: dict[Any, Callable[..., Any]] = {}
VIEWS: set[Any] = set()  # functions that give views, or only look at shapes
METHODS: dict[str, Callable[..., Any]] = {}

_DATA_DEPENDENT = "the shape of its result depends on the data; use np.where(condition, a, b) or a where= argument"
_ADVICE: dict[Any, str] = {
    **dict.fromkeys((np.argwhere, np.unique, np.compress, np.extract), _DATA_DEPENDENT),
    np.apply_along_axis: "use a reduction with axis=, or wb.map",
}
_OTHERWISE = "call it outside the traced function and pass its result in, or write it with wb.map"


def implements[Handler: Callable[..., Any]](*functions: Any, view: bool = False) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(functions, handler))
        VIEWS.update(functions if view else ())
        return handler

    return register


def refuse(error: TraceError) -> NoReturn:
    """Raise it, and remember it: a function that catches it would go down a path that NumPy never takes."""
    if graph := active():
        graph.session.refusal = graph.session.refusal or error
    raise error


class Traced:
    """An array, an element within a map, or the elements under a mask.

    `form` is `array`, `scalar` (NumPy's) or `number` (Python's, whose type yields to that of an array).
    """

    precedence: ClassVar[int] = 0  # of several kinds of operand, the highest decides how an operation is recorded
    dtype: DType
    form: str

    @classmethod
    def pointwise(cls, name: str, formula: Formula, operands: Sequence[Any]) -> Any:
        """Record a formula of the operands' elements. An operand that is a `Scalar` reaches it as it is."""
        raise NotImplementedError

    @classmethod
    def call(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return handle(function, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return dispatch(ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return dispatch(function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in METHODS:
            return METHODS[name].__get__(self)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        return getattr(self.value(f"`.{name}`", _OTHERWISE), name)

    def value(self, asker: str, advice: str) -> Any:
        """The real value, for Python or for a library that tracing cannot follow."""
        raise NeedsValue(f"{asker} needs values that are known only at run time; {advice}", self.depends_on())

    def depends_on(self) -> frozenset[str]:
        return frozenset()

    def _forced(self, asker: str, advice: str) -> Any:
        try:
            return self.value(asker, advice)
        except TraceError as error:
            refuse(error)

    def __bool__(self) -> bool:
        advice = "use np.where to choose, &, | and np.maximum for and, or and max, and wb.loop or wb.iterate to repeat"
        return bool(self._forced("a condition (if, while, and, or, not, min, max)", advice))

    def __float__(self) -> float:
        advice = "use NumPy's functions rather than math's, .astype(float), and wrap the array written to in np.array()"
        return float(self._forced("making a Python float", advice))

    def __int__(self) -> int:
        return int(self._forced("making a Python int", "use .astype(int)"))

    def __index__(self) -> int:
        # Not remembered: NumPy asks this of every index, and tries another way if it fails.
        advice = "for a count use wb.loop, and for a slice a[start + np.arange(length)]"
        return operator.index(self.value("a size, a count or the bound of a slice", advice))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        advice = (
            "to index or write to an array that the trace did not make, wrap that one in np.array(); "
            f"to change type, use .astype; for another library's function, {_OTHERWISE}"
        )
        return np.array(self._forced("making a real array", advice), dtype, copy=copy)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._forced("round()", "use np.round")) if digits is None else np.round(self, digits)

    def __hash__(self) -> int:
        return hash(self._forced("a key of a dict or a set", "index an array instead"))

    def __format__(self, specification: str) -> str:
        return format(self._forced("formatting", "return the value") if specification else str(self), specification)


def _operator(ufunc: np.ufunc, *, swapped: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        among_numbers = all(is_number(each) or type(each) is bool for each in operands)
        if among_numbers and ufunc not in (np.bitwise_and, np.bitwise_or, np.bitwise_xor):
            # Python counts with its booleans, where NumPy would stay logical.
            operands = tuple(x.astype(int) if isinstance(x, Traced) and x.dtype == bool else x for x in operands)
        result = dispatch(ufunc, *(operands[::-1] if swapped else operands))
        for each in leaves(result) if among_numbers else ():
            each.form = "number"
        return result

    return method


def _in_place(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda self, other: dispatch(ufunc, self, other, out=(self,)) if self.form == "array" else NotImplemented


_ARITHMETIC: dict[str, np.ufunc] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide,
    "mod": np.remainder, "pow": np.power, "matmul": np.matmul, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "lshift": np.left_shift, "rshift": np.right_shift, "divmod": np.divmod,
}  # fmt: skip
_ONE_WAY: dict[str, np.ufunc] = {
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal,
    "neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert,
}  # fmt: skip
for _name, _ufunc in (_ARITHMETIC | _ONE_WAY).items():
    setattr(Traced, f"__{_name}__", _operator(_ufunc))
for _name, _ufunc in _ARITHMETIC.items():
    setattr(Traced, f"__r{_name}__", _operator(_ufunc, swapped=True))
    setattr(Traced, f"__i{_name}__", _in_place(_ufunc))


def is_number(operand: Any) -> bool:
    """Whether it is one of Python's own numbers, which NumPy calls weak."""
    return operand.form == "number" if isinstance(operand, Traced) else type(operand) in (int, float)


def leaves(value: Any) -> Iterator[Any]:
    """What nested tuples and lists hold."""
    if type(value) in (tuple, list):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def kind_of(operands: Any) -> type[Traced]:
    kinds = (type(each) for each in leaves(operands) if isinstance(each, Traced))
    return max(kinds, key=lambda kind: kind.precedence, default=Traced)


def name_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    return f"{owner.__name__}.{function.__name__}" if isinstance(owner, np.ufunc) else function.__name__


def _real(value: Any) -> Any:
    """Outside a trace, an array that was made in one from constants alone is as good as a real one."""
    if type(value) in (tuple, list):
        return type(value)(map(_real, value))
    return value.value("this", "return the array from the traced function") if isinstance(value, Traced) else value


def dispatch(function: Any, *args: Any, **kwargs: Any) -> Any:
    if (graph := active()) is None:
        return function(*_real(args), **{name: _real(value) for name, value in kwargs.items()})
    session = graph.session
    outer, session.function = session.function, session.function or name_of(function)
    try:
        return kind_of([args, list(kwargs.values())]).call(function, args, kwargs)
    except TraceError as error:
        refuse(error)
    finally:
        session.function = outer


def handle(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the handler of a function, or of a ufunc or its method, which takes the ufunc first."""
    name, owner = name_of(function), getattr(function, "__self__", None)
    if function not in HANDLERS and isinstance(function, np.ufunc):
        function, args = np.ufunc, (function, *args)
    elif isinstance(owner, np.ufunc):
        function, args = getattr(np.ufunc, function.__name__), (owner, *args)
    if function not in HANDLERS:
        raise TraceError(f"np.{name} cannot be traced: {_ADVICE.get(function, _OTHERWISE)}")
    try:
        return HANDLERS[function](*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(HANDLERS[function]).bind(*args, **kwargs)
        except TypeError as error:
            raise TraceError(f"np.{name} cannot be traced with these arguments ({error})") from None
        raise
