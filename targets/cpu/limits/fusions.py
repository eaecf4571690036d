"""Neighbours in double that the optimizer fuses into an operator with a float kernel only."""

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant, uniform_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank
from opcheck.core.graph.walk import operands, produced_by
from opcheck.targets.cpu.limits.limit import limit

_EFFECT = "which has no kernel for double, so it loads only with the optimizer off"


def _double_producers(node: ir.Node, op_type: str) -> list[ir.Node]:
    """The producers of one kind that still stand before a node once constants are folded."""
    inputs = [v for v in operands(node) if v.dtype == ir.DataType.DOUBLE and not is_constant(v)]
    found = (produced_by(value, op_type) for value in inputs if not value.is_graph_output())
    return [producer for producer in found if producer is not None]


@limit("MatMul", "up to 1.25", loads=False)
def fused_transpose(node: ir.Node, release: int) -> str | None:
    """A Transpose of doubles is fused with the MatMul after it, into a float-only operator."""
    for transpose in _double_producers(node, "Transpose") if release < 26 else ():
        count = rank(transpose.outputs[0]) or 0
        last, batch = count - 1, list(range(1, count - 1))
        swapped = [*range(count - 2), last, last - 1]
        perm = list(attribute(transpose, "perm") or range(count)[::-1])
        if count > 1 and perm in (swapped, [*batch, 0, last], [*batch, last, 0]):
            return f"it is fused with its Transpose into FusedMatMul, {_EFFECT}"
    return None


@limit("Relu Sigmoid Tanh", "up to 1.17", loads=False)
def fused_activation(node: ir.Node, release: int) -> str | None:
    """A Gemm of doubles is fused with the activation after it, into a float-only operator."""
    if release < 18 and _double_producers(node, "Gemm"):
        return f"it is fused with its Gemm into FusedGemm, {_EFFECT}"
    return None


@limit("Mul", "up to 1.30", loads=False)
def fused_gate(node: ir.Node, release: int) -> str | None:
    """x * Sigmoid(x) in double is fused into a float-only operator."""
    for sigmoid in _double_producers(node, "Sigmoid") if release < 31 else ():
        gated = operands(sigmoid)
        scaling = produced_by(gated[0], "Mul")
        if scaling and any(uniform_constant(v) is not None for v in operands(scaling)):
            gated += operands(scaling)
        if any(value in gated for value in operands(node)):
            return f"it is fused with its Sigmoid into QuickGelu, {_EFFECT}"
    return None
