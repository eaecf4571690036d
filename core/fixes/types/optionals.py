"""Optional operators on values that are not optional."""

import onnx_ir as ir

from opcheck.core.fixes.helpers.examples import at_opset
from opcheck.core.graph.walk import optional_input
from opcheck.core.rewrite.draft import Draft, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


@fix(
    ["OptionalGetElement", "OptionalHasElement"],
    Exactness.EXACT,
    examples=[
        at_opset(18) + "(float[3] x) => (float[3] y) { y = OptionalGetElement(x) }",
        at_opset(18) + "(float[3] x) => (bool y) { y = OptionalHasElement(x) }",
    ],
)
def settle_optional(node: ir.Node, draft: Draft) -> Outputs:
    """A plain tensor or sequence is always there and is its own element; no input never is."""
    x = optional_input(node, 0)
    if x is not None:
        require(not isinstance(known(x.type, "its type"), ir.OptionalType), "it may be empty")
    return [x if node.op_type == "OptionalGetElement" else draft.constant(x is not None)]
