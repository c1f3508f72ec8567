"""The layer that an ONNX node belongs to, as each exporter records it."""

import re

import onnx

from workbench.ir import Origin


def origin_of(node: onnx.NodeProto) -> Origin:
    return Origin(node.name or (node.output[0] if node.output else node.op_type), node.op_type, _scope(node))


def _scope(node: onnx.NodeProto) -> tuple[str, ...]:
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            # A Python list of ever longer module paths, then the name of the call. "layer.0" stays one part.
            paths = re.findall(r"'([^']*)'", entry.value)[:-1]
            return tuple(re.split(r"\.(?!\d+(?:\.|$))", paths[-1])) if paths and paths[-1] else ()
    return tuple(part for part in node.name.split("/")[:-1] if part)


def node_name(origin: Origin) -> str:
    """The model's own name for a node if that shows its layer, or else the layer and the operator."""
    if origin.scope and "/" not in origin.name:
        return "/".join([*origin.scope, origin.op])
    return origin.name.strip("/") or origin.op
