"""How a model is quantized, in a sentence."""

from collections import Counter

import onnx_ir as ir

from opcheck.core.graph.constants import is_foldable, is_stored
from opcheck.core.graph.spelling import dtype_text
from opcheck.core.graph.values import element_count
from opcheck.core.graph.walk import all_nodes, operands
from opcheck.core.graph.work import PRODUCTS

_DYNAMIC = ("ConvInteger", "MatMulInteger", "MatMulIntegerToFloat", "QAttention")
_QUANTIZED_ELSEWHERE = ("DynamicQuantizeLSTM", "QAttention", "MatMulBnb4")


def quantization_text(model: ir.Model) -> str | None:
    """How a prepared model's convolutions and matrix products are quantized. None if none is."""
    layers = [
        node
        for node in all_nodes(model.graph)
        if (node.op_type in PRODUCTS or node.op_type in _QUANTIZED_ELSEWHERE)
        and not is_foldable(node)
    ]
    schemes = Counter(filter(None, map(_scheme, layers)))
    said = [f"{count:,} of {len(layers):,} layers {how}" for how, count in schemes.most_common()]
    return "; ".join(said) or None


def _scheme(node: ir.Node) -> str | None:
    op, read = node.op_type, operands(node)
    if op == "MatMulNBits":
        bits, block = (node.attributes.get_int(name, 4) for name in ("bits", "block_size"))
        return f"have {bits}-bit weights in blocks of {block}"
    if op == "MatMulBnb4":
        return "have 4-bit weights"
    if op in _DYNAMIC or op.startswith("DynamicQuantize"):
        return "compute in integers, with ranges found in each run (dynamic)"
    if op.startswith("QLinear") or op == "QGemm":
        return f"are QLinear operators in {_type(read[0])}" if read else None
    makers = (value.producer() for value in read[:2])
    unpacked = [operands(m) for m in makers if m and m.op_type == "DequantizeLinear"]
    parts = []
    for codes, *scale in (each for each in unpacked if each):
        if not is_stored(codes):
            parts.append(f"{_type(codes)} activations")
        elif scale and (element_count(scale[0]) or 1) > 1:
            is_blocked = len(scale[0].shape or ()) > 1
            parts.append(f"{_type(codes)} weights {'in blocks' if is_blocked else 'per channel'}")
        else:
            parts.append(f"{_type(codes)} weights")
    return f"have Q/DQ nodes, with {' and '.join(dict.fromkeys(parts))}" if parts else None


def _type(value: ir.Value) -> str:
    return dtype_text(value.dtype) if value.dtype else "integer"
