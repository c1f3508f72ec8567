"""Work and depth: how many operations a kernel does, and how many of them must follow one another."""

from functools import lru_cache

from workbench.ir import Axis, Buffer, DType, Int, Kernel, Scalar, Sizes
from workbench.ir.integers import evaluate, is_nonnegative, product, total
from workbench.ir.primitives import DOTS, PRIMITIVES
from workbench.ir.types import FLOAT32, is_float

CHUNK_STEPS, _SHORT_SUM = 1024, 8192


def is_long_sum(dtype: DType, steps: Int) -> bool:
    """Whether so many steps must be added up in chunks, or else the error would grow with the length."""
    return dtype == FLOAT32 and not is_nonnegative(_SHORT_SUM - steps)


def _flops_of(node: Scalar) -> int:
    if node.op in DOTS:
        return 2 * DOTS[node.op].length - is_float(node.dtype)  # a float sum is counted as such
    is_arithmetic = node.op == "reduce" or (node.op in PRIMITIVES and node.op != "select")
    return 0 if not is_arithmetic or not is_float(node.args[0].dtype) else 2 if node.op == "fma" else 1


@lru_cache(maxsize=1 << 12)
def count_flops(kernel: Kernel) -> Int:
    """Floating-point operations: 2 for a multiply-add, 1 for any other arithmetic, comparison or function.

    Narrow multiply-adds that stand in for float32 ones count alike. A loop counts as if it never stopped early.
    """
    counts = []
    for stage in kernel.stages:
        points = product(axis.extent for axis in kernel.axes + stage.axes)
        counts += [points for store in stage.stores if store.combine and is_float(store.buffer.dtype)]
        counts += [
            points * product(axis.extent for axis in around + node.bound_axes) * flops
            for node, around in stage.scopes
            if (flops := _flops_of(node))
        ]
    return total(counts)


def count_depth(kernel: Kernel, sizes: Sizes) -> int:
    """The longest chain of floating-point operations, with reductions, scans and scatters done as trees."""

    def tree(axes: tuple[Axis, ...]) -> int:
        return max(evaluate(product(axis.extent for axis in axes), sizes) - 1, 0).bit_length()

    ready: dict[Buffer, int] = {}
    for stage in kernel.stages:
        depth: dict[Scalar, int] = {}
        for node in stage.body:
            before = max((depth[arg] for arg in node.args), default=0)
            if node.op == "loop":
                depth[node] = before * evaluate(node.data.extent, sizes)
            elif node.op == "load":
                depth[node] = max(before, ready.get(node.data, 0))
            else:
                depth[node] = before + _flops_of(node) * (tree(node.bound_axes) if node.op == "reduce" else 1)
        for store in stage.stores:
            combined = (store.running,) if store.running else stage.axes if store.combine else ()
            ready[store.buffer] = depth[store.value] + tree(combined) * is_float(store.buffer.dtype)
    return max(ready.values(), default=0)
