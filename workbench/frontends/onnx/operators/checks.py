"""Refusing inputs and attributes that the specification does not allow."""

from collections.abc import Collection, Sequence

from workbench.errors import ModelError
from workbench.frontends.onnx.registry import integers_in
from workbench.ir import Int, Requirement
from workbench.ops import Tensor
from workbench.ops.broadcasting import normalize_axis


def one_of(attribute: str, value: object, allowed: Collection[object]) -> None:
    if value not in allowed:
        raise ModelError(f"its {attribute} is {value!r}, but must be one of {', '.join(map(repr, allowed))}")


def require(near: Tensor, left: Int, relation: str, right: Int, reason: str) -> None:
    """Checked at once if the sizes are fixed, and otherwise before each run."""
    near.graph.require(Requirement(left, relation, right, f"{near.graph.stem}: {reason}"))


def require_rank(x: Tensor, role: str, least: int, most: int | None = None) -> None:
    if x.rank < least or (most is not None and x.rank > most):
        wanted = f"at least {least}" if most is None else least if least == most else f"{least} to {most}"
        raise ModelError(f"its {role} is {x.type}, but must have {wanted} dimensions")


def require_shape(x: Tensor | None, role: str, shape: Sequence[Int | None]) -> None:
    """An extent of None may be anything, and an omitted input passes."""
    if x is None:
        return
    require_rank(x, role, len(shape), len(shape))
    shown = ", ".join("any" if extent is None else str(extent) for extent in shape)
    for found, wanted in zip(x.shape, shape, strict=True):
        if wanted is not None:
            require(x, found, "==", wanted, f"its {role} is {x.type}, but must have the shape [{shown}]")


def distinct_axes(axes: Tensor | Sequence[Int] | None, rank: int) -> list[int]:
    """In their own order, counted from the start. None means all."""
    given = integers_in(range(rank) if axes is None else axes)
    if len(set(found := [normalize_axis(axis, rank) for axis in given])) < len(found):
        raise ModelError(f"its axes {given} repeat")
    return found


def only[Number: Int](values: Sequence[Number], role: str) -> Number:
    if len(values) != 1:
        raise ModelError(f"its {role} must be one number, not {len(values)}")
    return values[0]
