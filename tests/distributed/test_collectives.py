import numpy as np
import pytest
from ranks import algorithms

from workbench.analysis.network.cluster import Cluster, Link
from workbench.analysis.network.collectives import CollectiveSchedule, Messages, collective
from workbench.distributed import Ranks, Spatial, scaling
from workbench.errors import InputError
from workbench.ir.placement import COLLECTIVES, Algorithm


def play(schedule, buffers, ufunc):
    """Every message of a step leaves before any arrives. Gives the bytes that moved."""
    moved = np.zeros((schedule.ranks,) * 2, int)
    for step in range(len(schedule.steps)):
        before = buffers.copy()
        for message in schedule.messages(step):
            for part in message.slices:
                sent, there = before[message.source, part], buffers[message.destination, part]
                there[:] = ufunc(there, sent) if message.combine else sent
                moved[message.source, message.destination] += sent.nbytes
    return moved


@pytest.mark.parametrize("seed", range(24))
def test_every_variant_carries_the_values(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, [6, 5, 4]).tolist())
    ranks, ufunc = np.prod(shape), (np.add, np.maximum)[seed % 2]
    lengths = rng.integers(0, 8, ranks)
    terms = rng.integers(-1000, 1000, (ranks, lengths.sum()))
    own = np.repeat(np.arange(ranks), lengths) == np.arange(ranks)[:, None]
    expected = np.broadcast_to(ufunc.reduce(terms), terms.shape)
    for algorithm in algorithms(shape):
        for kind in COLLECTIVES:
            schedule = CollectiveSchedule(kind, algorithm, [0, *lengths.cumsum()], itemsize=8)
            buffers = np.where(own, expected, 7777) if kind == "all-gather" else terms.copy()
            np.testing.assert_array_equal(play(schedule, buffers, ufunc), schedule.traffic)
            matters = own if kind == "reduce-scatter" else np.ones_like(own)
            np.testing.assert_array_equal(buffers[matters], expected[matters], err_msg=str(schedule))


@pytest.mark.parametrize(
    ("kind", "algorithm", "blocks"),
    [
        ("all-gather", "ring", lambda p, t, n: {((p + 1) % n, (p - t) % n)}),
        ("reduce-scatter", "ring", lambda p, t, n: {((p + 1) % n, (p - t - 1) % n)}),
        ("all-gather", "line", lambda p, t, n: {(p + 1, p - t), (p - 1, p + t)}),
        ("reduce-scatter", "line", lambda p, t, n: {(p + 1, p + n - 1 - t), (p - 1, p - (n - 1 - t))}),
    ],
)
def test_one_dimension_sends_the_textbook_blocks(kind, algorithm, blocks):
    n = 5
    schedule = collective(kind, algorithm, ranks=n, nbytes=n)
    assert len(schedule.steps) == n - 1
    for t in range(n - 1):
        expected = {(p, *sent) for p in range(n) for sent in blocks(p, t, n) if min(sent) >= 0 and max(sent) < n}
        assert {(each.source, each.destination, each.slices[0].start) for each in schedule.messages(t)} == expected


@pytest.mark.parametrize(
    ("kind", "integrated", "stages"),
    [
        ("all-gather", False, [[("x", 200), ("y", 100)], [("y", 400), ("x", 400)], [("local", 1600)]]),
        ("all-gather", True, [[("x", 200), ("y", 100)], [("y+k", 800), ("x+k", 800)]]),
        ("reduce-scatter", False, [[("local", 1600)], [("y", 400), ("x", 400)], [("x", 200), ("y", 100)]]),
        ("reduce-scatter", True, [[("y+k", 800), ("x+k", 800)], [("x", 200), ("y", 100)]]),
    ],
)
def test_worked_example(kind, integrated, stages):
    schedule = collective(kind, Algorithm("torus", (4, 2, 2), integrated=integrated), nbytes=1600)
    assert schedule.stages == stages
    assert schedule.traffic.sum(axis=0).tolist() == [1500] * 16


def test_a_ring_of_four_takes_three_seconds():
    ring = collective("all-gather", "ring", ranks=4, nbytes=400)
    assert Cluster(inside=Link(0, 100)).simulate(ring) == 3
    assert Cluster((4, 1), between=Link(0.5, 100)).simulate(ring) == 4.5
    assert (
        Cluster((4, 1), between=Link(0, 100)).simulate(collective("all-gather", "two-way ring", ranks=4, nbytes=400))
        == 1.5
    )
    waiting = collective("all-gather", Algorithm("ring", barrier=True), ranks=4, nbytes=400)
    assert Cluster(inside=Link(0.5, 100)).simulate(waiting) == 5.5


@pytest.mark.parametrize(
    ("topology", "sources", "destinations", "seconds"),
    [
        ("mesh", [0, 2], [2, 0], 2),  # full duplex
        ("mesh", [0, 1], [2, 3], 3),  # both cross one link
        ("mesh", [0], [6], 4),
        ("torus", [0], [6], 2),  # around the back
        ("mesh", [0], [1], 0.1),  # within a node
        ("switch", [2, 4], [0, 1], 4),  # both enter one node
    ],
)
def test_links(topology, sources, destinations, seconds):
    cluster = Cluster((4, 1), 2, topology, inside=Link(0, 1000), between=Link(1, 100))
    step = Messages(np.array(sources), np.array(destinations), np.full(len(sources), 100))
    assert cluster.advance(np.zeros(8), [step]).max() == seconds


def test_staged_halves_the_time_on_a_large_torus():
    staged, sequential = (
        Cluster((32, 32)).simulate(collective("all-reduce", Algorithm("torus", (32, 32), staged), nbytes=1 << 32))
        for staged in (True, False)
    )
    assert staged / sequential == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Algorithm("tours"), "did you mean 'torus'"),
        (lambda: collective("all-reduce", Algorithm("mesh", (2, 2)), ranks=6, nbytes=8), "exactly 6 ranks"),
        (lambda: collective("broadcast", "ring", ranks=2, nbytes=8), "no collective"),
        (lambda: Cluster((2, 1)).simulate(collective("all-reduce", "ring", ranks=4, nbytes=8)), "room for 2"),
        (lambda: Link(0, 0), "bandwidth"),
        (lambda: Link("1 us", 1e9), "latency"),
        (lambda: Cluster(2.5), "W x H nodes"),
        (lambda: Cluster(inside=(1e-6, 1e9)), "inside must be a Link"),
        (lambda: Cluster(machine="h100"), "machine must be a Machine"),
        (lambda: Cluster(memory_bytes="1 GB"), "memory_bytes must be a number"),
        (lambda: Cluster.of("torus"), "must be a workbench.distributed.Cluster"),
        (lambda: collective("all-reduce", "ring", ranks=2.5, nbytes=8), "among 2.5 ranks"),
        (lambda: collective("all-reduce", "ring", ranks=2, nbytes="8 kB"), "'8 kB' bytes"),
        (lambda: Ranks(2, "mpiexec -f 'hosts"), "No closing quotation"),
        (lambda: scaling(None, 4), "such as .2, 4, 8."),
        (lambda: Spatial(2, dimension="rows"), "dimension must be a whole number"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(InputError, match=message):
        make()
