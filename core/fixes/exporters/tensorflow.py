"""The operators of TensorFlow that tf2onnx leaves in a model under their own names."""

import onnx_ir as ir

from opcheck.core.graph.leftovers import TENSORFLOW, arguments
from opcheck.core.rewrite.draft import Draft, known
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


@fix(
    sorted(TENSORFLOW),
    Exactness.ROUNDING,
    examples=[
        "(float[n,8] x) => (float[n,8] y) { y = Erfc(x) }",
        "(float[n,8] x) => (float[n,8] y) { r = Relu6(x) s = StopGradient(r) y = Rint(s) }",
        "(float[n,8] x, float[n,8] z) => (float[n,8] y) { y = SquaredDifference(x, z) }",
        "(float[n,8] x) => (float[n,8] y) { s = Square(x) y = Rsqrt(s) }",
    ],
)
def tensorflow_to_standard(node: ir.Node, draft: Draft) -> Outputs:
    """An operator of TensorFlow that the converter left, such as Erfc, becomes standard ones."""
    op, given = node.op_type, arguments(node, TENSORFLOW[node.op_type])
    x = known(given["x"], "its input")
    draft.notes.append(f"{op} is read as TensorFlow's.")
    if op == "Erfc":
        draft.notes.append("Erfc is 1 - Erf, so a result near 0 is only as exact as one near 1.")
        return [draft.op("Sub", draft.scalar(1, x), draft.op("Erf", x))]
    if op == "Relu6":
        return [draft.op("Clip", x, min=0.0, max=6.0)]
    if op == "Rsqrt":
        return [draft.op("Reciprocal", draft.op("Sqrt", x))]
    if op in ("Rint", "StopGradient"):
        return [draft.op("Round" if op == "Rint" else "Identity", x)]
    if op == "SquaredDifference":
        x = draft.op("Sub", x, known(given["y"], "its second input"))
    return [draft.op("Mul", x, x)]
