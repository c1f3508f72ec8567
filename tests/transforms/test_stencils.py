from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from support import MACHINE, labels, normal
from workbench.analysis.machine import stock_machine
from workbench.errors import NotApplicable
from workbench.ir import Nest, Schedule
from workbench.ir.wavefronts import wavefront_of
from workbench.transforms import Draft, Everywhere, Recompute, SetSchedule
from workbench.transforms.scheduling import Loops
from workbench.transforms.stencils import TileSweeps


def lopsided(a, b):
    for _ in range(3):
        for old, new in ((a, b), (b, a)):
            new[2:-1, 1:] = 0.25 * (old[:-3, 1:] + old[3:, 1:] - old[2:-1, :-1] + old[2:-1, 1:])
    return a


def cube(a, b):
    for old, new in ((a, b), (b, a)) * 3:
        new[1:-1, 1:-1, 1:] = 0.25 * (old[2:, 1:-1, 1:] + old[:-2, 1:-1, :-1] + old[1:-1, 2:, 1:] + old[1:-1, :-2, 1:])
    return a


def with_a_source(a, b):
    history = []
    for _ in range(4):
        a = a.copy()
        a[1:-1] = 0.5 * (a[2:] + a[:-2]) + b[1:-1]
        history.append(a)
    return history[1], history[3]


def sweeps(function, *arrays):
    ws = wb.trace(function, *arrays, machine=MACHINE)
    ws.optimize("reference")
    for node in list(ws.graph.nodes.values()):
        if node.kernel.outputs[0].shape != arrays[0].shape:
            ws.apply(Recompute(node.name))
    return ws, next(iter(ws.graph.nodes))


@pytest.mark.parametrize(("count", "tiles"), [(6, (8, 16)), (4, (5, 100)), (2, (1, 7)), (5, (23, 37))])
def test_tiles_of_any_size_give_the_same_bits(count, tiles):
    arrays = [normal(23, 37, seed=seed, dtype=np.float64) for seed in (0, 1)]
    ws, first = sweeps(lopsided, *arrays)
    ws.apply(TileSweeps(first, count, tiles))
    assert (labels(ws)[0], len(ws.graph.nodes)) == (f"{count} sweeps", 7 - count)
    assert len(ws.graph[first].kernel.locals) <= 2
    lopsided(*(expected := [array.copy() for array in arrays]))
    for target in ("reference", "cpu"):
        ws.compile(target)(*(found := [array.copy() for array in arrays]))
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(("count", "tiles"), [(6, (23, 16)), (4, (5, 100)), (3, (2, 7))])
def test_a_wavefront_gives_the_same_bits_from_a_few_rows_of_each_sweep(count, tiles):
    arrays = [normal(23, 37, seed=seed, dtype=np.float64) for seed in (0, 1)]
    ws, first = sweeps(lopsided, *arrays)
    ws.apply(TileSweeps(first, count, tiles, wavefront=True))
    ws.apply(
        SetSchedule(first, replace(Loops.of(Draft(ws.graph, ws.setting), ws.graph[first]).schedule, wavefront=True))
    )
    assert max(wavefront_of(ws.graph[first].kernel).slices.values()) == 4
    lopsided(*(expected := [array.copy() for array in arrays]))
    for target in ("reference", "cpu"):
        ws.compile(target)(*(found := [array.copy() for array in arrays]))
        np.testing.assert_array_equal(found, expected)


def test_a_sweep_in_the_middle_that_is_needed_later_is_written_too():
    a, b = normal(101), normal(101, seed=1)
    ws, first = sweeps(with_a_source, a, b)
    ws.apply(TileSweeps(first, len(ws.graph.nodes), (30,)))
    assert len(ws.graph.nodes) == 1
    np.testing.assert_array_equal(ws.compile("cpu")(a, b), with_a_source(a, b))


def test_only_grids_beyond_the_cache_are_tiled():
    for side, worthwhile in ((100, False), (1500, True)):
        ws, _ = sweeps(lopsided, *np.zeros((2, side, side)))
        if worthwhile:
            assert ws.apply(Everywhere(TileSweeps)).after.bytes < 0.5 * ws.cost(-2).bytes
        else:
            with pytest.raises(NotApplicable, match="nothing to do"):
                ws.apply(Everywhere(TileSweeps))


def test_refusals():
    ws, first = sweeps(lopsided, *np.zeros((2, 9, 9)))
    for step, reason in [
        (TileSweeps(first, 7, (4, 4)), "no sweep follows"),
        (TileSweeps(first, 2, (4,)), "2 tile lengths"),
    ]:
        with pytest.raises(NotApplicable, match=reason):
            ws.apply(step)


@pytest.mark.parametrize(("function", "shape"), [(lopsided, (1500, 1501)), (cube, (130, 131, 133))])
@pytest.mark.slow
@pytest.mark.parametrize("cores", [2, 7])
def test_optimize_runs_a_large_grid_as_wavefronts_that_fit_the_cache(function, shape, cores):
    machine = stock_machine("avx2-8core").on_cores(cores)
    arrays = [normal(*shape, seed=seed, dtype=np.float64) for seed in (0, 1)]
    ws = wb.trace(function, *arrays, machine=machine)
    ws.optimize("cpu")
    first = next(iter(ws.graph.nodes.values()))
    kept = sum(wavefront_of(first.kernel).folded(local).type.nbytes for local in first.kernel.locals)
    assert first.kernel.schedule.wavefront and kept < machine.shared_cache_bytes / cores
    assert ws.cost().nodes[first.name].traffic["L3"] < 1.5 * ws.cost().nodes[first.name].bytes
    np.testing.assert_array_equal(ws.compile("cpu")(*(each.copy() for each in arrays)), function(*arrays))


def test_a_wavefront_refuses_locals_that_are_used_twice_and_vectors_along_it():
    ws, first = sweeps(lopsided, *np.zeros((2, 40, 40)))
    for wavefront, nest, reason in [(False, Nest(), "fixed shifts"), (True, Nest(vector="x0"), "without vectors")]:
        ws.apply(TileSweeps(first, 4, (40, 40), wavefront))
        with pytest.raises(NotApplicable, match=reason):
            ws.apply(SetSchedule(first, Schedule((), (nest,) * len(ws.graph[first].kernel.stages), wavefront=True)))
        ws.undo()
