"""Sharing a graph's work among ranks."""

from workbench.transforms.distribution.connecting import grid_of
from workbench.transforms.distribution.distribute import Distribute, LowerCollective
from workbench.transforms.distribution.ranks import rank_graph
from workbench.transforms.distribution.recipes import ByBatch, ShardEmbedding, Spatial, TensorParallel
from workbench.transforms.distribution.search import ChooseDistribution

__all__ = [
    "ByBatch", "ChooseDistribution", "Distribute", "LowerCollective", "ShardEmbedding", "Spatial", "TensorParallel",
    "grid_of", "rank_graph",
]  # fmt: skip
