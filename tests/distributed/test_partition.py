import importlib.util
from types import SimpleNamespace

import index_maps
import numpy as np
import pytest
from index_maps import EXAMPLE

from workbench.distributed import ExchangePlan, IndexMap, Partition
from workbench.errors import InputError


def test_worked_example():
    index_maps.check_worked_example(np)


def test_uniform_gives_the_first_parts_one_more():
    assert Partition.uniform(10, 4).sizes.tolist() == [3, 3, 2, 2]
    assert Partition.uniform(2, 4).sizes.tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("seed", range(40))
def test_against_lists(seed):
    index_maps.check_against_lists(np, seed)


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_exchange_between_threads(count):
    index_maps.check_exchange_between_threads(np, count, count)


@pytest.mark.skipif(not importlib.util.find_spec("mpi4py"), reason="needs the `mpi` extra")
def test_exchange_between_processes():
    index_maps.check_exchange_between_processes(np)


def example_plan():
    return ExchangePlan(None, np.arange(3), IndexMap(Partition(*EXAMPLE), 0, [1]), {})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: IndexMap(Partition(*EXAMPLE), 0, [1, 12]), "12 is out of range"),
        (lambda: IndexMap(Partition(*EXAMPLE), 0, [-1]), "-1 is out of range"),
        (lambda: IndexMap(Partition(*EXAMPLE), 0, [1, 10]), "10, which it owns"),
        (lambda: IndexMap(Partition(*EXAMPLE), 0, [1.5]), "whole numbers"),
        (lambda: IndexMap(Partition(*EXAMPLE), 3, []), "no rank 3"),
        (lambda: IndexMap(Partition(*EXAMPLE), 0, []).to_local([0], "remote"), "no index space"),
        (lambda: Partition(*EXAMPLE).owned(-1), "no rank -1"),
        (lambda: Partition(*EXAMPLE).to_global(3, [0]), "no rank 3"),
        (lambda: ExchangePlan.among(SimpleNamespace(rank=1, size=3), example_plan().own), "is for rank 0 of 3"),
        (lambda: example_plan().start(np.zeros((12, 2))), "the 4 rows that it owns"),
        (lambda: Partition.uniform(10, 2.5), "into 2.5 parts"),
        (lambda: Partition([0, 4], [0], parts="2"), "parts must be a whole number"),
        (lambda: Partition([0, 4, 3]), "never decrease"),
        (lambda: Partition([0, 4], [0, 1]), "need 1 owners"),
        (lambda: Partition([0, 4], [2], parts=2), "must lie in"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(InputError, match=message):
        make()
