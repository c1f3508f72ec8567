"""`SplitSerialStages` keeps the meaning of scans, reductions and scatters, and leaves none of them long."""

import numpy as np
import pytest
from steps import assert_refuses, only_node

import workbench as wb
from support import assert_same, build, normal, onnx_model, run_onnxruntime
from workbench.ir.integers import evaluate
from workbench.ops import ArgReduce, Scan, Softmax, Sort, Tensor
from workbench.transforms import SplitSerialStages

STEPS = 3


def split(ws):
    ws.optimize("reference")
    ws.apply(SplitSerialStages(only_node(ws).name, STEPS))
    return ws.compile("reference")


def loaded(text, **constants):
    model = onnx_model(text, **constants)
    return model, wb.load(model, sizes={"n": 200}, machine="h100")


@pytest.mark.parametrize("attributes", ["", "<exclusive=1, reverse=1>"])
def test_a_scan_at_any_length(attributes):
    model, ws = loaded(f"g (int64[2, n] x) => (y) {{ y = CumSum{attributes}(x, axis) }}", axis=np.array(1))
    program = split(ws)
    scanned = [store.running for stage in only_node(ws).kernel.stages for store in stage.stores if store.running]
    assert max(evaluate(axis.extent, ws.sizes) for axis in scanned) < 2 * STEPS
    for length in (0, 1, 3, 82, 1000):
        feed = {"x": (normal(2, length) * 1e9).astype(np.int64)}
        assert_same(program(feed), run_onnxruntime(model, feed), 0, 0)


def test_nan_spreads_only_forward_in_a_running_maximum():
    x = normal(100)
    x[61] = np.nan
    program = split(build(lambda x: x.apply(Scan("max", 0)), x=[100], machine="h100"))
    assert_same(program({"x": x}), {"y": np.maximum.accumulate(x)}, 0, 0)


def test_the_first_of_equals_still_wins_an_arg_reduction():
    program = split(build(lambda x: x.apply(ArgReduce("max", 1)), x=[2, "n"], sizes={"n": 200}, machine="h100"))
    for length in (1, 7, 431):
        x = normal(2, length).round()
        x[1, length // 2 :] = np.nan
        assert_same(program({"x": x}), {"y": x.argmax(1)})


@pytest.mark.parametrize(
    ("node", "indices", "updates"),
    [
        ("ScatterND", ("n", 1), ("n", 4, 5)),
        ("ScatterND", ("n", 3, 2), ("n", 3, 5)),
        ("ScatterElements", ("n", 4, 5), ("n", 4, 5)),
        ("ScatterElements", ("n", 2, 5), ("n", 2, 5)),
        ("ScatterElements<axis=1>", (6, "n", 3), (6, "n", 3)),
    ],
)
def test_the_last_write_still_wins_a_scatter(node, indices, updates):
    inputs = f"float[6, 4, 5] x, int64{list(indices)} i, float{list(updates)} u".replace("'", "")
    _, ws = loaded(f"g ({inputs}) => (y) {{ y = {node}(x, i, u) }}")
    in_order, program, rng = ws.compile("reference"), split(ws), np.random.default_rng(0)
    assert all(store.combine for stage in only_node(ws).kernel.stages if stage.sequential for store in stage.stores)
    for length in (0, 2, 50):
        first, second = ([length if extent == "n" else extent for extent in shape] for shape in (indices, updates))
        feed = {"x": normal(6, 4, 5), "i": rng.integers(-4, 4, first), "u": normal(*second)}
        assert_same(program(feed), in_order(feed), 0, 0)
    with pytest.raises(wb.WorkbenchError, match="out of range"):
        program(feed | {"i": feed["i"] + 9})


@pytest.mark.parametrize("count", [None, 9])
def test_a_sort_stays_stable(count):
    def sort(x):
        return tuple(Tensor.all_of(x.graph, Sort(0, False, count), x))

    x = normal(301).round(1)
    order = np.argsort(x, kind="stable")[:count]
    program = split(build(sort, x=[301], machine="h100"))
    assert_same(program({"x": x}), {"y0": x[order], "y1": order}, 0, 0)


def test_optimize_splits_one_long_row_but_not_many():
    def stages(rows, length):
        ws = build(lambda x: x.apply(Scan("add", 1)), x=[rows, length], machine="h100")
        ws.optimize("gpu")
        return len(only_node(ws).kernel.stages)

    assert stages(1, 10_000_000) > 1 == stages(10_000, 1000)


def test_refusals():
    ws = build(lambda x: x.apply(Softmax((1,))).sum([0]), x=[4, 8], machine="h100")
    softmax, total = ws.graph.nodes
    assert_refuses(ws, SplitSerialStages(softmax), "no stage in which a few points")
    assert_refuses(ws, SplitSerialStages(softmax, 1), "at least 2")
    assert_refuses(ws, SplitSerialStages(total), "SplitReduction")
