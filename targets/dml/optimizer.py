"""What ONNX Runtime's basic optimizer does to a graph before any node is placed."""

import math

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant, is_foldable, uniform_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, static_shape
from opcheck.core.graph.walk import is_op, is_used, operands, optional_input, produced_by
from opcheck.targets.dml.release import DmlProvider

_SQRT_2 = (math.sqrt(2), 1.41421)  # some exporters write the second


def is_precomputed(node: ir.Node) -> bool:
    """Constant folding. Of the quantizers, only DequantizeLinear is exempt."""
    if is_op(node, "QuantizeLinear", "Size"):  # unlike Shape, Size needs more than a fixed shape
        return all(map(is_constant, operands(node)))
    return is_foldable(node)


def is_bypassed(node: ir.Node) -> bool:
    """Whether the node does nothing, and is removed."""
    if not is_op(node, "Identity", "Dropout", "Cast") or not node.inputs:
        return False
    source, result = node.inputs[0], node.outputs[0]
    if source is None:
        return False
    if result.is_graph_output():
        # The node before can take over the output's name, if it has no other reader.
        producer = source.producer()
        alone = len(source.uses()) == 1 and not source.is_graph_output()
        in_graph = producer is not None and producer.graph is node.graph
        return node.op_type == "Identity" and in_graph and alone and not is_constant(source)
    if node.op_type == "Cast":
        return source.dtype is not None and source.dtype == result.dtype
    if node.op_type == "Dropout":
        # Even in training mode. The rule does not know Dropout-22.
        computed = [v for v in operands(node) if v.producer() and not is_constant(v)]
        simple = (len(node.inputs) == 1 or computed == [source]) and (node.version or 1) < 22
        return simple and not any(map(is_used, node.outputs[1:]))
    return True


def dead_branch(node: ir.Node, provider: DmlProvider) -> ir.Graph | None:
    """The branch that goes when an If with a constant condition is replaced by the other."""
    condition = uniform_constant(optional_input(node, 0)) if is_op(node, "If") else None
    if condition is None or not provider.is_at_least("1.17"):
        return None
    branch: ir.Graph | None = attribute(node, "else_branch" if condition else "then_branch")
    return branch


def source_of(value: ir.Value) -> ir.Value:
    """The value that stands in this one's place once bypassed nodes are gone."""
    while (node := value.producer()) is not None and is_bypassed(node):
        value = operands(node)[0]
    return value


def gelu_around(erf: ir.Node, provider: DmlProvider) -> list[ir.Node]:
    """The five nodes that become one Gelu of the standard domain. Empty if they stay."""
    if not (is_op(erf, "Erf") and provider.opset_of(erf) >= 20 and provider.is_at_least("1.20")):
        return []
    divide = next((produced_by(source_of(value), "Div") for value in operands(erf)), None)
    if divide is None or not _is_scalar(optional_input(divide, 1), *_SQRT_2):
        return []
    x = source_of(operands(divide)[0])
    add = _only_reader(erf, "Add") if _only_reader(divide, "Erf") is erf else None
    multiply = _only_reader(add, "Mul") if add and _is_scalar(_other(add, erf), 1) else None
    if add is None or multiply is None:
        return []
    factor = _other(multiply, add)
    if factor is x:  # x * (1 + erf) * 0.5
        half = _only_reader(multiply, "Mul")
        matches = half is not None and _is_scalar(_other(half, multiply), 0.5)
    else:  # (x * 0.5) * (1 + erf)
        half = produced_by(factor, "Mul")
        inputs = [source_of(value) for value in operands(half)] if half else []
        matches = x in inputs and any(_is_scalar(value, 0.5) for value in inputs)
        matches = matches and _only_reader(half, "Mul") is multiply
    return [divide, erf, add, multiply, half] if half and matches else []


def becomes_gemm(matmul: ir.Node, provider: DmlProvider) -> bool:
    """Whether a MatMul above rank 2 and its bias become a Gemm between two Reshapes."""
    if not (is_op(matmul, "MatMul") and provider.is_at_least("1.21")):
        return False
    add = _only_reader(matmul, "Add")
    if add is None or len(operands(matmul)) != 2:
        return False
    a, b, bias = map(static_shape, (*operands(matmul), _other(add, matmul)))
    floating = matmul.outputs[0].dtype is not None and matmul.outputs[0].dtype.is_floating_point()
    return bool(floating and a and b and len(a) > 2 and len(b) == 2 and bias == b[1:])


def _only_reader(node: ir.Node | None, op_type: str) -> ir.Node | None:
    """The one node that reads a result. Within a draft, neither is in a graph."""
    while node is not None and not node.outputs[0].is_graph_output():
        readers = [
            use.node for use in node.outputs[0].uses() if use.node.graph or node.graph is None
        ]
        if len(readers) != 1 or readers[0].graph is not node.graph:
            break
        node = readers[0]
        if not is_bypassed(node):
            return node if is_op(node, op_type) else None
    return None


def _other(binary: ir.Node, feeder: ir.Node) -> ir.Value:
    """The operand that does not come from `feeder`."""
    inputs = [source_of(value) for value in operands(binary)]
    return inputs[-1] if inputs[0].producer() is feeder else inputs[0]


def _is_scalar(value: ir.Value | None, *numbers: float) -> bool:
    if value is None or element_count(value) != 1 or (held := uniform_constant(value)) is None:
        return False
    tolerance = 1e-3 if value.dtype == ir.DataType.FLOAT16 else 1e-5
    return any(math.isclose(held, number, rel_tol=tolerance) for number in numbers)
