"""Nodes that run alone, and that the optimizer breaks when it rewrites their neighbourhood."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant, uniform_constant
from opcheck.core.graph.norms import mixed_layer_norm
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank, static_shape
from opcheck.core.graph.walk import is_op, operands, optional_input, produced_by
from opcheck.targets.cpu.limits.limit import limit, optimizer_fault

_EFFECT = "which has no kernel for double and does not load"


def _double_producers(node: ir.Node, op_type: str) -> list[ir.Node]:
    """The producers of one kind that still stand before a node once constants are folded."""
    inputs = [v for v in operands(node) if v.dtype == ir.DataType.DOUBLE and not is_constant(v)]
    found = (produced_by(value, op_type) for value in inputs if not value.is_graph_output())
    return [producer for producer in found if producer is not None]


@optimizer_fault("MatMul", "MatmulTransposeFusion", "up to 1.25", loads=False)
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


@optimizer_fault("Relu Sigmoid Tanh", "GemmActivationFusion", "up to 1.17", loads=False)
def fused_activation(node: ir.Node, release: int) -> str | None:
    """A Gemm of doubles is fused with the activation after it, into a float-only operator."""
    if release < 18 and _double_producers(node, "Gemm"):
        return f"it is fused with its Gemm into FusedGemm, {_EFFECT}"
    return None


@optimizer_fault("Mul", "QuickGeluFusion", "up to 1.30", loads=False)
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


@limit("Pow", "up to 1.17; from 1.20, at opset 17 and up", loads=False)
def fused_mixed_norm(node: ir.Node, release: int) -> str | None:
    """A written-out layer norm is fused with its Casts, so its input and scale differ in type."""
    types, wide = mixed_layer_norm(node), ir.DataType.FLOAT
    lacks_kernel = types == (ir.DataType.FLOAT16, wide) and node.outputs[0].dtype == wide
    is_invalid = release >= 20 and node.graph and node.graph.opset_imports.get("", 0) >= 17
    if types and (is_invalid or (release < 18 and lacks_kernel)):
        return (
            "it is fused with the Casts around it into a LayerNormalization of two types, "
            "so it loads only with the optimizer off"
        )
    return None


@limit("Expand")
def expand_to_empty(node: ir.Node, release: int) -> str | None:
    """The optimizer removes an Expand whose only change is to make an axis of size 1 empty."""
    before, after = static_shape(operands(node)[0]), static_shape(node.outputs[0])
    if not before or not after or len(before) != len(after) or node.outputs[0].is_graph_output():
        return None
    changes = {new for old, new in zip(before, after, strict=True) if old != new}
    if changes == {0} and not is_constant(node.inputs[0]):
        return "it only empties an axis, and the optimizer drops it as if it changed nothing"
    return None


@optimizer_fault("Slice", "EliminateSlice", "all", has_own_fix=True)
def steps_without_axes(node: ir.Node, release: int) -> str | None:
    """A Slice from start to end is removed whatever its steps, if it names no axes."""
    steps = optional_input(node, 4)
    if not steps or node.inputs[3] or is_constant(node.inputs[0]) or uniform_constant(steps) == 1:
        return None
    starts, ends = map(uniform_constant, node.inputs[1:3])
    if starts == 0 and (ends or 0) >= 2**63 - 1 and not node.outputs[0].is_graph_output():
        return "it has steps and no axes, and the optimizer drops it as if it changed nothing"
    return None


# The optimizer moves a Transpose through most other operators.
_OPAQUE = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Shape")
_FARTHEST = 16


def _meets_transpose(start: ir.Node, step: Callable[[ir.Node], Iterable[ir.Node]]) -> bool:
    front = {start}
    for _ in range(_FARTHEST):
        reached = {neighbour for node in front for neighbour in step(node)}
        if any(is_op(node, "Transpose") and "perm" in node.attributes for node in reached):
            return True
        front = {node for node in reached if not is_op(node, *_OPAQUE)}
    return False


@limit("Pad", loads=False)
def transposed_pad_axes(node: ir.Node, release: int) -> str | None:
    """The optimizer moves a Transpose through a Pad and overlooks its `axes`."""
    steps = ir.Node.predecessors, ir.Node.successors
    if optional_input(node, 3) and all(_meets_transpose(node, step) for step in steps):
        return "axes is overlooked when the optimizer joins the Transposes around it"
    return None
