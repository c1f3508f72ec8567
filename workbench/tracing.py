"""From a Python function to a workspace (`trace`), and on to a compiled function (`jit`)."""

from __future__ import annotations

import copy
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any

import numpy as np

from workbench.analysis.machine import Machine
from workbench.backends.calling import ARRAY_TYPES, Parameter, Signature, TracedProgram, Update, check_writable
from workbench.backends.program import Arrays
from workbench.backends.structure import Fixed, Group, Leaf, Literal, Slot, contents, fingerprint, refilled, renamed
from workbench.errors import InputError
from workbench.frontends.numpy import Traced, TraceError, Tracer, Watch
from workbench.frontends.numpy.closures import adapted
from workbench.frontends.numpy.recorder import active
from workbench.frontends.numpy.source import NeedsValue, located, refusal_behind
from workbench.ir import Graph
from workbench.ir.arrays import is_on_gpu
from workbench.signatures import signature_of
from workbench.workspace import Workspace

_LITERALS = (type(None), bool, int, float, str)
_MOST_TRACES_KEPT = 32
_SUSPICIOUS_TRACES = 8  # in a row, none of which was used again


@dataclass(frozen=True)
class _Trace:
    graph: Graph
    signature: Signature
    watch: Watch

    def check_overlap(self, arguments: Arrays) -> None:
        """What the function captures is constant in the graph, so no write to an argument may reach it."""
        for update in self.signature.updates if self.watch.arrays else ():
            captured = {f"the captured {path}": array for path, array in self.watch.arrays.items()}
            check_writable(update.argument, {**captured, update.argument: arguments[update.argument]})


class _Attempt:
    """One run of the function. Floats are inputs of the graph, unless `fixed` names them."""

    def __init__(self, function: Callable[..., Any], fixed: frozenset[str]) -> None:
        self.function, self.fixed = function, fixed
        self.package = str(getattr(inspect.unwrap(function), "__module__", "")).partition(".")[0]
        self.tracer = Tracer(self.package)
        self.floats: dict[str, str] = {}  # the path of each, by its input's name
        self.captured: dict[str, Any] = {getattr(function, "__name__", "the function"): function}
        self.containers: list[tuple[str, Any, dict[Any, Any]]] = []
        self.results: dict[int, tuple[str, Any]] = {}  # by the identity of the array

    def argument(self, path: str, value: Any) -> tuple[Slot, Any]:
        """How it is passed, and what the function is given in its place."""
        if is_on_gpu(value) and isinstance(value.dtype, np.dtype):
            value = np.zeros(value.shape, value.dtype)  # tracing needs no elements
        is_array = type(value) in ARRAY_TYPES
        if is_array or ((type(value) is float or isinstance(value, np.floating)) and path not in self.fixed):
            form = "array" if is_array else "number" if type(value) is float else "scalar"
            name, traced = self.tracer.argument(path, value, form)
            self.floats.update({} if is_array else {name: path})
            return Leaf(name, form), traced
        if hasattr(type(value), "__array__") and not isinstance(value, np.generic):
            raise TraceError(
                f"the argument {path!r} is a {type(value).__name__}; pass a plain array: np.asarray({path})"
            )
        if (found := contents(value)) is None:
            self.captured[path] = value
            return Fixed(fingerprint(value)), adapted(value)
        kind, items = found
        if kind in ("tuple", "list") and all(type(item) in _LITERALS for item in value):
            slot, given = Fixed(fingerprint(value)), copy.copy(value)
        else:
            if not all(type(key) in _LITERALS for key in items):
                raise TraceError(f"the keys of the argument {path!r} must be strings or numbers")
            parts = {key: self.argument(f"{path}.{key}", item) for key, item in items.items()}
            slot = Group(kind, tuple(items), tuple(part for part, _ in parts.values()))  # type: ignore[assignment]
            given = refilled(value, {key: item for key, (_, item) in parts.items()})
        self.captured[f"the class of {path}"] = type(value)
        self.containers.append((path, given, _items(given)))
        return slot, given

    def result(self, path: str, value: Any) -> Slot:
        """Leaves are named by their place among the outputs, until the graph is finished."""
        if isinstance(value, Traced | np.ndarray | np.generic):
            self.results.setdefault(id(value), (path, value))
            form = value.form if isinstance(value, Traced) else "scalar" if isinstance(value, np.generic) else "array"
            return Leaf(str(list(self.results).index(id(value))), form)
        if type(value) in _LITERALS:
            return Literal(value)
        if not isinstance(value, tuple | list | dict) or (found := contents(value)) is None:
            raise TraceError(f"a traced function returns arrays and numbers in tuples, lists or dicts, not {value!r}")
        kind, items = found
        if not all(type(key) in _LITERALS for key in items):
            raise TraceError("the keys of a dict that is returned must be strings or numbers")
        paths = [key if path == "result" and isinstance(key, str) else f"{path}_{key}" for key in items]
        return Group(kind, tuple(items), tuple(map(self.result, paths, items.values())))

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Trace:
        tracer, bound = self.tracer, _bind(self.function, args, kwargs)
        with tracer.running():
            parameters = tuple(self.parameters(bound))
            watch = Watch(self.captured, self.package)
            returned = tracer.call(self.function, bound.args, bound.kwargs)
            watch.check_no_effects()
            self.check_containers()
            result, updated = self.result("result", returned), tracer.updated
            for name, array in tracer.arguments.items():
                if name in updated or id(array) in self.results:
                    self.results[id(array)] = f"{name}_out", array
            if not self.results:
                raise TraceError("the function neither returns an array nor writes to one of its arguments")
            graph = tracer.finish(list(self.results.values()))
        outputs = dict(zip(self.results, graph.outputs, strict=True))
        itself = {id(array): name for name, array in tracer.arguments.items()}
        names = {str(place): itself.get(key, output) for place, (key, output) in enumerate(outputs.items())}
        updates = tuple(Update(name, outputs[id(tracer.arguments[name])]) for name in updated)
        return _Trace(graph, Signature(parameters, renamed(result, names), updates, tracer.must_be_contiguous), watch)

    def parameters(self, bound: inspect.BoundArguments) -> Iterator[Parameter]:
        """Also replaces the bound arguments by traced ones."""
        for name, each in bound.signature.parameters.items():
            default = Literal(each.default) if type(each.default) in _LITERALS else None
            if name in bound.arguments:
                slot, bound.arguments[name] = self.argument(name, bound.arguments[name])
                yield Parameter(name, int(each.kind), slot, default=default)
            else:
                text = "left out" if each.default is each.empty else fingerprint(each.default)
                yield Parameter(name, int(each.kind), Fixed(text), omitted=True)

    def check_containers(self) -> None:
        for path, container, before in self.containers:
            after = _items(container)
            if list(after) != list(before) or any(after[key] is not before[key] for key in before):
                raise TraceError(
                    f"the function changes what {path!r} holds, which a compiled program would not do; "
                    "write into its arrays (a[...] = b, or a += b), or return the new values"
                )


def _bind(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
    try:
        signature = signature_of(function, follow_wrapped=not inspect.isfunction(function))
        if all(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in signature.parameters.values()):
            signature = signature_of(function)  # a decorator that hands its arguments on
        return signature.bind(*args, **kwargs)
    except (TypeError, ValueError) as error:
        raise InputError(f"{getattr(function, '__name__', function)} cannot be called so: {error}") from None


def _items(container: Any) -> dict[Any, Any]:
    return dict((contents(container) or ("", {}))[1])


def _trace(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Trace:
    """A float whose value Python turns out to need, as in `if rate > 0`, is fixed, and the function is run again."""
    if not callable(function):
        raise InputError(f"expected a function to trace, not {type(function).__name__}")
    fixed: frozenset[str] = frozenset()
    while True:
        attempt = _Attempt(function, fixed)
        try:
            traced = attempt.run(args, kwargs)
            break
        except InputError:
            raise
        except Exception as error:
            if not attempt.floats:
                raise located(error, attempt.package) from error
            refusal = refusal_behind(error)
            needed = refusal.inputs & attempt.floats.keys() if isinstance(refusal, NeedsValue) else None
            fixed |= {attempt.floats[name] for name in needed or attempt.floats}
    return traced


def _workspace(function: Callable[..., Any], traced: _Trace, machine: str | Machine | None) -> Workspace:
    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    return Workspace(traced.graph, name, machine=machine, signature=traced.signature)


def trace(
    function: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    machine: str | Machine | None = None,
    **more: Any,
) -> Workspace:
    """A workspace of what `function(*args, **more)` computes, for arrays of these shapes and types.

    The arrays are neither read nor written. `kwargs` passes keywords that this function would take for its own.

    >>> ws = trace(lambda x: np.exp(x).sum(axis=1), np.zeros((2, 3)), machine="avx512-2core")
    >>> ws.compile("reference")(np.zeros((2, 3)))
    array([3., 3.])
    """
    function, keywords = function.__wrapped__ if isinstance(function, Jit) else function, {**(kwargs or {}), **more}
    traced = _trace(function, args, keywords)
    traced.check_overlap(traced.signature.feed(traced.graph, *args, **keywords))
    return _workspace(function, traced, machine)


@dataclass
class _Compiled:
    trace: _Trace
    workspace: Workspace
    program: TracedProgram


class Jit:
    """A function that runs as compiled code. `traces` counts how often it has been traced."""

    __wrapped__: Callable[..., Any]

    def __init__(
        self, function: Callable[..., Any], target: str, threads: int | None, machine: str | Machine | None
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.target, self.threads, self.machine, self.traces = target, threads, machine, 0
        self._compiled: tuple[_Compiled, ...] = ()  # the latest used first
        self._unused_traces = 0
        self._lock = threading.RLock()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active() is not None:
            return adapted(self.__wrapped__)(*args, **kwargs)
        compiled, arguments = self._find(args, kwargs) or self._compile(args, kwargs)
        compiled.trace.check_overlap(arguments)
        return compiled.program.call(arguments)

    def workspace(self, /, *args: Any, **kwargs: Any) -> Workspace:
        """The optimised workspace that a call with these arguments was compiled from."""
        return (self._find(args, kwargs) or self._compile(args, kwargs))[0].workspace

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Compiled, Arrays] | None:
        kept = self._compiled
        for each in kept:
            try:
                arguments = each.trace.signature.feed(each.trace.graph, *args, **kwargs)
            except InputError:
                continue
            if each.trace.watch.is_current():
                if each is not kept[0]:
                    self._compiled = (each, *(other for other in kept if other is not each))
                self._unused_traces = 0
                return each, arguments
            self._compiled = tuple(other for other in self._compiled if other is not each)
        return None

    def _compile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Compiled, Arrays]:
        with self._lock:
            traced = _trace(self.__wrapped__, args, kwargs)
            workspace = _workspace(self.__wrapped__, traced, self.machine)
            workspace.optimize(self.target)
            program = workspace.compile(self.target, threads=self.threads)
            assert isinstance(program, TracedProgram)
            compiled = _Compiled(traced, workspace, program)
            self._compiled = (compiled, *self._compiled[: _MOST_TRACES_KEPT - 1])
            self.traces, self._unused_traces = self.traces + 1, self._unused_traces + 1
            if self._unused_traces == _SUSPICIOUS_TRACES:
                warnings.warn(
                    f"{workspace.name} was compiled anew for each of its last {_SUSPICIOUS_TRACES} calls: a shape, "
                    "an integer argument or something that it captures keeps changing; pass changing data as arrays",
                    RuntimeWarning,
                    stacklevel=3,
                )
            return compiled, traced.signature.feed(traced.graph, *args, **kwargs)

    def __repr__(self) -> str:
        return f"<jit {getattr(self, '__name__', 'function')} for {self.target}>"


def jit(
    function: Callable[..., Any] | None = None,
    *,
    target: str = "cpu",
    threads: int | None = None,
    machine: str | Machine | None = None,
) -> Any:
    """Trace, optimise and compile a function on its first call, as `@jit` or `@jit(threads=2)`.

    It is traced again for a new shape, type or integer argument, and when a global or anything it captures changes.

    >>> @jit(target="reference")
    ... def scale(x, factor=2):
    ...     x *= factor
    >>> x = np.ones(2)
    >>> scale(x)
    >>> scale(x, 5)
    >>> x
    array([10., 10.])
    """
    if function is None:
        return functools.partial(jit, target=target, threads=threads, machine=machine)
    if not callable(function):
        raise InputError(f"expected a function to compile, not {function!r}; options go by name, as in jit(target=...)")
    return Jit(function, target, threads, machine)
