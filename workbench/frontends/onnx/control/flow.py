"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import onnx

from workbench.errors import ModelError
from workbench.frontends.onnx.declared import dtype_of, our_type
from workbench.frontends.onnx.registry import NeedsValue, lowers, require_tensors
from workbench.ir import DType, Requirement, Symbol
from workbench.ir.regions import DYNAMIC, Forward
from workbench.ops import Gather, Tensor
from workbench.ops.broadcasting import normalize_axis
from workbench.ops.control import ENDLESS, Body, Trip, branch, loop
from workbench.ops.elements import known_array

if TYPE_CHECKING:
    from workbench.frontends.onnx.scope import Site


def flipped(x: Tensor, axis: int = 0) -> Tensor:
    return x.slice({axis: (None, None, -1)})


def _trip(results: Sequence[Tensor], carried: int, body: onnx.GraphProto, site: Site, going: Tensor | None) -> Trip:
    """Of the body that was lowered last. What it stacks keeps all that is known of its type, for a loop of no trips."""

    def typed(value: Tensor, info: onnx.ValueInfoProto) -> Tensor:
        if value.type != DYNAMIC or site.scope.exact:
            return value
        found = our_type(info.type, lambda position, name: value.graph.fresh_symbol())
        binds = tuple(extent for extent in found.shape if isinstance(extent, Symbol))
        return value.apply(Forward(results=(found,), binds=binds))

    def element(value: Tensor, info: onnx.ValueInfoProto) -> DType | None:
        source = value.graph.producer(value.name)
        found = value.graph.type(source.inputs[0]) if source and isinstance(source.op, Forward) else value.type
        if found != DYNAMIC:
            return found.dtype
        code = site.known_types[info.name].tensor_type.elem_type or info.type.tensor_type.elem_type
        return dtype_of(code) if code else None

    stacked = results[carried:]
    infos = body.output[len(body.output) - len(stacked) :]
    return Trip(results[:carried], list(map(typed, stacked, infos)), going, list(map(element, stacked, infos)))


@lowers("If")
def if_else(
    condition: Tensor, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto, site: Site
) -> list[Tensor]:
    if (known := known_array(condition)) is not None:
        return site.subgraph(then_branch if known.item() else else_branch, [], None)
    try:
        return branch(condition, partial(site.subgraph, then_branch, []), partial(site.subgraph, else_branch, []))
    except ModelError as error:
        # A branch need only make sense for the shapes that it is taken with.
        raise NeedsValue(condition, str(error)) from error


@lowers("Loop")
def while_loop(
    trips: Tensor | None, condition: Tensor | None = None, *initial: Tensor, body: onnx.GraphProto, site: Site
) -> list[Tensor]:
    def step(inner: Body, trip: Tensor, carried: list[Tensor]) -> Trip:
        going, *results = site.subgraph(body, [trip, Tensor.constant(inner.graph, True), *carried], inner, trip)
        return _trip(results, len(carried), body, site, going)

    return loop(site.graph, trips or ENDLESS, initial, step, condition, exact=site.scope.exact)


@lowers("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    site: Site,
) -> list[Tensor]:
    states = len(inputs) - num_scan_inputs
    require_tensors(inputs[states:])
    scanned = []
    for place, x in enumerate(inputs[states:]):
        axis = normalize_axis(scan_input_axes[place] if scan_input_axes else 0, x.rank)
        scanned.append((flipped(x, axis) if scan_input_directions and scan_input_directions[place] else x, axis))
    length, *others = (x.shape[axis] for x, axis in scanned)
    for other in others:
        site.graph.require(Requirement(other, "==", length, f"{site.graph.stem}: its inputs differ in length"))

    def step(inner: Body, trip: Tensor, carried: list[Tensor]) -> Trip:
        slices = [inner.capture(x).apply(Gather(axis), trip) for x, axis in scanned]
        results = site.subgraph(body, [*carried, *slices], inner, trip)
        return _trip(results, states, body, site, None)

    results = loop(site.graph, length, inputs[:states], step, exact=site.scope.exact)
    for place, stack in enumerate(results[states:]):
        backwards = bool(scan_output_directions and scan_output_directions[place])
        results[states + place] = _arranged(stack, backwards, scan_output_axes[place] if scan_output_axes else 0)
    return results


def _arranged(stack: Tensor, backwards: bool, axis: int) -> Tensor:
    if not backwards and not axis:
        return stack
    if stack.type == DYNAMIC:
        raise NeedsValue(None, "it cannot rearrange a result whose rank its body leaves open")
    order = list(range(1, stack.rank))
    order.insert(normalize_axis(axis, stack.rank), 0)
    return (flipped(stack) if backwards else stack).transpose(order)


@lowers("Scan", since=8)
def batched_scan(
    lengths: Tensor | None,
    *inputs: Tensor,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    site: Site,
) -> list[Tensor]:
    if lengths is not None:
        raise ModelError("sequence_lens is not supported; upgrade the model to opset 9")
    require_tensors(inputs)

    def step(inner: Body, row: Tensor, carried: list[Tensor]) -> Trip:
        rows = [inner.capture(x).apply(Gather(0), row) for x in inputs]
        attributes = {"body": body, "num_scan_inputs": num_scan_inputs, "scan_input_directions": directions}
        return Trip([], scan(*rows, **attributes, site=site.inside(inner)))  # type: ignore[arg-type]

    return loop(site.graph, inputs[0].shape[0], [], step)
