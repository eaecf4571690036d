"""Functions whose plain formula loses a small number in a sum with 1."""

import math
from collections.abc import Callable

import onnx_ir as ir

from opcheck.core.fixes.helpers.examples import at_opset
from opcheck.core.fixes.helpers.tensors import widened
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import operands
from opcheck.core.rewrite.draft import Draft, element_type, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


def _in_full_precision(
    node: ir.Node, draft: Draft, compute: Callable[[Draft, ir.Value], ir.Value]
) -> Outputs:
    # A runtime may keep extra digits between 16-bit nodes, and these forms count on each rounding.
    (x,) = operands(node)
    return [draft.cast(compute(draft, widened(draft, x)), element_type(x))]


def _log1p(draft: Draft, x: ir.Value, bounded: bool = False) -> ir.Value:
    one = draft.scalar(1, x)
    total = draft.op("Add", x, one)
    correction = draft.op("Div", x, draft.op("Sub", total, one))
    is_itself = draft.op("Equal", total, one)
    if not bounded:
        is_itself = draft.op("Or", is_itself, draft.op("Equal", x, draft.scalar(math.inf, x)))
    return draft.op("Where", is_itself, x, draft.op("Mul", draft.op("Log", total), correction))


def _expm1(draft: Draft, x: ir.Value) -> ir.Value:
    one = draft.scalar(1, x)
    power = draft.op("Exp", x)
    plain = draft.op("Sub", power, one)
    corrected = draft.op("Mul", plain, draft.op("Div", x, draft.op("Log", power)))
    near = draft.op("Where", draft.op("Equal", power, one), x, corrected)
    return draft.op("Where", draft.op("Less", draft.op("Abs", x), one), near, plain)


def _softplus(draft: Draft, x: ir.Value) -> ir.Value:
    small = draft.op("Exp", draft.op("Neg", draft.op("Abs", x)))
    return draft.op("Add", draft.op("Relu", x), _log1p(draft, small, bounded=True))


@fix(
    "Log1p",
    Exactness.ROUNDING,
    examples=[
        at_opset(29) + "(float[n,8] x) => (float[n,8] y) { y = Log1p(x) }",
        at_opset(29) + "(float16[4,8] x) => (float16[4,8] y) { y = Log1p(x) }",
    ],
)
def log1p_to_log(node: ir.Node, draft: Draft) -> Outputs:
    """Log1p(x) = Log(u) * x / (u - 1) with u = 1 + x, or x where u rounds to 1.

    The quotient undoes the rounding of u (Goldberg 1991, theorem 4), so the result is accurate
    relative to itself however small it is.
    """
    return _in_full_precision(node, draft, _log1p)


@fix(
    "Expm1",
    Exactness.ROUNDING,
    examples=[
        at_opset(29) + "(float[n,8] x) => (float[n,8] y) { y = Expm1(x) }",
        at_opset(29) + "(double[4,8] x) => (double[4,8] y) { y = Expm1(x) }",
    ],
)
def expm1_to_exp(node: ir.Node, draft: Draft) -> Outputs:
    """Expm1(x) = (u - 1) * x / Log(u) with u = Exp(x) for |x| < 1, and u - 1 elsewhere.

    The quotient undoes the rounding of u, so the result is accurate relative to itself however
    small it is.
    """
    return _in_full_precision(node, draft, _expm1)


@fix(
    "Softplus",
    Exactness.ROUNDING,
    examples=["(double[n,8] x) => (double[n,8] y) { y = Softplus(x) }"],
)
def softplus_to_log(node: ir.Node, draft: Draft) -> Outputs:
    """Softplus(x) = Relu(x) + log(1 + Exp(-|x|)), which neither overflows nor flushes to zero."""
    return _in_full_precision(node, draft, _softplus)


@fix(
    "GeGLU",
    Exactness.ROUNDING,
    examples=[
        at_opset(29) + "(float[n,8] a, float[n,8] b) => (float[n,8] y)"
        '{ y = GeGLU<approximate="tanh">(a, b) }'
    ],
)
def tanh_geglu_to_exp(node: ir.Node, draft: Draft) -> Outputs:
    """GeGLU's gate a / 2 * (1 + Tanh(u)) is a / (1 + Exp(-2u)), which keeps a small gate's digits.

    The product with the second input can make those digits matter.
    """
    require(attribute(node, "approximate") == "tanh", "it uses Erf")
    dtype = element_type(node.outputs[0])
    a, b = (widened(draft, value) for value in operands(node))
    slope = -2 * math.sqrt(2 / math.pi)
    square = draft.op("Mul", draft.op("Mul", a, a), draft.scalar(0.044715 * slope, a))
    power = draft.op("Exp", draft.op("Mul", a, draft.op("Add", square, draft.scalar(slope, a))))
    gate = draft.op("Div", a, draft.op("Add", power, draft.scalar(1, a)))
    return [draft.cast(draft.op("Mul", gate, b), dtype)]
