"""`wb.map`, `wb.reduce`, `wb.iterate` and `wb.loop`, against the same thing written without them."""

import numpy as np
import pytest
from tracing_support import assert_alike, assert_like_numpy, sample, trace

import programs
import workbench as wb
from support import labels


def test_a_product_by_indices_is_one_kernel():
    def product(a, b):
        return wb.map(lambda i, j: wb.reduce(np.add, lambda k: a[i, k] * b[k, j], a.shape[1]), (len(a), b.shape[1]))

    a, b = sample(7, 9), sample(9, 21)
    assert_alike(product(a, b), a @ b)
    assert labels(trace(product, a, b)) == ["map"]
    assert_like_numpy(product, a, b, compiled=True)


def test_indices_can_be_computed_with_and_come_from_data():
    def formula(a, order, scale):
        n = len(a)
        return wb.map(lambda i: np.where(i % 2 == 0, a[(i + 1) % n, -1], scale * a[order[i], 0] + i + a.sum()), n)

    a, order = sample(5, 3), np.array([4, 0, -1, 2, 2])
    i = np.arange(5)
    assert_alike(formula(a, order, 2.0), np.where(i % 2 == 0, np.roll(a[:, -1], -1), 2 * a[order, 0] + i + a.sum()))
    assert_like_numpy(formula, a, order, 2.0, compiled=True)


def test_nested_reductions():
    def largest_row_sum(a):
        return wb.reduce(np.maximum, lambda k: wb.reduce(np.add, lambda k2, m: a[k, k2, m], a.shape[1:]), len(a))

    a = sample(3, 4, 5, dtype=np.int32)
    assert_alike(largest_row_sum(a), a.sum((1, 2)).max())
    assert_like_numpy(largest_row_sum, a)


def test_a_map_cannot_read_outside_an_array():
    with pytest.raises(wb.WorkbenchError, match="index 4 is out of range"):
        trace(lambda a: wb.map(lambda i: a[i + 1], 4), sample(4)).compile("cpu")(sample(4))


def escape_counts(cr, ci):
    def step(x, y, n):
        return x * x - y * y + cr, 2 * x * y + ci, n + 1

    return wb.iterate(60, step, 0.0, 0.0, 0, until=lambda x, y, n: x * x + y * y > 4)[2]


def test_mandelbrot():
    def count(c):
        z = n = 0
        while n < 60 and abs(z) <= 2:
            z, n = z * z + c, n + 1
        return n

    cr, ci = np.linspace(-2.01, 0.6, 37), np.linspace(-1.1, 1.1, 11)[:, None]
    assert_alike(escape_counts(cr, ci), np.vectorize(count)(cr + 1j * ci))
    assert labels(assert_like_numpy(escape_counts, cr, ci, compiled=True)) == ["iterate"]


def test_newtons_method_within_a_map():
    def roots(a):
        def root(i):
            return wb.iterate(50, lambda x: (x + a[i] / x) / 2, a[i], until=lambda x: abs(x * x - a[i]) < 1e-13 * a[i])

        return wb.map(root, len(a))

    a = np.exp(3 * sample(19))
    assert_alike(roots(a), np.sqrt(a))
    assert_like_numpy(roots, a, compiled=True)


def test_a_loop_is_not_unrolled_and_may_write_to_arguments():
    def jacobi(a, b):
        def sweep(_):
            for old, new in ((a, b), (b, a)):
                new[1:-1, 1:-1] = 0.2 * (
                    old[1:-1, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:] + old[2:, 1:-1] + old[:-2, 1:-1]
                )

        wb.loop(50, sweep)
        return a

    a, b = sample(6, 11), sample(6, 11, seed=1)
    assert_alike(jacobi(a.copy(), b.copy()), programs.jacobi2d(a.copy(), b.copy()))
    assert labels(assert_like_numpy(jacobi, a, b, compiled=True)) == ["loop"]


def test_a_loop_stops_on_the_data():
    def solve(a, b):
        def step(_, x, rounds):
            return x + (b - a @ x) / np.diag(a), rounds + 1

        return wb.loop(None, step, np.zeros(len(b)), 0, until=lambda x, _: np.linalg.norm(a @ x - b) < 1e-13)

    a, b = sample(5, 5) + 8 * np.eye(5), sample(5)
    assert_alike(solve(a, b)[0], np.linalg.solve(a, b))
    assert_like_numpy(solve, a, b)


def test_nested_loops_with_counts_from_data_and_rows_by_number():
    def running(x, counts):
        out, total = np.zeros((len(x) + 1, 3)), np.zeros(3)

        def row(i):
            out[i + 1] = wb.loop(counts[i], lambda j, value: value + x[i] * j, out[i])
            out[i][0] += 1
            total[:] += out[i]

        wb.loop(len(x), row)
        return out, total

    assert_like_numpy(running, sample(4, 3).astype(np.float32), np.array([2, 0, 3, 1]), compiled=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a: wb.loop(3, lambda i, x: x + a, 0.0), r"starts with shape \(\) but gets \(4,\)"),
        (lambda a: wb.loop(3, lambda i, n: n + a.sum(), 0), "starts as int64 but becomes float64"),
        (lambda a: wb.loop(3, lambda i, x: (x, x), a), "has 1 parts, but its step returns 2"),
        (lambda a: wb.loop(3, lambda i, x: x, a, until=lambda x: x > 0), "must give one boolean"),
        (lambda a: wb.loop(None, lambda i, x: x, a), "would never end"),
        (lambda a: wb.loop(2, lambda i, x: x + a[i : i + 1], a), r"start \+ np.arange"),
        (lambda a: wb.map(lambda i: a + i, 4), "index this array"),
        (lambda a: wb.map(lambda i: a[i] if a[i] > 0 else 0.0, 4), "use np.where"),
        (lambda a: wb.map(lambda i: a[i:], 4), "run time|integer indices"),
        (lambda a: wb.iterate(3, lambda x: x - x.mean(), a), "cannot take a single element"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(wb.TraceError, match=message):
        trace(function, sample(4))
