"""Running on many ranks, and planning for it: `docs/distribution.md`."""

from workbench.analysis.network.cluster import Cluster, Link
from workbench.analysis.network.collectives import CollectiveSchedule, collective
from workbench.analysis.network.partition import IndexMap, Partition
from workbench.backends.mpi.channel import RankError
from workbench.backends.mpi.exchange import ExchangePlan
from workbench.distributed.planning import holdings, predict, scaling, schedule_of
from workbench.distributed.program import MpiProgram, measure
from workbench.distributed.ranks import Ranks
from workbench.ir.placement import Algorithm
from workbench.ops.communication import Split
from workbench.transforms.distribution import (
    ByBatch,
    ChooseDistribution,
    Distribute,
    LowerCollective,
    ShardEmbedding,
    Spatial,
    TensorParallel,
)

__all__ = [
    "Algorithm", "ByBatch", "ChooseDistribution", "Cluster", "CollectiveSchedule", "Distribute", "ExchangePlan",
    "IndexMap", "Link", "LowerCollective", "MpiProgram", "Partition", "RankError", "Ranks", "ShardEmbedding", "Spatial",
    "Split", "TensorParallel", "collective", "holdings", "measure", "predict", "scaling", "schedule_of",
]  # fmt: skip
