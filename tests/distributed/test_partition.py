import numpy as np
import pytest

from workbench.analysis.network.partition import IndexMap, Partition
from workbench.errors import InputError

EXAMPLE = [0, 3, 5, 8, 10, 12], [2, 0, 1, 2, 0]


@pytest.fixture(params=["numpy", "cupy"])
def xp(request):
    return pytest.importorskip(request.param)


def test_worked_example(xp):
    partition = Partition(*map(xp.asarray, EXAMPLE))
    found = IndexMap(partition, 0, xp.asarray([9, 1, 6, 9, 5, 1]))
    assert partition.owned(0).tolist() == [3, 4, 10, 11]
    assert found.runs() == {1: slice(0, 2), 2: slice(2, 4)}
    assert found.remote.tolist() == [5, 6, 1, 9]
    assert found.remote_numbers.tolist() == [0, 1, 1, 4]
    query = xp.asarray([10, 1, 7, 5, 3, 9])
    assert found.to_local(query, "local").tolist() == [2, -1, -1, -1, 0, -1]
    assert found.to_local(query, "non_local").tolist() == [-1, 2, -1, 0, -1, 3]
    assert found.to_local(query, "combined").tolist() == [2, 6, -1, 4, 0, 7]
    assert found.to_global(xp.asarray([0, 3, 4, 7, 8, -1]), "combined").tolist() == [3, 11, 5, 9, -1, -1]
    assert isinstance(found.to_local(query), xp.ndarray)


def test_uniform_gives_the_first_parts_one_more():
    assert Partition.uniform(10, 4).sizes.tolist() == [3, 3, 2, 2]
    assert Partition.uniform(2, 4).sizes.tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("seed", range(40))
def test_against_lists(xp, seed):
    rng = np.random.default_rng(seed)
    size, parts = seed % 20, int(rng.integers(1, 6))
    owners, rank = rng.integers(0, parts, size), int(rng.integers(parts))
    reads = rng.integers(0, max(size, 1), size)
    found = IndexMap.of_reads(Partition.from_owners(xp.asarray(owners), parts), rank, xp.asarray(reads))
    local = [index for index in range(size) if owners[index] == rank]
    remote = sorted(set(reads.tolist()) - set(local), key=lambda index: (owners[index], index))
    assert found.remote_numbers.tolist() == [(owners[:index] == owners[index]).sum() for index in remote]
    query = rng.integers(-3, size + 3, 30).tolist()
    for space, listed in {"local": local, "non_local": remote, "combined": local + remote}.items():
        assert found.to_local(query, space).tolist() == [listed.index(q) if q in listed else -1 for q in query]
        assert found.to_global(query, space).tolist() == [listed[q] if 0 <= q < len(listed) else -1 for q in query]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: IndexMap(Partition(*EXAMPLE), 0, [1, 12]), "12 is out of range"),
        (lambda: IndexMap(Partition(*EXAMPLE), 0, [-1]), "-1 is out of range"),
        (lambda: IndexMap(Partition(*EXAMPLE), 0, [1, 10]), "10, which it owns"),
        (lambda: IndexMap(Partition(*EXAMPLE), 0, [1.5]), "whole numbers"),
        (lambda: IndexMap(Partition(*EXAMPLE), 3, []), "no rank 3"),
        (lambda: IndexMap(Partition(*EXAMPLE), 0, []).to_local([0], "remote"), "no index space"),
        (lambda: Partition([0, 4, 3]), "never decrease"),
        (lambda: Partition([0, 4], [0, 1]), "need 1 owners"),
        (lambda: Partition([0, 4], [2], parts=2), "must lie in"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(InputError, match=message):
        make()
