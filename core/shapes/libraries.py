"""Ask a library for the types and shapes of one node's outputs, and correct its known errors.

ONNX's own inference comes first. onnx-shape-inference knows ONNX Runtime's contrib operators,
and still answers for a node whose types or attributes ONNX refuses.
"""

from collections.abc import Sequence

import onnx
import onnx.shape_inference
import onnx_ir as ir

from opcheck.core.graph.dims import Dims, Size, is_static, named, plain, shape_of
from opcheck.core.graph.geometry import slides
from opcheck.core.graph.leftovers import Leftover, function_name, leftover
from opcheck.core.graph.schemas import attribute, find_schema, restore_map_type, schema_of
from opcheck.core.graph.walk import is_op
from opcheck.core.limits import MAX_RANK

Found = list[tuple[ir.TypeProtocol | None, Dims | None]]

# ONNX Runtime's operators whose first output is that of another operator.
_SAME_AS = {
    ("", "SimplifiedLayerNormalization"): "Identity",
    ("", "LayerNormalization"): "Identity",
    ("com.microsoft", "FusedConv"): "Conv",
    ("com.microsoft", "FusedGemm"): "Gemm",
    ("com.microsoft", "GridSample"): "GridSample",
    ("com.microsoft", "Inverse"): "Identity",
    ("com.microsoft", "Trilu"): "Identity",
    ("com.microsoft", "BiasSoftmax"): "Identity",
    ("com.microsoft", "QuantizeLinear"): "QuantizeLinear",
    ("com.microsoft", "DequantizeLinear"): "DequantizeLinear",
}
_OPSET_OF_STAND_INS = 21


class Misfit(str):
    """A complaint about shapes or arguments, of a node whose signature is in order."""


def ask_onnx(
    node: ir.Node, shapes: Sequence[Dims | None], data: Sequence[ir.TensorProtocol | None]
) -> Found | str | None:
    """The outputs, ONNX's complaint, or None if it does not know the operator or its inputs."""
    schema = schema_of(node)
    if is_op(node, "GreaterOrEqual", "LessOrEqual") and schema and schema.since_version < 16:
        schema = find_schema("", node.op_type, 16)  # the first with inference
    if schema is None or not schema.has_type_and_shape_inference_function:
        return None
    if any(value is not None and value.type is None for value in node.inputs):
        return None
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.output.extend(f"y{i}" if output.name else "" for i, output in enumerate(node.outputs))
    opsets = [onnx.helper.make_opsetid(node.domain, node.version or 1)]
    types, tensors = {}, {}
    try:
        for given in node.attributes.values():
            ir.serde.serialize_attribute_into(proto.attribute.add(), given)
        for i, (value, dims, tensor) in enumerate(zip(node.inputs, shapes, data, strict=True)):
            proto.input.append("" if value is None else f"x{i}")
            if value is not None and value.type is not None:
                types[f"x{i}"] = type_proto(value.type, dims)
            if tensor is not None:
                tensors[f"x{i}"] = onnx.TensorProto(
                    data_type=tensor.dtype, dims=tensor.shape.numpy(), raw_data=tensor.tobytes()
                )
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, tensors, None, opsets)
        return [_read(found.get(name)) for name in proto.output]
    except onnx.shape_inference.InferenceError as error:
        return Misfit(error)
    except Exception as error:  # the binding raises ValidationError and builtins
        return None if isinstance(error.__cause__, NotImplementedError) else str(error)


def type_proto(type_: ir.TypeProtocol, dims: Dims | None) -> onnx.TypeProto:
    if isinstance(type_, ir.TensorType):
        return onnx.helper.make_tensor_type_proto(type_.dtype, dims)
    proto = ir.serde.serialize_type(type_)
    if dims is not None:
        ir.serde.serialize_shape_into(proto, shape_of(dims))
    restore_map_type(proto)
    return proto


def _read(proto: onnx.TypeProto | None) -> tuple[ir.TypeProtocol | None, Dims | None]:
    if proto is None:
        return None, None
    type_ = ir.serde.deserialize_type_proto_for_type(proto)
    shape = ir.serde.deserialize_type_proto_for_shape(proto)
    known = type_ is not None and type_.dtype != ir.DataType.UNDEFINED
    return type_ if known else None, _possible(shape)


def _possible(shape: ir.Shape | None) -> Dims | None:
    if shape is None or len(shape) > MAX_RANK:
        return None
    return tuple(None if isinstance(size, int) and size < 0 else size for size in plain(shape))


def ask_second_library(
    node: ir.Node, shapes: Sequence[Dims | None], data: Sequence[ir.TensorProtocol | None]
) -> Found | None:
    """The outputs, or None if this library does not know them either."""
    if known := leftover(node):
        return _of_leftover(node, known, shapes)
    from onnx_shape_inference import ShapeInferenceContext, registry

    domain, op_type, opset = node.domain, node.op_type, node.version or 1
    if (domain, op_type) in _SAME_AS and schema_of(node) is None:
        domain, op_type, opset = "", _SAME_AS[domain, op_type], _OPSET_OF_STAND_INS
    registry.collect()
    rule = registry.get(domain, op_type, opset)
    if rule is None:
        return None
    # It reads symbols as algebra, so it gets plain ones, on a copy of the node.
    symbols: dict[Size, Size] = {}
    inputs: list[ir.Value | None] = []
    for value, dims, tensor in zip(node.inputs, shapes, data, strict=True):
        shape = None if dims is None else ir.Shape(_renamed(s, symbols) for s in named(dims))
        inputs.append(value and ir.Value(type=value.type, shape=shape, const_value=tensor))
    copy = ir.Node(domain, op_type, inputs, node.attributes.values(), num_outputs=len(node.outputs))
    try:
        rule(ShapeInferenceContext({domain: opset}), copy)
    except Exception:  # it fails on an invalid node in many ways
        return None
    back = {new: old for old, new in symbols.items() if any(old in dims for dims in shapes if dims)}
    return [
        (output.type, dims and tuple(s if isinstance(s, int) else back.get(s) for s in dims))
        for output, dims in ((output, _possible(output.shape)) for output in copy.outputs)
    ]


def _of_leftover(node: ir.Node, known: Leftover, shapes: Sequence[Dims | None]) -> Found | None:
    if not node.inputs or (first := node.inputs[0]) is None or first.dtype is None:
        return None
    counts = function_name(node) == "cumsum" and not first.dtype.is_floating_point()
    dims = shapes[0] and (shapes[0] if known.shaped_as else (None,) * len(shapes[0]))
    if known.shaped_as not in (None, "Identity"):
        stand_ins = [value and ir.Value(type=value.type) for value in node.inputs[:2]]
        attributes = [a for a in node.attributes.values() if a.name == "equation"]
        same = ir.Node("", known.shaped_as, stand_ins, attributes, version=_OPSET_OF_STAND_INS)
        same.outputs[0].name = "y"
        found = ask_onnx(same, shapes[:2], [None] * len(stand_ins))
        dims = found[0][1] if isinstance(found, list) else None
    type_ = ir.TensorType(ir.DataType.INT64) if counts else first.type
    return [(type_, dims), *[(None, None)] * (len(node.outputs) - 1)]


def _renamed(size: Size, symbols: dict[Size, Size]) -> Size:
    return size if isinstance(size, int) else symbols.setdefault(size, f"size{len(symbols)}")


def types_by_schema(node: ir.Node) -> Found:
    """The types that an operator's definition fixes, or ties to those of its inputs."""
    schema = schema_of(node)
    found: Found = [(None, None)] * len(node.outputs)
    if schema is None:
        return found
    pairs = zip(schema.inputs, node.inputs, strict=False)
    tied = {f.type_str: v.type for f, v in pairs if v is not None and v.type and f.is_homogeneous}
    for index, formal in enumerate(schema.outputs[: len(found)]):
        only = next(iter(formal.types)) if len(formal.types) == 1 else ""
        dtype = ir.DataType.__members__.get(only.removeprefix("tensor(").rstrip(")").upper())
        found[index] = ir.TensorType(dtype) if dtype else tied.get(formal.type_str), None
    return found


def as_runtimes_read(node: ir.Node, inputs: list[Dims | None]) -> list[Dims | None]:
    """PyTorch exports an STFT's real signal without its last axis, and runtimes take that."""
    if is_op(node, "STFT") and inputs and inputs[0] is not None and len(inputs[0]) == 2:
        return [(*inputs[0], 1), *inputs[1:]]
    return inputs


def corrected_shape(
    node: ir.Node, inputs: Sequence[Dims | None], output: int, inferred: Dims | None
) -> Dims | None:
    if inferred is None:
        return None
    given = [dims for value, dims in zip(node.inputs, inputs, strict=True) if value is not None]
    if not all(map(is_static, given)):
        # Some operators' inference reads a free size as 0, and adds or multiplies it.
        if not any(dims and 0 in dims for dims in given):
            inferred = tuple(None if size == 0 else size for size in inferred)
        if is_op(node, "Attention") and output and len(inferred) == 4:
            inferred = _attention(inputs, output, inferred)
    return _pool(node, inferred)


def _attention(inputs: Sequence[Dims | None], output: int, inferred: Dims) -> Dims:
    """The total length is the keys' and the past's together."""
    lengths = [dims[-2] if dims and len(dims) > 1 else None for dims in (inputs[1], *inputs[4:5])]
    if is_static(tuple(lengths)):
        return inferred
    axis = 3 if output == 3 else 2
    return (*inferred[:axis], None, *inferred[axis + 1 :])


def _pool(node: ir.Node, inferred: Dims) -> Dims:
    """With `ceil_mode`, runtimes drop a last window that would start in the padding.

    ONNX's inference does so only from opset 22.
    """
    if not is_op(node, "AveragePool", "LpPool", "MaxPool") or not attribute(node, "ceil_mode"):
        return inferred
    sizes = list(inferred)
    for slide in slides(node) or ():
        if slide.starts_late and slide.count is not None:
            sizes[slide.axis] = slide.count
    return tuple(sizes)
