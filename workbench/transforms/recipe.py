"""The automatic recipe: the steps that `optimize` tries, in order."""

from workbench.transforms.attention import RecognizeAttention
from workbench.transforms.base import Everywhere, Transform
from workbench.transforms.batch_norm import FoldBatchNorm
from workbench.transforms.broadcasts import ShrinkBroadcast
from workbench.transforms.cleanup import FoldConstants, MergeDuplicates, RemoveDeadCode
from workbench.transforms.fusion import AbsorbView, FuseElementwise, FuseEpilogue, FuseStages
from workbench.transforms.layout import PropagateLayouts
from workbench.transforms.packing import PackWeights
from workbench.transforms.recognize import RecognizeGelu, RecognizeNorm
from workbench.transforms.scheduling import SetSchedule


def _everywhere(*kinds: type[Transform]) -> tuple[Transform, ...]:
    return tuple(map(Everywhere, kinds))


# Recognition needs the library nodes, so it comes before fusion turns them into kernels.
ANY_TARGET = (
    *_everywhere(RemoveDeadCode, FoldConstants, MergeDuplicates, FoldBatchNorm),
    *_everywhere(RecognizeNorm, RecognizeGelu, RecognizeAttention),
    *_everywhere(AbsorbView, FuseElementwise),
    # Masks built from ranges turn out to be broadcasts and constants only now.
    *_everywhere(ShrinkBroadcast, AbsorbView, FoldConstants, MergeDuplicates, FuseElementwise),
    *_everywhere(FuseEpilogue, FuseStages, FuseElementwise),
)

RECIPES: dict[str, tuple[Transform, ...]] = {
    "cpu": (*ANY_TARGET, Everywhere(PackWeights), PropagateLayouts(), Everywhere(SetSchedule)),
    "reference": ANY_TARGET,
}
