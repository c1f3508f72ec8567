import itertools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from support import MACHINE, build, normal, onnx_model
from workbench.analysis.footprint import Access, footprint
from workbench.ir import Axis, Buffer, Loop, Nest, Schedule, Symbol
from workbench.ir.integers import evaluate
from workbench.ir.scalar import all_of, as_scalar, inside
from workbench.ir.simplify import simplify
from workbench.ir.types import FLOAT32
from workbench.ops import Conv, Gather, Slide, primitive
from workbench.transforms import SetSchedule

coefficients = st.lists(st.sampled_from([0, 0, 0, 1, 1, 2, 3, 5, -1]), min_size=3, max_size=3)
positions = st.tuples(coefficients, st.integers(-2, 4), st.sampled_from([1, 1, 1, 2, 3]))


@settings(max_examples=200)
@given(st.lists(st.lists(positions, min_size=2, max_size=2), min_size=1, max_size=3), st.integers(3, 40))
def test_footprints_are_exact_against_brute_force(reads, height):
    """Overlapping, strided, diagonal, divided and padded reads."""
    extents, shape = (4, 3, 5), (height, 23)
    axes = [Axis(name, extent) for name, extent in zip("ijk", extents, strict=True)]

    def index(read, point):
        return tuple((sum(map(operator.mul, scales, point)) + shift) // divisor for scales, shift, divisor in read)

    accesses = [
        Access(tuple(map(as_scalar, index(read, axes))), simplify(all_of(map(inside, index(read, axes), shape))))
        for read in reads
    ]
    reached = {index(read, point) for read in reads for point in itertools.product(*map(range, extents))}
    expected = sum(0 <= row < shape[0] and 0 <= column < shape[1] for row, column in reached)
    found = footprint(Buffer("x", FLOAT32, shape), accesses)
    assert (found.value, found.exact) == (expected, True)


def test_fusing_three_unary_operations_saves_two_thirds_of_the_bytes():
    ws = build(lambda x: primitive("sqrt", primitive("exp", -x)), x=[1_000_000])
    assert (ws.cost().bytes, ws.cost().flops, ws.cost().peak_bytes) == (24_000_000, 3_000_000, 12_000_000)
    ws.optimize("cpu")
    assert (ws.cost().bytes, ws.cost().flops, ws.cost().peak_bytes) == (8_000_000, 3_000_000, 8_000_000)


def test_a_product_as_formulas_and_as_numbers():
    ws = build(lambda x, w: x @ w, x=["rows", 64], w=normal(64, 10), sizes={"rows": 7})
    cost, rows = ws.cost(), Symbol("rows")
    assert (cost.bytes_formula, cost.flops_formula) == (4 * (rows * 64 + 640 + rows * 10), 2 * rows * 640)
    assert (cost.bytes, cost.flops, cost.exact) == (4 * (448 + 640 + 70), 8960, True)
    assert [(edge.value, edge.bytes) for edge in cost.edges] == [("x", 1792), ("w", 2560)]
    assert cost.depth == 1 + 6


@pytest.mark.parametrize(("slide", "rows", "columns"), [(Slide(1, 2), 5, 4), (Slide(3, 2, before=1, after=1), 9, 8)])
def test_a_strided_convolution_reads_only_what_it_uses(slide, rows, columns):
    weights = normal(2, 3, slide.size, slide.size)
    ws = build(lambda x, w: x.apply(Conv((slide, slide)), w), x=[1, 3, "h", "w"], w=weights, sizes={"h": 9, "w": 8})
    cost = ws.cost().nodes["conv"]
    assert cost.operand_bytes == (4 * 3 * rows * columns, weights.nbytes, 4 * 2 * 5 * 4)
    assert cost.exact
    assert evaluate(cost.bytes_formula, ws.sizes) >= cost.bytes


def test_a_gather_is_bounded_by_its_rows_and_says_so():
    cost = build(lambda table, ids: table.apply(Gather(), ids), table=normal(1000, 8), ids=(np.int64, [5])).cost()
    assert (cost.bytes, cost.exact) == (160 + 40 + 160, False)
    assert "at most" in repr(cost)


def test_tiling_changes_traffic_and_leaves_bytes_alone():
    """cachegrind counts 71.3 MB for the untiled one; see benchmarks/traffic.py."""
    ws = build(lambda x: x.T, x=[1024, 1024])
    costs = [
        ws.preview(SetSchedule("transpose", Schedule((Loop(("i0",), tile), Loop(("i1",), tile)), (Nest(),)))).after
        for tile in (1, 16)
    ]
    assert [cost.bytes for cost in costs] == [8 << 20, 8 << 20]
    assert [cost.traffic["L2"] for cost in costs] == [(64 + 4) << 20, 8 << 20]


def test_traffic_formulas_follow_a_batch_whose_typical_size_is_one():
    ws = build(lambda x: -x, x=["batch", "n", 64], sizes={"batch": 1, "n": 32})
    assert evaluate(ws.cost().traffic_formulas["L3"], {"batch": 3, "n": 32}) == 3 * ws.cost().bytes


def test_layers_and_sources_add_up_to_the_whole():

    ws = wb.example("encoder", machine="avx512-2core")
    ws.optimize("cpu")
    cost = ws.cost()
    assert list(cost.by_layer(1)) == ["embeddings", "layer.0", "layer.1"]
    for parts in (cost.by_layer(), cost.by_source()):
        assert sum(part.bytes for part in parts.values()) == cost.bytes
        assert sum(part.flops for part in parts.values()) == cost.flops


def test_a_loop_costs_its_body_for_each_trip():
    text = """g (float[1000] x) => (float[1000] y) {
        y = Loop(trips, "", x) <body = b (int64 i, bool go, float[1000] v) => (bool more, float[1000] w) {
            more = Identity(go)
            w = Exp(v)
        }>
    }"""
    assert wb.load(onnx_model(text, trips=np.int64(7)), machine=MACHINE).cost().flops == 7000
