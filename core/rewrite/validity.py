"""What every fix may take for granted about a node. One that breaks this stays a finding."""

from collections.abc import Iterator

import onnx_ir as ir

from opcheck.core.graph.schemas import attribute, schema_of
from opcheck.core.graph.values import rank, sizes
from opcheck.core.graph.walk import is_op, operands
from opcheck.core.graph.wellformed import form_fault
from opcheck.core.shapes.contradictions import lost_elements, scan_contradictions
from opcheck.core.shapes.infer import misfit
from opcheck.core.shapes.operands import misfit_when_run

_COUNTS = ("blocksize", "group", "num_scan_inputs", "offset_group", "p")
_MODES = {
    "Pad": ("constant", "edge", "reflect", "wrap"),
    "Upsample": ("bilinear", "linear", "nearest"),
}
_TAKE_LISTS = (
    *("Expand", "GroupNormalization", "InstanceNormalization", "Reshape", "Resize", "Slice"),
    *("Split", "Squeeze", "Tile", "Unsqueeze", "Upsample"),
)
_LONGEST_PATTERN = 4


def fault_of(node: ir.Node) -> str | None:
    fault = misfit(node) or (None if node.domain else next(_overlooked(node), None))
    return fault and f"{node.name or node.op_type} is invalid: {fault}"


def fault_ahead_of(node: ir.Node) -> str | None:
    """Why a fix may have stumbled: this node's form, or a fault in a pattern that ends here."""
    if schema_of(node) is None:  # nothing has checked it
        return f"the arguments of {node.name or node.op_type} do not have the expected form"
    if fault := form_fault(node, node.version or 1):
        return f"{node.name or node.op_type} is invalid: it {fault}"
    if is_op(node, *_TAKE_LISTS) and any(rank(v) not in (1, None) for v in operands(node)[1:]):
        return f"the arguments of {node.name or node.op_type} are not lists"
    nodes = [node]
    for _ in range(_LONGEST_PATTERN):
        nodes = list(dict.fromkeys(feeder for each in nodes for feeder in each.predecessors()))
        if fault := next(filter(None, map(fault_of, nodes)), None):
            return fault
    return None


def _overlooked(node: ir.Node) -> Iterator[str]:
    """What ONNX's inference lets pass, and every runtime refuses."""
    given, inputs = node.attributes, operands(node)
    for name in _COUNTS:
        if name in given and given[name].type is ir.AttributeType.INT and given[name].value < 1:
            yield f"its {name} is not positive"
    if (modes := _MODES.get(node.op_type)) and attribute(node, "mode") not in modes:
        yield "its mode is unknown"
    elif lost_elements(node):
        yield "it changes the number of elements"
    elif is_op(node, "DepthToSpace") and len(shape := sizes(inputs[0]) or ()) > 1:
        if (shape[1] or 0) % attribute(node, "blocksize") ** 2:
            yield "its blocks do not divide its channels"
    elif fault := misfit_when_run(node):
        yield fault
    elif is_op(node, "CumProd", "CumSum") and rank(inputs[0]) == 0:
        yield "a scalar has no axis"
    elif is_op(node, "DeformConv") and len({rank(v) for v in inputs[:3]} - {None}) > 1:
        yield "its inputs differ in rank"
    elif is_op(node, "Scan"):
        yield from scan_contradictions(node)
