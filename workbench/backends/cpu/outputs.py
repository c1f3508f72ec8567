"""Memory for a program's results."""

import math
import weakref
from collections import deque

import numpy as np

from workbench.backends.cpu.runtime import allocate
from workbench.ir import DType

_WORTH_KEEPING = 2 << 20


class OutputMemory:
    """Gives arrays that nothing else refers to. A large one's memory comes back once the caller has dropped it.

    The system clears each new page on its first use, which takes longer than many kernels take to fill it.
    """

    def __init__(self) -> None:
        self.spare: deque[np.ndarray] = deque(maxlen=1)

    def array(self, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size < _WORTH_KEEPING:
            return np.empty(shape, dtype)
        try:
            memory = self.spare.pop()
        except IndexError:
            memory = allocate(size)
        if not size <= memory.size <= 2 * size:
            memory = allocate(size)
        # Every view of the result keeps `whole` alive, since NumPy does not look through a memoryview for a base.
        whole = np.frombuffer(memory.data, np.uint8, size)
        weakref.finalize(whole, _give_back, weakref.ref(self), memory)
        return whole.view(dtype).reshape(shape)


def _give_back(owner: weakref.ref[OutputMemory], memory: np.ndarray) -> None:
    """A result that outlives its program must not keep the spare memory alive."""
    if (alive := owner()) is not None:
        alive.spare.append(memory)
