"""Attributes that ONNX forbids, and whose meaning is plain all the same."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.flaws import Kind, add_flaw
from opcheck.core.graph.names import Names
from opcheck.core.graph.walk import all_nodes, is_op

_WINDOWS = ("AveragePool", "Conv", "ConvInteger", "LpPool", "MaxPool", "QLinearConv")
_INTERPOLATIONS = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}
# PyTorch's and TensorFlow's words for ONNX's modes.
_MODES = {
    "Pad": {"replicate": "edge", "zeros": "constant", "CONSTANT": "constant", "REFLECT": "reflect"},
    "Resize": _INTERPOLATIONS,
}
_FIRST_OPSET_WITH_BOUNDS_AS_INPUTS = 10
_TO_THE_END = 2**63 - 1


def read_misspelled(model: ir.Model) -> None:
    """Rewrite them in place, and record the flaw."""
    modes, crops, names = [], [], None
    for node in list(all_nodes(model.graph)):
        if is_op(node, *_MODES) and (mode := node.attributes.get("mode")):
            if isinstance(mode.value, str) and (own := _MODES[node.op_type].get(mode.value)):
                modes.append(f"{node.name} has the mode {mode.value}, which ONNX calls {own}")
                node.attributes["mode"] = ir.AttrString("mode", own)
        elif is_op(node, *_WINDOWS) and (pads := _negative_pads(node)):
            crops.append(f"{node.name} has the negative pads {list(pads)}")
            _crop_first(node, pads, model, names := names or Names(model))
    add_flaw(model, Kind.MISSPELLED, modes, "A mode is read as the one that ONNX has for it.")
    add_flaw(model, Kind.MISSPELLED, crops, "A negative pad is read as cropping the input.")


def _negative_pads(node: ir.Node) -> Sequence[int]:
    """Not where indices are given too, which a crop would shift."""
    pads, padding = node.attributes.get("pads"), node.attributes.get("auto_pad")
    if pads is None or pads.type is not ir.AttributeType.INTS or min(pads.value, default=0) >= 0:
        return ()
    is_plain = len(node.outputs) == 1 and node.inputs and node.inputs[0] and not len(pads.value) % 2
    return pads.as_ints() if is_plain and (padding is None or padding.value == "NOTSET") else ()


def _crop_first(node: ir.Node, pads: Sequence[int], model: ir.Model, names: Names) -> None:
    graph, count = node.graph, len(pads) // 2
    assert graph is not None
    bounds = {
        "starts": [max(-pad, 0) for pad in pads[:count]],
        "ends": [pad if pad < 0 else _TO_THE_END for pad in pads[count:]],
        "axes": list(range(2, 2 + count)),
    }

    def add(op_type: str, inputs: Sequence[ir.Value | None], **attributes: object) -> ir.Value:
        new = ir.node(op_type, inputs, attributes, name=names.fresh(f"{node.name}/{op_type}"))  # type: ignore[arg-type]
        new.outputs[0].name = names.fresh(f"{new.name}_output")
        graph.insert_before(node, new)
        return new.outputs[0]

    if model.opset_imports.get("", 0) < _FIRST_OPSET_WITH_BOUNDS_AS_INPUTS:
        cropped = add("Slice", node.inputs[:1], **bounds)
    else:
        lists = (
            add("Constant", [], value=ir.tensor(np.array(n, np.int64))) for n in bounds.values()
        )
        cropped = add("Slice", [node.inputs[0], *lists])
    node.replace_input_with(0, cropped)
    node.attributes["pads"] = ir.AttrInt64s("pads", [max(pad, 0) for pad in pads])
