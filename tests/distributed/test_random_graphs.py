"""Random splits among random other steps, on random graphs: the ranks' results stay equal to NumPy's."""

import numpy as np
import pytest
from random_graphs import RandomGraph, random_step
from ranks import assert_distributed

from workbench.analysis.sharding import splittable_axes
from workbench.distributed import Distribute
from workbench.transforms import Draft, Specialize
from workbench.transforms.distribution import grid_of


def split_a_node(ws, rng, grid):
    draft = Draft(ws.graph, ws.setting)
    for name in rng.permutation(list(ws.graph.nodes)).tolist():
        axes = rng.choice([*splittable_axes(ws.graph[name].kernel), None, None], 2, replace=False).tolist()
        if (step := Distribute(name, axes, grid, bool(rng.integers(2)))).applies(draft):
            return step
    return None


@pytest.mark.parametrize(
    "seed", [*range(6), 107, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))]
)
def test_results_are_kept(seed):
    program, rng = RandomGraph(seed), np.random.default_rng(seed)
    ws, grid = program.workspace, (2, int(rng.integers(1, 4)))
    if seed % 3 == 0:
        ws.optimize("cpu")
    for kind in "ooosososs":
        step = random_step(ws, rng) if kind == "o" else split_a_node(ws, rng, grid)
        if step is not None and not isinstance(step, Specialize):
            ws.apply(step)
    assert grid_of(ws.graph) == grid
    for sizes in program.size_choices:
        expected = {name: array.astype(ws.graph.type(name).dtype) for name, array in program.expected(sizes).items()}
        scale = max(1, *(float(np.abs(array).max(initial=0)) for array in expected.values()))
        backend = "cpu" if seed % 10 == 5 else "reference"
        assert_distributed(ws, [program.feed(sizes)], lambda _, y=expected: y, backend, rtol=1e-3, atol=2e-4 * scale)
