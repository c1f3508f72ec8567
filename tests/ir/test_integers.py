"""Every simplification and every proof is checked against plain Python arithmetic, at every point."""

import itertools
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.ir.integers import Axis, Symbol, bounds, evaluate, fold, is_nonnegative, maximum, minimum, substitute

M, N = Symbol("m"), Symbol("n")
I, J, K = Axis("i", 6), Axis("j", N), Axis("k", 4)  # noqa: E741
POINTS = [
    {"m": m, "n": n, "i": i, "j": j, "k": k}
    for m, n in itertools.product((0, 1, 2, 7), (1, 2, 5))
    for i, j, k in itertools.product(range(6), range(n), (0, 1, 3))
]
OURS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}
PYTHONS = OURS | {"min": min, "max": max}
OURS = OURS | {"min": minimum, "max": maximum}
CALLS = {"div": operator.floordiv, "mod": operator.mod, "min": min, "max": max}


def branches(children):
    divisors = st.sampled_from([1, 2, 3, 4, 6, 8, 12, 24, -2, ("+", M, 1), ("+", ("*", N, 2), 2), N])
    factors = st.sampled_from([2, 3, 4, 6, 24, -1, M, N])
    return st.one_of(
        st.tuples(st.sampled_from(["+", "+", "-", "min", "max"]), children, children),
        st.tuples(st.just("*"), children, factors),
        st.tuples(st.sampled_from(["//", "%"]), children, divisors),
    )


trees = st.recursive(st.sampled_from([M, N, I, J, K]) | st.integers(-9, 9), branches, max_leaves=7)


def compute(tree, operations, point=None):
    if isinstance(tree, tuple):
        return operations[tree[0]](*(compute(side, operations, point) for side in tree[1:]))
    return tree if point is None or isinstance(tree, int) else point[tree.name]


def at(expression, point):
    return fold(expression, lambda variable: point[variable.name], CALLS)


@settings(max_examples=400)
@given(trees)
def test_simplifying_bounding_and_proving_agree_with_brute_force(tree):
    expression = compute(tree, OURS)
    low, high = bounds(expression)
    for point in POINTS:
        expected = compute(tree, PYTHONS, point)
        assert at(expression, point) == expected
        assert low is None or evaluate(low, point) <= expected
        assert high is None or evaluate(high, point) >= expected
        assert expected >= 0 or not is_nonnegative(expression)


@settings(max_examples=300)
@given(st.recursive(st.sampled_from([M, N]) | st.integers(-9, 9), branches, max_leaves=7), st.sampled_from([2, 8, N]))
def test_rounded_sizes_agree_with_brute_force(tree, divisor):
    for sign in "+-":
        rounded = ("//", (sign, tree, ("%", ("*", tree, 1 if sign == "-" else -1), divisor)), divisor)
        expression = compute(rounded, OURS)
        for point in ({"m": m, "n": n} for m in range(10) for n in (1, 2, 5, 9)):
            assert at(expression, point) == compute(rounded, PYTHONS, point)


@settings(max_examples=150)
@given(trees, st.sampled_from([K + 2, 5 - K, (K * 3 + J) % 6, minimum(J, 5), 3]))
def test_substitution_agrees_with_brute_force(tree, replacement):
    expression = substitute(compute(tree, OURS), {I: replacement})
    for point in POINTS[::3]:
        assert at(expression, point) == compute(tree, PYTHONS, point | {"i": at(replacement, point)})


def test_nested_digits_that_sympy_gets_wrong():
    assert evaluate(8 * (M // 64 % 4) % 64, {"m": 128}) == 16


@pytest.mark.parametrize(
    ("built", "expected"),
    [
        ((M - 1) // 2 + 1, (M + 1) // 2),
        (((M + 1) // 2 + 1) // 2, (M + 3) // 4),
        (M * N * 768 // (M * N * 64), 12),
        ((16 * J + Axis("lane", 16)) // 64, J // 4),
        (maximum(maximum(M - 2, 0) - 2, 0), maximum(M - 4, 0)),
        (minimum(minimum(M, 512), M), minimum(M, 512)),
        (-(-M // 8), (M + 7) // 8),
        ((M - 3 - (M - 3) % 8) // 8, (M - 3) // 8),
        ((M + -M % 8) * N // 8, (M + 7) // 8 * N),
    ],
)
def test_equal_sizes_are_one_expression(built, expected):
    assert built == expected


def test_digits_of_a_collapsed_axis_join_again():
    height, width = (M + 1) // 2, (N + 3) // 4
    batch, y, x = Axis("b", 3), Axis("y", height), Axis("x", width)
    row = Axis("row", 3 * height * width)
    digits = {batch: row // width // height, y: row // width % height, x: row % width}
    assert substitute(((batch * height + y) * width + x) * 64, digits) == 64 * row
