"""The kernels that suit the tensor cores, found by their indices and formulas, whichever operators they came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from workbench.analysis.addressing import addressed, in_memory_order
from workbench.analysis.gpu.access import collapsed
from workbench.analysis.products import products
from workbench.ir import ROW_MAJOR, Axis, Buffer, DType, Int, Kernel, Layout, Scalar, Sizes, Stage, Store
from workbench.ir.integers import axes_of, evaluate
from workbench.ir.scalar import TRUE, apply, const, index_calls, loads, reduce, rewrite, select, walk
from workbench.ir.simplify import simplify, substitute
from workbench.ir.types import FLOAT32, FLOAT64, is_half

RAW_SCORE = Scalar("variable", FLOAT32, data="product")
PANEL_BYTES = 128  # of each row of a tile
_WIDEST_HEAD = 128


def total_of(dtype: DType) -> Scalar:
    """In an epilogue, the finished sum."""
    return Scalar("variable", dtype, data="total")


@dataclass(frozen=True)
class TiledKernel:
    """All is in flat memory. `kind` is the tensor cores' format; "tf32" stands for split float32."""

    batch: Int
    rows: Axis
    columns: Axis
    depth: Axis
    kind: str
    operands: tuple[Scalar, ...]
    epilogue: Stage

    @property
    def per_panel(self) -> int:
        """The elements in a row of a tile."""
        return PANEL_BYTES // self.operands[0].dtype.itemsize

    @property
    def sum_type(self) -> DType:
        return FLOAT64 if self.kind == "float64" else FLOAT32

    @property
    def passes(self) -> int:
        """How many times as long as a 16-bit product the tensor cores take."""
        return {"tf32": 4, "float64": 16}.get(self.kind, 1)

    @property
    def batches(self) -> Int:
        return self.batch.extent if isinstance(self.batch, Axis) else 1

    def extents(self, sizes: Sizes) -> list[int]:
        """The batches, rows, columns and depth."""
        return [evaluate(n, sizes) for n in (self.batches, self.rows.extent, self.columns.extent, self.depth.extent)]


@dataclass(frozen=True)
class MatrixProduct(TiledKernel):
    """The sum over `depth` of `operands[0]`, which has the rows, times `operands[1]`, which has the columns."""


@dataclass(frozen=True)
class FusedAttention(TiledKernel):
    """`operands` are queries, keys, values, and then `score`, which is a formula in `RAW_SCORE`."""

    keys: Axis
    without_nan: bool  # whether the model replaces weights that are NaN, as of a fully masked row, by 0

    @property
    def score(self) -> Scalar:
        return self.operands[3]


def _narrowed(factor: Scalar) -> Scalar:
    """The 16-bit value that a float32 one was widened from, if any."""
    if factor.op != "cast" or not is_half((half := factor.args[0]).dtype):
        return factor
    inner = _narrowed(half.args[0]) if half.op == "cast" else half
    return inner if inner.dtype == half.dtype else half


def _in_one_format(factors: Sequence[Scalar]) -> tuple[str, list[Scalar]]:
    narrow = list(factors if factors[0].dtype == FLOAT64 else map(_narrowed, factors))
    dtypes = {each.dtype for each in narrow}
    return (narrow[0].dtype.name, narrow) if len(dtypes) == 1 and FLOAT32 not in dtypes else ("tf32", list(factors))


def _factors(node: Scalar) -> tuple[Scalar, ...]:
    """Of a sum of products. A term that counts only under a condition, as in a short last chunk, has zeros there."""
    if node.op != "reduce" or node.data[0] != "add" or node.dtype not in (FLOAT32, FLOAT64):
        return ()
    (term,), condition = node.args, TRUE
    if term.op == "select" and term.args[2] is const(0, term.dtype) and not loads(term.args[0]):
        condition, term, _ = term.args
    return tuple(simplify(select(condition, factor, 0)) for factor in term.args) if term.op == "mul" else ()


def _is_plain(*values: Scalar) -> bool:
    return not any(node.bound_axes for node in walk(values))


def _replaced(root: Scalar, old: Scalar, new: Scalar) -> Scalar:
    return rewrite(root, lambda node: new if node is old else node)


def _joined(groups: Mapping[str, Sequence[Axis]]) -> tuple[list[Int], dict[Axis, Int]]:
    parts = [collapsed(axes, name=name) for name, axes in groups.items()]
    return [part.item for part in parts], {axis: digit for part in parts for axis, digit in part.digits.items()}


def _with_groups_apart(stage: Stage, order: list[Axis]) -> tuple[Stage, list[Axis]]:
    """A grouped convolution reads its input by `channel // width`. Cut in two there, that axis is batch and columns."""
    for call in index_calls(walk(stage.reductions)):
        axis, width = call.left, call.right
        if (
            call.kind == "div"
            and isinstance(axis, Axis)
            and axis in order
            and not axes_of(width)
            and axis.extent % width == 0
        ):
            parts = [Axis(f"({axis.name} group)", axis.extent // width), Axis(f"({axis.name} within)", width)]
            cut = stage.map(partial(substitute, replacements={axis: width * parts[0] + parts[1]}))
            return cut, [part for each in order for part in (parts if each is axis else [each])]
    return stage, order


def _matrix_product(kernel: Kernel, layouts: tuple[Layout, ...]) -> MatrixProduct | None:
    stage, order = _with_groups_apart(addressed(kernel, layouts, ())[0], in_memory_order(kernel, layouts))
    if stage.axes or stage.sequential or len(stage.reductions) != 1 or not (factors := _factors(stage.reductions[0])):
        return None
    (total,), own = stage.reductions, (factors[0].axes - factors[1].axes, factors[1].axes - factors[0].axes)
    if not _is_plain(*factors) or total not in stage.outermost_reductions or not total.axes <= set(order):
        return None
    # The epilogue runs along the columns, so those are whichever come last in the result's memory.
    swapped = next((axis in own[0] for axis in reversed(order) if axis in own[0] | own[1]), False)
    (left, right), own = (factors[::-1], own[::-1]) if swapped else (factors, own)
    groups = {"row": [a for a in order if a in own[0]], "column": [a for a in order if a in own[1]]}
    (batch, rows, columns, depth), digits = _joined(
        {"batch": [a for a in order if a not in own[0] | own[1]], **groups, "depth": total.bound_axes}
    )
    if not (isinstance(rows, Axis) and isinstance(columns, Axis) and isinstance(depth, Axis)):
        return None
    kind, operands = _in_one_format([substitute(factor, digits) for factor in (left, right)])
    epilogue = stage.map(lambda root: substitute(_replaced(root, total, total_of(total.dtype)), digits))
    return MatrixProduct(batch, rows, columns, depth, kind, tuple(operands), epilogue)


def _without_locals(kernel: Kernel, stages: Sequence[Stage]) -> Stage | None:
    """The last stage, with the definition of each local in its place, if that captures no axis."""
    defined: dict[Buffer, Store] = {}
    failed = False

    def rule(node: Scalar) -> Scalar:
        nonlocal failed
        if node.op != "load" or (store := defined.get(node.data)) is None:
            return node
        pairs = zip(store.dense_axes or (), node.index, strict=True)
        renamed = {axis: place for axis, place in pairs if axis and place.integer is not axis}
        bound = {axis for part in walk([store.value]) for axis in part.bound_axes}
        failed |= node.guard is not TRUE or any(axis in bound or place.axes & bound for axis, place in renamed.items())
        return substitute(store.value, renamed) if renamed and not failed else store.value

    for stage in stages[:-1]:
        for store in stage.map(lambda root: rewrite(root, rule)).stores:
            if store.buffer not in kernel.locals or store.buffer in defined or store.dense_axes is None:
                return None
            defined[store.buffer] = store
    last = stages[-1].map(lambda root: rewrite(root, rule))
    return None if failed or last.sequential else last


def _uncast(value: Scalar) -> Scalar:
    """Without roundings to 16 bits and back."""
    while value.op == "cast" and (value.dtype == FLOAT32 or is_half(value.dtype)):
        value = value.args[0]
    return value


def _softmax_of(weight: Scalar, key: Axis) -> tuple[Scalar, bool] | None:
    """The scores that `weight` is the softmax of, and whether it is 0 in place of NaN."""
    weight = _uncast(weight)
    without_nan = weight.op == "select" and weight is select(weight.args[2].ne(weight.args[2]), 0, weight.args[2])
    share = _uncast(weight.args[2]) if without_nan else weight
    for peak in (node for node in walk([share]) if node.op == "reduce" and node.data == ("max", (key,))):
        if peak.dtype == FLOAT32:
            power = apply("exp", peak.args[0] - peak)
            if share is power * (1.0 / reduce("add", [key], power)):
                return peak.args[0], without_nan
    return None


def _attention(kernel: Kernel, layouts: tuple[Layout, ...]) -> FusedAttention | None:
    last = _without_locals(kernel, addressed(kernel, layouts, ()))
    if last is None or len(last.axes) != 1 or len(last.outermost_reductions) != 1:
        return None
    (mixed,), (column,) = last.outermost_reductions, last.axes
    if not _factors(mixed) or mixed.dtype != FLOAT32 or len(mixed.bound_axes) != 1:
        return None
    (weight, values), (key,) = _factors(mixed), mixed.bound_axes
    if column in weight.axes or (softmax := _softmax_of(weight, key)) is None:
        return None
    score, without_nan = softmax
    raw, *others = [node for node in walk([score]) if node.bound_axes] or [score]
    if others or not _factors(raw) or raw.dtype != FLOAT32 or len(raw.bound_axes) != 1:
        return None
    (queries, keys), (depth,), order = _factors(raw), raw.bound_axes, in_memory_order(kernel, layouts)
    narrow = all(isinstance(axis.extent, int) and 0 < axis.extent <= _WIDEST_HEAD for axis in (depth, column))
    shared = keys.axes | values.axes
    (batch, rows), digits = _joined(
        {"batch": [a for a in order if a in shared], "query": [a for a in order if a not in shared]}
    )
    if not narrow or key in queries.axes or not isinstance(rows, Axis) or not _is_plain(values):
        return None
    kind, (*operands, _) = _in_one_format([queries, keys, values, weight])
    operands = [substitute(each, digits) for each in (*operands, _replaced(score, raw, RAW_SCORE))]
    epilogue = last.map(lambda root: substitute(_replaced(root, mixed, total_of(FLOAT32)), digits))
    return FusedAttention(batch, rows, column, depth, kind, tuple(operands), epilogue, key, without_nan)


@lru_cache(maxsize=1 << 12)
def tiled_form(kernel: Kernel, layouts: tuple[Layout, ...]) -> TiledKernel | None:
    if len(kernel.stages) == 1:
        return _matrix_product(kernel, layouts) if len(kernel.stages[0].reductions) == 1 else None
    return _attention(kernel, layouts) if len(products(kernel)) == 2 else None


def tensor_passes(kernel: Kernel) -> int | None:
    """`TiledKernel.passes`, if the tensor cores could run the kernel's products."""
    found = tiled_form(kernel, (ROW_MAJOR,) * len(kernel.inputs + kernel.outputs))
    return found.passes if found else None
