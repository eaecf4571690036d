"""Prove that nodes treat each row of their tensors alone, whatever the number of rows.

Axis 0 counts the rows. Exporters pass that count around in shapes, and build indices from it to
write into a column, so the proof follows those too. A value with no role has nothing to do with
the rows.
"""

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.constants import argument, small_constant, uniform_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, rank, sizes
from opcheck.core.graph.walk import operands, optional_input, produced_by
from opcheck.core.rewrite.draft import Decline, element_type, known, require


class RowRole(Enum):
    ROWS = auto()  # row i follows from row i of the inputs
    COUNT = auto()  # a scalar or shape whose first entry, and no other, is the number of rows
    NUMBER = auto()  # row i holds i everywhere
    ADDRESS = auto()  # ScatterND indices whose row i points into row i
    SHAPE_ONLY = auto()  # it has one row for each, but values that must not be read


Roles = Sequence[RowRole | None]

ELEMENTWISE = frozenset(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf
    Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less
    LessOrEqual Log Max Mean Min Mish Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Sigmoid
    Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Tan Tanh Where Xor""".split()  # noqa: SIM905
)
# The argument that names the axes along which each operator mixes its input.
_ALONG = {
    **dict.fromkeys(("ArgMax", "ArgMin", "CumSum", "Gather", "Split"), "axis"),
    **dict.fromkeys(("Hardmax", "LayerNormalization", "LogSoftmax", "Softmax"), "axis"),
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin"), "axes"),
    **dict.fromkeys(("ReduceLogSumExp", "ReduceProd", "ReduceSum", "ReduceSumSquare"), "axes"),
    **dict.fromkeys(("Slice", "Squeeze", "Unsqueeze"), "axes"),
}


def role_of(node: ir.Node, roles: Roles) -> RowRole | None:
    """The role of a node's outputs, from those of its inputs. Declines if rows may get mixed."""
    require(node.domain == "", f"{node.op_type} is not a standard operator")
    rule = _RULES.get(node.op_type)
    if RowRole.COUNT in roles and rule is None:
        return _of_count(node, roles)
    if node.op_type in ELEMENTWISE:
        return _elementwise(node, roles)
    return rule(node, roles) if rule else _along_other_axes(node, roles)


def _rank(value: ir.Value | None) -> int:
    return known(rank(value) if value is not None else None, "a rank")


def _broadcasts_over_rows(value: ir.Value, count: int) -> bool:
    return _rank(value) < count or known(sizes(value), "a rank")[0] == 1


def _elementwise(node: ir.Node, roles: Roles) -> RowRole:
    count = _rank(node.outputs[0])
    for value, role in zip(node.inputs, roles, strict=True):
        if value is not None:
            fits = _rank(value) == count if role else _broadcasts_over_rows(value, count)
            require(fits, f"{node.op_type} broadcasts across rows")
    if node.op_type == "Div" and roles[1]:
        require(not element_type(node.outputs[0]).is_integer(), "another row may divide by 0")
    return RowRole.ROWS if set(roles) <= {RowRole.ROWS, None} else RowRole.SHAPE_ONLY


def _along_other_axes(node: ir.Node, roles: Roles) -> RowRole:
    name = known(_ALONG.get(node.op_type), f"how {node.op_type} treats rows")
    if node.op_type == "Gather" and roles[0] is None:  # a look-up in a table
        require(roles[1] is RowRole.ROWS and attribute(node, "axis") == 0, "it moves the rows")
        return RowRole.ROWS
    require(not any(roles[1:]), f"an argument of {node.op_type} varies with the rows")
    axes = argument(node, name)
    axes = axes if isinstance(axes, list) else [] if axes is None else [axes]
    count = _rank(node.outputs[0] if node.op_type == "Unsqueeze" else node.inputs[0])
    require(axes and all(axis % count for axis in axes), f"{node.op_type} works across rows")
    keeps = node.op_type in ("Squeeze", "Unsqueeze") and roles[0] is RowRole.NUMBER
    return RowRole.NUMBER if keeps else _plain(roles[0])


def _plain(role: RowRole | None) -> RowRole:
    require(role not in (None, RowRole.COUNT), "the rows do not come from the first input")
    return RowRole.ROWS if role is RowRole.ROWS else RowRole.SHAPE_ONLY


def _of_count(node: ir.Node, roles: Roles) -> RowRole | None:
    """Shape arithmetic that hands the count on unchanged, or leaves it out."""
    op, first = node.op_type, node.inputs[0]
    if op == "Slice" and roles[0] is RowRole.ROWS:  # rows[0:count]
        whole = argument(node, "starts") == [0] and argument(node, "axes", [0]) == [0]
        require(whole and argument(node, "steps", [1]) == [1], "it takes some rows")
        return RowRole.ROWS
    if op == "Where":  # PyTorch's expand(), which reads -1 as 1
        test = produced_by(first, "Equal")
        never = test and test.inputs[0] is node.inputs[2] and _is_negative(test.inputs[1])
        require(never and not any(roles[:2]), "it chooses by the number of rows")
        return RowRole.COUNT
    require(
        first and roles[0] is RowRole.COUNT and not any(roles[1:]), "it computes with the count"
    )
    length = known(element_count(known(first, "a shape")), "a shape's length")
    if op == "Equal" and _is_negative(node.inputs[1]):
        return None
    if op in ("Identity", "Squeeze", "Unsqueeze", "Concat") and _rank(node.outputs[0]) <= 1:
        return RowRole.COUNT
    if op == "Cast" and node.outputs[0].dtype == ir.DataType.INT64:
        return RowRole.COUNT
    if op == "Gather":
        taken = known(small_constant(node.inputs[1]), "the entries taken").reshape(-1) % length
    elif op == "Slice":
        (start,), (end,) = argument(node, "starts"), argument(node, "ends")
        require(argument(node, "steps", [1]) == [1], "it reorders a shape")
        taken = np.arange(length)[start:end]
    else:
        raise Decline(f"{op} computes with the number of rows")
    require(0 not in taken[1:], "it reorders a shape")
    return RowRole.COUNT if 0 in taken else None


def _is_negative(value: ir.Value | None) -> bool:
    return (uniform_constant(value) or 0) < 0


def _shape(node: ir.Node, roles: Roles) -> RowRole | None:
    axes = range(_rank(node.inputs[0]))[attribute(node, "start") : attribute(node, "end")]
    return RowRole.COUNT if roles[0] is not RowRole.COUNT and 0 in axes else None


def _fill(node: ir.Node, roles: Roles) -> RowRole:
    require(roles[0] is RowRole.COUNT, "its shape is computed from data")
    return RowRole.ROWS


def _range(node: ir.Node, roles: Roles) -> RowRole:
    start, _, step = map(uniform_constant, node.inputs)
    require(
        list(roles) == [None, RowRole.COUNT, None] and (start, step) == (0, 1), "it is no count"
    )
    return RowRole.NUMBER


def _expand(node: ir.Node, roles: Roles) -> RowRole:
    x, shape = operands(node)
    count = _rank(node.outputs[0])
    require(roles[1] is RowRole.COUNT and element_count(shape) == count, "it moves the rows")
    require(roles[0] is not RowRole.COUNT, "it spreads the number of rows")
    require(_rank(x) == count if roles[0] else _broadcasts_over_rows(x, count), "it moves the rows")
    return RowRole.NUMBER if roles[0] is RowRole.NUMBER else _plain(roles[0] or RowRole.ROWS)


def _reshape(node: ir.Node, roles: Roles) -> RowRole:
    if roles[1] is not RowRole.COUNT:
        first, *rest = argument(node, "shape") or [1]
        row = known(sizes(operands(node)[0]), "a rank")[1:]
        kept = first == -1 and math.prod(size or -1 for size in row) == math.prod(rest) > 0
        require(kept and None not in row and min(rest, default=1) > 0, "it may regroup the rows")
    return RowRole.NUMBER if roles[0] is RowRole.NUMBER else _plain(roles[0])


def _concat(node: ir.Node, roles: Roles) -> RowRole | None:
    if RowRole.COUNT in roles:
        return _of_count(node, roles)
    count = _rank(node.outputs[0])
    axis = attribute(node, "axis") % count
    require(axis and set(roles[1:]) <= {RowRole.ROWS}, "it joins rows, or tensors that have none")
    require(
        roles[0] is RowRole.ROWS or (roles[0] is RowRole.NUMBER and axis == count - 1), "no address"
    )
    return RowRole.ROWS if roles[0] is RowRole.ROWS else RowRole.ADDRESS


def _scatter(node: ir.Node, roles: Roles) -> RowRole:
    require(
        list(roles) == [RowRole.ROWS, RowRole.ADDRESS, RowRole.ROWS], "it may write into other rows"
    )
    return RowRole.ROWS


def _gather_elements(node: ir.Node, roles: Roles) -> RowRole:
    across = attribute(node, "axis") % _rank(node.inputs[0]) == 0
    require(set(roles) == {RowRole.ROWS} and not across, "it may read other rows")
    return RowRole.ROWS


def _pad(node: ir.Node, roles: Roles) -> RowRole:
    require(not any(roles[1:]) and optional_input(node, 3) is None, "it may pad the rows")
    pads = argument(node, "pads")
    require(pads[0] == pads[len(pads) // 2] == 0, "it pads the rows")
    return _plain(roles[0])


def _transpose(node: ir.Node, roles: Roles) -> RowRole:
    require(attribute(node, "perm", [1])[0] == 0, "it moves the rows")
    return _plain(roles[0])


def _product(node: ir.Node, roles: Roles) -> RowRole:
    x, weights, *bias = operands(node)
    plain = _rank(x) >= 2 and _rank(weights) <= 2 and not attribute(node, "transA")
    plain = plain and all(_broadcasts_over_rows(value, 2) for value in bias)
    require(plain and not any(roles[1:]), "it sums across rows")
    return _plain(roles[0])


_RULES: dict[str, Callable[[ir.Node, Roles], RowRole | None]] = {
    "Concat": _concat,
    "ConstantOfShape": _fill,
    "Expand": _expand,
    "GatherElements": _gather_elements,
    "Gemm": _product,
    "MatMul": _product,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "ScatterND": _scatter,
    "Shape": _shape,
    "Transpose": _transpose,
}
