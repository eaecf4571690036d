"""TensorRT's shape tensors: those whose values decide the sizes of others."""

from collections.abc import Iterator

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant
from opcheck.core.graph.walk import all_nodes, is_op, operands, optional_input

_SIZING_INPUTS = {
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("Expand", "OneHot", "Reshape", "Split", "Squeeze", "Tile"), (1,)),
    **dict.fromkeys(("TopK", "Unsqueeze", "Upsample"), (1,)),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
}
# What these give is fetched while the engine runs, so their own inputs may be anything.
_ON_DEVICE_ONLY = (
    *("ArgMax", "ArgMin", "AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "CumSum"),
    *("GRU", "If", "InstanceNormalization", "LayerNormalization", "LogSoftmax", "Loop", "LSTM"),
    *("MaxPool", "NonMaxSuppression", "NonZero", "Resize", "RNN", "Scan", "Softmax", "TopK"),
)


def sizing_inputs(node: ir.Node) -> list[ir.Value]:
    gathers = is_op(node, "Loop") and len(node.outputs) > len(node.inputs) - 2  # scan outputs
    indices = (0,) if gathers else _SIZING_INPUTS.get(node.op_type, ())
    return [value for index in indices if (value := optional_input(node, index)) is not None]


def sources_of(*values: ir.Value) -> Iterator[ir.Value]:
    """The inputs whose values, and not just whose shapes, these follow from."""
    pending, seen = list(values), set()
    while pending:
        if (value := pending.pop()) in seen or is_constant(value):
            continue
        seen.add(value)
        if (node := value.producer()) is None:
            yield value
        elif not node.domain and not is_op(node, "Shape", "Size", *_ON_DEVICE_ONLY):
            pending += operands(node)


def decides_a_size(node: ir.Node) -> bool:
    """Whether what a node gives is needed to work out the shape of a later tensor."""
    pending, seen = list(node.outputs), {node}
    while pending:
        value = pending.pop()
        for reader in value.consumers():
            if value in sizing_inputs(reader):
                return True
            if reader not in seen and not is_op(reader, "Shape", "Size", *_ON_DEVICE_ONLY):
                seen.add(reader)
                pending += reader.outputs
    return False


def shape_inputs(model: ir.Model) -> set[ir.Value]:
    """The model's own inputs that decide sizes. A profile bounds their values."""
    sizing = (value for node in all_nodes(model.graph) for value in sizing_inputs(node))
    integers = (ir.DataType.INT32, ir.DataType.INT64)
    return {value for value in sources_of(*sizing) if value.dtype in integers} & {
        *model.graph.inputs
    }
