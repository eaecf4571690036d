"""What a Resize does to each axis."""

import onnx_ir as ir

from opcheck.core.graph.constants import small_constant
from opcheck.core.graph.schemas import attribute
from opcheck.core.graph.values import element_count, sizes
from opcheck.core.graph.walk import operands, optional_input


def resize_argument(node: ir.Node) -> ir.Value | None:
    """The sizes if they are given, else the scales."""
    positions = (3, 2) if node.op_type == "Resize" and (node.version or 1) >= 11 else (1,)
    given = (optional_input(node, position) for position in positions)
    return next((v for v in given if v is not None and element_count(v) != 0), None)


def resize_scales(node: ir.Node) -> list[float | None] | None:
    """The scale of each axis, None where it is not known. None if even the rank is not."""
    before, after = sizes(operands(node)[0]), sizes(node.outputs[0])
    if not before:
        return None
    axes = [axis % len(before) for axis in attribute(node, "axes", range(len(before)))]
    scales: list[float | None] = [None if axis in axes else 1.0 for axis in range(len(before))]
    given = small_constant(resize_argument(node))
    stated = attribute(node, "scales") or ()
    if given is not None and given.dtype.kind == "f":
        stated = given.ravel().tolist()
    for axis, scale in zip(axes, stated, strict=False):
        scales[axis] = scale
    if not stated and after and len(after) == len(before):
        for axis in axes:
            old, new = before[axis], after[axis]
            scales[axis] = new / old if old and new is not None else None
    return scales
