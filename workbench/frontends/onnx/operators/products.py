"""Matrix products and determinants."""

import operator
import re
import string

import opt_einsum

from workbench.errors import ModelError
from workbench.frontends.onnx.operators.checks import require, require_rank, require_shape
from workbench.frontends.onnx.operators.precision import widened
from workbench.frontends.onnx.registry import integers_in, lowers
from workbench.ir import Buffer, Int, Scalar
from workbench.ir.kernel import loop_over
from workbench.ir.scalar import checked, const, reduce, select
from workbench.ir.types import FLOAT64, is_float
from workbench.ops import ArgReduce, Einsum, Fill, Tensor, primitive, tabulate

_ASSUMED_EXTENT = 64  # of a symbolic size, when choosing the order of several products
_LARGEST_DETERMINANT = 256


lowers("MatMul")(operator.matmul)


@lowers("Gemm")
@widened
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require_rank(b, "second input", 2, 2)
    left = a.transpose([*range(a.rank - 2), -1, -2]) if transA and a.rank > 1 else a
    product = left @ (b.T if transB else b)
    if not is_float(a.dtype) and not (float(alpha).is_integer() and float(beta).is_integer()):
        product, c = product.cast(FLOAT64), c and c.cast(FLOAT64)
    result = product if alpha == 1 else alpha * product
    if c is not None and beta != 0:
        result = result + (c if beta == 1 else beta * c)
    require_shape(result, "result, with C added,", product.shape)
    return result.cast(a.dtype)


def _explicit(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with the ellipsis and an implicit result written out."""
    given, arrow, result = "".join(equation.split()).partition("->")
    terms = given.split(",")
    if len(terms) != len(ranks) or not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", t) for t in (*terms, result)):
        raise ModelError(f"{equation!r} is not an equation for {len(ranks)} operands")
    hidden = [max(rank - len(term) + 3, 0) if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(hidden)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    operands = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True)]
    if list(map(len, operands)) != ranks:
        raise ModelError(f"{equation!r} does not fit operands of ranks {ranks}")
    return operands, result.replace("...", spare)


@lowers("Einsum")
@widened
def einsum(*tensors: Tensor, equation: str) -> Tensor:
    """More than two operands are multiplied in pairs, in the order that opt_einsum finds cheapest."""
    terms, result = _explicit(equation, [x.rank for x in tensors])
    pending = list(zip(terms, tensors, strict=True))
    if len(pending) > 2:
        extents: dict[str, int] = {}
        for term, x in pending:
            for letter, n in zip(term, x.shape, strict=True):
                extents[letter] = max(extents.get(letter, 1), n if isinstance(n, int) else _ASSUMED_EXTENT)
        for step in opt_einsum.paths.auto(list(map(frozenset, terms)), frozenset(result), extents)[:-1]:
            letters, operands = zip(*(pending.pop(place) for place in sorted(step, reverse=True)), strict=True)
            needed = result + "".join(term for term, _ in pending)
            kept = "".join(letter for letter in dict.fromkeys("".join(letters)) if letter in needed)
            pending.append((kept, Tensor.of(tensors[0].graph, Einsum(f"{','.join(letters)}->{kept}"), *operands)))
    letters, operands = zip(*pending, strict=True)
    return Tensor.of(tensors[0].graph, Einsum(f"{','.join(letters)}->{result}"), *operands)


@lowers("GroupedMatMul")
def grouped_matmul(
    x: Tensor, weights: Tensor, choices: Tensor, bias: Tensor | None = None, *, transB: int = 0
) -> Tensor:
    """Each row reads its groups' weights where they lie; they are never gathered."""
    require_rank(weights, "weights", 3, 3)
    weights = weights.transpose([0, 2, 1]) if transB else weights
    groups, depth, width = weights.shape
    require_shape(x, "input", [None, depth])
    require_shape(choices, "group_indices", [x.shape[0], None])
    require_shape(bias, "bias", [groups, width])

    def element(index: list[Int], rows: Buffer, matrices: Buffer, chosen: Buffer, offsets: Buffer | None) -> Scalar:
        row, choice, column = index
        group, k = checked(chosen[row, choice], groups), loop_over("k", depth)
        total = reduce("add", [k], rows[row, k] * matrices[group, k, column])
        return total if offsets is None else total + offsets[group, column]

    return tabulate("grouped_matmul", (*choices.shape, width), element, x, weights, choices, bias)


def _eliminate(matrix: Tensor, so_far: Tensor) -> tuple[Tensor, Tensor]:
    """One step of Gaussian elimination with partial pivoting: the smaller matrix, and the product of the pivots."""
    *batch, size, _ = matrix.shape
    best = primitive("abs", matrix.slice({-1: (0, 1, 1)})).apply(ArgReduce("max", matrix.rank - 2))

    def product(index: list[Int], a: Buffer, rows: Buffer, earlier: Buffer) -> Scalar:
        row = checked(rows[[*index, 0]], size)
        pivot = a[[*index, row, 0]]
        return earlier[index] * select(row.eq(0), pivot, -pivot)

    def remainder(index: list[Int], a: Buffer, rows: Buffer) -> Scalar:
        *which, i, j = index
        row = checked(rows[[*which, 0]], size)
        swapped, pivot = select(row.eq(i + 1), 0, i + 1), a[[*which, row, 0]]
        factor = select(pivot.eq(0), 0, a[[*which, swapped, 0]] / pivot)
        return a[[*which, swapped, j + 1]] - factor * a[[*which, row, j + 1]]

    smaller = tabulate("eliminate", (*batch, size - 1, size - 1), remainder, matrix, best)
    return smaller, tabulate("pivots", batch, product, matrix, best, so_far)


@lowers("Det")
@widened
def determinant(x: Tensor) -> Tensor:
    require_rank(x, "input", 2)
    require(x, x.shape[-1], "==", x.shape[-2], f"{x.type} is not square")
    (size,) = integers_in(x.shape[-1:])
    require(x, size, "<=", _LARGEST_DETERMINANT, "its matrices are too large")
    result = Tensor.of(x.graph, Fill(const(1, x.dtype), x.shape[:-2]))
    matrix = x.reshape([*x.shape[:-2], size, size])
    for _ in range(size):
        matrix, result = _eliminate(matrix, result)
    return result
