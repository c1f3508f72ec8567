"""Kernels, and the operators that are defined by them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import Field, dataclass, fields, is_dataclass, replace
from functools import cached_property, lru_cache
from itertools import count
from typing import Any

from workbench.ir import integers
from workbench.ir.integers import Axis, Int, Symbol, symbols_of
from workbench.ir.scalar import Buffer, Scalar, as_scalar, rewrite, walk
from workbench.ir.schedule import Schedule, Teams, Tiles
from workbench.ir.simplify import simplify, substitute
from workbench.ir.types import Shape, TensorType


@dataclass(frozen=True)
class Store:
    """Write `value` at `index`.

    With `combine`, the value is combined with what is there (a scatter). With `running` too, it is instead combined
    with the values at the earlier points of that axis (a scan).
    """

    buffer: Buffer
    index: tuple[Scalar, ...]
    value: Scalar
    combine: str | None = None
    running: Axis | None = None

    @property
    def roots(self) -> tuple[Scalar, ...]:
        return (*self.index, self.value)

    @cached_property
    def dense_axes(self) -> tuple[Axis | None, ...] | None:
        """The axis along each dimension (None for extent 1), if this plainly writes every element once."""
        places = [position.integer for position in self.index]
        axes = [place for place in places if isinstance(place, Axis)]
        fits = all(
            place.extent == extent if isinstance(place, Axis) else place == 0 and extent == 1
            for place, extent in zip(places, self.buffer.shape, strict=True)
        )
        if self.combine or not fits or len(set(axes)) < len(axes):
            return None
        return tuple(place if isinstance(place, Axis) else None for place in places)


def store(buffer: Buffer, index: Iterable[Int | Scalar], value: Scalar, **how: Any) -> Store:
    return Store(buffer, tuple(simplify(as_scalar(position)) for position in index), simplify(value), **how)


@dataclass(frozen=True)
class Stage:
    """A map: its stores run at every point of its axes."""

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]

    @cached_property
    def body(self) -> list[Scalar]:
        return walk(root for each in self.stores for root in each.roots)

    @cached_property
    def loads(self) -> list[Scalar]:
        return [node for node in self.body if node.op == "load"]

    @cached_property
    def reductions(self) -> list[Scalar]:
        return [node for node in self.body if node.op == "reduce"]

    @cached_property
    def bound_axes(self) -> tuple[Axis, ...]:
        """Those of its reductions and loops."""
        return tuple(dict.fromkeys(axis for node in self.body for axis in node.bound_axes))

    @cached_property
    def outermost_reductions(self) -> list[Scalar]:
        roots = (root for each in self.stores for root in each.roots)
        return [node for node in walk(roots, lambda node: not node.bound_axes) if node.op == "reduce"]

    @cached_property
    def scopes(self) -> list[tuple[Scalar, tuple[Axis, ...]]]:
        """Each node, with the axes of the reductions and loops around it. What they leave alone is outside."""
        found: dict[tuple[Scalar, tuple[Axis, ...]], None] = {}
        pending = [(root, tuple[Axis, ...]()) for each in self.stores for root in each.roots]
        while pending:
            node, around = pending.pop()
            while around and around[-1] not in node.axes:
                around = around[:-1]
            if (node, around) not in found:
                found[node, around] = None
                pending += [(arg, around + node.bound_axes) for arg in node.args]
        return list(found)

    @cached_property
    def sequential(self) -> bool:
        """Whether the order of the points matters, because two may write one element or one builds on another."""
        return any(each.combine or any(position.integer is None for position in each.index) for each in self.stores)

    @cached_property
    def takes_lanes(self) -> bool:
        """Whether several points of the outer axes can run as one vector. Plain scans can, side by side."""
        scans = all(each.running and all(p.integer is not None for p in each.index) for each in self.stores)
        return not self.sequential or (scans and not self.bound_axes)

    def map(self, change: Callable[[Scalar], Scalar]) -> Stage:
        stores = (replace(s, index=tuple(map(change, s.index)), value=change(s.value)) for s in self.stores)
        return Stage(self.axes, tuple(stores))

    def substitute(self, replacements: Mapping[Any, Int]) -> Stage:
        """Replace axes by axes, or symbols by anything."""
        changed = self.map(lambda root: substitute(root, replacements))
        stores = (
            replace(each, running=real_axes([integers.substitute(each.running, replacements)])[0])
            if each.running
            else each
            for each in changed.stores
        )
        return Stage(real_axes(integers.substitute(axis, replacements) for axis in self.axes), tuple(stores))

    def rebind(self, buffers: Mapping[Buffer, Buffer]) -> Stage:
        def rule(node: Scalar) -> Scalar:
            return (
                buffers[node.data].load(node.index, node.guard) if node.op == "load" and node.data in buffers else node
            )

        changed = self.map(lambda root: rewrite(root, rule))
        return Stage(self.axes, tuple(replace(s, buffer=buffers.get(s.buffer, s.buffer)) for s in changed.stores))


def stage(axes: Iterable[Int], *stores: Store) -> Stage:
    return Stage(real_axes(axes), stores)


@dataclass(frozen=True)
class Requirement:
    """A condition on sizes that is checked before each run: `left == right`, or `left <= right`."""

    left: Int
    relation: str
    right: Int
    reason: str

    @property
    def proved(self) -> bool:
        return self.left == self.right if self.relation == "==" else integers.is_nonnegative(self.right - self.left)

    def holds(self, sizes: integers.Sizes) -> bool:
        left, right = integers.evaluate(self.left, sizes), integers.evaluate(self.right, sizes)
        return left == right if self.relation == "==" else left <= right

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_of(self.left) | symbols_of(self.right)


class Operator:
    """What a node does. A library operator is a frozen dataclass of attributes whose `define` gives its kernel.

    Shape, cost, reference value and generated code all come from that one definition.
    """

    @property
    def label(self) -> str:
        return type(self).__name__.lower()

    def attribute_texts(self) -> list[str]:
        """What follows the operands in the text of a graph."""
        declared: Iterable[Field[Any]] = fields(self) if is_dataclass(self) else ()
        return [f"{each.name}={getattr(self, each.name)!r}" for each in declared if each.repr]

    def sharing_text(self) -> str | None:
        """How the kernel's work is shared among ranks, if it is."""
        return None

    def define(self, *inputs: Buffer) -> Kernel:
        raise NotImplementedError

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        """What must hold of the sizes for the definition to stay within its inputs."""
        return ()


@dataclass(frozen=True, repr=False)
class Kernel(Operator):
    """Stages that run in order at every point of shared outer axes, passing values through local buffers.

    Points of the outer axes are independent. Each has its own locals, so a local's shape leaves them out.
    Operands are positional, so equal layers have equal kernels and share their analysis and their code.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    axes: tuple[Axis, ...]
    stages: tuple[Stage, ...]
    schedule: Schedule | None = None
    mapping: Teams | Tiles | None = None

    def attribute_texts(self) -> list[str]:
        return []

    def define(self, *inputs: Buffer) -> Kernel:
        return self

    @cached_property
    def _hash(self) -> int:
        return hash((self.inputs, self.outputs, self.axes, self.stages, self.schedule, self.mapping))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def locals(self) -> tuple[Buffer, ...]:
        written = dict.fromkeys(each.buffer for part in self.stages for each in part.stores)
        return tuple(buffer for buffer in written if buffer not in self.outputs)

    @cached_property
    def body(self) -> list[Scalar]:
        return list(dict.fromkeys(node for part in self.stages for node in part.body))

    @cached_property
    def all_axes(self) -> tuple[Axis, ...]:
        own = [axis for part in self.stages for axis in part.axes]
        bound = [axis for part in self.stages for axis in part.bound_axes]
        return tuple(dict.fromkeys([*self.axes, *own, *bound]))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        extents = [extent for buffer in self.inputs + self.outputs + self.locals for extent in buffer.shape]
        in_body = [node.data for node in self.body if node.op in ("index", "checked")]
        return frozenset().union(*map(symbols_of, [*extents, *self.all_axes, *in_body]))

    @property
    def is_opaque(self) -> bool:
        """Whether this only gives the operands' types, for an operator that the driver runs between segments."""
        return not self.stages

    @cached_property
    def is_map(self) -> bool:
        """Whether each output element is one expression of its index, which can be computed wherever it is read."""
        if len(self.stages) != 1 or self.stages[0].axes:
            return False
        return all(each.dense_axes is not None for each in self.stages[0].stores)

    @cached_property
    def is_view(self) -> bool:
        """Whether this only moves elements, or makes them up from their indices."""
        if not self.is_map or len(self.outputs) > 1:
            return False
        value = self.stages[0].stores[0].value
        plain_load = value.op == "load" and len(self.stages[0].loads) == 1
        return plain_load or value.op in ("const", "index")

    def specialize(self, values: Mapping[Symbol, Int]) -> Kernel:
        """This kernel with symbols replaced."""
        buffers = {
            buffer: replace(buffer, shape=tuple(integers.substitute(extent, values) for extent in buffer.shape))
            for buffer in self.inputs + self.outputs + self.locals
        }
        return Kernel(
            tuple(buffers[buffer] for buffer in self.inputs),
            tuple(buffers[buffer] for buffer in self.outputs),
            real_axes(integers.substitute(axis, values) for axis in self.axes),
            tuple(part.substitute(values).rebind(buffers) for part in self.stages),
            self.schedule,
            self.mapping,
        )

    def __repr__(self) -> str:
        from workbench.ir.text import kernel_text

        return kernel_text(self)


def real_axes(index: Iterable[Int]) -> tuple[Axis, ...]:
    return tuple(position for position in index if isinstance(position, Axis))


def loop_over(name: str, extent: Int) -> Int:
    """An axis, or 0 where the extent is 1 and there is nothing to loop over."""
    return 0 if extent == 1 else Axis(name, extent)


def grid(shape: Shape, prefix: str = "i") -> list[Int]:
    return [loop_over(f"{prefix}{dimension}", extent) for dimension, extent in enumerate(shape)]


def extents(index: Iterable[Int]) -> Shape:
    """The inverse of `grid`."""
    return tuple(position.extent if isinstance(position, Axis) else 1 for position in index)


def input_buffers(types: Iterable[TensorType | Buffer]) -> tuple[Buffer, ...]:
    return tuple(Buffer(f"in{position}", each.dtype, each.shape) for position, each in enumerate(types))


def map_kernel(inputs: Sequence[Buffer], index: Sequence[Int], *values: Scalar) -> Kernel:
    """The kernel that gives each of `values` at every point of `index`, which comes from `grid` or `loop_over`."""
    outputs = tuple(Buffer(f"out{position}", value.dtype, extents(index)) for position, value in enumerate(values))
    stores = (store(buffer, index, value) for buffer, value in zip(outputs, values, strict=True))
    return Kernel(tuple(inputs), outputs, real_axes(index), (stage((), *stores),))


def unused_names(stem: str, taken: Any) -> Iterator[str]:
    """`stem`, `stem_1`, `stem_2`... without those in `taken`."""
    return (name for number in count() if (name := f"{stem}_{number}" if number else stem) not in taken)


@lru_cache(maxsize=1 << 13)
def instantiate(operator: Operator, types: tuple[TensorType, ...]) -> tuple[Kernel, tuple[Requirement, ...]]:
    """An operator's kernel for these operands, and those of its requirements that cannot be proved."""
    inputs = input_buffers(types)
    unproved = tuple(each for each in operator.requirements(*inputs) if not each.proved)
    return operator.define(*inputs), unproved
