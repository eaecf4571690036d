"""Types and shapes of one node's outputs, from ONNX's own inference."""

from collections.abc import Hashable

import onnx
import onnx.shape_inference
import onnx_ir as ir

from opcheck.core.graph.constants import mark_foldable, small_constant
from opcheck.core.graph.schemas import schema_of
from opcheck.core.graph.values import rank

Inferred = list[tuple[ir.TypeProtocol | None, ir.Shape | None]]

_MAX_REMEMBERED = 50_000
_remembered: dict[Hashable, Inferred | str] = {}
# Other operators' shapes depend on integer inputs only, so their float inputs need no reading.
_SHAPED_BY_FLOATS = frozenset({"OneHot", "Range", "Resize", "Upsample"})


def infer_node(node: ir.Node) -> str | None:
    """Annotate a node's outputs from its inputs. Returns ONNX's complaint, if it has one."""
    complaint = None
    mark_foldable(node)
    tensor = node.outputs[0].const_value if node.op_type == "Constant" else None
    if tensor is not None:
        node.outputs[0].type, node.outputs[0].shape = ir.TensorType(tensor.dtype), _copy(tensor)
    elif isinstance(inferred := _infer_once(node), str):
        complaint = inferred
    else:
        for output, (type_, shape) in zip(node.outputs, inferred, strict=True):
            output.type = type_ or output.type
            output.shape = refine(shape, output.shape)
    return complaint


def _copy(tensor: ir.TensorProtocol) -> ir.Shape:
    return ir.Shape(tensor.shape.numpy())


def refine(inferred: ir.Shape | None, stored: ir.Shape | None) -> ir.Shape | None:
    """What was inferred, with the stored shape filling its gaps. Stored shapes can be stale."""
    if inferred is None or stored is None or len(inferred) != len(stored):
        return stored if inferred is None else inferred
    if inferred.is_static():
        return inferred
    return ir.Shape(
        new if isinstance(new, int) or (new.value and not isinstance(old, int)) else old
        for new, old in zip(inferred.dims, stored.dims, strict=True)
    )


def signature(node: ir.Node) -> Hashable:
    """Equal for two nodes that differ only in their names and their floating-point data."""
    attributes = tuple((name, _hashable(a.value)) for name, a in node.attributes.items())
    inputs = tuple(value and _input_signature(node, value) for value in node.inputs)
    outputs = tuple(bool(output.name) for output in node.outputs)
    return node.domain, node.op_type, node.version, attributes, inputs, outputs


def _hashable(value: object) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, ir.TensorProtocol) and value.size == 1:
        return value.dtype, value.tobytes()
    return value if isinstance(value, Hashable) else repr(value)


def _input_signature(node: ir.Node, value: ir.Value) -> Hashable:
    data = _shaping_data(node, value)
    dims = None if value.shape is None else value.shape.dims
    return repr(value.type), dims, None if data is None else data.tobytes()


def _shaping_data(node: ir.Node, value: ir.Value) -> ir.TensorProtocol | None:
    """An input's data, where it could decide the shape of an output."""
    integer = value.dtype in (ir.DataType.INT64, ir.DataType.INT32)
    if not (integer or node.op_type in _SHAPED_BY_FLOATS) or (rank(value) or 0) > 1:
        return None
    return None if small_constant(value) is None else value.const_value


def _infer_once(node: ir.Node) -> Inferred | str:
    key = signature(node)
    if key not in _remembered:
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        _remembered[key] = _infer(node)
    return _remembered[key]


def _infer(node: ir.Node) -> Inferred | str:
    schema = schema_of(node)
    nothing: Inferred = [(None, None)] * len(node.outputs)
    if schema is None or any(value is not None and value.type is None for value in node.inputs):
        return nothing
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.output.extend(f"y{i}" if output.name else "" for i, output in enumerate(node.outputs))
    for attribute in node.attributes.values():
        ir.serde.serialize_attribute_into(proto.attribute.add(), attribute)
    types, data = {}, {}
    for i, value in enumerate(node.inputs):
        proto.input.append("" if value is None else f"x{i}")
        if value is not None:
            types[f"x{i}"] = _type_proto(value)
            if (tensor := _shaping_data(node, value)) is not None:
                data[f"x{i}"] = onnx.numpy_helper.from_array(tensor.numpy())
    opsets = [onnx.helper.make_opsetid(node.domain, node.version or 1)]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, None, opsets)
    except Exception as error:  # the binding raises ValidationError, InferenceError and builtins
        return str(error)
    return [
        (
            ir.serde.deserialize_type_proto_for_type(found[name]),
            ir.serde.deserialize_type_proto_for_shape(found[name]),
        )
        if name in found
        else (None, None)
        for name in proto.output
    ]


def _type_proto(value: ir.Value) -> onnx.TypeProto:
    proto = onnx.TypeProto()
    assert value.type is not None
    ir.serde.serialize_type_into(proto, value.type)
    if value.shape is not None:
        ir.serde.serialize_shape_into(proto, value.shape)
    return proto
