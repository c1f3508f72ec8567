"""The speed of the MPI target. It needs two idle cores.

python -m benchmarks.distributed [planning] [batch] [tensor]
"""

import statistics
import sys
import time

import numpy as np

import workbench as wb
from benchmarks.measuring import seconds
from benchmarks.models import model_path, tokens
from workbench import distributed
from workbench.distributed import Algorithm, Cluster, IndexMap, Partition, Ranks

ROUNDS = 9


def planning() -> None:
    predicted = {}
    for staged in (True, False):
        start = time.perf_counter()
        schedule = distributed.collective("all-reduce", Algorithm("torus", (32, 32), staged), nbytes=1 << 30)
        predicted[staged] = Cluster((32, 32)).simulate(schedule)
        print(
            f"{schedule} takes {predicted[staged]:.4f} s; simulated in {time.perf_counter() - start:.2f} s (target 5 s)"
        )
    print(f"staged / sequential: {predicted[True] / predicted[False]:.2f} (target about 0.5)")

    partition = Partition.uniform(10**8, 1024)
    requests = np.random.default_rng(0).integers(partition.bounds[1], partition.size, 10**7)
    print(f"index map of 10 million requests: {seconds(lambda: IndexMap(partition, 0, requests)):.2f} s (target 2 s)")
    four = Ranks(4)
    print(f"starting 4 ranks: {seconds(four.start):.2f} s (target 2 s)")
    four.close()


def speedup(model: str, batch: int, length: int, target: float) -> None:
    ws = wb.load(model_path(model), sizes={"batch_size": batch, "sequence_length": length})
    feed = tokens(batch, length)
    ws.optimize("cpu")
    one = ws.compile("cpu", threads=1)
    with Ranks(2) as ranks:
        cluster = ranks.calibrate()
        ws.optimize("mpi", ranks=2, cluster=cluster)
        two = ws.compile("mpi", threads=1, on=ranks)
        error = max(np.abs(found - one(feed)[name]).max() for name, found in two(feed).items())
        # In turns, so that a slow spell of the machine falls on both; each timed call follows one of its own kind.
        times = [[min(seconds(lambda p=p: p(feed)) for _ in range(2)) for p in (one, two)] for _ in range(ROUNDS)]
        single, shared = map(statistics.median, zip(*times, strict=True))
        predicted = distributed.predict(ws, cluster).seconds
        print(
            f"{model} {batch}x{length}, {ws.history.current.title}: {single * 1e3:.1f} ms in one thread, "
            f"{shared * 1e3:.1f} ms on ranks, {single / shared:.2f}x (target {target}x); "
            f"predicted {predicted * 1e3:.1f} ms, {predicted / shared - 1:+.0%} (target 30%); differs by {error:.1e}"
        )
        print(distributed.measure(two, feed))


PARTS = {
    "planning": planning,
    "batch": lambda: speedup("minilm", 8, 256, 1.8),
    "tensor": lambda: speedup("bert", 1, 128, 1.6),
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
