"""ONNX's operator definitions, and its types.

A prepared node's `version` is the opset of its domain.
"""

import functools
from typing import Any

import onnx
import onnx.defs
import onnx_ir as ir

# onnx-ir cannot hold a map type, such as ZipMap's output has, so it is hidden in an opaque one.
_MAP_DOMAIN = "opcheck.map"


@functools.cache
def find_schema(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    """The newest definition of an operator at or below an opset."""
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError, ValueError):
        return None


def schema_of(node: ir.Node) -> onnx.defs.OpSchema | None:
    return find_schema(node.domain, node.op_type, node.version or 1)


@functools.cache
def attribute_defaults(domain: str, op_type: str, opset: int) -> dict[str, Any]:
    """Every attribute that the operator takes, with its default or None."""
    schema = find_schema(domain, op_type, opset)
    defaults: dict[str, Any] = {}
    for name, attribute in (schema.attributes if schema else {}).items():
        default = attribute.default_value
        defaults[name] = ir.serde.deserialize_attribute(default).value if default.type else None
    return defaults


@functools.cache
def input_positions(domain: str, op_type: str, opset: int) -> dict[str, int]:
    """The position of each of the operator's inputs, by its name in lower case."""
    schema = find_schema(domain, op_type, opset)
    return {formal.name.lower(): i for i, formal in enumerate(schema.inputs if schema else ())}


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """An attribute's value: the node's own, else the operator's default, else `default`."""
    own = node.attributes.data.get(name)
    if own is not None:
        return own.value
    standard = attribute_defaults(node.domain, node.op_type, node.version or 1).get(name)
    return default if standard is None else standard


def spell_type(type_: ir.TypeProtocol, nested: bool = False) -> str:
    """A type as kernel tables spell it, `float`, or if `nested` as schemas do, `tensor(float)`."""
    if isinstance(type_, ir.SequenceType):
        return f"seq({spell_type(type_.elem_type, nested=True)})"
    if isinstance(type_, ir.OptionalType):
        return f"optional({spell_type(type_.elem_type, nested=True)})"
    if spelled := spell_map(type_):
        return spelled
    name = (type_.dtype or ir.DataType.UNDEFINED).name.lower()
    if isinstance(type_, ir.SparseTensorType):
        return f"sparse_tensor({name})"
    return f"tensor({name})" if nested else name


def hide_map_type(proto: onnx.TypeProto) -> None:
    spelled = proto.map_type.SerializeToString().hex()
    proto.opaque_type.domain, proto.opaque_type.name = _MAP_DOMAIN, spelled


def restore_map_type(proto: onnx.TypeProto) -> None:
    kind = proto.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        restore_map_type(getattr(proto, kind).elem_type)
    elif kind == "opaque_type" and proto.opaque_type.domain == _MAP_DOMAIN:
        spelled = bytes.fromhex(proto.opaque_type.name)
        proto.map_type.CopyFrom(onnx.TypeProto.Map.FromString(spelled))


def spell_map(type_: ir.TypeProtocol) -> str | None:
    """A map type as ONNX's schemas spell it. None for any other type."""
    if getattr(type_, "domain", None) != _MAP_DOMAIN:
        return None
    proto = ir.serde.serialize_type(type_)
    restore_map_type(proto)
    held = proto.map_type
    codes = held.key_type, held.value_type.tensor_type.elem_type
    key, value = (onnx.TensorProto.DataType.Name(code).lower() for code in codes)
    return f"map({key},tensor({value}))"
