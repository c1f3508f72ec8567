"""The transformations. Subclass `Transform` for one of your own."""

from workbench.errors import NotApplicable
from workbench.ir import Teams, Tiles
from workbench.transforms import expanders
from workbench.transforms.activations import ShortenGelu
from workbench.transforms.attention import RecognizeAttention
from workbench.transforms.base import AtNode, Draft, Everywhere, Keeps, Repeated, Transform
from workbench.transforms.batch_norm import FoldBatchNorm
from workbench.transforms.bodies import Inside
from workbench.transforms.broadcasts import ShrinkBroadcast
from workbench.transforms.buffers import LocalBuffer, ReuseBuffer
from workbench.transforms.cleanup import (
    FoldConstants,
    FoldConstantSums,
    KeepOutputs,
    MergeDuplicates,
    RemoveDeadCode,
    RemoveUnusedResults,
)
from workbench.transforms.contractions import MergeProducts, ReorderEinsum
from workbench.transforms.expansion import Expand, ExpandAll, expander
from workbench.transforms.fission import Fission
from workbench.transforms.fusion import AbsorbView, FuseElementwise, FuseEpilogue, FuseStages
from workbench.transforms.gradients import RecomputeActivation
from workbench.transforms.halving import HalvePrecision
from workbench.transforms.integer_products import NarrowIntegers
from workbench.transforms.layout import ChangeLayout, PropagateLayouts
from workbench.transforms.lifting import LiftEinsum
from workbench.transforms.loops import Collapse, Interchange, Parallelize, Tile, Unroll, Vectorize
from workbench.transforms.mapping import MapThreads
from workbench.transforms.masks import SkipMasked
from workbench.transforms.packing import PackRows, PackWeights
from workbench.transforms.pairs import SumTogether
from workbench.transforms.panels import PackInKernel
from workbench.transforms.precision import LowerPrecision, MixPrecisions
from workbench.transforms.recognize import RecognizeGelu, RecognizeNorm
from workbench.transforms.repeats import EveryRepeat
from workbench.transforms.scheduling import SetSchedule
from workbench.transforms.serial import SplitSerialStages
from workbench.transforms.sharing import FuseShared, FuseSiblings, Recompute
from workbench.transforms.simplification import FoldPadding, Simplify
from workbench.transforms.slicing import ComputeUsedSlices
from workbench.transforms.softmax_products import NormaliseLast, SeparateHeads
from workbench.transforms.sorting import SortInVectors
from workbench.transforms.specialization import Specialize
from workbench.transforms.stacking import StackProducts
from workbench.transforms.stencils import TileSweeps
from workbench.transforms.summation import ShareChunks, SplitReduction
from workbench.transforms.symmetry import MirrorProduct
from workbench.transforms.taps import JoinTaps
from workbench.transforms.winograd import Winograd

__all__ = [
    "AbsorbView",
    "AtNode",
    "ChangeLayout",
    "Collapse",
    "ComputeUsedSlices",
    "Draft",
    "EveryRepeat",
    "Everywhere",
    "Expand",
    "ExpandAll",
    "Fission",
    "FoldBatchNorm",
    "FoldConstantSums",
    "FoldConstants",
    "FoldPadding",
    "FuseElementwise",
    "FuseEpilogue",
    "FuseShared",
    "FuseSiblings",
    "FuseStages",
    "HalvePrecision",
    "Inside",
    "Interchange",
    "JoinTaps",
    "KeepOutputs",
    "Keeps",
    "LiftEinsum",
    "LocalBuffer",
    "LowerPrecision",
    "MapThreads",
    "MergeDuplicates",
    "MergeProducts",
    "MirrorProduct",
    "MixPrecisions",
    "NarrowIntegers",
    "NormaliseLast",
    "NotApplicable",
    "PackInKernel",
    "PackRows",
    "PackWeights",
    "Parallelize",
    "PropagateLayouts",
    "RecognizeAttention",
    "RecognizeGelu",
    "RecognizeNorm",
    "Recompute",
    "RecomputeActivation",
    "RemoveDeadCode",
    "RemoveUnusedResults",
    "ReorderEinsum",
    "Repeated",
    "ReuseBuffer",
    "SeparateHeads",
    "SetSchedule",
    "ShareChunks",
    "ShortenGelu",
    "ShrinkBroadcast",
    "Simplify",
    "SkipMasked",
    "SortInVectors",
    "Specialize",
    "SplitReduction",
    "SplitSerialStages",
    "StackProducts",
    "SumTogether",
    "Teams",
    "Tile",
    "TileSweeps",
    "Tiles",
    "Transform",
    "Unroll",
    "Vectorize",
    "Winograd",
    "expander",
    "expanders",
]
