"""Reductions of empty tensors."""

from collections.abc import Iterable

import onnx_ir as ir

from opcheck.core.graph.emptiness import axes_at_stake, emptied_by, stated_axes
from opcheck.core.graph.values import rank, sizes, type_name
from opcheck.core.graph.walk import operands
from opcheck.targets.cpu.limits.limit import limit

_WITH_IDENTITY = (
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare"
)


def empty_axis(x: ir.Value, axes: Iterable[int]) -> str | None:
    """One of the axes that is empty or that the data can empty, in words."""
    for axis in axes:
        if (sizes(x) or ())[axis] == 0:
            return f"axis {axis} is empty"
        if selector := emptied_by(x, axis):
            return f"axis {axis} is empty when {selector.op_type} finds nothing"
    return None


def _on_nothing(op: str, dtype: ir.DataType | None, release: int) -> str | None:
    """What a release does with an empty reduced axis, unless it gives the identity."""
    if release < 17:
        return "gives the wrong shape or fails"
    if op not in ("ReduceMax", "ReduceMin"):
        return None
    if dtype == ir.DataType.BOOL or (op == "ReduceMax" and release < 21):
        return "fails at run time"
    if dtype is not None and dtype.is_integer() and release < 27:
        return None if op == "ReduceMax" and not dtype.is_signed() else "gives 0"
    return None


@limit(_WITH_IDENTITY, "all, by operator and type", miscomputes=True)
def empty_reduction(node: ir.Node, release: int) -> str | None:
    """A reduction over an empty axis does not give the identity that the specification names."""
    x = operands(node)[0]
    if effect := _on_nothing(node.op_type, x.dtype, release):
        cause = empty_axis(x, axes_at_stake(node))
        return cause and f"{cause}, and {node.op_type} of no {type_name(x)} values {effect}"
    return None


@limit(f"{_WITH_IDENTITY} ReduceMean ArgMax ArgMin", "1.17 to 1.31", miscomputes=True)
def negative_axis_of_empty(node: ir.Node, release: int) -> str | None:
    """A reduction of an empty tensor ignores negative axes, and so gives the wrong shape."""
    x = operands(node)[0]
    if 17 <= release < 32 and (axis := min(stated_axes(node) or [0])) < 0:
        cause = empty_axis(x, range(rank(x) or 0))
        return cause and f"{cause}, and {node.op_type} then ignores its axis {axis}"
    return None
