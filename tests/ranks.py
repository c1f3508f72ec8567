"""What the tests of distribution share: every algorithm, and ranks that are threads of this process."""

import itertools
import math
import queue
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import workbench as wb
from programs import jacobi2d
from support import MACHINE, assert_same, build, normal
from workbench.backends.mpi.rank import RankProgram
from workbench.backends.program import find_sizes, take_inputs
from workbench.distributed import (
    Algorithm,
    ByBatch,
    Distribute,
    LowerCollective,
    ShardEmbedding,
    Spatial,
    TensorParallel,
    predict,
)
from workbench.ops.communication import Collective
from workbench.transforms.distribution import rank_graph
from workbench.transforms.distribution.plan import connected


def algorithms(shape):
    """Every scheduled variant."""
    yield from (Algorithm(kind, shape) for kind in ("ring", "two-way ring", "line", "grid ring"))
    for kind, staged, integrated in itertools.product(("mesh", "torus"), (True, False), (True, False)):
        yield Algorithm(kind, shape, staged, integrated)


class QueueWire:
    """Point-to-point messages between threads. As in MPI, those of one pair match in the order of their posting."""

    def __init__(self, rank, count, queues):
        self.rank, self.queues, self.sent, self.posted = rank, queues, np.zeros(count, np.int64), Counter()

    def _next_queue(self, *pair):
        self.posted[pair] += 1
        return self.queues.setdefault((*map(int, pair), self.posted[pair]), queue.Queue())

    def start(self, sends, receives):
        for peer, array in sends:
            if array.size:
                self._next_queue(self.rank, peer).put(array.tobytes())
                self.sent[peer] += array.nbytes
        expected = [(self._next_queue(peer, self.rank), array) for peer, array in receives if array.size]

        def wait():
            for source, array in expected:
                assert array.flags.c_contiguous
                array[...] = np.frombuffer(source.get(timeout=30), array.dtype).reshape(array.shape)

        return wait


def schedule_collectives(ws, algorithm="ring"):
    if any(isinstance(node.op, Collective) for node in ws.graph.nodes.values()):
        ws.apply(LowerCollective(algorithm))


def assert_distributed(ws, feeds, expected, backend="reference", **tolerances):
    """On ranks that are threads: `expected(feed)` comes out, and the bytes sent are those that were predicted."""
    schedule_collectives(ws)
    graph, grid = connected(ws.graph, ws.setting)
    count = math.prod(grid)
    queues = {}
    programs = [
        RankProgram(rank_graph(graph, ws.setting, grid, rank), ws.setting, QueueWire(rank, count, queues), 1, backend)
        for rank in range(count)
    ]
    for feed in feeds:
        inputs = take_inputs(graph, feed)
        sizes = find_sizes(graph, inputs)
        with ThreadPoolExecutor(count) as pool:
            runs = [pool.submit(each.run, sizes, {} if rank else inputs, 0) for rank, each in enumerate(programs)]
        assert_same(runs[0].result(), expected(feed), **tolerances)
        assert all(run.result() for run in runs)
        assert all(each.empty() for each in queues.values())
        traffic = predict(ws, feed=feed).traffic
        assert traffic.exact
        np.testing.assert_array_equal([each.wire.sent for each in programs], traffic.matrix)
    return programs


def tokens(batch, length):
    rng = np.random.default_rng([batch, length])
    mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
    return {"input_ids": rng.integers(-1000, 1000, (batch, length)), "attention_mask": mask.astype(np.int64)}


def example_case(name, *steps):
    """A distributed example, a feed of odd sizes, and the answers of the graph as it was loaded."""
    ws = wb.example(name, machine=MACHINE)
    single = ws.compile("reference")
    ws.optimize("reference")
    for step in steps:
        ws.apply(step)
    if name == "encoder":
        return ws, [tokens(5, 7), tokens(1, 3)], single
    return ws, [{"image": normal(2, 3, 29, 18)}, {"image": normal(1, 3, 5, 7)}], single


def product_case(grid, axes=("m", "k")):
    weights = normal(11, 5)
    ws = build(lambda x, w: x @ w + 1.0, x=["rows", 11], w=weights)
    ws.apply(Distribute(next(iter(ws.graph.nodes)), axes, grid))
    return ws, [{"x": normal(7, 11)}, {"x": normal(1, 11)}], lambda feed: {"y": feed["x"] @ weights + 1}


def jacobi_case(*steps):
    """The answers are by the names that tracing gave the outputs."""
    rng = np.random.default_rng(0)
    feed = {"a": rng.random((11, 9)), "b": rng.random((11, 9))}
    ws = wb.trace(jacobi2d, *feed.values(), machine=MACHINE)
    ws.optimize("reference")
    for step in steps:
        ws.apply(step)

    def expected(feed):
        a, b = feed["a"].copy(), feed["b"].copy()
        jacobi2d(a, b)
        return dict(zip(ws.graph.outputs, (a, b), strict=False))

    return ws, [feed], expected


def squarest(count):
    return Algorithm("torus").shape_for(count)[:2]


CASES = {
    "batch": lambda count: example_case("encoder", ByBatch(count)),
    "tensor-parallel": lambda count: example_case("encoder", TensorParallel(count)),
    "embedding": lambda count: example_case("encoder", ShardEmbedding(count)),
    "spatial": lambda count: example_case("convnet", Spatial(count)),
    "product": lambda count: product_case(squarest(count)),
    "jacobi": lambda count: jacobi_case(Spatial(squarest(count)), Spatial(squarest(count), 1, -1)),
}
