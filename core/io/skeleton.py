"""Serialize a model without its weights, and without changing it."""

from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from opcheck.core.graph.dims import BOUND
from opcheck.core.graph.schemas import restore_map_type
from opcheck.core.graph.walk import bodies
from opcheck.core.io.weights import is_weight
from opcheck.core.shapes.declared import DECLARED, input_symbols, shape_to_save

_QUANTIZATION_NOTES = "quant_parameter_tensor_names"  # where onnx-ir keeps them


@dataclass
class Skeleton:
    """A model whose weights are empty tensors, each listed beside the data that belongs in it."""

    proto: onnx.ModelProto
    weights: list[tuple[onnx.TensorProto, ir.TensorProtocol]] = field(default_factory=list)


def skeleton(model: ir.Model) -> Skeleton:
    """Only declared shapes are written: a runtime would take an inferred one as a promise."""
    shell = ir.Model(
        ir.Graph([], [], nodes=[], opset_imports=dict(model.opset_imports)),
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        producer_version=model.producer_version,
        domain=model.domain,
        model_version=model.model_version,
        doc_string=model.doc_string,
        functions=list(model.functions.values()),
        device_configurations=model.device_configurations,
    )
    result = Skeleton(ir.serde.serialize_model(shell))
    for key, text in model.metadata_props.items():
        result.proto.metadata_props.add(key=key, value=text)
    _SkeletonWriter(model, result).graph(result.proto.graph, model.graph)
    return result


class _SkeletonWriter:
    def __init__(self, model: ir.Model, result: Skeleton) -> None:
        self._weights = result.weights
        self._ir_version = model.ir_version
        self._bound = bool(model.graph.meta.get(BOUND))
        self._symbols = input_symbols(model.graph)

    def graph(self, proto: onnx.GraphProto, graph: ir.Graph) -> None:
        proto.name = graph.name or "graph"
        _copy_notes(proto, graph)
        inputs, outputs = set(graph.inputs), set(graph.outputs)
        for value in graph.inputs:
            self._value(proto.input.add(), value)
        for name, value in graph.initializers.items():
            assert value.const_value is not None
            if self._ir_version < 4 and value not in inputs:
                # Before IR version 4 an initializer had to be an input too.
                constant = proto.node.add(op_type="Constant", output=[name])
                target = constant.attribute.add(name="value", type=onnx.AttributeProto.TENSOR).t
            else:
                target = proto.initializer.add()
            self._tensor(target, value.const_value, name)
        for node in graph:
            self._node(proto.node.add(), node)
        for value in graph.outputs:
            self._value(proto.output.add(), value)
        computed = [value for node in graph for value in node.outputs if value.name]
        for value in computed:
            if DECLARED in value.meta and value not in outputs:
                self._value(proto.value_info.add(), value)
        for value in dict.fromkeys((*graph.inputs, *graph.initializers.values(), *computed)):
            if notes := value.meta.get(_QUANTIZATION_NOTES):
                entries = proto.quantization_annotation.add(tensor_name=value.name)
                for key, name in sorted(notes.items()):
                    entries.quant_parameter_tensor_names.add(key=key, value=name)

    def _value(self, proto: onnx.ValueInfoProto, value: ir.Value) -> None:
        proto.name = value.name or ""
        _copy_notes(proto, value)
        if value.type is not None:
            ir.serde.serialize_type_into(proto.type, value.type)
            if (shape := shape_to_save(value, self._bound, self._symbols)) is not None:
                ir.serde.serialize_shape_into(proto.type, shape)
            restore_map_type(proto.type)

    def _node(self, proto: onnx.NodeProto, node: ir.Node) -> None:
        attributes = node.attributes.values()
        if not bodies(node) and all(a.type is not ir.AttributeType.TENSOR for a in attributes):
            ir.serde.serialize_node_into(proto, node, model_ir_version=self._ir_version)
            return
        proto.op_type, proto.name = node.op_type, node.name or ""
        if node.domain:
            proto.domain = node.domain
        _copy_notes(proto, node)
        proto.input.extend((value and value.name) or "" for value in node.inputs)
        proto.output.extend(value.name or "" for value in node.outputs)
        for attribute in attributes:
            self._attribute(proto.attribute.add(), attribute)

    def _attribute(self, proto: onnx.AttributeProto, attribute: ir.Attr) -> None:
        proto.name = attribute.name
        if attribute.type is ir.AttributeType.TENSOR:
            proto.type = onnx.AttributeProto.TENSOR
            self._tensor(proto.t, attribute.as_tensor(), "")
        elif attribute.type is ir.AttributeType.GRAPH:
            proto.type = onnx.AttributeProto.GRAPH
            self.graph(proto.g, attribute.as_graph())
        elif attribute.type is ir.AttributeType.GRAPHS:
            proto.type = onnx.AttributeProto.GRAPHS
            for body in attribute.as_graphs():
                self.graph(proto.graphs.add(), body)
        else:
            ir.serde.serialize_attribute_into(proto, attribute)

    def _tensor(self, proto: onnx.TensorProto, tensor: ir.TensorProtocol, name: str) -> None:
        proto.data_type = tensor.dtype
        proto.dims.extend(tensor.shape.numpy())
        if name:
            proto.name = name
        _copy_notes(proto, tensor)
        if is_weight(tensor):
            self._weights.append((proto, tensor))
        elif tensor.dtype == ir.DataType.STRING:
            texts = tensor.numpy().ravel().tolist()
            proto.string_data.extend(t.encode() if isinstance(t, str) else t for t in texts)
        else:
            proto.raw_data = tensor.tobytes()


def _copy_notes(
    proto: onnx.GraphProto | onnx.NodeProto | onnx.ValueInfoProto | onnx.TensorProto,
    source: ir.Graph | ir.Node | ir.Value | ir.TensorProtocol,
) -> None:
    if source.doc_string:
        proto.doc_string = source.doc_string
    for key, text in source.metadata_props.items():
        proto.metadata_props.add(key=key, value=text)
