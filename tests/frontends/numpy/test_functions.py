"""Each expression is run by NumPy and traced. `a` and `b` are 4 x 5, `t` is 2 x 3 x 4, `v` has 5 elements."""

import inspect
import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from tracing_support import assert_like_numpy, sample, trace

import workbench as wb

ARGUMENTS = {
    "a": sample(4, 5),
    "b": sample(4, 5, dtype=np.float32, seed=1),
    "t": sample(2, 3, 4),
    "v": sample(5),
    "n": sample(4, 5, dtype=np.int32),
    "u": sample(4, 5, dtype=np.uint8),
    "h": sample(4, 5, dtype=np.float16),
    "i": np.array([3, -1, 0, 3]),
    "m": sample(4, 5, dtype=bool),
    "x": np.array([[np.nan, 1.5, -np.inf, 0.0, -2.5], [np.nan, np.inf, -0.0, np.nan, 2.5]]),
}

CASES = {
    "reductions": [
        lambda a, n, u, m, h: (a.sum(), n.sum(0), u.sum((0, 1), keepdims=True), m.sum(-1), h.sum(), n.prod(1)),
        lambda a, n, m: (a.max(), np.min(n, axis=0), m.any(1), np.all(a, 0), np.ptp(a, 1), np.count_nonzero(n, 0)),
        lambda a, m: (a.sum(where=m), a.max(1, where=m, initial=-9), a.mean(0, where=m | (a > -9)), a.sum(initial=2)),
        lambda t, n, h: (t.mean((0, 2)), n.mean(), h.mean(1), t.var(1), n.std(0, ddof=1), np.var(t, keepdims=True)),
        lambda a, n: (a.argmin(), a.argmax(0), np.argmin(n, axis=1, keepdims=True), n.argmax(keepdims=True)),
        lambda x: (x.argmin(1), x.max(0), np.nansum(x[:, :2], 1), np.nanmin(x[:, 1:], 1), np.nanmean(x[:, 3:])),
        lambda a, u, m: (a.cumsum(), np.cumsum(u, 1), m.cumsum(0), a.cumprod(0), np.maximum.accumulate(a, 1)),
        lambda a, b, n: (np.add.reduce(a), np.logical_or.reduce(n, 1), b.sum(dtype=np.float64), a[:0].sum(0)),
        lambda a, v, n: (np.average(a, 1, v), np.average(n, weights=abs(a)), np.median(a, 0), np.median(n)),
        lambda a, n, x: (np.sort(a), np.sort(n, None), np.argsort(n, 0, kind="stable"), np.sort(x), np.median(x, 1)),
        lambda a, n: (np.linalg.norm(a), np.linalg.norm(n, axis=1, keepdims=True), np.linalg.norm(a, 1)),
        lambda a, v: (*(np.linalg.norm(v, p) for p in (0, 1, 3, np.inf, -np.inf)), np.linalg.norm(a, np.inf)),
    ],
    "products": [
        lambda a, b, v, t: (a @ b.T, a @ v, v @ a.T, v @ v, t @ a, a.T.dot(a), np.dot(t, t.mT), np.dot(2, b)),
        lambda n, u, m, h: (n @ u.T, m @ m.T, h @ h.T),
        lambda a, t: (np.einsum("ij,kj", a, a), np.einsum("...k,kl->l...", t, a), np.einsum("ii", a[:, :4])),
        lambda a, v: (np.einsum("ij,j,ik->k", a, v, a, optimize=True), np.einsum(a, [0, 1], v, [1], [0])),
        lambda a, t, v: (np.tensordot(t, a, 1), np.tensordot(t, t, ([0, 2], [0, 2])), np.inner(a, v), np.vdot(a, a)),
        lambda a, v: (np.outer(a, v), np.subtract.outer(v, a), np.kron(a, v), np.trace(a, 1), np.vecdot(a, v)),
        lambda a, v: (np.cross(a[:, :3], v[:3]), np.polyval(v, a), np.polyval([2, 0, 1], v)),
        lambda a, v: [f(a.ravel(), v[:4], mode) for f in (np.convolve, np.correlate) for mode in ("full", "same")],
        lambda a, v: [f(v[:4], a.ravel(), mode) for f in (np.convolve, np.correlate) for mode in ("valid", "same")],
    ],
    "views": [
        lambda t: (t.T, t.transpose(1, 2, 0), t.swapaxes(0, 1), np.moveaxis(t, 0, -1), t.reshape(4, -1), t.ravel()),
        lambda t: (t.T.reshape(-1), t.reshape(6, 4, order="F"), t.flatten("F"), t[:1].squeeze(), np.expand_dims(t, 1)),
        lambda a, v: (np.flip(a), np.fliplr(a), np.flipud(a), np.rot90(a), np.rot90(a, 3), np.atleast_3d(v), a.real),
        lambda a, v: (*np.split(a, 2), *np.array_split(v, 3), *np.hsplit(a, [1, 3]), *np.unstack(a), *v),
        lambda a, v: (np.broadcast_to(v, (2, 5)), *np.broadcast_arrays(v, a), a.diagonal(-1), np.diag(a, 2)),
        lambda a: (sliding_window_view(a, (2, 3)).sum((2, 3)), sliding_window_view(a, 2, axis=0)),
    ],
    "joining": [
        lambda a, b, n: (np.concatenate([a, b, n]), np.concatenate((a, a[:, :0], b), 1), np.concatenate([a, n], None)),
        lambda a, v: (np.stack([a, a], -1), np.vstack([a, v]), np.hstack([v, 1.0, [2, 3]]), np.column_stack([v, a.T])),
        lambda a, v: (np.dstack([a, a]), np.append(a, v), np.array([v[0], 2 * v[1], 3]), np.array([[*a.ravel()]])),
        lambda a, v: np.concatenate([a.astype(np.float32), -1, 0.5], axis=None),
        lambda a: (np.roll(a, 2), np.roll(a, -1, 0), np.roll(a, (1, 7), (0, 1)), np.roll(a, 0, 1)),
        lambda a: [np.pad(a, ((1, 5), (7, 0)), mode) for mode in ("constant", "edge", "wrap", "reflect", "symmetric")],
        lambda a, n: (np.pad(n, 1, constant_values=7), np.pad(a, (1, 2), constant_values=((1, 2), (3, 4)))),
        lambda a, v: (np.tile(v, (2, 2)), np.tile(a, 2), a.repeat(2, 0), np.repeat(a, 2), v.repeat([1, 0, 2, 1, 3])),
        lambda a, m: (np.diff(a), np.diff(a, 2, 0), np.diff(m), np.diff(a, prepend=0), np.delete(a, [0, 2], 1)),
        lambda a, v: (*np.gradient(a), np.gradient(v, 0.5), *np.meshgrid(v, a[0, :3]), np.linspace(v[0], v[1], 4)),
        lambda a, v: (np.tril(a), np.triu(a, 1), np.diag(v), np.diag(v, -2), np.diag(v, 1)),
        lambda a, n: (np.zeros_like(a), np.ones_like(n, float), np.full_like(n, a[0, 0]), np.full((2, 3), a.sum())),
    ],
    "lookups": [
        lambda a, i: (a[i], a[:, i], a[i, i], a[i[:, None], i], a[[0, 2], 1:], a[i[0]], a[i[0], i[1]], a[[]]),
        lambda t, i: (
            t[0, :, i],
            t[:, 1, i],
            t[[0, 1], :, [1, 3]],
            t[..., i],
            t[None, [1], ..., None, i],
            t[:, [0], i],
        ),
        lambda a, i: (a[np.array([True, False, True, True])], a[np.arange(4), i], a[np.ix_([0, 1], [2, 4])]),
        lambda a, i, n: (a.take(i, 1), np.take(a, n, mode="wrap"), np.take(a, n, 0, mode="clip"), np.take(a, 3)),
        lambda a: np.take_along_axis(a, a.argsort(1)[:, :2], 1),
        lambda a, v, n: (np.searchsorted(np.sort(v), a), np.searchsorted(np.arange(-3, 4), n, side="right")),
        lambda a, v: (np.interp(a, np.linspace(-1, 1, 5), v), np.interp(a[0, 0], [0, 1], [2, 3], left=7)),
    ],
    "statistics": [
        lambda a, b, n: (
            np.percentile(a, 30),
            np.quantile(b, 0.9, 1, keepdims=True),
            np.percentile(n, [0, 55, 100], 0),
        ),
        lambda u, a: (np.bincount(u[0], minlength=10), np.bincount(u[1], a[0], 12), *np.histogram(a, 4, (-1, 1))),
        lambda a, n: (*np.histogram(n, [-9, 0, 2, 9], weights=a), np.digitize(a, [0, 1]), np.digitize(n, [3, 0], True)),
        lambda a, v: (np.cov(a), np.cov(a, rowvar=False, bias=True), np.cov(v), np.cov(v, a[0]), np.corrcoef(a)),
        lambda a, v, n: (np.trapezoid(a), np.trapezoid(a.T, v, axis=0), np.isin(n, [0, 1]), np.partition(v, 2)[2]),
    ],
    "spellings": [
        lambda v: np.add(v, 1, out=None, where=np.ones((2, 5), bool)),
        lambda a, n: (np.float32(a), np.float64(n.sum()) * a, np.int32([a[0, 0], 2]), a.view(np.int64), a.flat[3:9]),
        lambda a, b: (np.c_[a, a[:, 0]], np.r_[b[0], 1.0], np.block([[a, b], [b, a]]), np.mgrid[:4, :5][1] * a),
        lambda a: (np.sum([a, a], 0), np.mean([a.sum(), a.max()]), np.maximum.reduce([a, -a]), np.exp((a[0, 0], 1))),
        lambda a: (a.max(0, None, True), np.sum(a, 0, None, None, True), a.dot(a.T, np.empty((4, 4)))),
        lambda a: (np.linalg.matrix_power(a[:, :4], 5), np.linalg.multi_dot([a, a.T, a]), np.meshgrid(a[0], a[1])[0]),
        lambda a, v: (
            a[np.unravel_index(a.argmax(), a.shape)],
            a[np.where(a > 0)].sum(),
            v[np.nonzero(v > 0)[0]].min(),
        ),
    ],
    "corners": [
        lambda a: [a[rows, columns].sum() for rows, columns in [np.nonzero(a > 0)]],
        lambda a, t: (t[:, *np.nonzero(t[0] > 0)].sum(1), a[1, np.flatnonzero(a[0] > 0)].sum()),
        lambda v: (np.r_[0:3, v], np.c_[0:1:5j, v], np.linspace(0, stop=v[0], num=3), v * (0 in np.eye(2))),
        lambda a, n, u, i: [np.subtract.at(each, i, u) for each in (a, n)],
        lambda u, i: np.subtract.at(u, i, 1),
        lambda x, n: (np.nanvar(x[:, 3:], 1, ddof=1), np.nanstd(x[:, 3:], 1, ddof=2), np.nanvar(n, 0, ddof=4)),
        lambda t: (np.trapezoid(t, dx=t[0, :2, :1], axis=1), np.trapezoid(t, t[0, :, 0], axis=1), np.trapezoid(t, t)),
        lambda a: (np.delete(a, [], 0), a.take([], 1), np.tensordot(a, a, np.int64(2)), np.ones_like(a, int, "F")),
        lambda u: np.unravel_index(u, (2, 5)),
        lambda n, b: (np.add.outer(n, 1), np.multiply.outer(2.5, b)),
        lambda n, x: (np.quantile(n, 1, 0), np.nansum(x, 1, where=np.isfinite(x)), np.nanmean(x, where=x < 2)),
        lambda v: (np.partition(v, 4)[4], np.average(v, weights=abs(v)), np.histogram(v, np.sort(v))[0]),
    ],
    "masks": [
        lambda a, m: (a[m].sum(), a[a > 0].mean(), (a[m] ** 2 + 1).max(), a[m].std(), np.sum(a[m] * a[m]), a[m].size),
        lambda a, v: (a[:, v > 0].sum(1), a[a[:, 0] > 0].mean(0), a[a[:, 0] > 0].sum(1).min(), (a[:, v > 0] > 0).any()),
    ],
    "elementwise": [
        lambda a, b, n, u: (np.where(a > 0, b, 0), np.where(n, u, 2.5), np.where(a > 0, 1, 0), np.where(True, a, n)),
        lambda a, b, u: (a.clip(-1, 1), np.clip(b, None, a), np.clip(u, -5, 300), np.clip(u, 1.5, 4), b.clip(min=0)),
        lambda a: (a.clip(0), a.clip(0, max=1), a.clip(None, 0, np.empty_like(a))),
        lambda a, n: (a.round(), np.round(a, 2), np.round(n, -1), round(a.sum(), 1), *divmod(n, 4), *np.modf(a)),
        lambda x, a: (np.nan_to_num(x), np.isclose(x, x), np.isclose(a, a + 1e-7), np.allclose(a, a), np.sinc(a)),
        lambda a, n: (np.select([a > 1, a > 0], [n, 2], 7), a.astype(np.int16), n.astype(bool), np.array_equal(a, n)),
        lambda a, n, b: (a**2, a**3, abs(a) ** 0.5, a**-1, abs(b) ** 1.5, 2**a, n**2, n**0, 2 ** abs(n), a**n),
        lambda u, n: (u < -1, u == 300, n.astype(np.int64) < u.astype(np.uint64), np.add(u, u, dtype=np.float32)),
        lambda a, b: (b * a[0, 0], b * a[0, 0].item(), b + np.float64(1), b * 2, b + [1, 2, 3, 4, 5], a[0, 0] * 2),  # noqa: RUF005
    ],
}


def arguments_of(case):
    return [ARGUMENTS[name] for name in inspect.signature(case).parameters]


def all_cases():
    return [pytest.param(case, id=f"{family}{n}") for family, cases in CASES.items() for n, case in enumerate(cases)]


pytestmark = pytest.mark.filterwarnings("ignore:Degrees of freedom")


@pytest.mark.parametrize("case", all_cases())
def test_on_the_reference(case):
    assert_like_numpy(case, *arguments_of(case))


@pytest.mark.slow
@pytest.mark.parametrize("case", all_cases())
def test_optimised_for_the_cpu(case):
    assert_like_numpy(case, *arguments_of(case), compiled=True)


REJECTED = [
    lambda a: np.argpartition(a, 5),
    lambda a: np.partition(a, 1.5),
    lambda a: a.sort(kind="best"),
    lambda a: a.sum([0]),
    lambda a: a.sum(initial=[1, 2]),
    lambda a, n: a.sum(where=n),
    lambda a: a[:0].max(),
    lambda a: a[:0].argmin(),
    lambda a: np.nanmax(a[:0]),
    lambda a: np.add.accumulate(a, None),
    lambda a: np.round(a, 1.5),
    lambda a: np.select([a], [a]),
    lambda a: np.histogram(a, [2, 1, 0]),
    lambda a: np.digitize(a, [0, 2, 1]),
    lambda a, v: np.convolve(a, v),
    lambda u: np.bincount(u, minlength=10),
    lambda a: np.pad(a, -1),
    lambda a: np.diff(a, -1),
    lambda a: np.copy(a, "Z"),
    lambda v: np.meshgrid(v, v, indexing="yx"),
    lambda v: np.searchsorted(v, v, "middle"),
    lambda v: np.unravel_index(v, (2, 3)),
    lambda v: np.nonzero(v[0]),
    lambda v: np.linspace(v[0], v[1], -2),
    lambda v: np.block([[v], v]),
]


@pytest.mark.parametrize("case", REJECTED)
def test_what_numpy_rejects_is_rejected_in_its_words(case):
    with pytest.raises((TypeError, ValueError)) as by_numpy:
        case(*map(np.copy, arguments_of(case)))
    with pytest.raises(wb.TraceError, match=re.escape(str(by_numpy.value))):
        trace(case, *arguments_of(case))


def test_a_call_is_checked_without_the_memory_that_it_would_take():
    huge = np.broadcast_to(0.0, (1 << 20, 1 << 20))
    graph = trace(lambda a: np.partition(a @ a, 10).sum(0), huge).graph
    assert graph.type(graph.outputs[0]).shape == (1 << 20,)
