"""Nodes that are invalid only in the type of their indices."""

import onnx_ir as ir

from opcheck.core.fixes.helpers.examples import at_opset
from opcheck.core.graph.schemas import schema_of
from opcheck.core.rewrite.draft import Draft, known, require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import Outputs, fix

_COUNT_IN_INT64 = (
    *("ConstantOfShape", "Expand", "GatherND", "NonMaxSuppression", "Pad", "ReduceSum", "Reshape"),
    *("Resize", "RoiAlign", "ScatterND", "Split", "Squeeze", "Tile", "TopK", "Trilu", "Unsqueeze"),
)


@fix(
    _COUNT_IN_INT64,
    Exactness.EXACT,
    examples=[
        at_opset(13) + "(float[3,n] x) => (float[2,n] y) <int32[2,1] i = {2,-3}>"
        "{ y = GatherND(x, i) }",
    ],
)
def widen_indices(node: ir.Node, draft: Draft) -> Outputs:
    """Indices and sizes in a narrower integer type are cast to the int64 that ONNX asks for."""
    inputs = list(node.inputs)
    for index, formal in enumerate(known(schema_of(node), "its definition").inputs[: len(inputs)]):
        value, only_int64 = inputs[index], {*formal.types} == {"tensor(int64)"}
        if only_int64 and value and value.dtype and value.dtype.is_integer():
            inputs[index] = draft.cast(value, ir.DataType.INT64)
    require(draft.nodes, "its indices are int64")
    return draft.like(node, *inputs)
