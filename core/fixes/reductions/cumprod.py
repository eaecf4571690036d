"""CumProd as a Scan."""

import onnx_ir as ir

from opcheck.core.fixes.helpers.examples import at_opset
from opcheck.core.fixes.helpers.sizes import shape_from, sizes_of
from opcheck.core.fixes.helpers.tensors import swap_axes
from opcheck.core.graph.constants import argument
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank, sizes
from opcheck.core.graph.walk import operands
from opcheck.core.rewrite.draft import Draft, known
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix


@fix(
    "CumProd",
    Exactness.ROUNDING,
    examples=[
        at_opset(26) + "(float[n,4] x) => (float[n,4] y) <int64 a = {-1}> { y = CumProd(x, a) }",
        at_opset(26) + "(int32[n] x) => (int32[n] y) <int32 a = {0}>"
        "{ y = CumProd<exclusive=1, reverse=1>(x, a) }",
    ],
)
def cumprod_to_scan(node: ir.Node, draft: Draft) -> Outputs:
    """CumProd is a Scan that carries the product, in the same order."""
    x = operands(node)[0]
    count = known(rank(x), "the rank")
    given = argument(node, "axis")
    axis = (given[0] if isinstance(given, list) else given) % count
    if 0 in known(sizes(x), "the rank"):
        return [x]

    def flipped(value: ir.Value) -> ir.Value:
        if not attribute(node, "reverse"):
            return value
        return draft.op("Slice", value, starts=[-1], ends=[-(2**63)], axes=[0], steps=[-1])

    # The plainest Scan, forwards along axis 0, is the one that every runtime has.
    others = [0 if a == axis else a for a in range(1, count)]
    ones = draft.op("Expand", draft.scalar(1, x), shape_from(draft, *sizes_of(draft, x, others)))
    stem = f"{node.outputs[0].name}/CumProd"
    before, item = (ir.Value(name=f"{stem}_{n}", type=x.type) for n in ("before", "item"))
    step = Draft(draft.opsets)
    after = step.op("Mul", before, item)
    shown = step.op("Identity", before if attribute(node, "exclusive") else after)
    after.name, shown.name = f"{stem}_after", f"{stem}_shown"
    body = ir.Graph([before, item], [after, shown], nodes=step.nodes, name="step")
    settings = {"body": body, "num_scan_inputs": 1}
    _, products = draft.multi("Scan", [ones, flipped(swap_axes(draft, x, 0, axis))], settings, 2)
    return [swap_axes(draft, flipped(products), 0, axis)]
