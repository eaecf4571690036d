"""Smooth functions from Sigmoid and Tanh.

The coefficients are minimax or least-squares fits. Each bound is measured over all float16
inputs with every layer rounded to float16, and with a correctly rounded Sigmoid and Tanh.
"""

import math

import onnx_ir as ir

from opcheck.core.fixes.helpers.examples import at_opset
from opcheck.core.fixes.helpers.layers import Affine, choose_affine, floating, number
from opcheck.core.graph.ranges import value_range
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import operands
from opcheck.core.rewrite.draft import Draft, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix

_EVERYWHERE = "for every finite input"
_LARGEST_EXPONENT = 11.0  # exp of a little more overflows float16
_SIGMOID_MARGIN = 3.0
_TANH_GELU = math.sqrt(8 / math.pi)


def _examples(call: str, opset: int = 17) -> list[str]:
    return [
        f"{at_opset(opset)} ({kind} x) => ({kind} y) {{ y = {call}(x) }}"
        for kind in ("float[1,2,8,8]", "float16[n,40]")
    ]


@fix("Gelu", Exactness.APPROXIMATE, bound=1.5e-3, examples=_examples("Gelu", 20))
def gelu_to_sigmoid(node: ir.Node, draft: Draft) -> Outputs:
    """Gelu(x) is close to x * Sigmoid(1.6003 x + 0.0694 x^3), for every finite input."""
    require(attribute(node, "approximate") == "none", "it is the tanh form")
    _state(draft, "Gelu", _EVERYWHERE)
    return [_gated(draft, operands(node)[0], 1.600316, 0.069401)]


@fix("Gelu", Exactness.ROUNDING, examples=_examples('Gelu<approximate="tanh">', 20))
def tanh_gelu_to_sigmoid(node: ir.Node, draft: Draft) -> Outputs:
    """The tanh form of Gelu is x * Sigmoid(a x + b x^3), with x clamped so that x^3 stays small."""
    require(attribute(node, "approximate") == "tanh", "it is the exact form")
    return [_gated(draft, operands(node)[0], _TANH_GELU, _TANH_GELU * 0.044715)]


@fix("Erf", Exactness.APPROXIMATE, bound=1.5e-3, examples=_examples("Erf"))
def erf_to_tanh(node: ir.Node, draft: Draft) -> Outputs:
    """Erf(x) is close to Tanh(1.1297 x + 0.0998 x^3), for every finite input."""
    x = floating(operands(node)[0])
    _state(draft, "Erf", _EVERYWHERE)
    clamped = _at_most(draft, _at_least(draft, x, -4), 4)
    return [draft.op("Tanh", _odd_cubic(draft, clamped, 1.129676, 0.099793))]


@fix("Softplus", Exactness.APPROXIMATE, bound=2e-3, examples=_examples("Softplus"))
def softplus_to_sigmoid(node: ir.Node, draft: Draft) -> Outputs:
    """Softplus(x) is Relu(x) plus a bump that a Sigmoid of |x| fits, for every finite input."""
    _state(draft, "Softplus", _EVERYWHERE)
    return [_softplus(draft, operands(node)[0])]


@fix("Mish", Exactness.APPROXIMATE, bound=3e-3, examples=_examples("Mish", 18))
def mish_to_sigmoid(node: ir.Node, draft: Draft) -> Outputs:
    """Mish(x) = x * Tanh(Softplus(x)), with Softplus from a Sigmoid, for every finite input."""
    (x,) = operands(node)
    _state(draft, "Mish", _EVERYWHERE)
    return [draft.op("Mul", x, draft.op("Tanh", _softplus(draft, x)))]


@fix(
    "Exp",
    Exactness.APPROXIMATE,
    bound=2e-2,
    examples=[
        *_examples("Exp"),
        "(float[1,2,8,8] x) => (float[1,2,8,8] y) { t = Tanh(x) y = Exp(t) }",
    ],
)
def exp_to_sigmoid(node: ir.Node, draft: Draft) -> Outputs:
    """Exp(x) from the foot of a Sigmoid, for inputs up to 11, beyond which float16 overflows."""
    x = floating(operands(node)[0])
    draft.assume_float16(x)
    _state(draft, "Exp", f"for inputs up to {_LARGEST_EXPONENT:g}; above that it is too small")
    top = min(max(value_range(x, float16=True)[1], 0), _LARGEST_EXPONENT)
    return [_exponential(draft, choose_affine(draft, x), x, top)]


@fix("Elu", Exactness.APPROXIMATE, bound=3e-3, examples=_examples("Elu<alpha=0.5>"))
def elu_to_sigmoid(node: ir.Node, draft: Draft) -> Outputs:
    """Elu(x) = Relu(x) + alpha * (Exp(Min(x, 0)) - 1), with Exp from a Sigmoid."""
    x, alpha = floating(operands(node)[0]), attribute(node, "alpha")
    require(abs(alpha) <= 1, "the bound holds for an alpha of at most 1")
    _state(draft, "Elu", _EVERYWHERE)
    affine = choose_affine(draft, x)
    decay = _exponential(draft, affine, _at_most(draft, x, 0), 0)
    return [draft.op("Add", draft.op("Relu", x), affine(decay, alpha, -alpha))]


def _state(draft: Draft, function: str, where: str) -> None:
    draft.notes.append(f"{function} is within {draft.bound:g} x max(1, |result|) {where}.")


def _at_least(draft: Draft, x: ir.Value, low: float) -> ir.Value:
    return draft.op("Max", x, number(draft, low, x))


def _at_most(draft: Draft, x: ir.Value, high: float) -> ir.Value:
    return draft.op("Min", x, number(draft, high, x))


def _odd_cubic(draft: Draft, x: ir.Value, linear: float, cubic: float) -> ir.Value:
    return draft.op("Mul", x, choose_affine(draft, x)(draft.op("Mul", x, x), cubic, linear))


def _gated(draft: Draft, x: ir.Value, linear: float, cubic: float) -> ir.Value:
    # Beyond 8 the gate is 0 or 1 in any type, and the cube would soon overflow float16.
    x = _at_least(draft, floating(x), -8)
    gate = draft.op("Sigmoid", _odd_cubic(draft, _at_most(draft, x, 8), linear, cubic))
    return draft.op("Mul", x, gate)


def _softplus(draft: Draft, x: ir.Value) -> ir.Value:
    affine = choose_affine(draft, floating(x))
    s = draft.op("Sigmoid", affine(draft.op("Abs", x), -0.98, -0.7))
    return draft.op("Add", draft.op("Relu", x), draft.op("Mul", s, affine(s, 0.54846, 1.905517)))


def _exponential(draft: Draft, affine: Affine, x: ir.Value, top: float) -> ir.Value:
    """With s = Sigmoid(x - c), exp(x) = exp(c) (s + s^2 + ...), and s is small below c.

    A large `top` is halved first and the result squared, so that exp(c) stays small.
    """
    halvings = math.ceil(math.log2(max(top / _SIGMOID_MARGIN, 1)))
    shift = math.ceil(top / 2**halvings + _SIGMOID_MARGIN)
    if top == _LARGEST_EXPONENT:
        x = _at_most(draft, x, top)
    s = draft.op("Sigmoid", affine(x, 2.0**-halvings, -shift))
    tail = draft.op("Mul", s, affine(s, 1, 1))
    y = draft.op("Mul", s, affine(tail, math.exp(shift), math.exp(shift)))
    for _ in range(halvings):
        y = draft.op("Mul", y, y)
    return y
