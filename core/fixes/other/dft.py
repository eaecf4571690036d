"""Fourier transforms in the forms that older runtimes lack."""

import onnx_ir as ir

from opcheck.core.fixes.helpers.sizes import Arithmetic, along, as_value, size_of
from opcheck.core.graph.constants import argument
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank
from opcheck.core.graph.walk import operands, optional_input
from opcheck.core.rewrite.draft import Draft, element_type, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


@fix(
    "DFT",
    Exactness.ROUNDING,
    examples=[
        "(float[n,5,2] x) => (float[n,8,1] y) { y = DFT<inverse=1, onesided=1>(x) }",
        "(float[1,3,2] x) => (float[1,4,1] y) <int64 n = {4}>"
        "{ y = DFT<inverse=1, onesided=1>(x, n) }",
    ],
)
def real_inverse_dft(node: ir.Node, draft: Draft) -> Outputs:
    """The inverse of a one-sided spectrum is the real part of a plain inverse DFT.

    Each bin that has a mirror image counts twice.
    """
    require(attribute(node, "inverse") and attribute(node, "onesided"), "it is a plain DFT")
    x, calc = operands(node)[0], Arithmetic(draft)
    count = known(rank(x), "the rank")
    axis = argument(node, "axis", -2) % count
    size, given = size_of(draft, x, axis), optional_input(node, 1)
    length = draft.cast(given or as_value(draft, calc.mul(calc.sub(size, 1), 2)), ir.DataType.INT64)
    bins = calc.count_to(size)
    twice = as_value(draft, calc.mul(bins, 2))
    mirrored = draft.op(
        "And", draft.op("Greater", bins, draft.ints(0)), draft.op("Less", twice, length)
    )
    parts = (
        draft.cast(mask, element_type(x))
        for mask in (draft.op("LessOrEqual", twice, length), mirrored)
    )
    weighted = draft.op("Mul", x, along(draft, draft.op("Add", *parts), axis, count))
    (full,) = draft.like(node, weighted, length, *node.inputs[2:], onesided=None)
    return [draft.op("Slice", full, starts=[0], ends=[1], axes=[-1])]
