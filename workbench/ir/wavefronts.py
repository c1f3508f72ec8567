"""Running a kernel's stages together along their first axes, each just far enough behind those that it reads."""

from dataclasses import dataclass, replace
from functools import lru_cache

from workbench.ir.kernel import Kernel, Stage
from workbench.ir.scalar import Buffer, Scalar


@dataclass(frozen=True)
class Wavefront:
    """A stage runs point `x` of its first axis at step `x + lag`. A local then needs only its latest few slices."""

    lags: tuple[int, ...]
    slices: dict[Buffer, int]

    def folded(self, local: Buffer) -> Buffer:
        return replace(local, shape=(self.slices[local], *local.shape[1:]))


def _shift(index: tuple[Scalar, ...], stage: Stage) -> int | None:
    """How far the slice that is accessed lies from the stage's place along its first axis, if that is fixed."""
    place = index[0].integer if index else None
    shift = None if place is None else place - stage.axes[0]
    return shift if isinstance(shift, int) else None


@lru_cache(maxsize=1 << 10)
def wavefront_of(kernel: Kernel) -> Wavefront | None:
    """None unless each buffer has one writer, and all access a local's slices at fixed shifts."""
    written = [store.buffer for stage in kernel.stages for store in stage.stores]
    if len(set(written)) < len(written) or any(stage.sequential or not stage.axes for stage in kernel.stages):
        return None
    lags, slices = list[int](), dict.fromkeys(kernel.locals, 1)
    delays: dict[Buffer, int] = {}  # slice `s` is written at step `s + delay`
    for stage in kernel.stages:
        ready = []
        for load in stage.loads:
            if load.data in slices:
                if (shift := _shift(load.index, stage)) is None:
                    return None
                ready.append((load.data, shift + delays[load.data]))
        lags.append(lag := max([0, *(step for _, step in ready)]))
        for local, step in ready:
            slices[local] = max(slices[local], lag - step + 1)
        for store in stage.stores:
            if store.buffer in slices:
                if (shift := _shift(store.index, stage)) is None:
                    return None
                delays[store.buffer] = lag - shift
    return Wavefront(tuple(lags), slices)
