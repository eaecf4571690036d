"""Faults of the int64 kernels that need huge values. `magnitude` says where a model has those."""

import onnx_ir as ir

from opcheck.core.graph.magnitudes import magnitude
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.walk import is_op, operands
from opcheck.targets.cpu.limits.limit import limit

_SOURCE = "run on 1.20, 1.21, 1.26, 1.27, 1.31 and 1.32"


def _huge(values: list[ir.Value], least: float) -> str | None:
    sizes = ((value, magnitude(value)) for value in values if value.dtype == ir.DataType.INT64)
    return next((f"{value.name} can reach {n:.3g}" for value, n in sizes if n >= least), None)


@limit("Clip Max Min ReduceMax ReduceMin Sign", "1.21 to 1.31", miscomputes=True, source=_SOURCE)
def int64_order(node: ir.Node, release: int) -> str | None:
    """Some int64 values from 2³¹ up are put in the wrong order.

    It is reported where the model's constants or samples lead to such values.
    """
    data = operands(node)[: None if is_op(node, "Max", "Min") else 1]
    cause = _huge(data, 2**31) if 21 <= release < 32 else None
    return cause and f"{cause}, and {node.op_type} misorders some int64 values from 2**31 up"


@limit("Mod Pow ReduceL1 ReduceSum", "by operator", miscomputes=True, source=_SOURCE)
def int64_in_double(node: ir.Node, release: int) -> str | None:
    """An int64 result is computed in double, and loses digits above 2⁵³.

    Sums do so from 1.27, Mod with `fmod` up to 1.31, and Pow always.
    """
    if is_op(node, "Mod"):
        values = operands(node) if attribute(node, "fmod") and release < 32 else []
    else:
        values = list(node.outputs) if is_op(node, "Pow") or release >= 27 else []
    cause = _huge(values, 2**53)
    return cause and f"{cause}, and {node.op_type} of int64 loses digits above 2**53"
