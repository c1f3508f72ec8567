"""The transformations. Subclass `Transform` for one of your own."""

from workbench.transforms.attention import RecognizeAttention
from workbench.transforms.base import AtNode, Draft, Everywhere, Keeps, Repeated, Transform
from workbench.transforms.batch_norm import FoldBatchNorm
from workbench.transforms.broadcasts import ShrinkBroadcast
from workbench.transforms.cleanup import FoldConstants, MergeDuplicates, RemoveDeadCode
from workbench.transforms.expansion import Expand
from workbench.transforms.fusion import AbsorbView, FuseElementwise, FuseEpilogue, FuseStages
from workbench.transforms.layout import ChangeLayout, PropagateLayouts
from workbench.transforms.packing import PackWeights
from workbench.transforms.recognize import RecognizeGelu, RecognizeNorm
from workbench.transforms.repeats import EveryRepeat
from workbench.transforms.scheduling import SetSchedule

__all__ = [
    "AbsorbView",
    "AtNode",
    "ChangeLayout",
    "Draft",
    "EveryRepeat",
    "Everywhere",
    "Expand",
    "FoldBatchNorm",
    "FoldConstants",
    "FuseElementwise",
    "FuseEpilogue",
    "FuseStages",
    "Keeps",
    "MergeDuplicates",
    "PackWeights",
    "PropagateLayouts",
    "RecognizeAttention",
    "RecognizeGelu",
    "RecognizeNorm",
    "RemoveDeadCode",
    "Repeated",
    "SetSchedule",
    "ShrinkBroadcast",
    "Transform",
]
