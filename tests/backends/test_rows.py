"""Rows with edges, and the memory of large results."""

import gc
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from support import MACHINE, build, labels, normal, onnx_model
from workbench.analysis.machine import stock_machine
from workbench.ops import Softmax, concat


def rolled(a):
    around = np.roll(a, (1, -2), (0, 1)) + np.roll(a, 3, 1) + np.pad(a, 1)[2:, :-2]
    return np.where(around > a, around, a)


def in_place(a):
    a[1:, 2:-1] += a[1:, 2:-1] * a[1:, 2:-1]
    return a


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32, np.float64])
@pytest.mark.parametrize("function", [rolled, in_place])
def test_the_interior_and_the_edges_meet(function, dtype):
    a = np.random.default_rng(0).integers(0, 200, (11, 203)).astype(dtype)
    ws = wb.trace(function, a, machine=MACHINE)
    ws.optimize("cpu")
    program = ws.compile("cpu")
    assert "interior" in program.source
    np.testing.assert_array_equal(program(a.copy()), function(a.copy()), strict=True)


def test_an_interior_of_any_length():
    ws = build(lambda a, x: concat([a, x * 2.0, a], 1) + 1.0, a=[3, 2], x=[3, "n"], sizes={"n": 300})
    ws.optimize("cpu")
    program = ws.compile("cpu")
    assert "interior" in program.source
    for length in [*range(40), 4093, 4100]:
        a, x = normal(3, 2), normal(3, length)
        np.testing.assert_array_equal(program({"a": a, "x": x})["y"], np.hstack([a, x * 2, a]) + 1)


@pytest.mark.parametrize("rows", [301, 1100])  # only the larger result is sure to be aligned
def test_a_result_beyond_the_cache(rows):
    machine = replace(stock_machine(MACHINE), shared_cache_bytes=1 << 20)
    program = build(lambda x: x.apply(Softmax((1,))), x=[rows, 1024], machine=machine).compile("cpu")
    assert "stream_f32" in program.source
    weights = np.exp(x := normal(rows, 1024))
    np.testing.assert_allclose(program({"x": x})["y"], weights / weights.sum(1, keepdims=True), rtol=1e-5)


def test_a_large_result_gives_up_its_memory_only_with_its_last_view():
    program, x = build(lambda x: x + 1.0, x=["n"]).compile("cpu"), np.zeros(1 << 21, np.float32)
    view = program({"x": x})["y"][:5].view(np.int32)
    address = view.ctypes.data
    gc.collect()
    others = [program({"x": x + step})["y"] for step in (1, 2)]
    assert (view.view(np.float32) == 1).all() and [each[0] for each in others] == [2, 3]
    del view
    assert program({"x": x})["y"].ctypes.data == address
    assert (program({"x": np.ones(1 << 22, np.float32)})["y"] == 2).all()


@pytest.mark.parametrize(("times", "width"), [(2, 64), (2, 37), (4, 21)])
def test_repeated_elements(times, width):
    text = f"g (float[n,{width}] x) => (float[m,v] y) {{ y = Resize(x, , scales) }}"
    program = wb.load(onnx_model(text, scales=np.float32([1, times])), machine=MACHINE).compile("cpu")
    assert "shufflevector(run" in program.source
    np.testing.assert_array_equal(program({"x": (x := normal(5, width))})["y"], np.repeat(x, times, 1))


def test_coordinates_that_are_read_often_get_a_row_each():
    def pull(places, weights):
        return np.sum((places[None] - places[:, None]) * weights[:, :, None], axis=1)

    arrays = normal(700, 3, dtype=np.float64), normal(700, 700, dtype=np.float64)
    ws = wb.trace(pull, *arrays, machine=MACHINE)
    ws.optimize("cpu")
    assert labels(ws)[0] == "reorder"
    np.testing.assert_allclose(ws.compile("cpu")(*arrays), pull(*arrays), atol=1e-11)
