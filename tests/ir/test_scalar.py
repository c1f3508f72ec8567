from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from workbench.errors import InvalidGraph
from workbench.ir import Axis, Buffer, Symbol
from workbench.ir.scalar import TRUE, as_scalar, checked, const, inside, select
from workbench.ir.simplify import simplify, substitute
from workbench.ir.types import FLOAT32, FLOAT64, INT64

i = Axis("i", 8)
x = Buffer("x", FLOAT32, (8,))[i]


def test_equal_expressions_are_one_object_even_across_threads():
    def chain(_):
        value = x
        for step in range(300):
            value = value * float(step) + as_scalar(i * step + Symbol("n"), FLOAT32)
        return value

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(chain, range(8)))) == 1


def test_constants_are_told_apart_by_type_and_bits():
    assert len({const(0.0, FLOAT32), const(-0.0, FLOAT32), const(0.0, FLOAT64), const(0, INT64)}) == 4
    assert const(np.nan, FLOAT32) is const(np.nan, FLOAT32)


@pytest.mark.parametrize("kept", [x + 0.0, x * 0.0, x - x, x / x, x - -0.0, x.eq(x), x.cast(INT64).cast(FLOAT32)])
def test_nothing_is_simplified_that_nan_infinity_or_a_signed_zero_would_notice(kept):
    assert simplify(kept) is kept


@pytest.mark.parametrize("identity", [x * 1.0, 1.0 * x, x / 1.0, x - 0.0, x + -0.0, select(inside(i, 8), x, 3.0)])
def test_exact_identities_go(identity):
    assert simplify(identity) is x


def test_a_check_goes_only_where_the_index_is_proved_in_range():
    assert simplify(checked(as_scalar(i - 8), 8)) is as_scalar(i)
    assert simplify(checked(as_scalar(i + 1), 8)).op == "checked"
    assert simplify(inside(i, 8)) is TRUE


def test_an_axis_may_be_replaced_by_data():
    position = checked(Buffer("where", INT64, ())[()], 8)
    assert repr(substitute(Buffer("x", FLOAT32, (4,))[i // 2], {i: position})) == "x[floordiv(checked(where, 8), 2)]"


def test_mixed_types_are_refused():
    with pytest.raises(InvalidGraph, match="float32, float64"):
        x + x.cast(FLOAT64)
    with pytest.raises(InvalidGraph, match="fraction"):
        as_scalar(i) * 0.5
