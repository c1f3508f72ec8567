"""The suites that every target must pass: the cases, ONNX's node tests, random graphs and the array programs."""

import numpy as np
import onnx
import pytest
from case_files import CASES, TOLERANCES, data_sets
from gpu_support import on_every_generation, optimized
from node_tests import cases, failure, surprise
from random_graphs import RandomGraph, random_step
from tracing_support import assert_alike

import programs
import workbench as wb
from support import assert_same, normal, relative_error
from workbench import onnx_backend
from workbench.transforms import Specialize


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_case_holds(gpu, case):
    program = optimized(wb.load(case / "model.onnx", machine=gpu.machine))
    for feed, expected in data_sets(case):
        assert_same(program(feed), expected, **TOLERANCES)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["h100"], indirect=True)
def test_a_sample_of_the_node_tests(gpu):
    """`python tests/node_tests.py gpu` runs them all."""
    names = list(cases())[::25]
    surprises = [surprise(name, "gpu", failure(name, "gpu")) for name in names]
    assert names and not any(surprises), "\n".join(filter(None, surprises))


def test_the_onnx_backend_takes_the_device_cuda(gpu):
    node = onnx.helper.make_node("Relu", ["x"], ["y"])
    assert onnx_backend.run_node(node, [np.float32([-1, 2])], "CUDA").y.tolist() == [0, 2]
    assert onnx_backend.prepare(onnx.load(CASES[0] / "model.onnx"), "CUDA", optimize=False).program.target == "gpu"
    assert onnx_backend.supports_device(f"CUDA:{gpu.number}") and not onnx_backend.supports_device("CUDA:99")


def check_random_graph(gpu, seed):
    """Seeds take turns: as loaded, optimised, after random steps, and after both."""
    graph, rng = RandomGraph(seed), np.random.default_rng(seed)
    ws = wb.Workspace(graph.workspace.graph, sizes=graph.workspace.sizes, machine=gpu.machine)
    for _ in range(6 * (seed % 4 > 1)):
        if (step := random_step(ws, rng)) and not isinstance(step, Specialize):
            ws.apply(step)
    program = optimized(ws) if seed % 2 else ws.compile("gpu")
    for sizes in graph.size_choices:
        found, expected = program(graph.feed(sizes)), graph.expected(sizes)
        assert list(found) == list(expected)
        for name, array in expected.items():
            scale = max(float(np.abs(array).max(initial=0)), 1)
            assert_same({name: found[name]}, {name: array.astype(found[name].dtype)}, rtol=1e-3, atol=2e-4 * scale)


@pytest.mark.parametrize("seed", range(16))
def test_a_random_graph_keeps_its_meaning(gpu, seed):
    check_random_graph(gpu, seed)


SHAPES = {
    programs.jacobi2d: [(37, 70)] * 2,
    programs.heat3d: [(5, 7, 19)] * 2,
    programs.softmax: [(7, 1067)],
    programs.residual_layernorm: [(5, 136)] * 2 + [(136,)] * 3,
    programs.horizontal_diffusion: [(9, 11, 19), (5, 7, 19), (5, 7, 19)],
    programs.atax: [(301, 137), (137,)],
    programs.nearest_centre: [(141, 5), (19, 5)],
}


@pytest.mark.parametrize("function", programs.PROGRAMS)
def test_an_array_program_matches_numpy(gpu, function):
    def arguments():
        rng = np.random.default_rng(0)
        return [rng.random(shape, programs.PROGRAMS[function][0]) for shape in SHAPES[function]]

    given, expected_arguments = arguments(), arguments()
    expected = function(*expected_arguments)
    assert_alike(optimized(wb.trace(function, *given, machine=gpu.machine))(*given), expected)
    assert_alike(given, expected_arguments)


def example_feed(name):
    if name == "convnet":
        return {"image": normal(2, 3, 37, 22)}
    mask = np.arange(41) < np.array([[41], [17], [1]])
    return {"input_ids": np.arange(123).reshape(3, 41) * 7, "attention_mask": mask.astype(np.int64)}


@on_every_generation
@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["encoder", "convnet"])
def test_an_example_model_matches_the_reference(gpu, name):
    ws, feed = wb.example(name, machine=gpu.machine), example_feed(name)
    expected = ws.compile("reference")(feed)["output"]
    assert relative_error(optimized(ws)(feed)["output"], expected) < 1e-5
