"""Checks of partitions, index maps and exchange plans that hold for NumPy and for CuPy, whichever is `xp`.

Run as a script under an MPI launcher, it checks an exchange between real ranks: `python index_maps.py numpy`.
"""

import importlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from ranks import QueueWire

from workbench.backends.mpi.launch import launch_command, rank_environment
from workbench.distributed import ExchangePlan, IndexMap, Partition

EXAMPLE = [0, 3, 5, 8, 10, 12], [2, 0, 1, 2, 0]


def check_worked_example(xp):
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


def check_against_lists(xp, seed):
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


def check_one_rank(xp, seed, rank, count, negotiate):
    """Every rank makes up the same table, and holds only its own rows of it. The last owns none."""
    rng = np.random.default_rng(seed)
    owners, table = rng.integers(0, max(count - 1, 1), 50), rng.standard_normal((50, 3, 2)).astype(np.float32)
    reads = [rng.integers(0, 50, rng.integers(40) * (part != 1)) for part in range(count)][rank]
    found = IndexMap.of_reads(Partition.from_owners(xp.asarray(owners), count), rank, xp.asarray(reads))
    plan = negotiate(found)
    for whole in (table, table[:, 0, 1].astype(np.float16)):
        own = xp.asarray(whole[owners == rank])
        remote = plan.start(own)()
        assert isinstance(remote, xp.ndarray)
        assert xp.concatenate([own, remote])[found.to_local(reads)].tolist() == whole[reads].tolist()


def check_exchange_between_threads(xp, seed, count):
    queues = {}

    def run(rank):
        wire = QueueWire(rank, count, queues)
        check_one_rank(xp, seed, rank, count, lambda found: ExchangePlan.negotiate(wire, np.arange(count), found))

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(run, range(count)))


def check_exchange_between_processes(xp):
    command = [*launch_command(()), "-n", "3", sys.executable, "-m", "mpi4py", __file__, xp.__name__]
    done = subprocess.run(command, env=rank_environment(3, local=True), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and done.stdout.count("right among 3") == 3, done.stderr


def main(library):
    from mpi4py import MPI

    world, xp = MPI.COMM_WORLD, importlib.import_module(library)
    greeting = world.isend(world.rank, (world.rank + 1) % world.size)
    check_one_rank(xp, 0, world.rank, world.size, lambda found: ExchangePlan.among(world, found))
    assert world.recv() == (world.rank - 1) % world.size, "a user's own message is left alone"
    greeting.wait()
    print(f"right among {world.size}")


if __name__ == "__main__":
    main(sys.argv[1])
