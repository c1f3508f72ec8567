"""Seeded random programs, with NumPy as the oracle."""

import itertools
import operator

import numpy as np
import pytest
from tracing_support import assert_like_numpy, sample

import workbench as wb
from workbench.frontends.numpy.formulas import FORMULAS

DTYPES = [np.dtype(name) for name in ("bool", "int8", "uint8", "int32", "int64", "uint64", "f2", "f4", "f8")]
UFUNCS = [getattr(np, name) for name in FORMULAS if hasattr(np, name)]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 8.0, 1000.0, np.inf, -np.inf, np.nan]


def numpy_refuses(function, *args):
    try:
        with np.errstate(all="ignore"):
            function(*args)
    except (TypeError, ValueError, OverflowError, IndexError):
        return True
    return False


def assert_agrees(function, *args, **options):
    """What NumPy refuses is refused too."""
    if numpy_refuses(function, *(np.copy(each) if isinstance(each, np.ndarray) else each for each in args)):
        with pytest.raises(wb.WorkbenchError):
            wb.trace(function, *args).compile("reference")(*args)
    else:
        assert_like_numpy(function, *args, **options)


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_ufuncs_follow_numpys_types(ufunc):
    rng = np.random.default_rng(list(ufunc.__name__.encode()))
    choices = [*DTYPES, 3, -2, 300, 2.5, True, np.float32(1.5), np.int16(2)]
    pairs = list(itertools.product(DTYPES, choices)) if ufunc.nin == 2 else [(dtype,) for dtype in DTYPES]
    for place in rng.permutation(len(pairs))[:14]:
        kinds = pairs[place][:: rng.choice([1, -1])]
        operands = [sample(6, dtype=k, seed=n) if isinstance(k, np.dtype) else k for n, k in enumerate(kinds)]
        if ufunc is np.power and isinstance(operands[1], np.ndarray):
            operands[1] = abs(operands[1])  # NumPy raises on a negative one, which shows only at run time
        if ufunc is np.reciprocal:
            operands[0][operands[0] == 0] = 1  # for integers, NumPy's answer depends on the platform
        assert_agrees(lambda *given: ufunc(*given), *operands)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_compiled_ufuncs_on_special_values(dtype):
    def everything(a, b):
        usable = [each for each in UFUNCS if not numpy_refuses(each, *[dtype(1)] * each.nin)]
        return {each.__name__: each(*(a, b)[: each.nin]) for each in usable}

    a, b = np.meshgrid(*[np.array(SPECIAL, dtype)] * 2)
    assert_like_numpy(everything, a, b, compiled=True)


def random_slice(rng, extent):
    start, stop = (None if rng.random() < 0.4 else int(rng.integers(-extent - 1, extent + 2)) for _ in range(2))
    cut = slice(start, stop, int(rng.choice([1, 1, 1, 2, 3, -1, -2])))
    return cut if range(extent)[cut] or rng.random() < 0.1 else slice(None)


def random_key(rng, shape, advanced=False):
    key = []
    for extent in shape:
        kind = rng.choice(["slice", "slice", "int", "array" if advanced else "slice"]) if extent else "slice"
        key += [None] * (rng.random() < 0.12)
        if kind == "array":
            key.append(rng.integers(-extent, extent, [(2,), (3, 1), (1,)][rng.integers(3)]))
        else:
            key.append(random_slice(rng, extent) if kind == "slice" else int(rng.integers(-extent, extent)))
    return (*key, ...) if rng.random() < 0.7 else (..., *key)


def random_view(rng, array):
    kind = rng.integers(6)
    if kind < 3:
        return array[random_key(rng, array.shape)]
    if kind == 3:
        return array.transpose(rng.permutation(array.ndim).tolist())
    half = 2 if array.size % 2 == 0 < array.size else 1
    return array.ravel() if kind == 4 else array.reshape([(half, -1), (-1, half)][rng.integers(2)] if array.size else 0)


def random_program(seed):
    """Views of views, written to in every way. Everything that it makes is returned, so every alias shows."""

    def program(a, b):
        rng = np.random.default_rng(seed)
        pool = [a, b, np.zeros((3, 4)), np.arange(12.0).reshape(2, 6)]
        for _ in range(12):
            target, other = (pool[n] for n in rng.integers(len(pool), size=2))
            values = np.take(other, np.arange(target.size), mode="wrap") if other.size else np.ones(target.size)
            values = values.reshape(target.shape)
            kind = rng.integers(9)
            if kind < 3:
                pool.append(random_view(rng, target))
            elif kind == 3:
                key = random_key(rng, target.shape, advanced=True)
                target[key] = np.flip(values)[key] if rng.random() < 0.7 else other.sum()
            elif kind == 4:
                [operator.iadd, operator.isub][rng.integers(2)](target, np.flip(target) if target.ndim else 1)
            elif kind == 5:
                target[random_key(rng, target.shape)] *= 0.5
            elif kind == 6 and target.ndim:
                target[values > 0.1] -= 1
            elif kind == 7:
                np.add(values, 1, out=target, where=values < 0.1)
            else:
                pool.append(target[random_key(rng, target.shape, advanced=True)].copy())
        return pool

    return program


@pytest.mark.parametrize("seed", range(100))
def test_views_alias_as_in_numpy(seed):
    assert_agrees(random_program(seed), sample(4, 6), sample(2, 3, 5), compiled=seed < 4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1015))
def test_views_alias_as_in_numpy_when_compiled(seed):
    assert_agrees(random_program(seed), sample(6, 19), sample(2, 3, 37), compiled=True)


@pytest.mark.parametrize("seed", range(40))
def test_rows_and_columns_written_one_by_one(seed):
    def program(a):
        rng, seen = np.random.default_rng(seed), []
        for _ in range(4):
            lines = [a, a.T, a[1:-1, 2:], a[::-1]][rng.integers(4)]
            start, step = int(rng.integers(len(lines))), int(rng.choice([1, -1]))
            for line in range(len(lines))[start::step]:
                lines[line] = lines[line - step * (line != start)][::-1] / 2 + a[tuple(rng.integers(6, size=2))]
                if rng.random() < 0.3:
                    lines[line] += 1
                if rng.random() < 0.2:
                    seen.append(a[random_key(rng, a.shape)] * 1)
        return seen

    assert_like_numpy(program, sample(9, 6), compiled=seed < 2)


@pytest.mark.parametrize("seed", range(100))
def test_indices_that_are_data(seed):
    rng = np.random.default_rng(seed)
    a = sample(3, 4, 5)
    key = [np.int64(each) if type(each) is int else each for each in random_key(rng, a.shape, advanced=True)]
    places = [n for n, each in enumerate(key) if isinstance(each, np.ndarray | np.integer)]

    def read_and_write(a, *arrays):
        given = {n: each[()] for n, each in zip(places, arrays, strict=True)}
        index = tuple(given.get(n, each) for n, each in enumerate(key))
        before = a[index] * 2
        a[index] += before
        np.add.at(a, index, before)
        return before

    assert_agrees(read_and_write, a, *(np.asarray(key[n]) for n in places), compiled=seed < 3)
