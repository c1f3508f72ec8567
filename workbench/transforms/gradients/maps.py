"""Adding nodes to a graph in index notation, where a buffer stands for a value of the graph."""

from collections.abc import Sequence
from dataclasses import replace

from workbench.ir import Axis, Buffer, GraphBuilder, Int, Kernel, Node, Operator, Scalar, Stage
from workbench.ir.integers import is_within
from workbench.ir.kernel import extents, grid, real_axes, stage, store
from workbench.ir.scalar import TRUE, checked, const, guarded, reduce, select
from workbench.ir.simplify import simplify, substitute
from workbench.transforms.gradients.inverse import invert
from workbench.transforms.gradients.scalars import Cotangent

type Index = Sequence[Int | Scalar]


def value_of(buffer: Buffer) -> str:
    return buffer.name.removeprefix("@")


def only_where(guard: Scalar, value: Scalar, otherwise: Scalar | float = 0) -> Scalar:
    """`value` where the guard holds. Elsewhere it reads nothing, as its indices may be out of range there."""
    return select(guard, guarded(value, guard), otherwise)


def _is_safe(load: Scalar) -> bool:
    places = [position.integer for position in load.index]
    return all(p is not None and is_within(p, extent) for p, extent in zip(places, load.data.shape, strict=True))


def _term(guard: Scalar, value: Scalar) -> Scalar:
    """One term of a sum. A product of two reads stays one, with a padded factor, so that it is a fast contraction."""
    if value.op == "mul" and all(factor.op == "load" for factor in value.args):
        for padded, plain in (value.args, value.args[::-1]):
            if guard.axes <= padded.axes and _is_safe(plain):
                return value.with_args(only_where(guard, each) if each is padded else each for each in value.args)
    return only_where(guard, value)


class Maps:
    """Each method adds a node, and gives its results as buffers to index."""

    def __init__(self, graph: GraphBuilder, label: str) -> None:
        self.graph, self.label = graph, label

    def buffer(self, value: str) -> Buffer:
        found = self.graph.type(value)
        return Buffer(f"@{value}", found.dtype, found.shape)

    def operands(self, node: Node) -> list[Buffer]:
        return [self.buffer(value) for value in node.inputs]

    def apply(self, op: Operator, *operands: Buffer, label: str = "", name: str | None = None) -> list[Buffer]:
        node = self.graph.add(op, list(map(value_of, operands)), None if name is None else [name], label=label)
        return [self.buffer(value) for value in node.outputs]

    def kernel(
        self, axes: Sequence[Int], stages: Sequence[Stage], outputs: Sequence[Buffer], name: str | None = None
    ) -> list[Buffer]:
        read = list(dict.fromkeys(load.data for each in stages for load in each.loads if load.data.name[0] == "@"))
        inputs = {buffer: replace(buffer, name=f"in{place}") for place, buffer in enumerate(read)}
        bound = tuple(each.rebind(inputs) for each in stages)
        kernel = Kernel(tuple(inputs.values()), tuple(outputs), real_axes(axes), bound)
        return self.apply(kernel, *read, label=self.label, name=name)

    def tabulate(self, index: Sequence[Int], value: Scalar, name: str | None = None) -> Buffer:
        """`value` at every point of `index`. A tensor that exists already is not copied, unless to give it a `name`."""
        value = simplify(value)
        if name is None and value.op == "load" and value.data.shape == extents(index) and value is value.data[index]:
            return value.data
        result = Buffer("out0", value.dtype, extents(index))
        return self.kernel(index, [stage((), store(result, index, value))], [result], name)[0]

    def scatter(
        self,
        start: Scalar,
        shape: Sequence[Int],
        axes: Sequence[Axis],
        index: Sequence[Scalar],
        value: Scalar,
        combine: str | None,
        name: str | None = None,
    ) -> Buffer:
        """`start`, which is over `everywhere(shape)`, with `value` written at `index` for every point of the axes."""
        result, whole = Buffer("out0", value.dtype, tuple(shape)), self.everywhere(shape)
        # Leading dimensions that follow an axis of their own are independent, so threads can share them out.
        outer: dict[Int, Int] = {}
        for place, position in zip(whole, index, strict=True):
            axis = position.integer
            if isinstance(axis, Axis) and isinstance(place, Axis) and axis.extent == place.extent:
                if axis in outer.values():
                    break
                outer[place] = axis
            elif isinstance(place, Axis):
                break
        filled = [outer.get(place, place) for place in whole]
        stages = [
            stage([place for place in whole if place not in outer], store(result, filled, substitute(start, outer))),
            stage([axis for axis in axes if axis not in outer.values()], store(result, index, value, combine=combine)),
        ]
        return self.kernel(list(outer.values()), stages, [result], name)[0]

    @staticmethod
    def everywhere(shape: Sequence[Int]) -> list[Int]:
        return grid(tuple(shape), "each")

    def sum_into(self, load: Scalar, axes: Sequence[Int], cotangent: Cotangent) -> Buffer:
        """The transpose of a read: each element gets the sum of `cotangent` over the points that read it."""
        buffer, points = load.data, real_axes(axes)
        # Where the read's own guard fails there is no element, so the inverse below mostly proves it.
        cotangent = cotangent.only_if(load.guard)
        if (inverse := invert(points, load.index, buffer.shape)) is None:
            index = [
                position if load.guard is TRUE else checked(select(load.guard, position, 0), extent)
                for position, extent in zip(load.index, buffer.shape, strict=True)
            ]
            return self.scatter(const(0, buffer.dtype), buffer.shape, points, index, cotangent.total, "add")
        value, condition = (substitute(each, inverse.places) for each in (cotangent.value, cotangent.condition))
        term = simplify(Cotangent(value, condition).total)
        return self.tabulate(inverse.index, reduce("add", inverse.free, _term(inverse.guard, term)))
