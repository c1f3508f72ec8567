"""Running saved work as a batch job: `mpiexec -n N workbench run study.wbench`."""

import math
import time

from workbench.analysis.machine import Setting
from workbench.backends.mpi.channel import write_fault
from workbench.backends.mpi.launch import require_mpi
from workbench.backends.mpi.rank import RankProgram, this_process, thread_share
from workbench.backends.mpi.wire import Wire
from workbench.backends.program import Arrays, Feed, find_sizes, take_inputs
from workbench.distributed.program import all_outputs
from workbench.errors import InputError
from workbench.ir import Graph, Stored
from workbench.ops.random import seed_for_a_run
from workbench.transforms.distribution import rank_graph
from workbench.transforms.distribution.plan import connected

_REPORT_SECONDS = 0.3  # for the launcher to pass a message on before the job ends


def run_batch(graph: Graph, setting: Setting, feed: Feed, threads: int | None = None) -> Arrays | None:
    """Every process of the job calls this with the same arguments. The first gets the outputs, and the others None."""
    require_mpi()
    from mpi4py import MPI

    world, (graph, grid) = MPI.COMM_WORLD, connected(graph, setting)
    if world.size != (count := math.prod(grid)):
        raise InputError(f"this version is distributed over {count} ranks, not {world.size}: use mpiexec -n {count}")
    inputs = take_inputs(graph, feed)
    sizes = find_sizes(graph, inputs)
    threads = threads or thread_share(world.allgather(this_process()), world.rank)
    seed = world.bcast(seed_for_a_run())
    try:
        parameters = {name: Stored(inputs[name].view()) for name in graph.defaults}
        program = RankProgram(rank_graph(graph, setting, grid, world.rank, parameters), setting, Wire(world), threads)
        outputs = program.run(sizes, {} if world.rank else inputs, seed)
    except BaseException as error:
        # The others would wait for this rank for ever.
        write_fault(world.rank, error)
        time.sleep(_REPORT_SECONDS)
        world.Abort(1)
    return None if world.rank else all_outputs(graph, inputs, outputs)
