"""Sums of products."""

import operator
import string
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce as fold

from workbench.errors import InvalidGraph
from workbench.ir import Buffer, Int, Kernel, Operator, Requirement
from workbench.ir.kernel import loop_over, map_kernel
from workbench.ir.scalar import reduce
from workbench.ops.broadcasting import agreement, broadcast_read, common_extent

_BATCH_LETTERS = "bhcdefgijlopqrstuvwxyza"


@dataclass(frozen=True)
class Einsum(Operator):
    """`numpy.einsum` with an explicit result and no ellipsis, such as `"mk,kn->mn"`."""

    subscripts: str

    @classmethod
    def matmul(cls, left_rank: int, right_rank: int) -> "Einsum":
        """`numpy.matmul` for operands of these ranks."""
        if min(left_rank, right_rank) < 1:
            raise InvalidGraph("a matrix product needs operands with at least one dimension")
        batch = _BATCH_LETTERS[: max(left_rank, right_rank, 2) - 2]
        left, right = (batch + "mk")[-left_rank:], (batch + "kn")[-right_rank:] if right_rank > 1 else "k"
        return cls(f"{left},{right}->{batch}{'m' * (left_rank > 1)}{'n' * (right_rank > 1)}")

    @classmethod
    def lettered(cls, operands: Sequence[Sequence[Hashable]], result: Sequence[Hashable]) -> "Einsum":
        """From anything that tells the axes apart.

        >>> Einsum.lettered([(10, 20), (20, 30)], (10, 30))
        Einsum(subscripts='ab,bc->ac')
        """
        axes = dict.fromkeys(axis for operand in operands for axis in operand)
        letters = {axis: string.ascii_letters[n] if n < 52 else chr(0x100 + n) for n, axis in enumerate(axes)}
        *given, wanted = ("".join(letters[axis] for axis in each) for each in (*operands, result))
        return cls(f"{','.join(given)}->{wanted}")

    @property
    def operands(self) -> list[str]:
        return self.subscripts.partition("->")[0].split(",")

    @property
    def result(self) -> str:
        return self.subscripts.partition("->")[2]

    @property
    def summed(self) -> list[str]:
        return [letter for letter in dict.fromkeys("".join(self.operands)) if letter not in self.result]

    @property
    def label(self) -> str:
        return "matmul" if len(self.operands) == 2 and len(self.summed) == 1 else "einsum"

    def extents(self, inputs: tuple[Buffer, ...]) -> dict[str, list[Int]]:
        """What each letter stands for, in every place that has it."""
        if [len(letters) for letters in self.operands] != [buffer.rank for buffer in inputs]:
            raise InvalidGraph(f"{self.subscripts!r} does not fit operands {[buffer.type for buffer in inputs]}")
        extents: dict[str, list[Int]] = {}
        for letters, buffer in zip(self.operands, inputs, strict=True):
            for letter, extent in zip(letters, buffer.shape, strict=True):
                extents.setdefault(letter, []).append(extent)
        if len(set(self.result) & set(extents)) < len(self.result):
            raise InvalidGraph(f"the result of {self.subscripts!r} repeats a letter, or has one that no operand has")
        return extents

    def define(self, *inputs: Buffer) -> Kernel:
        axes = {letter: loop_over(letter, common_extent(extents)) for letter, extents in self.extents(inputs).items()}
        factors = (
            broadcast_read(buffer, [axes[letter] for letter in letters])
            for letters, buffer in zip(self.operands, inputs, strict=True)
        )
        value = reduce("add", (axes[letter] for letter in self.summed), fold(operator.mul, factors))
        return map_kernel(inputs, [axes[letter] for letter in self.result], value)

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        reason = f"{' and '.join(str(buffer.type) for buffer in inputs)} cannot be multiplied as {self.subscripts}"
        return (each for extents in self.extents(inputs).values() for each in agreement(extents, reason))
