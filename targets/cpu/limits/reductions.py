"""Reductions, searches and products over nothing."""

from collections.abc import Iterable

import onnx_ir as ir

from opcheck.core.graph.constants import uniform_constant
from opcheck.core.graph.emptiness import emptied_by, empty_axis, possibly_reduced_axes, stated_axes
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import rank, sizes, type_name
from opcheck.core.graph.walk import is_op, operands, optional_input
from opcheck.targets.cpu.limits.limit import SOME_RELEASES, limit

_WITH_IDENTITY = (
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare"
)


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
        cause = empty_axis(x, possibly_reduced_axes(node))
        return cause and f"{cause}, and {node.op_type} of no {type_name(x)} values {effect}"
    return None


@limit(f"{_WITH_IDENTITY} ReduceMean ArgMax ArgMin", "1.17 to 1.31", miscomputes=True)
def negative_axis_of_empty(node: ir.Node, release: int) -> str | None:
    """A reduction of an empty tensor ignores negative axes, and so gives the wrong shape."""
    x = operands(node)[0]
    if not _ignores_an_axis(node, release):
        return None
    cause = empty_axis(x) if 0 in (sizes(x) or ()) else empty_axis(x, possibly_reduced_axes(node))
    return cause and f"{cause}, and {node.op_type} then ignores its negative axis"


def _ignores_an_axis(node: ir.Node, release: int) -> bool:
    return 17 <= release < 32 and min(stated_axes(node) or [0]) < 0


def empty_batch_notes(nodes: Iterable[ir.Node], release: int) -> list[str]:
    """No finding: with no rows selected, the result is still empty, and only its shape is off."""
    ops = negative_axis_of_empty.rule.ops
    reductions = (n for n in nodes if is_op(n, *ops) and _ignores_an_axis(n, release))
    exposed = [node for node in reductions if empty_axis(operands(node)[0])]
    return [
        "Reductions over a negative axis give an empty result of the wrong shape if nothing is "
        f"selected before them ({len(exposed)} here, first {first.name}); 1.32 corrects this."
        for first in exposed[:1]
    ]


@limit(f"{_WITH_IDENTITY} ReduceMean", "up to 1.23", miscomputes=True)
def reduction_over_no_axes(node: ir.Node, release: int) -> str | None:
    """With `noop_with_empty_axes`, a reduction fails, reduces all, or skips its other steps."""
    if release >= 24 or not attribute(node, "noop_with_empty_axes") or stated_axes(node) != []:
        return None
    has_steps = node.op_type in ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare")
    if has_steps or len(operands(node)) == 1 or (release < 17 and node.op_type != "ReduceSum"):
        return "noop_with_empty_axes=1 with no axes fails, or gives other values"
    return None


@limit("TopK", "up to 1.30")
def top_of_no_rows(node: ir.Node, release: int) -> str | None:
    """TopK ends the process where an axis before the one that it searches is empty."""
    x = operands(node)[0]
    rows = range(attribute(node, "axis") % (rank(x) or 1))
    cause = empty_axis(x, rows) if release < 31 else None
    return cause and f"{cause}, and TopK then ends the process"


@limit("Gemm MatMul", "up to 1.19; with a vector, up to 1.31", miscomputes=True)
def empty_product(node: ir.Node, release: int) -> str | None:
    """A product of matrices fails, or leaves its result unwritten, on some empty operands."""
    a, b = (sizes(value) or () for value in operands(node)[:2])
    inner = a[0 if attribute(node, "transA") else -1] if a else None
    if inner == 0 and release < 20:
        return "an empty inner axis fails, or gives whatever was in memory"
    if release < 32 and len(b) == 1 and a[-2:-1] == (0,):
        return "an empty matrix times a vector fails at run time"
    return None


@limit("TopK", source=SOME_RELEASES)
def top_k_of_too_few(node: ir.Node, release: int) -> str | None:
    """TopK fails on fewer than K elements, which the data can leave it."""
    x, k = operands(node)[0], uniform_constant(optional_input(node, 1))
    selector = emptied_by(x, attribute(node, "axis") % count) if k and (count := rank(x)) else None
    return selector and f"it fails when {selector} finds fewer than {k:.0f} elements"
