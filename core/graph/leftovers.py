"""Operators that exporters leave in a model although ONNX does not define them."""

import re
from typing import Any, NamedTuple

import onnx_ir as ir

from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import all_nodes, is_op, is_used, produced_by


class Leftover(NamedTuple):
    """One with a standard equivalent."""

    parameters: str  # in the order of the function that was exported
    opset: int = 1  # from which the equivalent can be written
    shaped_as: str | None = "Identity"  # the standard operator that gives its result's shape


ATEN = {
    "adaptive_avg_pool2d": Leftover("x output_size", shaped_as=None),
    "cumsum": Leftover("x dim dtype", 11),
    "einsum": Leftover("equation x y", 12, "Einsum"),
    "embedding": Leftover("x indices", shaped_as="Gather"),
    "flip": Leftover("x dims", 10),
    "gelu": Leftover("x approximate", 9),
    "grid_sampler": Leftover(
        "x grid interpolation_mode padding_mode align_corners", 16, "GridSample"
    ),
    "group_norm": Leftover("x num_groups weight bias eps"),
    "hardswish": Leftover("x", 14),
    "layer_norm": Leftover("x normalized_shape weight bias eps", 17),
    "roll": Leftover("x shifts dims"),
    "scaled_dot_product_attention": Leftover(
        "x key value attn_mask dropout_p is_causal scale enable_gqa", 14, None
    ),
    "silu": Leftover("x"),
    "tril": Leftover("x diagonal", 14),
    "triu": Leftover("x diagonal", 14),
}
OPENMMLAB = {
    "grid_sampler": ATEN["grid_sampler"],
    "Mark": Leftover("x"),
    "MMCVDeformConv2d": Leftover("x offset weight", 19, None),
    "MMCVModulatedDeformConv2d": Leftover("x offset mask weight bias", 19, None),
    "MMCVRoiAlign": Leftover("x rois", 16, None),
    "TRTInstanceNormalization": Leftover("x weight bias"),
}
TENSORFLOW = {
    "Erfc": Leftover("x", 9),
    "Relu6": Leftover("x"),
    "Rint": Leftover("x", 11),
    "Rsqrt": Leftover("x"),
    "Square": Leftover("x"),
    "SquaredDifference": Leftover("x y", shaped_as="Sub"),
    "StopGradient": Leftover("x"),
}
OPENMMLAB_DOMAINS = ("mmcv", "mmdeploy")
ATEN_DOMAINS = ("aten", "org.pytorch.aten")

_EXPORT_PLAINLY = (
    "export again with operator_export_type=ONNX, not an ATen or fallthrough mode, at a higher "
    "opset_version or with dynamo=True"
)
# By a pattern on `domain.Op`.
_WAYS_OUT = {
    r"\.ATen|((org\.pytorch\.)?(aten|prim)|pkg\.torch[\w.]*)\.(?!PythonOp).*": _EXPORT_PLAINLY,
    r".*\.PythonOp": "give the torch.autograd.Function a `symbolic` method, and export again",
    r"torchvision\..*": "import torchvision.ops before the export, or register a symbolic for it",
    r"mmdeploy\..*": "load mmdeploy's library of custom operators for this runtime, "
    "libmmdeploy_onnxruntime_ops or libmmdeploy_tensorrt_ops",
    r"mmcv\..*": "load mmcv's library of custom operators, or export with mmdeploy",
    r"ai\.onnx\.contrib\..*|com\.microsoft\.extensions\..*": "on ONNX Runtime, pass "
    "onnxruntime_extensions.get_library_path() to register_custom_ops_library",
    r"(?i:trt|tensorrt).*\..*|.*\.\w*(_TRT|Plugin)": "it is a TensorRT plugin; export without it, "
    "or cut it off with --outputs",
    r"com\.amd\.quark\..*": "load AMD Quark's library of custom operators",
    r"(onnx\.brevitas|qonnx\.custom_op\.\w+)\..*": "export from Brevitas with export_onnx_qcdq",
}


def function_name(node: ir.Node) -> str | None:
    """PyTorch's name for what an ATen node calls."""
    if node.op_type == "ATen" and node.domain in ("", *ATEN_DOMAINS):
        return str(attribute(node, "operator", "")).removeprefix("aten::")
    return node.op_type if node.domain in ATEN_DOMAINS else None


def leftover(node: ir.Node) -> Leftover | None:
    if node.domain in OPENMMLAB_DOMAINS:
        return OPENMMLAB.get(node.op_type)
    if not node.domain and node.op_type in TENSORFLOW:
        return TENSORFLOW[node.op_type]
    return ATEN.get(function_name(node) or "")


def arguments(node: ir.Node, known: Leftover) -> dict[str, Any]:
    """Each parameter: an attribute's value, or else the next input, or else None."""
    inputs = iter(node.inputs)
    return {
        name: attribute(node, name) if name in node.attributes else next(inputs, None)
        for name in known.parameters.split()
    }


def read_aten_arguments(model: ir.Model) -> None:
    """The exporter passes a string as a malformed Constant, and a list of tensors as a sequence."""
    if model.opset_imports.keys().isdisjoint(ATEN_DOMAINS):
        return
    for node in [node for node in all_nodes(model.graph) if function_name(node)]:
        known, feeders = leftover(node), node.predecessors()
        for feeder in filter(_holds_string, feeders):
            text = feeder.attributes["value"].as_string()
            feeder.attributes["value"] = ir.AttrTensor(
                "value", ir.StringTensor([text.encode()], shape=ir.Shape(()))
            )
        if known is None:
            continue
        names = [name for name in known.parameters.split() if name not in node.attributes]
        inputs: list[ir.Value | None] = []
        for name, value in zip(names, node.inputs, strict=False):
            if items := produced_by(value, "SequenceConstruct"):
                inputs += items.inputs
            elif (string := _string_in(value)) is not None:
                node.attributes[name] = ir.AttrString(name, string)
            elif value is not None or function_name(node) != "einsum":
                inputs.append(value)
        if inputs != list(node.inputs[: len(names)]):
            node.resize_inputs(len(inputs))
            for index, value in enumerate(inputs):
                node.replace_input_with(index, value)
            for feeder in feeders:
                if feeder.graph and not any(map(is_used, feeder.outputs)):
                    feeder.graph.remove(feeder, safe=True)


def _holds_string(node: ir.Node) -> bool:
    given = node.attributes.get("value")
    return is_op(node, "Constant") and given is not None and given.type is ir.AttributeType.STRING


def _string_in(value: ir.Value | None) -> str | None:
    maker = produced_by(value, "Constant")
    tensor = attribute(maker, "value") if maker else None
    is_text = isinstance(tensor, ir.StringTensor) and tensor.size == 1
    return tensor.string_data()[0].decode() if tensor is not None and is_text else None


def opset_for_equivalent(node: ir.Node) -> int | None:
    """The opset that a leftover's standard equivalent needs, if the model's own is lower."""
    known, own = leftover(node), node.graph.opset_imports.get("", 0) if node.graph else 0
    return known.opset if known and known.opset > own else None


def leftover_advice(node: ir.Node) -> str | None:
    """What to do about an operator that no runtime has by itself, besides patching it."""
    name = f"{node.domain}.{node.op_type}"
    return next((way for pattern, way in _WAYS_OUT.items() if re.fullmatch(pattern, name)), None)
