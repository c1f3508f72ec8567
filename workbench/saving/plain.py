"""Seeing operators, transformations and their parameters as plain data."""

import dataclasses
from typing import Any, ClassVar

from workbench.errors import NotApplicable
from workbench.ir import Node
from workbench.transforms import Draft, Keeps, Transform


@dataclasses.dataclass(frozen=True)
class UndefinedTransform(Transform, abstract=True):
    """Stands in the history for a saved step whose class this process does not have. It keeps the parameters."""

    keeps: ClassVar[Keeps] = Keeps.LOWER_PRECISION  # nothing is known of it
    stands_in: ClassVar[bool] = True

    @classmethod
    def refusal(cls) -> NotApplicable:
        return NotApplicable(
            f"{cls.__name__} was not defined when this workspace was opened, or has parameters that a file cannot hold"
        )

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Any:
        raise cls.refusal()

    def check(self, graph: Draft) -> None:
        raise self.refusal()

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def fields_of(record: Any) -> dict[str, Any]:
    """The arguments that would construct a dataclass again."""
    if isinstance(record, UndefinedTransform):
        return dict(vars(record))
    return {each.name: getattr(record, each.name) for each in dataclasses.fields(record) if each.init}


@dataclasses.dataclass(frozen=True, repr=False)
class Unsaved:
    """Stands for a value that a file cannot hold, such as a function. It shows as that value did."""

    text: str

    def __repr__(self) -> str:
        return self.text
