"""Partitions, index maps and exchange plans on CuPy arrays. All but the last test need only one process."""

import index_maps
import numpy as np
import pytest

from workbench.backends.mpi.launch import launch_command
from workbench.distributed import IndexMap, Partition
from workbench.errors import CompileError, InputError


@pytest.fixture(scope="module")
def cupy():
    cupy = pytest.importorskip("cupy", reason="needs CuPy, from the `gpu` extra, and a GPU")
    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        pytest.skip(f"needs a GPU: {error}")
    return cupy


def test_worked_example(cupy):
    index_maps.check_worked_example(cupy)


@pytest.mark.parametrize("seed", range(40))
def test_against_lists(cupy, seed):
    index_maps.check_against_lists(cupy, seed)


def test_a_large_map_stays_on_the_device_and_equals_numpy(cupy):
    rng = np.random.default_rng(0)
    bounds = np.append(0, rng.integers(0, 1 << 33, 1000).cumsum())
    owners, reads = rng.integers(0, 16, 1000), rng.integers(0, bounds[-1], 1_000_000)

    def results(xp):
        found = IndexMap.of_reads(Partition(xp.asarray(bounds), xp.asarray(owners)), 3, xp.asarray(reads))
        places = found.to_local(xp.asarray(reads))
        return found.remote, found.remote_numbers, found.targets, found.offsets, places, found.to_global(places)

    for on_device, on_host in zip(results(cupy), results(np), strict=True):
        np.testing.assert_array_equal(on_device.get(), on_host)
    np.testing.assert_array_equal(on_device.get(), reads)


def test_one_cupy_array_puts_a_partition_on_the_device(cupy):
    assert Partition.uniform(10, 4, like=cupy.zeros(1)).sizes.get().tolist() == [3, 3, 2, 2]
    assert Partition([0, 3, 5], cupy.asarray([1, 0], np.int32)).owned(0).get().tolist() == [3, 4]


def test_refusals(cupy):
    partition = Partition(*map(cupy.asarray, index_maps.EXAMPLE))
    for requests, message in ([1, 12], "12 is out of range"), ([1, 10], "10, which it owns"), ([1.5], "whole numbers"):
        with pytest.raises(InputError, match=message):
            IndexMap(partition, 0, cupy.asarray(requests))
    with pytest.raises(InputError, match="must be built from CuPy arrays too"):
        IndexMap(Partition(*index_maps.EXAMPLE), 0, cupy.asarray([1]))


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_exchange_between_threads(cupy, count):
    index_maps.check_exchange_between_threads(cupy, count, count)


def test_exchange_between_processes(cupy):
    try:
        launch_command(())
    except CompileError as error:
        pytest.skip(str(error))
    index_maps.check_exchange_between_processes(cupy)
