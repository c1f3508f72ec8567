import numpy as np
import pytest

from support import assert_runs_to, assert_same, build, normal
from workbench.ops import ArgReduce, Sort, Tensor


def awkward(dtype, *shape):
    """With many ties, and the extremes of the type."""
    if np.dtype(dtype).kind == "f":
        values, special = normal(*shape).round(1).astype(dtype), [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
    else:
        values, special = (
            (normal(*shape) * 9).astype(np.int64).astype(dtype),
            [np.iinfo(dtype).min, np.iinfo(dtype).max],
        )
    values.flat[np.random.default_rng(0).choice(values.size, 2 * len(special), replace=False)] = special * 2
    return values


@pytest.mark.parametrize("target", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("dtype", "length", "count", "descending"),
    [
        (np.float32, 40, None, False),
        (np.float32, "n", None, True),
        (np.float32, 1000, 50, True),
        (np.float32, 5000, 4, True),
        (np.uint8, 4999, 15, False),
        (np.float32, "n", 5, True),
        (np.float64, "n", 7, False),
        (np.float16, 40, 3, True),
        (np.int8, 1000, 300, False),
        (np.int64, 1000, 1, True),
        (np.uint16, "n", None, False),
    ],
)
def test_sort_is_stable_like_numpys(target, dtype, length, count, descending):
    ws = build(lambda x: tuple(Tensor.all_of(x.graph, Sort(0, descending, count), x)), x=(dtype, [length, 3]))
    ws.optimize(target)
    program = ws.compile(target, threads=1)
    for size in [length] if isinstance(length, int) else [count or 0, 9, 700]:
        x = awkward(dtype, max(size, 1000), 3)[:size] if size > 40 else awkward(dtype, 40, 3)[:size]
        ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
        order = np.argsort(-ranks if descending else ranks, 0, kind="stable")[:count]
        assert_same(program({"x": x}), {"y0": np.take_along_axis(x, order, 0), "y1": order}, 0, 0)


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_nan_wins_an_arg_reduction(target):
    ws = build(lambda x: (x.apply(ArgReduce("max", 1)), x.apply(ArgReduce("min", 0))), x=["n", 37])
    x = awkward(np.float32, 21, 37)
    assert_same(ws.compile(target)({"x": x}), {"y0": x.argmax(1), "y1": x.argmin(0)})


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("kind", ["max", "min"])
def test_an_arg_reduction_of_a_long_row_keeps_ties_and_nan(kind, last):
    x = np.zeros((6, length := 70_001), np.float32)
    extreme = 1 if kind == "max" else -1
    x[1, [5000, 5001, 66_000]], x[2, [66_000, 69_000]], x[3, -1] = extreme, extreme, extreme
    x[4, 7], x[4, [9000, 68_000]], x[5] = extreme, np.nan, -extreme * np.inf
    position = getattr(np, f"arg{kind}")
    expected = length - 1 - position(x[:, ::-1], 1) if last else position(x, 1)
    assert_runs_to(build(lambda x: x.apply(ArgReduce(kind, 1, last=last)), x=list(x.shape)), {"x": x}, {"y": expected})
