"""Taking kernels apart, and sealing stages into new ones.

While a kernel is open, its operands are named `@0`, `@1`... after their values, so that two kernels agree on them.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from workbench.ir import Axis, Buffer, Int, Kernel, Node, Scalar, Stage
from workbench.ir.kernel import store, unused_names
from workbench.ir.scalar import as_scalar, rewrite
from workbench.ops import Tensor
from workbench.transforms.draft import Draft


@dataclass(frozen=True)
class Part:
    """An open kernel."""

    outputs: tuple[Buffer, ...]
    locals: tuple[Buffer, ...]
    axes: tuple[Axis, ...]
    stages: tuple[Stage, ...]


@dataclass(frozen=True)
class Sealed:
    """A kernel, and the number of the value at each of its inputs and outputs."""

    kernel: Kernel
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def opened(kernel: Kernel, values: Sequence[int], taken: Iterable[str] = ()) -> Part:
    operands = zip(kernel.inputs + kernel.outputs, values, strict=True)
    buffers = {buffer: replace(buffer, name=f"@{value}") for buffer, value in operands}
    names = set(taken)
    for local in kernel.locals:
        buffers[local] = replace(local, name=next(unused_names(local.name, names)))
        names.add(buffers[local].name)
    outputs, locals_ = (tuple(buffers[buffer] for buffer in each) for each in (kernel.outputs, kernel.locals))
    return Part(outputs, locals_, kernel.axes, tuple(stage.rebind(buffers) for stage in kernel.stages))


def is_operand(buffer: Buffer) -> bool:
    return buffer.name[0] == "@"


def value_number(buffer: Buffer) -> int:
    return int(buffer.name[1:])


def seal(axes: Sequence[Axis], stages: Sequence[Stage], outputs: Sequence[Buffer]) -> Sealed:
    if len(stages) == 1 and not stages[0].sequential:
        axes, stages = [*axes, *stages[0].axes], [Stage((), stages[0].stores)]
    inputs = list(dict.fromkeys(load.data for stage in stages for load in stage.loads if is_operand(load.data)))
    buffers = {buffer: replace(buffer, name=f"in{place}") for place, buffer in enumerate(inputs)}
    buffers |= {buffer: replace(buffer, name=f"out{place}") for place, buffer in enumerate(outputs)}
    kernel = Kernel(
        tuple(buffers[buffer] for buffer in inputs),
        tuple(buffers[buffer] for buffer in outputs),
        tuple(axes),
        tuple(stage.rebind(buffers) for stage in stages),
    )
    return Sealed(kernel, tuple(map(value_number, inputs)), tuple(map(value_number, outputs)))


def apart(axes: Iterable[Axis], taken: Iterable[Axis]) -> dict[Axis, Int]:
    """New names for those of `axes` that clash with `taken`."""
    axes = list(dict.fromkeys(axes))
    clashing = {axis.name for axis in taken}
    names = clashing | {axis.name for axis in axes}
    renamed: dict[Axis, Int] = {}
    for axis in axes:
        if axis.name in clashing:
            names.add(name := next(unused_names(axis.name, names)))
            renamed[axis] = Axis(name, axis.extent)
    return renamed


def with_replaced(stage: Stage, replacements: dict[Scalar, Scalar]) -> Stage:
    """None of the replaced expressions may hold another."""
    return stage.map(lambda root: rewrite(root, lambda node: replacements.get(node, node)))


def reindexed(
    stages: Iterable[Stage], old: Buffer, new: Buffer, index: Callable[[tuple[Scalar, ...]], Iterable[Scalar]]
) -> list[Stage]:
    """Read and write `new` in place of `old`, at what `index` makes of each old index."""

    def rule(node: Scalar) -> Scalar:
        return new.load(index(node.index), node.guard) if node.op == "load" and node.data == old else node

    moved = []
    for stage in stages:
        stores = stage.map(lambda root: rewrite(root, rule)).stores
        stores = tuple(replace(s, buffer=new, index=tuple(index(s.index))) if s.buffer == old else s for s in stores)
        moved.append(Stage(stage.axes, stores))
    return moved


def moved(
    stages: Iterable[Stage], old: Buffer, new: Buffer, extra: Sequence[Axis], dimensions: Sequence[int]
) -> list[Stage]:
    """Access `new` in place of `old`: at the `extra` axes, then at those `dimensions` of the old index."""
    return reindexed(stages, old, new, lambda index: (*map(as_scalar, extra), *(index[d] for d in dimensions)))


def pushed_down(part: Part, shared: Iterable[Axis]) -> list[Stage]:
    """The stages, each looping by itself over the outer axes that are not shared."""
    inner = [axis for axis in part.axes if axis not in shared]
    stages = [Stage((*inner, *stage.axes), stage.stores) for stage in part.stages]
    for local in part.locals if inner else ():
        grown = replace(local, shape=(*(axis.extent for axis in inner), *local.shape))
        stages = moved(stages, local, grown, inner, range(local.rank))
    return stages


def without_dead_stores(stages: Sequence[Stage], outputs: Iterable[Buffer]) -> list[Stage]:
    needed, kept = set(outputs), []
    for stage in reversed(stages):
        if stores := tuple(each for each in stage.stores if each.buffer in needed):
            kept.append(Stage(stage.axes, stores))
            needed.update(load.data for load in kept[-1].loads)
    return kept[::-1]


class Operation:
    """One node, opened in order to be replaced by others. The caller removes the node itself."""

    def __init__(self, graph: Draft, node: Node) -> None:
        self.graph, self.node = graph, node
        self.values = list(dict.fromkeys(node.inputs + node.outputs))
        self.part = opened(node.kernel, [self.values.index(value) for value in node.inputs + node.outputs])

    def buffer(self, value: str) -> Buffer:
        if value not in self.values:
            self.values.append(value)
        found = self.graph.type(value)
        return Buffer(f"@{self.values.index(value)}", found.dtype, found.shape)

    def new_buffer(self, like: Buffer) -> Buffer:
        """For a value that one of the new nodes will write."""
        self.values.append(value := self.graph.fresh_value(f"{self.node.name}/{like.name}"))
        self.graph.reserved.add(value)
        return replace(like, name=f"@{len(self.values) - 1}")

    def tensor(self, buffer: Buffer) -> Tensor:
        return Tensor(self.graph, self.values[value_number(buffer)])

    def add(self, axes: Sequence[Axis], stages: Sequence[Stage], outputs: Sequence[Buffer], label: str = "") -> Node:
        """A node with the old one's name, or, given a `label`, with a name beneath it."""
        sealed, node = seal(axes, stages, outputs), self.node
        return self.graph.add(
            sealed.kernel,
            [self.values[number] for number in sealed.inputs],
            [self.values[number] for number in sealed.outputs],
            name=f"{node.name}/{label}" if label else node.name,
            label=label or node.label,
            origins=node.origins,
        )

    def outline(self, value: Scalar, axes: Sequence[Axis], label: str) -> Buffer:
        """Compute an expression of the operands, at all points of `axes`, in a node of its own."""
        buffer = self.new_buffer(Buffer(label, value.dtype, tuple(axis.extent for axis in axes)))
        self.add(axes, [Stage((), (store(buffer, axes, value),))], [buffer], label)
        return buffer
