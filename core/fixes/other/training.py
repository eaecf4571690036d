"""The optimizer steps of `ai.onnx.preview.training`, which inference builds leave out."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from opcheck.core.fixes.helpers.examples import at_opset
from opcheck.core.fixes.helpers.terms import Term
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import operands
from opcheck.core.rewrite.draft import Draft, element_type, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix

_DOMAIN = "ai.onnx.preview.training"


def _adagrad(node: ir.Node, rate: Term, step: Term, x: Term, g: Term, h: Term) -> Sequence[Term]:
    h = h + g * g
    rate = rate / (step * attribute(node, "decay_factor") + 1)
    return x - rate * g / (h.apply("Sqrt") + attribute(node, "epsilon")), h


def _momentum(node: ir.Node, rate: Term, step: Term, x: Term, g: Term, v: Term) -> Sequence[Term]:
    alpha = attribute(node, "alpha")
    v = v * alpha + g * step.if_above(0, attribute(node, "beta"), 1)
    return x - rate * (g + v * alpha if attribute(node, "mode") == "nesterov" else v), v


def _adam(
    node: ir.Node, rate: Term, step: Term, x: Term, g: Term, v: Term, h: Term
) -> Sequence[Term]:
    alpha, beta = attribute(node, "alpha"), attribute(node, "beta")
    v, h = v * alpha + g * (1 - alpha), h * beta + g * g * (1 - beta)
    unbiased = rate * (1 - beta**step).apply("Sqrt") / (1 - alpha**step)
    x = x - step.if_above(0, unbiased, rate) * v / (h.apply("Sqrt") + attribute(node, "epsilon"))
    return x * (1 - attribute(node, "norm_coefficient_post")), v, h


_UPDATES: dict[str, Callable[..., Sequence[Term]]] = {
    "Adagrad": _adagrad,
    "Adam": _adam,
    "Momentum": _momentum,
}


def _example(op: str, attributes: str, states: str = "v") -> str:
    results = ["y", *(f"{name}2" for name in states)]
    return (
        f"{at_opset(17, _DOMAIN)} (double[4] x, double[4] g) => "
        f"({', '.join(f'double[4] {name}' for name in results)})"
        "<double r = {0.1}, int64 t = {2}, double[4] v = {1,2,3,4}, double[4] h = {4,1,2,1}>"
        f"{{ {', '.join(results)} = {_DOMAIN}.{op}<norm_coefficient=0.25, {attributes}>"
        f"(r, t, x, g, {', '.join(states)}) }}"
    )


@fix(
    [f"{_DOMAIN}.{op}" for op in _UPDATES],
    Exactness.ROUNDING,
    examples=[
        _example("Adagrad", "decay_factor=0.5"),
        _example("Momentum", 'alpha=0.5, beta=0.75, mode="nesterov"'),
        _example("Adam", "alpha=0.5, beta=0.75, norm_coefficient_post=0.125", "vh"),
    ],
)
def optimizer_to_arithmetic(node: ir.Node, draft: Draft) -> Outputs:
    """Adagrad, Adam and Momentum are their update equations, tensor by tensor."""
    require(draft.opset >= 9, "the model needs a standard opset of 9 or later")
    rate, step, *tensors = operands(node)
    count = len(tensors) - len(node.outputs)  # only the gradients have no new value
    updates = []
    for i in range(count):
        x, g, *states = (Term(draft, value) for value in tensors[i::count])
        size, count_so_far = (Term(draft, v).cast(element_type(x.value)) for v in (rate, step))
        g = x * attribute(node, "norm_coefficient") + g
        updates.append(_UPDATES[node.op_type](node, size, count_so_far, x, g, *states))
    return [term.value for kind in zip(*updates, strict=True) for term in kind]
