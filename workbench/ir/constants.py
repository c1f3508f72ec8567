"""Weights. They live outside the versions of a graph, which only point at them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workbench.ir.evaluate import evaluate_kernel
from workbench.ir.kernel import Kernel
from workbench.ir.types import TensorType


class Constant:
    @property
    def type(self) -> TensorType:
        raise NotImplementedError

    def array(self) -> np.ndarray:
        """The elements, in their logical order. Callers must not write to them."""
        raise NotImplementedError


class Stored(Constant):
    """An array that nobody else writes to."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        array.flags.writeable = False

    @cached_property
    def type(self) -> TensorType:
        return TensorType(self._array.dtype, self._array.shape)

    def array(self) -> np.ndarray:
        return self._array


@dataclass(frozen=True, eq=False)
class Derived(Constant):
    """An output of a kernel on other constants.

    It is computed when asked for and never kept, so folding costs nothing while editing and no memory afterwards.
    """

    kernel: Kernel
    operands: tuple[Constant, ...]
    output: int = 0

    @property
    def type(self) -> TensorType:
        return self.kernel.outputs[self.output].type

    def array(self) -> np.ndarray:
        # Iterative, with each shared operand computed once: chains of folded nodes can be long and full of diamonds.
        arrays: dict[Constant, np.ndarray] = {}
        pending: list[Constant] = [self]
        while pending:
            constant = pending[-1]
            if constant in arrays:
                pending.pop()
            elif not isinstance(constant, Derived):
                arrays[constant] = constant.array()
            elif missing := [operand for operand in constant.operands if operand not in arrays]:
                pending += missing
            else:
                operands = [arrays[operand] for operand in constant.operands]
                arrays[constant] = evaluate_kernel(constant.kernel, operands, {})[constant.output]
        return arrays[self]
