"""Random operators in terms of others."""

import onnx_ir as ir

from opcheck.core.fixes.helpers.examples import at_opset
from opcheck.core.fixes.helpers.tensors import widened
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import operands
from opcheck.core.rewrite.draft import Draft, element_type
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


@fix(
    "Bernoulli",
    Exactness.EXACT,
    examples=[
        at_opset(22) + "(bool[n,8] sure) => (float[n,8] y){ p = Cast<to=1>(sure) y = Bernoulli(p) }"
    ],
)
def bernoulli_from_uniform(node: ir.Node, draft: Draft) -> Outputs:
    """Bernoulli(p) is 1 where a uniform draw from [0, 1) is less than p.

    ONNX's own body compares the other way, and so gives a 1 with probability 1 - p.
    """
    p = widened(draft, operands(node)[0])  # a draw rounded to 16 bits could be 1
    draws = draft.op("RandomUniformLike", p, seed=attribute(node, "seed"))
    return [draft.cast(draft.op("Less", draws, p), element_type(node.outputs[0]))]
