"""Activations that an exporter spelled out, in the forms that have kernels."""

import math

import numpy as np
import onnx_ir as ir

from opcheck.core.fixes.helpers.contrib import fused
from opcheck.core.fixes.helpers.examples import at_opset
from opcheck.core.fixes.helpers.tensors import axis_of, fixed_size
from opcheck.core.graph.constants import argument
from opcheck.core.graph.values import rank, sizes
from opcheck.core.graph.walk import is_op, only_consumer, operands, produced_by
from opcheck.core.passes.tuning.each_node import float32, number_in, tuning
from opcheck.core.rewrite.draft import Draft, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs

HARD_SWISH_OPSET = 14
_ROUNDING = 3e-7  # of a constant, as exporters print and store it
_MOST_STEPS = 6
_INSIDE_GELU = {
    "Erf": [0, math.sqrt(0.5)],
    "Tanh": [0, math.sqrt(2 / math.pi), 0, 0.044715 * math.sqrt(2 / math.pi)],
}
_FIRST_GELU, _FIRST_SOFTMAX_OF_ONE_AXIS = 20, 13
_MOST_CLASSES, _FEWEST_PLACES = 32, 256


def _product(node: ir.Node, steps: int = _MOST_STEPS) -> tuple[float, list[ir.Value]]:
    """A tree of Mul and Div as one number and the other factors."""
    number, factors = 1.0, list[ir.Value]()
    for position, value in enumerate(operands(node)):
        own, inner = number_in(value), produced_by(value, "Mul", "Div")
        if is_op(node, "Div") and position:
            require(own, "it does not divide by a number")
            number /= known(own, "the divisor")
        elif own is not None:
            number *= own
        elif inner and steps and only_consumer(value):
            scale, more = _product(inner, steps - 1)
            number, factors = number * scale, factors + more
        else:
            factors.append(value)
    return number, factors


def _shifted(value: ir.Value) -> tuple[ir.Value, float]:
    """A value as another plus a number."""
    terms = operands(known(produced_by(value, "Add"), "an Add"))
    x, shift = terms if number_in(terms[0]) is None else terms[::-1]
    return x, known(number_in(shift), "the number added")


def _like_result(y: ir.Value, node: ir.Node) -> Outputs:
    require(rank(y) is not None and rank(y) == rank(node.outputs[0]), "a constant adds axes")
    return [y]


_RELU6 = (
    "(float[n,9] x) => (float[n,9] y) <float z = {0}, float t = {3}, float s = {6}, "
    "float r = {0.16666667}> { a = Add(x, t) c = Clip(a, z, s) "
)


@tuning(
    ["Div", "Mul"],
    Exactness.ROUNDING,
    examples=[
        _RELU6 + "m = Mul(x, c) y = Div(m, s) }",
        _RELU6 + "m = Mul(r, c) y = Mul(m, x) }",
        _RELU6 + "y = Div(c, s) }",
    ],
)
def fuse_hard_sigmoid(node: ir.Node, draft: Draft) -> Outputs:
    """Clip(x + 3, 0, 6) / 6 is HardSigmoid(x), and x times that is HardSwish(x).

    The opset is raised to 14 for HardSwish, since OpenVINO is slow on its two parts.
    """
    float32(node.outputs[0])
    scale, factors = _product(node)
    gates = [v for v in factors if produced_by(v, "Clip") and only_consumer(v)]
    require(gates, "no Clip is among its factors")
    clip = known(gates[-1].producer(), "a Clip")
    x, shift = _shifted(operands(clip)[0])
    low, high = (np.ravel(argument(clip, end, math.nan))[0] for end in ("min", "max"))
    is_unit = low == 0 and high > 0 and math.isclose(high * scale, 1, rel_tol=_ROUNDING)
    require(is_unit and 0 <= shift <= high, "it does not run from 0 to 1")
    factors.remove(gates[-1])
    require(factors in ([], [x]), "it has other factors")
    if factors and (shift, high) == (3, 6) and draft.opset >= HARD_SWISH_OPSET:
        return _like_result(draft.op("HardSwish", x), node)
    gate = draft.op("HardSigmoid", x, alpha=1 / high, beta=shift / high)
    return _like_result(draft.op("Mul", x, gate) if factors else gate, node)


def spells_hard_sigmoid(node: ir.Node) -> bool:
    add = produced_by(node.inputs[0], "Add") if is_op(node, "Clip") else None
    if add is None or 3 not in map(number_in, operands(add)):
        return False
    return is_op(only_consumer(node.outputs[0]), "Mul", "Div")


def _polynomial(
    value: ir.Value, x: ir.Value, steps: int = _MOST_STEPS
) -> "np.polynomial.Polynomial":
    if value is x:
        return np.polynomial.Polynomial([0, 1])
    if (number := number_in(value)) is not None:
        return np.polynomial.Polynomial([number])
    node = known(produced_by(value, "Add", "Div", "Mul", "Pow") if steps else None, "a polynomial")
    first, second = (_polynomial(term, x, steps - 1) for term in operands(node))
    if is_op(node, "Add", "Mul"):
        return first + second if node.op_type == "Add" else first * second
    number = float(second.coef[0]) if second.degree() == 0 else 0.0
    require(number in (2, 3) if node.op_type == "Pow" else number, "it is no polynomial")
    return first ** int(number) if node.op_type == "Pow" else first / number


_GELU = (
    "(float[n,9] x) => (float[n,9] y) <float h = {0.5}, float o = {1}, float a = {0.044715}, "
    "float b = {0.7978846}, float r = {0.70710678}> { "
)
_BY_TANH = (
    _GELU + "p = Mul(a, x) q = Mul(x, p) c = Mul(x, q) s = Add(x, c) u = Mul(b, s) t = Tanh(u) "
    "v = Add(o, t) w = Mul(h, v) y = Mul(x, w) }"
)


@tuning(
    "Mul",
    Exactness.ROUNDING,
    examples=[
        at_opset(20) + _BY_TANH,
        _BY_TANH,
        _GELU + "u = Mul(x, r) e = Erf(u) v = Add(e, o) w = Mul(h, x) y = Mul(w, v) }",
    ],
)
def fuse_gelu(node: ir.Node, draft: Draft) -> Outputs:
    """GELU's formula, with its factors in any order, is one operator.

    Below opset 20 that is ONNX Runtime's own Gelu or FastGelu.
    """
    float32(node.outputs[0])
    scale, factors = _product(node)
    require(scale == 0.5 and len(factors) == 2, "it is not half of a product of two")
    x, gate = draft.choose([factors, factors[::-1]])
    curved, shift = _shifted(gate)
    curve = known(produced_by(curved, *_INSIDE_GELU), "an Erf or a Tanh")
    require(shift == 1 and only_consumer(gate) and only_consumer(curved), "it is no GELU")
    (inside,), by_tanh = operands(curve), curve.op_type == "Tanh"
    require(by_tanh or not produced_by(inside, "Div"), "the runtime fuses this form itself")
    found, wanted = _polynomial(inside, x).coef, _INSIDE_GELU[curve.op_type]
    same = len(found) == len(wanted) and np.allclose(found, wanted, rtol=_ROUNDING, atol=0)
    require(same, "its constants are not GELU's")
    if draft.opset >= _FIRST_GELU:
        return _like_result(draft.op("Gelu", x, approximate="tanh" if by_tanh else None), node)
    return _like_result(fused(draft, "FastGelu" if by_tanh else "Gelu", x), node)


@tuning(
    "Softmax",
    Exactness.ROUNDING,
    examples=["(float[n,3,m] x) => (float[n,3,m] y) { y = Softmax<axis=1>(x) }"],
)
def softmax_in_place(node: ir.Node, draft: Draft) -> Outputs:
    """A Softmax over a few channels of many places is spelled out, which spares two transposes."""
    x, axis = float32(operands(node)[0]), axis_of(node)
    require(draft.opset >= _FIRST_SOFTMAX_OF_ONE_AXIS, "it spans several axes")
    places = math.prod(size or _FEWEST_PLACES for size in (sizes(x) or ())[axis + 1 :])
    require(fixed_size(x, axis) <= _MOST_CLASSES and places >= _FEWEST_PLACES, "it is quick")
    powers = draft.op("Exp", draft.op("Sub", x, draft.op("ReduceMax", x, axes=[axis])))
    return [draft.op("Div", powers, draft.op("ReduceSum", powers, axes=[axis]))]
