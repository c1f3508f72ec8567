import numpy as np
import pytest

from support import assert_runs_to, build
from workbench.errors import InvalidGraph
from workbench.ir import Axis
from workbench.ir.kernel import input_buffers, map_kernel
from workbench.ir.scalar import as_scalar, checked, const, iterate, reduce
from workbench.ir.types import FLOAT32, INT32, INT64
from workbench.ops import pointwise


def test_each_element_stops_at_its_own_time():
    def escape_time(c):
        def step(_, z, count):
            return z * z + c, count + 1

        return iterate(30, [const(0, FLOAT32), const(0, INT32)], step, until=lambda z, _: abs(z) > 2.0)[1]

    c = np.linspace(-2.5, 1.5, 37, dtype=np.float32)
    z, count = np.zeros_like(c), np.zeros(37, np.int32)
    for _ in range(30):
        going = abs(z) <= 2
        z, count = np.where(going, z * z + c, z), count + going
    assert_runs_to(build(lambda c: pointwise("escape", escape_time, c), c=["n"]), {"c": c}, {"y": count})


def test_state_is_updated_all_at_once_and_loops_nest():
    def formula(x):
        def outer(i, a, b):
            (inner,) = iterate(3, [b], lambda j, total: [total + (as_scalar(i) * j) + a])
            return b, inner

        return iterate(4, [x, x + 1], outer)[1]

    a = x = np.arange(21)
    b = x + 1
    for i in range(4):
        a, b = b, b + sum(i * j + a for j in range(3))
    assert_runs_to(build(lambda x: pointwise("nested", formula, x), x=(np.int64, [21])), {"x": x}, {"y": b})


def test_a_stopped_element_follows_no_more_pointers():
    def hops(successors):
        (table,) = input_buffers([successors.type])
        i = Axis("i", 20)

        def step(_, place, count):
            return table[checked(place, 20)], count + 1

        return successors.apply(
            map_kernel([table], [i], iterate(50, [as_scalar(i), as_scalar(0)], step, lambda place, _: place >= 20)[1])
        )

    successors = np.arange(20) + 3
    ws = build(hops, successors=(np.int64, [20]))
    assert_runs_to(ws, {"successors": successors}, {"y": (22 - np.arange(20)) // 3})


def test_a_loop_may_hold_a_reduction():
    def repeated(x):
        (rows,) = input_buffers([x.type])
        i, k = Axis("i", 19), Axis("k", 5)
        (total,) = iterate(3, [const(1, FLOAT32)], lambda _, total: [reduce("add", [k], rows[i, k] * total)])
        return x.apply(map_kernel([rows], [i], total))

    x = np.random.default_rng(0).random((19, 5), np.float32)
    assert_runs_to(build(repeated, x=[19, 5]), {"x": x}, {"y": x.sum(axis=1) ** 3})


def test_the_state_keeps_its_types():
    with pytest.raises(InvalidGraph, match="keep the types"):
        iterate(3, [const(0, INT64)], lambda _, x: [x.cast(FLOAT32)])
