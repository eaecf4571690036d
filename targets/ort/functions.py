"""What ONNX Runtime puts in the place of an ONNX function that has no kernel."""

from typing import Any

import onnx
import onnx_ir as ir

from opcheck.core.graph.schemas import find_schema
from opcheck.core.graph.walk import all_nodes, bodies, is_op
from opcheck.core.shapes.analyse import analyse


def expansion(node: ir.Node, since: int, opset: int, by_opset: bool) -> list[ir.Node] | None:
    """The typed nodes of the body, in a graph of their own. None if there is no body.

    Without `by_opset`, the body is the one written for the operator's own version, fit or not.
    """
    schema = find_schema(node.domain, node.op_type, since)
    if schema is None or not has_body(schema):
        return None
    if any(value is not None and value.type is None for value in node.inputs):
        return []
    call = _call(node, schema)
    function = _body(node, call, schema, opset if by_opset else since)
    if function is None:
        return None
    if bodies(node):  # SequenceMap: the body that it holds is judged where it stands
        return []
    if len(call.input) > len(function.input):  # of an opset too new, which is a finding already
        return []
    from onnx_ir.passes.common import InlinePass

    call.domain = function.domain = "function"
    wanted = [pair for pair in zip(call.output, function.output, strict=False) if pair[0]]
    call.output[:], function.output[:] = zip(*wanted, strict=True)
    function.ClearField("opset_import")
    imports = [onnx.helper.make_opsetid(node.domain, opset)]
    function.opset_import.extend(imports)
    inputs = [
        onnx.helper.make_value_info(name, _type_proto(value))
        for name, value in zip(call.input, node.inputs, strict=True)
        if value is not None
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in call.output if name]
    graph = onnx.helper.make_graph([call], "expansion", inputs, outputs)
    model = ir.from_proto(
        onnx.helper.make_model(graph, opset_imports=imports, functions=[function])
    )
    InlinePass()(model)
    analyse(model)
    return [inner for inner in all_nodes(model.graph) if not is_op(inner, "Constant")]


def has_body(schema: Any) -> bool:
    """Whether an OpSchema defines a function. Its type stubs lack these attributes."""
    return bool(schema.has_function or schema.has_context_dependent_function)


def _call(node: ir.Node, schema: onnx.defs.OpSchema) -> onnx.NodeProto:
    call = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    call.input.extend("" if value is None else f"x{i}" for i, value in enumerate(node.inputs))
    call.output.extend(f"y{i}" if value.name else "" for i, value in enumerate(node.outputs))
    for attribute in node.attributes.values():
        ir.serde.serialize_attribute_into(call.attribute.add(), attribute)
    for name, formal in schema.attributes.items():
        if name not in node.attributes and formal.default_value.type:
            call.attribute.append(formal.default_value)
    return call


def _body(
    node: ir.Node, call: onnx.NodeProto, schema: Any, opset: int
) -> onnx.FunctionProto | None:
    dependent = schema.has_context_dependent_function
    versions = (
        schema.context_dependent_function_opset_versions
        if dependent
        else schema.function_opset_versions
    )
    version = max((v for v in versions if v <= opset), default=None)
    if version is None:
        return None
    if not dependent:
        data = schema.get_function_with_opset_version(version)
    else:
        types = [_type_proto(value).SerializeToString() for value in node.inputs]
        try:
            data = schema.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), types
            )
        except Exception:  # a builder refuses what it cannot expand, each in its own way
            return None
    function = onnx.FunctionProto.FromString(data)
    # The runtime drops a fixed body once any operator in it has a newer definition.
    if not dependent and any(_changed(n.op_type, version, opset) for n in function.node):
        return None
    return function if function.node else None


def _changed(op_type: str, old: int, new: int) -> bool:
    schema = find_schema("", op_type, new)
    return schema is not None and schema.since_version > old


def _type_proto(value: ir.Value | None) -> onnx.TypeProto:
    proto = onnx.TypeProto()
    if value is not None and value.type is not None:
        ir.serde.serialize_type_into(proto, value.type)
        if value.shape is not None:
            ir.serde.serialize_shape_into(proto, value.shape)
    return proto
