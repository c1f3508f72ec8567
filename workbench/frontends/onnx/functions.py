"""Operators that are defined by other nodes: a model's own functions, and the bodies in ONNX's schemas."""

from collections.abc import Mapping, Sequence

import onnx

from workbench.frontends.onnx.declared import schema_of
from workbench.frontends.onnx.registry import find_lowering
from workbench.frontends.onnx.structure import Functions, all_nodes, domain_of, function_key


def _version(versions: Sequence[int], opset: int) -> int | None:
    """The newest that is no newer than the opset, or else the oldest: a body may need later operators."""
    return max((each for each in versions if each <= opset), default=min(versions, default=None))


def standard_body(
    node: onnx.NodeProto, opsets: Mapping[str, int], types: Sequence[onnx.TypeProto]
) -> onnx.FunctionProto | None:
    if (schema := schema_of(node, opsets)) is None:
        return None
    opset = opsets[domain_of(node)]
    if version := _version(schema.function_opset_versions, opset):  # type: ignore[attr-defined]
        data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    elif version := _version(schema.context_dependent_function_opset_versions, opset):  # type: ignore[attr-defined]
        data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, node.SerializeToString(), [each.SerializeToString() for each in types]
        )
    else:
        return None
    function = onnx.FunctionProto.FromString(data)
    function.attribute_proto.extend(
        each.default_value for each in schema.attributes.values() if each.default_value.name
    )
    return function if data else None


def is_defined(node: onnx.NodeProto, opsets: Mapping[str, int], functions: Functions) -> bool:
    if function_key(node) in functions or find_lowering(domain_of(node), node.op_type, opsets.get(domain_of(node), 0)):
        return True
    schema = schema_of(node, opsets)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def called(function: onnx.FunctionProto, call: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The function's nodes with the call's attributes filled in, and without the inputs that it omits."""
    given = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
    omitted = set(function.input).difference(own for own, name in zip(function.input, call.input, strict=False) if name)
    body = onnx.GraphProto(node=function.node)
    for node in list(all_nodes(body.node)):
        node.input[:] = ["" if name in omitted else name for name in node.input]
        for attribute in [each for each in node.attribute if each.ref_attr_name]:
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
    return list(body.node)
