"""The automatic recipe: the steps that `optimize` tries, in order."""

from collections.abc import Iterable
from dataclasses import dataclass

from workbench.errors import InputError
from workbench.ir.graph import close_match
from workbench.transforms.activations import ShortenGelu
from workbench.transforms.attention import RecognizeAttention
from workbench.transforms.base import Everywhere, Transform
from workbench.transforms.batch_norm import FoldBatchNorm
from workbench.transforms.broadcasts import ShrinkBroadcast
from workbench.transforms.buffers import LocalBuffer, ReuseBuffer
from workbench.transforms.cleanup import (
    FoldConstants,
    FoldConstantSums,
    MergeDuplicates,
    RemoveDeadCode,
    RemoveUnusedResults,
)
from workbench.transforms.contractions import ReorderEinsum
from workbench.transforms.fusion import AbsorbView, FuseElementwise, FuseEpilogue, FuseStages
from workbench.transforms.integer_products import NarrowIntegers
from workbench.transforms.layout import ChangeLayout, PropagateLayouts
from workbench.transforms.mapping import MapThreads
from workbench.transforms.masks import SkipMasked
from workbench.transforms.packing import PackRows, PackWeights
from workbench.transforms.pairs import SumTogether
from workbench.transforms.panels import PackInKernel
from workbench.transforms.recognize import RecognizeGelu, RecognizeNorm
from workbench.transforms.scheduling import SetSchedule
from workbench.transforms.serial import SplitSerialStages
from workbench.transforms.sharing import FuseShared, Recompute
from workbench.transforms.simplification import FoldPadding, Simplify
from workbench.transforms.slicing import ComputeUsedSlices
from workbench.transforms.softmax_products import NormaliseLast, SeparateHeads
from workbench.transforms.sorting import SortInVectors
from workbench.transforms.stacking import StackProducts
from workbench.transforms.stencils import TileSweeps
from workbench.transforms.summation import ShareChunks, SplitReduction
from workbench.transforms.symmetry import MirrorProduct
from workbench.transforms.taps import JoinTaps


def _everywhere(*kinds: type[Transform]) -> tuple[Transform, ...]:
    return tuple(map(Everywhere, kinds))


# Recognition needs the library nodes, so it comes before fusion turns them into kernels.
_ON_LIBRARY_NODES = (
    *_everywhere(RemoveDeadCode, FoldConstants, Simplify, MergeDuplicates, FoldPadding, FoldBatchNorm),
    *_everywhere(RecognizeNorm, RecognizeGelu, RecognizeAttention, ReorderEinsum),
)
_FUSION = (
    *_everywhere(AbsorbView, RemoveUnusedResults, ComputeUsedSlices, FuseElementwise),
    # Masks built from ranges turn out to be broadcasts and constants only now.
    *_everywhere(ShrinkBroadcast, AbsorbView, FoldConstants, MergeDuplicates, FuseElementwise),
    *_everywhere(FuseEpilogue, Recompute, FuseStages, FuseElementwise, FuseShared),
)
ANY_TARGET = (*_ON_LIBRARY_NODES, *_FUSION)

RECIPES: dict[str, tuple[Transform, ...]] = {
    "cpu": (
        *_ON_LIBRARY_NODES,
        Everywhere(SortInVectors),
        *_FUSION,
        *_everywhere(NarrowIntegers, FoldConstantSums, FuseElementwise, MirrorProduct, PackWeights, JoinTaps),
        PropagateLayouts(),
        *_everywhere(SumTogether, PackRows, ChangeLayout, NormaliseLast, SeparateHeads, SkipMasked, ShortenGelu),
        *_everywhere(PackInKernel, TileSweeps, SplitReduction, ShareChunks, LocalBuffer, SetSchedule, ReuseBuffer),
    ),
    "gpu": (
        *ANY_TARGET,
        *_everywhere(StackProducts, AbsorbView, PackWeights),
        PropagateLayouts(),
        *_everywhere(SplitReduction, SplitSerialStages, MapThreads),
    ),
    "reference": ANY_TARGET,
}


@dataclass(frozen=True)
class Pass:
    """A kind of step in a recipe, which may run several `times`."""

    name: str
    summary: str
    times: int


class Passes(list[Pass]):
    """In the order in which they first run."""

    def __repr__(self) -> str:
        width = max((len(each.name) for each in self), default=0)
        return "\n".join(f"{each.name:{width}}  {each.summary}" for each in self)


def _kind(step: Transform) -> type[Transform]:
    return step.kind if isinstance(step, Everywhere) else type(step)


def recipe(target: str, skip: str | type | Iterable[str | type] = ()) -> tuple[Transform, ...]:
    """The steps for a target, without the passes that `skip` names."""
    if target not in RECIPES:
        raise InputError(
            f"there is no target {target!r} (there are {', '.join(RECIPES)}){close_match(target, RECIPES)}"
        )
    skipped = [getattr(each, "__name__", each) for each in ([skip] if isinstance(skip, str | type) else skip)]
    known = dict.fromkeys(_kind(step).__name__ for step in RECIPES[target])
    for name in skipped:
        if name not in known:
            raise InputError(f"there is no pass {name!r} (there are {', '.join(known)}){close_match(str(name), known)}")
    return tuple(step for step in RECIPES[target] if _kind(step).__name__ not in skipped)


def passes(target: str) -> Passes:
    """
    >>> passes("cpu")[0].name
    'RemoveDeadCode'
    """
    kinds = [_kind(step) for step in recipe(target)]
    return Passes(
        Pass(kind.__name__, (kind.__doc__ or "").partition("\n")[0], kinds.count(kind)) for kind in dict.fromkeys(kinds)
    )
