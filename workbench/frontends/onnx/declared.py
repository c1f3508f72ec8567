"""Between ONNX's declared types and ours."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np
import onnx
from onnx import helper

from workbench.errors import ModelError
from workbench.frontends.onnx.structure import domain_of
from workbench.ir import DType, Int, Symbol, TensorType
from workbench.ir.regions import DYNAMIC

# Some exporters call every unknown extent by one of these, without meaning that they are equal.
_NAMELESS = ("", "?", "None", "-1")
# A whole number does for a float.
_WHOLE_FORMS = {"FLOAT": "INT", "FLOATS": "INTS"}


def dtype_of(element_type: int) -> DType:
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(element_type))
    except KeyError:
        raise ModelError(f"there is no element type number {element_type}") from None


def our_type(declared: onnx.TypeProto | None, open_extent: Callable[[int, str], Int]) -> TensorType:
    """Dynamic unless it is a tensor of numbers with a rank. `open_extent(position, name)` gives each open extent."""
    if declared is None or not declared.HasField("tensor_type"):
        return DYNAMIC
    tensor = declared.tensor_type
    if not tensor.HasField("shape") or tensor.elem_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
        return DYNAMIC
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else open_extent(position, dim.dim_param)
        for position, dim in enumerate(tensor.shape.dim)
    )
    return TensorType(dtype_of(tensor.elem_type), shape)


def input_type(info: onnx.ValueInfoProto) -> TensorType:
    return our_type(info.type, lambda place, name: Symbol(f"{info.name}_dim{place}" if name in _NAMELESS else name))


def onnx_type(found: TensorType) -> onnx.TypeProto:
    """An extent that is no number is named by its formula."""
    if found == DYNAMIC:
        return onnx.TypeProto()
    shape = [extent if isinstance(extent, int) else str(extent) for extent in found.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(found.dtype), shape)


@cache
def _schema(name: str, opset: int, domain: str) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(name, opset, domain)
    except onnx.defs.SchemaError:
        return None


def schema_of(node: onnx.NodeProto, opsets: Mapping[str, int]) -> onnx.defs.OpSchema | None:
    return _schema(node.op_type, opsets.get(domain_of(node), 0), domain_of(node))


@cache
def _form(schema: onnx.defs.OpSchema) -> tuple[dict[str, str], list[tuple[int, str]]]:
    """The kind of each attribute, and its required inputs."""
    single = onnx.defs.OpSchema.FormalParameterOption.Single
    required = [(place, each.name) for place, each in enumerate(schema.inputs) if each.option == single]
    return {name: each.type.name for name, each in schema.attributes.items()}, required  # type: ignore[attr-defined]


def check_node(node: onnx.NodeProto, opsets: Mapping[str, int]) -> None:
    """Refuse what a lowering might pass over in silence."""
    if (schema := schema_of(node, opsets)) is None:
        return
    attributes, required = _form(schema)
    for attribute in node.attribute:
        if attribute.name not in attributes:
            raise ModelError(f"in opset {opsets[domain_of(node)]} it has no attribute {attribute.name!r}")
        wanted, found = attributes[attribute.name], onnx.AttributeProto.AttributeType.Name(attribute.type)
        if found not in (wanted, _WHOLE_FORMS.get(wanted)):
            raise ModelError(f"its attribute {attribute.name!r} must be of the kind {wanted}, not {found}")
    for place, name in required:
        if not any(node.input[place : place + 1]):
            raise ModelError(f"its input {name} is missing")


@cache
def accepts(schema: onnx.defs.OpSchema, position: int, dtype: DType) -> bool:
    """Whether the input at this position may be a tensor of `dtype`."""
    name = onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()
    return any(f"tensor({name})" in formal.types for formal in schema.inputs[position:][:1] or schema.inputs[-1:])


def check_element_types(node: onnx.NodeProto, opsets: Mapping[str, int], dtypes: Sequence[DType | None]) -> None:
    """Refuse a type that has no meaning for the operator. One that only a later opset admits has, so it passes."""
    newest = {domain_of(node): onnx.defs.onnx_opset_version()}
    schemas = [schema for versions in (opsets, newest) if (schema := schema_of(node, versions))]
    for position, (name, dtype) in enumerate(zip(node.input, dtypes, strict=True)):
        if schemas and dtype is not None and not any(accepts(schema, position, dtype) for schema in schemas):
            raise ModelError(f"its input {name!r} cannot hold {'string' if dtype.kind == 'O' else dtype} values")


def inferred_types(
    node: onnx.NodeProto, opsets: Mapping[str, int], types: dict[str, onnx.TypeProto]
) -> dict[str, onnx.TypeProto]:
    """What ONNX can tell of a node's outputs from the types of what it reads. The driver checks it on each run."""
    schema = schema_of(node, opsets)
    if schema is None or not all(each.WhichOneof("value") for each in types.values()):
        return {}
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    try:
        return onnx.shape_inference.infer_node_outputs(schema, node, types, opset_imports=imports)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return {}
