"""Products that the optimizer breaks by fusing the nodes around them."""

from collections.abc import Iterator

import onnx_ir as ir
from onnx_ir import DataType as T

from opcheck.core.graph.constants import is_constant, is_stored, uniform_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, rank, sizes
from opcheck.core.graph.walk import is_op, only_consumer, operands, optional_input, produced_by
from opcheck.targets.cpu.limits.limit import optimizer_fault
from opcheck.targets.cpu.limits.neighbours import partner, source, stored_operand

# ONNX Runtime computes these in float16 itself. Around any other operator it puts Casts.
_KEEP_FLOAT16 = (
    *("Cast", "Concat", "Expand", "Gather", "Reshape"),
    *("Slice", "Split", "Squeeze", "Unsqueeze"),
)


def _perm(transpose: ir.Node) -> list[int]:
    return list(attribute(transpose, "perm") or range(rank(transpose.outputs[0]) or 0)[::-1])


def _widens_weight(value: ir.Value, release: int) -> bool:
    """Whether float16 weights become float32 as the model loads, and the fusions then run again."""
    return release >= 23 and release != 29 and is_constant(value)


def _swaps_last(perm: list[int]) -> bool:
    return len(perm) > 1 and perm == [*range(len(perm) - 2), len(perm) - 1, len(perm) - 2]


def _moves_the_batch(perm: list[int]) -> bool:
    batch, last = list(range(1, len(perm) - 1)), len(perm) - 1
    return bool(batch) and perm in ([*batch, 0, last], [*batch, last, 0])


@optimizer_fault("MatMul", "MatmulTransposeFusion", "from 1.19; in float16, 1.23 on", loads=False)
def transposed_batch_in_float16(node: ir.Node, release: int) -> str | None:
    """A Transpose of float16 that moves the batch is fused with a MatMul, past a Cast."""
    a, b = operands(node)
    cast = source(a, "Cast")
    transpose = source(operands(cast)[0] if cast else a, "Transpose")
    if not (transpose and transpose.outputs[0].dtype == T.FLOAT16):
        return None
    if not (_moves_the_batch(_perm(transpose)) and rank(b) != rank(a)):
        return None
    feeder = operands(transpose)[0].producer()
    is_widened = _widens_weight(b, release)
    if release >= 19 if cast else is_widened and (not feeder or is_op(feeder, *_KEEP_FLOAT16)):
        return "the optimizer fuses it with its Transpose, and the process crashes"
    return None


@optimizer_fault("MatMul", "MatmulTransposeFusion", "all; in float16, from 1.23")
def transposed_times_vector(node: ir.Node, release: int) -> str | None:
    """A Transpose is fused into a MatMul with a vector, whose kernel then overlooks it."""
    a, b = operands(node)
    perm = _perm(transpose) if (transpose := source(a, "Transpose")) else []
    is_fused = a.dtype == T.FLOAT or (a.dtype == T.FLOAT16 and _widens_weight(b, release))
    if _swaps_last(perm) and rank(b) == 1 and is_fused:
        return "the optimizer fuses it with its Transpose, which is then overlooked"
    return None


@optimizer_fault("MatMul", "MatmulTransposeFusion", "up to 1.30", loads=False)
def transposed_cast_as_output(node: ir.Node, release: int) -> str | None:
    """A Cast between a Transpose and a MatMul is moved, though its result is an output."""
    for value in operands(node) if release < 31 else ():
        cast = produced_by(value, "Cast") if value.is_graph_output() else None
        perm = _perm(turn) if cast and (turn := source(cast.inputs[0], "Transpose")) else []
        if _swaps_last(perm) or _moves_the_batch(perm):
            return "the optimizer fuses it with its Transpose, and loses the output between them"
    return None


@optimizer_fault("Gemm MatMul", "GemmTransposeFusion", "up to 1.29")
def idle_transpose(node: ir.Node, release: int) -> str | None:
    """A Transpose that changes nothing is merged into a Gemm as if it swapped the axes."""
    sources = (source(value, "Transpose") for value in node.inputs[:2])
    if release >= 30 or not any(each and _perm(each) == [0, 1] for each in sources):
        return None
    add = only_consumer(node.outputs[0]) if is_op(node, "MatMul") and release >= 21 else None
    last = add if is_op(add, "Add") and rank(operands(node)[1]) != 1 else node
    # Where float16 is widened, a Cast becomes its only reader.
    is_cast = any(v.dtype == T.FLOAT16 and _widens_weight(v, release) for v in operands(node))
    if last and is_op(last, "Add", "Gemm") and (is_cast or len(last.outputs[0].uses()) <= 1):
        return "the optimizer takes its Transpose, which changes nothing, for a real one"
    return None


def _adds_axes(node: ir.Node | None) -> bool:
    """Whether it scales by one number, whose shape gives the result more axes."""
    if node is None or not (pair := stored_operand(node)):
        return False
    x, factor = pair
    is_factor = is_op(node, "Mul") or factor is node.inputs[1]
    return is_factor and element_count(factor) == 1 and (rank(factor) or 0) > (rank(x) or 0)


@optimizer_fault("Div MatMul Mul", "MatMulScaleFusion", "up to 1.22")
def scale_that_adds_axes(node: ir.Node, release: int) -> str | None:
    """A factor is merged into a MatMul, and the axes that its shape would add are lost."""
    if release > 22 or node.outputs[0].dtype != T.FLOAT:
        return None
    if is_op(node, "MatMul"):
        is_lost = any(_adds_axes(source(value, "Div", "Mul")) for value in node.inputs)
    else:
        is_lost = _adds_axes(node) and any(partner(value, "MatMul") for value in node.inputs)
    return "the optimizer merges a factor into the MatMul, and drops its axes" if is_lost else None


@optimizer_fault("Mul", "DivMulFusion", "all")
def reciprocal_that_adds_axes(node: ir.Node, release: int) -> str | None:
    """(1 / x) * y becomes y / x, and the axes that the shape of the 1 would add are lost."""
    for index, value in enumerate(node.inputs):
        quotient, other = partner(value, "Div"), node.inputs[1 - index]
        if quotient and other and uniform_constant(one := operands(quotient)[0]) == 1:
            ranks = rank(operands(quotient)[1]) or 0, rank(other) or 0
            if element_count(one) == 1 and (rank(one) or 0) > max(ranks):
                return "the optimizer makes one Div of it, and drops the axes of the 1"
    return None


@optimizer_fault("BatchNormalization", "MatMul_BatchNormalization_Fusion", "1.17 to 1.20", False)
def normalized_stack(node: ir.Node, release: int) -> str | None:
    """A MatMul and a BatchNormalization become a Gemm, though that takes only matrices."""
    x = operands(node)[0]
    while view := partner(x, "Reshape"):  # the fusion looks past these
        x = operands(view)[0]
    product = partner(x, "MatMul")
    if product and 17 <= release < 21 and is_constant(product.inputs[1]):
        is_stack = (rank(product.outputs[0]) or 0) > 2 and rank(operands(product)[1]) == 2
        return "the optimizer makes a Gemm of it and its MatMul, and fails" if is_stack else None
    return None


_INTEGER_FUSIONS = "MatMulIntegerToFloatFusion DynamicQuantizeMatMulFusion"


@optimizer_fault("Add", _INTEGER_FUSIONS, "all")
def bias_after_row_scales(node: ir.Node, release: int) -> str | None:
    """A MatMulInteger is fused with its scales and bias, and a scale for each row comes last."""
    pair = stored_operand(node)
    scaled = pair and partner(pair[0], "Mul")
    if not (pair and scaled and (element_count(pair[1]) or 0) == (sizes(pair[1]) or [1])[-1] != 1):
        return None
    cast = next(filter(None, (partner(value, "Cast") for value in scaled.inputs)), None)
    scales = next(filter(None, (partner(value, "Mul") for value in scaled.inputs)), None)
    if not (cast and scales and partner(cast.inputs[0], "MatMulInteger")):
        return None
    shapes = [sizes(value) or () for value in operands(scales)]
    if any(set(shape[:-1]) - {1} for shape in shapes):
        return "the optimizer fuses it into the MatMulInteger, ahead of the scales of its rows"
    return None


def _stored_codes(value: ir.Value) -> ir.Node | None:
    node = produced_by(value, "DequantizeLinear")
    return node if node and is_stored(value) else None


def _matrices(node: ir.Node) -> Iterator[ir.Node]:
    """The DequantizeLinear of a product's weights, which a Transpose after it does not hide."""
    weights = operands(node)[1]
    turned = produced_by(weights, "Transpose")
    if (found := _stored_codes(operands(turned)[0] if turned else weights)) and rank(weights) == 2:
        yield found


@optimizer_fault("Gemm MatMul", "QDQSelectorActionTransformer", "from 1.25", loads=False)
def quantized_weights_of_a_branch(node: ir.Node, release: int) -> str | None:
    """A product in a branch or a loop is fused with a DequantizeLinear of outer constants."""
    weights = next(_matrices(node), None) if release >= 25 else None
    if weights is None or attribute(node, "transB", 0):
        return None
    is_outer = any(value.graph is not weights.graph for value in operands(weights)[:2])
    by_rows = (element_count(operands(weights)[1]) or 1) > 1 and attribute(weights, "axis") == 0
    is_by_rows = (
        by_rows and not attribute(weights, "block_size", 0) and node in weights.successors()
    )
    if is_outer and not (is_by_rows or produced_by(node.inputs[0], "DequantizeLinear")):
        return "the optimizer looks for its weights' scale in the branch alone, and fails"
    return None


@optimizer_fault("MatMul", "QDQSelectorActionTransformer", "1.29", loads=False)
def quantized_product_in_float16(node: ir.Node, release: int) -> str | None:
    """A MatMul of dequantized float16 is fused into an operator that has no float16 kernel."""
    if release != 29 or node.outputs[0].dtype != T.FLOAT16 or not any(_matrices(node)):
        return None
    is_rounded_again = any(is_op(reader, "QuantizeLinear") for reader in node.successors())
    if produced_by(node.inputs[0], "DequantizeLinear") and not is_rounded_again:
        return "it is fused into MatMulIntegerToFloat, which has no kernel for float16"
    return None


@optimizer_fault(
    "DequantizeLinear",
    "TransposeOptimizer TransposeOptimizer_CPUExecutionProvider QDQPropagationTransformer",
    "up to 1.29",
    has_own_fix=True,
)
def signed_codes_without_zero_point(node: ir.Node, release: int) -> str | None:
    """Before a Transpose, the optimizer quantizes int8 codes again as if they were uint8."""
    codes = operands(node)[0]
    if release >= 30 or codes.dtype != T.INT8 or optional_input(node, 2):
        return None
    if not any(is_op(reader, "Transpose") for reader in node.successors()):
        return None
    is_per_axis = (element_count(operands(node)[1]) or 1) > 1
    is_float16 = node.outputs[0].dtype == T.FLOAT16
    is_new = release == 18 and (node.version or 0) >= 21
    if release == 27 or (is_per_axis and 17 <= release < 27) or is_float16 or is_new:
        return "it has no zero point, so the optimizer takes its int8 codes for uint8"
    return None
