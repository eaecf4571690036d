"""Poolings, resizings and gathers that the optimizer breaks by merging what comes before them."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant, is_stored, uniform_constant
from opcheck.core.graph.geometry import Slide, constant_pads, resize_scales, slides
from opcheck.core.graph.ranges import value_range
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank, sizes
from opcheck.core.graph.walk import is_op, only_consumer, operands, optional_input
from opcheck.targets.cpu.limits.attributes import resizes_these_axes
from opcheck.targets.cpu.limits.limit import optimizer_fault
from opcheck.targets.cpu.limits.neighbours import (
    dequantizer,
    is_folded_reshape,
    mover,
    partner,
    source,
)

_LAYOUTS = ((0, 2, 3, 1), (0, 3, 1, 2))
# The optimizer moves a Transpose through these, among others.
_TRANSPARENT = (
    *("Add", "Cast", "Clip", "Div", "Erf", "Identity", "LeakyRelu", "Mul", "Relu", "Sigmoid"),
    *("Sub", "Sum", "Tanh"),
)
_FARTHEST = 8
_UNKNOWN_SIZE = 2**31 - 1  # a range this wide is the type's, and says nothing of the numbers
_COARSER = 8  # below it, what is lost is within the rounding that any fusion of codes may move


def _merged_pads(node: ir.Node, release: int) -> tuple[ir.Node, list[Slide]] | None:
    """The Pad of zeros that is merged into a pooling, and the pooling's axes afterwards."""
    cast = partner(node.inputs[0], "Cast") if release >= 19 else None
    pad, axes = partner((cast or node).inputs[0], "Pad"), slides(node)
    since = 20 if "pads" not in node.attributes else 17 if is_op(node, "MaxPool") else 19
    if not (pad and axes and (25 if (pad.version or 0) >= 21 else since) <= release < 32):
        return None
    pads, fill = constant_pads(pad), optional_input(pad, 2)
    is_zero = uniform_constant(fill) == 0 if fill else not attribute(pad, "value")
    if not (pads and is_zero and attribute(pad, "mode") == "constant"):
        return None
    if any(map(any, pads[:2])) or min(map(min, pads)) < 0 or not any(map(any, pads)):
        return None
    if attribute(node, "auto_pad") != "NOTSET" or any(each.name for each in node.outputs[1:]):
        return None
    counts_none = is_op(node, "AveragePool") and not attribute(node, "count_include_pad")
    if release >= 21 and counts_none and any(each.before or each.after for each in axes):
        return None
    return pad, [
        replace(s, size=s.size and s.size - a - b, before=s.before + a, after=s.after + b)
        for s, (a, b) in zip(axes, pads[2:], strict=True)
    ]


@optimizer_fault("AveragePool MaxPool", "Pad_Fusion", "1.17 to 1.31")
def merged_pad(node: ir.Node, release: int) -> str | None:
    """A Pad of zeros is merged into the pooling after it, whose own padding is not zeros."""
    if not (found := _merged_pads(node, release)):
        return None
    pad, merged = found
    if any(max(each.before, each.after) >= each.kernel for each in merged):
        return "its Pad is merged into it, which makes a pad as large as the kernel, and fails"
    if [each.count for each in merged] != [each.count for each in slides(node) or ()] or any(
        each.size is None and each.starts_late for each in merged
    ):
        return "its Pad is merged into it, after which ceil_mode drops the last window"
    if is_op(node, "MaxPool"):
        is_wrong = value_range(operands(pad)[0])[0] < 0
        return "its Pad is merged into it, so the zeros are lost" if is_wrong else None
    if attribute(node, "count_include_pad"):
        return None
    overhangs = any(each.ceil and (each.overreach or 1) > each.after for each in merged)
    is_uneven = (node.version or 0) >= 19 and any(each.before != each.after for each in merged)
    is_wrong = release < 21 or (overhangs and release < 29) or (is_uneven and release < 25)
    return "its Pad is merged into it, and the averages get another divisor" if is_wrong else None


def _turned_before(value: ir.Value) -> Sequence[int] | None:
    for _ in range(_FARTHEST):
        if transpose := source(value, "Transpose"):
            return tuple(attribute(transpose, "perm", ()))
        node = source(value, *_TRANSPARENT)
        if not (computed := [v for v in operands(node) if not is_constant(v)] if node else []):
            return None
        value = computed[0]
    return None


def _is_folded_first(value: ir.Value) -> bool:
    """From 1.17, a Transpose is moved through a Resize only after all constants are folded."""
    for _ in range(_FARTHEST):
        node = source(value, "Transpose", *_TRANSPARENT)
        if len(computed := [v for v in operands(node) if not is_constant(v)] if node else []) != 1:
            break
        value = computed[0]
    return is_folded_reshape(value)


def _is_turned_after(node: ir.Node) -> bool:
    front = [node]
    for _ in range(_FARTHEST):
        readers = [reader for each in front for reader in each.successors()]
        if any(is_op(reader, "Transpose") for reader in readers):
            return True
        front = [reader for reader in readers if is_op(reader, *_TRANSPARENT)]
    return False


_TRANSPOSERS = "TransposeOptimizer TransposeOptimizer_CPUExecutionProvider"
_CLEANERS = "DoubleQDQPairsRemover QDQFinalCleanupTransformer QDQSelectorActionTransformer"


@optimizer_fault("Resize", _TRANSPOSERS, "all; for cubic enlarging of images, up to 1.21")
def transposed_resize(node: ir.Node, release: int) -> str | None:
    """The Transposes around a Resize are removed, which leaves it axes that it cannot resize."""
    x = operands(node)[0]
    if attribute(node, "mode") == "nearest" or rank(x) != 4 or is_constant(x):
        return None
    perm, found = _turned_before(x), resize_scales(node)
    if not (perm and found and perm in _LAYOUTS and _is_turned_after(node)):
        return None
    if release > 16 and (x.dtype == ir.DataType.FLOAT16 or _is_folded_first(x)):
        return None
    # A size that is not known is taken to change where an image has its height and width.
    scales = [scale or (2 if axis > 1 else 1) for axis, scale in enumerate(found)]
    moved = [scales[perm.index(axis)] for axis in range(4)]
    if resizes_these_axes(node, scales, release) and not resizes_these_axes(node, moved, release):
        return "the optimizer removes the Transposes around it, and it fails in the other layout"
    return None


@optimizer_fault("Pad", _TRANSPOSERS, "up to 1.23")
def transposed_reflection(node: ir.Node, release: int) -> str | None:
    """A Transpose is moved past a reflecting Pad, whose kernel then pads the last axis wrongly."""
    perm, pads = _turned_before(operands(node)[0]), constant_pads(node)
    if release > 23 or attribute(node, "mode") == "constant" or not (perm and pads):
        return None
    moved = [pads[perm.index(axis)] for axis in range(len(pads))] if len(perm) == len(pads) else []
    is_wrong = attribute(node, "mode") == "reflect" and moved and not any(moved[-1])
    if is_wrong and any(pads[-1]) and _is_turned_after(node):
        return "the optimizer removes the Transposes around it, and it reflects wrongly"
    return None


@optimizer_fault("Resize", "QDQSelectorActionTransformer", "up to 1.26")
def quantized_cubic_resize(node: ir.Node, release: int) -> str | None:
    """The Q/DQ nodes around a cubic Resize are dropped, though it fails on integers."""
    if release > 26 or attribute(node, "mode") != "cubic" or attribute(node, "antialias"):
        return None
    before, after = dequantizer(node.inputs[0]), node.successors()
    if before is None or is_stored(node.inputs[0]) or node.outputs[0].dtype != ir.DataType.FLOAT:
        return None
    scale = uniform_constant(before.inputs[1])
    if any(is_op(q, "QuantizeLinear") and uniform_constant(q.inputs[1]) == scale for q in after):
        return "the optimizer runs it on the integer codes, where mode=cubic fails"
    return None


@optimizer_fault("Concat", "QDQSelectorActionTransformer", "all", loads=False)
def quantized_concat_in_float16(node: ir.Node, release: int) -> str | None:
    """A Concat between Q/DQ nodes of float16 is fused into an operator that takes only float32."""
    reader = only_consumer(node.outputs[0])
    if node.outputs[0].dtype != ir.DataType.FLOAT16 or not is_op(reader, "QuantizeLinear"):
        return None
    if all(map(dequantizer, node.inputs)):
        return "it is fused into QLinearConcat, which takes no float16 scale"
    return None


@optimizer_fault(
    "MaxPool QuantizeLinear Reshape Squeeze Transpose Unsqueeze", _CLEANERS, "1.16", loads=False
)
def requantized_float16(node: ir.Node, release: int) -> str | None:
    """The optimizer compares the scales of nearby Q/DQ nodes, and fails on float16 ones."""
    x = operands(node)[0]
    if release > 16 or x.dtype != ir.DataType.FLOAT16:
        return None
    before = dequantizer(x)
    codes = before.inputs[0] if before else None
    if is_op(node, "QuantizeLinear"):  # which is copied backwards
        codes = node.outputs[0] if before or mover(x) else None
    if codes is not None and codes.dtype == ir.DataType.UINT8:
        return "the optimizer reads a float16 scale beside it as float32, and fails"
    return None


@optimizer_fault("AveragePool", "NchwcTransformer", "1.25 to 1.28")
def blocked_average(node: ir.Node, release: int) -> str | None:
    """In the optimizer's blocked layout, a last window of `ceil_mode` gets another divisor."""
    shape, axes = sizes(operands(node)[0]) or (), slides(node) or ()
    is_blocked = len(shape) == 4 and shape[1] and shape[1] % 8 == 0 and (node.version or 0) >= 19
    if not (25 <= release < 29 and is_blocked and attribute(node, "count_include_pad")):
        return None
    overhangs = any(each.ceil and (each.overreach or 1) > each.after for each in axes)
    if overhangs and operands(node)[0].dtype == ir.DataType.FLOAT:
        return "with ceil_mode=1 and count_include_pad=1, its last windows are wrong"
    return None


@optimizer_fault("Gather", "GatherToSliceFusion", "all")
def gathered_range(node: ir.Node, release: int) -> str | None:
    """A Gather of a Range becomes a Slice, which misreads a negative start or loses the Range."""
    counted = source(node.inputs[1], "Range")
    if counted is None or len(counted.successors()) > 1:
        return None
    if counted.outputs[0].is_graph_output():
        return "it becomes a Slice, and its Range is lost as an output" if release < 31 else None
    start, end = map(uniform_constant, counted.inputs[:2])
    if (start or 0) < 0 and (end is None or end >= 0):
        return "it becomes a Slice, which takes other elements"
    return None


@optimizer_fault("Cast", "FuseFp16InitializerToFp32NodeTransformer", "1.23 to 1.25")
def dropped_truncation(node: ir.Node, release: int) -> str | None:
    """Of Casts from float16 to an integer, to a float and to bool, the first two are dropped."""
    back = source(node.inputs[0], "Cast") if 23 <= release < 26 else None
    whole = back and source(back.inputs[0], "Cast")
    if not (back and whole and node.outputs[0].dtype == ir.DataType.BOOL):
        return None
    first, second, third = (operands(each)[0].dtype for each in (whole, back, node))
    if first == ir.DataType.FLOAT16 and second and second.is_integer() and third:
        return "the optimizer drops the rounding before it" if third.is_floating_point() else None
    return None


@optimizer_fault("Cast", "", "before a Cast to bool, up to 1.25; else 1.16", miscomputes=True)
def dropped_narrowing(node: ir.Node, release: int) -> str | None:
    """A narrowing Cast before another Cast is dropped, even with the optimizer off."""
    is_to_bool = node.outputs[0].dtype == ir.DataType.BOOL
    first = partner(node.inputs[0], "Cast") if release < (26 if is_to_bool else 17) else None
    if not (first and (narrow := first.outputs[0].dtype) and narrow.is_integer()):
        return None
    x = operands(first)[0]
    if x.dtype and x.dtype.is_floating_point():
        made = source(x, "Cast")
        is_whole = made and (before := operands(made)[0].dtype) and not before.is_floating_point()
        is_wrong = is_to_bool and not is_whole
        return "the rounding before it is dropped, so a fraction is true" if is_wrong else None
    low, high = value_range(x)
    wraps = (low < int(narrow.min) or high > int(narrow.max)) and max(-low, high) < _UNKNOWN_SIZE
    wraps = wraps and (not is_to_bool or max(-low, high) >= 2**narrow.bitwidth)
    return "the Cast before it is dropped, so its numbers do not wrap around" if wraps else None


@optimizer_fault("Mul", "DivMulFusion", "all")
def reciprocal_of_integers(node: ir.Node, release: int) -> str | None:
    """(1 / x) * y becomes y / x for integers too, where 1 / x is mostly zero."""
    dtype = node.outputs[0].dtype
    quotients = (partner(value, "Div") for value in node.inputs if dtype and dtype.is_integer())
    if any(each and uniform_constant(each.inputs[0]) == 1 for each in quotients):
        return "the optimizer multiplies before it divides, which rounds otherwise"
    return None


@optimizer_fault("QuantizeLinear", "DoubleQDQPairsRemover", "all")
def coarse_then_fine_codes(node: ir.Node, release: int) -> str | None:
    """Two Q/DQ pairs in a row become one, which leaves out a far coarser first rounding."""
    read = partner(node.inputs[0], "DequantizeLinear")
    if not (read and partner(read.inputs[0], "QuantizeLinear") and len(node.inputs) > 2):
        return None
    if read.inputs[0] is None or read.inputs[0].dtype != node.outputs[0].dtype:
        return None
    coarse, fine = uniform_constant(read.inputs[1]), uniform_constant(node.inputs[1])
    is_merged = node.inputs[1] and node.inputs[1].dtype == ir.DataType.FLOAT
    is_merged = is_merged and any(is_op(each, "DequantizeLinear") for each in node.successors())
    if is_merged and coarse and fine and coarse > _COARSER * fine:
        return "the optimizer merges it with the pair before it, whose coarser rounding is lost"
    return None
