"""What a layer asks of the DLA or of the GPU. `clock.py` turns that into time.

A convolution's channels are rounded up to 16 in FP16 and 32 in INT8, and a depthwise layer pays
for that many inputs. A ReLU, Clip, scale or sum is free after a layer that nothing else reads.
"""

import math
from typing import NamedTuple

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant, is_stored
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import operands
from opcheck.core.graph.work import CONVOLUTIONS, PRODUCTS, VIEWS, macs

_TABLES = frozenset(("Sigmoid", "Tanh", "LRN", "Div", "Sin", "Cos", "Atan"))
_CLAMPS = frozenset(("Relu", "Clip", "LeakyRelu", "PRelu", "BatchNormalization"))
_ARITHMETIC = frozenset(("Add", "Sub", "Sum", "Mul"))
_POOLS = frozenset(("AveragePool", "MaxPool"))
# What the DLA's point processor can take straight from the stage before it.
_STREAMS = frozenset((*PRODUCTS, *_CLAMPS, *_ARITHMETIC))
# What TensorRT merges into the kernel before it on the GPU.
_POINTWISE = frozenset(
    (*_CLAMPS, *_ARITHMETIC, "Abs", "Div", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish")
) | {"Max", "Min", "Mish", "Neg", "Pow", "Sigmoid", "Softplus", "Sqrt", "Tanh"}
_FREE_ON_GPU = frozenset((*VIEWS, "Identity", "Shape", "Split"))


class Load(NamedTuple):
    """A fixed cost, plus the longer of computing and moving. The names are those of the rates."""

    fixed: str = ""
    unit: str = ""
    steps: float = 0.0
    memory: str = ""
    bytes: float = 0.0


def dla_load(node: ir.Node, int8: bool) -> Load:
    op, inputs = node.op_type, operands(node)
    if not inputs or _fuses_on_dla(node, inputs):
        return Load()
    precision, atom = ("int8", 32) if int8 else ("fp16", 16)
    result = _shape(node.outputs[0])
    values = sum(_padded_count(_shape(value), atom) for value in node.outputs)
    read = sum(
        math.prod(_shape(v)) if is_stored(v) else _padded_count(_shape(v), atom) for v in inputs
    )
    unit, steps = f"dla_value_{precision}", values
    if op in PRODUCTS:
        unit, steps = f"dla_mac_{precision}", _padded_macs(node, inputs, atom)
    elif op in _TABLES:
        unit = f"dla_table_{precision}"
    elif op == "Softmax":
        unit, steps = "dla_softmax", _padded_count(result, 16)
    elif op == "Transpose" or (op in VIEWS and result[:2] != _shape(inputs[0])[:2]):
        unit = "dla_shuffle"
        steps = (_padded_count(result, 16) + _padded_count(_shape(inputs[0]), 16)) // 2
    elif op in _POOLS:
        steps = max(values * max(attribute(node, "kernel_shape") or (1,)), read)
    elif op in ("Slice", "Split"):
        read = values
    return Load("dla_layer", unit, steps, "dla_byte", (read + values) * (1 if int8 else 2))


def gpu_load(node: ir.Node, int8: bool) -> Load:
    op, inputs = node.op_type, operands(node)
    if not inputs or op in _FREE_ON_GPU or _fuses_on_gpu(node, inputs):
        return Load()
    written = sum(math.prod(_shape(value)) for value in node.outputs)
    picks = op in ("Gather", "GatherND", "GatherElements", "Slice")
    read = written if picks else sum(math.prod(_shape(value)) for value in inputs)
    narrow = int8 and (op in CONVOLUTIONS or op in _POINTWISE or op in _POOLS)
    steps = _padded_macs(node, inputs, 8) if op in PRODUCTS else 0
    unit = "gpu_mac_int8" if narrow else "gpu_mac_fp16"
    return Load("gpu_layer", unit, steps, "gpu_byte", (read + written) * (1 if narrow else 2))


def copy_load(value: ir.Value, int8: bool) -> Load:
    """The GPU reformats a tensor to or from the DLA's layout, which pads the channels."""
    return Load("copy", "", 0, "copy_byte", _bytes_on_dla(value, int8))


def conversion_load(value: ir.Value) -> Load:
    moved = _bytes_on_dla(value, True) + _bytes_on_dla(value, False)
    return Load("dla_layer", "dla_value_fp16", _padded_count(_shape(value), 16), "dla_byte", moved)


def _bytes_on_dla(value: ir.Value, int8: bool) -> int:
    shape = _shape(value)
    return _padded_count(shape, 32) if int8 else 2 * _padded_count(shape, 16)


def _shape(value: ir.Value) -> list[int]:
    dims = () if value.shape is None else value.shape.dims
    return [size if isinstance(size, int) else 1 for size in dims]


def _round_up(count: int, atom: int) -> int:
    return -(-count // atom) * atom


def _padded_count(shape: list[int], atom: int) -> int:
    if len(shape) != 4:
        return math.prod(shape)
    return shape[0] * _round_up(shape[1], atom) * shape[2] * shape[3]


def _padded_macs(node: ir.Node, inputs: list[ir.Value], atom: int) -> int:
    """The array takes whole atoms of channels, so a depthwise layer pays for an atom each."""
    weight = _shape(inputs[1]) if len(inputs) > 1 else []
    if node.op_type not in ("Conv", "ConvTranspose") or len(weight) < 3:
        return macs(node) or 0
    image = _shape(node.outputs[0] if node.op_type == "Conv" else inputs[0])
    places = math.prod(image[:1] + image[2:]) * math.prod(weight[2:])
    return places * _round_up(weight[0], atom) * _round_up(weight[1], atom)


def _fuses_on_dla(node: ir.Node, inputs: list[ir.Value]) -> bool:
    """A clamp, a scale or a sum is applied as the layer before it writes its result."""
    if node.op_type not in _CLAMPS and node.op_type not in _ARITHMETIC:
        return False
    computed = [value for value in inputs if not is_constant(value)]
    before = _STREAMS if len(computed) == 1 else PRODUCTS
    return any(_made_by(value, before) and _has_one_reader(value) for value in computed)


def _fuses_on_gpu(node: ir.Node, inputs: list[ir.Value]) -> bool:
    if node.op_type not in _POINTWISE:
        return False
    joins_product = node.op_type in _CLAMPS or node.op_type in ("Add", "Sum")
    return any(
        (_made_by(value, _POINTWISE) or (joins_product and _made_by(value, PRODUCTS)))
        and _has_one_reader(value)
        for value in inputs
    )


def _made_by(value: ir.Value, ops: frozenset[str]) -> bool:
    writer = value.producer()
    while writer is not None and writer.op_type in ("DequantizeLinear", "QuantizeLinear"):
        writer = operands(writer)[0].producer()  # they are scales of that layer
    return writer is not None and writer.op_type in ops and not is_constant(value)


def _has_one_reader(value: ir.Value) -> bool:
    """Drafts that compete for a node's place all read its inputs, and do not count."""
    drafted = value.graph is None
    readers = {node for node, _ in value.uses() if drafted or node.graph is not None}
    return len(readers) <= 1 and not value.is_graph_output()
