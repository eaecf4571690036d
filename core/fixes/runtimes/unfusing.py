"""Forms that an optimizer cannot get wrong."""

import numpy as np
import onnx_ir as ir

from opcheck.core.fixes.helpers.examples import at_opset
from opcheck.core.graph.constants import argument
from opcheck.core.graph.values import rank
from opcheck.core.graph.walk import operands, optional_input
from opcheck.core.rewrite.draft import Draft, element_type, fixed_shape, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


@fix(
    "Pad",
    Exactness.EXACT,
    examples=[
        at_opset(18) + "(float[n,2,3] x) => (float[m,2,4] y)"
        '<int64[4] p = {0,2,1,1}, int64[2] a = {-1,0}> { y = Pad(x, p, "", a) }'
    ],
)
def pad_every_axis(node: ir.Node, draft: Draft) -> Outputs:
    """A Pad with `axes` is one without, whose pads are zero on the other axes."""
    x, axes = operands(node)[0], known(argument(node, "axes"), "axes")
    count, given = known(rank(x), "the rank"), argument(node, "pads")
    pads = [0] * 2 * count
    for i, axis in enumerate(axes):
        pads[axis % count], pads[axis % count + count] = given[i], given[i + len(axes)]
    return draft.like(node, x, draft.ints(pads), optional_input(node, 2))


@fix(
    "DequantizeLinear",
    Exactness.EXACT,
    examples=[
        "(int8[n,2] x) => (float[n,2] y) <float[2] s = {0.5,2}> { y = DequantizeLinear(x, s) }"
    ],
)
def state_zero_point(node: ir.Node, draft: Draft) -> Outputs:
    """A zero point of 0 is written out, so that an optimizer need not guess the codes' type."""
    require(not optional_input(node, 2), "it has a zero point")
    codes, scale = operands(node)
    zeros = draft.constant(np.zeros(fixed_shape(scale)), element_type(codes))
    return draft.like(node, codes, scale, zeros)
