"""Finding contractions by their indices, whichever operator they came from."""

from dataclasses import dataclass
from functools import lru_cache

from workbench.ir import Axis, Buffer, Kernel, Scalar, Sizes, Stage
from workbench.ir.integers import evaluate, product
from workbench.ir.primitives import DOTS
from workbench.ir.scalar import loads


@dataclass(frozen=True)
class Product:
    """A sum over `summed` of two factors, of which at least one is read again for different results."""

    stage: Stage
    summed: tuple[Axis, ...]
    factors: tuple[Scalar, Scalar]
    free_axes: tuple[frozenset[Axis], frozenset[Axis]]  # of each factor, without the summed ones

    def own_axes(self, side: int) -> frozenset[Axis]:
        """Those of one factor alone: the rows or the columns."""
        return self.free_axes[side] - self.free_axes[1 - side]


@lru_cache(maxsize=1 << 12)
def products(kernel: Kernel) -> tuple[Product, ...]:
    def free_axes(factor: Scalar, summed: tuple[Axis, ...]) -> frozenset[Axis]:
        is_local = any(load.data in kernel.locals for load in loads(factor))
        return factor.axes.union(kernel.axes if is_local else ()).difference(summed)

    found = []
    for stage in kernel.stages:
        for node in stage.reductions:
            (combiner, summed), (body,) = node.data, node.args
            if (
                combiner == "add"
                and body.op in ("mul", *DOTS)
                and not any(f.axes.isdisjoint(summed) for f in body.args)
            ):
                left, right = body.args
                if (axes := (free_axes(left, summed), free_axes(right, summed)))[0] != axes[1]:
                    found.append(Product(stage, summed, (left, right), axes))
    return tuple(found)


def multiplies_matrices(kernel: Kernel) -> bool:
    """Whether some product has both rows and columns, and so wants register blocks."""
    return any(each.own_axes(0) and each.own_axes(1) for each in products(kernel))


def read_count(kernel: Kernel, buffers: set[Buffer], sizes: Sizes) -> int:
    """How many loads from these buffers run, repeats included."""
    return sum(
        evaluate(product(axis.extent for axis in kernel.axes + stage.axes + around), sizes)
        for stage in kernel.stages
        for node, around in stage.scopes
        if node.op == "load" and node.data in buffers
    )
