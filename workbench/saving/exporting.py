"""Writing a version as an ONNX file, and saying what that file cannot hold."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from workbench.analysis.machine import Setting
from workbench.errors import ModelError
from workbench.files import PathLike, as_path, replacing
from workbench.history import Version
from workbench.ir import ROW_MAJOR, Graph
from workbench.ir.integers import evaluate
from workbench.saving.recipes import replay
from workbench.transforms import (
    FoldConstantSums,
    JoinTaps,
    Keeps,
    SplitSerialStages,
    StackProducts,
    Transform,
    Winograd,
)
from workbench.transforms.base import all_ours, kinds_in
from workbench.tuning.optimizing import Step
from workbench.units import counted, format_bytes

if TYPE_CHECKING:
    from workbench.frontends.onnx.export import Exported

_LARGEST_PROTOBUF = (1 << 31) - (1 << 20)  # less room for the names of the weights
_PAGE = 4096


@dataclass(frozen=True, repr=False)
class Export:
    """What was written. `notes` say what of the version the file does not hold."""

    path: Path
    data_path: Path | None  # the side file with the weights, if there is one
    nodes: int
    opset: int
    weight_bytes: int
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        where = f" in {self.data_path.name}" if self.data_path else ""
        weights = f"{format_bytes(self.weight_bytes)} of weights{where}"
        heading = f"{self.path.name}: {counted(self.nodes, 'ONNX node')} at opset {self.opset}, {weights}"
        return "\n  ".join([heading, *self.notes])


def _lowers_precision(step: Transform) -> bool:
    return all_ours(step) and step.keeps == Keeps.LOWER_PRECISION


def _regroups_for_a_target(step: Transform) -> bool:
    """Such a step leaves kernels that stand for no operator, and another runtime would run them slowly."""
    return not {FoldConstantSums, JoinTaps, SplitSerialStages, StackProducts, Winograd}.isdisjoint(kinds_in(step))


def _is_left_out(step: Transform) -> bool:
    return _lowers_precision(step) or (all_ours(step) and _regroups_for_a_target(step))


def _portable(steps: list[Step], first: Graph, setting: Setting) -> list[Step]:
    """ONNX has none of our encodings. So the steps that bring them in are left out, and the later ones taken anew."""
    place = next((place for place, step in enumerate(steps) if _is_left_out(step.transform)), len(steps))
    later = [step.transform for step in steps[place:] if not _is_left_out(step.transform)]
    taken, skipped = replay(later, steps[place - 1].graph if place else first, setting)
    if needed := [each for each in skipped if not all_ours(each.transform)]:
        name, reason = type(needed[0].transform).__name__, needed[0].reason
        raise ModelError(
            f"ONNX cannot hold lowered precision or regrouped sums, and without them {name} does not apply: {reason}"
        )
    return steps[:place] + taken


def _notes(version: Version, fused: int, exported: "Exported") -> Iterator[str]:
    graph = version.graph
    if any(each.transform and _lowers_precision(each.transform) for each in version.path):
        yield "ONNX holds none of the narrow encodings: products are written at full precision"
    if fused:
        yield f"ONNX holds no fused kernels: {fused:,} written as the operators that they replaced"
    if schedules := sum(bool(node.kernel.schedule or node.kernel.mapping) for node in graph.nodes.values()):
        yield f"ONNX holds no schedules: {schedules:,} left out"
    if layouts := sum(value.layout != ROW_MAJOR for value in graph.values.values()):
        yield f"ONNX holds no layouts: {counted(layouts, 'value')} written row-major"
    if graph.requirements:
        yield f"ONNX holds no conditions on sizes: {len(graph.requirements):,} left out"
    if spelled := ", ".join(f"{label} ({count})" for label, count in sorted(exported.spelled_out.items())):
        yield f"written as index arithmetic, for want of an ONNX operator, so they may run slowly: {spelled}"


def _add_weights(exported: "Exported", side_file: BinaryIO | None = None, location: str = "") -> None:
    from onnx import TensorProto, numpy_helper

    for name, constant in exported.weights.items():
        tensor = numpy_helper.from_array(constant.array(), name)
        if side_file and (data := tensor.raw_data):
            side_file.write(bytes(-side_file.tell() % _PAGE))  # so that a runtime can map it
            entries = {"location": location, "offset": side_file.tell(), "length": side_file.write(data)}
            tensor = TensorProto(name=name, data_type=tensor.data_type, dims=tensor.dims, data_location="EXTERNAL")
            for key, value in entries.items():
                tensor.external_data.add(key=key, value=str(value))
        exported.model.graph.initializer.add().CopyFrom(tensor)


def export(version: Version, name: str, setting: Setting, path: PathLike, external_data: bool = False) -> Export:
    from workbench.frontends.onnx.export import export_model, unfused  # onnx takes a while to import

    target, (first, *later) = as_path(path), version.path
    steps = [Step(each.graph, each.transform, each.title) for each in later if each.transform]
    exact = _portable(steps, first.graph, setting)
    source = unfused(first.graph, ((step.graph, all_ours(step.transform)) for step in exact))
    exported = export_model(source, first.graph, name)
    weight_bytes = sum(evaluate(constant.type.nbytes, {}) for constant in exported.weights.values())
    data_path = None
    with replacing(target) as file:
        if external_data or weight_bytes + exported.model.ByteSize() > _LARGEST_PROTOBUF:
            # The weights take their place last but one, once nothing but the two renames can fail.
            with replacing(data_path := target.with_name(f"{target.name}.data")) as side_file:
                _add_weights(exported, side_file, data_path.name)
                file.write(exported.model.SerializeToString())
                file.flush()
        else:
            _add_weights(exported)
            file.write(exported.model.SerializeToString())
    fused = sum(piece.parts is not None for piece in source.pieces.values())
    nodes, opset = len(exported.model.graph.node), exported.model.opset_import[0].version
    return Export(target, data_path, nodes, opset, weight_bytes, tuple(_notes(version, fused, exported)))
