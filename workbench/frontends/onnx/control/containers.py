"""Sequences and optionals. At run time a sequence is a list, and an optional is its content or None.

A sequence whose members are known while importing is taken apart there, so that the graph stays static.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import helper

from workbench.frontends.onnx.control.opaque import Interpreted, interprets
from workbench.frontends.onnx.operators.shapes import split_into_parts
from workbench.frontends.onnx.registry import lowers
from workbench.frontends.onnx.structure import all_nodes
from workbench.ir.integers import evaluate
from workbench.ir.regions import DYNAMIC
from workbench.ops import Tensor, concat
from workbench.ops.control import Body, Trip, loop
from workbench.ops.elements import known_array, known_integers

if TYPE_CHECKING:
    from workbench.frontends.onnx.scope import Site

_MOST_MEMBERS = 256  # of a sequence that is taken apart
_MOST_UNROLLED = 4096  # nodes


def _place(position: np.ndarray, length: int, room: int = 0) -> int:
    if not -length <= position.item() < length + room:
        raise IndexError(f"position {position.item()} is out of range for a sequence of {length}")
    return position.item() + length * (position.item() < 0)


def _checked(sequence: Any) -> list[Any]:
    if not isinstance(sequence, list):
        raise TypeError("it needs a sequence")
    return sequence


@interprets("SequenceEmpty")
def empty(*, dtype: int = 1) -> list[Any]:
    return []


@interprets("SequenceConstruct")
def construct(*members: Any) -> list[Any]:
    return list(members)


@interprets("SequenceInsert", always=False)
def insert(sequence: list[Any], member: Any, position: np.ndarray | None = None) -> list[Any]:
    place = len(_checked(sequence)) if position is None else _place(position, len(sequence), room=1)
    return [*sequence[:place], member, *sequence[place:]]


@interprets("SequenceErase")
def erase(sequence: list[Any], position: np.ndarray | None = None) -> list[Any]:
    place = _place(np.array(-1) if position is None else position, len(_checked(sequence)))
    return sequence[:place] + sequence[place + 1 :]


@interprets("SequenceAt", always=False)
def at(sequence: list[Any] | np.ndarray, position: np.ndarray) -> Any:
    if isinstance(sequence, np.ndarray):  # a tensor that SequenceMap passes whole to every trip
        return sequence
    return sequence[_place(position, len(_checked(sequence)))]


@interprets("SequenceLength", always=False)
def length(sequence: list[Any]) -> np.ndarray:
    return np.array(len(_checked(sequence)), np.int64)


@interprets("ConcatFromSequence", always=False)
def join(sequence: list[np.ndarray], *, axis: int, new_axis: int = 0) -> np.ndarray:
    return np.stack(_checked(sequence), axis) if new_axis else np.concatenate(_checked(sequence), axis)


def _lengths(extent: int, chunk: int) -> list[int]:
    if chunk < 1:
        raise ValueError(f"it cannot split into parts of {chunk}")
    return [min(chunk, extent - start) for start in range(0, extent, chunk)]


@interprets("SplitToSequence", always=False)
def cut(x: np.ndarray, split: np.ndarray | None = None, *, axis: int = 0, keepdims: int = 1) -> list[np.ndarray]:
    extent = x.shape[axis]
    lengths = (
        split.tolist() if split is not None and split.ndim else _lengths(extent, 1 if split is None else int(split))
    )
    if sum(lengths) != extent or min(lengths, default=0) < 0:
        raise ValueError(f"the parts {lengths} do not make up {extent}")
    parts = np.split(x, np.cumsum(lengths, dtype=int), axis)[:-1]
    return [np.array(part if keepdims or split is not None else part.squeeze(axis), order="C") for part in parts]


@interprets("Optional")
def optional(content: Any = None, *, type: Any = None) -> Any:
    return content


@interprets("OptionalHasElement", always=False)
def has_element(content: Any = None) -> np.ndarray:
    return np.array(content is not None)


@interprets("OptionalGetElement", always=False)
def get_element(content: Any) -> Any:
    if content is None:
        raise ValueError("the optional is empty")
    return content


def _run(site: Site, name: str, *inputs: Tensor, **attributes: Any) -> Any:
    """The result of a node that the model does not have."""
    return site.interpret(helper.make_node(name, [], [f"{site.node.output[0]}/{name}"], **attributes), inputs)[0]


def _members(sequence: Tensor) -> list[Tensor] | None:
    node = sequence.graph.producer(sequence.name)
    if node and isinstance(node.op, Interpreted) and node.op.label in ("SequenceConstruct", "SequenceEmpty"):
        return [Tensor(sequence.graph, name) for name in node.inputs]
    return None


@lowers("SequenceInsert")
def sequence_insert(sequence: Tensor, member: Tensor, position: Tensor | None = None, *, site: Site) -> Any:
    members, place = _members(sequence), None if position is None else known_array(position)
    if members is None or len(members) >= _MOST_MEMBERS or (position is not None and place is None):
        return site.interpret(site.node, site.inputs)
    return _run(site, "SequenceConstruct", *insert(members, member, place))


@lowers("SequenceAt")
def sequence_at(sequence: Tensor, position: Tensor, *, site: Site) -> Any:
    members, place = _members(sequence), known_array(position)
    return site.interpret(site.node, site.inputs) if members is None or place is None else at(members, place)


@lowers("SequenceLength")
def sequence_length(sequence: Tensor, *, site: Site) -> Any:
    members = _members(sequence)
    return site.interpret(site.node, site.inputs) if members is None else Tensor.constant(site.graph, length(members))


@lowers("ConcatFromSequence")
def concat_from_sequence(sequence: Tensor, *, axis: int, new_axis: int = 0, site: Site) -> Any:
    members = _members(sequence)
    if not members or any(member.type == DYNAMIC for member in members):
        return site.interpret(site.node, site.inputs)
    return concat([member.unsqueeze([axis]) if new_axis else member for member in members], axis)


@lowers("SplitToSequence")
def split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1, site: Site) -> Any:
    lengths = None if x.type == DYNAMIC else [1] if split is None else known_integers(split)
    if lengths and (split is None or split.rank == 0):
        extent, (chunk,) = x.shape[axis], lengths
        fixed = isinstance(extent, int) and isinstance(chunk, int) and extent <= chunk * _MOST_MEMBERS
        lengths = [*_lengths(evaluate(extent, {}), evaluate(chunk, {}))] if fixed else None
    if not lengths:
        return site.interpret(site.node, site.inputs)
    parts = split_into_parts(x, lengths, axis=axis, output_count=len(lengths))
    if not keepdims and split is None:
        parts = [part.squeeze([axis]) for part in parts]
    return _run(site, "SequenceConstruct", *parts)


def _unrolled_map(operands: list[Tensor], body: onnx.GraphProto, site: Site) -> list[Tensor] | None:
    """The body once for each member, if they are known and that stays small. PyTorch exports `hstack` so."""
    count, kinds = len(_members(operands[0]) or ()), [node.op_type for node in all_nodes(body.node)]
    columns = [(_members(each) or []) if each.type == DYNAMIC else [each] * count for each in operands]
    if not count or any(len(each) != count for each in columns) or site.scope.may_draw(site.node):
        return None
    if "SequenceMap" in kinds or count * len(kinds) > _MOST_UNROLLED:
        return None
    results = [site.subgraph(body, members, None) for members in zip(*columns, strict=True)]
    return [_run(site, "SequenceConstruct", *members) for members in zip(*results, strict=True)]


@lowers("SequenceMap")
def sequence_map(first: Tensor, *others: Tensor, body: onnx.GraphProto, site: Site) -> list[Tensor]:
    if unrolled := _unrolled_map([first, *others], body, site):
        return unrolled

    def step(inner: Body, trip: Tensor, carried: list[Tensor]) -> Trip:
        here = site.inside(inner)
        members = [
            _run(here, "SequenceAt", each, trip) if each.type == DYNAMIC else each
            for each in map(inner.capture, [first, *others])
        ]
        results = site.subgraph(body, members, inner, trip)
        return Trip([_run(here, "SequenceInsert", *pair) for pair in zip(carried, results, strict=True)])

    empties = [_run(site, "SequenceEmpty", dtype=info.type.tensor_type.elem_type or 1) for info in body.output]
    return loop(site.graph, _run(site, "SequenceLength", first), empties, step)


@lowers("OptionalHasElement")
def optional_has_element(content: Tensor | None = None, *, site: Site) -> Any:
    if content is not None and content.type == DYNAMIC:
        return site.interpret(site.node, site.inputs)
    return Tensor.constant(site.graph, content is not None)


@lowers("OptionalGetElement")
def optional_get_element(content: Tensor, *, site: Site) -> Any:
    return site.interpret(site.node, site.inputs) if content.type == DYNAMIC else content
